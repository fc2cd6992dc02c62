"""The parts of the record that explain a result: contenders, trials, the trace and the predicted surface."""

from dataclasses import replace
from operator import ne

import numpy as np

from ssd_runtime.policy import FanOutName, Strategy
from ssd_tune.results.evidence import ROLE_NAMES, Contender, Result, Role
from ssd_tune.results.search_record import HitCurve, SurfacePoint, TraceSummary, TrialRecord
from ssd_tune.results.service import UnderLoad, all_met
from ssd_tune.search.candidates import Candidate, CandidateConfig, Work
from ssd_tune.search.objective import Score
from ssd_tune.search.passes.confirm.forecasting import Forecast
from ssd_tune.search.passes.freeze.measurements import Measurements
from ssd_tune.search.passes.optimize.standings import Standings
from ssd_tune.search.passes.predict.geometric import fit_geometric
from ssd_tune.search.passes.predict.replay import is_exact
from ssd_tune.search.space import work_of
from ssd_tune.search.study.parameters import parameters

_BUDGETS = (2, 4, 6, 8, 12, 16, 24, 32, 48)
_FAN_OUTS: tuple[FanOutName, ...] = ("adaptive", "geometric", "uniform")


def contenders(measured: Measurements) -> tuple[Contender, ...]:
    ranking, problem, found = measured.ranking, measured.problem, []
    first_role: dict[Work, Role] = {}
    for role in (each for each in ROLE_NAMES if each in ranking.roles):
        config, results = ranking.roles[role], []
        loads, forecast = under_loads(measured, config), ranking.forecasts.get(config, Forecast(Score(0.0)))
        for each in config.candidates:
            speed, owner = ranking.speeds[each], first_role.setdefault(each.work, role)
            own = next((load for load in loads if load.arrivals.concurrency == each.concurrency), None)
            if own and (real := own.measured):
                speed = replace(speed, ttft=real.ttft, tpot=real.tpot, requests=real.requests)
            result = Result(
                speed,
                ranking.speedups.get(each),
                speed.tokens_per_second.value / config.placement.devices,
                objective=(own.objective if own else None)
                if problem.is_simulated
                else ranking.scores[each].speed,
                latencies=own.latencies if own else (),
                shared_with=None if owner == role else owner,
                wall_clock=ranking.wall_clocks.get(each),
                over_chain=ranking.over_chain.get(each) if role == "winner" else None,
            )
            results.append(result)
        contender = Contender(
            role=role,
            placement=config.placement,
            draft=config.draft,
            policy=config.policy,
            label=config.label,
            results=tuple(results),
            outputs=ranking.outputs[role],
            replicas=config.deployment.replicas if config.draft else config.deployment.ar_replicas,
            meets_limits=meets_limits(measured, config),
            loads=loads,
            max_batch=config.capacity.max_batch,
            prefill_chunk=config.capacity.prefill_chunk,
            capacity=forecast.capacity,
            curve=tuple(UnderLoad(arrivals, simulated=each) for arrivals, each in forecast.curve.items()),
        )
        found.append(contender)
    return tuple(found)


def under_loads(measured: Measurements, config: CandidateConfig) -> tuple[UnderLoad, ...]:
    """Returns the config at each load at which its limits must hold."""
    problem, forecast, found = measured.problem, measured.ranking.forecasts.get(config), []
    for arrivals in forecast.loads if forecast else problem.loads:
        load = measured.findings.under_load(config, arrivals, forecast.loads[arrivals] if forecast else None)
        if problem.is_simulated and problem.objective.kind != "capacity" and load.service:
            score = problem.objective.under_load(load.service, arrivals, config.placement.devices)
            load = replace(load, objective=score.speed)
        if problem.counts(arrivals, forecast.capacity if forecast else None):
            found.append(load)
    return tuple(found)


def meets_limits(measured: Measurements, config: CandidateConfig) -> bool | None:
    forecast = measured.ranking.forecasts.get(config)
    if forecast and forecast.score.excess:
        return False
    return all_met([each for load in under_loads(measured, config) for each in load.latencies])


def trial_records(measured: Measurements) -> tuple[TrialRecord, ...]:
    """Lists the trials of all runs and machines. Their clocks restart, so the times are laid end to end."""
    deployments = {each.name: each for each in measured.problem.deployments}
    records: list[TrialRecord] = []
    predictor = measured.findings.predictor
    offset = latest = 0.0
    for each in measured.history.results:
        if (deployment := deployments.get(each.site)) is None:
            continue
        offset += max(0.0, latest - (offset + each.seconds))
        latest = offset + each.seconds
        placement = deployment.placement if each.while_loading else each.candidate(deployment).placement
        speed = None if each.failure else predictor.trial_speed(each.candidate(deployment), each)
        predicted = each.predicted
        if speed and each.predicted_seconds:  # at the same tokens per round: the trace has grown since
            predicted = speed * each.seconds_per_round / each.predicted_seconds
        record = TrialRecord(
            number=len(records),
            seconds=latest,
            placement=placement,
            draft=None if placement.draft == "none" else deployment.draft,
            strategy=each.strategy,
            label="Loading" if each.while_loading else each.strategy.label,
            concurrency=each.concurrency,
            state=each.failure or "complete",
            tiles=each.tiles,
            measured=speed,
            raw=None if each.failure else each.raw,
            predicted=predicted or None,
            cause=each.cause,
        )
        records.append(record)
    return tuple(records)


