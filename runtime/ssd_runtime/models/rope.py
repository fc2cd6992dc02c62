"""The tables of rotary position embeddings."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.layers.attention import Attention, Rope
from ssd_runtime.models.layers.part import Part


def rope_tables(config: ModelConfig, context: int, spare: int, device: torch.device) -> dict[Part, Tensor]:
    """Returns a table for each kind of attention, for texts of up to `context` and `spare` more positions."""
    kinds = (part for part in config.parts if isinstance(part, Attention))
    return {each: rope_table(each, context, context + spare).to(device) for each in kinds}


def rope_table(attention: Attention, context: int, positions: int) -> Tensor:
    """Returns cosines, then sines, as fp32 [positions, head_dim] on the CPU.

    Frequencies that transformers chooses by a text's length are chosen by `context`, so they never change.
    """
    # Angles are rounded to fp32 because the models were trained that way.
    frequencies = _frequencies(attention.rope, attention.rotated, context)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32, device="cpu"), frequencies).double()
    amplitude = attention.rope.parameters.get("amplitude", 1.0)
    unturned = (attention.head_dim - attention.rotated) // 2
    cos = pad(amplitude * angles.cos(), (0, unturned), value=1)
    sin = pad(amplitude * angles.sin(), (0, unturned))
    # Queries and keys each take the root of the factor by which the scores' scale is not the usual one.
    gain = math.sqrt(attention.scale * math.sqrt(attention.head_dim)) if attention.scale else 1
    return (torch.cat([cos, sin], dim=1) * gain).float()


def _frequencies(rope: Rope, rotated: int, context: int) -> Tensor:
    """Returns each pair's frequency. Most scalings divide slow ones by `factor` and leave fast ones alone."""
    pairs, theta = torch.arange(rotated // 2, dtype=torch.float32, device="cpu"), rope.theta
    if rope.kind == "dynamic" and rope.is_stretched(context):
        excess = context / rope.parameters["original_context"] - 1
        theta *= (1 + rope.parameters["factor"] * excess) ** (rotated / max(rotated - 2, 1))
    periods: Tensor = theta ** (2 * pairs / rotated)
    if rope.kind == "longrope":
        periods *= pairs.new_tensor(
            rope.parameters["long_factor" if rope.is_stretched(context) else "short_factor"]
        )
    plain = periods.reciprocal()
    if rope.kind in ("default", "dynamic", "longrope"):
        return plain
    share = torch.ones_like(plain)
    if rope.kind == "llama3":
        share = _llama3_share(rope, plain)
    elif rope.kind == "yarn":
        share = _yarn_share(rope, pairs)
    return plain / float(rope.parameters["factor"]) * share + plain * (1 - share)


def _llama3_share(rope: Rope, frequencies: Tensor) -> Tensor:
    """Returns the share of each frequency to scale: linear in its turns over the original context."""
    slow, fast, original = (
        float(rope.parameters[key]) for key in ("slow_turns", "fast_turns", "original_context")
    )
    turns = frequencies * (original / math.tau)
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
