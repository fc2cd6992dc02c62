"""Who goes into the confirm pass: the baselines, the search's favourite, and whatever came close to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ssd_runtime.policy import Strategy
from ssd_tune.search.lineup import Judge, Lineup
from ssd_tune.search.objective import Merit
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.tour import Standings

HAND_SET = Strategy("ssd", draft_length=7, fan_out="uniform", fan_out_budget=3 * (7 + 1))
"""The SSD authors' setting: K=7, with F=3 guesses at each position."""
_CLOSE_ON_ONE_SITE = 0.88
_CLOSE_ACROSS_SITES = 0.75  # these were timed minutes apart
_RIVAL_SITES = 2


@dataclass(frozen=True)
class Finalists:
    speeds: Mapping[Setup, float]
    """Of everything that the search timed, with each site on its best tiles."""
    judge: Judge
    """By the search's figures."""
    hand_set: Lineup | None

    @classmethod
    def of(
        cls, standings: Standings, space: SearchSpace, merit: Callable[[Setup, float], Merit]
    ) -> "Finalists":
        speeds: dict[Setup, float] = {}
        plain: dict[tuple[object, int], Site] = {}
        for (site, level), ranked in sorted(standings.items(), key=lambda item: -max(item[1].values())):
            tiles = next(iter(standings[site, min(each for at, each in standings if at == site)])).tiles
            for setup, speed in ranked.items():
                if setup.strategy.mode != "ar":
                    speeds.setdefault(replace(setup, tiles=tiles), speed)
                # AR is the same on all sites that give the target the same devices, so one stands for all.
                elif plain.setdefault((site.placement_for({"ar"}), level), site) == site:
                    speeds.setdefault(replace(setup, tiles=space.tiles[0]), speed)
        judge = Judge(list(speeds), lambda setup: merit(setup, speeds[setup]))
        hand_set = None
        if ssd := judge.best(["ssd"]):
            strategy = replace(HAND_SET, acceptance=space.acceptance[0])
            hand_set = replace(ssd, setups=tuple(replace(each, strategy=strategy) for each in ssd.setups))
        return cls(speeds, judge, hand_set)

    def entrants(self) -> list[Setup]:
        judge, favourite = self.judge, self.judge.winner()
        if favourite is None:
            return []
        others = [each for each in judge.lineups() if each.site != favourite.site]
        bar = _CLOSE_ACROSS_SITES * judge.merit(favourite).speed
        rivals = sorted(others, key=lambda each: judge.merit(each).rank, reverse=True)[:_RIVAL_SITES]
        lineups = [favourite, judge.best(["ar"]), judge.best(["sd"]), judge.best(["ssd"])]
        lineups += [each for each in rivals if judge.merit(each).speed >= bar]
        chosen = {setup for lineup in lineups if lineup for setup in lineup.setups}
        for leader in favourite.setups:
            chosen.update(self._runners_up(favourite.site, leader))
        for setup in list(chosen):  # each needs AR's text under its own numerics
            if not any(is_reference_for(each, setup) for each in chosen):
                chosen.update([each for each in self.speeds if is_reference_for(each, setup)][:1])
        hand_set = self.hand_set.setups if self.hand_set else ()
        return list(dict.fromkeys([*(each for each in self.speeds if each in chosen), *hand_set]))

    def _runners_up(self, site: Site, leader: Setup) -> list[Setup]:
        """The next best in each mode, where it is close. The leader's own mode sends two."""
        found: dict[str, dict[object, Setup]] = {}
        for setup, speed in self.speeds.items():
            here = setup.site == site or (setup.strategy.mode == "ar" and setup.site.has_target_of(site))
            close = speed >= _CLOSE_ON_ONE_SITE * self.speeds[leader]
            if here and close and setup.concurrency == leader.concurrency and setup.work != leader.work:
                rivals = found.setdefault(setup.strategy.mode, {})
                if len(rivals) <= (setup.strategy.mode == leader.strategy.mode):
                    rivals.setdefault(setup.work, setup)
        return [setup for rivals in found.values() for setup in rivals.values()]


def is_reference_for(plain: Setup, setup: Setup) -> bool:
    """Whether `plain` is AR on the same prompts under the same numerics."""

    def numerics(each: Setup) -> tuple[object, ...]:
        return each.site.spec.numerics, each.site.placement.ranks, each.concurrency

    return plain.strategy.mode == "ar" and numerics(plain) == numerics(setup)


def on_default_tiles(lineup: Lineup) -> Lineup:
    return Lineup(lineup.site, "default", tuple(replace(each, tiles="default") for each in lineup.setups))
