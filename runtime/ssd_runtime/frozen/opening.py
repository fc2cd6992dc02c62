"""Turns a frozen file into a spec bound to this machine's devices. Nothing is searched."""

import logging
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from ssd_kernels.tiles import TILE_SCHEMA
from ssd_runtime.checkpoint.locate import identify
from ssd_runtime.errors import InputError
from ssd_runtime.frozen.choosing import choose_file, hardware_differences, wanted_hardware
from ssd_runtime.frozen.overrides import in_mode
from ssd_runtime.frozen.schema import FrozenConfig, FrozenModel
from ssd_runtime.frozen.software import software_versions
from ssd_runtime.frozen.storage import read_frozen
from ssd_runtime.frozen.waivers import parse_waivers, refuse_unless_allowed
from ssd_runtime.hardware.binding import assign
from ssd_runtime.hardware.defaults import spec_needs
from ssd_runtime.hardware.key import HardwareKey
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.placement import Binding
from ssd_runtime.policy import MODES, Mode, ProposerName
from ssd_runtime.spec import EngineSpec, ModelSource, Tiles, TunedRange
from ssd_runtime.validation import check_choice

logger = logging.getLogger(__name__)
Location = str | os.PathLike[str]
_RETUNE = "Run `ssd-tune search` here to tune anew."


@dataclass(frozen=True)
class Opened:
    spec: EngineSpec
    binding: Binding
    digest: str
    tuned_range: TunedRange | None
    config: FrozenConfig
    path: Path


def open_config(
    path: Location,
    *,
    allow: Collection[str] = (),
    model: str | None = None,
    target: Location | None = None,
    draft: Location | None = None,
    mode: Mode | None = None,
    max_context: int | None = None,
    proposer: ProposerName | None = None,
    min_confidence: float | None = None,
    tree_nodes: int | None = None,
    max_batch: int | None = None,
    prefill_chunk: int | None = None,
) -> Opened:
    """Checks a frozen file against this machine and its models, and returns its spec and devices.

    `path` is a file or a folder of them. `target` and `draft` say where models that have moved are now.
    `proposer`, `min_confidence` and `tree_nodes` replace the tuned values wherever the policy speculates.
    Checks that need no download come first.
    """
    allow, machine, drafted = parse_waivers(allow), probe_machine(), mode != "ar" and proposer != "lookup"
    given = {"proposer": proposer, "min_confidence": min_confidence, "tree_nodes": tree_nodes}
    changes = {name: value for name, value in given.items() if value is not None}
    if mode is not None:
        check_choice("mode", mode, MODES)
    file = Path(path).expanduser()
    if file.is_dir():
        file = choose_file(file, machine, model, allow, drafted)
    config = read_frozen(file, allow=allow)
    _check_purpose(config, file, model, allow)
    if differences := hardware_differences(config, machine, drafted):
        problem = f"{file} is for other hardware: {'; '.join(differences)}."
        refuse_unless_allowed("hardware", allow, problem, _RETUNE)
    spec = in_mode(_with_usable_tiles(config, file, allow), mode, **changes)
    spec = replace(spec, capacity=spec.capacity.limited(max_batch, prefill_chunk))
    placement, key = wanted_hardware(config, drafted)
    assign(placement, machine)  # no waiver makes up for missing GPUs
    spec = replace(spec, target=locate_model("target", config.models.target, target, allow))
    if spec.draft is not None and config.models.draft is not None:
        spec = replace(spec, draft=locate_draft(config, config.models.draft, spec.target, draft, allow))
    spec, binding = _fit_to_memory(spec, machine, key, max_context, config.spec.capacity.max_batch)
    _warn_if_unconfirmed_or_stale(config, file, machine)
    tuned = config.tuned_range
    if tuned and changes:  # other proposals are accepted at another rate
        tuned = replace(tuned, acceptance=None)
    return Opened(spec, binding, config.digest, tuned, config, file)


