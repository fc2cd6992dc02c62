"""Picks from a folder the frozen file for this hardware and model."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_runtime.frozen.schema import FrozenConfig
from ssd_runtime.frozen.storage import check_format, is_frozen, read_document, to_config
from ssd_runtime.hardware.binding import assign
from ssd_runtime.hardware.key import HardwareKey, hardware_key
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.placement import Placement

logger = logging.getLogger(__name__)


def wanted_hardware(config: FrozenConfig, drafted: bool) -> tuple[Placement, HardwareKey]:
    """Returns the placement and hardware that a config needs. Plain decoding needs no draft device."""
    if drafted:
        return config.placement, config.hardware
    return config.placement.without_draft(), replace(config.hardware, draft=None)


def hardware_differences(config: FrozenConfig, machine: Machine, drafted: bool) -> list[str]:
    """Lists how this machine differs from the config's key. Matching devices count even if they are busy."""
    placement, key = wanted_hardware(config, drafted)
    try:
        return key.differences(hardware_key(assign(placement, machine, prefer=key)))
    except InputError:
        return [f"tuned on {key}, here {machine}"]


def choose_file(
    folder: Path, machine: Machine, model: str | None, allow: Collection[str], drafted: bool
) -> Path:
    configs = _read_folder(folder)
    if not configs:
        raise InputError(f"{folder} holds no tuned config. Put a search's tuned.json there.", "config")
    named = {path: each for path, each in configs.items() if model is None or each.models.answers_to(model)}
    if not named:
        raise InputError(f"No config in {folder} is for {model!r}. Choose from: {_listed(configs)}.", "model")
    # The whole key comes first, so that mode="ar" picks the file that would be picked without it.
    fitting = _fitting(named, machine, drafted=True) or _fitting(named, machine, drafted)
    if not fitting and "hardware" not in allow:
        raise InputError(
            f"No config in {folder} was tuned for this machine, which has {machine}. It holds: "
            f"{_listed(named)}. Run `ssd-tune search` here, and add its file.",
            "config",
        )
    found = fitting or named
    found = {path: each for path, each in found.items() if not each.models.random} or found
    if len({each.digest for each in found.values()}) > 1:
        raise InputError(
            f"Several configs in {folder} suit this machine: {_listed(found)}. Name one file, choose with "
            "model=, or remove the others.",
            "config",
        )
    return next(iter(found))


def _fitting(configs: dict[Path, FrozenConfig], machine: Machine, drafted: bool) -> dict[Path, FrozenConfig]:
    return {path: each for path, each in configs.items() if not hardware_differences(each, machine, drafted)}


def _read_folder(folder: Path) -> dict[Path, FrozenConfig]:
    """Reads the frozen files in a folder, and the tuned.json of each subfolder. Other JSON is ignored."""
    configs = {}
    for path in sorted([*folder.glob("[!.]*.json"), *folder.glob("[!.]*/tuned.json")]):
        try:
            if path.is_file() and is_frozen(document := read_document(path)):
                check_format(document, path)
                configs[path] = to_config(document, path)
        except InputError as error:
            logger.warning("Skipping a file. %s", error)
    return configs


def _listed(configs: dict[Path, FrozenConfig]) -> str:
    return "; ".join(f"{path} ({each.models.label} on {each.hardware})" for path, each in configs.items())
