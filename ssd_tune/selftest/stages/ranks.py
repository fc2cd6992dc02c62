"""Two ranks, with their collectives in captured steps: the right logits, and each step's time."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import torch
from torch import Tensor

from ssd_kernels.profiling.checks import relative_error
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.placement import Binding, Device, Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.ranks import start_ranks
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.steps.target import TargetRunner
from ssd_runtime.torchrun import keep_nccl_on_loopback
from ssd_tune.selftest.result import Part, StageResult, pass_or_fail
from ssd_tune.selftest.scope import Scope
from ssd_tune.selftest.timing import PREFILL_ROWS, TIMED_CAPACITY, median_seconds, segment

_ROWS = (1, 8, 32, PREFILL_ROWS)
_TOLERANCE = 5e-2  # ranks add in another order than one device, and bf16 roundings then differ
_OPTIONS = Options(rank_timeout=30)


def parts(scope: Scope) -> list[Part]:
    return [partial(_run, scope)]


def spec_for(scope: Scope, ranks: int) -> EngineSpec:
    placement, policy = Placement("gpu" if scope.on_gpu else "cpu", ranks), Policy.always(Strategy("ar"))
    return EngineSpec(scope.wide, None, placement, scope.numerics, policy, TIMED_CAPACITY)


def _run(scope: Scope) -> Iterator[StageResult]:
    if (second := scope.second_device()) is None:
        yield StageResult("two ranks", "skip", f"{scope.device} is the only GPU that torch sees")
        return
    with _target(scope, scope.device) as alone:
        expected = {rows: _logits(alone, rows) for rows in _ROWS}
    with _target(scope, scope.device, second) as target:
        yield pass_or_fail("captured collectives", True, f"checked on {scope.device} and {second}")
        for rows in _ROWS:
            error = relative_error(_logits(target, rows), expected[rows])
            detail = f"error {error:.1e}, allowed {_TOLERANCE:.0e}"
            yield pass_or_fail(f"logits of {rows} rows against one rank's", error <= _TOLERANCE, detail)
            [seconds] = median_seconds(target.backend, partial(target.prefill, segment(0, rows)), rounds=9)
            yield StageResult(
                f"{rows} rows", "info", f"{seconds / read_config(scope.wide).layers * 1e6:.1f} µs a layer"
            )


@contextmanager
def _target(scope: Scope, *devices: str) -> Iterator[TargetRunner]:
    keep_nccl_on_loopback()
    spec, binding, group = spec_for(scope, len(devices)), Binding(tuple(map(Device, devices))), None
    with ExitStack() as resources:
        if len(devices) > 1:
            group = resources.enter_context(closing(start_ranks(spec, binding, _OPTIONS)))
        target = TargetRunner(spec, binding.ranks[0], _OPTIONS, group)
        resources.callback(target.backend.close)
        yield target


def _logits(target: TargetRunner, rows: int) -> Tensor:
    target.prefill(segment(0, rows))
    return torch.tensor(target.logits(0, 1))
