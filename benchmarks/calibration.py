"""Fits the planner's constants to published times of other people's GPU kernels, and prints its error.

The folder holds CSV files cut from NVIDIA's aiconfigurator; docs/planning.md lists their columns.
"""

import argparse
import csv
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from ssd_kernels.tiles import ExpertsShape
from ssd_tune.plan import calibration
from ssd_tune.plan.calibration import DeviceTimes, Fit, KernelFit, Link, LinkFit, mean_fit
from ssd_tune.plan.sheets import gpu_sheet

GPUS = {"a100_sxm": "A100", "h100_sxm": "H100", "l40s": "L40S"}
_LEAST_SECONDS = 2e-6  # a launch in a graph
_FP8_ROWS = 64  # with more, those kernels gain from multiplying in FP8, which ours do not
_ONE_SHOT_BYTES = {2: 4 << 20, 4: 256 << 10, 8: 256 << 10}  # beyond these, vLLM takes two steps
_PRODUCTS_OF_70B = {(2560, 8192): 1, (8192, 2048): 1, (16384, 8192): 14336 / 16384, (8192, 7168): 1}
"""A layer's products on one of four ranks. The gate and up projections are scaled from a wider matrix."""
Row = dict[str, Any]


@dataclass(frozen=True)
class Timing:
    op: str
    row: Row
    predict: Callable[[Any], float]
    """Seconds, from a fit."""
    is_fitted: bool = True

    @property
    def seconds(self) -> float:
        return float(self.row["us"]) * 1e-6


@dataclass(frozen=True)
class Result:
    timing: Timing
    planned: float
    """By the constants that the planner holds."""
    held_out: float
    """By constants that were fitted without this timing."""


