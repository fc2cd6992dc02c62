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
    """With the first draft. A preset downloads nothing, and any other model its config files alone."""
    planned = model.for_planning()
    draft = read_config(planned.draft_sources[0]) if planned.draft else None
    return make_plan(read_config(planned.target_source), draft, machine, demand, figures)


def plan_presets(
    machine: Machine, figures: Figures | None = None, demand: Demand | None = None
) -> dict[str, Plan]:
    """For the packaged presets."""
    files: list[Path] = sorted((packaged("conf") / "model").glob("[!_]*.yaml"))
    models = {file.stem: load_group(ModelSettings, "model", str(file)) for file in files}
    return {name: plan_models(model, machine, demand, figures) for name, model in models.items()}


def require_fit(plan: Plan, name: str) -> None:
    """Says what is needed, what is there, and which presets fit."""
    if plan.options:
        return
    fitting = [
        preset for preset, each in plan_presets(plan.machine, demand=plan.demand).items() if each.options
    ]
    cap = plan.demand.max_devices
    sentences = [
        f"{name} does not fit this machine.",
        plan.shortfall,
        f"The machine has {plan.machine}.",
        *plan.machine.notes,
        cap and f"The cap on devices is {cap}.",
        f"Presets that fit: {', '.join(fitting)}." if fitting else "No preset fits: free some memory.",
    ]
    raise InputError(" ".join(sentence for sentence in sentences if isinstance(sentence, str)), "model")
