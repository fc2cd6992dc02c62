"""The time of one kernel or collective, and the constants that `benchmarks.calibration` fits for it.

They are fitted to other people's kernels on real GPUs, as NVIDIA's aiconfigurator publishes them.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple, TypeVar

from ssd_kernels.tiles import ExpertsShape, LinearShape

ATTENTION_FLOPS_SHARE = 0.5
"""Attention's multiply rate over a product's. It is assumed: the timings hold no prefill."""


class KernelFit(NamedTuple):
    bandwidth_share: float
    """Of the stated rate, what kernels reach."""
    flops_share: float
    product_seconds: float
    """The fixed time of a product, which any other small kernel is assumed to take too."""
    attention_seconds: float
    routing_seconds: float
    """What an expert layer takes beyond its products: sorting the rows, and adding the results."""


class Link(NamedTuple):
    latency: float
    bandwidth: float
    """Bytes per second into one rank."""

    def seconds(self, received_bytes: float) -> float:
        return self.latency + received_bytes / self.bandwidth


class LinkFit(NamedTuple):
    """An all-gather between two ranks, and the factors by which each doubling of the ranks changes it."""

    latency: float
    bandwidth: float
    latency_factor: float = 1.0
    bandwidth_factor: float = 1.0

    def among(self, ranks: int) -> Link:
        doublings = math.log2(ranks / 2)
        return Link(
            self.latency * self.latency_factor**doublings, self.bandwidth * self.bandwidth_factor**doublings
        )


@dataclass(frozen=True)
class DeviceTimes:
    """A kernel takes a fixed time, plus the longer of reading and multiplying."""

    bandwidth: float
    """What kernels reach, like `flops`."""
    flops: float
    fit: KernelFit
    on_cpu: bool = False

    def product(self, nbytes: float, products: float) -> float:
        return self.fit.product_seconds + max(nbytes / self.bandwidth, 2 * products / self.flops)

    def linear(
        self, shape: LinearShape, rows: float, multiply_gain: float = 1, choosing: float | None = None
    ) -> float:
        """Reads the experts that `choosing` rows (or all) pick at random, and has half the routing."""
        routing = isinstance(shape, ExpertsShape) * self.fit.routing_seconds / 2
        return routing + self.product(
            shape.bytes_read(choosing or rows), shape.products * rows / multiply_gain
        )

    def attention(self, nbytes: float, products: float) -> float:
        multiplying = 2 * products / (ATTENTION_FLOPS_SHARE * self.flops)
        return self.fit.attention_seconds + max(nbytes / self.bandwidth, multiplying)


KERNELS = {
    "A100": KernelFit(0.727, 0.69, 5.99e-6, 21.5e-6, 2e-6),
    "H100": KernelFit(0.864, 0.86, 3.82e-6, 12.1e-6, 15.8e-6),
    "L40S": KernelFit(0.777, 0.648, 2e-6, 10.7e-6, 2e-6),
}
NVLINK = {"A100": LinkFit(12.3e-6, 102e9, 1.26, 1.18), "H100": LinkFit(6.44e-6, 166e9, 1.42, 1.25)}
ONE_SHOT = {"A100": Link(5.45e-6, 189e9), "H100": Link(4.46e-6, 272e9)}
"""A reduction through peer memory, which is assumed only over NVLink."""
PCIE = LinkFit(7.65e-6, 18.3e9, 1.31, 0.252)
"""Of one server with eight L40S, where each doubling of the ranks leaves a quarter of the bandwidth."""
_SAME_DESIGN = {"A100": "A100", "H100": "G?H[12]00", "L40S": "L4|L40S?"}

Fit = TypeVar("Fit", KernelFit, LinkFit, Link)


def mean_fit(fits: Sequence[Fit]) -> Fit:
    return type(fits[0])(*map(geometric_mean, zip(*fits, strict=True)))


def timed_like(gpu: str) -> str | None:
    """Returns the timed GPU of the same design, if there is one."""
    alike = (name for name, each in _SAME_DESIGN.items() if re.search(rf"\b({each})\b", gpu, re.IGNORECASE))
    return next(alike, None)


def fit_for(gpu: str, fits: dict[str, Fit]) -> Fit:
    """Returns the fit of a timed GPU of the same design, or else the mean of all."""
    return fits.get(timed_like(gpu) or "") or mean_fit(list(fits.values()))
