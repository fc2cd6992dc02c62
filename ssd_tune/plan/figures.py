"""The rates that a prediction rests on: measured, stated by a maker, or assumed."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from ssd_kernels.formats import Quantization
from ssd_runtime.errors import InputError
from ssd_runtime.files.strict_json import StrictDecoder
from ssd_runtime.files.text import MIB, read_text
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.validation import check_number
from ssd_tune.plan.calibration import KERNELS, DeviceTimes, KernelFit, Link, fit_for, timed_like
from ssd_tune.plan.sheets import gpu_sheet

HOST_SECONDS = 4e-4
"""An assumed time for the host's part of each step of a target on GPUs."""
NETWORK = Link(50e-6, 20e9)
BETWEEN_CPU_RANKS = Link(100e-6, 3e9)
CPU_KERNELS = KernelFit(0.8, 0.8, 2e-6, 2e-6, 2e-6)
"""Assumed, like the links above and the rates below. The shares are this project's own aim for AR."""
CORE_BANDWIDTH = 20e9
SOCKET_BANDWIDTH = 100e9
CORE_FLOPS = 100e9
CPU_MULTIPLY_GAINS = {"float": 1.0, "int16": 2.0, "int8": 3.0}
"""A core's multiply rate over CORE_FLOPS, by the activations that a format meets. A GPU widens every format
to 16 bits, so it has one rate."""


def cpu_multiply_gain(quantization: Quantization | None) -> float:
    if quantization is None or quantization.values == "fp8":
        return CPU_MULTIPLY_GAINS["float"]
    return CPU_MULTIPLY_GAINS["int8" if quantization.int8_activations else "int16"]


@dataclass(frozen=True)
class Figures:
    """Rates that are reached, in bytes, operations and seconds. Each replaces the planner's own."""

    gpu_bandwidth: float | None = None
    gpu_flops: float | None = None
    all_reduce_seconds: float | None = None
    link_bandwidth: float | None = None
    core_bandwidth: float | None = None
    cpu_bandwidth: float | None = None
    """Of all cores together."""
    core_flops: float | None = None

    def over(self, other: "Figures") -> "Figures":
        """Returns these figures, with the other's where one is missing."""
        return replace(other, **{name: value for name, value in vars(self).items() if value is not None})


def gpu_times(name: str, figures: Figures) -> DeviceTimes | None:
    """Returns None for a GPU that is not listed and has no figures."""
    sheet, fit = gpu_sheet(name), fit_for(name, KERNELS)
    bandwidth = figures.gpu_bandwidth or (sheet.bandwidth * fit.bandwidth_share if sheet else None)
    flops = figures.gpu_flops or (sheet.flops * fit.flops_share if sheet else None)
    return DeviceTimes(bandwidth, flops, fit) if bandwidth and flops else None


def cpu_times(machine: Machine, cores: int, busy_cores: int, figures: Figures) -> DeviceTimes:
    whole = figures.cpu_bandwidth or SOCKET_BANDWIDTH * max(1, len(machine.cpu.numa_nodes))
    bandwidth = cores * min(figures.core_bandwidth or CORE_BANDWIDTH, whole / busy_cores)
    flops, fit = cores * (figures.core_flops or CORE_FLOPS), CPU_KERNELS
    return DeviceTimes(bandwidth * fit.bandwidth_share, flops * fit.flops_share, fit, on_cpu=True)


def assumptions(machine: Machine, measured: Figures, stated: Figures, acceptance: float) -> list[str]:
    sentences = [f"Assumed: the target keeps {acceptance:.0%} of the drafted tokens that it judges."]
    for name in dict.fromkeys(gpu.name for gpu in machine.gpus):
        sentences.append(f"{name}: {_gpu_basis(name, measured, stated)}")
    if len(machine.gpus) > 1:
        sentences.append(f"Links: {_link_basis(machine, measured.over(stated))}")
    if measured.core_bandwidth:
        core = f"{measured.core_bandwidth / 1e9:.0f} GB/s, as bring-up measured"
    else:
        core = f"a typical {CORE_BANDWIDTH / 1e9:.0f} GB/s"
    sentences.append(f"A core: {core}. Kernels reach {CPU_KERNELS.bandwidth_share:.0%} of that.")
    if measured == Figures():
        sentences.append("For measured rates, run `ssd-tune bringup out=DIR` and add bringup=DIR.")
    return sentences


def _gpu_basis(name: str, measured: Figures, stated: Figures) -> str:
    times = gpu_times(name, measured.over(stated))
    if times is None:
        return "no figures are known, so there is no prediction. A hardware file can state its rates."
    rates = f"{times.bandwidth / 1e9:.0f} GB/s and {times.flops / 1e12:.0f} TFLOP/s"
    if measured.gpu_bandwidth:
        return f"{rates}, as bring-up measured."
    share = times.fit.bandwidth_share
    return (
        f"{rates}. That is {share:.0%} of the stated {times.bandwidth / share / 1e9:.0f} GB/s, as vLLM's "
        f"kernels reach on {f'the {like}' if (like := timed_like(name)) else 'other GPUs'}. Ours are assumed "
        "to match them, and have not run on a GPU."
    )


def _link_basis(machine: Machine, figures: Figures) -> str:
    link = machine.weakest_link(machine.gpus)
    if figures.link_bandwidth:
        return f"{link}, at {figures.link_bandwidth / 1e9:.3g} GB/s into each GPU."
    if link in ("nvswitch", "nvlink"):
        return f"{link}, fitted to NCCL's and vLLM's times on the A100 and H100."
    return f"{link}, as slow as PCIe in one server of eight L40S. Servers differ widely."


def read_figures(path: Path) -> Figures:
    """Reads the measured rates from a bringup.json, or from the folder that holds it."""
    path = path / "bringup.json" if path.is_dir() else path
    remedy = "Give the bringup.json that `ssd-tune bringup` wrote."
    document = StrictDecoder().parse(read_text(path, 16 * MIB), path, remedy)
    stored = document.get("figures") if isinstance(document, dict) else None
    if not isinstance(stored, dict):
        raise InputError(f"{path} holds no measured figures. {remedy}", "bringup")
    values = {each.name: stored[each.name] for each in fields(Figures) if stored.get(each.name) is not None}
    for name, value in values.items():
        check_number(f"In {path}, figures.{name}", value, 0, above=True)
    return Figures(**values)
