"""This processor's features, and the instruction sets of the cpu kernels that it runs. Imports no torch."""

import platform
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ssd_kernels.system import read_system_file


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: tuple[str, ...]  # as Linux names them
    flags: tuple[str, ...]  # the compiler's
    block_limit: int  # the most rows times panels whose sums fit in registers
    panel_counts: tuple[int, ...]  # the widths of block that linear_block.h compiles

    def has_block(self, rows: int, panels: int) -> bool:
        return panels in self.panel_counts and rows * panels <= self.block_limit


def _x86(name: str, *features: str) -> InstructionSet:
    flags = tuple(f"-m{feature.replace('_', '')}" for feature in features)
    block_limit, panel_counts = (24, (2, 4)) if "avx512f" in features else (6, (1, 2, 4))
    return InstructionSet(name, features, flags, block_limit, panel_counts)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_FASTEST_FIRST = (
    _x86("avx512_bf16", *_AVX512, "avx512_vnni", "avx512_bf16"),
    _x86("avx512_vnni", *_AVX512, "avx512_vnni"),
    _x86("avx512", *_AVX512),
    _x86("avx2_vnni", *_AVX2, "avx_vnni"),
    _x86("avx2", *_AVX2),
    InstructionSet("neon_dotprod", ("asimd", "asimddp"), ("-DNEON", "-march=armv8.2-a+dotprod"), 6, (1, 2)),
    InstructionSet("neon", ("asimd",), ("-DNEON",), 6, (1, 2)),
    InstructionSet("portable", (), (), 3, (1, 2)),
)


def sets_with(features: Iterable[str]) -> dict[str, InstructionSet]:
    """Returns the sets that these features allow, by name, fastest first. `portable` is always there."""
    present = set(features)
    return {each.name: each for each in _FASTEST_FIRST if present.issuperset(each.features)}


@cache
def supported_sets() -> dict[str, InstructionSet]:
    """Returns the sets that this processor runs."""
    return sets_with(describe_processor()[1])


def describe_processor(root: Path = Path("/")) -> tuple[str, set[str]]:
    """Returns the processor's name and its features, spelled as on Linux. `root` holds /proc."""
    return _describe_mac() if platform.system() == "Darwin" else _describe_linux(root)


def _describe_linux(root: Path) -> tuple[str, set[str]]:
    first = read_system_file(root / "proc/cpuinfo").split("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    fields = {key.strip(): " ".join(value.split()) for key, _, value in pairs}
    # Arm processors give part numbers in place of a name.
    part = (platform.machine(), fields.get("CPU implementer"), fields.get("CPU part"))
    name = fields.get("model name") or " ".join(filter(None, part))
    return name, set((fields.get("flags") or fields.get("Features", "")).split())


def _describe_mac() -> tuple[str, set[str]]:
    keys = ("brand_string", "features", "leaf7_features")
    command = ["/usr/sbin/sysctl", "-in", *(f"machdep.cpu.{key}" for key in keys)]
    try:
        text = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        text = ""
    name, _, flags = text.partition("\n")
    apple_silicon = platform.machine() == "arm64"  # every such processor has the dot product
    features = {"asimd", "asimddp"} if apple_silicon else set(flags.lower().split())
    return name or platform.machine(), features
