import subprocess
import sys
from pathlib import Path

import pytest

from ssd_tune.plan.calibration import KERNELS, PCIE, fit_for, timed_like

ROOT = Path(__file__).parents[2]


def test_the_docs_state_the_error_of_the_constants_in_use(shared):
    command = sys.executable, "-m", "benchmarks.calibration", shared / "gpu-timings"
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    rows = [line for line in printed.splitlines() if line.startswith("|")]
    page = (ROOT / "docs" / "planning.md").read_text().splitlines()
    assert len(rows) > 10
    assert [row for row in rows if row not in page] == []


@pytest.mark.parametrize(
    ("name", "timed"),
    [
        ("NVIDIA H200", "H100"),
        ("NVIDIA L4", "L40S"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A10", None),
        ("NVIDIA B200", None),
    ],
)
def test_a_gpu_takes_the_fit_of_its_design_or_else_the_mean(name, timed):
    shares = [each.bandwidth_share for each in KERNELS.values()]
    share = fit_for(name, KERNELS).bandwidth_share
    assert timed_like(name) == timed
    assert share == KERNELS[timed].bandwidth_share if timed else min(shares) < share < max(shares)


def test_pcie_slows_down_with_more_ranks():
    assert PCIE.among(2).seconds(2**20) < PCIE.among(4).seconds(2**20) / 3 < PCIE.among(8).seconds(2**20) / 9
