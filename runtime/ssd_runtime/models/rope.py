"""The table of rotary position embeddings."""

import math

import torch
from torch import Tensor

from ssd_runtime.models.config import ModelConfig, Rope


def rope_table(config: ModelConfig, positions: int) -> Tensor:
    """Returns cosines, then sines, as fp32 [positions, head_dim] on the CPU, even past the context."""
    # Angles are rounded to fp32 because the models were trained that way.
    frequencies = _frequencies(config.rope, config.head_dim)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32, device="cpu"), frequencies).double()
    amplitude = config.rope.parameters.get("amplitude", 1.0)
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude).float()


def _frequencies(rope: Rope, head_dim: int) -> Tensor:
    """Returns each pair's frequency. A scaling divides slow ones by `factor` and leaves fast ones alone."""
    pairs = torch.arange(head_dim // 2, dtype=torch.float32, device="cpu")
    plain = 1 / rope.theta ** (2 * pairs / head_dim)
    if rope.kind == "default":
        return plain
    share = torch.ones_like(plain)
    if rope.kind == "llama3":
        share = _llama3_share(rope, plain)
    elif rope.kind == "yarn":
        share = _yarn_share(rope, pairs)
    return plain / rope.parameters["factor"] * share + plain * (1 - share)


def _llama3_share(rope: Rope, frequencies: Tensor) -> Tensor:
    """Returns the share of each frequency to scale: linear in its turns over the original context."""
    slow, fast = rope.parameters["slow_turns"], rope.parameters["fast_turns"]
    turns = frequencies * (rope.parameters["original_context"] / math.tau)
    return ((fast - turns) / (fast - slow or 1e-9)).clamp(0, 1)


def _yarn_share(rope: Rope, pairs: Tensor) -> Tensor:
    """Returns the share of each frequency to scale: linear in the index, from the fast pair to the slow."""

    def pair_with(turns: float) -> float:
        return len(pairs) * math.log(rope.parameters["original_context"] / (turns * math.tau), rope.theta)

    first, last = pair_with(rope.parameters["fast_turns"]), pair_with(rope.parameters["slow_turns"])
    if rope.parameters["truncate"]:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(pairs) - 1)
    return ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
