"""What makers state for their GPUs."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Sheet:
    bandwidth: float
    """Bytes read from memory per second."""
    flops: float
    """Operations per second. Makers' figures are for dense bf16 with fp32 sums."""
    memory_gib: float
    """As nvidia-smi shows it."""


# A pattern for NVML's name, GB/s, TFLOP/s and GiB. The first match wins.
_SHEETS = (
    (r"B200", 7700, 2250, 179.1),
    (r"GH200", 4000, 989, 95.6),
    (r"H200 NVL", 4800, 835, 140.4),
    (r"H200", 4800, 989, 140.4),
    (r"H100 NVL", 3900, 835, 93.6),
    (r"H100 PCIe", 2000, 756, 79.6),
    (r"H100", 3350, 989, 79.6),
    (r"A100-(SXM4|PCIE)-40GB", 1555, 312, 40),
    (r"A100 80GB PCIe", 1935, 312, 80),
    (r"A100", 2039, 312, 80),
    (r"L40S", 864, 362, 45),
    (r"L40", 864, 181, 45),
    (r"L4", 300, 121, 22.5),
    (r"A10", 600, 125, 22.5),
    (r"RTX 6000 Ada", 960, 364, 48),
    (r"RTX A6000", 768, 155, 48),
    (r"RTX 5090$", 1792, 209, 31.8),
    (r"RTX 4090$", 1008, 165, 24),
    (r"RTX 3090$", 936, 71, 24),
)
_MIG_MEMORY_EIGHTHS = {1: 1, 2: 2, 3: 4, 4: 4, 7: 8}  # by the instance's sevenths of the compute


def gpu_sheet(name: str) -> Sheet | None:
    """Returns a GPU's stated figures, or None if it is not listed. A MIG instance gets its share."""
    for pattern, gigabytes, teraflops, memory in _SHEETS:
        if re.search(rf"\b{pattern}\b", name, re.IGNORECASE):
            mig = re.search(r"\bMIG .*\b([12347])g\.", name)
            sevenths = int(mig[1]) if mig else 7
            share = _MIG_MEMORY_EIGHTHS[sevenths] / 8
            return Sheet(gigabytes * 1e9 * share, teraflops * 1e12 * sevenths / 7, memory * share)
    return None
