"""Chooses each trial's prompts and rounds, from what the earlier trials took."""

from collections import defaultdict
from dataclasses import replace
from statistics import median

from ssd_tune.measure import Load, Sample
from ssd_tune.measure.prompts import cycled
from ssd_tune.search.budget import Budget
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.optimize.findings import Findings

_TRIAL_SHARE = 1 / 400  # of the budget
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 48
_PREFILL_SHARE = 0.1  # trials move on to other prompts as often as this share of their time allows


class TrialLoads:
    def __init__(self, budget: Budget, held_out: bool) -> None:
        self._budget, self._held_out = budget, held_out
        self._turns: dict[tuple[Deployment, int], float] = defaultdict(float)  # batches of prompts used
        self._drafted: set[tuple[Deployment, int]] = set()  # prompts that a draft's prefix cache holds
        self._overheads: dict[tuple[Deployment, int], list[float]] = {}  # each trial's time beside its rounds

    def trial_seconds(self, batch: int) -> float:
        """Returns what a trial has lately taken, with its prefill and its change of strategy."""
        lately = [median(some[-5:]) for (_, each), some in self._overheads.items() if each == batch]
        return _TRIAL_SHARE * self._budget.seconds + max(lately, default=0.0)

    def most_seconds(self, candidate: Candidate, findings: Findings) -> float:
        """Returns about the most that a trial of this candidate takes."""
        load, predictor = self.load_for(candidate, findings), findings.predictor
        prefill = predictor.prefill_seconds(candidate.deployment, candidate.concurrency) if load.cold else 0
        rounds = (load.rounds or 0) * predictor.round_seconds(candidate, 0.0)
        return max(self.trial_seconds(candidate.concurrency), prefill + rounds)

    def load_for(self, candidate: Candidate, findings: Findings) -> Load:
        """Returns a few rounds on the current prompts: enough that the trial's overhead stays small."""
        predictor, deployment, batch = findings.predictor, candidate.deployment, candidate.concurrency
        overheads, prompts = self._overheads.get((deployment, batch), [0.0]), predictor.problem.prompts
        seconds = max(_TRIAL_SHARE * self._budget.seconds, min(overheads[-5:]))
        wanted = round(seconds / predictor.round_seconds(candidate))
        rounds = min(max(wanted, _FEWEST_ROUNDS), _MOST_ROUNDS)
        turn = int(self._turns[deployment, batch])
        numbers = cycled(self._prompt_order(findings), turn * batch, batch)
        lengths, capacity = [len(prompts.numbered[each]) for each in numbers], deployment.spec.capacity
        # Requests join the batch over several steps, and none may end before the last has run its rounds.
        steps = rounds + 2 * sum(lengths) // capacity.prefill_chunk + batch // 4
        tokens = min(1 + steps * (candidate.strategy.lookahead + 1), capacity.max_context - max(lengths))
        load = replace(prompts.load(numbers, tokens), rounds=rounds)
        new = {(deployment, each) for each in numbers} - self._drafted
        # A draft that is over a chunk behind a cached prompt would sit out the first rounds.
        lags = candidate.strategy.uses_draft and new and max(lengths) > capacity.prefill_chunk
        counts = predictor.problem.objective.counts_prefill and candidate.strategy.uses_draft and new
        cold = bool(lags or counts or (deployment, batch) not in predictor.prefills)
        # Text after a grammar's end is unlike the workload's, so only a batch, which must stay full, has any.
        return replace(load, ignore_eos=batch > 1 or not any(load.grammars), cold=cold)

    def note_run(self, candidate: Candidate, load: Load) -> None:
        """Records which prompts the draft's prefix cache holds after this run."""
        if load.cold:
            self._drafted = {each for each in self._drafted if each[0] != candidate.deployment}
        if candidate.strategy.uses_draft:
            self._drafted |= {(candidate.deployment, each) for each in load.seeds}

    def note_trial(self, candidate: Candidate, seconds: float, sample: Sample, findings: Findings) -> None:
        """Records a trial that took `seconds` in all, and moves on through the prompts."""
        key = candidate.deployment, candidate.concurrency
        self._overheads.setdefault(key, []).append(seconds - sample.decode_seconds)
        prefill = findings.predictor.prefill_seconds(*key)
        self._turns[key] += min(1.0, _PREFILL_SHARE * sample.decode_seconds / prefill)

    def note_failure(self) -> None:
        self._drafted.clear()

    def _prompt_order(self, findings: Findings) -> list[int]:
        """Returns the prompts for trials, those of typical length first. Traced ones can check the replay."""
        prompts, trace = findings.predictor.problem.prompts, findings.trace
        numbers = prompts.numbers(self._held_out)
        known = [each for each in numbers if each in (trace.answers if self._held_out else trace.numbers)]
        typical = median(map(len, prompts.numbered))
        return sorted(known or numbers, key=lambda each: abs(len(prompts.numbered[each]) - typical))
