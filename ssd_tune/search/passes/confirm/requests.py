"""Runs the winner's whole requests by the wall clock: as a check of the estimate, and at the longest."""

from dataclasses import replace

from ssd_tune.measure import Load
from ssd_tune.search.candidates import Candidate, CandidateConfig
from ssd_tune.search.passes.confirm.ranking import Roles, assign_roles, rows_of, wall_clock
from ssd_tune.search.passes.optimize.trials import Trials
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed

_SHORT_ANSWER = 12
_ENOUGH_ROUNDS, _MOST_ROUNDS = 4, 24
_TO_OVERRULE = 2  # rounds that disagree, since the machine may have changed during one
_SHARE = 0.4  # of the time that is left, while the requests agree. The rest is for serving the traffic


class RequestChecks:
    def __init__(self, problem: Problem, resources: Resources, trials: Trials) -> None:
        self._problem, self._resources, self._trials = problem, resources, trials
        self._budget = resources.budget
        self._rounds: dict[object, int] = {}
        self._longest_checked: set[Candidate] = set()
        self._kept = (1 - _SHARE) * self._budget.left

    def run(self) -> Roles:
        """Returns the roles, which change only if a check fails. Simulated configs are checked as served."""
        trials = self._trials
        roles = assign_roles(trials.findings, trials.standings)
        while "winner" in roles:
            winner, failures = roles["winner"].candidates, len(self._resources.studies.history.failures)
            progressed = not self._problem.is_simulated and self._round(winner)
            self._check_longest_request(winner[-1])
            trials.refit()
            if len(self._resources.studies.history.failures) > failures:
                roles = assign_roles(trials.findings, trials.standings)
            elif not progressed:
                break
        if "winner" not in roles or self._problem.is_simulated:
            return roles
        clocks = {each.work: wall_clock(trials.findings, each) for each in roles["winner"].candidates}
        differing = [work for work, found in clocks.items() if found and not found.agrees]
        overruled = frozenset(work for work in differing if self._rounds[work] >= _TO_OVERRULE)
        if differing:
            trials.update(predictor=replace(trials.findings.predictor, by_clock=overruled))
            ending = (
                "so the figures follow the requests" if overruled else "and there was no time to repeat them"
            )
            trials.warn(f"Whole requests disagreed with the short trials, {ending}.")
        # The requests and the trials between them have changed the figures, which the winner must still lead.
        finalists = [*roles["winner"].candidates, *(roles["ar"].candidates if "ar" in roles else ())]
        if not (final := assign_roles(trials.findings, trials.standings, finalists)):
            return roles
        rivals = [each for each in rows_of(roles) if trials.findings.predictor.is_timed(each)]
        chain = roles["chain"].candidates if "chain" in roles and final["winner"].varies else ()
        if overruled or chain:
            wider = assign_roles(
                trials.findings, trials.standings, rivals if overruled else [*finalists, *chain]
            )
            is_new = wider["winner"] != final["winner"] and (overruled or not wider["winner"].varies)
            if is_new and self._can_check(wider["winner"].candidates):
                final = wider
        self._round(final["winner"].candidates, only_first=True)
        return {**{role: each for role, each in roles.items() if role != "winner_default_tiles"}, **final}

    def _can_check(self, winner: tuple[Candidate, ...]) -> bool:
        return self._budget.left > 0 and all(self._resources.runner.is_loaded(c.deployment) for c in winner)

    def _round(self, winner: tuple[Candidate, ...], only_first: bool = False) -> bool:
        """Runs the next requests at each concurrency that needs more. Tells whether any did."""
        findings, done, progressed = self._trials.findings, self._rounds, False
        for each in winner:
            count, found = done.get(each.work, 0), wall_clock(findings, each)
            disagrees = found is not None and not found.agrees
            if count >= (1 if only_first else _MOST_ROUNDS if disagrees else _ENOUGH_ROUNDS):
                continue
            tokens = min(self._problem.prompts.max_tokens, findings.trace.length or 4 * _SHORT_ANSWER)
            seconds = findings.predictor.prefill_seconds(each.deployment, each.concurrency)
            seconds += tokens * each.concurrency / findings.predictor.speed(each)
            is_loaded = self._resources.runner.is_loaded(each.deployment)
            if count:
                left = self._budget.left - (0 if disagrees else self._kept) if is_loaded else 0.0
            else:  # the other concurrencies need their turn
                left = self._budget.left_with_overrun - self._trials.wait_to_load(each.deployment)
                left /= sum(other.work not in done for other in winner)
            if left > (seconds if count else 0):
                self._resources.progress.say(f"Running whole requests: {each.label}")
                self._trials.run_requests(each, count, tokens, left)
                done[each.work], progressed = count + 1, True
                if self._budget.left > seconds:  # a short trial between tells the drift
                    self._trials.sweep([each], {}, self._budget.end)
        return progressed

    def _check_longest_request(self, candidate: Candidate) -> None:
        """Runs the longest prompt at the candidate's concurrency, where the budget has room for it."""
        prompts, predictor = self._problem.prompts, self._trials.findings.predictor
        if candidate in self._longest_checked or self._resources.studies.history.has_failed(candidate):
            return
        self._longest_checked.add(candidate)
        runner, deployment = self._resources.runner, candidate.deployment
        seconds = predictor.model.costs(deployment).target_pass(len(prompts.longest))
        seconds += 0 if runner.is_loaded(deployment) else self._trials.load_seconds(deployment)
        length = min(prompts.max_tokens, candidate.strategy.lookahead + 2)
        length = max(1, min(length, deployment.spec.capacity.max_context - len(prompts.longest)))
        for copies, tokens in ((1, 1), (candidate.concurrency, length)):  # the first fills the prefix cache
            if (left := self._budget.left_with_overrun) < (seconds if tokens == 1 else 0):
                self._trials.warn("The longest prompt fits the KV pool, but there was no time to run it.")
                return
            load = Load(
                [prompts.longest] * copies,
                tokens,
                copies,
                prompts.temperature,
                cold=tokens == 1,
                seconds=left,
            )
            try:
                self._trials.observe(CandidateConfig.of(candidate), load, runner.run(candidate, load))
            except RunFailed as error:
                self._resources.record_failure(candidate, error)
                return
