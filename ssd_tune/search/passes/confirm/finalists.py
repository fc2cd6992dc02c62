"""Chooses what the confirm pass times: the baselines, the trials' leader, and whatever came close to it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ssd_runtime.placement import Placement
from ssd_tune.search.candidates import HAND_SET, Candidate, Deployment
from ssd_tune.search.passes.confirm.selection import CandidateConfig, Selector
from ssd_tune.search.passes.optimize import SearchResult
from ssd_tune.search.passes.plan import Problem

_CLOSE_ON_ONE_DEPLOYMENT = 0.88
_CLOSE_ACROSS_DEPLOYMENTS = 0.75  # these were timed minutes apart
_OTHER_DEPLOYMENTS = 2


@dataclass(frozen=True)
class Shortlist:
    speeds: Mapping[Candidate, float]
    """The trials' speed of every candidate, with each deployment on its best tiles."""
    selector: Selector
    """Selects by those speeds."""
    hand_set: CandidateConfig | None

    @classmethod
    def of(cls, problem: Problem, searched: SearchResult) -> "Shortlist":
        speeds: dict[Candidate, float] = {}
        ar_deployments: dict[tuple[Placement, int], Deployment] = {}
        best_first = sorted(searched.speeds.items(), key=lambda item: -max(item[1].values()))
        for (deployment, concurrency), ranked in best_first:
            lowest = min(each for timed, each in searched.speeds if timed == deployment)
            tiles = next(iter(searched.speeds[deployment, lowest])).tiles
            for candidate, speed in ranked.items():
                if candidate.strategy.mode != "ar":
                    speeds.setdefault(replace(candidate, tiles=tiles), speed)
                    continue
                # AR is the same wherever the target has the same devices, so one deployment stands for all.
                first = ar_deployments.setdefault((candidate.placement, concurrency), deployment)
                if deployment == first:
                    speeds.setdefault(replace(candidate, tiles=problem.space.tiles[0]), speed)
        metrics = searched.predictor.metrics
        selector = Selector(list(speeds), lambda each: problem.objective.score(metrics(each, speeds[each])))
        hand_set = None
        if ssd := selector.best(["ssd"]):
            strategy = replace(HAND_SET, acceptance=problem.space.acceptance[0])
            candidates = tuple(replace(each, strategy=strategy) for each in ssd.candidates)
            hand_set = replace(ssd, candidates=candidates)
        return cls(speeds, selector, hand_set)

    def finalists(self, leader: CandidateConfig) -> list[Candidate]:
        selector = self.selector
        others = [each for each in selector.configs() if each.deployment != leader.deployment]
        others = sorted(others, key=lambda each: selector.score(each).rank, reverse=True)[:_OTHER_DEPLOYMENTS]
        bar = _CLOSE_ACROSS_DEPLOYMENTS * selector.score(leader).speed
        configs = [leader, selector.best(["ar"]), selector.best(["sd"]), selector.best(["ssd"])]
        configs += [each for each in others if selector.score(each).speed >= bar]
        chosen = {candidate for config in configs if config for candidate in config.candidates}
        for candidate in leader.candidates:
            chosen.update(self._runners_up(leader.deployment, candidate))
        for candidate in list(chosen):  # each needs AR's text under its own numerics
            if not any(is_reference_for(each, candidate) for each in chosen):
                chosen.update([each for each in self.speeds if is_reference_for(each, candidate)][:1])
        hand_set = self.hand_set.candidates if self.hand_set else ()
        return list(dict.fromkeys([*(each for each in self.speeds if each in chosen), *hand_set]))

    def _runners_up(self, deployment: Deployment, leader: Candidate) -> list[Candidate]:
        """Returns the next best candidate in each mode, and two in the leader's, where they are close."""
        by_mode: dict[str, dict[object, Candidate]] = defaultdict(dict)
        for each, speed in self.speeds.items():
            is_here = each.deployment == deployment or each.placement == deployment.ar_placement
            is_close = speed >= _CLOSE_ON_ONE_DEPLOYMENT * self.speeds[leader]
            if is_here and is_close and each.concurrency == leader.concurrency and each.work != leader.work:
                wanted = 2 if each.strategy.mode == leader.strategy.mode else 1
                if len(by_mode[each.strategy.mode]) < wanted:
                    by_mode[each.strategy.mode].setdefault(each.work, each)
        return [candidate for by_work in by_mode.values() for candidate in by_work.values()]


def is_reference_for(plain: Candidate, candidate: Candidate) -> bool:
    """Tells whether `plain` is AR on the candidate's prompts, under its numerics."""

    def numerics(each: Candidate) -> tuple[object, ...]:
        return each.deployment.spec.numerics, each.placement.ranks, each.concurrency

    return plain.strategy.mode == "ar" and numerics(plain) == numerics(candidate)