def cost_model_error(measured: Measurements) -> float | None:
    """Returns the median error of a round's seconds, as predicted before a candidate's first trial."""
    predictor = measured.findings.predictor
    by_name = {each.name: each for each in measured.problem.deployments}
    firsts = [some[0] for some in predictor.trials.values() if some[0].predicted_seconds]
    if not firsts:
        return None
    candidates = [each.candidate(by_name[each.site]) for each in firsts]
    rounds = [(c, predictor.trial_shape(c, each)) for c, each in zip(candidates, firsts, strict=True)]
    timed = np.exp(predictor.model.measured(rounds, [each.whole for each in firsts]).logs)
    return float(np.median(abs([each.predicted_seconds for each in firsts] / timed - 1)))


def importances(measured: Measurements) -> dict[str, float]:
    """Returns, for each of the winner's parameters, its share of the speed that a wrong value loses.

    Optuna's evaluator looks at the best trials alone, and so finds no worth in a choice that they all share.
    """
    if "winner" not in measured.ranking.roles:
        return {}
    predictor, winner = measured.findings.predictor, measured.ranking.roles["winner"].candidates[0]
    timed = Standings.of(measured.findings, measured.history).timed
    # Without its neighbours, a value that only a poor placement tried would take that placement's loss.
    neighbours = [
        replace(winner, strategy=each)
        for each in predictor.draft(winner.deployment).choices.strategies
        if each.mode == winner.strategy.mode and sum(map(ne, work_of(each), work_of(winner.strategy))) == 1
        if winner.deployment.can_run(each)
    ]
    pool = list(
        dict.fromkeys(each for each in (*timed, *neighbours) if each.concurrency == winner.concurrency)
    )
    estimates = predictor.estimate(pool)
    logs, losses = {each: estimates.speed(each).log for each in pool}, {}
    for name in parameters(winner):
        best = {parameters(each).get(name): logs[each] for each in sorted(pool, key=logs.__getitem__)}
        losses[name] = max(best.values()) - min(log for value, log in best.items() if value is not None)
    ranked = sorted(filter(losses.get, losses), key=lambda name: -losses[name])
    return {name: losses[name] / sum(losses.values()) for name in ranked}


def trace_summary(measured: Measurements) -> TraceSummary | None:
    roles = measured.ranking.roles
    configs = (roles.get("winner"), roles.get("ssd"), roles.get("sd"), roles.get("chain"))
    config = next((each for each in configs if each and each.draft), None)
    traces = measured.findings.predictor.drafts
    if config is None or config.draft is None or config.draft not in traces:
        return None
    if measured.problem.acceptance is not None:  # the draws show nothing of the draft
        return None
    replayer = traces[config.draft].replayer
    shown = roles.get("ssd", config)
    length = (roles.get("chain", shown) if shown.varies else shown).candidates[0].strategy.draft_length
    a, r = fit_geometric(replayer.outputs)
    curves = []
    for name in _FAN_OUTS:
        strategies = [Strategy("ssd", length, name, each, geometric_a=a, geometric_r=r) for each in _BUDGETS]
        rates = tuple(replayer.replay(each).hit_rate for each in strategies)
        curves.append(HitCurve(name, length, _BUDGETS, rates, is_exact(strategies[0], 0)))
    deep = replayer.replay(Strategy("sd", max(8, length)))
    by_position = tuple(count / max(1, deep.rounds) for count in deep.accepted_at_least)
    return TraceSummary(config.draft, replayer.tokens, by_position, a, r, tuple(curves))


def surface_points(measured: Measurements) -> tuple[SurfacePoint, ...]:
    """Returns the best predicted speed for each draft length and budget."""
    predictor = measured.findings.predictor
    points: list[SurfacePoint] = []
    for mode in ("sd", "ssd"):
        if (config := measured.ranking.roles.get(mode)) and mode in measured.problem.space.mode:
            deployment, batch = config.deployment, config.candidates[0].concurrency
            strategies = [
                each
                for each in predictor.draft(deployment).choices.strategies
                if each.mode == mode and deployment.can_run(each)
            ]
            found = predictor.estimate(
                [Candidate(deployment, each, batch, config.tiles) for each in strategies]
            )
            best: dict[tuple[int, int], float] = {}
            for candidate in found.rows:
                cell = (candidate.strategy.draft_length, candidate.strategy.branches)
                best[cell] = max(best.get(cell, 0.0), found.speed(candidate).value)
            points += [SurfacePoint(mode, *cell, speed) for cell, speed in sorted(best.items())]
    return tuple(points)
