"""The optimize pass: spends each second on the load, trial or tuning that is expected to gain most.

Tiles and traces need a loaded deployment, so this pass calls those two.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ssd_runtime.policy import Strategy
from ssd_tune.search import budget as shares
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.optimize.findings import Findings
from ssd_tune.search.passes.optimize.standings import Gains
from ssd_tune.search.passes.optimize.trials import Trials
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.passes.tiles import tune_deployment
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed

_SETTLED = 0.002
"""The pass ends once no trial is expected to gain this share. The confirm pass goes on from there."""
_WORTH_A_LOAD = 0.005
_NEEDED = 0.1
"""What a missing baseline counts as. A gain this large may take time from the confirm pass."""
_TRIALS_PER_GAIN = 8  # about how many it takes to realise an expected gain
_FIRST_TRACE = 0.1  # of the budget
_FIRST_TRIALS = 6  # before another deployment loads: they teach the model what all have in common
_PLAIN_TRIALS, _PLAIN_EVERY = 3, 0.025  # beside SSD; a share of the budget
_TILED_LEADERS = 3
_WIDE_PASS = 64  # rows


def optimize(problem: Problem, resources: Resources) -> Findings:
    """Searches until little is left to gain, or its time is spent. An interrupt gives the findings so far."""
    trials = Trials(Findings(Predictor(problem)), resources, held_out=False)
    try:
        _Search(problem, resources, trials).run()
    except KeyboardInterrupt:
        trials.update(interrupted=True)
    return trials.findings


class _Search:
    def __init__(self, problem: Problem, resources: Resources, trials: Trials) -> None:
        self._problem, self._resources, self._trials = problem, resources, trials
        self._budget, self._runner = resources.budget, resources.runner
        self._tiled: set[Deployment] = set()

    def run(self) -> None:
        while self._trials.standings.scores and self._runner.now() < self._deadline and self._step():
            pass
        gains = self._trials.standings.gains(self._trials.held).by_trials
        close = [each.deployment for each, gain in gains.items() if gain > 2 * _WORTH_A_LOAD]
        skipped = [each for each in dict.fromkeys(close) if each not in self._trials.findings.loaded]
        if names := [f'"{each.placement}" with {each.draft or "no draft"}' for each in skipped[:3]]:
            self._trials.warn(f"The budget left no time to load {' or '.join(names)}, which might be faster.")

    @property
    def _deadline(self) -> float:
        """The budget's end, but not before each concurrency has a plain and a speculative trial."""
        standings, held = self._trials.standings, self._trials.held
        timed = {(each.concurrency, each.strategy.mode == "ar") for each in standings.timed}
        wanted = {(c.concurrency, c.strategy.mode == "ar") for c in standings.scores if c.deployment in held}
        return self._budget.end if timed and wanted <= timed else math.inf

    @property
    def _left(self) -> float:
        return self._budget.left_before_requests(self._problem.is_simulated)

    def _step(self) -> bool:
        """Takes the most promising measurement. Tells whether there was one."""
        trials, budget = self._trials, self._budget
        held = trials.held
        gains = trials.standings.gains(held)
        here = {each: gain for each, gain in gains.by_trials.items() if each.deployment in held}
        best = max(here.values(), default=0.0)
        untiled = self._leaders_to_tile(held)
        has_time = budget.left_for_trials > (1.5 * self._tile_seconds() if untiled else 0)
        if math.isinf(best) and (has_time or not self._every_mode_is_timed(here)):
            return self._sweep(here)
        if deployment := self._worth_loading(gains, best if has_time else 0.0):
            if untiled and not self._runner.fit_together([*held, deployment]):
                self._tune_tiles(untiled)  # it would be gone after the load
            else:
                self._load(deployment)
        elif has_time and best > _SETTLED:
            return self._sweep(here)
        elif untiled:
            self._tune_tiles(untiled)
        else:
            return False
        return True

    def _every_mode_is_timed(self, gains: dict[Candidate, float]) -> bool:
        def kind(each: Candidate) -> object:
            return each.strategy.mode, each.strategy.uses_draft, each.concurrency, each.tiles

        timed = set(map(kind, self._trials.standings.timed))
        return all(kind(each) in timed for each, gain in gains.items() if math.isinf(gain))

    def _sweep(self, gains: dict[Candidate, float]) -> bool:
        """Times the challengers at the concurrency with most to gain, beside the leader there."""
        trials, first = self._trials, next(iter(gains))
        gains = {each: gain for each, gain in gains.items() if each.concurrency == first.concurrency}
        timed = [each for each in gains if each in trials.standings.timed]
        required = [max(timed, key=trials.standings.value)] if timed else []
        earlier = [replace(first, strategy=each) for each in self._problem.earlier_strategies]
        able = [each for each in earlier if first.deployment.can_run(each.strategy)]
        history, predictor = self._resources.studies.history, trials.findings.predictor
        required += [each for each in able if not predictor.is_timed(each) and not history.has_failed(each)]
        required += self._plain_trials(first)
        self._resources.progress.say(f"Timing {first.deployment.name}")
        with self._budget.spending("search"):
            return trials.sweep(required, gains, self._deadline)

    def _plain_trials(self, challenger: Candidate) -> list[Candidate]:
        """Returns the trials of AR that are due beside this one."""
        trials, due = self._trials, []
        known, standings = trials.findings.predictor.trials, trials.standings
        plain = [c for c in standings.timed if not c.strategy.lookahead and c.deployment in trials.held]
        plain = [each for each in plain if each.concurrency == challenger.concurrency]
        # Every speed-up is over AR, which drifts most, so it is timed all through the search.
        for each in sorted(plain, key=standings.value)[-1:]:
            if abs(self._budget.elapsed - known[each.work][-1].seconds) > _PLAIN_EVERY * self._budget.seconds:
                due.append(each)
        # SSD's round is the longer of verify and branches. Only a plain pass tells the model which.
        if challenger.strategy.branches and challenger.concurrency == self._problem.prompts.concurrency[0]:
            alone = replace(challenger, strategy=Strategy("ar"), tiles="default")
            due += [alone] if len(known.get(alone.work, ())) < _PLAIN_TRIALS else []
        return [each for each in due if not self._resources.studies.history.has_failed(each)]

    def _worth_loading(self, gains: Gains, best_here: float) -> Deployment | None:
        """Returns a deployment that a baseline needs, or that gains more a second than the loaded ones."""
        trials, budget = self._trials, self._budget
        held, model = trials.held, trials.findings.predictor.model
        away = {each: gain for each, gain in gains.by_trials.items() if each.deployment not in held}
        if not held and away:  # the first one answers the trace's prompts, in wide passes
            wanted = [each.deployment for each, gain in away.items() if gain == max(away.values())]
            return min(
                wanted,
                key=lambda each: (
                    model.costs(each).target_pass(_WIDE_PASS),
                    -len(each.modes),
                    not each.draft,
                ),
            )
        away = {each: _NEEDED if math.isinf(gain) else gain for each, gain in away.items()}
        for candidate, gain in sorted(away.items(), key=lambda item: -item[1]):
            deployment = candidate.deployment
            load = trials.load_seconds(deployment) + trials.findings.trace.seconds_to_cover(deployment)
            timing = _TRIALS_PER_GAIN * trials.trial_seconds(candidate.concurrency)
            evicts = not self._runner.fit_together([*held, deployment])
            is_early = len(model.trials) < _FIRST_TRIALS or (evicts and budget.left_for_trials > 2 * load)
            if is_early and best_here > _SETTLED:
                return None
            room = budget.left_for_trials - timing - (load if evicts else 0)  # to return to the leader
            if gain >= _NEEDED:
                room = self._left - 2 * timing
            is_new = deployment not in trials.findings.loaded
            if load < room and gain > (_WORTH_A_LOAD if is_new else 4 * _WORTH_A_LOAD):
                return deployment if gain / (load + timing) > best_here / timing else None
        return None

    def _load(self, deployment: Deployment) -> None:
        trials = self._trials
        is_traced = any(each.strategy.lookahead for each in trials.standings.scores)
        if trials.load(deployment) and is_traced and not self._problem.assumes_acceptance:
            seconds = None if trials.findings.trace.numbers else _FIRST_TRACE * self._budget.seconds
            try:
                trials.trace(deployment, seconds)
            except RunFailed as error:
                trials.rule_out(deployment, RunFailed(error.kind, f"While tracing: {error}"))

    def _leaders_to_tile(self, held: Sequence[Deployment]) -> list[Candidate]:
        """Returns the leading candidates of the best deployment that holds a leader and has default tiles."""
        standings = self._trials.standings
        if self._problem.space.tiles == ("default",) or self._tile_seconds() < self._budget.seconds / 100:
            return []
        timed = sorted(standings.timed, key=standings.value, reverse=True)
        for config in standings.configs(timed)[:1]:
            deployment = next(iter(config.values())).deployment
            if deployment in held and deployment not in self._tiled:
                own = [each for each in timed if each.deployment == deployment]
                lowest = [each for each in own if each.concurrency == min(config)][:_TILED_LEADERS]
                return [*config.values(), *lowest, replace(lowest[0], strategy=Strategy("ar"))]
        return []

    def _tune_tiles(self, leaders: Sequence[Candidate]) -> None:
        trials, deployment = self._trials, leaders[0].deployment
        self._tiled.add(deployment)
        self._resources.progress.say(f"Tuning tiles on {deployment.name}")
        try:
            seconds, shapes = self._tile_seconds(), {c: trials.findings.predictor.shape(c) for c in leaders}
            with self._budget.spending("tiles"):
                tiles = tune_deployment(self._problem, shapes, seconds, self._runner)
        except RunFailed as error:
            trials.warn(f"The tile pass failed on {deployment.name}, which keeps defaults: {error}")
            return
        predictor = trials.findings.predictor.with_tiles(deployment, tiles.gains)
        trials.update(tiles={**trials.findings.tiles, deployment: tiles}, predictor=predictor)
        trials.refit()

    def _tile_seconds(self) -> float:
        """Returns most of what is left for tiles: the lead may pass to another deployment."""
        left = shares.TILES * self._budget.seconds - self._budget.by_pass["tiles"]
        return 0.65 * min(left, self._left / 4)