def read(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [{k: int(v) if v.isdigit() else v for k, v in row.items()} for row in csv.DictReader(file)]
    return [row | {"gpu": GPUS[str(row["gpu"])]} for row in rows]


def device(row: Row, fit: KernelFit) -> DeviceTimes:
    sheet = gpu_sheet(row["gpu"])
    if sheet is None:
        raise ValueError(f"No stated rates for {row['gpu']}.")
    return DeviceTimes(sheet.bandwidth * fit.bandwidth_share, sheet.flops * fit.flops_share, fit)


def product(row: Row, fit: KernelFit) -> float:
    weights = row["n"] * row["k"]
    return device(row, fit).product(
        weights * (2 if row["gemm_dtype"] == "bfloat16" else 1), weights * row["m"]
    )


def attention(row: Row, fit: KernelFit) -> float:
    values = 2 * row["batch_size"] * (row["step"] + 1) * row["head_dim"]
    return device(row, fit).attention(2 * values * row["num_key_value_heads"], values * row["num_heads"])


def experts(row: Row, fit: KernelFit) -> float:
    form = "bf16" if row["moe_dtype"] == "bfloat16" else "fp8"
    shape = partial(ExpertsShape, format=form, experts=row["num_experts"], active=row["topk"])
    hidden, inner = row["hidden_size"], row["inter_size"]
    pair = shape(hidden, inner, gated=True), shape(inner, hidden)
    return sum(device(row, fit).linear(each, row["num_tokens"]) for each in pair)


def collective(row: Row, fit: LinkFit) -> float:
    ranks, passes = row["num_gpus"], 2 if row["op_name"] == "all_reduce" else 1
    return fit.among(ranks).seconds(passes * 2 * row["message_size"] * (ranks - 1) / ranks)


def one_shot(row: Row, fit: Link) -> float:
    return fit.seconds(2 * row["message_size"] * (row["num_gpus"] - 1))


def kernel_timings(folder: Path) -> Iterable[Timing]:
    for row in read(folder / "linear.csv"):
        if row["gemm_dtype"] == "bfloat16":
            yield Timing("Products", row, partial(product, row))
        elif row["m"] <= _FP8_ROWS:
            yield Timing("Products in FP8", row, partial(product, row), is_fitted=False)
    for row in read(folder / "attention.csv"):
        yield Timing("Decode attention", row, partial(attention, row))
    for row in read(folder / "experts.csv"):
        if row["moe_dtype"] == "bfloat16":
            yield Timing("Expert layers", row, partial(experts, row))
        elif row["moe_dtype"] == "fp8_block" and row["num_tokens"] <= _FP8_ROWS:
            yield Timing("Expert layers in FP8", row, partial(experts, row), is_fitted=False)


def is_cached(timing: Timing) -> bool:
    """Tells whether a kernel beat the stated bandwidth, as none does in a model too large for the cache."""
    return timing.seconds < timing.predict(KernelFit(1, math.inf, 0, 0, 0))


def link_timings(folder: Path) -> Iterable[Timing]:
    for row in read(folder / "nccl.csv"):
        name = row["op_name"].replace("_", "-").capitalize()
        link = "NVLink" if row["gpu"] in calibration.NVLINK else "PCIe"
        yield Timing(f"{name}, {link}", row, partial(collective, row), row["op_name"] == "all_gather")


def one_shot_timings(folder: Path) -> Iterable[Timing]:
    for row in read(folder / "vllm-all-reduce.csv"):
        is_one_shot = row["gpu"] in calibration.NVLINK and row["backend"] == "vllm_graph"
        if is_one_shot and 2 * row["message_size"] <= _ONE_SHOT_BYTES[row["num_gpus"]]:
            yield Timing("One-shot reduction, NVLink", row, partial(one_shot, row))


def fitted(start: Fit, timings: Iterable[Timing]) -> Fit:
    """Minimises the errors of the logarithms, with little weight for those that are far off."""
    used = [each for each in timings if each.is_fitted]

    def errors(logs: Any) -> Any:
        fit = type(start)(*np.exp(logs))
        return np.log([each.predict(fit) / each.seconds for each in used])

    least = [math.log(_LEAST_SECONDS) if name.endswith("seconds") else -math.inf for name in start._fields]
    found = least_squares(errors, np.log(start), bounds=(least, math.inf), loss="soft_l1", f_scale=0.1)
    return type(start)(*map(float, np.exp(found.x)))


def by_gpu(name: str, held: dict[str, Fit], start: Fit, timings: Sequence[Timing]) -> list[Result]:
    """Fits each GPU. Held out, a GPU gets the mean of the others' fits, as an untimed one does in a plan."""
    fits = {gpu: fitted(start, (each for each in timings if each.row["gpu"] == gpu)) for gpu in held}
    others = {gpu: mean_fit([fit for other, fit in fits.items() if other != gpu]) for gpu in fits}
    for gpu, fit in fits.items():
        show_fit(f"{name}[{gpu}]", fit)
    return [Result(t, t.predict(held[t.row["gpu"]]), t.predict(others[t.row["gpu"]])) for t in timings]


def by_ranks(start: LinkFit, timings: Sequence[Timing]) -> list[Result]:
    """Fits the only PCIe server. Held out, a count of GPUs gets the fit of the other counts."""
    show_fit("PCIE", fitted(start, timings))
    counts = {each.row["num_gpus"] for each in timings}
    others = {n: fitted(start, (each for each in timings if each.row["num_gpus"] != n)) for n in counts}
    return [Result(t, t.predict(calibration.PCIE), t.predict(others[t.row["num_gpus"]])) for t in timings]


def show_fit(name: str, fit: Fit) -> None:
    print(f"    {name}: {', '.join(f'{key}={value:.3g}' for key, value in fit._asdict().items())}")


def calibrate(folder: Path) -> list[Result]:
    links, link = list(link_timings(folder)), LinkFit(1e-5, 5e10)
    kernel = KernelFit(0.8, 0.7, 4e-6, 1e-5, 1e-5)
    timed = list(kernel_timings(folder))
    kept = [each for each in timed if not is_cached(each)]
    print(f"Left out: {len(timed) - len(kept)} kernels that read from the cache. The fitted constants:\n")
    return [
        *by_gpu("KERNELS", calibration.KERNELS, kernel, kept),
        *by_gpu("ONE_SHOT", calibration.ONE_SHOT, Link(1e-5, 1e11), list(one_shot_timings(folder))),
        *by_gpu("NVLINK", calibration.NVLINK, link, [each for each in links if "NVLink" in each.op]),
        *by_ranks(link, [each for each in links if "PCIe" in each.op]),
    ]


def errors(results: Iterable[Result], kind: str) -> tuple[float, float, float]:
    """Returns the median, the 90th percentile and the largest of the errors, as shares of the measured."""
    shares = [abs(getattr(each, kind) / each.timing.seconds - 1) for each in results]
    median, most, worst = map(float, np.percentile(shares, [50, 90, 100]))
    return median, most, worst


def step_of_70b(results: Sequence[Result], gpu: str, rows: int) -> list[float]:
    """Returns the measured, planned and held-out ms of 80 layers' products and all-reduces on four GPUs."""
    total = np.zeros(3)
    for each in results:
        row, calls = each.timing.row, 0.0
        if each.timing.op == "Products" and row["m"] == rows:
            calls = _PRODUCTS_OF_70B.get((row["n"], row["k"]), 0)
        elif row.get("op_name") == "all_reduce" and (row["num_gpus"], row["message_size"]) == (
            4,
            8192 * rows,
        ):
            calls = 2
        total += (row["gpu"] == gpu) * calls * np.array([each.timing.seconds, each.planned, each.held_out])
    return list(80 * 1000 * total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    try:
        results = calibrate(folder)
    except (OSError, KeyError, TypeError, ValueError, AttributeError, csv.Error) as error:
        parser.error(f"{folder} does not hold the timings that docs/planning.md describes: {error!r}")
    print("\nError: median, 90th percentile, worst.\n")
    print("| Op | Timings | With the planner's constants | Held out |\n|---|--:|--:|--:|")
    for op in dict.fromkeys(each.timing.op for each in results):
        own = [each for each in results if each.timing.op == op]
        cells = (", ".join(f"{each:.0%}" for each in errors(own, kind)) for kind in ("planned", "held_out"))
        name = op if own[0].timing.is_fitted else f"{op} (never fitted)"
        print(f"| {name} | {len(own)} | {' | '.join(cells)} |")
    counts = (1, 8, 32, 64, 1024)
    print("\nLlama 70B's products and NCCL's all-reduces on four GPUs, in ms: measured, planned, held out.\n")
    print(f"| Rows | {' | '.join(f'{rows:,}' for rows in counts)} |\n|---|{'--:|' * len(counts)}")
    for gpu in GPUS.values():
        steps = (step_of_70b(results, gpu, rows) for rows in counts)
        print(f"| {gpu} | {' | '.join(', '.join(f'{ms:.{int(ms < 99)}f}' for ms in s) for s in steps)} |")


if __name__ == "__main__":
    main()
