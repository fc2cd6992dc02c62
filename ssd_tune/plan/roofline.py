"""Predicted speed: a pass takes the sum of its kernels' and collectives' times."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ssd_kernels.numerics import BYTES
from ssd_kernels.tiles import LinearShape
from ssd_runtime.hardware.binding import Assignment
from ssd_runtime.hardware.key import link_class
from ssd_runtime.hardware.machine import Gpu
from ssd_runtime.hardware.memory import Resident
from ssd_runtime.models.reduce_methods import Method, ReduceShape
from ssd_runtime.models.shapes import ModelShapes
from ssd_runtime.policy import Mode, Strategy
from ssd_runtime.speculation.imposed import hit_rate
from ssd_tune.plan import figures as stated
from ssd_tune.plan.calibration import NVLINK, ONE_SHOT, PCIE, DeviceTimes, Link, fit_for
from ssd_tune.plan.figures import Figures
from ssd_tune.plan.rounds import RoundModel, RoundParts, RoundShape, independent_rows

DRAFT_LENGTHS = range(1, 9)
FAN_OUT_BUDGETS = (4, 8, 12, 24)
_NORM_BYTES = 14  # for each value: a sum and the residual are read, and the residual and its norm written


@dataclass(frozen=True)
class Traffic:
    batch: int
    context: int
    """Tokens that each request has in its KV cache."""
    acceptance: float
    copied: float = 0.0
    """The share of an answer's tokens that lookup gets right."""


@dataclass(frozen=True)
class RankLink:
    """What joins the target's ranks."""

    reduction: ReduceShape
    collective: Link
    one_shot: Link

    def reduce_seconds(self, rows: int) -> float:
        method = self.reduction.default(rows)
        link = self.one_shot if method == Method.ONE_SHOT else self.collective
        second_collective = (method == Method.SLICES) * link.latency
        return link.seconds(self.reduction.received_bytes(method, rows)) + second_collective

    def gather_seconds(self, floats: float) -> float:
        return self.collective.seconds(4 * floats * (self.reduction.ranks - 1))


@dataclass(frozen=True)
class ModelTimer:
    model: Resident
    device: DeviceTimes
    traffic: Traffic
    shapes: ModelShapes
    """Of one rank."""
    link: RankLink | None = None
    host_seconds: float = 0.0

    def seconds(self, rows_per_request: float) -> float:
        """Returns the time of a decode or a verify of the whole batch."""
        batch, context = self.traffic.batch, self.traffic.context
        rows = rows_per_request * batch
        return self.rows_seconds(rows, rows) + self.attention_seconds(batch, rows_per_request, context)

    def rows_seconds(self, rows: float, logit_rows: float) -> float:
        """Returns the time of a pass but for its attention."""
        shapes, config = self.shapes, self.model.config
        sums = 2 * config.layers + 1  # the embedding, and two in each layer
        seconds = self.host_seconds + sums * self.device.product(_NORM_BYTES * config.hidden * rows, 0)
        for shape, calls in shapes.linear_calls.items():
            seconds += calls * self._product(shape, rows)
        seconds += self._product(shapes.head, logit_rows) - self._product(shapes.head, rows)
        if self.link:
            seconds += sums * self.link.reduce_seconds(math.ceil(rows))
            seconds += self.link.gather_seconds(shapes.head.outputs * logit_rows)
        return seconds

    def attention_seconds(self, requests: float, rows_each: float, context: float) -> float:
        """Returns the time of all layers' attention. One with a window reads only that."""
        seconds = 0.0
        for shape, calls in self.shapes.attention_calls.items():
            values = 2 * requests * shape.visible(context) * shape.head_dim  # of a head's keys and values
            nbytes = values * shape.kv_heads * BYTES[self.model.kv]
            seconds += calls * self.device.attention(nbytes, values * shape.heads * rows_each)
        return seconds

    def _product(self, shape: LinearShape, rows: float) -> float:
        gain = stated.cpu_multiply_gain(shape.quantization) if self.device.on_cpu else 1
        return self.device.linear(shape, rows, gain, float(independent_rows(rows)))


