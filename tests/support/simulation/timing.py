"""What passes and rounds cost on one deployment."""

import math
import random
from dataclasses import dataclass, field

import numpy as np

from ssd_runtime.spec import Tiles
from ssd_runtime.steps.sizes import bucket

SHAPE = "linear/simulated"
_HOST_PER_PASS = 0.4  # of `host_seconds`, to read a ranking and choose the next rows


@dataclass(eq=False)
class Passes:
    """One model on one set of devices."""

    name: str
    """Seeds its bumps and what tiles can gain."""
    milliseconds: dict
    """By rows. Past the last entry, time is proportional to rows."""
    scale: float = 1.0
    row_weight: float = 1.0
    """Each row counts as this many of the table's, which moves the point where multiplying takes over."""
    block: int = 1
    bumps: float = 0.0
    per_context: float = 0.0
    """The share of a one-row pass that each token of each request's context adds."""
    _known: dict = field(default_factory=dict, repr=False)

    def seconds(self, rows, context, conditions, gains):
        """`context` is summed over the requests, and `gains` is what tiles save by row count."""
        memory, compute = self._known.get(rows) or self._parts(rows)
        attention = context * self.per_context * self.scale * self.milliseconds[1] / 1000
        tiled = (memory * conditions[0] + compute * conditions[1]) * (1 - gains.get(rows, 0))
        return tiled + attention * conditions[0]

    def plain(self, rows):
        return self.seconds(rows, 0, (1, 1), {})

    def possible_gain(self, rows):
        """What the best tile saves: nothing for a third of the row counts, else up to 6%."""
        return max(0.0, random.Random(f"{self.name} tile {rows}").uniform(-0.03, 0.06))

    def _parts(self, rows):
        table, last = self.milliseconds, max(self.milliseconds)
        padded = (math.ceil(rows / self.block) * self.block if rows > 1 else 1) * self.row_weight
        total = float(np.interp(padded, list(table), list(table.values()))) * max(1, padded / last)
        compute_share = min(1.0, 1.2 * (1 - table[1] / total) + 0.4 * padded * table[last] / last / total)
        total *= self.scale / 1000 * (1 + self.bumps * random.Random(f"{self.name} {rows}").random() ** 2)
        self._known[rows] = total * (1 - compute_share), total * compute_share
        return self._known[rows]


@dataclass(frozen=True)
class Timing:
    target: Passes
    draft: Passes | None
    host_seconds: float
    """Python's time in each round. Each request adds a tenth of it, and a draft worker half."""
    contention: float
    """How much each model slows the other while both run."""


def gains_of(table):
    """Reads back what a simulated tile table saves, which it holds in hundredths of a percent."""
    return {rows: tile["gain"] / 10_000 for rows, tile in table.get(SHAPE, {}).items()}


def table_of(gains):
    by_rows = {rows: {"gain": round(10_000 * gain)} for rows, gain in gains.items() if gain}
    return {SHAPE: by_rows} if by_rows else {}


class RoundTimer:
    """Times the rounds of one deployment on one tile set."""

    def __init__(self, timing, deployment, tiles=None):
        self.timing, self._max_batch = timing, deployment.spec.capacity.max_batch
        self.draft_is_worker, tiles = deployment.placement.draft_is_worker, tiles or Tiles()
        self._target_gains, self._draft_gains = gains_of(tiles.target), gains_of(tiles.draft)

    def target(self, rows, context, conditions):
        return self.timing.target.seconds(rows, context, conditions, self._target_gains)

    def draft(self, rows, context, conditions):
        return self.timing.draft.seconds(rows, context, conditions, self._draft_gains)

    def drafting(self, strategy, requests, context, conditions):
        """Returns the time for which the target waits while these requests are drafted just in time."""
        if not (requests and strategy.lookahead):
            return 0.0
        return strategy.lookahead * self.draft(
            bucket(requests, self._max_batch), requests * context, conditions
        )

    def verifying(self, strategy, batch, context, conditions):
        """Returns the rest of a round, and how far the draft's branches run on into the next one."""
        timing, length, padded = self.timing, strategy.lookahead, bucket(batch, self._max_batch)
        host = (
            timing.host_seconds * conditions[1] * (1 + batch / 10 + (self.draft_is_worker and length > 0) / 2)
        )
        verify = self.target(padded * (length + 1), batch * context, conditions)
        if not strategy.branches:
            return host + verify, 0.0
        ahead = self.draft(padded * (length + 1), batch * context, conditions)
        ahead += length * self.draft(padded * strategy.branches, batch * context, conditions)
        return host + verify + timing.contention * min(verify, ahead), max(0.0, ahead - verify - host / 2)

    def varying(self, strategy, work, batch, context, conditions):
        """Returns the time of a round whose proposals vary, and how far its branches run on after it."""
        timing, context = self.timing, batch * context
        each_pass = strategy.is_grown * _HOST_PER_PASS * timing.host_seconds * conditions[1]

        def draft(rows):
            return self.draft(bucket(math.ceil(rows), math.inf), context, conditions) if rows else 0.0

        rows = work.waiting + (work.summed_passes - work.waiting) * max(1, strategy.tree_nodes / 3)
        waiting = draft(work.unread) + work.passes * (draft(rows / max(1, work.passes)) + each_pass)
        asks = self.draft_is_worker and work.drafted > 0
        host = timing.host_seconds * conditions[1] * (1 + batch / 10 + asks / 2)
        verify = self.target(bucket(work.rows, math.inf), context, conditions)
        if not (strategy.branches and work.drafted):
            return waiting + host + verify, 0.0
        going_on = math.sqrt(1 - strategy.min_confidence)  # the share of branches, after each pass
        widths = [strategy.branch_rows * going_on**depth for depth in range(1, strategy.lookahead)]
        ahead = draft(work.drafted_rows) + (strategy.lookahead + 1) * each_pass
        ahead += sum(draft(work.drafted * each) for each in (strategy.branches, *widths))
        overrun = max(0.0, ahead - verify - host / 2)
        return waiting + host + verify + timing.contention * min(verify, ahead), overrun
