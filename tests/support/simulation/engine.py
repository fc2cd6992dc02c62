"""One loaded engine: the runtime's decode loop, prefix cache and captured steps, as times alone."""

import math
from collections import deque
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean

import numpy as np

from ssd_runtime.outputs import Output, Round, Stats
from ssd_runtime.steps.sizes import buckets
from ssd_tune.measure.steps import TimedStep

from .rounds import Outcomes
from .text import Answer
from .varying import UNASKED, State, Work, next_rounds, work_of


@dataclass(eq=False)
class _Request:
    prompt: list
    answer: Answer
    length: int
    arrival: float
    cached: int | None = None
    computed: int = 0
    tokens: int = 0
    first_token_time: float | None = None
    hit: bool | None = None
    rounds: list = field(default_factory=list)
    state: tuple = tuple(each.item() for each in State.first(1))


class _PrefixCache:
    """Holds whole pages, and drops the least recently used."""

    def __init__(self, capacity):
        self._capacity, self.pages = capacity, {}

    def _keys(self, tokens):
        key, size = 0, self._capacity.page_size
        return [key := hash((key, *tokens[end - size : end])) for end in range(size, len(tokens) + 1, size)]

    def held(self, prompt):
        """The last token is always computed."""
        keys = self._keys(prompt[:-1])
        pages = next((at for at, key in enumerate(keys) if key not in self.pages), len(keys))
        return pages * self._capacity.page_size

    def add(self, tokens):
        for key in reversed(self._keys(tokens)):
            self.pages[key] = self.pages.pop(key, None)
        while len(self.pages) > self._capacity.kv_pages:
            del self.pages[next(iter(self.pages))]


