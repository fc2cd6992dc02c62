"""The sizes for which a policy's steps are captured, and the buffers that they need."""

import math
from dataclasses import astuple, dataclass

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.reduce_methods import peer_rows
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Capacity

SPARE_STEP_BYTES = 256 << 20
"""The most that a model keeps in captured steps which its policy and tiles no longer use."""


@dataclass(frozen=True)
class BufferSizes:
    """What a model's buffers hold."""

    rows: int = 0
    """Of logits, in one pass."""
    chain_q: int = 0
    """Rows of the probabilities that proposals were drawn from, under `rejection`."""
    branch_q: int = 0
    """The same for SSD's branches."""
    scratch: int = 0
    """KV slots for branches."""

    def covering(self, other: "BufferSizes") -> "BufferSizes":
        return BufferSizes(*map(max, astuple(self), astuple(other)))


def bucket(size: int, limit: int) -> int:
    """Rounds up to a captured size: any up to 8, then four to each doubling, so padding is under a fifth."""
    next_power_of_two: int = 2 ** (size - 1).bit_length()
    grain = max(1, next_power_of_two // 8)
    return min(math.ceil(size / grain) * grain, limit)


def buckets(largest: int, limit: int, smallest: int = 1) -> list[int]:
    """Returns the sizes to capture, largest first so that workspaces are sized once."""
    return sorted({bucket(size, limit) for size in range(smallest, largest + 1)}, reverse=True)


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


def _largest_batches(policy: Policy, capacity: Capacity) -> list[tuple[Strategy, int]]:
    ranges = batch_ranges(policy, capacity)
    return [(strategy, bucket(high, capacity.max_batch)) for strategy, (_, high) in ranges.items()]


def target_sizes(policy: Policy, capacity: Capacity) -> BufferSizes:
    rows = {each: batch * (each.lookahead + 1) for each, batch in _largest_batches(policy, capacity)}
    q = [count for each, count in rows.items() if each.lookahead and each.acceptance == "rejection"]
    return BufferSizes(max(rows.values()), max(q, default=0))


def draft_sizes(policy: Policy, capacity: Capacity) -> BufferSizes:
    sizes = BufferSizes()
    for each, batch in _largest_batches(policy, capacity):
        rows, drafted = batch * max(each.lookahead + 1, each.branches), batch * each.lookahead
        q = drafted if each.acceptance == "rejection" else 0
        sizes = sizes.covering(BufferSizes(rows, q, q * each.branches, drafted * each.branches))
    return sizes


def scratch_slots(policy: Policy, capacity: Capacity) -> int:
    """Returns the number of KV slots that the draft needs for branches, beyond its pages."""
    return draft_sizes(policy, capacity).scratch


def step_bytes(config: ModelConfig, ranks: int, capacity: Capacity, policy: Policy) -> int:
    """Returns an upper bound on one rank's buffers and spare steps, as target or as draft."""
    logit_rows = draft_sizes(policy, capacity).rows
    rows, shapes = max(logit_rows, draft_chunk(capacity)), config.shapes(ranks)
    activations = (3 + ranks) * config.hidden + shapes.qkv.outputs + shapes.output.inputs + shapes.down.inputs
    probabilities = sum(
        batch * (each.lookahead + 1) * (each.branches + 2)
        for each, batch in _largest_batches(policy, capacity)
        if each.acceptance == "rejection"
    )
    logits = (2 if ranks == 1 else 4) * logit_rows + probabilities
    rope = min(capacity.max_context, config.context) * config.head_dim
    # Slices pad two buffers to whole shares and add one share. Peer memory has three slots.
    reducing = 2 * ranks + math.ceil(rows / ranks) + 3 * peer_rows(config.hidden, ranks) if ranks > 1 else 0
    values = rows * activations + reducing * config.hidden + logits * config.vocabulary + rope
    return 4 * values + SPARE_STEP_BYTES
