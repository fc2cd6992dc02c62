"""Two ranks, with their collectives in captured steps: each reduction method's bits and time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor

from ssd_kernels.profiling.checks import relative_error
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.models.reduce_methods import PEER_REDUCTION, Method, ReduceShape
from ssd_runtime.placement import Binding, Device, Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.ranks import start_ranks
from ssd_runtime.spec import EngineSpec, Options, Tiles
from ssd_runtime.steps.target import TargetRunner
from ssd_runtime.torchrun import set_nccl_defaults
from ssd_tune.selftest.result import Part, StageResult, pass_or_fail
from ssd_tune.selftest.scope import Scope, differing_bits
from ssd_tune.selftest.timing import PREFILL_ROWS, TIMED_CAPACITY, median_seconds, segment

_ROWS = (1, 8, 32, PREFILL_ROWS)
_TOLERANCE = 5e-2  # ranks add in another order than one device, and bf16 roundings then differ
_OPTIONS = Options(rank_timeout=30)
_POLICY = Policy.always(Strategy("ar"))


def parts(scope: Scope) -> list[Part]:
    return [partial(_run, scope)]


def _run(scope: Scope) -> Iterator[StageResult]:
    if (second := scope.second_device()) is None:
        yield StageResult("two ranks", "skip", f"{scope.device} is the only GPU that torch sees")
        return
    with _target(scope, scope.device) as alone:
        expected = {rows: _logits(alone, rows) for rows in _ROWS}
    with _target(scope, scope.device, second) as target:
        yield pass_or_fail("captured collectives", True, f"checked on {scope.device} and {second}")
        if target.backend.reads_peer_memory:
            yield _peer_memory(scope.device, second, PEER_REDUCTION in target.fast_paths)
        yield from _methods(target, read_config(scope.wide).layers, expected)


def _peer_memory(first: str, second: str, in_use: bool) -> StageResult:
    if in_use or torch.cuda.can_device_access_peer(first, second):
        return pass_or_fail(PEER_REDUCTION, in_use, "in use" if in_use else "off, so collectives are used")
    return StageResult(PEER_REDUCTION, "skip", f"{first} cannot read the memory of {second}")


def _methods(target: TargetRunner, layers: int, alone: Mapping[int, Tensor]) -> Iterator[StageResult]:
    reduction, gathered = cast(ReduceShape, target.tiling.reduction), {}
    for method in reduction.methods(1):
        counts = [rows for rows in _ROWS if method in reduction.methods(rows)]
        table = {reduction.key: {rows: {"method": int(method)} for rows in counts}}
        target.configure(_POLICY, Tiles(target=table))
        for rows in counts:
            name, logits = f"{method.name.lower()} at {rows} rows", _logits(target, rows)
            if method is Method.GATHER:
                gathered[rows], error = logits, relative_error(logits, alone[rows])
                detail = f"error {error:.1e}, allowed {_TOLERANCE:.0e}"
                yield pass_or_fail(f"{name} against one rank", error <= _TOLERANCE, detail)
            else:
                wrong = differing_bits(logits, gathered[rows])
                yield pass_or_fail(f"{name} against gather", not wrong, f"{wrong} logits differ")
            [seconds] = median_seconds(target.backend, partial(target.prefill, segment(0, rows)), rounds=9)
            yield StageResult(
                name, "info", f"{seconds / layers * 1e6:.1f} µs for a layer with two reductions"
            )


@contextmanager
def _target(scope: Scope, *devices: str) -> Iterator[TargetRunner]:
    set_nccl_defaults()
    placement = Placement("gpu" if scope.on_gpu else "cpu", len(devices))
    spec = EngineSpec(scope.wide, None, placement, scope.numerics, _POLICY, TIMED_CAPACITY)
    binding, group = Binding(tuple(map(Device, devices))), None
    with ExitStack() as resources:
        if len(devices) > 1:
            group = resources.enter_context(closing(start_ranks(spec, binding, _OPTIONS)))
        target = TargetRunner(spec, binding.ranks[0], _OPTIONS, group)
        resources.callback(target.backend.close)
        yield target


def _logits(target: TargetRunner, rows: int) -> Tensor:
    target.prefill(segment(0, rows))
    return torch.tensor(target.logits(0, [-1]))