class SimulatedEngine:
    """`clock` has `now()`, `conditions()` and `spend(seconds)`."""

    def __init__(self, capacity, clock):
        self._capacity, self._clock = capacity, clock
        self._target_pages, self._draft_pages = _PrefixCache(capacity), _PrefixCache(capacity)
        self._captured = {("prefill", "{}", "{}")}

    def capture_seconds(self, strategy, tiles, overheads):
        """Returns the time to capture the steps that this engine has not seen."""
        tables = str(tiles.target), str(tiles.draft)
        steps = {("prefill", *tables): overheads.capture_prefill}
        if strategy.varies:
            steps |= self._packed(
                strategy.most_drafted + 1, overheads.capture_target, strategy.is_tree, tables[0]
            )
        else:
            steps["target", strategy.lookahead, tables[0]] = overheads.capture_target
        if strategy.is_grown:  # a step is one pass, and a fixed chain's has several
            width = max(2, strategy.tree_nodes, strategy.branch_rows)
            steps |= self._packed(width, overheads.capture_draft / 4, "draft", tables[1])
        elif strategy.uses_draft:
            sharpness = strategy.sharpness if strategy.branches and strategy.fan_out == "adaptive" else None
            steps["draft", strategy.lookahead, strategy.branches, sharpness, tables[1]] = (
                overheads.capture_draft
            )
        new = steps.keys() - self._captured
        self._captured |= new
        return math.fsum(steps[each] for each in new)

    def _packed(self, width, seconds, *name):
        """Returns a step for each count of rows. `seconds` is for as many as there are batch sizes."""
        batch = self._capacity.max_batch
        each = seconds / len(buckets(batch, batch))
        return {(*name, min(width, rows), rows): each for rows in buckets(batch * width, batch * width)}

    def run(self, policy, capacity, timer, draft, load):
        """Returns the outputs of the requests that started. One that was cut short may have no token."""
        clock, requests, waiting, running, overrun = self._clock, [], deque(), [], 0.0
        deadline, strategy = math.inf if load.seconds is None else clock.now() + load.seconds, policy.at(1)
        outcomes = cache(lambda each: draft if each.varies else Outcomes(draft, each))
        if load.cold:
            self._target_pages.pages.clear()
            self._draft_pages.pages.clear()
        for prefix in load.cached:
            self._publish(list(prefix), strategy)
        due = deque(clock.now() + each for each in load.times)
        self._behind = 0.0  # a draft on the target's devices reads each chunk in the next step
        self.steps, self._draft_chunks = [], []
        while clock.now() < deadline:
            if due and not (waiting or running):
                clock.clock = max(clock.now(), min(due[0], deadline))
            while len(requests) < len(load.prompts) and (
                due[0] <= clock.now() if due else len(waiting) + len(running) < load.concurrency
            ):
                prompt, answer = list(load.prompts[len(requests)]), Answer.to(load, len(requests))
                length = min(answer.length(load), load.length(len(requests)))
                requests.append(_Request(prompt, answer, length, due.popleft() if due else clock.now()))
                waiting.append(requests[-1])
            if not waiting and not running:
                break
            is_late = running and not load.times and waiting and waiting[0].arrival == clock.now()
            strategy = policy.at(min(len(waiting) + len(running), capacity.max_batch))
            decode = self._decode_varying if strategy.varies else self._decode
            beside = len(running) * (strategy.most_drafted + 1)  # rows that share the pass with the prompts
            allowance, joining = 0 if is_late else capacity.prompt_room(beside), []  # it missed this step
            behind, self._behind = self._behind, 0.0
            began, chunks, draft_chunks, self._draft_chunks = clock.now(), [], self._draft_chunks, []
            if behind:
                clock.spend(behind)
            while allowance and waiting and len(running) + len(joining) < capacity.max_batch:
                request = waiting[0]
                if request.cached is None:
                    request.cached = request.computed = self._target_pages.held(request.prompt)
                rows = min(allowance, len(request.prompt) - request.computed)
                chunks += range(request.computed, request.computed + rows)
                self._prefill(request, rows, beside, strategy, timer, overrun)
                allowance, beside, overrun = allowance - rows, beside + rows, 0.0
                joining += [waiting.popleft()] if request.tokens else []
            if running:
                overrun = decode(running, strategy, timer, outcomes(strategy), overrun)
            entry = [each.strategy for each in policy.entries].index(strategy)
            work = len(running), len(running) * bool(strategy.lookahead), len(chunks), len(draft_chunks)
            positions = (fmean(each or [0]) for each in (chunks, draft_chunks))
            self.steps.append(TimedStep(clock.now() - began, entry, *work, *positions))
            for each in running if behind else ():
                each.rounds[-1] = replace(each.rounds[-1], draft_prefill_tokens=1)
            for each in joining:
                each.first_token_time, overrun = clock.now(), 0.0  # its prompt hid the branches
            running = [each for each in (*running, *joining) if each.tokens < each.length]
            if load.rounds and min(len(each.rounds) for each in requests) >= load.rounds:
                break
        return [self._finish(each, strategy, load) for each in requests]

    def _prefill(self, request, rows, beside, strategy, timer, overrun):
        conditions, end = self._clock.conditions(), request.computed + rows
        target, draft = timer.target(beside + rows, end, conditions), 0.0
        target = (
            max(0.0, target - timer.target(beside, 0, conditions))
            if beside
            else target + timer.timing.host_seconds
        )
        if strategy.uses_draft:  # it also catches up on pages that plain decoding left in the cache
            is_first = request.computed == request.cached
            start = (
                min(request.cached, self._draft_pages.held(request.prompt)) if is_first else request.computed
            )
            draft = overrun + timer.draft(end - start, end, conditions)
            self._draft_chunks += range(start, end)
        self._clock.spend(max(target, draft) if timer.draft_is_worker else target)
        self._behind += 0.0 if timer.draft_is_worker else draft
        request.computed = end
        if end == len(request.prompt):
            request.tokens = 1
            self._publish(request.prompt, strategy)

    def _decode(self, batch, strategy, timer, outcomes, overrun):
        """Runs one round, and returns how long the draft's branches go on after it."""
        conditions, length, has_ngram = (
            self._clock.conditions(),
            strategy.lookahead,
            strategy.fallback == "ngram",
        )
        context = sum(len(each.prompt) + each.tokens for each in batch) / len(batch)
        drafted = sum(each.hit is None or not (each.hit or has_ngram) for each in batch)
        seconds, next_overrun = timer.verifying(strategy, len(batch), context, conditions)
        self._clock.spend(overrun + timer.drafting(strategy, drafted, context, conditions) + seconds)
        now = self._clock.now()
        for each in batch:
            accepted, hit = 0, False
            if length:
                position, by_ngram = each.answer.start + each.tokens, has_ngram and each.hit is False
                accepted, hit = outcomes.of(each.answer.text, position, by_ngram)
                accepted = int(accepted)
            kept = min(accepted + 1, each.length - each.tokens)
            each.rounds.append(
                Round(now, kept, length if kept > accepted else kept, min(accepted, kept), each.hit)
            )
            each.tokens, each.hit = each.tokens + kept, bool(hit) if strategy.branches else None
        return next_overrun

    def _decode_varying(self, batch, strategy, timer, draft, overrun):
        texts, positions = np.array([(each.answer.text, each.answer.start + each.tokens) for each in batch]).T
        state = State(*map(np.array, zip(*(each.state for each in batch), strict=True)))
        rounds, state = next_rounds(draft, strategy, texts, positions, state)
        context = sum(len(each.prompt) + each.tokens for each in batch) / len(batch)
        work = Work(*work_of(rounds).tolist())
        seconds, next_overrun = timer.varying(strategy, work, len(batch), context, self._clock.conditions())
        self._clock.spend(overrun + seconds)
        for index, each in enumerate(batch):
            accepted, rejected, hit, size, copied = (field[index].item() for field in rounds[:5])
            kept, hit = min(accepted + 1, each.length - each.tokens), None if hit == UNASKED else bool(hit)
            counts = (size, accepted, hit, rejected) if kept > accepted else (kept, kept, hit, False)
            each.rounds.append(Round(self._clock.now(), kept, *counts, copied))
            each.tokens, each.state = each.tokens + kept, tuple(field[index] for field in state)
        return next_overrun

    def _publish(self, tokens, strategy):
        self._target_pages.add(tokens)
        if strategy.uses_draft:
            self._draft_pages.add(tokens)

    def _finish(self, request, strategy, load):
        token_ids = request.answer.token_ids(request.tokens)
        self._publish(request.prompt[: request.computed] + token_ids[:-1], strategy)
        ending = "length" if request.length == load.max_tokens else "stop"
        stats = Stats(request.arrival, request.first_token_time, tuple(request.rounds), request.cached or 0)
        return Output(
            "", token_ids, ending if request.tokens == request.length else "cancelled", request.prompt, stats
        )
