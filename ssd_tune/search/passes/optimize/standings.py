"""Which candidates lead, and what each further measurement is expected to gain."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from ssd_runtime.policy import Mode
from ssd_tune.measure.estimate import Estimates
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.objective import Score
from ssd_tune.search.passes.optimize.findings import Findings
from ssd_tune.search.study.history import History

_BASELINE_WEIGHT = 0.15  # of a gain to one mode's best, beside the same gain to the winner
_MISSED_LIMIT = 5.0  # the speed, in logarithms, that it is worth to come nearer a limit by all of that limit


@dataclass(frozen=True)
class Gains:
    """The share by which the pick is expected to improve, if one error were removed."""

    by_trials: dict[Candidate, float]
    """By timing each candidate. Infinite for a leader that has no trial."""
    by_prompts: float


@dataclass(frozen=True)
class Standings:
    """The estimates of all that has been timed, and of what the cost model shortlists."""

    estimates: Estimates[Candidate]
    scores: Mapping[Candidate, Score]
    timed: Collection[Candidate]

    @classmethod
    def of(cls, findings: Findings, history: History) -> "Standings":
        predictor, problem = findings.predictor, findings.predictor.problem
        pool: dict[tuple[Deployment, object], Candidate] = {}
        for deployment in (each for each in problem.deployments if not history.cannot_load(each)):
            costs, choices = predictor.model.costs(deployment), predictor.draft(deployment).choices
            tried = [some[-1] for some in predictor.trials.values() if some[-1].site == deployment.name]
            is_loaded = deployment in findings.loaded
            for batch, tiles in product(problem.prompts.concurrency, findings.tile_sets(deployment)):
                own = [each.strategy for each in tried if (each.concurrency, each.tiles) == (batch, tiles)]
                for strategy in (*choices.shortlist(costs, batch, deployment, is_loaded), *own):
                    candidate = Candidate(deployment, strategy, batch, tiles)
                    if not findings.repeats_default(candidate):
                        pool.setdefault((deployment, candidate.work), candidate)
        candidates = [each for each in pool.values() if not history.has_failed(each)]
        estimates = predictor.estimate(candidates)
        scores = {each: score(findings, each, estimates.speed(each).value) for each in candidates}
        return cls(estimates, scores, dict.fromkeys(filter(predictor.is_timed, candidates)))

    def value(self, candidate: Candidate) -> float:
        return math.log(self.scores[candidate].speed) - _MISSED_LIMIT * self.scores[candidate].excess

    def configs(self, among: Sequence[Candidate]) -> list[dict[int, Candidate]]:
        """Returns the best candidate at each concurrency for each deployment and tile set, best first."""
        found: dict[object, dict[int, Candidate]] = defaultdict(dict)
        for each in sorted(among, key=self.value):
            found[each.deployment, each.tiles][each.concurrency] = each
        return sorted(found.values(), key=lambda config: (-len(config), -self._total(config)))

    def gains(self, held: Collection[Deployment]) -> Gains:
        """Returns the gains to the winner and to each baseline. Only `held` can be timed at once."""
        by_trials: dict[Candidate, float] = defaultdict(float)
        by_prompts, overall = 0.0, 0.0
        modes: list[Mode | None] = [None, *dict.fromkeys(each.strategy.mode for each in self.scores)]
        groups = [
            (mode, [each for each in self.scores if mode in (None, each.strategy.mode)]) for mode in modes
        ]
        chains = [each for each in self.scores if each.strategy.uses_draft and not each.strategy.varies]
        if chains and any(each.strategy.varies for each in self.scores):
            groups.append(("sd", chains))  # other proposals are reported as a gain over the best fixed chain
        for mode, among in groups:
            configs = self.configs(among)
            usable = (c for c in configs if any(e.deployment in held or e in self.timed for e in c.values()))
            leader = next(usable, configs[0])
            overall = self._total(leader) / len(leader) if mode is None else overall
            weight = _weight(mode, self._total(leader) / len(leader) - overall)
            own = {(c[min(c)].deployment, c[min(c)].tiles): c for c in configs if c.keys() == leader.keys()}
            for each in among:
                if not (config := own.get((each.deployment, each.tiles))):
                    continue
                rival = leader[each.concurrency]
                if each == rival and each not in self.timed:
                    by_trials[each] = math.inf
                gap = self._total(config) - self._total(leader)
                gap += self.value(each) - self.value(config[each.concurrency])
                ratio = self.estimates.speed(each, over=rival)
                error = ratio.clock_error * (1 if config is leader else len(config) ** 0.5)
                by_trials[each] = max(by_trials[each], weight * _expected_gain(gap, error) / len(config))
                if mode is None and each in self.timed:
                    by_prompts = max(by_prompts, _expected_gain(min(gap, 0), ratio.prompt_error))
        return Gains(dict(sorted(by_trials.items(), key=lambda item: -item[1])), by_prompts)

    def _total(self, config: Mapping[int, Candidate]) -> float:
        return sum(map(self.value, config.values()))


def score(findings: Findings, candidate: Candidate, speed: float) -> Score:
    return findings.predictor.problem.objective.score(findings.predictor.metrics(candidate, speed))


def _weight(mode: Mode | None, gap: float) -> float:
    """Returns what a gain to a mode's best is worth. One far behind matters little, unless it is AR."""
    return 1.0 if mode is None else _BASELINE_WEIGHT * (1.0 if mode == "ar" else math.exp(4 * min(gap, 0)))


def _expected_gain(gap: float, error: float) -> float:
    """Returns the mean of max(0, x), for a normal x."""
    if error < 1e-6:
        return max(0.0, gap)
    z = gap / error
    return error * (z * math.erfc(-z / math.sqrt(2)) / 2 + math.exp(-z * z / 2) / math.sqrt(2 * math.pi))
