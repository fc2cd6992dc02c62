"""Visits the promising sites in turn, each loaded once: its tiles, its draft's trace, its trials."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ssd_runtime.policy import Mode, Strategy
from ssd_runtime.spec import Tiles
from ssd_tune.search import budget as shares
from ssd_tune.search.budget import Budget
from ssd_tune.search.lineup import Lineup
from ssd_tune.search.objective import Figures, Merit, Objective
from ssd_tune.search.proposers import setups_of
from ssd_tune.search.replay import Replayer
from ssd_tune.search.rig import RunFailed, TileFindings
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.trace_pass import TracePass
from ssd_tune.search.trials import Trials
from ssd_tune.search.visit import Visit

Standings = dict[tuple[Site, int], dict[Setup, float]]
"""By site and concurrency: tokens per second of the setups that were timed, best first."""

_WORTH_A_VISIT, _FAR_BEHIND = 0.9, 0.75


@dataclass
class Tour:
    trials: Trials
    sites: Sequence[Site]
    space: SearchSpace
    objective: Objective
    budget: Budget
    trace_pass: TracePass | None
    """None for random weights."""
    seed: int = 0
    hints: Sequence[Strategy] = ()
    say: Callable[[str], None] = lambda _: None
    standings: Standings = field(default_factory=dict)
    tiles: dict[Site, TileFindings] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    visited: list[Site] = field(default_factory=list)

    def run(self) -> None:
        while True:
            needed, optional = self._itinerary()
            spare = self.budget.left_for_trials
            if not needed and not (optional and spare > 2.5 * self._load_seconds(optional[0])):
                break
            site = (needed or optional)[0]
            self.visited.append(site)
            ahead = max(0, len(needed) - 1) + min(len(optional) - (not needed), 2) / 2
            try:
                self._prepare(site)
            except RunFailed as error:
                level = self.trials.prompts.concurrency[0]
                self.trials.record_failure(Setup(site, Strategy("ar"), level, self.space.tiles[0]), error)
                continue
            loads = ahead * (self._load_seconds(site) + self._tile_seconds())
            seconds = max(0.0, self.budget.left_for_trials - loads) / (1 + ahead)
            self._visit(site, seconds / 2 if self._is_far_behind(site) else seconds)
        if skipped := [self._full_name(site) for site in self._itinerary()[1]]:
            self.warnings.append(f"The budget left no time for {'; '.join(skipped[:3])}, which looked close.")

    def so_far(self) -> Standings:
        """The standings with the trials of an unfinished visit, or of an earlier run, counted in."""
        places = [(site, level) for site in self.sites for level in self.trials.prompts.concurrency]
        found = {
            place: self.standings.get(place) or Visit(self.trials, *place, self.space).ranking()
            for place in places
            if not self.trials.cannot_load(place[0])
        }
        return {place: ranked for place, ranked in found.items() if ranked}

    def tiles_of(self, lineup: Lineup) -> Tiles:
        return self.tiles.get(lineup.site, TileFindings()).sets.get(lineup.tiles, Tiles())

    def merit(self, setup: Setup, speed: float) -> Merit:
        """As far as trials can tell. The confirm pass measures the limits properly."""
        prompts, level = self.trials.prompts, setup.concurrency
        wait = self.trials.prefill_seconds(setup.site, level)
        prefill = wait / level / prompts.max_tokens
        tpot = level / speed + (level - 1) * prefill
        return self.objective.judge(Figures(speed, prefill, wait, tpot, setup.devices))

    def _itinerary(self) -> tuple[list[Site], list[Site]]:
        """The sites that a baseline still needs, and those that might hold something better. Best first."""
        usable = [site for site in self.sites if not self.trials.cannot_load(site)]
        merits = {site: self._forecast(site) for site in usable}
        needed: dict[Site, Merit] = {}
        optional: dict[Site, float] = {}
        for mode in self.space.mode[::-1]:
            able = {site: found[mode] for site, found in merits.items() if mode in found}
            if not able:
                continue
            # Among equals, a site that is needed anyway, and then one that can run more.
            best = max(
                able, key=lambda s: (*_coarse(able[s], able), s in self.visited, s in needed, len(s.modes))
            )
            known = [site for site in able if (site, self.trials.prompts.concurrency[0]) in self.standings]
            if best not in self.visited and not any(_stands_in(site, best, mode) for site in known):
                needed.setdefault(best, able[best])
            overall = max((merit for found in merits.values() for merit in found.values()), key=_rank)
            for site, merit in able.items():
                fresh = mode != "ar" or not any(site.has_target_of(other) for other in [*known, *needed])
                if (
                    fresh
                    and merit.excess <= overall.excess + 0.25
                    and merit.speed >= _WORTH_A_VISIT * overall.speed
                ):
                    optional[site] = max(optional.get(site, 0), merit.speed)
        first = sorted(needed, key=lambda site: self.trials.predictor.costs(site).target_pass(64))
        rest = [site for site in optional if site not in needed and site not in self.visited]
        return first, sorted(rest, key=lambda site: -optional[site])

    def _full_name(self, site: Site) -> str:
        plain_draft = site.spec.draft is not None and not site.spec.draft.int8
        return site.name + " (unquantised draft)" * (plain_draft and len(self.space.int8_draft) > 1)

    def _is_far_behind(self, site: Site) -> bool:
        """Whether it is visited only to supply a baseline."""
        best = {each: max(self._forecast(each).values(), key=_rank) for each in self.visited}
        leader, own = max(best.values(), key=_rank), best[site]
        return own.excess >= leader.excess and own.speed < _FAR_BEHIND * leader.speed

    def _forecast(self, site: Site) -> dict[Mode, Merit]:
        """The best that each mode is predicted to reach on this site, over all concurrencies."""
        predictor, coarse = self.trials.predictor, replace(self.space, fan_out=self.space.fan_out[:1])
        found: dict[Mode, list[Merit]] = {}
        for level in self.trials.prompts.concurrency:
            setups = setups_of(site, level, coarse, predictor.replayer(site).geometric)
            ranked = sorted(zip(predictor.predict(setups), setups, strict=True), key=lambda pair: pair[0])
            for mode, (speed, setup) in {pair[1].strategy.mode: pair for pair in ranked}.items():
                found.setdefault(mode, []).append(self.merit(setup, speed))
        return {mode: Merit.over(merits) for mode, merits in found.items()}

    def _prepare(self, site: Site) -> None:
        rig, budget = self.trials.rig, self.budget
        if self.space.tiles != ("default",):
            self.say(f"Tuning tiles on {site.name}")
            seconds = self._tile_seconds()
            with budget.spending("tiles"):
                try:
                    self.tiles[site] = rig.tune_tiles(site, seconds)
                except RunFailed as error:
                    self.warnings.append(
                        f"The tile pass failed on {site.name}, which keeps its defaults: {error}"
                    )
            if site in self.tiles and self.tiles[site].cached and len(self.visited) == 1:
                budget.forgo(shares.TILES * budget.seconds)
        self.say(f"Loading {site.name}")
        with budget.spending("load"):
            rig.load(site)
        with budget.spending("trace"):
            self._trace(site)

    def _trace(self, host: Site) -> None:
        """Every candidate draft, in the precision that comes first; another precision when it is visited."""
        traces, first = self.trials.predictor.traces, dict[str, Site]()
        if self.trace_pass is None:
            return
        for site in (host, *self.sites):
            if site.spec.draft:
                first.setdefault(site.spec.draft.name, site)
        fresh = not traces
        for site in first.values():
            if site.draft and site.draft not in traces and (fresh or site == host):
                self.say(f"Tracing {site.draft}")
                try:
                    traces[site.draft] = Replayer(self.trace_pass.trace(site, host))
                except RunFailed as error:
                    if site == host:
                        raise RunFailed(error.kind, f"While tracing: {error}", while_loading=True) from None
        if fresh and traces and not self.trace_pass.ran_target:
            self.budget.forgo(shares.TRACE * self.budget.seconds)

    def _visit(self, site: Site, seconds: float) -> None:
        self.say(f"Timing {site.name}")
        now, levels = self.trials.rig.now, self.trials.prompts.concurrency
        deadline = now() + seconds
        self.trials.predictor.learn(site, self.trials.observations)
        tiles = self.tiles.get(site, TileFindings()).sets
        others = [
            name
            for name in self.space.tiles[1:]
            if tiles.get(name, Tiles()) != tiles.get(self.space.tiles[0], Tiles())
        ]
        with self.budget.spending("search"):
            for index, level in enumerate(levels):
                weights = [each**0.5 for each in levels[index:]]  # a larger batch's rounds take longer
                visit = Visit(self.trials, site, level, self.space, self.seed, self.hints, others)
                if ranked := visit.run(max(0.0, deadline - now()) * weights[0] / sum(weights)):
                    self.standings[site, level] = ranked

    def _tile_seconds(self) -> float:
        """Half of what is left of the pass's share: later sites find many of their shapes in the cache."""
        return max(0.0, shares.TILES * self.budget.seconds - self.budget.by_pass["tiles"]) / 2

    def _load_seconds(self, site: Site) -> float:
        measured = self.budget.by_pass["load"] / max(1, len(self.visited))
        return measured or site.load_seconds


def _rank(merit: Merit) -> tuple[float, float]:
    return merit.rank


def _coarse(merit: Merit, all_merits: dict[Site, Merit]) -> tuple[float, bool]:
    """A rank under which predictions within a few percent of the best are equal."""
    best = max(all_merits.values(), key=_rank)
    return -round(merit.excess, 1), merit.speed >= 0.97 * best.speed


def _stands_in(visited: Site, best: Site, mode: Mode) -> bool:
    """Whether a visited site gives this mode's baseline the devices that it would have on its best one."""
    return visited.has_target_of(best) and (mode == "ar" or visited.placement == best.placement)
