"""Times real passes on the cpu back end against the machine's limits. Needs a quiet machine."""

import argparse
import ctypes
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from benchmarks.prompts import smollm2
from ssd_kernels.backend import Step
from ssd_kernels.cpu import CpuBackend, create
from ssd_kernels.cpu.pool import Program
from ssd_kernels.formats import ROUNDED
from ssd_kernels.processor import supported_sets
from ssd_kernels.profiling import multiply_rate, read_bandwidth
from ssd_kernels.profiling.timing import time_step
from ssd_kernels.settings import pack_settings
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.hardware.binding import assign
from ssd_runtime.hardware.defaults import default_numerics
from ssd_runtime.models.forward import Model
from ssd_runtime.models.kv_cache import KVCache
from ssd_runtime.placement import Device, Placement
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import Capacity, ModelSource
from ssd_runtime.speculation.draft_model.resources import DraftResources
from ssd_runtime.speculation.draft_model.sd import SdDrafter
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.loading import load_model
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.step_cache import StepCache
from ssd_runtime.timeline import TimelineRecorder
from ssd_tune.measure import alternate

_CAPACITY = Capacity(max_batch=32, max_context=4096, kv_pages=512)
_MOST_ROWS = 512
_CONTEXT = 128


@dataclass(frozen=True)
class PassSize:
    requests: int = 1
    width: int = 1
    context: int = _CONTEXT
    """Positions that each request holds after the pass."""

    @property
    def is_prefill(self) -> bool:
        return self.width >= _CONTEXT

    def segments(self) -> list[Segment]:
        pages = _CAPACITY.pages_for(self.context + 16)
        tables = [range(request * pages, (request + 1) * pages) for request in range(self.requests)]
        tokens = range(100, 100 + self.width)
        return [Segment(tokens, self.context - self.width, table, pack_settings()) for table in tables]


PASSES = {
    "rows": [PassSize(width=width) for width in (1, 2, 4, 5, 6, 8, 16)],
    "batch": [PassSize(), PassSize(8), PassSize(8, 4), PassSize(32)],
    "context": [PassSize(), *(PassSize(1, width, context) for context in (1000, 4000) for width in (1, 4))],
    "prefill": [PassSize(), PassSize(1, 128, 128), PassSize(1, 512, 512), PassSize(1, 128, 4000)],
}


def open_model(source: ModelSource, device: Device, instructions: str) -> tuple[CpuBackend, Model]:
    numerics = default_numerics("cpu", read_config(source).dtype)
    if instructions != "avx512_bf16":
        numerics = replace(numerics, activations="fp32")
    backend = create(numerics, cores=device.cores, pin=device.pin, instructions=instructions)
    loaded = load_model(source, backend, _CAPACITY)
    cache = KVCache(backend, loaded.weights.shapes, _CAPACITY.kv_slots)
    for layer in cache.layers:  # memory that was never written is all one page, and always in cache
        layer.keys.fill_(0.01)
        layer.values.fill_(0.01)
    backend.claim_thread()
    return backend, Model(loaded, cache, {}, _MOST_ROWS, 32)


def capture(model: Model, one: PassSize) -> Step:
    inputs = StepInputs(model.backend, _CAPACITY, one.requests, one.width)
    inputs.fill(one.segments())

    def run() -> None:
        states = model.forward(inputs.tokens, inputs.layout)
        model.logits(inputs.last(states) if one.is_prefill else states)

    return model.backend.capture(run)


class OpProfiler:
    """Times each kind of op, in steps that the back end captures from now on."""

    def __init__(self, backend: CpuBackend) -> None:
        self._backend, self._replay = backend, backend.pool.replay
        self._seconds: defaultdict[str, float] | None = None
        backend.pool.replay = self._timed_replay

    def profile(self, step: Step) -> dict[str, float]:
        """Runs the step, and returns the seconds of each kind of op and the `total`."""
        self._seconds = seconds = defaultdict(float)
        total = time_step(self._backend, step)
        self._seconds = None
        return {**seconds, "total": total}

    def _timed_replay(self, program: Program) -> None:
        if self._seconds is None:
            self._replay(program)
            return
        seconds = (ctypes.c_double * len(program.names))()
        self._replay(program, seconds)
        for name, spent in zip(program.names, seconds[:], strict=True):
            self._seconds[name] += spent


