"""The parts of the record that explain a result: contenders, trials, the trace and the predicted surface."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from ssd_runtime.policy import FanOutName, Strategy
from ssd_tune.results.evidence import ROLE_NAMES, Contender, Result, Role
from ssd_tune.results.search_record import HitCurve, SurfacePoint, TraceSummary, TrialRecord
from ssd_tune.search.passes.confirm.selection import CandidateConfig
from ssd_tune.search.passes.freeze.measurements import Measurements
from ssd_tune.search.passes.predict.replay import is_exact

_BUDGETS = (2, 4, 6, 8, 12, 16, 24, 32, 48)
_FAN_OUTS: tuple[FanOutName, ...] = ("adaptive", "geometric", "uniform")


def contenders(measured: Measurements) -> tuple[Contender, ...]:
    ranking = measured.ranking

    def contender(role: Role, config: CandidateConfig) -> Contender:
        results = []
        for each in config.candidates:
            speed = ranking.speeds[each]
            per_device = speed.tokens_per_second.value / config.placement.devices
            results.append(Result(speed, ranking.speedups.get(each), per_device))
        meets_limits = not any(ranking.scores[each].excess for each in config.candidates)
        return Contender(
            role=role,
            placement=config.placement,
            draft=config.draft,
            policy=config.policy,
            label=config.label,
            results=tuple(results),
            outputs=ranking.outputs.get(role, "not_compared"),
            replicas=config.deployment.replicas if config.draft else config.deployment.ar_replicas,
            meets_limits=meets_limits if measured.problem.objective.has_limits else None,
        )

    return tuple(contender(role, ranking.roles[role]) for role in ROLE_NAMES if role in ranking.roles)


def trial_records(measured: Measurements) -> tuple[TrialRecord, ...]:
    """Lists the trials of all runs and machines. Their clocks restart, so the times are laid end to end."""
    deployments = {each.name: each for each in measured.problem.deployments}
    records: list[TrialRecord] = []
    offset = latest = 0.0
    for each in measured.history.results:
        if (deployment := deployments.get(each.site)) is None:
            continue
        offset += max(0.0, latest - (offset + each.seconds))
        latest = offset + each.seconds
        placement = deployment.placement if each.while_loading else each.candidate(deployment).placement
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
            measured=None if each.failure else measured.searched.predictor.trial_speed(deployment, each),
            raw=None if each.failure else each.raw,
            predicted=each.predicted,
            cause=each.cause,
        )
        records.append(record)
    return tuple(records)


def cost_model_error(trials: Sequence[TrialRecord]) -> float | None:
    """Returns the median error over each candidate's first trial, which the model had not seen."""
    first = {(t.placement, t.draft, t.strategy, t.concurrency): t for t in reversed(trials)}
    errors = [abs(t.predicted / t.measured - 1) for t in first.values() if t.predicted and t.measured]
    return median(errors) if errors else None


def trace_summary(measured: Measurements) -> TraceSummary | None:
    roles = measured.ranking.roles
    configs = (roles.get("winner"), roles.get("ssd"), roles.get("sd"))
    config = next((each for each in configs if each and each.draft), None)
    traces = measured.searched.predictor.traces
    if config is None or config.draft is None or config.draft not in traces:
        return None
    replayer = traces[config.draft]
    length = roles.get("ssd", config).candidates[0].strategy.draft_length
    a, r = replayer.geometric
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
    predictor = measured.searched.predictor
    points: list[SurfacePoint] = []
    for mode in ("sd", "ssd"):
        if config := measured.ranking.roles.get(mode):
            space = replace(measured.problem.space, mode=(mode,))
            candidates = predictor.candidates(config.deployment, config.candidates[0].concurrency, space)
            best: dict[tuple[int, int], float] = {}
            for candidate, speed in predictor.predict(candidates).items():
                cell = (candidate.strategy.draft_length, candidate.strategy.branches)
                best[cell] = max(best.get(cell, 0.0), speed)
            points += [SurfacePoint(mode, *cell, speed) for cell, speed in sorted(best.items())]
    return tuple(points)
