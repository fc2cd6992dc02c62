"""The decode loop that AR, SD and SSD share. They differ only in what the proposer offers."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ssd_kernels.backend import NO_TOKEN
from ssd_runtime.errors import EngineError, GrammarFailed, NonfiniteLogits
from ssd_runtime.loop.drift import DriftMonitor
from ssd_runtime.outputs import Delta, Round
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.requests.outputs import token_logprobs
from ssd_runtime.requests.request import Request
from ssd_runtime.scheduling.scheduler import Chunk, Scheduler, Step
from ssd_runtime.speculation.proposer import NOTHING, Proposal, Proposer
from ssd_runtime.steps.constraints import Constraint
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.target import TargetRunner
from ssd_runtime.timeline import TimelineRecorder

log = logging.getLogger(__name__)
_PLAIN = Strategy("ar")
_COUNTS = (
    *("prompt_tokens", "cached_tokens", "generated_tokens", "steps", "rounds"),
    *("drafted", "accepted", "cache_lookups", "cache_hits"),
)


@dataclass
class DecodeLoop:
    target: TargetRunner
    proposer: Proposer
    scheduler: Scheduler[Request]
    policy: Policy
    timeline: TimelineRecorder
    drift: DriftMonitor
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_COUNTS, 0))
    _outbox: list[tuple[Request, Delta | EngineError]] = field(default_factory=list)
    _draft_prefill: int = 0

    def step(self) -> None:
        """Runs one pass of the target: a round for the requests that decode, and chunks of prompts."""
        step = self.scheduler.schedule(self.policy)
        if not step.batch and not step.chunks:
            return
        offered = self.proposer.propose(step.with_room, step.strategy) if step.with_room else {}
        for chunk in step.chunks:  # after the proposals, which would wait behind a worker's prefill
            self.proposer.prefill(chunk.request, chunk.end, step.strategy)
        # A prompt that ends here gets its first token as if from a round with no proposal.
        sampled = [*step.batch, *(chunk.request for chunk in step.chunks if chunk.is_last)]
        proposals = [offered.get(request, NOTHING) for request in sampled]
        samples = self._verify(step, sampled, proposals)
        if any(again := list(map(_runs_again, step.batch, proposals, samples))):
            proposals[: len(again)] = [
                NOTHING if alone else each for alone, each in zip(again, proposals, strict=False)
            ]
            samples = self._verify(step, sampled, proposals)

        paths = [each.accepted_path(chosen) for each, chosen in zip(proposals, samples, strict=True)]
        self.target.keep([path[-1] for path in paths])
        before, self._draft_prefill = self._draft_prefill, self.proposer.status().prefill_tokens
        prefill = sum(chunk.end - chunk.start for chunk in step.chunks), self._draft_prefill - before
        if step.batch:
            self._end_round(step, proposals, samples, paths, prefill)
        if step.chunks:
            self._end_chunks(step, samples[len(step.batch) :], prefill)

    def _verify(
        self, step: Step[Request], sampled: Sequence[Request], proposals: Sequence[Proposal]
    ) -> list[list[int]]:
        speculating, strategy = any(proposal.tokens for proposal in proposals), step.strategy
        segments = [
            Segment(
                [each.tokens[-1], *proposal.tokens], len(each.tokens) - 1, each.block_table, each.settings
            )
            for each, proposal in zip(sampled, proposals, strict=True)
        ]
        prompts = [each.request.segment(each.start, each.end - each.is_last) for each in step.chunks]
        q = {index: each.q for index, each in enumerate(proposals) if each.tokens and each.q is not None}
        trees = {index: each.tree for index, each in enumerate(proposals) if each.tree and strategy.is_tree}
        name = "prefill" if prompts else "verify" if speculating else "decode"
        notes = {} if self.timeline.spans is None else _span_notes(step, proposals, self.policy)
        with self.timeline.span("target", name, **notes):
            constraints, used = _constraints(sampled, proposals), strategy if speculating else _PLAIN
            return self.target.verify(segments, used, q, trees, constraints, prompts)

    def _end_round(
        self,
        step: Step[Request],
        proposals: Sequence[Proposal],
        samples: Sequence[Sequence[int]],
        paths: Sequence[Sequence[int]],
        prefill: tuple[int, int],
    ) -> None:
        now, load = time.perf_counter(), len(self.scheduler.running) + len(self.scheduler.waiting)
        rounds = []
        for index, request in enumerate(step.batch):
            proposal, chosen, path = proposals[index], samples[index], paths[index]
            if error := _error(request, NO_TOKEN not in chosen):
                self._fail(request, error)
                continue
            accepted = [proposal.tokens[node - 1] for node in path[1:]]
            kept = self._append(request, [*accepted, chosen[path[-1]]], self._logits(request, index, path))
            if kept > len(accepted):
                counts = len(proposal.tokens), len(accepted), proposal.hit, proposal.goes_on_after(path[-1])
            else:  # nothing counts past the output's end
                counts = kept, kept, proposal.hit, False
            rounds.append(Round(now, kept, *counts, proposal.copied, *prefill))
            request.output.rounds.append(rounds[-1])
            request.computed += kept
            self.proposer.commit(request, step.strategy, proposal, path[:kept])
            self._report(request)
        self._tally(rounds, load)

    def _end_chunks(
        self, step: Step[Request], samples: Sequence[Sequence[int]], prefill: tuple[int, int]
    ) -> None:
        """Takes the first token of each prompt that has ended. Only the last chunk can have none."""
        chunks, first = step.chunks, len(step.batch)
        logits = [self._logits(chunks[n].request, first + n, [0]) for n in range(len(samples))]
        scored = [self._score_prompt(n, chunk) for n, chunk in enumerate(chunks)]  # overwrites the logits
        now = time.perf_counter()
        for index, (request, _, end, is_last) in enumerate(chunks):
            request.computed = end
            if error := _error(request, scored[index] and not (is_last and NO_TOKEN in samples[index])):
                self._fail(request, error)
            elif not is_last:
                self.scheduler.publish(request)
            else:
                request.decoding = True
                self._append(request, samples[index], logits[index])
                if request.output.first_token_time is None:
                    request.output.first_token_time = now
                    self.counts["prompt_tokens"] += end
                    self.counts["cached_tokens"] += request.cached_tokens
                else:  # it was preempted
                    request.output.rounds.append(Round(now, 1, 0, 0, None, None, False, *prefill))
                self._report(request)

    def _score_prompt(self, index: int, chunk: Chunk[Request]) -> bool:
        """Adds the prompt's logprobs that this chunk gives, if asked for. Returns whether they are finite."""
        output = chunk.request.output
        scored, alternatives = output.prompt_logprobs, output.prompt_alternatives
        if scored is None or alternatives is None or output.length:
            return True
        tokens = chunk.request.tokens[len(scored) : chunk.end + 1]
        more = self.target.score(index, len(scored) - 1 - chunk.start, tokens, alternatives)
        scored += more or ()
        return more is not None

    def _logits(self, request: Request, index: int, rows: Sequence[int]) -> NDArray[np.float32] | None:
        return None if request.output.alternatives is None else self.target.logits(index, rows)

    def cancel(self, request: Request) -> None:
        if self.scheduler.remove(request):
            request.output.finish("cancelled")
            self._post(request)

    def fail_all(self, error: EngineError) -> None:
        for request in [*self.scheduler.running, *self.scheduler.waiting]:
            self._fail(request, error)

    def deliver(self) -> None:
        """Hands each caller the deltas and errors that have come since the last call."""
        while self._outbox:
            events, self._outbox = self._outbox, []
            for request, event in events:
                try:
                    request.deliver(event)
                except BaseException as error:  # sys.exit() there would end the engine's thread
                    log.warning("A request is dropped because its receiver raised %r.", error)
                    self.scheduler.remove(request)

    def _append(self, request: Request, tokens: Sequence[int], logits: NDArray[np.float32] | None) -> int:
        """Appends tokens until the output ends, and returns how many were kept."""
        output, alternatives = request.output, request.output.alternatives or 0
        kept = 0
        while kept < len(tokens) and output.finish_reason is None:
            token = tokens[kept]
            logprobs = None if logits is None else token_logprobs(logits[kept], token, alternatives)
            output.push(token, logprobs)
            request.tokens.append(token)
            if request.grammar:
                request.grammar.commit(token)
            kept += 1
        self.counts["generated_tokens"] += kept
        return kept

    def _fail(self, request: Request, error: EngineError) -> None:
        self.scheduler.remove(request)
        self._outbox.append((request, error))

    def _report(self, request: Request) -> None:
        self.scheduler.publish(request)
        if request.output.finish_reason:
            self.scheduler.remove(request)
        self._post(request)

    def _post(self, request: Request) -> None:
        output = request.output
        result = output.result(request.tokens, request.arrival, request.cached_tokens, request.preemptions)
        self._outbox.append((request, output.take_delta(result)))

    def _tally(self, rounds: Sequence[Round], load: int) -> None:
        counts, accepted, rejections = self.counts, 0, 0
        for each in rounds:
            accepted += each.accepted
            counts["drafted"] += each.drafted
            rejections += bool(each.rejected)
            if each.hit is not None:
                counts["cache_lookups"] += 1
            if each.hit:
                counts["cache_hits"] += 1
        counts["steps"] += 1
        counts["rounds"] += len(rounds)
        counts["accepted"] += accepted
        self.drift.observe(load, accepted, rejections)


