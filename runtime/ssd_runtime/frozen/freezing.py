"""Turns a spec into a config that holds on other machines."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from ssd_kernels.tiles import TILE_SCHEMA
from ssd_runtime.checkpoint.locate import identify
from ssd_runtime.frozen.schema import FrozenConfig, FrozenModel, Models, Setup
from ssd_runtime.frozen.software import software_versions
from ssd_runtime.frozen.storage import to_document
from ssd_runtime.hardware.defaults import assign_spec
from ssd_runtime.hardware.key import HardwareKey, hardware_key
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.spec import EngineSpec, ModelSource, TunedRange


def freeze(
    spec: EngineSpec,
    hardware: HardwareKey | None = None,
    *,
    preset: str | None = None,
    workload_digest: str | None = None,
    confirmed: bool = True,
    tuned_range: TunedRange | None = None,
    fast_paths: Sequence[str] = (),
    baselines: Mapping[str, EngineSpec] | None = None,
    evidence: Mapping[str, Any] | None = None,
) -> FrozenConfig:
    """Returns the frozen config of a spec, with its models pinned and its digest set.

    `hardware` is the key of the devices that were timed; by default, of those that the spec would get now.
    """
    machine, pin = probe_machine(), cache(_pin)

    def setup(each: EngineSpec) -> Setup:
        draft = pin(each.draft) if each.draft else None
        return Setup(draft, each.capacity, each.placement, each.numerics, each.policy.entries, each.tiles)

    config = FrozenConfig(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        models=Models(pin(spec.target), setup(spec).draft, preset),
        hardware=hardware or hardware_key(assign_spec(spec, machine)),
        software=software_versions(spec.placement, machine),
        tile_schema=TILE_SCHEMA,
        workload_digest=workload_digest,
        confirmed=confirmed,
        tuned_range=tuned_range,
        fast_paths=tuple(fast_paths),
        capacity=spec.capacity,
        placement=spec.placement,
        numerics=spec.numerics,
        policy=spec.policy.entries,
        tiles=spec.tiles,
        baselines={role: setup(each) for role, each in (baselines or {}).items()},
        evidence=dict(evidence or {}),
    )
    return replace(config, digest=to_document(config)["digest"])


def _pin(source: ModelSource) -> FrozenModel:
    """Pins a hub model to its commit, or a folder to its absolute path."""
    identity, folder = identify(source), Path(source.name).expanduser()
    name = str(folder.absolute()) if folder.is_dir() else source.name
    revision = identity.revision or source.revision
    return FrozenModel(
        **vars(replace(source, name=name, revision=revision)), fingerprint=identity.fingerprint
    )
