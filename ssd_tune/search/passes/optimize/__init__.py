"""The optimize pass: loads each promising deployment once, and runs trials on it.

Tiles and traces need a deployment's devices, so this pass calls those two as it comes to each deployment.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from ssd_runtime.policy import Strategy
from ssd_tune.search import budget as shares
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.optimize.order import is_far_behind, next_deployments
from ssd_tune.search.passes.optimize.strategies import StrategySearch
from ssd_tune.search.passes.optimize.trials import Trials
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.passes.tiles import tune_deployment
from ssd_tune.search.passes.trace import Tracer
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed, TunedTiles

_LOADS_LEFT = 2.5  # an optional deployment is searched only with time left for this many of its loads
_OPTIONAL_PLANNED, _OPTIONAL_WEIGHT = 2, 0.5  # time is kept for this many optional ones, each at this weight


@dataclass(frozen=True)
class SearchResult:
    speeds: Mapping[tuple[Deployment, int], Mapping[Candidate, float]]
    """By deployment and concurrency, the tokens per second of the candidates that were timed, best first."""
    tiles: Mapping[Deployment, TunedTiles]
    predictor: Predictor
    warnings: tuple[str, ...]
    interrupted: bool


def optimize(problem: Problem, resources: Resources) -> SearchResult:
    """Searches until the trials' share of the budget is spent. An interrupt gives the result so far."""
    search = PlacementSearch(problem, resources)
    try:
        search.run()
        return search.result()
    except KeyboardInterrupt:
        resources.studies.read_history()
        return search.result(interrupted=True)


class PlacementSearch:
    def __init__(self, problem: Problem, resources: Resources) -> None:
        self._problem, self._resources, self._budget = problem, resources, resources.budget
        self._trials = Trials(problem, resources)
        self._tracer = Tracer(problem, shares.TRACE * self._budget.seconds, resources.runner, resources.cache)
        self._speeds: dict[tuple[Deployment, int], dict[Candidate, float]] = {}
        self._tiles = dict.fromkeys(problem.deployments, TunedTiles())
        self._searched: list[Deployment] = []
        self._warnings: list[str] = []

    def run(self) -> None:
        lowest = self._problem.prompts.concurrency[0]
        while True:
            timed = [each for each in self._searched if (each, lowest) in self._speeds]
            needed, optional = next_deployments(self._trials, self._searched, timed)
            if needed:
                deployment = needed.pop(0)
            elif optional and self._budget.left_for_trials > _LOADS_LEFT * self._load_seconds(optional[0]):
                deployment = optional.pop(0)
            else:
                break
            self._searched.append(deployment)
            try:
                self._prepare(deployment)
            except RunFailed as error:
                plain = Candidate(deployment, Strategy("ar"), lowest, self._problem.space.tiles[0])
                self._resources.record_failure(plain, error, self._trials.predictor.speed(plain))
                continue
            to_come = len(needed) + _OPTIONAL_WEIGHT * min(len(optional), _OPTIONAL_PLANNED)
            loading = to_come * (self._load_seconds(deployment) + self._tile_seconds())
            seconds = max(0.0, self._budget.left_for_trials - loading) / (1 + to_come)
            if is_far_behind(self._trials, deployment, self._searched):
                seconds /= 2
            self._search_strategies(deployment, seconds)
        if skipped := "; ".join(map(self._full_name, optional[:3])):
            self._warnings.append(f"The budget left no time for {skipped}, which looked close.")

    def result(self, interrupted: bool = False) -> SearchResult:
        """Returns the result so far. It counts the trials of an unfinished deployment and of earlier runs."""
        trials, speeds, warnings = self._trials, {}, self._warnings.copy()
        usable = [each for each in self._problem.deployments if not trials.history.cannot_load(each)]
        for key in product(usable, self._problem.prompts.concurrency):
            if ranked := self._speeds.get(key) or StrategySearch(trials, *key).ranked():
                speeds[key] = ranked
        if trials.disturbances:
            warnings.append(f"During {len(trials.disturbances)} of the trials {trials.disturbances[-1]}.")
        return SearchResult(speeds, self._tiles.copy(), trials.predictor, tuple(warnings), interrupted)

    def _prepare(self, deployment: Deployment) -> None:
        if self._problem.space.tiles != ("default",):
            with self._budget.spending("tiles"):
                self._tune_tiles(deployment)
        self._resources.progress.say(f"Loading {deployment.name}")
        with self._budget.spending("load"):
            self._resources.runner.load(deployment)
        if not self._problem.random_weights:
            with self._budget.spending("trace"):
                self._trace(deployment)

    def _tune_tiles(self, deployment: Deployment) -> None:
        self._resources.progress.say(f"Tuning tiles on {deployment.name}")
        try:
            tiles = tune_deployment(self._problem, deployment, self._tile_seconds(), self._resources.runner)
        except RunFailed as error:
            self._warnings.append(f"The tile pass failed on {deployment.name}, which keeps defaults: {error}")
            return
        self._tiles[deployment] = tiles
        if tiles.cached and len(self._searched) == 1:
            self._budget.shorten(shares.TILES * self._budget.seconds)

    def _trace(self, loaded: Deployment) -> None:
        """Traces the loaded deployment's draft and, the first time, every other draft in one precision."""
        traced = self._trials.predictor.traces
        by_model: dict[str, Deployment] = {}
        for deployment in (loaded,) if traced else (loaded, *self._problem.deployments):
            if deployment.spec.draft:
                by_model.setdefault(deployment.spec.draft.name, deployment)
        for deployment in by_model.values():
            if deployment.draft and deployment.draft not in traced:
                self._resources.progress.say(f"Tracing {deployment.draft}")
                try:
                    self._trials.add_trace(deployment.draft, self._tracer.trace(deployment, loaded))
                except RunFailed as error:
                    if deployment == loaded:
                        raise RunFailed(error.kind, f"While tracing: {error}", while_loading=True) from None
        if not traced and self._trials.predictor.traces and not self._tracer.ran_target:
            self._budget.shorten(shares.TRACE * self._budget.seconds)

    def _search_strategies(self, deployment: Deployment, seconds: float) -> None:
        self._resources.progress.say(f"Timing {deployment.name}")
        now, concurrencies = self._resources.runner.now, self._problem.prompts.concurrency
        deadline, tiles = now() + seconds, self._tiles[deployment]
        self._trials.refit(deployment)
        first, *others = self._problem.space.tiles
        others = [name for name in others if tiles.named(name) != tiles.named(first)]
        with self._budget.spending("search"):
            for index, concurrency in enumerate(concurrencies):
                weights = [each**0.5 for each in concurrencies[index:]]  # a larger batch's rounds take longer
                search = StrategySearch(self._trials, deployment, concurrency, others)
                if ranked := search.run(max(0.0, deadline - now()) * weights[0] / sum(weights)):
                    self._speeds[deployment, concurrency] = ranked

    def _tile_seconds(self) -> float:
        """Returns half of what is left for tiles: later deployments find many shapes in the cache."""
        return max(0.0, shares.TILES * self._budget.seconds - self._budget.by_pass["tiles"]) / 2

    def _load_seconds(self, deployment: Deployment) -> float:
        measured = self._budget.by_pass["load"] / max(1, len(self._searched))
        return measured or deployment.load_seconds

    def _full_name(self, deployment: Deployment) -> str:
        draft = deployment.spec.draft
        if draft and not draft.int8 and len(self._problem.space.int8_draft) > 1:
            return f"{deployment.name} (unquantised draft)"
        return deployment.name
