"""Runs each mode alone on the hardware, and keeps when each piece of its answer came."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ssd_runtime import Delta, Engine, EngineError, Output, SamplingParams
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.policy import Mode
from ssd_runtime.timeline import Span


@dataclass(frozen=True)
class Snapshot:
    """An answer so far. The clock starts at the first token, so that prefill counts for no mode."""

    seconds: float
    text: str
    tokens: int
    hits: int
    misses: int
    rounds: int = 0
    copied: int = 0
    """The tokens that lookup proposed and the target kept."""
    copied_text: tuple[tuple[int, int], ...] = ()
    """The start and end of each stretch of them in `text`."""

    @property
    def tokens_per_second(self) -> float:
        return (self.tokens - 1) / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Run:
    mode: Mode
    setting: str
    placement: str
    token_ids: Sequence[int]
    snapshots: Sequence[Snapshot]
    spans: Sequence[Span]
    copies: bool = False

    def at(self, seconds: float) -> Snapshot:
        return next(snapshot for snapshot in reversed(self.snapshots) if snapshot.seconds <= seconds)


def run_mode(engine: Engine, mode: Mode, prompt: Sequence[int], params: SamplingParams) -> Run:
    warm_up = replace(params, max_tokens=8, ignore_eos=True)
    engine.generate([prompt[:1]], warm_up)  # touches every buffer once
    with engine.timeline() as spans:
        deltas = list(engine.stream(prompt, params))
    output = deltas[-1].output
    if output is None:
        raise EngineError("The engine stopped before the answer was complete.")
    strategy, snapshots = engine.spec.policy.at(1), _snapshots(deltas, output, engine.tokenizer)
    copies = mode != "ar" and strategy.proposer != "model"
    return Run(mode, strategy.label, str(engine.spec.placement), output.token_ids, snapshots, spans, copies)


def _snapshots(deltas: Sequence[Delta], output: Output, tokenizer: Tokenizer | None) -> list[Snapshot]:
    """Returns a snapshot for the prompt's pass, which gives the first delta, and one for each round."""
    start = output.stats.first_token_time or output.stats.arrival
    snapshots = [Snapshot(0.0, deltas[0].text, 1, 0, 0)]
    lookups: Counter[bool | None] = Counter()
    for delta, each in zip(deltas[1:], output.stats.history, strict=True):
        last = snapshots[-1]
        lookups[each.hit] += 1
        text, tokens = last.text + delta.text, last.tokens + each.tokens
        copied, stretches = each.accepted if each.copied else 0, last.copied_text
        if copied and tokenizer:
            bonus = tokenizer.decode(delta.token_ids[copied:])
            stretches += ((len(last.text), len(last.text + delta.text.removesuffix(bonus))),)
        counts = lookups[True], lookups[False], last.rounds + 1, last.copied + copied
        snapshots.append(Snapshot(each.time - start, text, tokens, *counts, stretches))
    return snapshots
