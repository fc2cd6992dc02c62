"""The trace pass: the target answers prompts, and each draft ranks those answers. Later passes add to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from statistics import fmean

from ssd_runtime.policy import Strategy
from ssd_runtime.speculation.trace import DraftTrace, imposed_trace, text_trace
from ssd_tune.measure.prompts import Ids
from ssd_tune.search import budget as shares
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.resources import Resources

_FEWEST_PROMPTS = 12  # answers are shortened if the budget has no room for this many
_SHORTEST_ANSWER = 32
_DRAFTS_SHARE = 0.2  # of a step's time, until one has been timed
_IMPOSED_TOKENS = 25_000  # of each part of the prompts: they cost only the time to replay them


@dataclass(frozen=True)
class Answer:
    token_ids: Ids = field(repr=False)
    sum_order: str | None


@dataclass(frozen=True)
class Trace:
    """The target's answers and each draft's ranks of them, by the numbers in `Prompts.numbered`."""

    length: int = 0
    """The most tokens in an answer."""
    prompt_seconds: float = 0.0
    """What one more prompt costs."""
    answers: Mapping[int, Answer] = field(default_factory=dict)
    """AR's text. The cache keeps none, so a cached prompt may have no answer."""
    drafts: Mapping[str, Mapping[int, DraftTrace]] = field(default_factory=dict)
    """By draft. A deployment with none has the name "", and a trace of what lookup would copy."""

    @property
    def numbers(self) -> list[int]:
        return list(next(iter(self.drafts.values()), ()))

    def seconds_to_cover(self, deployment: Deployment) -> float:
        """Returns about what this deployment's draft still needs to rank the answers."""
        is_new = deployment.draft and deployment.draft not in self.drafts
        return _DRAFTS_SHARE * self.prompt_seconds * len(self.numbers) if is_new else 0.0


@dataclass(frozen=True)
class _Cached:
    length: int
    outputs: dict[int, DraftTrace]


