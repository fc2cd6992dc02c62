"""The confirm pass: on held-out prompts, narrows the winner's interval, then checks it by the wall clock."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ssd_tune.measure.estimate import Estimate, Estimates
from ssd_tune.search.budget import for_requests
from ssd_tune.search.candidates import Candidate, CandidateConfig, Deployment
from ssd_tune.search.interrupts import Interrupts
from ssd_tune.search.passes.confirm.forecasting import Forecast
from ssd_tune.search.passes.confirm.ranking import Ranking, Roles, assign_roles, rank, rows_of
from ssd_tune.search.passes.confirm.requests import RequestChecks
from ssd_tune.search.passes.confirm.serving import Serving
from ssd_tune.search.passes.confirm.timeline import record_timeline
from ssd_tune.search.passes.optimize.findings import Findings
from ssd_tune.search.passes.optimize.outputs import writes_ars_text
from ssd_tune.search.passes.optimize.trials import Trials
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed

_BASELINE_SHARE, _TRACE_SHARE = 0.04, 0.22  # the most for one trial of a baseline, and one step of the trace
_REGRET_WEIGHT = 12.0
"""A winner that is 1% slower is as bad as this many percent more on its interval."""
_DOUBTFUL_PROMPTS = 20  # so few may agree by chance, and would then seem to be enough
_NOTHING_TO_LEARN = 0.006
_FEWEST_TRIALS = 3  # undisturbed, of the winner and of the rows that its gains are over
_ROW_ERROR = 0.03  # a baseline is timed until the clock adds no more than this to its error
_COUNT_LESS = "Those count for a tenth."


def confirm(
    problem: Problem, searched: Findings, resources: Resources, interrupts: Interrupts
) -> tuple[Findings, Ranking]:
    """Returns the findings and their ranking. After an interrupt, here or earlier, it is unconfirmed."""
    trials, ranking = None, None
    with suppress(KeyboardInterrupt):
        if not searched.interrupted:
            trials = Trials(searched, resources, held_out=True)
            ranking = _Confirmation(problem, resources, trials).run()
        interrupts.disarm()
    if trials and ranking:
        return trials.findings, ranking
    resources.studies.read_history()
    latest = Trials(
        replace(trials.findings if trials else searched, interrupted=True), resources, held_out=True
    )
    _warn_of_disturbance(latest, _COUNT_LESS)
    return latest.findings, rank(latest.findings, assign_roles(latest.findings, latest.standings))


def _warn_of_disturbance(trials: Trials, ending: str) -> None:
    causes = [each.disturbance for some in trials.findings.predictor.trials.values() for each in some]
    if disturbed := list(filter(None, causes)):
        trials.warn(f"In {len(disturbed)} of {len(causes)} trials {disturbed[-1]}. {ending}")


def _is_loose(ratio: Estimate) -> bool:
    """Tells whether a baseline needs more trials. The further it is from the winner, the less they tell."""
    return ratio.clock_error > max(_ROW_ERROR, abs(ratio.log) / 5)


def _gains(
    roles: Roles,
    own: Estimates[Candidate],
    rows: Sequence[Candidate],
    regret_by_prompts: float,
    challengers: Mapping[Candidate, float],
) -> tuple[float, dict[tuple[Candidate, Candidate], float]]:
    """Returns what more prompts could gain, and what more trials of the winner and AR could at each batch.

    A gain is a part of the claim's interval, plus the regret of having picked the wrong winner.
    """
    pairs = list(zip(roles["winner"].candidates, roles["ar"].candidates, strict=True))
    by_prompts, by_trials = _REGRET_WEIGHT * regret_by_prompts, {}
    for winner, plain in pairs:
        claim = own.speed(winner, over=plain if winner.work != plain.work else None)
        doubt = 1 + _DOUBTFUL_PROMPTS / max(1, claim.prompts)
        by_prompts += doubt * claim.prompt_error**2 / claim.error / len(pairs)
        narrowing = claim.clock_error**2 / claim.error / len(pairs) if winner in rows or plain in rows else 0
        rivals = (gain for each, gain in challengers.items() if each.concurrency == winner.concurrency)
        by_trials[winner, plain] = narrowing + _REGRET_WEIGHT * max(rivals, default=0.0)
    return by_prompts, by_trials


class _Confirmation:
    def __init__(self, problem: Problem, resources: Resources, trials: Trials) -> None:
        self._problem, self._resources, self._trials = problem, resources, trials
        self._budget, self._runner = resources.budget, resources.runner
        self._deadline = self._budget.end - for_requests(problem.is_simulated) * self._budget.seconds
        self._reloaded: set[Deployment] = set()
        self._can_trace = bool(trials.findings.trace.numbers) and problem.acceptance is None

    def run(self) -> Ranking:
        trials, roles = self._trials, self._roles()
        if "winner" not in roles:
            return Ranking()
        # A cached trace has no answers to compare with, so making two may take the requests' time.
        seconds = trials.findings.trace.prompt_seconds
        left = self._left if self._is_compared(roles) else self._budget.left - seconds
        if self._can_trace and left > 2 * seconds:
            self._trace()
        while self._step():
            pass
        roles, forecasts = self._check()
        ranking = replace(rank(trials.findings, roles), forecasts=forecasts)
        if "winner" not in ranking.roles:
            return ranking
        timeline = record_timeline(ranking, trials.findings.predictor, self._resources)
        return replace(ranking, confirmed=self._is_confirmed(ranking), timeline=timeline)

    def _check(self) -> tuple[Roles, dict[CandidateConfig, Forecast]]:
        """Returns the final roles, after whole requests and the workload's traffic."""
        problem, serving = self._problem, Serving(self._problem, self._resources, self._trials)
        if problem.assumes_acceptance:  # the wall clock would mislead
            roles = self._roles()
        else:
            with self._budget.spending("confirm"):
                roles = RequestChecks(problem, self._resources, self._trials).run()
        with self._budget.spending("traffic"):
            if "winner" in roles and problem.is_simulated:
                return serving.decide(roles)
            if "winner" in roles:
                serving.measure(roles)
        return roles, {}

    @property
    def _left(self) -> float:
        return self._deadline - self._runner.now()

    def _roles(self) -> Roles:
        return assign_roles(self._trials.findings, self._trials.standings)

    def _step(self) -> bool:
        """Traces or times, whichever gains more for each second. Tells whether either was worth it."""
        trials, roles = self._trials, self._roles()
        if "winner" not in roles or "ar" not in roles:
            return False
        if self._reload(roles["winner"].deployment):
            return True
        held, predictor = trials.held, trials.findings.predictor
        claimed = [*roles["winner"].candidates, *roles["ar"].candidates]
        claimed += roles["chain"].candidates if "chain" in roles and roles["winner"].varies else ()
        rows = [each for each in rows_of(roles) if self._can_time(each, each in claimed)]
        lacking = [c for c in rows if self._lacks_trials(c, _FEWEST_TRIALS if c in claimed else 1)]
        gains = trials.standings.gains(held)
        challengers = {each: gain for each, gain in gains.by_trials.items() if each.deployment in held}
        own = predictor.estimate(list(filter(predictor.is_timed, rows_of(roles))), own=True)
        by_prompts, by_trials = _gains(roles, own, rows, gains.by_prompts, challengers)
        unfinished = {each.concurrency for each in lacking}
        winner, plain = max(by_trials, key=lambda pair: (pair[0].concurrency in unfinished, by_trials[pair]))
        gain, batch = by_trials[winner, plain], winner.concurrency
        if not lacking and self._should_trace(by_prompts, gain, batch):
            self._trace()
            return True
        loose = [each for each in rows if each in own.rows and _is_loose(own.speed(each, over=winner))]
        required = [c for c in (winner, plain, *lacking, *loose[:1]) if c in rows and c.concurrency == batch]
        if not required or not (lacking or loose or gain > _NOTHING_TO_LEARN):
            return False
        self._resources.progress.say(f"Confirming at concurrency {batch}")
        with self._budget.spending("confirm"):
            if self._runner.now() + trials.trial_seconds(batch) < self._deadline:
                challengers = {each: gain for each, gain in challengers.items() if each.concurrency == batch}
                return trials.sweep(required, challengers, self._deadline)
            return self._time_late([each for each in lacking if each.concurrency == batch], claimed)

    def _reload(self, leading: Deployment) -> bool:
        """Loads the leader's engine, once, if it has been unloaded. Tells whether it did."""
        trials = self._trials
        is_away = leading not in trials.held and leading not in self._reloaded
        if not is_away or self._budget.left <= trials.wait_to_load(leading):
            return False
        self._reloaded.add(leading)
        trials.load(leading)
        return True

    def _time_late(self, lacking: Sequence[Candidate], claimed: Sequence[Candidate]) -> bool:
        """Times missing rows in half of the requests' time. Only the winner or AR may take the traffic's."""
        is_claimed = self._problem.is_simulated and any(each in claimed for each in lacking)
        late = self._deadline + for_requests(is_claimed) * self._budget.seconds / 2
        return bool(lacking) and self._trials.sweep(lacking, {}, late)

    def _should_trace(self, by_prompts: float, by_trials: float, batch: int) -> bool:
        """A variance falls as 1 / time, so a second gains its part of the width over the time so far."""
        trace, spent = self._trials.findings.trace, self._budget.by_pass
        has_prompts = self._can_trace and len(trace.numbers) < len(self._problem.prompts.numbered)
        if not has_prompts or self._left <= 4 * trace.prompt_seconds:
            return False
        trial_seconds = max(spent["search"] + spent["confirm"], self._trials.trial_seconds(batch))
        return by_prompts > max(_NOTHING_TO_LEARN, by_trials * spent["trace"] / trial_seconds)

    def _trace(self) -> None:
        trials = self._trials
        model, before = trials.findings.predictor.model, trials.findings.trace
        hosts = sorted(
            trials.held, key=lambda each: model.costs(each).target_pass(each.spec.capacity.max_batch)
        )
        try:
            for host in hosts[:1]:
                batch = host.spec.capacity.max_batch * before.prompt_seconds  # fewer cost more each
                seconds = max(self._left / 2, min(batch, 0.8 * self._left))
                trials.trace(host, min(seconds, _TRACE_SHARE * self._budget.seconds))
        except RunFailed as error:
            trials.warn(f"The trace stopped at {len(before.numbers)} prompts: {error}")
        after = trials.findings.trace
        self._can_trace = (after.numbers, after.answers.keys()) != (before.numbers, before.answers.keys())

    def _can_time(self, candidate: Candidate, claimed: bool) -> bool:
        has_failed = self._resources.studies.history.has_failed(candidate)
        is_cheap = claimed or self._trials.most_seconds(candidate) < _BASELINE_SHARE * self._budget.seconds
        return self._runner.is_loaded(candidate.deployment) and is_cheap and not has_failed

    def _lacks_trials(self, candidate: Candidate, fewest: int) -> bool:
        return self._clean_trials(candidate) < fewest and self._count(candidate) < 2 * fewest

    def _count(self, candidate: Candidate) -> int:
        return len(self._trials.findings.predictor.trials.get(candidate.work, ()))

    def _clean_trials(self, candidate: Candidate) -> int:
        return sum(
            not each.disturbance for each in self._trials.findings.predictor.trials.get(candidate.work, ())
        )

    def _is_compared(self, roles: Roles) -> bool:
        """Tells whether the winner's output has been compared with AR's, wherever it should be the same."""
        return self._problem.acceptance is not None or all(
            each.work in self._trials.findings.outputs
            for each in roles["winner"].candidates
            if each.strategy.lookahead and writes_ars_text(each, self._problem.prompts.temperature)
        )

    def _is_confirmed(self, ranking: Ranking) -> bool:
        """Tells whether the winner has run whole requests, and it and AR have enough undisturbed trials."""
        findings, winner = self._trials.findings, ranking.roles["winner"].candidates
        plain = ranking.roles["ar"].candidates if "ar" in ranking.roles else ()
        is_clean = all(
            self._clean_trials(each) >= min(_FEWEST_TRIALS, self._count(each)) for each in (*winner, *plain)
        )
        remedy = "The winner is unconfirmed: search again on an idle machine."
        _warn_of_disturbance(self._trials, _COUNT_LESS if is_clean else remedy)
        if self._problem.is_simulated:
            served = {arrivals for config, arrivals in findings.served if config == ranking.roles["winner"]}
            capacity = ranking.forecasts[ranking.roles["winner"]].capacity
            is_checked = any(self._problem.counts(each, capacity) for each in served)
            is_checked &= bool(plain) and served >= set(self._problem.loads)
        else:
            is_checked = bool(plain) and all(each.work in findings.requests for each in winner)
        is_checked &= all(clock.agrees or clock.followed for clock in ranking.wall_clocks.values())
        is_checked &= self._is_compared(ranking.roles)
        if is_clean and not is_checked and not self._problem.assumes_acceptance:
            self._trials.warn(
                "The budget left no time to confirm the winner. The same command goes on with it."
            )
        return is_clean and is_checked
