"""Chooses the next candidate to time, on one deployment at one concurrency."""

from dataclasses import replace

import optuna

from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.optimize.trials import Trials
from ssd_tune.search.space import point_of
from ssd_tune.search.study.studies import distributions, parameters, suggest, suggest_point

_PROMISING = 0.94
"""A candidate is worth a trial if it is predicted to reach this share of the best so far."""
_WORTH_EXPLORING = 0.75
_EXPLORE_EVERY, _ASKS, _LEADERS = 3, 4, 3


class TpeSampler:
    """Optuna's TPE over one deployment's part of the space.

    It asks in a study of its own. A point that is a repeat, or plainly slow, can then be answered from what
    is known, and the stored study holds only real measurements.
    """

    def __init__(self, trials: Trials, deployment: Deployment, concurrency: int) -> None:
        self._trials, self._deployment, self._concurrency = trials, deployment, concurrency
        space = trials.problem.space
        self._space = replace(space, mode=tuple(mode for mode in space.mode if mode in deployment.modes))
        self._distributions = distributions(self._space)
        sampler = optuna.samplers.TPESampler(seed=trials.problem.seed, n_startup_trials=3, multivariate=False)
        self._study = optuna.create_study(sampler=sampler, direction="maximize")
        self._told = 0

    def ask(self) -> Candidate:
        deployment, predictor = self._deployment, self._trials.predictor
        results = self._trials.history.on(deployment, self._concurrency)
        for result in results[self._told :]:
            self.tell(result.candidate(deployment), predictor.trial_speed(deployment, result))
        self._told = len(results)
        trial = self._study.ask()
        point = suggest_point(trial, self._space)
        tiles = suggest(trial, "tiles", self._distributions["tiles"])
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # its result comes in through `tell`
        strategy = self._space.strategy(point, *predictor.replayer(deployment).geometric)
        return Candidate(deployment, strategy, self._concurrency, tiles)

    def tell(self, candidate: Candidate, speed: float) -> None:
        values = parameters(candidate)
        used = {name: self._distributions[name] for name in values}
        self._study.add_trial(optuna.trial.create_trial(params=values, distributions=used, value=speed))


class ModelGuidedSampler:
    """Picks the best untried prediction. Every third pick is TPE's, unless the model predicts it slow."""

    def __init__(self, trials: Trials, deployment: Deployment, concurrency: int) -> None:
        self._trials, self._deployment, self._concurrency = trials, deployment, concurrency
        self._candidates = trials.predictor.candidates(deployment, concurrency, trials.problem.space)
        earlier = [point_of(strategy) for strategy in trials.problem.earlier_strategies]
        self._earlier = [each for each in self._candidates if earlier and point_of(each.strategy) in earlier]
        self._tpe = TpeSampler(trials, deployment, concurrency)
        self._count = 0

    def ask_untimed_mode(self) -> Candidate | None:
        """Returns the best prediction in the most speculative mode that has not been timed."""
        timed = {each.strategy.mode for each in self._trials.speeds(self._deployment, self._concurrency)}
        untried = self._untried()
        for mode in reversed(self._deployment.modes):
            if mode not in timed and (found := [each for each in untried if each.strategy.mode == mode]):
                return max(found, key=untried.__getitem__)
        return None

    def ask(self) -> Candidate | None:
        """Returns the next candidate, or None once no untried one is promising or lies next to a leader."""
        speeds, untried = self._trials.speeds(self._deployment, self._concurrency), self._untried()
        if earlier := [each for each in self._earlier if each in untried]:
            return earlier[0]
        to_beat = self._speeds_to_beat(speeds)
        relative_speeds = {each: speed / to_beat[each.strategy.mode] for each, speed in untried.items()}
        best = max(relative_speeds, key=relative_speeds.__getitem__, default=None)
        self._count += 1
        model_is_trusted = len(speeds) >= 3 * len(self._deployment.modes)
        if best is None or (relative_speeds[best] < _PROMISING and model_is_trusted):
            return _best_neighbour(speeds, relative_speeds)
        if self._count % _EXPLORE_EVERY == 0:
            return self._ask_tpe(to_beat) or best
        return best

    def _speeds_to_beat(self, speeds: dict[Candidate, float]) -> dict[str, float]:
        """Returns the speed to beat, by mode. The last mode is a baseline, so it competes with itself."""
        *others, last = self._deployment.modes
        to_beat: dict[str, float] = dict.fromkeys(others, max(speeds.values(), default=1e-9))
        own = [speed for each, speed in speeds.items() if each.strategy.mode == last]
        to_beat[last] = max(own, default=1e-9)
        return to_beat

    def _tried(self) -> set[Candidate]:
        results = self._trials.history.on(self._deployment, self._concurrency)
        return {result.candidate(self._deployment) for result in results}

    def _untried(self) -> dict[Candidate, float]:
        """Returns the predicted speed of each candidate whose work no trial has timed or is timing."""
        timed = {each.work for each in self._tried()}
        is_running = self._trials.resources.studies.is_running(self._concurrency)
        untried = [each for each in self._candidates if each.work not in timed and not is_running(each)]
        return self._trials.predictor.predict(untried)

    def _ask_tpe(self, to_beat: dict[str, float]) -> Candidate | None:
        tried = self._tried()
        for _ in range(_ASKS):
            candidate = self._tpe.ask()
            if candidate in tried:
                continue
            predicted = self._trials.predictor.speed(candidate)
            if predicted >= _WORTH_EXPLORING * to_beat[candidate.strategy.mode]:
                return candidate
            self._tpe.tell(candidate, predicted)
        return None


def _best_neighbour(
    speeds: dict[Candidate, float], relative_speeds: dict[Candidate, float]
) -> Candidate | None:
    """Returns the best untried candidate that is like a leader but for K, which is one more or less."""

    def shape(candidate: Candidate, step: int = 0) -> tuple[object, ...]:
        return candidate.strategy.lookahead + step, candidate.strategy.branches, candidate.strategy.fallback

    # The cost model may have blamed K for another setting's cost.
    leaders = sorted(speeds, key=speeds.__getitem__, reverse=True)[:_LEADERS]
    beside = {shape(leader, step) for leader in leaders for step in (-1, 1)}
    worthwhile = [each for each, share in relative_speeds.items() if share >= _WORTH_EXPLORING]
    found = [each for each in worthwhile if shape(each) in beside]
    return max(found, key=relative_speeds.__getitem__, default=None)
