"""Runs the stages in processes of their own, so that a device fault or a hang costs one process alone."""

import json
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from queue import SimpleQueue
from selectors import EVENT_READ, DefaultSelector
from subprocess import PIPE, TimeoutExpired
from typing import IO, TYPE_CHECKING, NamedTuple, cast

from ssd_runtime.validation import check_choice
from ssd_runtime.workers.child import kill_child, start_child
from ssd_tune.selftest.result import SelftestResult, last_lines
from ssd_tune.selftest.stages import STAGES, TURN_SECONDS

if TYPE_CHECKING:
    from ssd_tune.selftest.scope import Scope

TIME_LIMIT = 460.0
_POLL_SECONDS = 0.2
_ENDS = "runs to its end"


class _Job(NamedTuple):
    """One process, which runs every `shares`-th part of a stage."""

    stage: str
    device: str
    share: int
    shares: int


def run_selftest(
    device: str = "cuda:0",
    *,
    stages: Sequence[str] = (),
    on_result: Callable[[SelftestResult], None] = lambda _: None,
    time_limit: float = TIME_LIMIT,
) -> list[SelftestResult]:
    """Runs `stages`, by default all, and calls `on_result` in this thread as each result arrives.

    A missing device raises InputError; a failed check never raises.
    """
    start, results, scope = time.monotonic(), [], checked_scope(device, stages)
    turns: dict[int, list[_Job]] = {}
    for name, each in STAGES.items():
        if name in stages or not stages:
            shares = each.processes if scope.on_gpu else 1
            turns.setdefault(each.turn, []).extend(_Job(name, scope.device, n, shares) for n in range(shares))

    for turn, jobs in turns.items():
        reserved = sum(TURN_SECONDS[later] for later in turns if later > turn) / sum(TURN_SECONDS)
        at_once = 1 if STAGES[jobs[0].stage].timed else scope.most_processes()
        with closing(_run_turn(jobs, at_once, start + time_limit * (1 - reserved))) as found:
            for result in found:
                results.append(result)
                on_result(result)
    return results


def checked_scope(device: str, stages: Sequence[str]) -> "Scope":
    for stage in stages:
        check_choice("stages", stage, tuple(STAGES))
    from ssd_tune.selftest.scope import scope_for  # imports torch

    scope = scope_for(device)
    scope.require_device()
    return scope


def _run_turn(jobs: Sequence[_Job], at_once: int, deadline: float) -> Generator[SelftestResult, None, None]:
    events: SimpleQueue[SelftestResult | Future[None]] = SimpleQueue()
    stopped = threading.Event()

    def run(job: _Job) -> None:
        for result in _run_job(job, lambda: stopped.is_set() or time.monotonic() > deadline):
            events.put(result)

    with ThreadPoolExecutor(at_once) as pool:
        try:
            for job in jobs:
                pool.submit(run, job).add_done_callback(events.put)
            for _ in jobs:
                while isinstance(event := events.get(), SelftestResult):
                    yield event
                event.result()
        finally:
            stopped.set()


def _run_job(job: _Job, must_stop: Callable[[], bool]) -> Iterator[SelftestResult]:
    start, module = time.monotonic(), "ssd_tune.selftest.worker"
    late = f"out of time. Compiled kernels are kept: try stages={job.stage} alone."
    if must_stop():
        yield SelftestResult(job.stage, _ENDS, "fail", late)
        return
    with tempfile.TemporaryFile() as errors:
        process = start_child(module, *map(str, job), stdout=PIPE, stderr=errors, bufsize=0)
        try:
            with cast(IO[bytes], process.stdout) as output:
                for line in _lines(output, must_stop):
                    yield SelftestResult(job.stage, *json.loads(line))
            status = process.wait(10)
            failure = f"its process ended with status {status}." if status else None
        except (TimeoutError, TimeoutExpired):
            failure = late
        finally:
            kill_child(process)  # the workers that it started end when they see it gone
            with suppress(TimeoutExpired):  # stuck in a driver
                process.wait(5)
        if failure:
            errors.seek(0)
            detail = f"{failure}\n{last_lines(errors.read())}".strip()
            yield SelftestResult(job.stage, _ENDS, "fail", detail, time.monotonic() - start)


def _lines(pipe: IO[bytes], must_stop: Callable[[], bool]) -> Iterator[bytes]:
    """Yields each whole line of an unbuffered pipe as it arrives. Raises TimeoutError once it must stop."""
    pending = b""
    with DefaultSelector() as selector:
        selector.register(pipe, EVENT_READ)
        while not must_stop():
            if selector.select(_POLL_SECONDS):
                if not (data := pipe.read(1 << 16)):
                    return
                *lines, pending = (pending + data).split(b"\n")
                yield from lines
    raise TimeoutError
