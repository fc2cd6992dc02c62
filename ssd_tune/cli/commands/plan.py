"""`ssd-tune plan`: the placements that fit, their predicted speed, and the machines that a load needs."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.errors import InputError
from ssd_runtime.hardware.machine import gibibytes
from ssd_runtime.spec import ModelSource
from ssd_runtime.speculation.imposed import imposed_rates
from ssd_runtime.validation import check_number
from ssd_tune.cli import plan_placements, plan_sizes
from ssd_tune.cli.terminal import Terminal
from ssd_tune.measure.traffic import Arrivals, Traffic
from ssd_tune.plan import Demand, fitting_plan
from ssd_tune.plan.figures import Figures, assumptions, read_figures
from ssd_tune.plan.hardware import HardwareSettings
from ssd_tune.plan.lengths import Lengths, estimated_traffic, fixed_traffic
from ssd_tune.plan.presets import draft_advice, planned_configs, rounding_advice, suggested_draft
from ssd_tune.plan.rounds import independent_rows
from ssd_tune.plan.sizing import MOST_BATCH, size_deployments
from ssd_tune.search.objective import Objective
from ssd_tune.settings import Group, ModelSettings
from ssd_tune.settings.defaults import DefaultInt, is_given
from ssd_tune.wording import model_label
from ssd_tune.workloads import Workload, WorkloadSettings, load_workload

_NO_PROMPTS = WorkloadSettings()
_ALONE, _BATCH = DefaultInt(1), DefaultInt(Demand.max_batch)
_MOST_STREAMS = 1024  # in the table of one engine's decoding


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: Annotated[ModelSettings, Group()]
    """The target and its draft."""
    hardware: Annotated[HardwareSettings, Group("local")]
    """This machine, or a described one."""
    workload: Annotated[WorkloadSettings, Group()] = _NO_PROMPTS
    """The traffic: a file or else prompt_tokens, the answers' length, and rates or concurrencies."""
    objective: Annotated[Objective, Group("latency")]
    """The limits on latency. A plan is for the fewest machines; capacity adds their highest rate."""
    prompt_tokens: int | None = None
    """The length of each prompt, in place of a workload's prompts. By default, 448."""
    prefix_tokens: int = 0
    """How many of those tokens all prompts share, as with a system prompt."""
    concurrency: int | tuple[int, ...] = _ALONE
    """Requests in flight, as workload.concurrency."""
    max_batch: int = _BATCH
    """The largest batch. If it is not given, a sized replica takes up to 128."""
    max_context: int = Demand.max_context
    """The longest prompt plus output, in tokens; at least the traffic's longest."""
    prefill_chunk: int | None = None
    """The budget of tokens for a pass, as in serve. By default, 1024 on GPUs and 128 on cores."""
    max_devices: int | None = None
    """A cap on one engine's GPUs, or on its cores where there is no GPU."""
    acceptance: float = Demand.acceptance
    """The assumed chance that the target keeps a drafted token. model.acceptance sets it too."""
    copied: float = Demand.copied
    """The assumed share of an answer's tokens that lookup copies right."""
    bringup: Path | None = None
    """A bringup.json, whose measured rates replace the stated ones."""


