"""Shows the deployments that `plan` has sized, and what they rest on."""

from collections.abc import Sequence

from rich.table import Table

from ssd_tune.cli.terminal import COMPACT
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.plan.lengths import Lengths
from ssd_tune.plan.size import Size
from ssd_tune.plan.sizing import MOST_LOAD
from ssd_tune.simulation import Limits
from ssd_tune.wording import duration, number, whole
from ssd_tune.workloads import Workload
from ssd_tune.workloads.workload import CHARACTERS_PER_TOKEN


def heading(limits: Limits) -> str:
    pairs = ("TTFT", limits.ttft), ("time per token", limits.tpot)
    parts = [f"p{limits.percentile:g} {name} within {duration(limit)}" for name, limit in pairs if limit]
    goal = f"for {' and '.join(parts)}" if parts else "with no limit on latency"
    return f"Predicted deployment on the fewest machines, {goal}:"


def table(sizes: Sequence[Size], limits: Limits) -> Table:
    """Returns a table with a column for each load."""
    columns = [_column(each, limits) for each in sizes]
    result = Table("", **COMPACT)
    for each in sizes:
        result.add_column(str(each.arrivals), justify="right", overflow="fold")
    for title in columns[0]:
        if any(column[title] for column in columns):
            result.add_row(title, *(column[title] or "-" for column in columns))
    return result


def _column(size: Size, limits: Limits) -> dict[str, str | None]:
    tail, has_limits = f"p{limits.percentile:g}", bool(limits.ttft or limits.tpot)
    deployment = {
        "Replicas": whole(size.replicas),
        "GPUs": f"{size.gpus:,}" if size.gpus else None,
        "Cores": f"{size.cores:,}" if size.cores else None,
        "Machines": whole(size.machines),
        "A replica's max_batch": str(size.max_batch),
        "Its KV tokens": f"{size.kv_tokens:,}",
        "Its requests in flight": f"{size.in_flight:.1f}",
        "Tokens/s in all": whole(size.tokens_per_second),
        "Requests/s within limits": number(size.goodput) if has_limits else None,
        "Highest requests/s": number(size.highest_rate) if size.highest_rate else None,
    }
    return {
        "Limits": ("met" if size.limits_met else "NOT MET") if has_limits else None,
        "Placement": str(size.placement),
        "Decoding": f"{size.mode.upper()} K={size.draft_length}" if size.draft_length else "AR",
        f"TTFT, median / {tail}": _pair(size.ttft_ms, size.tail_ttft_ms),
        f"Time per token, median / {tail}": _pair(size.tpot_ms, size.tail_tpot_ms),
        **(deployment if size.limits_met else dict.fromkeys(deployment)),
    }


def _pair(*milliseconds: float) -> str:
    return " / ".join(duration(each / 1000) for each in milliseconds)


def assumptions(sizes: Sequence[Size], lengths: Lengths, workload: Workload | None, chunk: int) -> list[str]:
    shared = f", of which {lengths.shared:,.0f} may be in the prefix cache," if lengths.shared else ""
    sizes_text = f"prompts of {lengths.prompt:,.0f} tokens{shared} and answers of {lengths.answer:,.0f}"
    if workload is None:
        traffic = f"Traffic: {sizes_text}. Set prompt_tokens= and workload.max_tokens=, or workload.path=."
    else:
        traffic = (
            f"Traffic: {workload.rows:,} rows of {workload.name}, on average {sizes_text}. The longest "
            f"request has {lengths.longest:,}."
        )
        if not workload.is_trace:
            traffic += (
                f" A token is taken to be {CHARACTERS_PER_TOKEN} characters, and every answer to reach its "
                "max_tokens."
            )
    if not sizes:
        return [traffic]
    counted = min(each.simulated_requests for each in sizes)
    sentences = [
        traffic,
        f"The engine's scheduler ran {counted} requests of one replica on predicted times, with fixed "
        f"chains and prefill_chunk={chunk}. Replicas share the load evenly.",
    ]
    if not all(each.arrivals.concurrency for each in sizes):
        sentences.append(f"A replica gets at most {MOST_LOAD:.0%} of the rate that fills it. None is spare.")
    if any(each.arrivals == Arrivals() for each in sizes):
        sentences.append("The latencies at the log's times are those of its busiest stretch.")
    if not all(each.limits_met for each in sizes):
        sentences.append(
            "Where no placement meets the limits, the nearest is shown, with one request at a time."
        )
    return sentences
