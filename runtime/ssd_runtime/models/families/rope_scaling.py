"""RoPE settings, from `rope_theta` with `rope_scaling`, or from the newer `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ssd_runtime.models.fields import Fields
from ssd_runtime.models.layers.attention import Rope

_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"


class RopeKeys(NamedTuple):
    """How a family reads the settings."""

    may_be_partial: bool
    kinds: Mapping[str, str]
    """Its own names for kinds of scaling."""


USUAL_KEYS = RopeKeys(may_be_partial=False, kinds={})


def parse_rope(fields: Fields, head_dim: int, keys: RopeKeys) -> Rope:
    newer, older = fields.section("rope_parameters"), fields.section("rope_scaling")
    scaling = older if older.values else newer
    holder = next((place for place in (scaling, newer) if place.has("rope_theta")), fields)
    theta = holder.positive("rope_theta", 10_000)
    if theta <= 1:
        raise holder.wrong("rope_theta", "a number above 1")
    holder = scaling if scaling.has(_PARTIAL) else fields
    fraction = holder.positive(_PARTIAL, 1)
    if not keys.may_be_partial and any(place.positive(_PARTIAL, 1) != 1 for place in (fields, scaling)):
        raise fields.unsupported(f"RoPE on a part of each head ({_PARTIAL}) in this family")
    pairs, odd = divmod(int(head_dim * fraction), 2)
    if fraction > 1 or odd or not pairs:
        raise holder.wrong(_PARTIAL, f"a share of head_dim ({head_dim}) that is an even number")
    if any(isinstance(value, dict) for value in scaling.values.values()):
        raise scaling.unsupported("different RoPE settings for different layers")

    named = next((key for key in ("rope_type", "type") if scaling.has(key)), None)
    if named is None and scaling.has("factor"):
        raise scaling.wrong("rope_type", "given beside factor")
    kind = scaling.text(named) if named else "default"
    kind, context = keys.kinds.get(kind, kind), fields.count("max_position_embeddings")
    original = fields.count(_ORIGINAL, scaling.count(_ORIGINAL, context))
    parameters: dict[str, Any]
    match kind:
        case "default":
            parameters = {}
        case "linear":
            parameters = {"factor": scaling.positive("factor")}
        case "dynamic":
            parameters = {"factor": scaling.positive("factor"), "original_context": context}
        case "llama3":
            parameters = _llama3(scaling, original)
        case "yarn":
            parameters = _yarn(scaling, original, context)
        case "longrope":
            parameters = _longrope(scaling, original, context, pairs)
        case _:
            remedy = "Use linear, dynamic, llama3, yarn, longrope or none."
            raise scaling.unsupported(f"RoPE scaling of type {kind!r}", remedy)
    return Rope(theta, kind, parameters, fraction)


def _longrope(scaling: Fields, original: int, context: int, pairs: int) -> dict[str, Any]:
    factors = {key: scaling.numbers(key) for key in ("short_factor", "long_factor")}
    for key, each in factors.items():
        if len(each) != pairs or min(each) <= 0:
            raise scaling.wrong(key, f"a list of {pairs} numbers above 0")
    growth = math.log(max(scaling.positive("factor", context / original), 1), max(original, 2))
    amplitude = scaling.positive("attention_factor", math.sqrt(1 + growth))
    return {**factors, "original_context": original, "amplitude": amplitude}


def _llama3(scaling: Fields, original: int) -> dict[str, float]:
    low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
    if high < low:
        raise scaling.wrong("high_freq_factor", f"at least low_freq_factor ({low})")
    factor = scaling.positive("factor")
    return {"factor": factor, "original_context": original, "slow_turns": low, "fast_turns": high}


def _yarn(scaling: Fields, original: int, context: int) -> dict[str, float]:
    factor = scaling.positive("factor", context / original)

    def amplitude_for(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    amplitude = amplitude_for(1)
    if scaling.values.get("mscale") and scaling.values.get("mscale_all_dim"):
        mscale, mscale_all_dim = scaling.positive("mscale"), scaling.positive("mscale_all_dim")
        amplitude = amplitude_for(mscale) / amplitude_for(mscale_all_dim)
    return {
        "factor": factor,
        "original_context": original,
        "slow_turns": scaling.positive("beta_slow", 1),
        "fast_turns": scaling.positive("beta_fast", 32),
        "truncate": float(scaling.flag("truncate", True)),
        "amplitude": scaling.positive("attention_factor", amplitude),
    }
