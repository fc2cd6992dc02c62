"""The strategies that are worth telling apart, and the few of them that a deployment's costs favour."""

from collections import defaultdict
from functools import lru_cache
from operator import attrgetter

import numpy as np

from ssd_runtime.policy import Strategy
from ssd_tune.measure.clock import Array
from ssd_tune.plan.rounds import RoundModel, RoundShape
from ssd_tune.search.candidates import Deployment
from ssd_tune.search.passes.predict.geometric import fit_geometric
from ssd_tune.search.passes.predict.replay import Replayer
from ssd_tune.search.space import SearchSpace, work_of

_FIXED, _VARYING = (6, 3), (3, 2)
"""How many proposals of one kind a wide shortlist has, and how many strategies for each."""
_proposals = attrgetter("lookahead", "proposer", "tree_nodes", "min_confidence")
_besides_proposals = attrgetter("mode", "fallback", "acceptance", "saguaro_c", "saguaro_top")


class Choices:
    """One strategy for each kind of work. Among those that differ only in their hits, replay decides."""

    def __init__(self, space: SearchSpace, replayer: Replayer) -> None:
        alike: dict[object, list[Strategy]] = defaultdict(list)
        for each in filter(replayer.covers, _strategies(space, fit_geometric(replayer.outputs))):
            alike[work_of(each), each.branches].append(each)
        best = [max(some, key=replayer.outcomes_held) if some[1:] else some[0] for some in alike.values()]
        # A limit that is never reached, or a lookup that never matches, changes no round.
        distinct: dict[object, Strategy] = {}
        for each in sorted(best, key=lambda each: (each.varies, each.proposer != "model")):
            replayed = replayer.replay(each)
            rounds = replayed.accepted, replayed.cache_hits, replayed.shape._replace(length=0)
            distinct.setdefault((_besides_proposals(each), rounds), each)
        self.strategies = list(distinct.values())
        replays = list(map(replayer.replay, self.strategies))
        self._tokens = np.array([each.tokens_per_round for each in replays])
        self._shape = RoundShape(*np.array([each.shape for each in replays], float).T)
        kinds: dict[object, list[int]] = defaultdict(list)
        for index, each in enumerate(self.strategies):
            kinds[each.mode, each.varies, each.uses_draft, each.is_grown, each.is_tree].append(index)
        self._kinds = [np.array(each) for each in kinds.values()]
        self._proposals = np.array([hash(_proposals(each)) for each in self.strategies])
        self._nodes = np.array([each.tree_nodes for each in self.strategies])

    def speeds(self, costs: RoundModel, batch: int) -> Array:
        """Returns the rough tokens per second of each of `strategies`."""
        return np.asarray(batch * self._tokens / costs.parts(self._shape._replace(batch=batch)).seconds)

    def shortlist(self, costs: RoundModel, batch: int, deployment: Deployment, wide: bool) -> list[Strategy]:
        """Returns the best strategy of each mode and kind of proposal, or if `wide`, the best few."""
        speeds, found = self.speeds(costs, batch), []
        for kind in (each[self._nodes[each] <= deployment.most_tree_nodes] for each in self._kinds):
            if len(kind) and deployment.can_run(first := self.strategies[kind[0]]):
                count, for_each = (1, 1) if not wide else _VARYING if first.varies else _FIXED
                own = kind[np.argsort(-speeds[kind], kind="stable")]
                for proposal in list(dict.fromkeys(self._proposals[own].tolist()))[:count]:
                    found += own[self._proposals[own] == proposal][:for_each].tolist()
        return [self.strategies[index] for index in found]


@lru_cache(8)
def _strategies(space: SearchSpace, geometric: tuple[float, float]) -> list[Strategy]:
    return [space.strategy(point, *geometric) for point in space.points()]