@dataclass(frozen=True)
class Tracer:
    problem: Problem
    resources: Resources
    host: Deployment
    """The loaded deployment whose target answers."""

    def extend(
        self, trace: Trace, deployments: Sequence[Deployment], held_out: bool, seconds: float
    ) -> Trace:
        """Adds the cached prompts, or else new ones for about `seconds`: a batch, or as many as there are.

        The result covers the drafts of `deployments`. With `held_out`, those prompts come first.
        """
        trace = trace if trace.length else self._sized()
        prompts, batch, done = self.problem.prompts, self.host.spec.capacity.max_batch, trace.numbers
        order = [*(prompts.numbers(True) if held_out else ()), *prompts.numbers(False)]
        waiting, cached = [each for each in order if each not in done], self._cached_for(deployments, trace)
        free = [each for each in waiting if each in cached]
        if held_out and order[0] not in trace.answers:  # the confirm pass compares outputs with these
            waiting, free, done = order[: len(prompts.held_out)], [], []
        count = min(max(batch, len(done)), max(2, int(seconds / trace.prompt_seconds)))
        new = [] if free else waiting[: count - count % batch if count > batch else count]
        start = self.resources.runner.now()
        trace = self._answered(
            trace, new, (1 - _DRAFTS_SHARE) * max(2 * seconds, 0) if len(new) > 2 else None
        )
        new = [each for each in new if each in trace.answers]
        trace = self.cover(trace, deployments, [*trace.numbers, *free, *new])
        spent = self.resources.runner.now() - start
        return replace(trace, prompt_seconds=spent / len(new)) if len(new) >= min(batch, 4) else trace

    def cover(self, trace: Trace, deployments: Sequence[Deployment], numbers: Sequence[int]) -> Trace:
        """Returns the trace with these prompts ranked by the draft of each deployment.

        Prompts that are cached for only some drafts need new answers, so one batch of them is kept.
        """
        ready = {*trace.answers, *self._cached_for(deployments, trace)}
        room = max(0, self.host.spec.capacity.max_batch - len(ready.intersection(numbers)))
        ready.update([each for each in numbers if each not in ready][:room])
        numbers = [each for each in numbers if each in ready]
        for deployment in {each.draft: each for each in deployments}.values():
            name = deployment.draft or ""
            known = {**self._cached(deployment, trace.length), **trace.drafts.get(name, {})}
            if missing := [each for each in dict.fromkeys(numbers) if each not in known]:
                trace = self._answered(trace, [each for each in missing if each not in trace.answers], None)
                known |= zip(missing, self._traced(deployment, trace, missing), strict=True)
                self.resources.cache.put("trace", self._key(deployment), _Cached(trace.length, known))
            trace = replace(trace, drafts={**trace.drafts, name: {each: known[each] for each in numbers}})
        return trace

    def imposed(self, acceptance: float) -> Trace:
        """Returns every draft's trace under imposed acceptance: the engines' own draws, with no answers."""
        prompts, length = self.problem.prompts, self._sized().length
        most = max(_FEWEST_PROMPTS, _IMPOSED_TOKENS // length)
        numbers = [each for held_out in (False, True) for each in prompts.numbers(held_out)[:most]]
        outputs = {each: imposed_trace(prompts.numbered[each], each, length, acceptance) for each in numbers}
        return Trace(length, drafts={each.draft: outputs for each in self.problem.deployments if each.draft})

    def _sized(self) -> Trace:
        """Returns an empty trace, with answers as long as the measured costs leave time for."""
        prompts, batch = self.problem.prompts, self.host.spec.capacity.max_batch
        load = replace(prompts.load([0], min(5, prompts.max_tokens)), ignore_eos=True)
        sample = self.resources.runner.run(Candidate(self.host, Strategy("ar"), 1, "default"), load)
        row = sample.requests[0].first_token_seconds / len(load.prompts[0])
        # A row costs what a prompt's token does, and the first few of a pass are free.
        token, prefill = max(sample.seconds_per_round / batch, row), row * fmean(map(len, prompts.numbered))
        room = (1 - _DRAFTS_SHARE) * shares.TRACE * self.resources.budget.seconds / _FEWEST_PROMPTS - prefill
        length = min(prompts.max_tokens, max(_SHORTEST_ANSWER, int(room / token)))
        cached = self.resources.cache.get("trace", self._key(self.host), _Cached)
        if cached and length <= 1.5 * cached.length:  # answers that a much smaller budget cut are made again
            length = cached.length
        return Trace(length, (prefill + length * token) / (1 - _DRAFTS_SHARE))

    def _answered(self, trace: Trace, numbers: Sequence[int], seconds: float | None) -> Trace:
        if not numbers:
            return trace
        batch = min(len(numbers), self.host.spec.capacity.max_batch)
        limit = None if seconds is None else min(seconds, (1 - _DRAFTS_SHARE) * self.resources.budget.left)
        load = replace(self.problem.prompts.answers(numbers, trace.length, batch), seconds=limit)
        sample = self.resources.runner.run(Candidate(self.host, Strategy("ar"), batch, "default"), load)
        pairs = zip(numbers, sample.requests, strict=False)
        answers = {number: Answer(each.token_ids, sample.sum_order) for number, each in pairs if each.tokens}
        return replace(trace, answers={**trace.answers, **answers})

    def _traced(self, deployment: Deployment, trace: Trace, numbers: Sequence[int]) -> list[DraftTrace]:
        load = self.problem.prompts.load(numbers, trace.length)
        answers = [trace.answers[each].token_ids for each in numbers]
        if deployment.draft is None:
            traces = list(map(text_trace, load.prompts, answers))
        else:
            traces = self.resources.runner.trace(deployment, load, answers)
        forced = map(self.problem.prompts.forced, numbers, answers)
        return [
            replace(each, forced=own[: len(each.ranks)]) for each, own in zip(traces, forced, strict=True)
        ]

    def _cached(self, deployment: Deployment, length: int) -> Mapping[int, DraftTrace]:
        cached: _Cached | None = self.resources.cache.get("trace", self._key(deployment), _Cached)
        return cached.outputs if cached and cached.length == length else {}

    def _cached_for(self, deployments: Sequence[Deployment], trace: Trace) -> set[int]:
        drafts = {each.draft: each for each in deployments}.values()
        return set.intersection(*(set(self._cached(each, trace.length)) for each in drafts))

    def _key(self, deployment: Deployment) -> object:
        # An older release's trace lacks some fields. It needs no `forced`, since it had no grammar.
        recorded = [each.name for each in fields(DraftTrace) if each.name != "forced"]
        return [self.problem.trace_keys.get(deployment.draft or ""), self.host.spec.numerics, recorded]
