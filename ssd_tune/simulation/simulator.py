"""The decode loop, with a clock in place of the models."""

import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ssd_runtime.errors import InputError
from ssd_runtime.requests.scheduled import Scheduled
from ssd_runtime.scheduling.scheduler import Scheduler, Step
from ssd_runtime.spec import Capacity
from ssd_runtime.speculation.draft_model.progress import DraftProgress
from ssd_runtime.validation import check_number
from ssd_tune.simulation.model import Server, Work
from ssd_tune.simulation.results import Run, Served
from ssd_tune.simulation.traffic import Request

_MOST_REPEATS = 32  # rounds that are priced at one context
_ROUNDING = 1e-9


def simulate(server: Server, requests: Sequence[Request], clients: int | None = None) -> Run:
    """Serves each request from its arrival. With `clients`, that many run at once, each as another ends."""
    if not requests:
        raise InputError("There are no requests to simulate.")
    if clients is not None:
        check_number("clients", clients, 1, whole=True)
    for request in requests:
        _check(request, server.capacity)
    return _Simulator(server, requests, clients).run()


def _check(request: Request, capacity: Capacity) -> None:
    if request.prompt < 1 or request.answer < 1 or not math.isfinite(request.arrival):
        raise InputError(f"A request needs a prompt, an answer and a finite arrival time, not {request[:3]}.")
    length, pool = request.prompt + request.answer, capacity.kv_slots
    if length > capacity.max_context:
        raise InputError(
            f"A request of {length} tokens exceeds max_context={capacity.max_context}.", "max_context"
        )
    if length - 1 > pool:
        raise InputError(f"A request of {length} tokens can never fit the KV pool of {pool}.", "kv_pages")


@dataclass(eq=False, slots=True)
class _Live(Scheduled):
    index: int
    request: Request
    arrival: float
    written: float = 0.0
    """Tokens of the answer. A round adds its mean, and the whole ones count."""
    first_token: float | None = None
    latest_token: float = 0.0
    longest_gap: float = 0.0

    @property
    def tokens_left(self) -> int:
        return self.request.prompt + self.request.answer - len(self.tokens)

    def page_key(self, index: int, page_size: int) -> Hashable:
        prefix = self.request.prefix
        return (index, prefix[index]) if index < len(prefix) else (index, None, self.index)

    def length_after(self, tokens: float) -> int:
        return self.request.prompt + min(self.request.answer, int(self.written + tokens + _ROUNDING))


