"""The real machine: a worker process for each site, kept loaded while memory allows."""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil

from ssd_runtime.errors import EngineError, InputError, OutOfMemory
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Options, Tiles
from ssd_runtime.speculation.trace import DraftTrace
from ssd_runtime.timeline import Span
from ssd_runtime.workers.link import LinkTimeout
from ssd_runtime.workers.messages import from_json, to_json
from ssd_runtime.workers.process import WorkerKilled, WorkerProcess
from ssd_tune.measure import Load, Sample
from ssd_tune.measure.interference import InterferenceMonitor
from ssd_tune.results.search_record import FailureKind, TimelineSpan
from ssd_tune.search.cost_model import Costs
from ssd_tune.search.rig import RunFailed, TileFindings, TileJob
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.space import TileSet

logger = logging.getLogger(__name__)
_PLAIN = Policy.always(Strategy("ar"))
_SLACK = 10  # a job has hung once it has taken this many times its estimate, plus the patience


@dataclass
class _Worker:
    process: WorkerProcess
    configured: tuple[Policy, TileSet] | None = None
    """None until the engine is loaded."""


class WorkerRig:
    module = "ssd_tune.search.worker"

    def __init__(self, options: Options, patience: float, tile_job: Callable[[Site, float], TileJob]) -> None:
        self._options, self._patience, self._tile_job = options, patience, tile_job
        self._workers: dict[Site, _Worker] = {}  # the least recently used first
        self._tiles: dict[Site, TileFindings] = {}
        self.warnings: list[str] = []

    def now(self) -> float:
        return time.monotonic()

    def tune_tiles(self, site: Site, seconds: float) -> TileFindings:
        job = self._tile_job(site, seconds)
        if job.inherited:
            self._tiles[site] = TileFindings(
                {"tuned": job.inherited, "runner_up": job.inherited}, cached=True
            )
        else:
            reply = self._ask(site, "tiles", 2 * (self._patience + seconds) + site.load_seconds, job=job)
            self._tiles[site] = from_json(TileFindings, reply)
        return self._tiles[site]

    def holds(self, site: Site) -> bool:
        return site in self._workers and self._workers[site].configured is not None

    def load(self, site: Site) -> None:
        if self._worker(site).configured is not None:
            return
        spec, timeout = replace(site.spec, policy=_PLAIN), self._options.load_timeout
        try:
            backend = self._ask(site, "load", timeout, spec=spec, binding=site.binding, options=self._options)
        except RunFailed as error:
            raise RunFailed(error.kind, str(error), while_loading=True) from None
        if backend != spec.numerics.backend and not self.warnings:
            self.warnings.append(
                f"The {spec.numerics.backend} back end cannot run here, so every figure is the far slower "
                f"{backend} back end's. Install what it lacks, and search again with a new out=."
            )
            logger.warning(self.warnings[0])
        self._workers[site].configured = (_PLAIN, "default")

    def run(self, setup: Setup, load: Load) -> Sample:
        self._configure(setup)
        watch = self._watch(setup.site)
        reply = self._ask(setup.site, "run", self._timeout(setup, load), load=load)
        if reply["draft_died"]:
            self._stop(setup.site)
            raise RunFailed("invalid", "The draft worker died or stalled, so the target decoded without it.")
        return replace(from_json(Sample, reply["sample"]), disturbance=watch())

    def timeline(self, setup: Setup, load: Load) -> list[TimelineSpan]:
        self._configure(setup)
        reply = self._ask(setup.site, "timeline", self._timeout(setup, load), load=load)
        spans = sorted((from_json(Span, each) for each in reply), key=lambda span: span.start)
        spans = [span for span in spans if span.name != "prefill"]
        return [
            TimelineSpan(
                each.track,
                each.name,
                each.start - spans[0].start,
                each.end - spans[0].start,
                each.name == "miss",
            )
            for each in spans
        ]

    def trace(self, site: Site, load: Load, outputs: Sequence[Sequence[int]]) -> list[DraftTrace]:
        """In the worker that was used last, or, if its engine leaves no room, in a fresh one."""
        spec = replace(site.spec, tiles=self._tile_set(site, "tuned"))
        job = {
            "spec": spec,
            "binding": site.binding,
            "options": self._options,
            "load": load,
            "answers": outputs,
        }
        try:
            reply = self._ask(next(reversed(self._workers), site), "trace", self._options.load_timeout, **job)
        except RunFailed as error:
            if error.kind != "out_of_memory":
                raise
            self.close()
            reply = self._ask(site, "trace", self._options.load_timeout, **job)
        return [from_json(DraftTrace, each) for each in reply]

    def margin(
        self, site: Site, load: Load, index: int, common: Sequence[int], rivals: Sequence[int]
    ) -> float:
        self.load(site)
        timeout = self._timeout(Setup(site, Strategy("ar"), 1), load)
        return float(self._ask(site, "margin", timeout, load=load, index=index, common=common, rivals=rivals))

    def fit_together(self, sites: Sequence[Site]) -> bool:
        used: Counter[str] = Counter()
        for site in sites:
            used.update(site.memory)
        return len(sites) < 2 or max(used.values(), default=0) <= 1

    def close(self) -> None:
        for site in list(self._workers):
            self._stop(site)

    def _watch(self, site: Site) -> Callable[[], str | None]:
        engines = sum(bool(set(site.gpus) & set(other.gpus)) for other in self._workers)
        return InterferenceMonitor(site.binding, site.gpus, engines).disturbance

    def _configure(self, setup: Setup) -> None:
        self.load(setup.site)
        worker, policy = self._workers[setup.site], Policy.always(setup.strategy)
        if worker.configured != (policy, setup.tiles):
            tiles = self._tile_set(setup.site, setup.tiles)
            self._ask(
                setup.site, "configure", self._patience + setup.site.load_seconds, policy=policy, tiles=tiles
            )
            worker.configured = (policy, setup.tiles)

    def _tile_set(self, site: Site, name: TileSet) -> Tiles:
        return self._tiles.get(site, TileFindings()).sets.get(name, Tiles())

    def _timeout(self, setup: Setup, load: Load) -> float:
        costs = Costs.roofline(setup.site)
        prefill = costs.target_pass(sum(map(len, load.prompts)))
        return self._patience + _SLACK * (prefill + load.max_tokens * costs.round_seconds(setup, 0.0))

    def _worker(self, site: Site) -> _Worker:
        worker = self._workers.pop(site, None)
        if worker and worker.process.death():  # while idle, so through no setup's fault
            worker.process.kill()
            worker = None
        while worker is None and not self.fit_together([*self._workers, site]):
            self._stop(next(iter(self._workers)))
        self._workers[site] = worker or _Worker(WorkerProcess(self.module, "trial worker"))
        return self._workers[site]

    def _ask(self, site: Site, name: str, timeout: float, /, **arguments: object) -> Any:
        process = self._worker(site).process
        try:
            process.send(0, json.dumps([name, to_json(arguments)]).encode(), timeout=timeout)
            return process.receive(timeout).json()
        except (EngineError, InputError) as error:
            kind = _failure_kind(error)
            self._stop(site)
            if name in ("tiles", "load") and isinstance(error, InputError):  # a bad file is bad everywhere
                raise
            raise RunFailed(kind, str(error)) from None

    def _stop(self, site: Site) -> None:
        """Its ranks and draft too, and waits for them, so that their memory is free for the next site."""
        process, children = self._workers.pop(site).process, []
        with suppress(psutil.Error):
            children = [] if process.death() else psutil.Process(process.pid).children(recursive=True)
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        process.kill()
        deadline = time.monotonic() + 10
        while any(map(_is_alive, children)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _failure_kind(error: Exception) -> FailureKind:
    if isinstance(error, OutOfMemory | WorkerKilled):
        return "out_of_memory"
    if isinstance(error, InputError):
        return "invalid"
    return "hung" if isinstance(error, LinkTimeout) else "crashed"
