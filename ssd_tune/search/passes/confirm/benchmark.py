"""Times the finalists in alternation, on prompts that no trial saw."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ssd_tune.measure import Load, Sample, alternate
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed

_FEWEST_ROUNDS, _WANTED_ROUNDS, _MOST_ROUNDS, _FEWEST_CLEAN_ROUNDS = 2, 6, 24, 3
_SHORTEST_OUTPUT, _LARGE_BATCH = 24, 8
_SLOW, _SLOW_ROUNDS = 1.4, 3
"""A finalist this many times slower than the fastest stops early, and leaves its time to the close ones."""


@dataclass(frozen=True)
class Schedule:
    """The rounds at one concurrency."""

    max_tokens: int
    rounds: int
    seconds: float
    slow: frozenset[Candidate]


class InterleavedBenchmark:
    def __init__(self, predictor: Predictor, resources: Resources, cold: bool) -> None:
        """Starts with no samples. `cold` runs whole outputs on an empty prefix cache, for latency limits."""
        self.samples: dict[Candidate, dict[int, Sample]] = defaultdict(dict)
        """By round. A finalist that failed has none."""
        self.prefills: dict[tuple[Deployment, int], list[Sample]] = defaultdict(list)
        """Each round's prompts, arriving together at an empty prefix cache."""
        self.schedules: dict[int, Schedule] = {}
        self._predictor, self._resources, self._cold = predictor, resources, cold
        self._runner = resources.runner
        self._cached_round: dict[Deployment, tuple[int, int]] = {}
        self._prefillers: dict[tuple[Deployment, int], Candidate] = {}
        self._dropped: set[tuple[int, int]] = set()  # (concurrency, round)

    def run(self, finalists: Sequence[Candidate], seconds: float) -> None:
        """Times all finalists. Deployments that cannot be loaded together run in blocks: A, B, B, A."""
        groups, start = self._groups(finalists), self._runner.now()
        if len(groups) > 1:
            seconds -= 2 * sum(deployment.load_seconds for group in groups for deployment in group)
        batches = sorted({each.concurrency for each in finalists})
        for batch in batches:
            share = seconds * batch**0.5 / sum(each**0.5 for each in batches)
            here = [each for each in finalists if each.concurrency == batch]
            self.schedules[batch] = self._schedule(here, share)
        for each in reversed(finalists):  # one that speculates fills the draft's prefix cache too
            if each.strategy.lookahead or (each.deployment, each.concurrency) not in self._prefillers:
                self._prefillers[each.deployment, each.concurrency] = each
        if len(groups) == 1:
            for batch in batches:
                start += self.schedules[batch].seconds
                self._alternate(finalists, batch, range(_MOST_ROUNDS), start)
            return
        for half, order in enumerate((groups, groups[::-1])):
            for group in order:
                for batch in batches:
                    count = self.schedules[batch].rounds // 2
                    here = [each for each in finalists if each.deployment in group]
                    self._alternate(here, batch, range(half * count, (half + 1) * count), math.inf)

    def add(self, candidate: Candidate, like: Candidate, deadline: float) -> None:
        """Times a finalist that was added late, on the prompts that `like` has run."""
        if candidate not in self.samples:
            self._alternate([candidate], candidate.concurrency, sorted(self.samples[like]), deadline)

    def seconds_to_add(self, like: Candidate) -> float:
        runs = [*self.samples[like].values()][:_FEWEST_ROUNDS]
        runs += self.prefills.get((like.deployment, like.concurrency), [])[:_FEWEST_ROUNDS]
        return sum(each.wall_seconds for each in runs)

    def drop_disturbed_rounds(self) -> tuple[bool, list[str]]:
        """Drops rounds that other processes disturbed, if enough remain. Returns (confirmed, warnings)."""
        runs = [(number, run) for samples in self.samples.values() for number, run in samples.items()]
        disturbed = {(run.concurrency, number): run.disturbance for number, run in runs if run.disturbance}
        if not disturbed:
            return True, []
        rounds = {(run.concurrency, number) for number, run in runs}
        clean = Counter(batch for batch, _ in rounds - disturbed.keys())
        found = f"In {len(disturbed)} of {len(rounds)} confirm rounds {next(iter(disturbed.values()))}."
        if any(clean[batch] < _FEWEST_CLEAN_ROUNDS for batch, _ in disturbed):
            return False, [f"{found} The winner is unconfirmed: search again on an idle machine."]
        self._dropped = set(disturbed)
        return True, [f"{found} Those rounds were left out."]

    def kept(self, candidate: Candidate) -> list[Sample]:
        """Returns the candidate's samples in the rounds that were not dropped."""
        rounds = sorted(self.samples.get(candidate, {}).items())
        return [sample for round_, sample in rounds if (candidate.concurrency, round_) not in self._dropped]

    def load(self, round_: int, batch: int) -> Load:
        length = self.schedules[batch].max_tokens
        return self._predictor.prompts.for_confirming(round_, batch, length, self._cold)

    def _alternate(
        self, finalists: Sequence[Candidate], batch: int, rounds: Sequence[int], deadline: float
    ) -> None:
        runs = {each: partial(self._run, each, rounds) for each in finalists if each.concurrency == batch}
        slow = self.schedules[batch].slow
        alternate(
            runs,
            len(rounds),
            deadline=deadline,
            least=_FEWEST_ROUNDS,
            clock=self._runner.now,
            takes_part=lambda each, index: each not in slow or rounds[index] < _SLOW_ROUNDS,
        )

    def _run(self, candidate: Candidate, rounds: Sequence[int], index: int) -> None:
        round_, deployment, batch = rounds[index], candidate.deployment, candidate.concurrency
        history = self._resources.studies.history
        if history.has_failed(candidate) or history.cannot_load(deployment):
            return
        self._resources.progress.say(f"Confirming: round {round_ + 1} at concurrency {batch}")
        running = self._prefillers.get((deployment, batch), candidate)
        if history.has_failed(running):
            running = candidate
        try:
            if not self._cold and self._cached_round.get(deployment) != (batch, round_):
                prefill = self._predictor.prompts.for_confirming(round_, batch, 1, cold=True)
                self.prefills[deployment, batch].append(self._runner.run(running, prefill))
                self._cached_round[deployment] = (batch, round_)
            running = candidate
            self.samples[candidate][round_] = self._runner.run(candidate, self.load(round_, batch))
        except RunFailed as error:
            self._cached_round.pop(deployment, None)
            self.samples.pop(running, None)
            self._resources.record_failure(running, error, self._predictor.speed(running))

    def _groups(self, finalists: Sequence[Candidate]) -> list[list[Deployment]]:
        groups: list[list[Deployment]] = []
        for deployment in dict.fromkeys(each.deployment for each in finalists):
            group = next((group for group in groups if self._runner.fit_together([*group, deployment])), None)
            if group is None:
                groups.append([deployment])
            else:
                group.append(deployment)
        return groups

    def _schedule(self, finalists: Sequence[Candidate], seconds: float) -> Schedule:
        """Returns the output length and round count that fit `seconds`. Outputs are cut before rounds are."""
        predictor, batch = self._predictor, finalists[0].concurrency
        per_token = {each: batch / speed for each, speed in predictor.predict(finalists).items()}
        limit = _SLOW * min(per_token.values())
        slow = frozenset(each for each, cost in per_token.items() if cost > limit and each.strategy.lookahead)
        shares = {each: _SLOW_ROUNDS / _WANTED_ROUNDS if each in slow else 1 for each in finalists}
        token = sum(shares[each] * cost for each, cost in per_token.items())
        prefills: dict[Candidate | Deployment, float] = {}  # on a warm cache, a deployment needs only one
        for each in sorted(finalists, key=shares.__getitem__):
            cost = shares[each] * predictor.prefill_seconds(each.deployment, batch)
            prefills[each if self._cold else each.deployment] = cost
        prefill, length = sum(prefills.values()), predictor.prompts.max_tokens
        if not self._cold:
            shortest = _SHORTEST_OUTPUT // (2 if batch >= _LARGE_BATCH else 1)
            length = min(length, max(shortest, int((seconds / _WANTED_ROUNDS - prefill) / token)))
        rounds = int(seconds / (prefill + length * token))
        return Schedule(length, min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS), seconds, slow)