def _span_notes(step: Step[Request], proposals: Sequence[Proposal], policy: Policy) -> dict[str, int]:
    """Returns the work of the target's pass, as `Span` describes it."""
    sizes = [len(each.tokens) for each in proposals[: len(step.batch)]]
    notes = {"requests": len(sizes), "rows": len(sizes) + sum(sizes), "proposals": sum(map(bool, sizes))}
    if tokens := sum(end - start for _, start, end, _ in step.chunks):
        positions = sum((end - start) * (start + end) // 2 for _, start, end, _ in step.chunks)
        notes |= {"tokens": tokens, "position": positions // tokens}
    return notes | {"entry": policy.entry_of(step.strategy)}


def _constraints(batch: Sequence[Request], proposals: Sequence[Proposal]) -> dict[int, Constraint]:
    constraints = {}
    for index, (request, proposal) in enumerate(zip(batch, proposals, strict=True)):
        if (grammar := request.active_grammar) or request.biases:
            masks = partial(grammar.write_masks, proposal.tokens, proposal.parents) if grammar else None
            constraints[index] = Constraint(request.biases, masks)
    return constraints


def _runs_again(request: Request, proposal: Proposal, chosen: Sequence[int]) -> bool:
    """Tells whether to verify again with no proposal, since a drafted token may have spoilt the round.

    Its NaN can reach the rows before it, and it can take a grammar past a limit. Under `rejection`, dropping
    the proposal would bias the output, so there the request fails.
    """
    grammar = request.grammar
    return proposal.q is None and ((grammar is not None and grammar.recover()) or NO_TOKEN in chosen)


def _error(request: Request, finite: bool) -> EngineError | None:
    """Returns why the latest pass gave this request no tokens, if it gave none."""
    if not finite:
        return NonfiniteLogits(
            f"The target's logits hold NaN or infinity after {len(request.tokens)} tokens of this request. "
            "Its weights may be damaged, or may overflow fp16: check the model's files, or run it in bf16."
        )
    if request.grammar and (cause := request.grammar.error):
        return GrammarFailed(
            f"The schema or grammar failed after {request.output.length} tokens: {cause}. Simplify it."
        )
    return None