def locate_model(
    role: str, frozen: FrozenModel, moved: Location | None, allow: Collection[str]
) -> ModelSource:
    """Returns where the model is now, after checking that its content is what was tuned."""
    source = frozen.source
    if moved is not None and os.fspath(moved) != source.name:
        source = replace(source, name=os.fspath(moved), revision=None)
    try:
        fingerprint = identify(source).fingerprint
    except InputError as error:
        if moved is not None:
            raise
        raise InputError(f"{error} If the {role} model has moved, pass {role}=FOLDER.", role) from None
    if fingerprint != frozen.fingerprint:
        revision = f" at revision {frozen.revision[:12]}" if frozen.revision else ""
        problem = (
            f"The {role} model {source.name} is not the one that was tuned, {frozen.name}{revision}: its "
            f"weights or dimensions differ (fingerprint {fingerprint[:12]}, not {frozen.fingerprint[:12]})."
        )
        refuse_unless_allowed("models", allow, problem, _RETUNE)
    return source


def locate_draft(
    config: FrozenConfig,
    frozen: FrozenModel,
    target: ModelSource,
    moved: Location | None,
    allow: Collection[str],
) -> ModelSource:
    """Returns where a draft is now. A self draft is wherever its target is."""
    if frozen.is_from(config.models.target) and moved is None:
        return replace(frozen.source, name=target.name, revision=target.revision)
    return locate_model("draft", frozen, moved, allow)


def _fit_to_memory(
    spec: EngineSpec, machine: Machine, prefer: HardwareKey, max_context: int | None, tuned_batch: int
) -> tuple[EngineSpec, Binding]:
    """Assigns devices, and shrinks the KV pool to their free memory. It must hold the longest request."""
    if max_context is not None:
        spec = replace(spec, capacity=replace(spec.capacity, max_context=max_context))
    needs, pages = spec_needs(spec), spec.capacity.kv_pages
    if max_context is not None:
        pages = min(max(pages, needs.least_pages), needs.most_pages)
    if spec.capacity.max_batch > tuned_batch:  # each request keeps its share of the pool
        pages = min(pages * spec.capacity.max_batch // tuned_batch, needs.most_pages)
    assignment = assign(spec.placement, machine, needs, prefer)
    assignment.require_room(needs, min(pages, needs.least_pages))
    if (room := assignment.pages(needs)) < pages:
        message = "Free memory holds a KV pool of %d pages, not the tuned %d. Long requests may have to wait."
        logger.warning(message, room, pages)
    return replace(spec, capacity=replace(spec.capacity, kv_pages=min(pages, room))), assignment.binding


def _check_purpose(config: FrozenConfig, file: Path, model: str | None, allow: Collection[str]) -> None:
    if model is not None and not config.models.answers_to(model):
        raise InputError(
            f"{file} is for {config.models.target.name}, not {model!r}. Give that model's file, or leave "
            "model= out.",
            "model",
        )
    if config.models.random:
        problem = f"{file} was tuned on random weights, so its output is noise and it must not be served."
        refuse_unless_allowed("random_weights", allow, problem, "Search again with the real weights.")


def _with_usable_tiles(config: FrozenConfig, file: Path, allow: Collection[str]) -> EngineSpec:
    if config.tiles_usable or config.tiles == Tiles():
        return config.spec
    problem = (
        f"{file} has tiles of schema {config.tile_schema} and this release uses schema {TILE_SCHEMA}, so "
        "only default tiles can run."
    )
    refuse_unless_allowed("tiles", allow, problem, f"Retune quickly with `ssd-tune search from={file}`.")
    return replace(config.spec, tiles=Tiles())


def _warn_if_unconfirmed_or_stale(config: FrozenConfig, file: Path, machine: Machine) -> None:
    if not config.confirmed:
        logger.warning(
            "%s is unconfirmed: its search was cut short or disturbed. Run it again on an idle machine.", file
        )
    tuned, here = config.software, software_versions(config.placement, machine)
    if changed := [name for name in tuned if name in here and here[name] != tuned[name]]:
        changes = ", ".join(f"{name} {tuned[name]} is now {here[name]}" for name in changed)
        logger.warning("Since %s was tuned, %s. Check it with `ssd-tune verify`.", file, changes)
