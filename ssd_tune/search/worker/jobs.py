"""The process that holds one deployment's engine. A crash, a hang or a lack of memory ends only it."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path

from pydantic import validate_call

from ssd_runtime.checkpoint.torch_threads import serial_torch
from ssd_runtime.engine import Engine
from ssd_runtime.hardware.claims import claim_cores
from ssd_runtime.placement import Binding
from ssd_runtime.policy import Policy
from ssd_runtime.spec import Capacity, EngineSpec, Options, Tiles
from ssd_runtime.speculation.draft_model.tracer import DraftTracer
from ssd_runtime.speculation.trace import DraftTrace
from ssd_runtime.steps.loading import memory_errors, open_device
from ssd_runtime.timeline import Span
from ssd_runtime.workers.link import Link
from ssd_runtime.workers.process import worker_main
from ssd_tune.measure import Load, Sample, run_load
from ssd_tune.measure.equality import Difference, score_gap
from ssd_tune.measure.quality import Quality, Texts, compare_models
from ssd_tune.measure.steps import merged, timed_steps
from ssd_tune.search.runner import TileJob, TunedTiles

_REPORTED_LOGGERS = (
    "ssd_kernels.cpu",
    "ssd_kernels.triton",
    "ssd_runtime.hardware.claims",
    "ssd_runtime.ranks.peer_memory",
    "ssd_runtime.workers.shared_memory",
    "ssd_tune.cache",
    "ssd_tune.tiles.compile_pool",
)
"""Their warnings go to the search, which shows each once and keeps it in the report."""


class Jobs:
    """Runs the jobs of a trial worker, one method each. Annotations convert the arguments from JSON."""

    engine: Engine

    def tiles(
        self, spec: EngineSpec, binding: Binding, options: Options, job: TileJob, config_dir: Path | None
    ) -> TunedTiles:
        from ssd_tune.search.passes.tiles.tuning import tune_models  # Optuna is slow to import

        binding, engine = claim_cores(binding, shared=True), getattr(self, "engine", None)
        return tune_models(spec, binding, options, job, config_dir, engine)

    def load(
        self,
        spec: EngineSpec,
        binding: Binding,
        options: Options,
        architectures: dict[str, int],
        config_dir: Path | None,
    ) -> tuple[str, Binding]:
        """Returns the back end and the devices that the engine got. GPU tiles are compiled meanwhile."""
        with ExitStack() as meanwhile:
            if spec.numerics.backend == "triton" and find_spec("triton"):
                from ssd_tune.search.passes.tiles.tuning import compiling_ahead

                meanwhile.enter_context(compiling_ahead(spec, architectures, config_dir))
            self.engine = Engine(spec, binding=binding, options=options)
        return self.engine.backend_name, self.engine.binding

    def configure(self, policy: Policy, tiles: Tiles, capacity: Capacity) -> None:
        self.engine.reconfigure(
            policy, tiles, max_batch=capacity.max_batch, prefill_chunk=capacity.prefill_chunk
        )

    def run(self, load: Load) -> Sample | None:
        """Returns the sample, or None if the draft worker died and the target decoded without it."""
        with ExitStack() as recording:
            spans = recording.enter_context(self.engine.timeline()) if load.cold else []
            sample = run_load(self.engine, load)
        status = self.engine.status()
        if status.draft == "restarting" or status.draft_restarts:
            return None
        return replace(sample, steps=merged(timed_steps(spans)))

    def timeline(self, load: Load) -> list[Span]:
        with self.engine.timeline() as spans:
            run_load(self.engine, load)
        return spans

    def trace(
        self, spec: EngineSpec, binding: Binding, options: Options, load: Load, answers: list[list[int]]
    ) -> list[DraftTrace]:
        binding = claim_cores(binding, shared=True)
        with closing(DraftTracer(spec, binding.draft or binding.ranks[0], options)) as tracer:
            pairs = enumerate(zip(load.prompts, answers, strict=True))
            return [tracer.trace(prompt, answer, load.params(index)) for index, (prompt, answer) in pairs]

    def score_gap(self, load: Load, difference: Difference) -> float:
        return score_gap(self.engine, load, difference)

    def quality(
        self, spec: EngineSpec, binding: Binding, options: Options, prompts: Texts, answers: Texts
    ) -> Quality:
        device, floats = claim_cores(binding, shared=True).ranks[0], replace(spec.target, quantize=None)
        with memory_errors("target"), closing(open_device(spec.numerics, device, options)) as backend:
            backend.claim_thread()
            with serial_torch(backend):
                return Quality.of(compare_models(floats, spec.target, backend, prompts, answers))


def serve(link: Link, jobs: Jobs | None = None) -> None:
    jobs, log = jobs or Jobs(), BufferingHandler(capacity=1000)
    for name in _REPORTED_LOGGERS:
        logging.getLogger(name).addHandler(log)
    while True:
        name, arguments = link.receive().json()
        result = validate_call(getattr(jobs, name))(**arguments)
        link.send_json(0, [result, [record.getMessage() for record in log.buffer]])
        log.flush()


if __name__ == "__main__":
    worker_main(serve)
