"""The engine's end of the draft worker. A worker that dies or stalls is replaced in the background."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

from ssd_runtime.errors import EngineError, InputError
from ssd_runtime.placement import Device
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import EngineSpec, Options, Tiles
from ssd_runtime.speculation.draft_model.wire import DraftMessage, Query, decode_proposal, encode_query
from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.sizes import draft_sizes
from ssd_runtime.timeline import Span
from ssd_runtime.workers.link import LinkError, Message
from ssd_runtime.workers.messages import encode_json, from_json
from ssd_runtime.workers.process import WorkerProcess
from ssd_runtime.workers.shared_memory import SharedMatrix, anonymous_file

log = logging.getLogger(__name__)
_WORKER = "ssd_runtime.speculation.draft_model.worker"
_LONGEST_PAUSE = 60.0  # seconds between restarts of a worker that keeps failing


class RemoteDraft:
    _shared_q: SharedMatrix
    """The live worker's q. It is written only while `draft` waits, after the last verify has copied it."""

    def __init__(self, spec: EngineSpec, device: Device, options: Options) -> None:
        """Starts the worker, which loads while the caller does. Call `await_ready` next."""
        self._spec, self._device, self._options = spec, device, options
        self._sizes = draft_sizes(spec.policy, spec.capacity)  # the largest so far, for the next worker
        self.ready, self.restarts = False, 0
        self._pause = 0.0
        self._worker: WorkerProcess | None = None
        self._start()

    @property
    def pid(self) -> int | None:
        return worker.pid if (worker := self._worker) else None

    def await_ready(self) -> None:
        try:
            self._become_ready(self._expect(DraftMessage.READY, self._options.load_timeout))
        except LinkError as error:
            raise EngineError(f'{error} Check its memory and device, or load with mode="ar".') from None

    def poll(self) -> None:
        """Notices a death or a finished restart, without waiting."""
        with self._restarting_on_error():
            if self._worker is None and time.monotonic() >= self._since + self._pause:
                self._start()
            while self._worker and self._worker.link.readable():
                if (message := self._worker.receive(self._options.draft_timeout)).kind == DraftMessage.READY:
                    self._become_ready(message)
                    log.warning("The draft worker is back (pid %d). Speculation resumes.", self._worker.pid)
            loading = self._worker is not None and not self.ready
            if loading and time.monotonic() > self._since + self._options.load_timeout:
                raise EngineError("The draft worker did not finish loading.")

    def configure(self, policy: Policy, tiles: Tiles) -> None:
        """Starts the change, which the worker makes meanwhile. Call `await_configured` next."""
        self._spec = replace(self._spec, policy=policy, tiles=tiles)
        self._sizes = self._sizes.covering(draft_sizes(policy, self._spec.capacity))
        self.poll()
        if self.ready:
            self._send(DraftMessage.CONFIGURE, encode_json([policy, tiles]))
        else:
            self.close()
            self._start()

    def await_configured(self) -> None:
        try:
            self.await_ready()
        except (EngineError, InputError, OSError):
            self._discard()
            raise

    def prefill(self, segment: Segment) -> None:
        """Sends the segment for the worker to write its KV, and returns before that is done."""
        with self._restarting_on_error():
            self._send(DraftMessage.PREFILL, segment.to_bytes())

    def draft(self, queries: Sequence[Query], strategy: Strategy) -> Sequence[Proposal] | None:
        """Returns a proposal for each query, or None if the worker failed."""
        entry = self._spec.policy.entry_of(strategy)
        with self._restarting_on_error():
            self._send(DraftMessage.DRAFT, b"%d" % entry, *chain.from_iterable(map(encode_query, queries)))
            parts = self._expect(DraftMessage.PROPOSALS, self._options.draft_timeout).parts
            return [decode_proposal(part, self._shared_q.values) for part in parts]
        return None

    def record(self, on: bool) -> list[Span]:
        """Starts or stops the worker's timeline, and returns the spans that it held."""
        with self._restarting_on_error():
            if self.ready:
                self._send(DraftMessage.RECORD, encode_json(on))
                spans = self._expect(DraftMessage.RECORD, self._options.draft_timeout).json()
                return [from_json(Span, span) for span in spans]
        return []

    def close(self) -> None:
        worker, self._worker, self.ready = self._worker, None, False
        if worker:
            worker.kill()
            self._shared_q.close()

    def _start(self) -> None:
        self._since = time.monotonic()
        cores = self._device.pinned_cores
        descriptor = anonymous_file()  # a new one, since a worker that is stuck in a driver outlives its kill
        try:
            self._worker = WorkerProcess(_WORKER, "draft worker", cores, descriptors=[descriptor])
        except BaseException:
            os.close(descriptor)
            raise
        self._shared_q = SharedMatrix(descriptor, pin=self._spec.placement.target == "gpu")
        start = encode_json([self._spec, self._device, self._options, self._sizes, descriptor])
        self._worker.send(DraftMessage.LOAD, start, timeout=self._options.load_timeout)

    def _become_ready(self, message: Message) -> None:
        self._shared_q.resize(*message.json())
        self.ready = True

    def _live_worker(self) -> WorkerProcess:
        if self._worker is None:
            raise EngineError("The draft worker is not running.")
        return self._worker

    def _send(self, kind: DraftMessage, *parts: bytes) -> None:
        self._live_worker().send(kind, *parts, timeout=self._options.draft_timeout)

    def _expect(self, kind: DraftMessage, timeout: float) -> Message:
        while (message := self._live_worker().receive(timeout)).kind != kind:
            pass  # progress reports, which show that it is alive
        return message

    @contextmanager
    def _restarting_on_error(self) -> Iterator[None]:
        try:
            yield
        except (EngineError, InputError, OSError) as error:
            log.warning("%s Requests go on without the draft while it restarts.", error)
            self._discard()

    def _discard(self) -> None:
        """Kills the worker. `poll` starts the next, after a pause that grows while workers keep failing."""
        short_lived = self.restarts and time.monotonic() - self._since < _LONGEST_PAUSE + self._pause
        self._pause = min(2 * self._pause + 0.5, _LONGEST_PAUSE) if short_lived else 0.0
        self._since = time.monotonic()
        self.restarts += 1
        self.close()
