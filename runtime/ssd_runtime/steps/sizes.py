"""The sizes for which a policy's steps are captured, and the buffers that they need."""

import math
from dataclasses import astuple, dataclass
from functools import reduce
from itertools import starmap

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.layers.attention import Attention
from ssd_runtime.models.reduce_methods import peer_rows
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.sampling_params import MAX_BIASES
from ssd_runtime.spec import Capacity

SPARE_STEP_BYTES = 256 << 20
"""The most that a model keeps in captured steps which its policy and tiles no longer use."""
SCORED_ROWS = 16
"""How many of a prompt's rows get logits at a time, under `prompt_logprobs`."""
QUERY_TOKENS = 2
"""The most tokens that a chain's draft has no KV for: the last drafted, if it was accepted, and the bonus."""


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
    """KV slots for branches, and for the nodes of trees."""
    pass_q: int = 0
    """Rows of probabilities in one pass of proposals that grow."""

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


def pass_rows(capacity: Capacity, decode_rows: int) -> int:
    """Returns the most rows in a pass that reads prompts beside up to this many."""
    return decode_rows + capacity.prompt_room(decode_rows)


def _largest_batches(policy: Policy, capacity: Capacity) -> list[tuple[Strategy, int]]:
    ranges = batch_ranges(policy, capacity)
    return [(strategy, bucket(high, capacity.max_batch)) for strategy, (_, high) in ranges.items()]


def uses_rejection(strategy: Strategy) -> bool:
    return strategy.uses_draft and strategy.acceptance == "rejection"


def query_tokens(strategy: Strategy) -> int:
    """Returns the most tokens that the draft lacks as a round starts. Of a tree it keeps only the trunk."""
    return strategy.lookahead + 1 if strategy.is_tree else QUERY_TOKENS


def growing_width(strategy: Strategy) -> int:
    """Returns the most rows that a request has in a pass which grows its proposals."""
    return max(query_tokens(strategy), strategy.tree_nodes, strategy.branch_rows)


def _target_needs(strategy: Strategy, batch: int) -> BufferSizes:
    rows = batch * (strategy.most_drafted + 1)
    scratch = batch * strategy.tree_nodes if strategy.is_tree else 0
    return BufferSizes(max(rows, SCORED_ROWS), rows if uses_rejection(strategy) else 0, scratch=scratch)


def _draft_needs(strategy: Strategy, batch: int) -> BufferSizes:
    if not strategy.uses_draft:
        return BufferSizes(batch)
    depth, branches, rejects = strategy.lookahead, strategy.branches, strategy.acceptance == "rejection"
    if not strategy.is_grown:
        q = batch * depth if rejects else 0
        return BufferSizes(batch * max(depth + 1, branches), q, q * branches, batch * depth * branches)
    rows, verified = batch * growing_width(strategy), batch * (query_tokens(strategy) + strategy.most_drafted)
    pass_q = rows if rejects else 0
    q = depth * pass_q  # each pass's is kept whole
    # A request has two rows, then one, and padding less than doubles that.
    chain_q = min(q, 2 * batch * (depth + 1))
    most_rows = max(rows, verified) if branches else rows
    return BufferSizes(most_rows, chain_q, q if branches else 0, verified + depth * rows, pass_q)


def target_sizes(policy: Policy, capacity: Capacity) -> BufferSizes:
    return reduce(BufferSizes.covering, starmap(_target_needs, _largest_batches(policy, capacity)))


def draft_sizes(policy: Policy, capacity: Capacity) -> BufferSizes:
    return reduce(BufferSizes.covering, starmap(_draft_needs, _largest_batches(policy, capacity)))


def step_bytes(config: ModelConfig, ranks: int, capacity: Capacity, sizes: BufferSizes) -> int:
    """Returns an upper bound on one rank's buffers and spare steps."""
    rows = max(pass_rows(capacity, sizes.rows), draft_chunk(capacity))
    activations = (3 + ranks) * config.hidden + sum(each.lines * each.width for each in config.buffers(ranks))
    probabilities = 2 * sizes.chain_q + sizes.branch_q + sizes.pass_q  # a worker shares a copy of the first
    logits = (2 if ranks == 1 else 4) * sizes.rows + probabilities
    masks = sizes.rows * (config.vocabulary // 32 + 1) + 2 * MAX_BIASES * capacity.max_batch
    rope_width = sum(part.head_dim for part in config.parts if isinstance(part, Attention))
    rope = min(capacity.max_context, config.context) * rope_width
    # Slices pad two buffers to whole shares and add one share. Peer memory has three slots.
    reducing = 2 * ranks + math.ceil(rows / ranks) + 3 * peer_rows(config.hidden, ranks) if ranks > 1 else 0
    values = rows * activations + reducing * config.hidden + logits * config.vocabulary + masks + rope
    return 4 * values + SPARE_STEP_BYTES
