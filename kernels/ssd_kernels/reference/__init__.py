"""Plain torch: the oracle in tests, and the fallback where nothing else runs.

Sums are taken in float64 and rounded once, so their order is far below what fp32 can show.
"""

import torch

from ssd_kernels.backend import Backend
from ssd_kernels.numerics import Numerics
from ssd_kernels.reference.layers import ReferenceLayers
from ssd_kernels.reference.sampling import ReferenceSampling


class ReferenceBackend(ReferenceLayers, ReferenceSampling):
    def __init__(self, numerics: Numerics, device: str = "cpu") -> None:
        self.numerics = numerics
        self.device = torch.device(device)


def create(numerics: Numerics, device: str, **_: object) -> Backend:
    return ReferenceBackend(numerics, device)
