"""A quantised target's format, and what rounding it cost in quality."""

from dataclasses import dataclass

from ssd_kernels.formats import Rounding
from ssd_kernels.numerics import WeightFormat
from ssd_runtime.models.shapes import ModelShapes
from ssd_tune.measure.quality import Quality


@dataclass(frozen=True)
class TargetWeights:
    layers: tuple[WeightFormat, ...]
    """The formats of the layers' matrices, the commonest first."""
    head: WeightFormat
    bits: float
    """For each weight of all the matrices, with their scales and zero points."""
    quantize: Rounding | None = None
    """None if the checkpoint itself is quantised."""
    quality: Quality | None = None
    """Against the float weights, on answers to held-out prompts."""
    unmeasured: str | None = None
    """Why there is no `quality`."""

    @staticmethod
    def of(shapes: ModelShapes, quantize: Rounding | None, quality: Quality | str) -> "TargetWeights | None":
        """Returns None for a target in floats. A string for `quality` is the reason that there is none."""
        if not any(each.quantization for each in shapes.matrices):
            return None
        return TargetWeights(
            tuple(shapes.layer_formats),
            shapes.head.format,
            shapes.bits_a_weight(shapes.weight_bytes),
            quantize,
            quality=quality if isinstance(quality, Quality) else None,
            unmeasured=quality if isinstance(quality, str) else None,
        )
