"""How large the buffers of a policy's steps are."""

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Capacity
from ssd_runtime.steps.buckets import batch_ranges, bucket, draft_chunk


def _largest_batches(policy: Policy, capacity: Capacity) -> list[tuple[Strategy, int]]:
    ranges = batch_ranges(policy, capacity)
    return [(strategy, bucket(high, capacity.max_batch)) for strategy, (_, high) in ranges.items()]


def target_rows(policy: Policy, capacity: Capacity) -> int:
    """Returns the most rows in a decode or verify step."""
    return max(batch * (each.lookahead + 1) for each, batch in _largest_batches(policy, capacity))


def draft_rows(policy: Policy, capacity: Capacity) -> int:
    """Returns the most rows in a pass of the draft's round."""
    return max(
        batch * max(each.lookahead + 1, each.branches) for each, batch in _largest_batches(policy, capacity)
    )


def scratch_slots(policy: Policy, capacity: Capacity) -> int:
    """Returns the number of KV slots that the draft needs for branches, beyond its pages."""
    return max(batch * each.branches * each.lookahead for each, batch in _largest_batches(policy, capacity))


def step_bytes(config: ModelConfig, ranks: int, capacity: Capacity, policy: Policy) -> int:
    """Returns an upper bound on one rank's buffers beside its weights and KV pool, as target or as draft."""
    logit_rows = draft_rows(policy, capacity)
    rows, shapes = max(logit_rows, draft_chunk(capacity)), config.shapes(ranks)
    activations = (3 + ranks) * config.hidden + shapes.qkv.outputs + shapes.output.inputs + shapes.down.inputs
    probabilities = sum(
        batch * (each.lookahead + 1) * (each.branches + 2)
        for each, batch in _largest_batches(policy, capacity)
        if each.acceptance == "rejection"
    )
    logits = (2 if ranks == 1 else 4) * logit_rows + probabilities
    rope = min(capacity.max_context, config.context) * config.head_dim
    return 4 * (rows * activations + logits * config.vocabulary + rope)
