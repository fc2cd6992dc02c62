"""The notes under a search's tables: the prompts' lengths, how figures were derived, and cautions."""

from ssd_runtime.wording import counted
from ssd_tune.report.loads import status_of
from ssd_tune.report.outcomes import outcomes
from ssd_tune.results.evidence import Evidence
from ssd_tune.results.search_record import SearchRecord
from ssd_tune.wording import FILLED, constraints, percent


def limits_untimed(evidence: Evidence) -> bool:
    winner = evidence.contender("winner")
    if winner and winner.capacity and winner.meets_limits is None:
        return True
    untimed = (status_of(each.latencies) == "not timed" for each in (winner.loads if winner else ()))
    return any(untimed) or any(each.winner.limits == "not timed" for each in outcomes(evidence))


def lengths(evidence: Evidence) -> str:
    """Returns the lengths of the prompts and the answers, in a sentence or two."""
    workload, text = evidence.workload, ""
    if workload.prompt_tokens:
        text = "The median prompt has {:,} tokens, and the longest {:,}. ".format(*workload.prompt_tokens)
    if workload.filled:
        text += f"{FILLED} "
    if workload.shared_prefix:
        text += f"Shared prefixes are {percent(workload.shared_prefix)} of the prompts' tokens. "
    if workload.from_rows:
        text += f"Each request has its own {', '.join(workload.from_rows)}. "
    if counts := constraints(workload.prompts, workload.with_tools, workload.with_grammar):
        text += f"{counts} "
    if 0 < workload.measured_tokens < workload.output_tokens:
        cut = f"{workload.measured_tokens:,} of {workload.output_tokens:,}"
        return f"{text}Answers were cut to {cut} tokens, to fit the budget."
    return f"{text}Answers have up to {counted(workload.output_tokens, 'token')}."


def derivations(evidence: Evidence) -> list[str]:
    """Returns a sentence for each kind of figure that is not a row's own reading of the clock."""
    found, sentences = outcomes(evidence), []
    if any(row.result.speed.basis == "replay" for each in found for row in each.rows):
        sentences.append(
            "Replayed: the row's own time per round, with tokens per round and hits from a trace that all "
            "rows share. Its prompts and tokens are the trace's, and its rounds are those that were timed."
        )
    name = next((each.objective for each in found if each.objective), "")
    if any(load.simulated for each in evidence.contenders for load in each.loads):
        sentences.append(
            "Simulated: the engine's own scheduler on the workload's requests, with the times of steps "
            "fitted to any real runs. It decides the limits, unless the real requests are clearly over one."
        )
    elif name and not name.startswith("latency") and not any(each.loads for each in evidence.contenders):
        sentences.append(
            f"{name.capitalize()} adds a prefill time, shared by the rows of one engine or predicted."
        )
    return sentences


def cautions(record: SearchRecord) -> list[str]:
    untimed = limits_untimed(record.evidence)
    rows = [row for outcome in outcomes(record.evidence) for row in outcome.rows]
    missing = {row.name for row in rows if row.limits == "missed"}
    unknown = ", ".join(sorted({row.name for row in rows if row.limits == "not timed"} - missing))
    winner = record.evidence.contender("winner")
    conditions = {
        "The search was interrupted.": record.interrupted,
        "Unconfirmed: the winner had no full, undisturbed check on held-out prompts.": (
            not record.evidence.confirmed
        ),
        "Random weights: step times are real, acceptance is not, and this config cannot be served.": (
            record.random_weights and record.acceptance is None
        ),
        "Random weights: the times are real, but every draft is given the same acceptance and hits. Output "
        "was not compared with AR's, and this config cannot be served.": record.acceptance is not None,
        "No setting met the objective's limits. The nearest is shown.": record.limits_met is False,
        f"Not timed against the limits, so not ruled out: {unknown}.": (
            record.limits_met is False and unknown
        ),
        "The capacity may be held back by max_batch, which is at its highest. Search with a larger one.": (
            winner
            and winner.capacity
            and 1 < (winner.max_batch or 0) == record.evidence.workload.concurrency[-1]
        ),
        "The winner was not timed against every limit, so it may miss one.": untimed,
        "The winner's output was not compared with AR's. `ssd-tune verify` does that.": (
            winner and winner.outputs == "not_compared" and not record.random_weights
        ),
    }
    return [text for text, holds in conditions.items() if holds]