def run(settings: Settings, terminal: Terminal) -> int:
    model, objective, machine = settings.model, settings.objective, settings.hardware.machine()
    measured = read_figures(settings.bringup) if settings.bringup else Figures()
    stated, models = settings.hardware.figures(), planned_configs(model)
    workload, loads = _loads(settings, models[0].context)
    lengths = Lengths.of(next(iter(loads.values())))
    demand, figures = _demand(settings, loads, lengths), measured.over(stated)
    plan = fitting_plan(model, machine, demand, figures)
    limits = objective.simulated_limits
    batch = settings.max_batch if is_given(settings.max_batch) else MOST_BATCH
    # A replica's buffers are for its own batch, so a large fleet rules out no placement.
    replica = (
        plan
        if demand.concurrency == 1
        else fitting_plan(model, machine, replace(demand, concurrency=1), figures)
    )
    sizes = size_deployments(replica, models, figures, loads, limits, batch, objective.kind == "capacity")

    imposed, drafted = model.acceptance, bool(model.draft)
    basis = [
        *plan_sizes.assumptions(sizes, lengths, workload, plan.options[0].capacity.prefill_chunk),
        *assumptions(machine, measured, stated, demand.acceptance),
        plan_placements.proposal_assumptions(demand, drafted) if imposed is None else imposed_rates(imposed),
    ]
    if (growth := (shapes := models[0].shapes()).bytes_read(independent_rows(4)) / shapes.bytes_read(1)) > 1:
        basis.append(
            f"Assumed: a verify of four rows touches more experts, and reads {growth:.1f}× one row's weights."
        )
    suggested, advice = suggested_draft(model), rounding_advice(model, plan)
    target, draft = model_label(model.target, model.quantize), model.draft[0] if drafted else None
    planned = model.for_planning()
    sources = zip(("target", "draft"), (planned.target_source, *planned.draft_sources), strict=False)
    weights = {role: _weights(source) for role, source in sources}
    held = (f"{role} {', '.join(w['formats'])}, {gibibytes(w['bytes'])}" for role, w in weights.items())
    terminal.show(
        f"{target}, drafted by {draft}" if draft else target,
        f"Weights: {'; '.join(held)}",
        f"{settings.hardware.name}: {machine}",
        *machine.notes,
        "",
        f"Predictions at concurrency {demand.concurrency}, not measurements. `ssd-tune search` measures.",
        f"One engine's decoding, with {demand.traffic.context:,} tokens in each request:",
        plan_placements.table(plan),
        *(plan_placements.proposals(plan) if imposed is None else ()),
        *((plan_sizes.heading(limits), plan_sizes.table(sizes, limits)) if sizes else ()),
        *plan_placements.rejections(plan),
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
    deployments = [asdict(each) | {"name": str(each.placement)} for each in sizes]
    inputs = {"target": model.target, "draft": draft, "machine": machine, "demand": demand}
    results = {"assumptions": basis, "options": options, "rejected": rejected, "suggested_draft": suggested}
    formats = {"quantize": model.quantize, "weights": weights, "rounding_advice": advice}
    asked = {name: getattr(objective, name) for name in ("ttft_ms", "tpot_ms", "percentile")}
    sizing = {"lengths": lengths, "limits": asked, "deployments": deployments}
    terminal.document({"predicted": True, **inputs, **results, **formats, **sizing})
    return 0


def _loads(settings: Settings, context: int) -> tuple[Workload | None, dict[Arrivals, Traffic]]:
    """Returns the workload, if it names prompts, and the traffic of each concurrency and rate."""
    asked, given = settings.workload, settings.workload.given
    own = asked.concurrency if "concurrency" in given else ()
    several = settings.concurrency if isinstance(settings.concurrency, tuple) else (settings.concurrency,)
    listed = tuple(sorted(set(several))) if is_given(settings.concurrency) else ()
    counts = _either("concurrency", listed, "workload.concurrency", own, ())
    for count in counts:
        check_number("concurrency", count, 1, whole=True)
    if settings.objective.kind == "capacity" and all(isinstance(each, str) for each in asked.rate):
        raise InputError("A plan is for a given load. Add workload.rate=NUMBER.", "workload.rate")
    if settings.objective.kind == "throughput":
        raise InputError(
            "A plan is for the fewest machines at a given load. Leave out objective=throughput, and add "
            "concurrency=NUMBER to see the total speed there.",
            "objective",
        )
    if settings.objective.per_device:
        raise InputError("A plan is for the fewest machines. Leave out per_device.", "objective.per_device")
    rates = (Arrivals(rate=None if isinstance(each, str) else each) for each in asked.rate)
    loads = [*map(Arrivals, counts), *rates] or [Arrivals(1)]
    if asked.path or asked.name or asked.built_in != _NO_PROMPTS.built_in:
        if settings.prompt_tokens is not None or settings.prefix_tokens:
            raise InputError("The workload has its own prompts. Leave out prompt_tokens and prefix_tokens.")
        workload, timed = load_workload(asked), Arrivals()
        traffic = {
            kind: estimated_traffic(workload, context, kind) for kind in {each == timed for each in loads}
        }
        return workload, {each: traffic[each == timed] for each in loads}
    check_number("max_context", settings.max_context, 2, whole=True)
    room = min(context, settings.max_context)  # default lengths shrink to fit it
    answer = int(asked.max_tokens) if "max_tokens" in given else min(Demand.answer_tokens, room // 2)
    prompt = settings.prompt_tokens
    if prompt is None:
        prompt = min(Demand.prompt_tokens, room - min(answer, room // 2))
    return None, dict.fromkeys(loads, fixed_traffic(prompt, answer, settings.prefix_tokens, context))


def _demand(settings: Settings, loads: dict[Arrivals, Traffic], lengths: Lengths) -> Demand:
    imposed = Demand.acceptance if settings.model.acceptance is None else settings.model.acceptance
    cap = settings.objective.max_devices
    return Demand(
        max_batch=int(settings.max_batch),
        max_context=max(settings.max_context, *(Lengths.of(each).longest for each in loads.values())),
        max_devices=_either("max_devices", settings.max_devices, "objective.max_devices", cap, None),
        concurrency=min(max(each.concurrency or 1 for each in loads), _MOST_STREAMS),
        acceptance=_either("acceptance", settings.acceptance, "model.acceptance", imposed, Demand.acceptance),
        copied=settings.copied,
        prompt_tokens=round(lengths.prompt),
        answer_tokens=round(lengths.answer),
        prefill_chunk=settings.prefill_chunk,
    )


def _either(name: str, value: Any, other_name: str, other: Any, default: Any) -> Any:
    """Returns whichever of two settings with one meaning was given."""
    if default not in (value, other) and value != other:
        raise InputError(f"{name} and {other_name} differ. Give one of them.", name)
    return other if value == default else value


def _weights(source: ModelSource) -> dict[str, Any]:
    """Returns the formats of a model's layers, and the bytes of all its weights."""
    shapes = read_config(source).shapes()
    return {"formats": shapes.layer_formats, "bytes": shapes.weight_bytes}
