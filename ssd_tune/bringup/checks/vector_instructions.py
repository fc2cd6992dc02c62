"""The processor has the instructions that the fast CPU kernels use."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.record import Finding

THRESHOLD = "AVX2 and FMA, or Arm NEON"
REMEDY = "Kernels will take a slow path. In a virtual machine, pass the host's processor model through."
_WIDEST_FIRST = ("avx512_bf16", "avx512f", "avx2", "asimd", "avx")


def findings(case: Case) -> Findings:
    features = set(case.facts.machine.cpu.features)
    fast = {"avx2", "fma"} <= features or "asimd" in features
    value = next((f"up to {name}" for name in _WIDEST_FIRST if name in features), "none found")
    yield Finding("CPU", "pass" if fast else "warn", value, THRESHOLD, REMEDY)
