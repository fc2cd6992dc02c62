"""The speeds that a search tries to find out."""

import math
from functools import cache

from ssd_runtime.policy import Strategy
from ssd_runtime.spec import Tiles
from ssd_tune.search.candidates import Candidate

from .rounds import mean_round
from .text import TEXTS
from .timing import RoundTimer, table_of
from .varying import population, works

_SLACK = 1.05  # the times of passes are not quite convex in their rows


class Truth:
    """Speeds over the whole population, at the host's mean conditions and with the tiles tuned so far."""

    def __init__(self, runner, space, deployments, max_tokens):
        self._runner, self._space, self._deployments, self._max_tokens = (
            runner,
            space,
            deployments,
            max_tokens,
        )

    def speed(self, candidate):
        """Returns tokens per second of decoding with a full batch, as `Sample.tokens_per_second` counts."""
        timer = self._timer(candidate.deployment, self._runner.tiles(candidate.deployment, candidate.tiles))
        return self._speed(candidate, timer)

    def tokens_per_round(self, candidate):
        return self._mean(candidate.deployment, candidate.strategy).tokens

    def optimum(self, concurrency=1, tiles=None):
        """Returns the space's fastest candidate and its speed, on `tiles` or on the best of the space's sets.

        `tiles="ideal"` gives every row count all that tuning could gain, which no budget pays for.
        """
        best, speed = None, 0.0
        names = [tiles] if tiles else self._space.tiles
        timers = {}
        for deployment in self._deployments:
            sets = {name: self._tiles(deployment, name, concurrency) for name in reversed(names)}
            distinct = {str(each): name for name, each in sets.items()}.values()
            timers |= {(deployment, name): self._timer(deployment, sets[name]) for name in distinct}
        bounds = [
            (self._bound(deployment, group[0], concurrency, timer), deployment, name, group)
            for (deployment, name), timer in timers.items()
            for group in _by_shape(self._space)
            if deployment.can_run(group[0])
        ]
        for bound, deployment, name, group in sorted(bounds, key=lambda each: -each[0]):
            if bound < speed:
                break
            for candidate in (Candidate(deployment, each, concurrency, name) for each in group):
                if (found := self._speed(candidate, timers[deployment, name])) > speed:
                    best, speed = candidate, found
        return best, speed

    def _tiles(self, deployment, name, concurrency):
        if name != "ideal":
            return self._runner.tiles(deployment, name)
        timing, padded = self._runner.machine.timings[deployment], range(1, 2 * concurrency)
        shapes = [group[0] for group in _by_shape(self._space)]
        widths = {width for each in shapes for width in (each.most_drafted + 1, each.branches)}
        counts = {batch * width for batch in padded for width in widths}
        models = filter(None, (timing.target, timing.draft))
        return Tiles(*(table_of({rows: passes.possible_gain(rows) for rows in counts}) for passes in models))

    def _timer(self, deployment, tiles):
        return RoundTimer(self._runner.machine.timings[deployment], deployment, tiles)

    def _mean(self, deployment, strategy):
        decode = population if strategy.varies else mean_round
        return decode(self._runner.draft_in(deployment), strategy, self._max_tokens)

    def _speed(self, candidate, timer):
        strategy, batch = candidate.strategy, candidate.concurrency
        mean = self._mean(candidate.deployment, strategy)
        conditions = self._runner.host.mean_until(self._runner.clock)
        if strategy.varies:
            found = works(self._runner.draft_in(candidate.deployment), strategy, self._max_tokens, batch)
            times = (
                (timer.varying(strategy, work, batch, mean.context, conditions), share)
                for work, share in found
            )
            unhidden = (1 - TEXTS / len(mean.rounds.size)) ** batch  # a prefill hides an overrun
            seconds = math.fsum(share * (own + unhidden * overrun) for (own, overrun), share in times)
            return batch * mean.tokens / seconds
        seconds, overrun = timer.verifying(strategy, batch, mean.context, conditions)
        seconds += overrun * (1 - mean.first) ** batch  # a prefill hides it
        share = mean.first + mean.missed * (strategy.fallback == "draft") if strategy.branches else 1.0
        for drafted in range(1, batch + 1):
            chance = math.comb(batch, drafted) * share**drafted * (1 - share) ** (batch - drafted)
            seconds += chance * timer.drafting(strategy, drafted, mean.context, conditions)
        return batch * mean.tokens / seconds

    def _bound(self, deployment, strategy, batch, timer):
        """Returns a speed that no strategy of this shape passes: every round hits."""
        mean = self._mean(deployment, _in_sd(strategy))
        if strategy.varies:  # and no round has more than the mean rows
            rows, conditions = (
                int(batch * (1 + mean.rounds.size.mean())),
                self._runner.host.mean_until(self._runner.clock),
            )
            return _SLACK * batch * mean.tokens / timer.target(rows, 0, conditions)
        seconds, overrun = timer.verifying(
            strategy, batch, 0, self._runner.host.mean_until(self._runner.clock)
        )
        return batch * mean.tokens / (seconds + overrun * (1 - mean.first) ** batch)


def _in_sd(strategy):
    shaping = {name: getattr(strategy, name) for name in ("proposer", "min_confidence", "tree_nodes")}
    return Strategy("sd", strategy.lookahead, **shaping) if strategy.lookahead else strategy


@cache
def _by_shape(space):
    groups = {}
    for point in space.points():
        strategy = space.strategy(point, Strategy.geometric_a, Strategy.geometric_r)
        groups.setdefault((_in_sd(strategy), strategy.branches), []).append(strategy)
    return list(groups.values())
