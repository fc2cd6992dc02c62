"""The kernels and the hardware key read the processor's features from one detector."""

import platform
from dataclasses import replace

import pytest

from ssd_kernels.processor import describe_processor, sets_with
from ssd_runtime.hardware.host import probe_cpu
from ssd_runtime.hardware.key import DeviceKey, HardwareKey, _cpu_key

AVX512 = "avx2 fma f16c avx512f avx512bw avx512dq avx512vl"


@pytest.mark.parametrize(
    ("cpuinfo", "fastest", "in_key"),
    [
        (f"flags\t: {AVX512} avx512_vnni avx512_bf16", "avx512_bf16", "avx512_bf16"),
        (f"flags\t: {AVX512} avx512_vnni", "avx512_vnni", "avx512f"),
        ("flags\t: avx2 fma f16c avx_vnni", "avx2_vnni", "avx2"),
        (f"flags\t: {AVX512}", "avx512", "avx512f"),
        ("flags\t: avx2 fma f16c\nvmx flags\t: ept", "avx2", "avx2"),
        ("flags\t: avx avx2", "portable", "avx2"),
        ("flags\t: avx", "portable", "portable"),
        ("Features\t: fp asimd", "neon", "neon"),
        ("Features\t: fp asimd asimddp sve i8mm bf16", "neon_dotprod", "neon_dotprod"),
        (None, "portable", "portable"),
    ],
)
def test_the_fastest_set_and_the_key_follow_the_features(tmp_path, monkeypatch, cpuinfo, fastest, in_key):
    if cpuinfo:
        (tmp_path / "proc").mkdir()
        (tmp_path / "proc/cpuinfo").write_text(cpuinfo)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    assert next(iter(sets_with(describe_processor(tmp_path)[1]))) == fastest
    assert _cpu_key(probe_cpu(tmp_path), 1).instructions == in_key


@pytest.mark.parametrize(("stored", "fits"), [("sve", True), ("asimd", True), ("neon", False)])
def test_an_older_arm_key_fits_the_processor_that_it_names(stored, fits):
    here = DeviceKey("cpu", "aarch64 0x41 0xd40", 4, "neon_dotprod")
    key = HardwareKey(replace(here, instructions=stored))
    assert (not key.differences(HardwareKey(here))) == fits
    assert key.differences(HardwareKey(replace(here, name="aarch64 0x41 0xd0c")))
    assert key.differences(HardwareKey(replace(here, count=2)))
