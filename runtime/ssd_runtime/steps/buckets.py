"""The sizes for which steps are captured. Padding wastes at most a fifth of a step."""

import math

from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Capacity


def bucket(size: int, limit: int) -> int:
    """Rounds a size up to a captured one: every size up to 8, then four sizes to each doubling."""
    grain = 1 << max(0, (size - 1).bit_length() - 3)
    return min(math.ceil(size / grain) * grain, limit)


def buckets(largest: int, limit: int, smallest: int = 1) -> list[int]:
    return sorted({bucket(size, limit) for size in range(smallest, largest + 1)})


def batch_ranges(policy: Policy, capacity: Capacity) -> dict[Strategy, tuple[int, int]]:
    """Returns the smallest and largest batch at which each strategy is used."""
    ranges: dict[Strategy, tuple[int, int]] = {}
    for batch in range(1, capacity.max_batch + 1):
        strategy = policy.at(batch)
        ranges[strategy] = (ranges.get(strategy, (batch, batch))[0], batch)
    return ranges


def draft_chunk(capacity: Capacity) -> int:
    """Returns the size of the draft's prefill: enough to catch up with a request that goes on decoding."""
    return max(capacity.prefill_chunk, 8)
