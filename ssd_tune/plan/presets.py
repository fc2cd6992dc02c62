"""Plans for models by their settings, and the refusal of a machine that is too small."""

from pathlib import Path

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.errors import InputError
from ssd_runtime.hardware.machine import Machine
from ssd_tune.plan.figures import Figures
from ssd_tune.plan.planner import Demand, Plan, make_plan
from ssd_tune.settings import ModelSettings, load_group
from ssd_tune.settings.presets import packaged


def plan_models(
    model: ModelSettings, machine: Machine, demand: Demand | None = None, figures: Figures | None = None
) -> Plan:
    """Plans the target with its first draft. A preset downloads nothing; other models, only their configs."""
    planned = model.for_planning()
    draft = read_config(planned.draft_sources[0]) if planned.draft else None
    return make_plan(read_config(planned.target_source), draft, machine, demand, figures)


def plan_presets(
    machine: Machine, figures: Figures | None = None, demand: Demand | None = None
) -> dict[str, Plan]:
    files: list[Path] = sorted((packaged("conf") / "model").glob("[!_]*.yaml"))
    models = {file.stem: load_group(ModelSettings, "model", str(file)) for file in files}
    return {name: plan_models(model, machine, demand, figures) for name, model in models.items()}


def require_fit(plan: Plan, name: str) -> None:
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
        f"Presets that fit: {', '.join(fitting)}." if fitting else "No preset fits: free some memory.",
    ]
    raise InputError(" ".join(filter(None, sentences)), "model")
