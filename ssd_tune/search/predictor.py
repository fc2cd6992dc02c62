"""Joins the trace's tokens per round with the trials' seconds per round."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ssd_runtime.policy import Strategy
from ssd_runtime.spec import ModelSource
from ssd_tune.search.cost_model import Costs, Timing, fit_costs
from ssd_tune.search.observation import Observation
from ssd_tune.search.replay import Replayed, Replayer, accepts_as_traced
from ssd_tune.search.site import Setup, Site, draft_label
from ssd_tune.search.trace import assumed_trace

_TRACE_ROUNDS = 60
"""Where the trace is only an estimate, it counts as this many of a trial's own rounds."""


class Predictor:
    def __init__(self, temperature: float, trust_trials: bool = True) -> None:
        """Trials on random weights accept nothing, so only their times are to be trusted."""
        self.traces: dict[str, Replayer] = {}
        self._assumed = Replayer(assumed_trace())
        self._temperature = temperature
        self._trust_trials = trust_trials
        self._fitted: dict[Site, Costs] = {}
        self._bumps: dict[Site, Mapping[int, float]] = {}

    def replayer(self, site: Site) -> Replayer:
        """Until a draft has been traced in this precision, its trace in the other stands in."""
        name = site.spec.draft.name if site.spec.draft else ""
        labels = (site.draft, name, draft_label(ModelSource(name, int8=True)))
        return next((self.traces[label] for label in labels if label in self.traces), self._assumed)

    def replay(self, site: Site, strategy: Strategy) -> Replayed:
        return self.replayer(site).replay(strategy)

    def pace(self, setup: Setup) -> float:
        """The tokens that a round will really yield."""
        return self.replay(setup.site, setup.strategy).tokens_per_round if self._trust_trials else 1.0

    def costs(self, site: Site) -> Costs:
        """A site with no trials borrows the corrections of the most similar one that has some."""
        if site in self._fitted:
            return self._fitted[site]
        if not self._fitted:
            return Costs.roofline(site)
        similar = max(self._fitted, key=lambda other: _likeness(site, other))
        return Costs.roofline(site).scaled(self._fitted[similar], Costs.roofline(similar))

    def learn(self, site: Site, observations: Sequence[Observation]) -> None:
        timings = [
            Timing(each.setup(site), each.hit_rate, each.seconds_per_round, each.hit_and_miss_seconds)
            for each in observations
            if each.site == site.name and not each.failure
        ]
        if not timings:
            return
        self._fitted.pop(site, None)
        costs = self._fitted[site] = fit_costs(self.costs(site), timings)
        # Kernels work on blocks of rows, so some row counts cost more than a smooth curve says.
        misfits = defaultdict(list)
        for timing in timings:
            modelled = costs.round_seconds(timing.setup, timing.hit_rate)
            misfits[_rows(timing.setup)].append(math.log(timing.seconds_per_round / modelled))
        self._bumps[site] = {rows: math.exp(sum(logs) / (len(logs) + 1)) for rows, logs in misfits.items()}

    def predict(self, setups: Sequence[Setup]) -> list[float]:
        """Tokens per second."""
        costs = {site: self.costs(site) for site in {setup.site for setup in setups}}
        speeds = []
        for setup in setups:
            replayed = self.replay(setup.site, setup.strategy)
            seconds = costs[setup.site].round_seconds(setup, replayed.hit_rate)
            seconds *= self._bumps.get(setup.site, {}).get(_rows(setup), 1.0)
            speeds.append(setup.concurrency * replayed.tokens_per_round / seconds)
        return speeds

    def measured(self, site: Site, observation: Observation) -> float:
        """A trial's tokens per second, rid of the luck of its few rounds' acceptances and hits."""
        setup, costs = observation.setup(site), self.costs(site)
        replayed = self.replay(site, setup.strategy)
        tokens_per_round, hit_rate = replayed.tokens_per_round, replayed.hit_rate
        if self._trust_trials and not accepts_as_traced(setup.strategy, self._temperature):
            own = observation.rounds / (observation.rounds + _TRACE_ROUNDS)
            tokens_per_round += own * (observation.tokens / observation.rounds - tokens_per_round)
            hit_rate += own * (observation.hit_rate - hit_rate)
        luck = costs.round_seconds(setup, hit_rate) / costs.round_seconds(setup, observation.hit_rate)
        return setup.concurrency * tokens_per_round / (observation.seconds_per_round * luck)


def _rows(setup: Setup) -> int:
    return setup.concurrency * (setup.strategy.lookahead + 1)


def _likeness(site: Site, other: Site) -> tuple[bool, ...]:
    ours, theirs = site.placement, other.placement
    same_target = (ours.ranks, ours.target_cores) == (theirs.ranks, theirs.target_cores)
    return ours.target == theirs.target, ours.draft == theirs.draft, same_target, site.draft == other.draft
