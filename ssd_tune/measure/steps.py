"""The engine's steps in a run, each with its work and its time. The simulator's costs are fitted to them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean

from ssd_runtime.timeline import Span

_TARGET_PASSES = ("prefill", "decode", "verify")


@dataclass(frozen=True)
class TimedStep:
    """One pass of the target, with the drafting and the host's work since the pass before."""

    seconds: float
    entry: int
    """The place of its strategy in the policy."""
    batch: int
    proposals: int
    tokens: int = 0
    """Of prompts, like `draft_tokens`, which the draft read."""
    draft_tokens: int = 0
    position: float = 0.0
    """The mean of those tokens' positions in their prompts, like `draft_position`."""
    draft_position: float = 0.0
    count: int = 1
    """The steps of which this is the mean."""


def timed_steps(spans: Iterable[Span]) -> Iterator[TimedStep]:
    """Yields the steps of a timeline.

    The engine may have been idle before a step in which no request decodes. So that one counts only its own
    pass, and the draft's prefill before it.
    """
    ended, read = None, list[Span]()
    for span in sorted(spans, key=lambda each: each.end):
        if (span.track, span.name) == ("draft", "prefill"):
            read.append(span)
        if span.track != "target" or span.name not in _TARGET_PASSES:
            continue
        notes, draft_tokens = span.args, sum(each.args["tokens"] for each in read)
        own = span.end - span.start + sum(each.end - each.start for each in read if each.end <= span.start)
        yield TimedStep(
            span.end - ended if ended and notes["requests"] else own,
            notes["entry"],
            notes["requests"],
            notes["proposals"],
            notes.get("tokens", 0),
            draft_tokens,
            notes.get("position", 0),
            sum(each.args["tokens"] * each.args["position"] for each in read) / max(1, draft_tokens),
        )
        ended, read = span.end, []


def merged(steps: Iterable[TimedStep]) -> tuple[TimedStep, ...]:
    """Returns a mean step for each amount of work, so that a long run gives few."""
    alike = defaultdict(list)
    for each in steps:
        alike[replace(each, seconds=0.0, position=0.0, draft_position=0.0)].append(each)
    return tuple(
        replace(
            work,
            seconds=fmean(each.seconds for each in own),
            position=fmean(each.position for each in own),
            draft_position=fmean(each.draft_position for each in own),
            count=len(own),
        )
        for work, own in alike.items()
    )
