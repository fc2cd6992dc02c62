"""Figures and names as the reports print them."""

import math

import pytest

from ssd_tune import wording


@pytest.mark.parametrize(
    ("show", "value", "text"),
    [
        (wording.number, 3012.4, "3,012"),
        (wording.number, 99.97, "100"),
        (wording.number, 0.01234, "0.0123"),
        (wording.number, math.nan, "unknown"),
        (wording.duration, 12.5e-6, "12.5 µs"),
        (wording.duration, 179.7, "3 min"),
        (wording.duration, 130, "2 min 10 s"),
        (wording.timestamp, "2026-01-02T03:04:05+05:30", "2026-01-01 21:34 UTC"),
        (wording.timestamp, "last week", "last week"),
        (wording.bandwidth, 5e7, "50.0 MB/s"),
        (wording.memory, 80 * 2**30, "80.0 GiB"),
        (wording.bandwidth, None, "unknown"),
        (wording.flops_text, 6.7e14, "670 TFLOP/s"),
        (
            wording.subjects,
            ["GPU 5", "CPU", "GPU 0", "GPU 1", "GPU 2", "GPU 1 ↔ 2"],
            "CPU, GPU 0–2, 5, GPU 1 ↔ 2",
        ),
    ],
)
def test_figures(show, value, text):
    assert show(value) == text


def test_long_text_keeps_both_ends_and_loses_its_control_codes():
    assert wording.printable("a\x1b\udc80" + "-" * 100 + "end", 9) == "a  -…-end"
