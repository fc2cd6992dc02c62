"""Joins candidates into configs, with a candidate for each concurrency, and selects among those."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ssd_runtime.placement import Placement
from ssd_runtime.policy import Mode, Policy, PolicyEntry
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.objective import Score
from ssd_tune.search.space import TileSet

_MODES: tuple[Mode, ...] = ("ar", "sd", "ssd")  # simplest first
_TIE = 0.99


@dataclass(frozen=True)
class CandidateConfig:
    deployment: Deployment
    tiles: TileSet
    candidates: tuple[Candidate, ...]
    """By rising concurrency. One in AR may have been timed on a deployment with the same target devices."""

    @property
    def policy(self) -> Policy:
        """The policy that gives each batch size the strategy of the nearest concurrency, by ratio."""
        entries = [PolicyEntry(1, self.candidates[0].strategy)]
        for below, above in pairwise(self.candidates):
            if above.strategy != below.strategy:
                midpoint = math.isqrt(below.concurrency * above.concurrency)
                entries.append(PolicyEntry(midpoint + 1, above.strategy))
        return Policy(tuple(entries))

    @property
    def mode(self) -> Mode:
        """The most speculative mode that the policy uses."""
        return max(self.policy.modes, key=_MODES.index)

    @property
    def varies(self) -> bool:
        return any(each.strategy.varies for each in self.candidates)

    @property
    def placement(self) -> Placement:
        return self.deployment.placement if self.draft else self.deployment.ar_placement

    @property
    def draft(self) -> str | None:
        return self.deployment.draft if self.policy.needs_draft else None

    @property
    def label(self) -> str:
        first, *later = self.policy.entries
        parts = [f"{entry.strategy.label} from batch {entry.min_batch}" for entry in later]
        return "; ".join([first.strategy.label, *parts])

    @property
    def complexity(self) -> tuple[int, int, bool]:
        return _MODES.index(self.mode), self.placement.devices, self.varies

    def on_default_tiles(self) -> "CandidateConfig":
        candidates = tuple(replace(each, tiles="default") for each in self.candidates)
        return CandidateConfig(self.deployment, "default", candidates)


@dataclass(frozen=True)
class Selector:
    candidates: Sequence[Candidate]
    score_of: Callable[[Candidate], Score]

    def score(self, config: CandidateConfig) -> Score:
        return Score.over([self.score_of(each) for each in config.candidates])

    def best(self, modes: Collection[Mode] = _MODES) -> CandidateConfig | None:
        return self._choose(self.configs(modes))

    def best_chain(self) -> CandidateConfig | None:
        """Returns the best config whose draft proposes a chain of a fixed length at every concurrency."""
        return self._choose(self.configs(("sd", "ssd"), only_fixed=True))

    def winner(self) -> CandidateConfig | None:
        """Returns the best config that is no worse than AR at any concurrency."""
        plain = self.best(["ar"])
        if plain is None:
            return self.best()

        def keeps_up(config: CandidateConfig) -> bool:
            pairs = zip(config.candidates, plain.candidates, strict=True)
            return all(self.score_of(ours).rank >= self.score_of(theirs).rank for ours, theirs in pairs)

        return self._choose([plain, *filter(keeps_up, self.configs())])

    def configs(self, modes: Collection[Mode] = _MODES, only_fixed: bool = False) -> list[CandidateConfig]:
        """Returns the best config of each deployment and tile set that was timed at every concurrency."""
        allowed = [each for each in self.candidates if each.strategy.mode in modes]
        allowed = [each for each in allowed if not (only_fixed and each.strategy.varies)]
        concurrencies, found = sorted({each.concurrency for each in self.candidates}), []
        for deployment, tiles in dict.fromkeys((each.deployment, each.tiles) for each in allowed):
            own = [each for each in allowed if (each.deployment, each.tiles) == (deployment, tiles)]
            plain = [each for each in allowed if each.strategy.mode == "ar"]
            plain = [each for each in plain if each.placement == deployment.ar_placement]
            picks: list[Candidate] = []
            for concurrency in concurrencies:
                here = [each for each in own if each.concurrency == concurrency]
                if not any(each.strategy.mode == "ar" for each in here):
                    here += [each for each in plain if each.concurrency == concurrency][:1]
                if pick := self._choose([CandidateConfig(deployment, tiles, (each,)) for each in here]):
                    picks += pick.candidates
            if len(picks) == len(concurrencies) and any(each in own for each in picks):
                found.append(CandidateConfig(deployment, tiles, tuple(picks)))
        return found

    def _choose(self, configs: Sequence[CandidateConfig]) -> CandidateConfig | None:
        """Returns the leader, unless a simpler config ties with it."""
        if not configs:
            return None
        leader = max(configs, key=lambda each: self.score(each).rank)
        tied = [each for each in configs if self._ties(each, leader)]
        return min(tied, key=lambda each: (each.complexity, -self.score(each).speed))

    def _ties(self, config: CandidateConfig, leader: CandidateConfig) -> bool:
        ours, theirs = self.score(config), self.score(leader)
        return ours.excess <= theirs.excess and ours.speed >= _TIE * theirs.speed
