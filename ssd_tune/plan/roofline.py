"""Predicted speed: a pass takes the longer of reading its weights and multiplying by them."""

from dataclasses import dataclass

from ssd_runtime.hardware.binding import Assignment
from ssd_runtime.hardware.key import link_class
from ssd_runtime.hardware.machine import Gpu
from ssd_runtime.hardware.memory import Resident
from ssd_runtime.policy import Mode
from ssd_tune.plan import figures as stated
from ssd_tune.plan.figures import Figures
from ssd_tune.plan.sheets import gpu_sheet

DRAFT_LENGTHS = range(1, 9)
FAN_OUT_BUDGETS = (4, 8, 12, 24)


@dataclass(frozen=True)
class Traffic:
    batch: int
    context: int
    """Tokens that each request has in its KV cache."""
    acceptance: float


@dataclass(frozen=True)
class Rates:
    bandwidth: float
    flops: float


@dataclass(frozen=True)
class ModelTimer:
    model: Resident
    rates: Rates
    traffic: Traffic
    ranks: int = 1
    link: tuple[float, float] = (0.0, 1.0)

    def seconds(self, rows_per_request: int) -> float:
        config, rows = self.model.config, rows_per_request * self.traffic.batch
        shapes = config.shapes(self.ranks, self.model.int8)
        keys = shapes.kv_bytes_per_token(self.model.kv) * self.traffic.context * self.traffic.batch
        products = sum(s.inputs * s.outputs * (1 + s.gated) * n for s, n in shapes.linear_calls.items())
        work = max(
            (shapes.streamed_bytes + keys) / self.rates.bandwidth, 2 * products * rows / self.rates.flops
        )
        seconds = (
            work / stated.STEP_EFFICIENCY + config.layers * stated.KERNELS_PER_LAYER * stated.KERNEL_SECONDS
        )
        if self.ranks > 1:
            # Each rank gathers the others' fp32 sums twice a layer, and then their logits.
            latency, bandwidth = self.link
            floats = (2 * config.layers * config.hidden + shapes.head.outputs) * rows * (self.ranks - 1)
            seconds += (2 * config.layers + 1) * latency + 4 * floats / bandwidth
        return seconds


def timers(
    assignment: Assignment, target: Resident, draft: Resident | None, traffic: Traffic, figures: Figures
) -> tuple[ModelTimer | None, ModelTimer | None]:
    """The target's and the draft's. None where there is no draft, or no figures for the device."""
    placement = assignment.placement
    first_gpu = assignment.target_gpus[0] if assignment.target_gpus else None
    rates = _rates(assignment, first_gpu, placement.target_cores, figures)
    verifier = (
        ModelTimer(target, rates, traffic, placement.ranks, _link(assignment, figures)) if rates else None
    )
    if placement.draft_is_worker:
        rates = _rates(assignment, assignment.draft_gpu, placement.draft_cores, figures)
    return verifier, ModelTimer(draft, rates, traffic) if draft and rates else None


def predict(
    assignment: Assignment, target: Resident, draft: Resident | None, traffic: Traffic, figures: Figures
) -> dict[Mode, float]:
    """Tokens per second over all streams for each mode that can be predicted, at its best K and budget."""
    verifier, drafter = timers(assignment, target, draft, traffic, figures)
    if verifier is None:
        return {}
    speeds: dict[Mode, float] = {"ar": 1 / verifier.seconds(1)}
    if drafter is not None:
        tokens = {k: sum(traffic.acceptance**n for n in range(k + 1)) for k in DRAFT_LENGTHS}
        speeds["sd"] = max(tokens[k] / (verifier.seconds(k + 1) + k * drafter.seconds(1)) for k in tokens)
        if assignment.placement.draft_is_worker:
            speeds["ssd"] = max(
                tokens[k] / _ssd_round(verifier, drafter, k, budget)
                for k in tokens
                for budget in FAN_OUT_BUDGETS
            )
    return {mode: speed * traffic.batch for mode, speed in speeds.items()}


def _ssd_round(verifier: ModelTimer, drafter: ModelTimer, length: int, budget: int) -> float:
    """Branch work always runs to its end, and one miss makes the whole batch wait for a fresh draft."""
    all_hit: float = (1 - stated.MISS_SCALE * budget**-stated.MISS_EXPONENT) ** verifier.traffic.batch
    ahead = drafter.seconds(length + 1) + length * drafter.seconds(budget)
    return max(verifier.seconds(length + 1), ahead) + (1 - all_hit) * length * drafter.seconds(1)


def _rates(assignment: Assignment, gpu: Gpu | None, cores: int, figures: Figures) -> Rates | None:
    if gpu is None:
        sockets = max(1, len(assignment.machine.cpu.numa_nodes))
        whole = figures.cpu_bandwidth or stated.SOCKET_BANDWIDTH * sockets
        each = min(figures.core_bandwidth or stated.CORE_BANDWIDTH, whole / assignment.local.cores)
        return Rates(each * cores, (figures.core_flops or stated.CORE_FLOPS) * cores)
    sheet = gpu_sheet(gpu.name)
    bandwidth = figures.gpu_bandwidth or (sheet.bandwidth * stated.SHEET_BANDWIDTH_SHARE if sheet else None)
    flops = figures.gpu_flops or (sheet.flops * stated.SHEET_FLOPS_SHARE if sheet else None)
    return Rates(bandwidth, flops) if bandwidth and flops else None


def _link(assignment: Assignment, figures: Figures) -> tuple[float, float]:
    kind = link_class(assignment) if assignment.target_gpus else "cpu"
    latency, bandwidth = stated.LINK_FIGURES.get(kind, stated.LINK_FIGURES["pcie"])
    if assignment.nodes > 1:  # bring-up measures the links inside a node
        return latency, bandwidth
    return figures.all_reduce_seconds or latency, figures.link_bandwidth or bandwidth
