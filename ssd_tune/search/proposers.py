"""Chooses the next setup to time, on one site at one concurrency."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import optuna

from ssd_runtime.policy import Strategy
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.space import APPLIES, SearchSpace, point_of
from ssd_tune.search.study import distributions, parameters, plain, suggest
from ssd_tune.search.trials import Trials

PROMISING = 0.94
"""A setup is worth a trial if it is predicted to reach this share of the best so far."""
_WORTH_EXPLORING = 0.75
_EXPLORE_EVERY, _ASKS, _LEADERS = 3, 4, 3

Proposer = Callable[[], Setup | None]


def setups_of(site: Site, concurrency: int, space: SearchSpace, fitted: tuple[float, float]) -> list[Setup]:
    """Every strategy that the site can run, on the leading tiles."""
    points = [point for point in space.points() if point["mode"] in site.modes]
    return [Setup(site, space.strategy(point, *fitted), concurrency, space.tiles[0]) for point in points]


class Explorer:
    """An Optuna sampler over one site's part of the space.

    It asks in a study of its own. A point that is a repeat, or plainly slow, can then be answered from what
    is known, and the shared study holds only real measurements.
    """

    def __init__(
        self, trials: Trials, site: Site, level: int, space: SearchSpace, sampler: optuna.samplers.BaseSampler
    ) -> None:
        self._trials, self._site, self._level = trials, site, level
        self._space = replace(space, mode=tuple(mode for mode in space.mode if mode in site.modes))
        self._distributions = distributions(self._space)
        self._study = optuna.create_study(sampler=sampler, direction="maximize")
        self._told = 0

    def ask(self) -> Setup:
        observations = self._trials.on(self._site, self._level)
        for each in observations[self._told :]:
            self.tell(each.setup(self._site), self._trials.speed(self._site, each))
        self._told = len(observations)
        trial, point = self._study.ask(), dict[str, object]()
        for name, applies in APPLIES.items():
            if applies(point):
                chosen = suggest(trial, name, self._distributions[name])
                point[name] = next(value for value in getattr(self._space, name) if plain(value) == chosen)
        tiles = suggest(trial, "tiles", self._distributions["tiles"])
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # its result comes in through `tell`
        strategy = self._space.strategy(point, *self._trials.predictor.replayer(self._site).geometric)
        return Setup(self._site, strategy, self._level, tiles)

    def tell(self, setup: Setup, speed: float) -> None:
        values = parameters(setup)
        used = {name: self._distributions[name] for name in values}
        self._study.add_trial(optuna.trial.create_trial(params=values, distributions=used, value=speed))


class Guided:
    """The best predictions first, with the cost model refitted after each; every third trial is TPE's."""

    def __init__(
        self, trials: Trials, site: Site, level: int, space: SearchSpace, seed: int, hints: Sequence[Strategy]
    ) -> None:
        self._trials, self._site, self._level = trials, site, level
        self._setups = setups_of(site, level, space, trials.predictor.replayer(site).geometric)
        wanted = [point_of(hint) for hint in hints]
        self._hinted = [each for each in self._setups if wanted and point_of(each.strategy) in wanted]
        tpe = optuna.samplers.TPESampler(seed=seed, n_startup_trials=3, multivariate=False)
        self._explorer = Explorer(trials, site, level, space, tpe)
        self._count = 0

    def starter(self) -> Setup | None:
        """Until each mode has been timed, its best prediction; the most speculative mode goes first."""
        timed = {setup.strategy.mode for setup in self._trials.speeds(self._site, self._level)}
        untried = self._untried()
        for mode in reversed(self._site.modes):
            if mode not in timed and (found := [each for each in untried if each.strategy.mode == mode]):
                return max(found, key=untried.__getitem__)
        return None

    def __call__(self) -> Setup | None:
        """None once nothing untried promises to beat the best, or lies next to it."""
        speeds, untried = self._trials.speeds(self._site, self._level), self._untried()
        if hinted := [each for each in self._hinted if each in untried]:
            return hinted[0]
        bars = self._bars(speeds)
        promise = {each: speed / bars[each.strategy.mode] for each, speed in untried.items()}
        best = max(promise, key=promise.__getitem__, default=None)
        self._count += 1
        # A model fitted on so few trials may be wrong about what is promising.
        if best is None or (promise[best] < PROMISING and len(speeds) >= 3 * len(self._site.modes)):
            return self._neighbour(speeds, promise)
        return (self._count % _EXPLORE_EVERY == 0 and self._explore(bars)) or best

    def _neighbour(self, speeds: dict[Setup, float], promise: dict[Setup, float]) -> Setup | None:
        """A leader at the next draft length, which the model may have blamed for another setting's cost."""
        leaders = sorted(speeds, key=speeds.__getitem__, reverse=True)[:_LEADERS]
        beside = {
            (each.strategy.lookahead + step, each.strategy.branches, each.strategy.fallback)
            for each in leaders
            for step in (-1, 1)
        }
        found = [
            each
            for each, share in promise.items()
            if share >= _WORTH_EXPLORING
            and (each.strategy.lookahead, each.strategy.branches, each.strategy.fallback) in beside
        ]
        return max(found, key=promise.__getitem__, default=None)

    def _bars(self, speeds: dict[Setup, float]) -> dict[str, float]:
        """What each mode has to beat. The site's own mode is a baseline, so it is tuned even if it loses."""
        bars: dict[str, float] = dict.fromkeys(self._site.modes, max(speeds.values(), default=1e-9))
        own = self._site.modes[-1]
        bars[own] = max((speed for each, speed in speeds.items() if each.strategy.mode == own), default=1e-9)
        return bars

    def _untried(self) -> dict[Setup, float]:
        """With their predictions. Setups that differ from a tried one only in their hit rate are left out:
        the trace tells those apart better than a trial would."""
        tried = {each.setup(self._site).work for each in self._trials.on(self._site, self._level)}
        is_running = self._trials.studies.is_running(self._level)
        setups = [each for each in self._setups if each.work not in tried and not is_running(each)]
        return dict(zip(setups, self._trials.predictor.predict(setups), strict=True))

    def _explore(self, bars: dict[str, float]) -> Setup | None:
        tried = {each.setup(self._site) for each in self._trials.on(self._site, self._level)}
        for _ in range(_ASKS):
            setup = self._explorer.ask()
            if setup in tried:
                continue
            (predicted,) = self._trials.predictor.predict([setup])
            if predicted >= _WORTH_EXPLORING * bars[setup.strategy.mode]:
                return setup
            self._explorer.tell(setup, predicted)
        return None
