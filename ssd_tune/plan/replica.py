"""One engine as the simulator runs it: its batch, KV pool and policy, and the time of each step."""

from dataclasses import dataclass, replace
from functools import cache

from ssd_runtime.hardware.binding import assign
from ssd_runtime.hardware.memory import memory_needs
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.policy import MAX_DRAFT_LENGTH, Policy, PolicyEntry, Strategy
from ssd_runtime.steps.sizes import bucket
from ssd_tune.plan.figures import Figures
from ssd_tune.plan.lengths import Lengths
from ssd_tune.plan.planner import Option, Plan, replicas_in, residents
from ssd_tune.plan.roofline import DRAFT_LENGTHS, ModelTimer, Roofline, best_chains, timers
from ssd_tune.simulation import Server, Work


class StepCosts:
    def __init__(self, rounds: Roofline) -> None:
        self._target, self._draft = rounds.verifier, rounds.drafter
        self._target_rows, self._draft_rows = (
            cache(self._target.rows_seconds),
            cache(self._draft.rows_seconds),
        )
        self._parts = cache(lambda strategy, *traffic: rounds.at(*traffic).round_parts(strategy))
        self._tokens = [rounds.tokens(length) for length in range(MAX_DRAFT_LENGTH + 1)]

    def step_seconds(self, work: Work) -> float:
        rows = work.batch + work.speculating * work.strategy.most_drafted
        seconds = self._target_rows(rows + work.prefill_tokens, rows + work.first_tokens)
        if work.batch:
            seconds += self._target.attention_seconds(
                work.batch, rows / work.batch, work.context / work.batch
            )
        seconds += sum(_prompt_attention(self._target, start, end) for start, end in work.chunks)
        if not work.speculating:
            return seconds
        parts = self._parts(work.strategy, work.speculating, bucket(work.context // work.batch, work.context))
        return float(max(seconds, parts.branches) + parts.drafting)

    def draft_prefill_seconds(self, start: int, end: int) -> float:
        return self._draft_rows(end - start, 0) + _prompt_attention(self._draft, start, end)

    def round_tokens(self, strategy: Strategy, request: int) -> float:
        return self._tokens[strategy.draft_length]


def _prompt_attention(timer: ModelTimer, start: int, end: int) -> float:
    return timer.attention_seconds(1, end - start, (start + end) / 2)


@dataclass(frozen=True, eq=False)
class Replica:
    option: Option
    server: Server
    per_machine: int
    least_seconds: float
    """Of a full server's time, the least that a mean request takes: to read its prompt, or to answer."""

    @classmethod
    def on(
        cls,
        option: Option,
        plan: Plan,
        models: tuple[ModelConfig, ModelConfig | None],
        figures: Figures,
        lengths: Lengths,
        max_batch: int,
    ) -> "Replica | None":
        """Returns the engine with the largest batch that its pool holds, or None if it is of no use."""
        placement, size = option.placement, lengths.page_size
        target, draft = residents(*models, placement)
        assignment = assign(placement, plan.machine)
        verifier, drafter = timers(assignment, target, draft, plan.demand.traffic, figures)
        if verifier is None:
            return None
        rounds = Roofline(verifier, drafter or verifier)

        @cache
        def best(batch: int) -> tuple[Strategy, float]:
            at = rounds.at(batch, lengths.context)
            chains = best_chains(at.verifier, drafter and at.drafter, placement.draft_is_worker)
            return max(chains.values(), key=lambda each: each.speed)

        batch = max_batch
        while batch:
            entries = {2**n: best(2**n)[0] for n in range(batch.bit_length())}
            changes = (PolicyEntry(n, each) for n, each in entries.items() if each != entries.get(n // 2))
            policy, capacity = (
                Policy(tuple(changes)),
                replace(option.capacity, max_batch=batch, page_size=size),
            )
            needs = memory_needs(target, draft, placement, capacity, policy)
            assignment = assign(placement, plan.machine, needs)
            wanted = max(
                needs.least_pages, batch * (capacity.pages_for(lengths.longest + DRAFT_LENGTHS[-1]) + 1)
            )
            pages = min(wanted, assignment.pages(needs))
            held = lengths.held_in(pages * size) if pages >= needs.least_pages else 0
            if held >= batch:
                break
            batch = max(held, batch // 2)  # a smaller batch has smaller buffers, and so a larger pool
        else:
            return None
        if drafter and set(policy.modes) == {"ar"}:  # the placement with no draft is as fast
            return None
        chunk = capacity.prefill_chunk
        reading = (lengths.prompt - lengths.shared) * verifier.rows_seconds(chunk, 0) / chunk
        answering = (lengths.answer - 1) / best(batch)[1]
        server = Server(
            replace(capacity, kv_pages=pages), policy, StepCosts(rounds), placement.draft_is_worker
        )
        return cls(option, server, replicas_in(assignment, needs, pages), max(reading, answering))
