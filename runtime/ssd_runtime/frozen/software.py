"""Lists the software versions that a config's speed depends on."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from ssd_runtime.hardware.machine import Machine
from ssd_runtime.placement import Placement


def software_versions(placement: Placement, machine: Machine) -> dict[str, str]:
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    packages = ("ssd-tune", "torch", "triton") if placement.gpus else ("ssd-tune", "torch")
    for package in packages:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    if placement.gpus and machine.driver:
        versions["driver"] = machine.driver
    return versions