def median_profiles(profiler: OpProfiler, steps: Sequence[Step], seconds: float) -> list[dict[str, float]]:
    """Returns each step's profile of median total. The steps alternate for at least three rounds."""

    def measure(step: Step, _round: int) -> dict[str, float]:
        return profiler.profile(step)

    measures = {index: partial(measure, step) for index, step in enumerate(steps)}
    profiles = alternate(measures, sys.maxsize, deadline=time.monotonic() + seconds, least=3)
    return [sorted(own, key=lambda each: each["total"])[len(own) // 2] for own in profiles.values()]


def print_passes(
    profiler: OpProfiler, model: Model, source: ModelSource, passes: Sequence[PassSize], seconds: float
) -> None:
    backend = model.backend
    shapes = read_config(source).shapes()
    steps = [capture(model, one) for one in passes]
    before = read_bandwidth(backend)
    results = median_profiles(profiler, steps, seconds)
    bandwidth, peak = (
        (before + read_bandwidth(backend)) / 2,
        multiply_rate(backend, shapes.layer["down"].format),
    )
    print(f"\nBandwidth {bandwidth / 1e9:.1f} GB/s; multiply rate {peak / 1e9:.0f} GFLOP/s.\n")
    print(
        "| Requests × rows | Context | ms | Over 1 row | Rows/s | Of bandwidth | Linear ms | Attention ms |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for one, spent in zip(passes, results, strict=True):
        read = shapes.streamed_bytes + one.requests * shapes.kv_bytes_read(one.context, backend.numerics.kv)
        total = spent["total"]
        print(
            f"| {one.requests} × {one.width} | {one.context} | {1e3 * total:.2f} "
            f"| {total / results[0]['total']:.2f} | {one.requests * one.width / total:.1f} "
            f"| {read / total / bandwidth:.0%} | {1e3 * spent['linear']:.2f} "
            f"| {1e3 * spent['attention']:.2f} |"
        )


def print_draft_step(profiler: OpProfiler, model: Model, length: int = 4) -> None:
    """Prints the time to draft: filling the inputs, K passes with their sampling, and reading the tokens."""
    no_q, steps = torch.empty(0), StepCache(model.backend, layers=0)
    shared = DraftResources(model, _CAPACITY, steps, TimelineRecorder(), no_q, no_q, no_q)
    drafter = SdDrafter(shared, Strategy("sd", draft_length=length), 1)
    queries = [Query(0, segment) for segment in PassSize(width=2).segments()]

    def draft() -> None:
        drafter.draft(queries)

    runs = [profiler.profile(draft) for _ in range(21)]
    outside = statistics.median(2 - sum(run.values()) / run["total"] for run in runs)
    total = statistics.median(run["total"] for run in runs)
    print(f"\nDrafting {length} tokens takes {1e3 * total:.2f} ms, {outside:.1%} of it outside kernels.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=smollm2("1.7B"))
    parser.add_argument("--quantize", choices=list(ROUNDED), help="rounds the target")
    parser.add_argument("--draft", default=smollm2("135M"), help="is quantised to int8")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--instructions", choices=supported_sets(), default=next(iter(supported_sets())))
    parser.add_argument("--only", nargs="+", choices=[*PASSES, "draft"], default=[*PASSES, "draft"])
    parser.add_argument("--seconds", type=float, default=5, help="for each table")
    arguments = parser.parse_args()
    tables = [name for name in arguments.only if name in PASSES]
    target = ModelSource(arguments.target, quantize=arguments.quantize)
    draft = ModelSource(arguments.draft, int8=True)
    sources = [source for source, used in ((target, tables), (draft, "draft" in arguments.only)) if used]
    device = assign(Placement(target_cores=arguments.cores)).binding.ranks[0]
    for source in sources:
        backend, model = open_model(source, device, arguments.instructions)
        profiler = OpProfiler(backend)
        title = f"{source.name} in {read_config(source).shapes().layer['down'].format}"
        print(f"\n## {title}, {arguments.cores} cores, {arguments.instructions}")
        for name in ["rows"] if source is draft else tables:
            print_passes(profiler, model, source, PASSES[name], arguments.seconds)
        if source is draft:
            print_draft_step(profiler, model)
        backend.close()


if __name__ == "__main__":
    main()
