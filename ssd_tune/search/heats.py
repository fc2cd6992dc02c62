"""Times the confirm pass's entrants in alternation, on prompts that the search never saw."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ssd_tune.measure import Load, Sample, alternate
from ssd_tune.search.rig import RunFailed
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.trials import Trials

_FEWEST_ROUNDS, _WANTED_ROUNDS, _MOST_ROUNDS = 2, 6, 24
_SHORTEST_OUTPUT, _LARGE_BATCH = 24, 8
_STRAGGLER, _STRAGGLER_ROUNDS = 1.4, 3
"""An entrant this many times slower than the fastest stops early, and leaves its time to the close ones."""


@dataclass(frozen=True)
class Schedule:
    """For one concurrency."""

    max_tokens: int
    rounds: int
    seconds: float
    stragglers: frozenset[Setup]


class Heats:
    def __init__(self, trials: Trials, cold: bool, say: Callable[[str], None]) -> None:
        """`cold` runs whole outputs on an empty prefix cache, as limits on latency need."""
        self.samples: dict[Setup, dict[int, Sample]] = defaultdict(dict)
        """By round. An entrant that failed has none."""
        self.arrivals: dict[tuple[Site, int], list[Sample]] = defaultdict(list)
        """Each round's prompts, arriving together at an empty prefix cache."""
        self.schedules: dict[int, Schedule] = {}
        self._trials, self._rig, self._cold, self._say = trials, trials.rig, cold, say
        self._warm: dict[Site, tuple[int, int]] = {}
        self._warmers: dict[tuple[Site, int], Setup] = {}

    def run(self, entrants: Sequence[Setup], seconds: float) -> None:
        """Sites that cannot be loaded together run in blocks: A, B, B, A."""
        groups, start = self._groups(entrants), self._rig.now()
        if len(groups) > 1:
            seconds -= 2 * sum(site.load_seconds for group in groups for site in group)
        levels = sorted({each.concurrency for each in entrants})
        for level in levels:
            share = seconds * level**0.5 / sum(each**0.5 for each in levels)
            self.schedules[level] = self._schedule([e for e in entrants if e.concurrency == level], share)
        for setup in reversed(entrants):
            if setup.strategy.lookahead or (setup.site, setup.concurrency) not in self._warmers:
                self._warmers[setup.site, setup.concurrency] = setup
        if len(groups) == 1:
            for level in levels:
                start += self.schedules[level].seconds
                self._alternate(entrants, level, range(_MOST_ROUNDS), start)
            return
        for half, order in enumerate((groups, groups[::-1])):
            for group in order:
                for level in levels:
                    count = self.schedules[level].rounds // 2
                    here = [each for each in entrants if each.site in group]
                    self._alternate(here, level, range(half * count, (half + 1) * count), math.inf)

    def add(self, setup: Setup, like: Setup, deadline: float) -> None:
        """A latecomer, on the rounds that another has run."""
        if setup not in self.samples:
            self._alternate([setup], setup.concurrency, sorted(self.samples[like]), deadline)

    def least_seconds(self, like: Setup) -> float:
        """What a latecomer costs at the fewest rounds."""
        runs = [*self.samples[like].values()][:_FEWEST_ROUNDS]
        runs += self.arrivals.get((like.site, like.concurrency), [])[:_FEWEST_ROUNDS]
        return sum(each.wall_seconds for each in runs)

    def load(self, round_: int, level: int) -> Load:
        return self._trials.prompts.for_confirming(
            round_, level, self.schedules[level].max_tokens, self._cold
        )

    def _alternate(
        self, entrants: Sequence[Setup], level: int, rounds: Sequence[int], deadline: float
    ) -> None:
        runs = {each: partial(self._run, each, rounds) for each in entrants if each.concurrency == level}
        stragglers = self.schedules[level].stragglers
        alternate(
            runs,
            len(rounds),
            deadline=deadline,
            least=_FEWEST_ROUNDS,
            clock=self._rig.now,
            takes_part=lambda each, index: each not in stragglers or rounds[index] < _STRAGGLER_ROUNDS,
        )

    def _run(self, setup: Setup, rounds: Sequence[int], index: int) -> None:
        round_, level = rounds[index], setup.concurrency
        if self._trials.has_failed(setup) or self._trials.cannot_load(setup.site):
            return
        self._say(f"Confirming: round {round_ + 1} at concurrency {level}")
        running = self._warmers.get((setup.site, level), setup)
        if self._trials.has_failed(running):
            running = setup
        try:
            if not self._cold and self._warm.get(setup.site) != (level, round_):
                arrival = self._trials.prompts.for_confirming(round_, level, 1, cold=True)
                self.arrivals[setup.site, level].append(self._rig.run(running, arrival))
                self._warm[setup.site] = (level, round_)
            running = setup
            self.samples[setup][round_] = self._rig.run(setup, self.load(round_, level))
        except RunFailed as error:
            self._warm.pop(setup.site, None)
            self.samples.pop(running, None)
            self._trials.record_failure(running, error)

    def _groups(self, entrants: Sequence[Setup]) -> list[list[Site]]:
        groups: list[list[Site]] = []
        for site in dict.fromkeys(each.site for each in entrants):
            group = next((group for group in groups if self._rig.fit_together([*group, site])), None)
            if group is None:
                groups.append([site])
            else:
                group.append(site)
        return groups

    def _schedule(self, entrants: Sequence[Setup], seconds: float) -> Schedule:
        """Several rounds of shorter outputs say more than one of whole ones, as each has other prompts."""
        prompts, predictor, level = self._trials.prompts, self._trials.predictor, entrants[0].concurrency
        per_token = dict(zip(entrants, (level / speed for speed in predictor.predict(entrants)), strict=True))
        limit = _STRAGGLER * min(per_token.values())
        slow = frozenset(each for each, cost in per_token.items() if cost > limit and each.strategy.lookahead)
        shares = {each: _STRAGGLER_ROUNDS / _WANTED_ROUNDS if each in slow else 1 for each in entrants}
        token = sum(shares[each] * cost for each, cost in per_token.items())
        prefills: dict[Setup | Site, float] = {}  # warm entrants of one site share theirs
        for each in sorted(entrants, key=shares.__getitem__):
            cost = shares[each] * self._trials.prefill_seconds(each.site, level)
            prefills[each if self._cold else each.site] = cost
        prefill = sum(prefills.values())
        length = prompts.max_tokens
        if not self._cold:
            shortest = _SHORTEST_OUTPUT // (2 if level >= _LARGE_BATCH else 1)
            length = min(length, max(shortest, int((seconds / _WANTED_ROUNDS - prefill) / token)))
        rounds = int(seconds / (prefill + length * token))
        return Schedule(length, min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS), seconds, slow)
