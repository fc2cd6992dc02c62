"""Takes measurements and adds each to the findings: trials, whole requests, and more of the trace."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ssd_runtime.policy import Strategy
from ssd_tune.measure import Load, Sample
from ssd_tune.measure.equality import worst
from ssd_tune.measure.prompts import cycled
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.search.candidates import Candidate, CandidateConfig, Deployment
from ssd_tune.search.passes.optimize.findings import Findings
from ssd_tune.search.passes.optimize.outputs import compare_with_ar
from ssd_tune.search.passes.optimize.sampler import GainSampler
from ssd_tune.search.passes.optimize.standings import Standings, score
from ssd_tune.search.passes.optimize.trial_loads import TrialLoads
from ssd_tune.search.passes.predict.step_fit import Observed
from ssd_tune.search.passes.trace import Tracer
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed
from ssd_tune.search.study.history import TrialResult
from ssd_tune.search.study.studies import ScoredTrial

_MOST_CHALLENGERS = 4


class Trials:
    def __init__(self, findings: Findings, resources: Resources, held_out: bool) -> None:
        self.findings, self._resources, self._held_out = findings, resources, held_out
        self._problem, self._runner = findings.predictor.problem, resources.runner
        self._loads = TrialLoads(resources.budget, held_out)
        self._sweeps = 0
        self.refit()

    def update(self, **changes: Any) -> None:
        self.findings = replace(self.findings, **changes)

    def warn(self, warning: str) -> None:
        self.update(warnings=tuple(dict.fromkeys([*self.findings.warnings, warning])))

    def refit(self) -> None:
        history = self._resources.studies.history
        self.update(predictor=self.findings.predictor.with_trials(history))
        self.standings = Standings.of(self.findings, history)
        for config in self.standings.configs(list(self.standings.timed))[:1]:
            leader = config[min(config)]
            self._resources.progress.lead(leader, self.standings.estimates.speed(leader).value)

    @property
    def held(self) -> list[Deployment]:
        """The deployments that are loaded now."""
        return [each for each in dict.fromkeys(self.findings.loaded) if self._runner.is_loaded(each)]

    def load(self, deployment: Deployment) -> bool:
        """Tells whether the deployment has loaded."""
        self._resources.progress.say(f"Loading {deployment.name}")
        try:
            with self._resources.budget.spending("load"):
                self._runner.load(deployment)
        except RunFailed as error:
            self.rule_out(deployment, error)
            return False
        self.update(loaded=(*self.findings.loaded, deployment))
        self.refit()
        return True

    def rule_out(self, deployment: Deployment, error: RunFailed) -> None:
        plain = Candidate(deployment, Strategy("ar"), self._problem.prompts.concurrency[0], "default")
        self._resources.record_failure(plain, RunFailed(error.kind, str(error), while_loading=True))
        self.refit()

    def load_seconds(self, deployment: Deployment) -> float:
        """Returns the planned time of a load, corrected by the loads so far."""
        planned = sum(each.load_seconds for each in self.findings.loaded)
        return deployment.load_seconds * (self._resources.budget.by_pass["load"] / planned if planned else 1)

    def wait_to_load(self, deployment: Deployment) -> float:
        """Returns the seconds to allow before the deployment can run, with a fifth to spare."""
        return 0.0 if self._runner.is_loaded(deployment) else 1.2 * self.load_seconds(deployment)

    def sweep(self, required: Sequence[Candidate], gains: Mapping[Candidate, float], deadline: float) -> bool:
        """Times `required` and the best challengers, all of one concurrency. Tells whether there was time."""
        batch = next(iter([*required, *gains])).concurrency
        self._sweeps += 1  # the first trials teach the model most, so it is refitted after each
        sampler = GainSampler(self._problem, required, gains, min(_MOST_CHALLENGERS, 1 + self._sweeps // 3))
        planned = sampler.remaining
        while sampler.remaining and self._runner.now() + self.most_seconds(sampler.upcoming) < deadline:
            for warning in self._resources.studies.run(batch, sampler, self._trial):
                self.warn(warning)
        self.refit()
        return sampler.remaining < planned

    def trial_seconds(self, batch: int) -> float:
        return self._loads.trial_seconds(batch)

    def most_seconds(self, candidate: Candidate) -> float:
        return self._loads.most_seconds(candidate, self.findings)

    def run_requests(self, candidate: Candidate, round_: int, tokens: int, seconds: float) -> None:
        """Runs a round of held-out prompts from an empty prefix cache, for at most about `seconds`."""
        prompts, batch = self._problem.prompts, candidate.concurrency
        load = prompts.load(cycled(prompts.numbers(held_out=True), round_ * batch, batch), tokens)
        load = replace(load, ignore_eos=batch > 1, cold=True, seconds=seconds)  # a batch must stay full
        try:
            sample = self._run(candidate, load)
        except RunFailed as error:
            self._resources.record_failure(candidate, error)
            return
        if all(each.tokens >= min(2, tokens) for each in sample.requests) or sample.wall_seconds < seconds:
            known = self.findings.requests
            self.update(requests={**known, candidate.work: [*known.get(candidate.work, ()), sample]})
        if sample.decode_rounds:
            self._resources.studies.add(candidate, self._scored(candidate, load, sample, whole=True))

    def serve(self, config: CandidateConfig, arrivals: Arrivals, count: int, seconds: float) -> None:
        """Runs the traffic's next requests under the config's whole policy, for at most about `seconds`."""
        first, known = self.findings.sent(config, arrivals), self.findings.served
        load = replace(
            self._problem.prompts.traffic_at(arrivals).load(arrivals, count, first), seconds=seconds
        )
        try:
            sample = self._runner.serve(config, load)
        except RunFailed as error:
            self._resources.record_failure(config.nearest(arrivals.concurrency or count), error)
            return
        if any(each.tokens for each in sample.requests):
            self.update(served={**known, (config, arrivals): [*known.get((config, arrivals), ()), sample]})
            self.update(observed=[*self.findings.observed, Observed(config, load, sample)])

    def observe(self, config: CandidateConfig, load: Load, sample: Sample) -> None:
        """Keeps a run from an empty prefix cache for the simulator's fit. It replaces one like it."""

        def kind(each: Observed) -> object:
            size = round(math.log2(sum(map(len, each.load.prompts))))
            return each.config.deployment, bool(each.config.draft), each.load.concurrency, size

        if load.cold:
            runs = [*self.findings.observed, Observed(config, load, sample)]
            self.update(observed=list({kind(each): each for each in runs}.values()))

    def trace(self, host: Deployment, seconds: float | None) -> None:
        """Adds prompts for about `seconds`; with None, only ranks the known ones by `host`'s draft too."""
        trace, tracer = self.findings.trace, Tracer(self._problem, self._resources, host)
        traced = [each for each in self._problem.deployments if each.draft in trace.drafts]
        # At first every draft is traced, in one precision, so that predictions can choose among them.
        models = {each.draft_model: each for each in (*self._problem.deployments, host) if each.draft}
        drafts = [*(traced or models.values()), *([host] if host.draft else [])] or [host]
        costs = self.findings.predictor.model.costs
        drafts.sort(key=lambda each: (each.draft, -costs(each).draft_pass(32)))  # the last of each traces
        self._resources.progress.say(f"Tracing, from {len(trace.numbers)} prompts")
        with self._resources.budget.spending("trace"):
            if self._problem.acceptance is not None:
                trace = trace if trace.numbers else tracer.imposed(self._problem.acceptance)
            elif seconds is None:
                trace = tracer.cover(trace, drafts, trace.numbers)
            else:
                trace = tracer.extend(trace, drafts, self._held_out, seconds)
        predictor = self.findings.predictor
        for name, outputs in trace.drafts.items():
            if outputs.keys() != self.findings.trace.drafts.get(name, {}).keys():
                predictor = predictor.with_trace(name, outputs)
        self.update(trace=trace, predictor=predictor)
        self.refit()

    def _trial(self, candidate: Candidate) -> ScoredTrial:
        start = self._runner.now()
        try:
            if not candidate.deployment.can_run(candidate.strategy):
                raise RunFailed(
                    "invalid", f"{candidate.deployment.name} cannot run {candidate.strategy.label}."
                )
            load = self._loads.load_for(candidate, self.findings)
            sample = self._run(candidate, load)
            if not (sample.decode_rounds or load.ignore_eos):  # its grammar allowed an empty answer
                sample = self._run(candidate, load := replace(load, ignore_eos=True))
            scored = self._scored(candidate, load, sample, whole=False)
        except RunFailed as error:
            self._loads.note_failure()
            return ScoredTrial(TrialResult.of(candidate, 0.0, self._resources.budget.elapsed).failed(error))
        self._loads.note_trial(candidate, self._runner.now() - start, sample, self.findings)
        return scored

    def _run(self, candidate: Candidate, load: Load) -> Sample:
        findings, deployment = self.findings, candidate.deployment
        sample = self._runner.run(candidate, load)
        self.update(fast_paths={**findings.fast_paths, deployment: sample.fast_paths})
        self.observe(CandidateConfig.of(candidate), load, sample)
        self._loads.note_run(candidate, load)
        if load.cold and all(each.tokens for each in sample.requests):
            self.update(predictor=findings.predictor.with_prefill(deployment, load, sample))
        earlier = findings.outputs.get(candidate.work, "equal")
        if earlier == "equal" or sample.sum_order:  # where the order is free, one finding is enough
            found = compare_with_ar(self._runner, candidate, load, sample, findings.trace.answers)
            if found:
                self.update(outputs={**findings.outputs, candidate.work: worst([earlier, found])})
        return sample

    def _scored(self, candidate: Candidate, load: Load, sample: Sample, whole: bool) -> ScoredTrial:
        predictor, estimates = self.findings.predictor, self.standings.estimates
        predicted = (
            estimates.speed(candidate).value if candidate in estimates.rows else predictor.speed(candidate)
        )
        result = TrialResult.of(candidate, predicted, self._resources.budget.elapsed).timed(sample)
        error = predictor.replay_error(candidate, load, sample)
        shape = predictor.trial_shape(candidate, result)
        seconds = math.exp(predictor.model.predicted([(candidate, shape)]).logs[0])
        result = replace(
            result, prompts=tuple(load.seeds), whole=whole, predicted_seconds=seconds, replay_error=error
        )
        found = score(self.findings, candidate, predictor.trial_speed(candidate, result))
        return ScoredTrial(result, found.speed, found.excess)
