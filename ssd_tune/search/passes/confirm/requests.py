"""Runs whole requests by the wall clock: for latencies, as a check of the estimate, and at the longest."""

from dataclasses import replace

from ssd_tune.measure import Load
from ssd_tune.results.evidence import Role
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.confirm.ranking import Roles, assign_roles, rows_of, wall_clock
from ssd_tune.search.passes.optimize.trials import Trials
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed

_SHORT_ANSWER = 12  # for a row that cannot win by the limits, and so needs only its time to first token
_ENOUGH_ROUNDS, _MOST_ROUNDS = 4, 24
_TO_OVERRULE = 2  # rounds that disagree, since the machine may have changed during one
_RIVALS: tuple[Role, ...] = ("ar", "sd", "ssd", "chain")


class RequestChecks:
    def __init__(self, problem: Problem, resources: Resources, trials: Trials) -> None:
        self._problem, self._resources, self._trials = problem, resources, trials
        self._budget, self._has_limits = resources.budget, problem.objective.has_limits
        self._rounds: dict[object, int] = {}
        self._survivors: set[Candidate] = set()

    def run(self) -> Roles:
        """Returns the final roles. They change only if a check fails, or a limit is missed."""
        trials = self._trials
        roles = assign_roles(trials.findings, trials.standings)
        while "winner" in roles:
            winner, failures = roles["winner"].candidates, len(self._resources.studies.history.failures)
            progressed = self._round(roles)
            self._check_longest_request(winner[-1])
            trials.refit()
            misses = any(each.excess for each in map(trials.standings.scores.get, winner) if each)
            if len(self._resources.studies.history.failures) > failures or (misses and progressed):
                roles = assign_roles(trials.findings, trials.standings)
            elif not progressed:
                break
        if "winner" not in roles:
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
        checked = [each for each in trials.standings.timed if each.work in trials.findings.requests]
        finalists = checked if overruled or self._has_limits else list(roles["winner"].candidates)
        finalists += roles["ar"].candidates if "ar" in roles and not self._has_limits else ()
        if not (final := assign_roles(trials.findings, trials.standings, finalists)):
            return roles
        chain = roles.get("chain")
        if chain and final["winner"].varies and all(each in checked for each in chain.candidates):
            with_chain = assign_roles(trials.findings, trials.standings, [*finalists, *chain.candidates])
            final = final if with_chain["winner"].varies else with_chain
        return {**{role: each for role, each in roles.items() if role != "winner_default_tiles"}, **final}

    def _round(self, roles: Roles) -> bool:
        """Runs the next requests of each row that needs more. Tells whether any did."""
        findings, winner = self._trials.findings, roles["winner"].candidates
        history, done = self._resources.studies.history, self._rounds
        # Time may run out, so those come first that would win if the winner missed a limit.
        rivals = [each for role in _RIVALS if role in roles for each in roles[role].candidates]
        rivals.sort(key=findings.predictor.speed, reverse=True)
        rows = [
            each
            for each in dict.fromkeys([*winner, *rivals, *rows_of(roles)])
            if findings.predictor.is_timed(each) and not history.has_failed(each)
        ]
        contenders = [*winner, *(rivals if self._has_limits else ())]
        wanted = [
            each
            for each in rows
            if done.get(each.work, 0) < (self._rounds_wanted(each) if each in contenders else 1)
        ]
        if (
            not self._has_limits
        ):  # the other rows then add only latencies, so they wait for the winner's check
            wanted = [each for each in wanted if each in winner and self._is_open(each)] or wanted
        progressed = False
        for each in wanted:
            count, whole = done.get(each.work, 0), each in contenders
            is_needed = each in winner and not count
            length = self._problem.prompts.max_tokens if self._has_limits else findings.trace.length
            tokens = min(
                self._problem.prompts.max_tokens, (length or 4 * _SHORT_ANSWER) if whole else _SHORT_ANSWER
            )
            speed = findings.predictor.speed(each) / each.concurrency
            prefill = findings.predictor.prefill_seconds(each.deployment, each.concurrency)
            seconds = prefill + tokens / speed
            left = self._budget.left_with_overrun if is_needed else self._budget.left
            if not self._resources.runner.is_loaded(each.deployment):
                left -= 1.2 * self._trials.load_seconds(each.deployment) if is_needed else left
            if is_needed:  # the winner's other concurrencies need their turn
                left /= sum(other.work not in done for other in winner)
            least = seconds if count else min(seconds, prefill + _SHORT_ANSWER / speed)  # a first may be cut
            if left > (0 if is_needed else least):
                self._resources.progress.say(f"Running whole requests: {each.label}")
                self._trials.run_requests(each, count, tokens, left)
                done[each.work], progressed = count + 1, True
                if each in winner and self._budget.left > seconds:  # a short trial between tells the drift
                    self._trials.sweep([each], {}, self._budget.end)
        return progressed

    def _is_open(self, candidate: Candidate) -> bool:
        """Tells whether it has run no requests, or too few to overrule the trials that they disagree with."""
        rounds, found = self._rounds.get(candidate.work, 0), wall_clock(self._trials.findings, candidate)
        return not rounds or (rounds < _TO_OVERRULE and found is not None and not found.agrees)

    def _rounds_wanted(self, candidate: Candidate) -> int:
        if self._has_limits:
            return _MOST_ROUNDS
        found = wall_clock(self._trials.findings, candidate)
        return _MOST_ROUNDS if found and not found.agrees else _ENOUGH_ROUNDS

    def _check_longest_request(self, candidate: Candidate) -> None:
        """Runs the longest prompt at the candidate's concurrency, where the budget has room for it."""
        prompts, predictor = self._problem.prompts, self._trials.findings.predictor
        if candidate in self._survivors or self._resources.studies.history.has_failed(candidate):
            return
        self._survivors.add(candidate)
        runner, deployment = self._resources.runner, candidate.deployment
        seconds = predictor.model.costs(deployment).target_pass(len(prompts.longest))
        seconds += 0 if runner.is_loaded(deployment) else self._trials.load_seconds(deployment)
        length = min(prompts.max_tokens, candidate.strategy.lookahead + 2)
        for copies, tokens in ((1, 1), (candidate.concurrency, length)):  # the first fills the prefix cache
            if (left := self._budget.left_with_overrun) < (seconds if tokens == 1 else 0):
                self._trials.warn("The longest prompt fits the KV pool, but there was no time to run it.")
                return
            load = Load([prompts.longest] * copies, tokens, copies, prompts.temperature, seconds=left)
            try:
                runner.run(candidate, load)
            except RunFailed as error:
                self._resources.record_failure(candidate, error)
                return
