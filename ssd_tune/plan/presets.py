"""Plans for models by their settings, and the refusal of a machine that is too small."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from ssd_kernels.formats import ROUNDED
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.errors import InputError
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.spec import SELF_DRAFT
from ssd_tune.plan.figures import Figures
from ssd_tune.plan.planner import Demand, Plan, make_plan
from ssd_tune.settings import ModelSettings, load_group
from ssd_tune.settings.presets import packaged
from ssd_tune.wording import model_label


def plan_models(
    model: ModelSettings, machine: Machine, demand: Demand | None = None, figures: Figures | None = None
) -> Plan:
    """Plans the target with its first draft. A preset downloads nothing; other models, only their configs."""
    return make_plan(*planned_configs(model), machine, demand, figures)


def planned_configs(model: ModelSettings) -> tuple[ModelConfig, ModelConfig | None]:
    planned = model.for_planning()
    draft = read_config(planned.draft_sources[0]) if planned.draft else None
    return read_config(planned.target_source), draft


def fitting_plan(
    model: ModelSettings, machine: Machine, demand: Demand, figures: Figures | None = None
) -> Plan:
    """Returns the model's plan, or raises InputError if no placement fits."""
    plan = plan_models(model, machine, demand, figures)
    if not plan.options:
        require_fit(
            plan, model_label(model.name or model.target, model.quantize), rounding_advice(model, plan)
        )
    return plan


def rounding_advice(model: ModelSettings, plan: Plan) -> str | None:
    """Says which rounding would make a target fit that does not, or else free a GPU for its draft."""

    def is_enough(each: Plan) -> bool:
        return any(option.placement.draft == "gpu" or not plan.options for option in each.options)

    if is_enough(plan) or read_config(replace(model, quantize=None).for_planning().target_source).formats:
        return None
    for rounding in ROUNDED:
        if rounding == "int4" and SELF_DRAFT in model.draft:
            break
        if is_enough(plan_models(replace(model, quantize=rounding), plan.machine, plan.demand)):
            gain = "leave a GPU for the draft" if plan.options else "fit"
            other = "" if SELF_DRAFT in model.draft else "name a quantised checkpoint, or "
            return (
                f"In {rounding.removeprefix('int')} bits it would {gain}: {other}add "
                f"model.quantize={rounding}. That changes the output."
            )
    return None


def plan_presets(
    machine: Machine, figures: Figures | None = None, demand: Demand | None = None
) -> dict[str, Plan]:
    return {name: plan_models(model, machine, demand, figures) for name, model in _presets().items()}


def suggested_draft(model: ModelSettings) -> str | None:
    """Returns, for a target with no draft, the much smaller one of a preset of its family and vocabulary."""
    if model.draft:
        return None
    target = read_config(model.for_planning().target_source)
    for preset in (each.for_planning() for each in _presets().values() if each.draft):
        theirs, draft = read_config(preset.target_source), read_config(preset.draft_sources[0])
        is_alike = target.family == theirs.family and target.vocabulary in (
            theirs.vocabulary,
            draft.vocabulary,
        )
        if is_alike and 2 * draft.shapes().weight_bytes < target.shapes().weight_bytes:
            return preset.draft[0]
    return None


def draft_advice(draft: str) -> str:
    return (
        f"A draft may be faster, and one suits this family and vocabulary. To try it, add model.draft={draft}"
    )


@cache
def _presets() -> dict[str, ModelSettings]:
    files: list[Path] = sorted((packaged("conf") / "model").glob("[!_]*.yaml"))
    return {file.stem: load_group(ModelSettings, "model", str(file)) for file in files}


def require_fit(plan: Plan, name: str, advice: str | None = None) -> None:
    """Raises InputError if no placement fits, saying what is needed, what is there and which presets fit."""
    if plan.options:
        return
    plans = plan_presets(plan.machine, demand=plan.demand)
    fitting = [preset for preset, each in plans.items() if each.options]
    cap = plan.demand.max_devices
    sentences = [
        f"{name} does not fit this machine.",
        plan.shortfall,
        f"The machine has {plan.machine}.",
        *plan.machine.notes,
        f"The cap on devices is {cap}." if cap else None,
        advice,
        f"Presets that fit: {', '.join(fitting)}." if fitting else "No preset fits: free some memory.",
    ]
    raise InputError(" ".join(filter(None, sentences)), "model")
