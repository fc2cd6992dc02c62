"""`ssd-tune plan`: the placements that fit and their predicted speed. It needs no weights."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

from rich import box
from rich.console import RenderableType
from rich.table import Table

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.errors import InputError
from ssd_runtime.hardware.machine import GIB, gibibytes
from ssd_runtime.spec import ModelSource
from ssd_runtime.speculation.imposed import imposed_rates
from ssd_tune.cli.terminal import Terminal, table_of
from ssd_tune.plan import Demand, Option, Plan, fitting_plan
from ssd_tune.plan.figures import Figures, assumptions, read_figures
from ssd_tune.plan.hardware import HardwareSettings
from ssd_tune.plan.presets import draft_advice, rounding_advice, suggested_draft
from ssd_tune.settings import Group, ModelSettings
from ssd_tune.wording import model_label

_KINDS = {
    "ar": "AR",
    "sd": "Fixed chain",
    "confidence": "Stops when unsure",
    "tree": "Tree",
    "lookup": "Lookup",
}
_LOOK: dict[str, Any] = {"box": box.SIMPLE_HEAD, "collapse_padding": True, "pad_edge": False}


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: Annotated[ModelSettings, Group()]
    """The target and its draft."""
    hardware: Annotated[HardwareSettings, Group("local")]
    """This machine, or a described one."""
    concurrency: int = Demand.concurrency
    """Requests in flight, for the predicted speeds."""
    max_batch: int = Demand.max_batch
    """The largest batch to hold memory for."""
    max_context: int = Demand.max_context
    """The longest prompt plus output, in tokens."""
    max_devices: int | None = None
    """A cap on GPUs, or on cores where there is no GPU."""
    acceptance: float = Demand.acceptance
    """The assumed chance that the target keeps a drafted token. model.acceptance sets it too."""
    copied: float = Demand.copied
    """The assumed share of an answer's tokens that lookup copies right."""
    bringup: Path | None = None
    """A bringup.json, whose measured rates replace the stated ones."""


def run(settings: Settings, terminal: Terminal) -> int:
    demand = Demand(**{field.name: getattr(settings, field.name) for field in fields(Demand)})
    if (imposed := settings.model.acceptance) is not None:
        if demand.acceptance not in (Demand.acceptance, imposed):
            raise InputError("acceptance and model.acceptance differ. Give one of them.", "acceptance")
        demand = replace(demand, acceptance=imposed)
    measured = read_figures(settings.bringup) if settings.bringup else Figures()
    model, machine = settings.model, settings.hardware.machine()
    stated = settings.hardware.figures()
    plan = fitting_plan(model, machine, demand, measured.over(stated))
    basis = assumptions(machine, measured, stated, demand.acceptance)
    basis.append(
        _proposal_assumptions(demand, bool(model.draft)) if imposed is None else imposed_rates(imposed)
    )
    suggested, advice = suggested_draft(model), rounding_advice(model, plan)
    target, draft = model_label(model.target, model.quantize), model.draft[0] if model.draft else None
    planned = model.for_planning()
    sources = zip(("target", "draft"), (planned.target_source, *planned.draft_sources), strict=False)
    weights = {role: _weights(source) for role, source in sources}
    sizes = (f"{role} {', '.join(w['formats'])}, {gibibytes(w['bytes'])}" for role, w in weights.items())
    terminal.show(
        f"{target}, drafted by {draft}" if draft else target,
        f"Weights: {'; '.join(sizes)}",
        f"{settings.hardware.name}: {machine}",
        *machine.notes,
        "",
        f"Predictions at concurrency {demand.concurrency}, not measurements. `ssd-tune search` measures.",
        _table(plan),
        *(_proposals(plan) if imposed is None else ()),
        *_rejections(plan),
        *basis,
        *([draft_advice(suggested)] if suggested else ()),
        *([advice] if advice else ()),
    )
    options = [
        asdict(each)
        | {"name": str(each.placement), "mode": each.mode, "speed": each.speed, "node_speed": each.node_speed}
        for each in plan.options
    ]
    rejected = [asdict(each) | {"name": str(each.placement)} for each in plan.rejected]
    inputs = {"target": model.target, "draft": draft, "machine": machine, "demand": demand}
    results = {"assumptions": basis, "options": options, "rejected": rejected, "suggested_draft": suggested}
    formats = {"quantize": model.quantize, "weights": weights, "rounding_advice": advice}
    terminal.document({"predicted": True, **inputs, **results, **formats})
    return 0


def _weights(source: ModelSource) -> dict[str, Any]:
    """Returns the formats of a model's layers, and the bytes of all its weights."""
    shapes = read_config(source).shapes()
    formats = dict.fromkeys(shape.format for layer in shapes.per_layer for shape in layer)
    return {"formats": list(formats), "bytes": shapes.weight_bytes}


def _table(plan: Plan) -> Table:
    rows = [
        {
            "Placement": str(option.placement),
            "Mode": option.mode.upper(),
            "K": str(option.draft_length) if option.draft_length else None,
            "GiB per\ndevice": _memory(option),
            "KV\ntokens": f"{option.capacity.kv_pages * option.capacity.page_size:,}",
            "Predicted\ntok/s": f"{option.speed:.0f}" if option.speed else "unknown",
            "Replicas": str(option.replicas),
            "Predicted\nper node": f"{option.node_speed:.0f}" if option.node_speed else "unknown",
            "Idle\nGPUs": str(option.idle_gpus) if plan.machine.gpus else None,
        }
        for option in plan.options
    ]
    return table_of(rows, left=["Placement"], **_LOOK)


def _proposals(plan: Plan) -> list[RenderableType]:
    """Returns a table of SD's speed by kind of proposal, with a row for each placement of the target."""
    drafts_first = sorted(plan.options, key=lambda each: each.placement.draft == "none")
    rows: dict[str, dict[str, str | None]] = {}
    for option in (each for each in drafts_first if each.proposals):
        speeds: dict[Any, float] = {
            **option.speeds,
            **{kind: each.speed for kind, each in option.proposals.items()},
        }
        cells = {title: f"{speeds[kind]:.0f}" if kind in speeds else None for kind, title in _KINDS.items()}
        target = str(replace(option.placement, draft="none"))
        rows.setdefault(target, {"Target on": target, **cells})
    if not rows:
        return []
    return [
        "Predicted tok/s in SD, by what is proposed:",
        table_of(list(rows.values()), ["Target on"], **_LOOK),
    ]


def _proposal_assumptions(demand: Demand, drafted: bool) -> str:
    lookup = (
        f"Lookup is assumed to copy {demand.copied:.0%} of the answer, which depends wholly on the text. Set "
        "copied= to about 0.15 for chat, or 0.8 for edits."
    )
    draft = " The draft's probabilities are assumed to be true chances. Only a search prices these under SSD."
    return lookup + draft * drafted


def _rejections(plan: Plan) -> list[str]:
    """Lists the rejected placements, but not those with a draft where the target alone does not fit."""
    rejected = {each.placement for each in plan.rejected}
    return [
        f'Rejected: "{each.placement}" {each.reason}.'
        for each in plan.rejected
        if each.placement.draft == "none"
        or replace(each.placement, draft="none", draft_cores=0) not in rejected
    ]


def _memory(option: Option) -> str:
    """Formats the GiB on the target's fullest device, and on the draft's own if it has one."""
    sizes = [f"{(each.weights + each.working + each.kv_pool) / GIB:.1f}" for each in option.memory]
    return f"{sizes[0]} + {sizes[-1]}" if option.placement.draft_is_worker and len(sizes) > 1 else sizes[0]
