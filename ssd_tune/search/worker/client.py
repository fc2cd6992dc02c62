"""Runs jobs on the real machine: a worker process for each deployment, kept loaded while memory allows.

A process keeps its context on a GPU until it ends. So a worker opens no GPU but its rank 0's, and a job on
any other runs in a helper, which ends with the job.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from ssd_kernels.system import require_temporary_room
from ssd_runtime.errors import EngineError, InputError, OutOfMemory
from ssd_runtime.hardware.machine import Gpu
from ssd_runtime.placement import Binding
from ssd_runtime.policy import Policy
from ssd_runtime.spec import Capacity, Options
from ssd_runtime.speculation.trace import DraftTrace
from ssd_runtime.timeline import Span
from ssd_runtime.workers.link import LinkTimeout
from ssd_runtime.workers.messages import encode_json, from_json
from ssd_runtime.workers.process import WorkerKilled, WorkerProcess, kill_with_descendants
from ssd_runtime.workers.threads import in_thread
from ssd_tune.measure import Load, Sample
from ssd_tune.measure.engine_pool import EnginePool
from ssd_tune.measure.equality import Difference
from ssd_tune.measure.interference import InterferenceMonitor
from ssd_tune.measure.quality import Quality, Texts
from ssd_tune.plan.rounds import RoundShape
from ssd_tune.results.search_record import FailureKind
from ssd_tune.search.candidates import Candidate, CandidateConfig, Deployment
from ssd_tune.search.passes.predict.cost_model import Costs
from ssd_tune.search.runner import RunFailed, TileJob, TunedTiles
from ssd_tune.search.space import TileSet
from ssd_tune.search.worker.devices import architectures, draft_binding, memory_taken

Result = TypeVar("Result")
logger = logging.getLogger(__name__)
_SLACK = 10  # a job has hung once it has taken this many times its estimate, plus trial_timeout
_SAMPLE = TypeAdapter(Sample)


@dataclass
class _Worker:
    process: WorkerProcess
    configured: tuple[Policy, TileSet, Capacity] | None = None
    """None until the engine is loaded."""
    binding: Binding | None = None
    """Where its engine runs: not on the deployment's cores, if another engine had claimed them."""

    def stop(self) -> None:
        if not self.process.death():
            kill_with_descendants(self.process.pid)  # its ranks and its draft
        self.process.kill()


