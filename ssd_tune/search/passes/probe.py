"""The probe pass: finds the machine's devices, and reads the workload and any earlier frozen file."""

import math
from dataclasses import dataclass, replace

from ssd_runtime.errors import InputError
from ssd_runtime.frozen import FrozenConfig, read_frozen
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.spec import SELF_DRAFT
from ssd_tune.search.settings import SearchSettings
from ssd_tune.settings import ModelSettings
from ssd_tune.workloads import Workload, load_workload


@dataclass(frozen=True)
class Inputs:
    settings: SearchSettings
    model: ModelSettings
    workload: Workload
    machine: Machine
    earlier: FrozenConfig | None


def probe(settings: SearchSettings) -> Inputs:
    earlier = read_frozen(settings.from_) if settings.from_ else None
    model = settings.model or _earlier_models(settings, earlier)
    return Inputs(settings, model, _workload(settings), probe_machine(), earlier)


def _earlier_models(settings: SearchSettings, earlier: FrozenConfig | None) -> ModelSettings:
    if earlier is None:
        raise InputError(
            "model is required. Add model=NAME (`ssd-tune search --help` lists the presets), or "
            "model.target=ID_OR_DIR, with model.draft=ID_OR_DIR if it has a draft.",
            "model",
        )
    if earlier.models.random:
        message = f"{settings.from_} was made on random weights. Name the models with model=."
        raise InputError(message, "model")
    target = earlier.models.target
    drafts = [setup.draft for setup in (earlier.tuned, *earlier.baselines.values()) if setup.draft]
    return ModelSettings(
        target=target.name,
        draft=tuple(SELF_DRAFT if each.quantize and each.is_from(target) else each.name for each in drafts),
        name=earlier.models.preset,
        revisions={each.name: each.revision for each in (target, *drafts) if each.revision},
        quantize=target.quantize,
    )


def _workload(settings: SearchSettings) -> Workload:
    """Reads the workload. At a rate the batch may have any size, so a few up to the largest are timed."""
    workload = load_workload(settings.workload)
    if "concurrency" in settings.workload.given or not (
        workload.rate or settings.objective.kind == "capacity"
    ):
        return workload
    most = max(settings.space.max_batch or [settings.max_batch])
    steps = max(1, math.ceil(math.log2(most) / 2))
    return replace(
        workload, concurrency=tuple(sorted({round(most ** (n / steps)) for n in range(steps + 1)}))
    )
