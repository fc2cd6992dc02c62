"""Chooses the winner by how it serves the workload's traffic, and serves that traffic on the engine."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ssd_tune.measure.traffic import Arrivals
from ssd_tune.results.evidence import Role
from ssd_tune.results.service import all_met
from ssd_tune.search.candidates import CandidateConfig
from ssd_tune.search.objective import Score
from ssd_tune.search.passes.confirm.forecasting import Forecast, Forecaster
from ssd_tune.search.passes.confirm.ranking import Roles, assign_roles
from ssd_tune.search.passes.confirm.selection import Selector, choose
from ssd_tune.search.passes.optimize.trials import Trials
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.passes.predict.step_fit import fit_factors
from ssd_tune.search.passes.predict.steps import Factors
from ssd_tune.search.resources import Resources

_RIVALS: tuple[Role, ...] = ("ar", "sd", "ssd", "chain")
_CONFIRMED_SHARE = 0.9  # of the capacity
_WINNER_SHARE = 0.7  # of the time for real requests
_FILLED = 0.75  # of a run's time: one that is cut short says less
_FOR_LATENCIES, _FEWEST_ROUNDS = 16, 12  # requests where only decode speed counts; rounds
_KEEPS_UP = 0.98  # of AR's score, at each load
_FINAL = 3  # times the requests that choose, for the figures that are shown


class Serving:
    def __init__(self, problem: Problem, resources: Resources, trials: Trials) -> None:
        self._problem, self._resources, self._trials = problem, resources, trials
        self._budget, self._runner = resources.budget, resources.runner
        self._requests = min(max(round(self._budget.seconds / 2), 60), 1000)
        self._factors: Factors = {}

    def measure(self, roles: Roles) -> None:
        """Serves each row that there is time for, which gives its latencies."""
        self._serve_all(roles, None, self._budget.left)

    def decide(self, roles: Roles) -> tuple[Roles, dict[CandidateConfig, Forecast]]:
        """Returns the final roles and the simulator's figures. It is fitted again after each of two turns.

        A capacity is fixed after the first, so that the second runs at a rate that is claimed to hold.
        """
        start, studies = self._runner.now(), self._resources.studies
        failures, is_capacity = len(studies.history.failures), self._problem.objective.kind == "capacity"
        roles = self._choose(roles, forecaster := self._forecaster(self._requests))
        simulating = self._runner.now() - start  # about what each later simulation takes
        self._serve_all(roles, None, (self._budget.left - 2 * simulating) / 2)
        forecaster = self._forecaster(self._requests * (_FINAL if is_capacity else 1))
        if self._excess(roles["winner"], forecaster) and self._budget.left > 3 * simulating:
            roles = self._choose(roles, forecaster)
        self._serve_all(roles, forecaster, self._budget.left - simulating)
        if len(studies.history.failures) > failures:
            self._trials.refit()
            roles = assign_roles(self._trials.findings, self._trials.standings)
            return self.decide(roles) if "winner" in roles else (roles, {})
        if not is_capacity or self._excess(roles["winner"], forecaster):
            forecaster = self._forecaster(_FINAL * self._requests)
        served = [each for each in _configs(roles) if self._served(each)]
        roles = self._with_winner(roles, served or [roles["winner"]], forecaster)
        return roles, self._forecasts(roles, forecaster)

    def _forecasts(self, roles: Roles, forecaster: Forecaster) -> dict[CandidateConfig, Forecast]:
        found = {c: forecaster.forecast(c, self._shown(c, forecaster)) for c in _configs(roles)}
        winner, brief = (
            found[roles["winner"]],
            Forecaster(self._trials.findings, self._factors, self._requests),
        )
        rate = winner.capacity or max((each.requests_per_second for each in winner.loads.values()), default=0)
        if not rate:
            return found
        forecasters = {
            each: forecaster if own.capacity and own is winner else brief for each, own in found.items()
        }
        return {each: replace(own, curve=forecasters[each].curve(each, rate)) for each, own in found.items()}

    def _shown(self, config: CandidateConfig, forecaster: Forecaster) -> Sequence[Arrivals]:
        """Returns the loads that were served, and a rate below the capacity if none of those is."""
        served, is_capacity = self._served(config), self._problem.objective.kind == "capacity"
        if is_capacity and not any(
            self._problem.counts(each, forecaster.capacity(config)) for each in served
        ):
            return self._loads(config, forecaster)
        return served

    def _forecaster(self, requests: int) -> Forecaster:
        findings = self._trials.findings
        self._resources.progress.say("Simulating the traffic")
        self._factors = fit_factors(findings.predictor, findings.observed, self._factors)
        return Forecaster(findings, self._factors, requests)

    def _choose(self, roles: Roles, forecaster: Forecaster) -> Roles:
        """Tunes each row's scheduling, and picks the winner among those and other mixes of their modes."""
        standings, tuned = self._trials.standings, {}
        selector = Selector(list(standings.timed), standings.scores.__getitem__)
        deadline = self._runner.now() + self._budget.left / 3
        rows = [each.unscheduled for each in _configs(roles)]
        for config in dict.fromkeys([*rows, *selector.mixes(rows[0])]):
            if config == rows[0] or self._runner.now() < deadline:
                tuned[config] = forecaster.tuned(config)
            elif config in rows:
                tuned[config] = config.scheduled(tuned[rows[0]].max_batch, tuned[rows[0]].prefill_chunk)
        roles = {role: tuned.get(each.unscheduled, each) for role, each in roles.items()}
        able = [
            each
            for each in tuned.values()
            if self._trials.wait_to_load(each.deployment) <= self._budget.left / 2
        ]
        return self._with_winner(roles, able or list(tuned.values()), forecaster)

    def _with_winner(self, roles: Roles, configs: Sequence[CandidateConfig], forecaster: Forecaster) -> Roles:
        """Returns the roles with a new winner: the best of `configs` that keeps up with AR at every load.

        If none does, it is the best such row, even one that there is no time to load and serve.
        """

        def keeps_up(config: CandidateConfig) -> bool:
            pairs = zip(forecaster.scores(config), forecaster.scores(roles.get("ar", config)), strict=True)
            return all(ours.rank >= (-plain.excess, _KEEPS_UP * plain.speed) for ours, plain in pairs)

        def score(config: CandidateConfig) -> Score:
            return Score(forecaster.score(config).speed, self._excess(config, forecaster))

        is_met = "ar" in roles and not score(roles["ar"]).excess
        able = [each for each in configs if keeps_up(each) or not is_met]
        winner = choose(able or list(filter(keeps_up, _configs(roles))), score)
        found = dict(roles)
        found.pop("winner_default_tiles", None)
        if winner.tiles != "default":
            found["winner_default_tiles"] = winner.on_default_tiles()
        return {**found, "winner": winner}

    def _excess(self, config: CandidateConfig, forecaster: Forecaster) -> float:
        """Returns by what share it misses a limit: in the simulator, or clearly on the engine."""
        findings, excess = self._trials.findings, forecaster.score(config).excess
        capacity = forecaster.capacity(config) if self._problem.objective.kind == "capacity" else None
        for arrivals in self._served(config):
            found = findings.under_load(config, arrivals, forecaster.service(config, arrivals)).latencies
            if self._problem.counts(arrivals, capacity) and all_met(found) is False:
                excess = max(excess, *((each.value or 0) / each.limit - 1 for each in found))
        return excess

    def _served(self, config: CandidateConfig) -> list[Arrivals]:
        return [arrivals for each, arrivals in self._trials.findings.served if each == config]

    def _loads(self, config: CandidateConfig, forecaster: Forecaster | None) -> Sequence[Arrivals]:
        """Returns the loads to serve. Under `capacity`, one is added: a full batch while there is no
        `forecaster` yet, and later a rate just below the capacity."""
        if self._problem.objective.kind != "capacity":
            return self._problem.loads
        if forecaster is None:
            return (*self._problem.loads, Arrivals(config.capacity.max_batch))
        if not (capacity := forecaster.capacity(config)):
            return (*self._problem.loads, Arrivals(1))
        confirming = Arrivals(rate=float(f"{_CONFIRMED_SHARE * capacity:.3g}"))
        return tuple(dict.fromkeys((*self._problem.loads, confirming)))

    def _serve_all(self, roles: Roles, forecaster: Forecaster | None, seconds: float) -> None:
        """Shares the time by how long a request takes at each load. The winner gets most, and comes first."""
        if self._problem.assumes_acceptance:  # its engines accept nothing
            return
        winner, end = roles["winner"], self._runner.now() + seconds
        runs = [(each, arrivals) for each in _configs(roles) for arrivals in self._loads(each, forecaster)]
        runs = [run for run in runs if run[0] == winner or self._runner.is_loaded(run[0].deployment)]
        rivals = len({each for each, _ in runs}) - 1
        weights = [
            math.sqrt(self._least_seconds(*run))
            * (_WINNER_SHARE if run[0] == winner else (1 - _WINNER_SHARE) / rivals)
            for run in runs
        ]
        for index, (config, arrivals) in enumerate(runs):
            least, history = self._least_seconds(config, arrivals), self._resources.studies.history
            share = (
                (end - self._runner.now() - self._trials.wait_to_load(config.deployment))
                * weights[index]
                / sum(weights[index:])
            )
            is_needed = (
                config == winner and self._problem.is_simulated and arrivals not in self._served(config)
            )
            left = (
                self._budget.left_with_overrun if is_needed else end - self._runner.now()
            ) - self._trials.wait_to_load(config.deployment)
            if left > (0 if is_needed else least) and not any(map(history.has_failed, config.candidates)):
                self._resources.progress.say(f"Serving {config.label} at {arrivals}")
                limit = min(left, max(share, least))
                self._trials.serve(config, arrivals, self._count(config, arrivals, limit), limit)

    def _least_seconds(self, config: CandidateConfig, arrivals: Arrivals) -> float:
        """Returns about the time of a batch's prompts and a few rounds, which give a first latency."""
        predictor, candidate = self._trials.findings.predictor, config.nearest(arrivals.concurrency or 1)
        prefill = predictor.prefill_seconds(config.deployment, candidate.concurrency)
        return prefill + _FEWEST_ROUNDS * predictor.round_seconds(candidate)

    def _count(self, config: CandidateConfig, arrivals: Arrivals, seconds: float) -> int:
        """Returns about how many requests end within this time."""
        findings, traffic = self._trials.findings, self._problem.prompts.traffic_at(arrivals)
        first, batch = findings.sent(config, arrivals), arrivals.concurrency
        most = self._requests if self._problem.is_simulated else _FOR_LATENCIES
        if batch is None:
            times = traffic.times(arrivals, most, first)
            return max(2, sum(each <= _FILLED * seconds for each in times))
        prefill = (1 - traffic.shared) * findings.predictor.prefill_seconds(config.deployment, batch) / batch
        tokens = fmean(findings.answer_lengths(traffic, min(len(traffic.requests), self._requests)))
        each = prefill + tokens / findings.predictor.speed(config.nearest(batch))
        return min(max(2 * batch, round(_FILLED * seconds / each)), max(most, 4 * batch))


def _configs(roles: Roles) -> list[CandidateConfig]:
    """Returns the winner, and the rows that could take its place."""
    return list(dict.fromkeys(roles[role] for role in ("winner", *_RIVALS) if role in roles))
