"""One timed run of some requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import fmean, median

import numpy as np

from ssd_runtime.outputs import Output, Round, Stats
from ssd_tune.measure.steps import TimedStep


@dataclass(frozen=True)
class RequestTiming:
    tokens: int
    """The output's length, without tokens that were drafted or verified past its end."""
    first_token_seconds: float
    decode_seconds: float
    """From the first token to the last."""
    cached: bool = False
    """Whether an earlier run's prefix cache may have shortened the wait for the first token."""
    token_ids: tuple[int, ...] = ()
    rounds: int = 0
    prompt: int | None = None
    """Equal for requests with one prompt."""
    free_tokens: int = 0
    """Of `tokens`, those after its grammar's end. They only kept the batch full."""
    free_rounds: int = 0
    ended: bool = True
    """False if the run was cut short first."""

    @property
    def seconds_per_token(self) -> float | None:
        """Time per output token, as `vllm bench serve` defines it."""
        return self.decode_seconds / (self.tokens - 1) if self.tokens > 1 else None


@dataclass(frozen=True)
class Proposed:
    """The means of some rounds' proposals, named as in `RoundShape`. The names are a stored format."""

    size: float
    variance: float
    copied: float
    copied_tokens: float
    drafted_size: float | None
    """Of those that the draft made."""

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> "Proposed":
        sizes, drafted = (
            [each.drafted for each in rounds],
            [each.drafted for each in rounds if not each.copied],
        )
        copied_tokens = sum(each.tokens for each in rounds if each.copied) / len(rounds)
        copied = 1 - len(drafted) / len(rounds)
        return cls(
            fmean(sizes), float(np.var(sizes)), copied, copied_tokens, fmean(drafted) if drafted else None
        )


@dataclass(frozen=True)
class Sample:
    """One timed run. `decode_*` cover the time with a full batch, so neither ramp-up nor tail."""

    concurrency: int
    requests: tuple[RequestTiming, ...]
    wall_seconds: float
    decode_tokens: int
    """A round after a grammar's end counts as a mean one of the others."""
    decode_seconds: float
    decode_rounds: int = 0
    """Summed over the requests, like the counts below."""
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    rejections: int = 0
    """Rounds in which the target refused a drafted token."""
    cache_lookups: int = 0
    cache_hits: int = 0
    joules: float | None = None
    disturbance: str | None = None
    """What else used the devices meanwhile, where that was watched."""
    hit_and_miss_seconds: tuple[float, float] | None = None
    """The median round after a cache hit, and after a miss. Only where requests ran alone and met both."""
    sum_order: str | None = None
    """The engine's `sum_order`. Samples with an equal one must have equal tokens."""
    time: float | None = None
    """The middle of the decoding, by `time.perf_counter`."""
    stalled: float = 1.0
    """The share of the timed passes at which some request had neither a cache hit nor a copy."""
    fast_paths: tuple[str, ...] = ()
    copied_tokens: int = 0
    """Of `accepted`, those that lookup proposed."""
    proposed: Proposed | None = None
    """In the timed rounds."""
    open_loop: bool = False
    """Whether requests came at fixed times. `concurrency` is then only their number."""
    steps: tuple[TimedStep, ...] = ()
    """Those of a search's run from an empty prefix cache."""

    @property
    def tokens_per_second(self) -> float:
        return self.decode_tokens / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def seconds_per_round(self) -> float:
        """The time of one pass of the target over the whole batch."""
        return self.decode_seconds * self.concurrency / max(1, self.decode_rounds)

    @classmethod
    def of_outputs(
        cls,
        outputs: Sequence[Output],
        concurrency: int,
        wall_seconds: float,
        cold: bool,
        ends: Sequence[int] = (),
    ) -> "Sample":
        """`ends` has each output's length without the free text that may follow its grammar."""
        ends = ends or [len(output.token_ids) for output in outputs]
        answers = list(map(_rounds_before, outputs, ends))
        stats = [output.stats for output in outputs]
        history = [each for stat in stats for each in stat.history]
        spans = [(_decode_start(s), s.history[-1].time) for s in stats if s.history and s.first_token_time]
        windows = fullest_windows(spans)
        counted = [each for each in history if any(start < each.time <= end for start, end in windows)]
        passes = {each.time for each in counted}
        yields = [tokens for answer in answers for time, tokens in answer if time in passes]
        stalled = {each.time for each in counted if not (each.hit or each.copied)}
        return cls(
            concurrency=concurrency,
            requests=tuple(
                RequestTiming(
                    tokens=len(output.token_ids),
                    first_token_seconds=output.stats.time_to_first_token or 0.0,
                    decode_seconds=output.stats.decode_seconds,
                    cached=not cold and output.stats.cached_tokens > 0,
                    token_ids=tuple(output.token_ids),
                    rounds=output.stats.rounds,
                    prompt=hash(tuple(output.prompt_token_ids)) if output.prompt_token_ids else None,
                    free_tokens=len(output.token_ids) - end,
                    free_rounds=output.stats.rounds - len(answer),
                    ended=output.finish_reason != "cancelled",
                )
                for output, end, answer in zip(outputs, ends, answers, strict=True)
            ),
            wall_seconds=wall_seconds,
            decode_tokens=round(len(counted) * fmean(yields or [each.tokens for each in counted] or [0])),
            decode_seconds=sum(end - start for start, end in windows),
            decode_rounds=len(counted),
            rounds=len(history),
            drafted=sum(each.drafted for each in history),
            accepted=sum(each.accepted for each in history),
            rejections=sum(bool(each.rejected) for each in history),
            copied_tokens=sum(each.accepted for each in history if each.copied),
            cache_lookups=sum(stat.cache_lookups for stat in stats),
            cache_hits=sum(stat.cache_hits for stat in stats),
            hit_and_miss_seconds=_hit_and_miss_seconds(stats) if concurrency == 1 else None,
            time=(windows[0][0] + windows[-1][1]) / 2 if windows else None,
            stalled=len(stalled) / len(passes) if passes else 1.0,
            proposed=Proposed.of(counted) if counted else None,
        )


def _decode_start(stats: Stats) -> float:
    """Returns when the request had its first token, and the draft had read its prompt."""
    reading = takewhile(lambda each: each.draft_prefill_tokens, stats.history[:-1])
    return max([stats.first_token_time or 0.0, *(each.time for each in reading)])


def _rounds_before(output: Output, end: int) -> list[tuple[float, int]]:
    """Returns the time and the tokens of each round that wrote some of the output's first `end` tokens."""
    rounds, left = [], end - 1
    for each in output.stats.history:
        if left > 0:
            rounds.append((each.time, min(each.tokens, left)))
        left -= each.tokens
    return rounds


def _hit_and_miss_seconds(stats: Sequence[Stats]) -> tuple[float, float] | None:
    rounds = [(b.hit, b.time - a.time) for stat in stats for a, b in pairwise(stat.history)]
    hits, misses = ([seconds for hit, seconds in rounds if hit is kind] for kind in (True, False))
    return (median(hits), median(misses)) if hits and misses else None


def fullest_windows(intervals: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Returns the stretches of time in which the most of these (start, end) pairs overlap."""
    events = sorted([(start, 1) for start, _ in intervals] + [(end, -1) for _, end in intervals])
    by_count: dict[int, list[tuple[float, float]]] = {}
    count = 0
    for (time, change), (following, _) in pairwise(events):
        count += change
        if count and following > time:
            by_count.setdefault(count, []).append((time, following))
    return by_count[max(by_count)] if by_count else []