class SubprocessRunner:
    module = "ssd_tune.search.worker.jobs"

    def __init__(
        self,
        trial_timeout: float,
        cache_dir: Path | None = None,
        config_dir: Path | None = None,
        fast_paths: bool = True,
    ) -> None:
        self._trial_timeout = trial_timeout
        self._config_dir = str(config_dir) if config_dir else None
        self._options = Options(cache_dir=str(cache_dir) if cache_dir else None, fast_paths=fast_paths)
        self._pool: EnginePool[Deployment, _Worker] = EnginePool(
            memory_taken, lambda _: self._start(), _Worker.stop
        )
        self._next_helper: _Worker | None = None  # started early, since importing torch takes seconds
        self._tiles: dict[Deployment, TunedTiles] = {}
        self.warnings: list[str] = []

    def now(self) -> float:
        return time.monotonic()

    def tune_tiles(self, deployment: Deployment, job: TileJob) -> TunedTiles:
        if job.inherited:
            tiles = TunedTiles({"tuned": job.inherited, "runner_up": job.inherited}, cached=True)
        else:
            tiles = self._with_room(partial(self._tune_tiles, deployment, job))
        self._tiles[deployment] = tiles
        return tiles

    def is_loaded(self, deployment: Deployment) -> bool:
        return deployment in self._pool.loaded and self._pool.loaded[deployment].configured is not None

    def load(self, deployment: Deployment) -> None:
        worker, wanted = self._worker(deployment), deployment.spec.numerics.backend
        if worker.configured is not None:
            return
        if not self._next_helper and draft_binding(deployment, deployment) is None:
            self._next_helper = self._start()
        try:
            arguments = self._models(deployment)
            arguments |= {"architectures": architectures(deployment), "config_dir": self._config_dir}
            backend, binding = self._ask(deployment, "load", self._options.load_timeout, **arguments)
        except RunFailed as error:
            raise RunFailed(error.kind, str(error), while_loading=True) from None
        if backend != wanted:
            require_temporary_room()
            self._warn(
                f"The {wanted} back end cannot run here, so every figure is the far slower "
                f"{backend} back end's. Install what it lacks, and search again with a new out=."
            )
        worker.configured = (deployment.spec.policy, "default", deployment.spec.capacity)
        worker.binding = from_json(Binding, binding)

    def run(self, candidate: Candidate, load: Load) -> Sample:
        return self.serve(CandidateConfig.of(candidate), load)

    def serve(self, config: CandidateConfig, load: Load) -> Sample:
        deployment, candidate = config.deployment, config.nearest(load.concurrency)
        self._configure(config)
        binding = self._pool.loaded[deployment].binding or deployment.binding
        monitor = InterferenceMonitor(binding, deployment.gpus, self._processes_on_gpus())
        reply = self._ask(deployment, "run", self._timeout(candidate, load), load=load)
        if reply is None:
            self._pool.drop(deployment)
            raise RunFailed("invalid", "The draft worker died or stalled, so the target decoded without it.")
        return replace(_SAMPLE.validate_python(reply), disturbance=monitor.disturbance())

    def timeline(self, candidate: Candidate, load: Load) -> list[Span]:
        self._configure(CandidateConfig.of(candidate))
        reply = self._ask(candidate.deployment, "timeline", self._timeout(candidate, load), load=load)
        return TypeAdapter(list[Span]).validate_python(reply)

    def trace(self, deployment: Deployment, load: Load, answers: Sequence[Sequence[int]]) -> list[DraftTrace]:
        tiles, timeout = self._tiles.get(deployment, TunedTiles()).named("tuned"), self._options.load_timeout
        arguments = self._models(deployment, tiles=tiles) | {"load": load, "answers": answers}

        def ask() -> Any:
            host = deployment if self.is_loaded(deployment) else next(reversed(self._pool.loaded), deployment)
            if binding := draft_binding(deployment, host):
                return self._ask(host, "trace", timeout, **arguments | {"binding": binding})
            with self._helper() as helper:
                return self._exchange(helper, "trace", timeout, arguments)

        return TypeAdapter(list[DraftTrace]).validate_python(self._with_room(ask))

    def score_gap(self, candidate: Candidate, load: Load, difference: Difference) -> float:
        self._configure(CandidateConfig.of(candidate))
        timeout = self._timeout(candidate, load)
        return float(self._ask(candidate.deployment, "score_gap", timeout, load=load, difference=difference))

    def quality(self, deployment: Deployment, prompts: Texts, answers: Texts, seconds: float) -> Quality:
        self.close()
        arguments = self._models(deployment) | {"prompts": prompts, "answers": answers}
        return from_json(
            Quality, self._ask(deployment, "quality", self._trial_timeout + 3 * seconds, **arguments)
        )

    def fit_together(self, deployments: Sequence[Deployment]) -> bool:
        return self._pool.fit_together(deployments)

    def close(self) -> None:
        self._pool.close()
        if self._next_helper:
            self._next_helper.stop()
        self._next_helper = None

    def _tune_tiles(self, deployment: Deployment, job: TileJob) -> TunedTiles:
        timeout = 2 * (self._trial_timeout + job.seconds) + deployment.load_seconds
        arguments = self._models(deployment) | {"job": job, "config_dir": self._config_dir}
        binding, convert = draft_binding(deployment, deployment), TypeAdapter(TunedTiles).validate_python
        if binding is None and job.draft_rows:  # on two GPUs, each model gets all the time
            for_target = arguments | {"job": replace(job, draft_rows=[])}
            for_draft = arguments | {"job": replace(job, target_rows=[])}
            with self._helper() as helper:
                draft = in_thread(partial(self._exchange, helper, "tiles", timeout, for_draft))
                target = self._ask(deployment, "tiles", timeout, **for_target)
                return convert(target).with_draft(convert(draft.result()))
        if binding and binding != deployment.binding:
            is_alike = deployment.gpus[0].name == deployment.gpus[-1].name
            arguments |= {"binding": binding, "job": job if is_alike else replace(job, draft_rows=[])}
        return convert(self._ask(deployment, "tiles", timeout, **arguments))

    def _processes_on_gpus(self) -> Counter[Gpu]:
        """Counts ours on each GPU. A worker with no engine may have opened only the first of its GPUs."""
        workers = self._pool.loaded.items()
        return Counter(
            gpu for each, worker in workers for gpu in each.gpus[: None if worker.configured else 1]
        )

    def _models(self, deployment: Deployment, **changes: Any) -> dict[str, object]:
        """Returns the arguments with which a job loads the deployment's models."""
        spec = replace(deployment.spec, **changes)
        return {"spec": spec, "binding": deployment.binding, "options": self._options}

    def _configure(self, config: CandidateConfig) -> None:
        deployment, wanted = config.deployment, (config.policy, config.tiles, config.capacity)
        self.load(deployment)
        worker = self._pool.loaded[deployment]
        if worker.configured != wanted:
            tiles = self._tiles.get(deployment, TunedTiles()).named(config.tiles)
            timeout = self._trial_timeout + deployment.load_seconds
            self._ask(
                deployment, "configure", timeout, policy=config.policy, tiles=tiles, capacity=config.capacity
            )
            worker.configured = wanted

    def _timeout(self, candidate: Candidate, load: Load) -> float:
        costs = Costs.roofline(candidate.deployment)
        prefill = costs.target_pass(sum(map(len, load.prompts)))
        decode = costs.parts(RoundShape.of(candidate.strategy, candidate.concurrency, 0.0)).seconds
        rounds = load.max_tokens * len(load.prompts) / (1 if load.times else load.concurrency)
        return float(self._trial_timeout + max(load.times, default=0) + _SLACK * (prefill + rounds * decode))

    def _worker(self, deployment: Deployment) -> _Worker:
        if deployment in self._pool.loaded and self._pool.loaded[deployment].process.death():
            self._pool.drop(deployment)  # it died while idle, so through no candidate's fault
        return self._pool.get(deployment)

    def _start(self) -> _Worker:
        return _Worker(WorkerProcess(self.module, "trial worker"))

    @contextmanager
    def _helper(self) -> Iterator[WorkerProcess]:
        helper, self._next_helper = self._next_helper, None
        if helper is None or helper.process.death():
            helper = self._start()
        try:
            yield helper.process
        finally:
            helper.stop()
        self._next_helper = self._start()

    def _with_room(self, job: Callable[[], Result]) -> Result:
        """Runs a job beside the loaded engines, or without them if there is no room."""
        try:
            return job()
        except RunFailed as error:
            if error.kind != "out_of_memory":
                raise
        self.close()
        return job()

    def _ask(self, deployment: Deployment, name: str, timeout: float, /, **arguments: object) -> Any:
        process = self._worker(deployment).process
        return self._exchange(process, name, timeout, arguments, partial(self._pool.drop, deployment))

    def _exchange(
        self,
        process: WorkerProcess,
        name: str,
        timeout: float,
        arguments: object,
        on_failure: Callable[[], None] = lambda: None,
    ) -> Any:
        try:
            process.send(0, encode_json([name, arguments]), timeout=timeout)
            result, warnings = process.receive(timeout).json()
        except (EngineError, InputError) as error:
            on_failure()
            if name in ("tiles", "load") and isinstance(error, InputError):  # a bad file is bad everywhere
                raise
            require_temporary_room()  # a full disk is no fault of the candidate's
            raise RunFailed(_failure_kind(error), str(error)) from None
        for warning in warnings:
            self._warn(warning)
        return result

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
            logger.warning(warning)


def _failure_kind(error: Exception) -> FailureKind:
    if isinstance(error, OutOfMemory | WorkerKilled):
        return "out_of_memory"
    if isinstance(error, InputError):
        return "invalid"
    return "hung" if isinstance(error, LinkTimeout) else "crashed"
