"""Whole configs, with a setup for each concurrency, and the choice among them."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ssd_runtime.placement import Placement
from ssd_runtime.policy import Mode, Policy, PolicyEntry
from ssd_tune.search.objective import Merit
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.space import TileSet

_MODES: tuple[Mode, ...] = ("ar", "sd", "ssd")  # simplest first
_ALWAYS_A_TIE = 0.99
_TIE_IF_UNSURE = 0.985


@dataclass(frozen=True)
class Lineup:
    site: Site
    tiles: TileSet
    setups: tuple[Setup, ...]
    """By rising concurrency. One in AR may have been timed on another site with the same target devices."""

    @property
    def policy(self) -> Policy:
        """Between two measured concurrencies, a batch takes the strategy of the nearer one by ratio."""
        entries = [PolicyEntry(1, self.setups[0].strategy)]
        for below, setup in zip(self.setups, self.setups[1:], strict=False):
            if setup.strategy != below.strategy:
                entries.append(
                    PolicyEntry(math.isqrt(below.concurrency * setup.concurrency) + 1, setup.strategy)
                )
        return Policy(tuple(entries))

    @property
    def placement(self) -> Placement:
        return self.site.placement_for(self.policy.modes)

    @property
    def draft(self) -> str | None:
        return None if self.placement.draft == "none" else self.site.draft

    @property
    def mode(self) -> Mode:
        """The most speculative one that it uses."""
        return max(self.policy.modes, key=_MODES.index)

    @property
    def label(self) -> str:
        return "; ".join(
            entry.strategy.label + f" from batch {entry.min_batch}" * (entry.min_batch > 1)
            for entry in self.policy.entries
        )

    @property
    def complexity(self) -> tuple[int, int]:
        return _MODES.index(self.mode), self.placement.devices


@dataclass(frozen=True)
class Judge:
    setups: Sequence[Setup]
    merit_of: Callable[[Setup], Merit]
    unsure: Callable[[Setup, Setup], bool] = lambda first, second: False
    """Whether noise could explain the difference between two setups."""

    def merit(self, lineup: Lineup) -> Merit:
        return Merit.over([self.merit_of(setup) for setup in lineup.setups])

    def best(self, modes: Collection[Mode] = _MODES) -> Lineup | None:
        return self._choose(self.lineups(modes))

    def winner(self) -> Lineup | None:
        """The best config that is no worse than AR at any concurrency."""
        plain = self.best(["ar"])
        if plain is None:
            return self.best()

        def keeps_up(lineup: Lineup) -> bool:
            pairs = zip(lineup.setups, plain.setups, strict=True)
            return all(self.merit_of(ours).rank >= self.merit_of(theirs).rank for ours, theirs in pairs)

        return self._choose([plain, *filter(keeps_up, self.lineups())])

    def lineups(self, modes: Collection[Mode] = _MODES) -> list[Lineup]:
        """The best of each site and tile set that has been timed at every concurrency."""
        setups = [each for each in self.setups if each.strategy.mode in modes]
        levels = sorted({each.concurrency for each in self.setups})
        found = []
        for site, tiles in dict.fromkeys((each.site, each.tiles) for each in setups):
            own = [each for each in setups if (each.site, each.tiles) == (site, tiles)]
            picks: list[Setup] = []
            for level in levels:
                here = [each for each in own if each.concurrency == level]
                if not any(each.strategy.mode == "ar" for each in here):
                    here += [each for each in setups if each.concurrency == level and _is_ar_for(each, site)][
                        :1
                    ]
                if pick := self._choose([Lineup(site, tiles, (each,)) for each in here]):
                    picks += pick.setups
            if len(picks) == len(levels) and any(each in own for each in picks):
                found.append(Lineup(site, tiles, tuple(picks)))
        return found

    def _choose(self, lineups: Sequence[Lineup]) -> Lineup | None:
        """The leader, unless a simpler config ties with it."""
        if not lineups:
            return None
        leader = max(lineups, key=lambda each: self.merit(each).rank)
        tied = [each for each in lineups if self._ties(each, leader)]
        return min(tied, key=lambda each: (each.complexity, -self.merit(each).speed))

    def _ties(self, lineup: Lineup, leader: Lineup) -> bool:
        ours, theirs = self.merit(lineup), self.merit(leader)
        if ours.excess > theirs.excess:
            return False
        pairs = zip(lineup.setups, leader.setups, strict=True)
        unsure = all(first == second or self.unsure(first, second) for first, second in pairs)
        return ours.speed >= (_TIE_IF_UNSURE if unsure else _ALWAYS_A_TIE) * theirs.speed


def _is_ar_for(setup: Setup, site: Site) -> bool:
    return setup.strategy.mode == "ar" and setup.site.has_target_of(site)