class _Simulator:
    def __init__(self, server: Server, requests: Sequence[Request], clients: int | None) -> None:
        self._server, self._costs, self._requests, self._clients = server, server.costs, requests, clients
        capacity, order = server.capacity, range(len(requests))
        self._draft = DraftProgress(capacity, capacity.max_context, server.draft_worker, self._prefill_draft)
        self._scheduler = Scheduler(capacity, server.prefix_cache, self._draft.release)
        self._unsent = deque(order if clients else sorted(order, key=lambda index: requests[index].arrival))
        self._served: dict[int, Served] = {}
        self._now = self._draft_free = 0.0 if clients else requests[self._unsent[0]].arrival
        self._steps = self._draft_passes = 0
        self._has_late = False

    def run(self) -> Run:
        scheduler = self._scheduler
        while len(self._served) < len(self._requests):
            if not (scheduler.running or scheduler.waiting):
                self._now = max(self._now, self._next_arrival())
            # A client learns of its answer's end only after the engine has begun its next step.
            step = scheduler.schedule(self._server.policy) if self._clients and scheduler.running else None
            self._has_late = step is not None and self._next_arrival() <= self._now
            while (arrival := self._next_arrival()) <= self._now:
                request = self._requests[index := self._unsent.popleft()]
                scheduler.waiting.append(_Live(range(request.prompt), index, request, arrival))
            self._step(step or scheduler.schedule(self._server.policy))
        return Run([self._served[index] for index in range(len(self._requests))], self._steps)

    def _next_arrival(self) -> float:
        if not self._unsent:
            return math.inf
        if self._clients is None:
            return self._requests[self._unsent[0]].arrival
        in_flight = len(self._scheduler.running) + len(self._scheduler.waiting)
        return self._now if in_flight < self._clients else math.inf

    def _step(self, step: Step[_Live]) -> None:
        strategy, batch, speculating, chunks = step
        passes = self._draft_passes
        if speculating and strategy.uses_draft:
            speculating = self._draft.eligible(speculating, strategy)
            if speculating:
                self._now = max(self._now, self._draft_free)
        for chunk in chunks:
            self._draft.follow(chunk.request, chunk.end, strategy)
        context, spans = sum(len(each.tokens) for each in batch), tuple(chunk[1:3] for chunk in chunks)
        work = Work(strategy, len(batch), len(speculating), context, spans, sum(c.is_last for c in chunks))
        seconds = self._costs.step_seconds(work)
        yields = {each: self._costs.round_tokens(strategy, each.index) for each in speculating}
        steady = not chunks and passes == self._draft_passes and len(speculating) == len(step.with_room)
        repeats = self._repeats(step, yields, seconds) if steady and not self._has_late else 1

        first_end = self._now + seconds
        self._now += repeats * seconds
        self._steps += repeats
        for request in batch:
            self._write(request, repeats * yields.get(request, 1), first_end)
            # SD never runs its last drafted token.
            unwritten = int(yields.get(request, 0) > strategy.lookahead and not strategy.branches)
            self._draft.commit(request, unwritten if strategy.uses_draft and request in yields else None)
            self._report(request)
        for request, _, end, is_last in chunks:
            request.computed, request.decoding = end, is_last
            if is_last:
                self._write(request, 1, first_end)
            self._report(request)

    def _repeats(self, step: Step[_Live], yields: dict[_Live, float], seconds: float) -> int:
        """Returns how often a round runs before a request ends or arrives, and reserves their pages."""
        scheduler, capacity = self._scheduler, self._server.capacity
        rounds = min(
            (each.request.answer - each.written - _ROUNDING) / yields.get(each, 1) for each in step.batch
        )
        if len(step.batch) < capacity.max_batch and seconds > 0:
            rounds = min(rounds, (self._next_arrival() - self._now) / seconds)
        if (repeats := math.ceil(min(rounds, _MOST_REPEATS))) <= 1:
            return 1
        ahead = step.strategy.lookahead
        ends = {each: each.length_after((repeats - 1) * yields.get(each, 1)) + ahead for each in step.batch}
        missing = sum(max(0, capacity.pages_for(end) - len(each.block_table)) for each, end in ends.items())
        if missing > scheduler.free_pages or max(ends.values()) > capacity.max_context:
            return 1
        for request, end in ends.items():
            scheduler.reserve(request, end)
        return repeats

    def _write(self, request: _Live, tokens: float, first_end: float) -> None:
        """Adds the tokens of rounds, of which the first ended at `first_end` and the last ends now."""
        request.tokens = range(request.length_after(tokens))
        request.written += tokens
        request.computed = len(request.tokens) - 1
        if request.first_token is None:
            request.first_token = self._now
        else:
            request.longest_gap = max(request.longest_gap, first_end - request.latest_token)
        request.latest_token = self._now

    def _report(self, live: _Live) -> None:
        self._scheduler.publish(live)
        if live.first_token is not None and not live.tokens_left:
            self._scheduler.remove(live)
            counts = live.request.answer, live.cached_tokens, live.preemptions
            self._served[live.index] = Served(
                live.arrival, live.first_token, self._now, *counts, live.longest_gap
            )

    def _prefill_draft(self, request: _Live, start: int, end: int) -> bool:
        self._draft_passes += 1
        self._draft_free = max(self._draft_free, self._now) + self._costs.draft_prefill_seconds(start, end)
        if not self._server.draft_worker:
            self._now = self._draft_free
        return True
