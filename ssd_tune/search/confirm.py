"""The confirm pass: the finalists and baselines by the wall clock, and the winner among them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean, geometric_mean, harmonic_mean

from ssd_runtime.errors import EngineError
from ssd_tune.measure import Interval, Load, Percentiles, Sample, Speed, speedup, summarize
from ssd_tune.measure.statistics import interval_around, percentile, pooled_speed
from ssd_tune.results.evidence import Agreement, Role
from ssd_tune.search.agreement import agreement, worst
from ssd_tune.search.budget import Budget
from ssd_tune.search.finalists import Finalists, on_default_tiles
from ssd_tune.search.heats import Heats
from ssd_tune.search.lineup import Judge, Lineup
from ssd_tune.search.objective import Figures, Merit, Objective
from ssd_tune.search.observation import Observation
from ssd_tune.search.replay import accepts_as_traced
from ssd_tune.search.rig import RunFailed
from ssd_tune.search.site import Setup
from ssd_tune.search.trials import Trials

_HEATS_SHARE = 0.96  # the rest is for the longest request, and for default tiles if the winner changes
_OVERRUN = 0.05  # of the budget, for a baseline that could not be foreseen
_CLEAN_ROUNDS = 3
_SEARCH_WEIGHT = 0.4


@dataclass(frozen=True)
class Ranking:
    """How the contenders fared."""

    roles: Mapping[Role, Lineup]
    speeds: Mapping[Setup, Speed]
    speedups: Mapping[Setup, Interval]
    merits: Mapping[Setup, Merit]
    outputs: Mapping[Role, Agreement] = field(default_factory=dict)
    confirmed: bool = False
    measured_tokens: int = 0
    warnings: tuple[str, ...] = ()


def _roles(judge: Judge, hand_set: Lineup | None) -> dict[Role, Lineup]:
    found: dict[Role, Lineup | None] = {
        "ar": judge.best(["ar"]),
        "sd": judge.best(["sd"]),
        "ssd": judge.best(["ssd"]),
        "hand_set_ssd": hand_set if hand_set and set(hand_set.setups) <= set(judge.setups) else None,
        "winner": judge.winner(),
    }
    return {role: lineup for role, lineup in found.items() if lineup}


def unconfirmed(finalists: Finalists, trials: Trials) -> Ranking:
    """From the search's own figures."""
    roles, speeds = _roles(finalists.judge, finalists.hand_set), finalists.speeds
    setups = {setup for lineup in roles.values() for setup in lineup.setups}
    plain = {each.concurrency: speeds[each] for each in roles["ar"].setups} if "ar" in roles else {}

    def speed(setup: Setup) -> Speed:
        replayed, level = trials.predictor.replay(setup.site, setup.strategy), setup.concurrency
        found = Speed(level, 0, Interval(speeds[setup]), speeds[setup] / level)
        hit_rate = replayed.hit_rate if replayed.cache_lookups else None
        return replace(found, tokens_per_round=replayed.tokens_per_round, hit_rate=hit_rate)

    return Ranking(
        roles,
        speeds={each: speed(each) for each in setups},
        speedups={each: Interval(speeds[each] / plain[each.concurrency]) for each in setups if plain},
        merits={each: finalists.judge.merit_of(each) for each in setups},
    )