def timers(
    assignment: Assignment, target: Resident, draft: Resident | None, traffic: Traffic, figures: Figures
) -> tuple[ModelTimer | None, ModelTimer | None]:
    """Returns the target's timer and the draft's, or None for one whose device has no figures."""
    placement = assignment.placement
    first_gpu = assignment.target_gpus[0] if assignment.target_gpus else None
    device = _device(assignment, first_gpu, placement.target_cores, figures)
    link = _link(assignment, target, figures) if placement.ranks > 1 else None
    host_seconds = stated.HOST_SECONDS if first_gpu else 0.0
    shapes = target.config.shapes(placement.ranks)
    verifier = ModelTimer(target, device, traffic, shapes, link, host_seconds) if device else None
    if placement.draft_is_worker:
        device = _device(assignment, assignment.draft_gpu, placement.draft_cores, figures)
    return verifier, ModelTimer(draft, device, traffic, draft.config.shapes()) if draft and device else None


class Chain(NamedTuple):
    strategy: Strategy
    speed: float
    """Tokens per second over all streams."""


def best_chains(verifier: ModelTimer, drafter: ModelTimer | None, draft_is_worker: bool) -> dict[Mode, Chain]:
    """Returns each mode's fixed chain at its best K and budget."""
    strategies, batch = [Strategy("ar")], verifier.traffic.batch
    if drafter:
        strategies += [Strategy("sd", length) for length in DRAFT_LENGTHS]
    if drafter and draft_is_worker:
        for length in DRAFT_LENGTHS:
            strategies += [Strategy("ssd", length, fan_out_budget=budget) for budget in FAN_OUT_BUDGETS]
    rounds = Roofline(verifier, drafter or verifier)
    best: dict[Mode, Chain] = {}
    for each in strategies:
        chain = Chain(each, batch * rounds.tokens(each.lookahead) / float(rounds.round_parts(each).seconds))
        best[each.mode] = max(best.get(each.mode, chain), chain, key=lambda found: found.speed)
    return best


@dataclass(frozen=True)
class Roofline(RoundModel):
    verifier: ModelTimer
    drafter: ModelTimer
    contention: float = 0.0

    def at(self, batch: int, context: int) -> "Roofline":
        traffic = replace(self.verifier.traffic, batch=batch, context=context)
        return Roofline(replace(self.verifier, traffic=traffic), replace(self.drafter, traffic=traffic))

    def tokens(self, draft_length: int) -> float:
        """Returns a request's mean tokens in a round."""
        return sum(self.verifier.traffic.acceptance**n for n in range(draft_length + 1))

    def round_parts(self, strategy: Strategy) -> RoundParts:
        ready = hit_rate(strategy.fan_out_budget)
        return self.parts(RoundShape.of(strategy, self.verifier.traffic.batch, ready))

    def target_pass(self, rows: float) -> float:
        return self.verifier.seconds(rows / self.verifier.traffic.batch)

    def draft_pass(self, rows: float) -> float:
        return self.drafter.seconds(rows / self.drafter.traffic.batch)


def _device(assignment: Assignment, gpu: Gpu | None, cores: int, figures: Figures) -> DeviceTimes | None:
    if gpu is None:
        return stated.cpu_times(assignment.machine, cores, assignment.local.cores, figures)
    return stated.gpu_times(gpu.name, figures)


def _link(assignment: Assignment, target: Resident, figures: Figures) -> RankLink:
    config, ranks, gpus = target.config, assignment.placement.ranks, assignment.target_gpus
    kind, name = (link_class(assignment), gpus[0].name) if gpus else ("cpu", "")
    links = {"cpu": stated.BETWEEN_CPU_RANKS, "network": stated.NETWORK}
    link = links.get(kind) or (fit_for(name, NVLINK) if kind == "nvlink" else PCIE).among(ranks)
    one_shot = fit_for(name, ONE_SHOT)
    if assignment.nodes == 1:  # the figures are of the links inside a node
        link = Link(figures.all_reduce_seconds or link.latency, figures.link_bandwidth or link.bandwidth)
        one_shot = Link(one_shot.latency, figures.link_bandwidth or one_shot.bandwidth)
    normed_bytes = BYTES[config.dtype if gpus else "fp32"]
    reduction = ReduceShape(config.hidden, ranks, normed_bytes, has_peer_memory=kind == "nvlink")
    return RankLink(reduction, link, one_shot)
