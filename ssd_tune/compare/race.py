"""Runs each mode alone on the hardware, and keeps when each piece of its answer came."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ssd_runtime import Delta, Engine, EngineError, InputError, Output, SamplingParams
from ssd_runtime.frozen import Opened
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.policy import Mode, Policy
from ssd_runtime.spec import EngineSpec
from ssd_runtime.timeline import Span
from ssd_tune.compare.bench import baseline_spec


@dataclass(frozen=True)
class Moment:
    """An answer so far. The clock starts at the first token, so every mode leaves the line together."""

    seconds: float
    text: str
    tokens: int
    hits: int
    misses: int

    @property
    def tokens_per_second(self) -> float:
        return (self.tokens - 1) / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Lap:
    mode: Mode
    setting: str
    placement: str
    token_ids: Sequence[int]
    moments: Sequence[Moment]
    spans: Sequence[Span]

    def at(self, seconds: float) -> Moment:
        return next(moment for moment in reversed(self.moments) if moment.seconds <= seconds)


def racing_spec(opened: Opened, mode: Mode, draft: str | None, allow: Collection[str]) -> EngineSpec:
    """The search's best for this mode; if it has none, the tuned draft on a default placement."""
    try:
        return baseline_spec(opened, mode, draft, allow)
    except InputError:
        tuned = opened.spec
        if tuned.draft is None:
            raise
        policy = Policy.always(replace(tuned.policy.at(1), mode=mode))
        context = tuned.capacity.max_context
        return default_spec(tuned.target, tuned.draft, policy, numerics=tuned.numerics, max_context=context)


def run_lap(engine: Engine, mode: Mode, prompt: Sequence[int], params: SamplingParams) -> Lap:
    engine.generate(
        [prompt[:1]], replace(params, max_tokens=8, ignore_eos=True)
    )  # first touch of every buffer
    with engine.timeline() as spans:
        deltas = list(engine.stream(prompt, params))
    output = deltas[-1].output
    if output is None:
        raise EngineError("The engine stopped before the answer was complete.")
    setting, placement = engine.spec.policy.at(1).label, str(engine.spec.placement)
    return Lap(mode, setting, placement, output.token_ids, _moments(deltas, output), spans)


def _moments(deltas: Sequence[Delta], output: Output) -> list[Moment]:
    """The first delta is the prompt's pass, and each later one a round."""
    start = output.stats.first_token_time or output.stats.arrival
    moments = [Moment(0.0, deltas[0].text, 1, 0, 0)]
    for delta, each in zip(deltas[1:], output.stats.history, strict=True):
        last = moments[-1]
        hits, misses = last.hits + (each.hit is True), last.misses + (each.hit is False)
        moments.append(
            Moment(each.time - start, last.text + delta.text, last.tokens + each.tokens, hits, misses)
        )
    return moments
