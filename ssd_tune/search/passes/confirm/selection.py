"""Joins candidates into configs, with a candidate for each concurrency, and selects among those."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from ssd_runtime.policy import MODES, Mode
from ssd_tune.search.candidates import Candidate, CandidateConfig
from ssd_tune.search.objective import Score

_TIE = 0.99


@dataclass(frozen=True)
class Selector:
    candidates: Sequence[Candidate]
    score_of: Callable[[Candidate], Score]

    def score(self, config: CandidateConfig) -> Score:
        return Score.over([self.score_of(each) for each in config.candidates])

    def best(self, modes: Collection[Mode] = MODES) -> CandidateConfig | None:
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

    def configs(self, modes: Collection[Mode] = MODES, only_fixed: bool = False) -> list[CandidateConfig]:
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

    def mixes(self, config: CandidateConfig) -> list[CandidateConfig]:
        """Returns the config's rivals on its own engine: with SD for SSD, and with AR from each size on."""
        found = [each for each in self.configs(("ar", "sd")) if each.deployment == config.deployment][:1]
        plain = {
            each.concurrency: each
            for each in self.candidates
            if not each.strategy.lookahead and each.placement == config.deployment.ar_placement
        }
        for first in range(1, len(config.candidates)):
            later = config.candidates[first:]
            if any(each.strategy.lookahead for each in later) and all(c.concurrency in plain for c in later):
                candidates = (*config.candidates[:first], *(plain[each.concurrency] for each in later))
                found.append(replace(config, candidates=candidates))
        return found

    def _choose(self, configs: Sequence[CandidateConfig]) -> CandidateConfig | None:
        return choose(configs, self.score) if configs else None


def choose(configs: Sequence[CandidateConfig], score: Callable[[CandidateConfig], Score]) -> CandidateConfig:
    """Returns the leader, unless a simpler config ties with it."""
    scores = {each: score(each) for each in configs}
    best = max(scores.values(), key=lambda each: each.rank)
    tied = [c for c, own in scores.items() if own.excess <= best.excess and own.speed >= _TIE * best.speed]
    return min(tied, key=lambda each: (each.complexity, -scores[each].speed))
