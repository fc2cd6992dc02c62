"""The confirm pass: times the finalists and the baselines by the wall clock, and selects the winner."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from ssd_runtime.errors import EngineError
from ssd_runtime.spec import Tiles
from ssd_tune.measure import Load, speedup
from ssd_tune.measure.equality import Agreement, Difference, compare_outputs, worst
from ssd_tune.results.evidence import Role
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.confirm.benchmark import InterleavedBenchmark
from ssd_tune.search.passes.confirm.finalists import Shortlist, is_reference_for
from ssd_tune.search.passes.confirm.ranking import Ranking, assign_roles, rank_by_trials
from ssd_tune.search.passes.confirm.scoring import Scorer
from ssd_tune.search.passes.confirm.selection import CandidateConfig, Selector
from ssd_tune.search.passes.confirm.timeline import record_timeline
from ssd_tune.search.passes.optimize import SearchResult
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed

_BENCHMARK_SHARE = 0.96  # the rest is for the longest request, and for default tiles if the winner changes
_OVERRUN = 0.05  # of the budget, for a baseline that could not be foreseen


def confirm(problem: Problem, searched: SearchResult, resources: Resources) -> Ranking:
    """Returns the confirmed ranking, or the trials' own where nothing can be confirmed."""
    ranking = rank_by_trials(problem, searched)
    if "winner" not in ranking.roles:
        return ranking
    timeline = record_timeline(ranking, searched.predictor, resources.runner)
    if not problem.random_weights:  # those accept nothing, so the wall clock would mislead
        with resources.budget.spending("confirm"):
            try:
                ranking = _Confirmation(problem, searched, resources).run(ranking.roles["winner"])
            except EngineError as error:
                ranking = replace(ranking, failure=str(error))
    return replace(ranking, timeline=timeline)


class _Confirmation:
    def __init__(self, problem: Problem, searched: SearchResult, resources: Resources) -> None:
        self._problem, self._searched, self._resources = problem, searched, resources
        self._shortlist = Shortlist.of(problem, searched)
        self._benchmark = InterleavedBenchmark(searched.predictor, resources, problem.objective.has_limits)
        self._warnings: list[str] = []

    def run(self, leader: CandidateConfig) -> Ranking:
        benchmark, predictor, speeds = self._benchmark, self._searched.predictor, self._shortlist.speeds
        finalists = self._shortlist.finalists(leader)
        predicted = predictor.predict([each for each in finalists if speeds.get(each)])
        trial_speeds = {each: math.sqrt(speeds[each] * predicted[each]) for each in predicted}
        scorer = Scorer(benchmark, predictor, self._problem.objective, trial_speeds)

        timed = dict.fromkeys([*finalists, *self._on_default_tiles(leader).candidates])
        benchmark.run(list(timed), _BENCHMARK_SHARE * self._resources.budget.left)
        confirmed, self._warnings = benchmark.drop_disturbed_rounds()
        roles = self._select(finalists, scorer)
        if default := self._time_on_default_tiles(roles["winner"]):
            roles["winner_default_tiles"] = default

        candidates = {candidate for config in roles.values() for candidate in config.candidates}
        plain = {each.concurrency: benchmark.kept(each) for each in roles["ar"].candidates}
        agreements = {each: self._compare_with_ar(each) for each in candidates}
        return Ranking(
            roles,
            speeds={each: scorer.speed(each) for each in candidates},
            speedups={each: speedup(benchmark.kept(each), plain[each.concurrency]) for each in candidates},
            scores={each: scorer.score(each) for each in candidates},
            outputs={role: worst(agreements[each] for each in roles[role].candidates) for role in roles},
            confirmed=confirmed,
            measured_tokens=benchmark.schedules[min(plain)].max_tokens,
            warnings=tuple(self._warnings),
        )

    def _select(self, finalists: Sequence[Candidate], scorer: Scorer) -> dict[Role, CandidateConfig]:
        """Returns the config for each role, choosing again while the winner fails on the longest request."""
        kept, hand_set = self._benchmark.kept, self._shortlist.hand_set
        while True:
            history = self._resources.studies.history
            timed = [each for each in finalists if kept(each) and not history.has_failed(each)]
            roles = assign_roles(Selector(timed, cache(scorer.score), scorer.unsure), hand_set)
            if "winner" not in roles or "ar" not in roles:
                cause = f" {history.last_cause}" if history.last_cause else ""
                raise EngineError(f"AR could not be timed on the held-out prompts.{cause}")
            if self._survives_longest_request(roles["winner"].candidates[-1]):
                return roles

    def _survives_longest_request(self, candidate: Candidate) -> bool:
        """Runs the longest prompt at the candidate's concurrency, where the budget has room for it."""
        prompts, predictor, resources = self._problem.prompts, self._searched.predictor, self._resources
        seconds = predictor.costs(candidate.deployment).target_pass(len(prompts.longest))
        if seconds > resources.budget.seconds / 20:
            self._warnings.append("The longest prompt fits the KV pool, but there was no time to run it.")
            return True
        length = min(prompts.max_tokens, 2 * candidate.strategy.lookahead + 2)
        try:
            for copies, tokens in ((1, 1), (candidate.concurrency, length)):
                load = Load([prompts.longest] * copies, tokens, copies, prompts.temperature)
                resources.runner.run(candidate, load)
        except RunFailed as error:
            resources.record_failure(candidate, error, predictor.speed(candidate))
            return False
        return True

    def _on_default_tiles(self, config: CandidateConfig) -> CandidateConfig:
        is_tuned = self._searched.tiles[config.deployment].named(config.tiles) != Tiles()
        return config.on_default_tiles() if is_tuned else config

    def _time_on_default_tiles(self, winner: CandidateConfig) -> CandidateConfig | None:
        """Returns the winner on default tiles, if that has been timed or there is still time for it."""
        benchmark, budget, default = self._benchmark, self._resources.budget, self._on_default_tiles(winner)
        pairs = zip(default.candidates, winner.candidates, strict=True)
        late = {candidate: like for candidate, like in pairs if not benchmark.kept(candidate)}
        if sum(map(benchmark.seconds_to_add, late.values())) > max(budget.left, _OVERRUN * budget.seconds):
            self._warnings.append("The budget left no time to run the winner on default tiles.")
            return None
        for candidate, like in late.items():
            benchmark.add(candidate, like, budget.end)
        return default if all(map(benchmark.kept, default.candidates)) else None

    def _compare_with_ar(self, candidate: Candidate) -> Agreement:
        """Compares the outputs of every round with AR's. Sampled `rejection` promises no equal text."""
        samples, own = self._benchmark.samples, self._benchmark.samples[candidate]
        plain = next((samples[each] for each in samples if is_reference_for(each, candidate)), {})
        rounds = own.keys() & plain.keys()
        if not rounds or (candidate.strategy.acceptance == "rejection" and self._problem.prompts.temperature):
            return "not_compared"

        def gap(round_: int, difference: Difference) -> float:
            load = self._benchmark.load(round_, candidate.concurrency)
            try:
                return self._resources.runner.score_gap(candidate, load, difference)
            except RunFailed:
                return math.inf

        found = [compare_outputs(own[each], plain[each], partial(gap, each)) for each in rounds]
        return worst(agreement for in_round in found for agreement in in_round.values())
