"""A quantised target's format and quality, in the words that the page and the terminal share."""

from collections.abc import Callable
from functools import partial

from numpy import format_float_positional

from ssd_runtime.wording import counted
from ssd_tune.measure import Interval
from ssd_tune.results.weights import TargetWeights

_nats = partial(format_float_positional, precision=3, fractional=False, trim="-")


def weight_facts(weights: TargetWeights | None) -> dict[str, str]:
    """Returns sentences by their titles, and none for a target in floats."""
    if weights is None:
        return {}
    origin = f"rounded to {weights.quantize} at load" if weights.quantize else "quantised in the checkpoint"
    formats = " and ".join(weights.layers)
    if weights.layers != (weights.head,):
        formats += f" in the layers, {weights.head} in the head"
    facts = {"Weights": f"{origin}, {weights.bits:.2f} bits a weight ({formats})."}
    if (quality := weights.quality) is None:
        return facts | {"Quality": f"not measured. {weights.unmeasured}"}
    counts = f"{counted(quality.tokens, 'token')} of answers to {counted(quality.prompts, 'held-out prompt')}"
    return facts | {
        "KL divergence": f"{_bounded(quality.kl, _nats)} nats a token from the float weights. The 99th "
        f"percentile is {_nats(quality.kl_p99)}.",
        "Top-1 agreement": f"{_bounded(quality.top_agreement, '{:.1%}'.format)} with the float weights. Both "
        f"are over {counts}.",
    }


def _bounded(interval: Interval, text: Callable[[float], str]) -> str:
    if interval.low is None or interval.high is None:
        return text(interval.value)
    return f"{text(interval.value)} ({text(interval.low)}–{text(interval.high)})"
