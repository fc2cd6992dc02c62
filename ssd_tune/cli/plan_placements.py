"""Shows the placements of a plan: their memory and predicted speed, and why any was rejected."""

from typing import Any

from rich.console import RenderableType
from rich.table import Table

from ssd_runtime.hardware.machine import GIB
from ssd_tune.cli.terminal import COMPACT, table_of
from ssd_tune.plan import Demand, Option, Plan

_KINDS = {
    "ar": "AR",
    "sd": "Fixed chain",
    "confidence": "Stops when unsure",
    "tree": "Tree",
    "lookup": "Lookup",
}


def table(plan: Plan) -> Table:
    is_capped = any(each.batch < plan.demand.concurrency for each in plan.options)
    rows = [
        {
            "Placement": str(option.placement),
            "Mode": option.mode.upper(),
            "K": str(option.draft_length) if option.draft_length else None,
            "GiB per\ndevice": _memory(option),
            "KV\ntokens": f"{option.capacity.kv_slots:,}",
            "Batch": str(option.batch) if is_capped else None,
            "Predicted\ntok/s": f"{option.speed:.0f}" if option.speed else "unknown",
            "Replicas": str(option.replicas),
            "Predicted\nper node": f"{option.node_speed:.0f}" if option.node_speed else "unknown",
            "Idle\nGPUs": str(option.idle_gpus) if plan.machine.gpus else None,
        }
        for option in plan.options
    ]
    return table_of(rows, left=["Placement"], **COMPACT)


def proposals(plan: Plan) -> list[RenderableType]:
    """Returns a table of SD's speed by kind of proposal, with a row for each placement of the target."""
    drafts_first = sorted(plan.options, key=lambda each: each.placement.draft == "none")
    rows: dict[str, dict[str, str | None]] = {}
    for option in (each for each in drafts_first if each.proposals):
        speeds: dict[Any, float] = {
            **option.speeds,
            **{kind: each.speed for kind, each in option.proposals.items()},
        }
        cells = {title: f"{speeds[kind]:.0f}" if kind in speeds else None for kind, title in _KINDS.items()}
        target = str(option.placement.without_draft())
        rows.setdefault(target, {"Target on": target, **cells})
    if not rows:
        return []
    return [
        "Predicted tok/s in SD, by what is proposed:",
        table_of(list(rows.values()), ["Target on"], **COMPACT),
    ]


def proposal_assumptions(demand: Demand, drafted: bool) -> str:
    lookup = (
        f"Lookup is assumed to copy {demand.copied:.0%} of the answer, which depends wholly on the text. Set "
        "copied= to about 0.15 for chat, or 0.8 for edits."
    )
    draft = " The draft's probabilities are assumed to be true chances. Only a search prices these under SSD."
    return lookup + draft * drafted


def rejections(plan: Plan) -> list[str]:
    """Lists the rejected placements, but not those with a draft where the target alone does not fit."""
    rejected = {each.placement for each in plan.rejected}
    return [
        f'Rejected: "{each.placement}" {each.reason}.'
        for each in plan.rejected
        if each.placement.draft == "none" or each.placement.without_draft() not in rejected
    ]


def _memory(option: Option) -> str:
    """Formats the GiB on the target's fullest device, and on the draft's own if it has one."""
    sizes = [f"{(each.weights + each.working + each.kv_pool) / GIB:.1f}" for each in option.memory]
    return f"{sizes[0]} + {sizes[-1]}" if option.placement.draft_is_worker and len(sizes) > 1 else sizes[0]
