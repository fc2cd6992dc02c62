"""The strategies that are worth telling apart, and the few of them that a deployment's costs favour."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ssd_runtime.policy import Mode, Strategy
from ssd_tune.measure.clock import Array
from ssd_tune.plan.rounds import RoundModel, RoundShape
from ssd_tune.search.passes.predict.geometric import fit_geometric
from ssd_tune.search.passes.predict.replay import Replayer
from ssd_tune.search.space import SearchSpace, work_of

_LENGTHS, _FOR_EACH_LENGTH = 6, 3


class Choices:
    """One strategy for each kind of work. Among those that differ only in their hits, replay decides."""

    def __init__(self, space: SearchSpace, replayer: Replayer) -> None:
        best: dict[object, Strategy] = {}
        for each in _strategies(space, fit_geometric(replayer.outputs)):
            kept = best.setdefault((work_of(each), each.branches), each)
            if replayer.replay(each).hit_rate > replayer.replay(kept).hit_rate:
                best[work_of(each), each.branches] = each
        self.strategies = list(best.values())
        self._modes = np.array([each.mode for each in self.strategies])
        self._tokens = np.array([replayer.replay(each).tokens_per_round for each in self.strategies])
        shapes = [RoundShape.of(each, 1, replayer.replay(each).ready) for each in self.strategies]
        self._shape = RoundShape(*np.array(shapes).T)

    def speeds(self, costs: RoundModel, batch: int) -> Array:
        """Returns the rough tokens per second of each of `strategies`."""
        return np.asarray(batch * self._tokens / costs.parts(self._shape._replace(batch=batch)).seconds)

    def shortlist(self, costs: RoundModel, batch: int, modes: Sequence[Mode], wide: bool) -> list[Strategy]:
        """Returns each mode's best strategy, or if `wide`, the best few at each of its best few lengths."""
        order = np.argsort(-self.speeds(costs, batch), kind="stable")
        lengths, for_each = (_LENGTHS, _FOR_EACH_LENGTH) if wide else (1, 1)
        found = []
        for mode in modes:
            own = order[self._modes[order] == mode]
            for length in list(dict.fromkeys(self._shape.length[own].tolist()))[:lengths]:
                found += own[self._shape.length[own] == length][:for_each].tolist()
        return [self.strategies[index] for index in found]


@lru_cache(8)
def _strategies(space: SearchSpace, geometric: tuple[float, float]) -> list[Strategy]:
    return [space.strategy(point, *geometric) for point in space.points()]