class Confirmation:
    def __init__(
        self, trials: Trials, objective: Objective, budget: Budget, say: Callable[[str], None]
    ) -> None:
        self._trials, self._objective, self._budget = trials, objective, budget
        self._heats = Heats(trials, objective.has_limits, say)
        self._warnings: list[str] = []
        self._dropped: set[tuple[int, int]] = set()  # (concurrency, round)
        self._searched: dict[Setup, float] = {}

    def run(self, finalists: Finalists, tuned: Callable[[Lineup], bool]) -> Ranking:
        """`tuned` tells whether a config's tiles differ from the defaults."""
        entrants, favourite = finalists.entrants(), finalists.judge.winner()
        tried = [each for each in entrants if finalists.speeds.get(each)]
        for setup, predicted in zip(tried, self._trials.predictor.predict(tried), strict=True):
            self._searched[setup] = math.sqrt(finalists.speeds[setup] * predicted)
        twin = on_default_tiles(favourite).setups if favourite and tuned(favourite) else ()
        self._heats.run(list(dict.fromkeys([*entrants, *twin])), _HEATS_SHARE * self._budget.left)
        undisturbed = self._drop_disturbed_rounds()
        while True:
            timed = [each for each in entrants if self._samples(each) and not self._trials.has_failed(each)]
            roles = _roles(Judge(timed, cache(self._merit), self._unsure), finalists.hand_set)
            if "winner" not in roles or "ar" not in roles:
                causes = [each.cause for each in self._trials.observations if each.failure][-1:]
                raise EngineError(
                    " ".join(["AR could not be timed on the held-out prompts.", *map(str, causes)])
                )
            if self._survives(roles["winner"].setups[-1]):
                break
        winner = roles["winner"]
        default = on_default_tiles(winner) if tuned(winner) else winner
        late = [
            pair for pair in zip(default.setups, winner.setups, strict=True) if not self._samples(pair[0])
        ]
        cost = sum(self._heats.least_seconds(like) for _, like in late)
        if cost <= max(self._budget.left, _OVERRUN * self._budget.seconds):
            for setup, like in late:
                self._heats.add(setup, like, self._budget.end)
        else:
            self._warnings.append("The budget left no time to run the winner on default tiles.")
        if all(map(self._samples, default.setups)):
            roles["winner_default_tiles"] = default
        return self._ranking(roles, undisturbed)

    def _ranking(self, roles: dict[Role, Lineup], confirmed: bool) -> Ranking:
        setups = {setup for lineup in roles.values() for setup in lineup.setups}
        plain = {each.concurrency: self._samples(each) for each in roles["ar"].setups}
        agreements = {each: agreement(each, self._heats, self._trials.rig) for each in setups}
        return Ranking(
            roles,
            speeds={each: self._speed(each) for each in setups},
            speedups={each: speedup(self._samples(each), plain[each.concurrency]) for each in setups},
            merits={each: self._merit(each) for each in setups},
            outputs={
                role: worst(agreements[each] for each in lineup.setups) for role, lineup in roles.items()
            },
            confirmed=confirmed,
            measured_tokens=self._heats.schedules[min(plain)].max_tokens,
            warnings=tuple(self._warnings),
        )

    def _samples(self, setup: Setup) -> list[Sample]:
        rounds = sorted(self._heats.samples.get(setup, {}).items())
        return [sample for round_, sample in rounds if (setup.concurrency, round_) not in self._dropped]

    def _arrivals(self, setup: Setup) -> Sequence[Sample]:
        return self._heats.arrivals.get((setup.site, setup.concurrency)) or self._samples(setup)

    def _speed(self, setup: Setup) -> Speed:
        """A site's cold starts were timed with its draft at work, so they do not hold for AR there."""
        speed = summarize(self._samples(setup))
        if self._objective.has_limits or (setup.site.draft and not setup.strategy.lookahead):
            return speed
        waits = [each.first_token_seconds for sample in self._arrivals(setup) for each in sample.requests]
        return replace(speed, ttft=Percentiles.of(waits))

    def _merit(self, setup: Setup) -> Merit:
        samples, share = self._samples(setup), self._objective.percentile
        waits = [[each.first_token_seconds for each in sample.requests] for sample in self._arrivals(setup)]
        paces = [each.seconds_per_token or 0.0 for sample in samples for each in sample.requests]
        prefill = fmean(map(max, waits)) / setup.concurrency / self._trials.prompts.max_tokens
        ttft = percentile([wait for round_ in waits for wait in round_], share)
        figures = Figures(self._expected_speed(setup), prefill, ttft, percentile(paces, share), setup.devices)
        return self._objective.judge(figures)

    def _expected_speed(self, setup: Setup) -> float:
        """The trace never lifts a config past an AR that beat it on these prompts."""
        timed, level = pooled_speed(self._samples(setup)), setup.concurrency
        plain = [s for s in self._heats.samples if s.concurrency == level and not s.strategy.lookahead]
        if timed <= max((pooled_speed(self._samples(each)) for each in plain), default=0):
            return timed
        steady = harmonic_mean(self._steady_speeds(setup))
        if setup not in self._searched:
            return steady
        # The search's trials cannot compare sites, but they count among the setups of one site and mode.
        kind = (setup.site, level, setup.strategy.mode)
        alike = [s for s in self._searched if (s.site, s.concurrency, s.strategy.mode) == kind]
        measured = {each: speeds for each in alike if (speeds := self._steady_speeds(each))}
        shift = geometric_mean(harmonic_mean(speeds) / self._searched[s] for s, speeds in measured.items())
        return steady + _SEARCH_WEIGHT * (shift * self._searched[setup] - steady)

    def _steady_speeds(self, setup: Setup) -> list[float]:
        """Each round's time by the wall clock, with the acceptance of these prompts and the trace together.

        On a few prompts alone, luck in acceptance outweighs the gap between neighbouring draft lengths.
        """
        predictor = self._trials.predictor
        found = [Observation.of(setup).timed(each) for each in self._samples(setup) if each.decode_rounds]
        if not accepts_as_traced(setup.strategy, self._trials.prompts.temperature):
            return [each.raw for each in found]
        traced = predictor.replay(setup.site, setup.strategy)
        tokens, rounds = sum(each.tokens for each in found), sum(each.rounds for each in found)
        pooled = (traced.tokens + tokens) / max(1, traced.rounds + rounds) / traced.tokens_per_round
        return [pooled * predictor.measured(setup.site, each) for each in found]

    def _unsure(self, first: Setup, second: Setup) -> bool:
        pairs = zip(self._steady_speeds(first), self._steady_speeds(second), strict=False)
        logs = [math.log(ours / theirs) for ours, theirs in pairs]
        ratio = interval_around(math.exp(fmean(logs or [0])), logs)
        return ratio.low is None or ratio.high is None or ratio.low <= 1 <= ratio.high

    def _drop_disturbed_rounds(self) -> bool:
        """Whether enough clean rounds remain to trust the result."""
        runs = [(s.concurrency, r, s) for rounds in self._heats.samples.values() for r, s in rounds.items()]
        disturbed = {(level, round_): each.disturbance for level, round_, each in runs if each.disturbance}
        if not disturbed:
            return True
        rounds = {(level, round_) for level, round_, _ in runs}
        clean = Counter(level for level, _ in rounds - disturbed.keys())
        found = f"In {len(disturbed)} of {len(rounds)} confirm rounds {next(iter(disturbed.values()))}."
        if all(clean[level] >= _CLEAN_ROUNDS for level, _ in disturbed):
            self._dropped = set(disturbed)
            self._warnings.append(f"{found} Those rounds were left out.")
            return True
        self._warnings.append(f"{found} The winner is unconfirmed: search again on an idle machine.")
        return False

    def _survives(self, setup: Setup) -> bool:
        """The workload's longest prompt at its highest concurrency, where the budget has room for it.

        The engine's buffers are allocated for that case in any event.
        """
        trials, longest = self._trials, self._trials.prompts.longest
        if trials.predictor.costs(setup.site).target_pass(len(longest)) > self._budget.seconds / 20:
            self._warnings.append(
                "The longest prompt fits the KV pool, but the budget was too short to run it."
            )
            return True
        length = min(trials.prompts.max_tokens, 2 * setup.strategy.lookahead + 2)
        try:
            for copies, tokens in ((1, 1), (setup.concurrency, length)):
                trials.rig.run(setup, Load([longest] * copies, tokens, copies, trials.prompts.temperature))
        except RunFailed as error:
            trials.record_failure(setup, error)
            return False
        return True
