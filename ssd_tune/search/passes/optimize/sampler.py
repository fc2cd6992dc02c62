"""The studies' sampler: Bayesian optimisation by expected gain, with the cost model as its prior."""

from collections.abc import Collection, Mapping, Sequence

from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.study.parameters import Sampler, setup_key

WORTHWHILE = 0.0005
"""A candidate that is expected to gain less than this share is timed no more."""


class GainSampler(Sampler):
    """Proposes one sweep at one concurrency: candidates that are timed in turn, so that drift cancels."""

    def __init__(
        self, problem: Problem, required: Sequence[Candidate], gains: Mapping[Candidate, float], most: int
    ) -> None:
        """Takes the `required`, then up to `most` of the challengers in `gains`, which has the best first."""
        super().__init__(problem.space, problem.deployments)
        self._required = list({each.work: each for each in required}.values())
        # Candidates that differ only in budget or tiles mostly share their error, so one stands for all.
        challengers: dict[object, Candidate] = {}
        for each, gain in gains.items():
            if gain > WORTHWHILE and all(each.work != other.work for other in self._required):
                strategy = each.strategy
                proposal = strategy.lookahead, strategy.most_drafted, strategy.uses_draft, strategy.is_grown
                challengers.setdefault((each.placement, strategy.mode, proposal), each)
        self._challengers = list(challengers.values())
        self.remaining = len(self._required) + min(most, len(self._challengers))

    @property
    def upcoming(self) -> Candidate:
        return (self._required or self._challengers)[0]

    def propose(self, running: Collection[str]) -> Candidate:
        self.remaining -= 1
        if self._required:
            return self._required.pop(0)
        free = [each for each in self._challengers if setup_key(each) not in running] or self._challengers
        self._challengers.remove(chosen := free[0])
        return chosen
