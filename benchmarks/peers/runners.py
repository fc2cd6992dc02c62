"""An engine that can be timed, and paused so that it takes no processor time while another is."""

import json
import os
import re
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peers.stages import Batch, Kind
from benchmarks.peers.workers.protocol import Trace
from ssd_runtime import EngineError
from ssd_tune.measure.openai_client import RemoteServer

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "THP_MEM_ALLOC_ENABLE": "1"}
"""Asks malloc and torch for them. torch's switch alone would miss the weights that oneDNN packs."""
_REPOSITORY = Path(__file__).resolve().parents[2]
_SETTLE_SECONDS = 0.05


@dataclass(frozen=True)
class Run:
    """One batch. `seconds` runs from sending it to its last token; `decode_*` leave out each first token."""

    prompt_tokens: int
    tokens: int
    seconds: float
    decode_tokens: int
    decode_seconds: float
    texts: Sequence[str]

    def work(self, kind: Kind) -> tuple[int, float]:
        """Returns the tokens and the seconds that count in a stage."""
        if kind == "decode":
            return self.decode_tokens, self.decode_seconds
        return self.prompt_tokens if kind == "prefill" else self.tokens, self.seconds


class Child:
    """A process in a group of its own, so that the kernel hangs it up if we are killed while it is paused."""

    def __init__(
        self, command: Sequence[str], log: Path, environment: Mapping[str, str], piped: bool
    ) -> None:
        self.log = log
        log.parent.mkdir(exist_ok=True)
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else output,
                stderr=output,
                env={**os.environ, **environment},
                text=True,
                process_group=0,
            )

    def failure(self) -> EngineError:
        return EngineError(f"The process ended with status {self.process.wait()}; see logs/{self.log.name}.")

    def signal_all(self, action: str) -> None:
        """`action` is "suspend", "resume" or "kill"."""
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                root = psutil.Process(self.process.pid)
                for member in (root, *root.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        getattr(member, action)()


class Runner(ABC):
    version: str
    child: Child | None = None

    @abstractmethod
    def generate(self, prompts: Sequence[list[int]], max_tokens: int) -> Run:
        """Decodes all the prompts at once, greedily, and returns the timing."""

    def turn(self, prompts: Batch, max_tokens: int) -> Run:
        """Wakes, times one batch, and pauses. A short untimed request first undoes the pause's effects."""
        if self.child:
            self.child.signal_all("resume")
        self.generate([prompts[0][-1:]], 2)
        run = self.generate(prompts, max_tokens)
        self.pause()
        return run

    def huge_pages(self) -> float:
        """Returns their share of the main process's anonymous memory."""
        if not self.child:
            return 0.0
        text = Path(f"/proc/{self.child.process.pid}/smaps_rollup").read_text()
        kibibytes = dict(re.findall(r"(\w+):\s+(\d+) kB", text))
        return int(kibibytes["AnonHugePages"]) / int(kibibytes["Anonymous"])

    def pause(self) -> None:
        if self.child:
            time.sleep(_SETTLE_SECONDS)
            self.child.signal_all("suspend")

    def close(self) -> None:
        if self.child:
            self.child.signal_all("kill")
            self.child.process.wait()


class WorkerRunner(Runner):
    """One of `benchmarks.peers.workers`."""

    child: Child

    def __init__(
        self, python: str, worker: str, settings: Mapping[str, Any], log: Path, environment: Mapping[str, str]
    ) -> None:
        command = [python, "-P", "-m", f"benchmarks.peers.workers.{worker}", json.dumps(settings)]
        path = os.pathsep.join(filter(None, [str(_REPOSITORY), environment.get("PYTHONPATH")]))
        self.child = Child(command, log, {**environment, "PYTHONPATH": path}, piped=True)
        try:
            self.version = self._read()
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: Sequence[list[int]], max_tokens: int) -> Run:
        with suppress(BrokenPipeError):  # reading then reports why
            print(json.dumps([prompts, max_tokens]), file=self.child.process.stdin, flush=True)
        start, replies = self._read()
        traces = [Trace(**reply) for reply in replies]
        return Run(
            prompt_tokens=sum(map(len, prompts)),
            tokens=sum(sum(trace.counts) for trace in traces),
            seconds=max(trace.times[-1] for trace in traces) - start,
            decode_tokens=sum(sum(trace.counts[1:]) for trace in traces),
            decode_seconds=sum(trace.times[-1] - trace.times[0] for trace in traces),
            texts=[trace.text for trace in traces],
        )

    def _read(self) -> Any:
        if line := next(self.child.process.stdout or iter(()), ""):
            return json.loads(line)
        raise self.child.failure()


class ServerRunner(Runner):
    def __init__(self, server: RemoteServer, version: str, child: Child) -> None:
        self._server, self.version, self.child = server, version, child

    def generate(self, prompts: Sequence[list[int]], max_tokens: int) -> Run:
        measured = self._server.measure(prompts, max_tokens=max_tokens, concurrency=len(prompts))
        return Run(
            prompt_tokens=sum(map(len, prompts)),
            tokens=measured.tokens,
            seconds=measured.seconds,
            decode_tokens=sum(reply.decode_tokens for reply in measured.replies),
            decode_seconds=sum(reply.decode_seconds for reply in measured.replies),
            texts=[reply.text for reply in measured.replies],
        )
