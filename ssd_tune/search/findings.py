"""The parts of the record that explain a result: contenders, trials, the trace and the predicted surface."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from ssd_runtime.policy import FanOutName, Strategy
from ssd_tune.results.evidence import ROLE_NAMES, Contender, Result
from ssd_tune.results.search_record import HitCurve, SurfacePoint, TraceSummary, TrialRecord
from ssd_tune.search.confirm import Ranking
from ssd_tune.search.lineup import Lineup
from ssd_tune.search.proposers import setups_of
from ssd_tune.search.replay import is_exact
from ssd_tune.search.tour import Tour

_BUDGETS = (2, 4, 6, 8, 12, 16, 24, 32, 48)
_FAN_OUTS: tuple[FanOutName, ...] = ("adaptive", "geometric", "uniform")


def contenders(ranking: Ranking, tour: Tour) -> tuple[Contender, ...]:
    def results(lineup: Lineup) -> tuple[Result, ...]:
        speeds, devices = ranking.speeds, lineup.placement.devices
        return tuple(
            Result(speeds[each], ranking.speedups.get(each), speeds[each].tokens_per_second.value / devices)
            for each in lineup.setups
        )

    def meets_limits(lineup: Lineup) -> bool | None:
        met = not any(ranking.merits[each].excess for each in lineup.setups)
        return met if tour.objective.has_limits else None

    return tuple(
        Contender(
            role=role,
            placement=lineup.placement,
            draft=lineup.draft,
            policy=lineup.policy,
            label=lineup.label,
            results=results(lineup),
            outputs=ranking.outputs.get(role, "not_compared"),
            replicas=lineup.site.replicas if lineup.draft else lineup.site.plain_replicas,
            meets_limits=meets_limits(lineup),
        )
        for role in ROLE_NAMES
        if (lineup := ranking.roles.get(role))
    )


def trial_records(tour: Tour) -> tuple[TrialRecord, ...]:
    """Those of earlier runs and other workers too. Their clocks restart, so the times are laid end to end."""
    sites, records = {site.name: site for site in tour.sites}, list[TrialRecord]()
    offset = latest = 0.0
    for each in tour.trials.observations:
        if (site := sites.get(each.site)) is None:
            continue
        offset += max(0.0, latest - (offset + each.seconds))
        latest = offset + each.seconds
        placement = site.placement if each.while_loading else site.placement_for({each.strategy.mode})
        record = TrialRecord(
            number=len(records),
            seconds=latest,
            placement=placement,
            draft=None if placement.draft == "none" else site.draft,
            strategy=each.strategy,
            label="Loading" if each.while_loading else each.strategy.label,
            concurrency=each.concurrency,
            state=each.failure or "complete",
            tiles=each.tiles,
            predicted=each.predicted,
            cause=each.cause,
        )
        if not each.failure:
            record = replace(record, measured=tour.trials.speed(site, each), raw=each.raw)
        records.append(record)
    return tuple(records)


def cost_model_error(trials: Sequence[TrialRecord]) -> float | None:
    """Over each setup's first trial, which the model had not seen."""
    first = {(t.placement, t.draft, t.strategy, t.concurrency): t for t in reversed(trials)}
    errors = [abs(t.predicted / t.measured - 1) for t in first.values() if t.predicted and t.measured]
    return median(errors) if errors else None


def trace_summary(ranking: Ranking, tour: Tour) -> TraceSummary | None:
    drafted = [
        lineup for role in ("winner", "ssd", "sd") if (lineup := ranking.roles.get(role)) and lineup.draft
    ]
    replayer = tour.trials.predictor.traces.get(drafted[0].draft or "") if drafted else None
    if replayer is None:
        return None
    length = ranking.roles.get("ssd", drafted[0]).setups[0].strategy.draft_length
    a, r = replayer.geometric
    curves = []
    for name in _FAN_OUTS:
        strategies = [
            Strategy("ssd", length, name, budget, geometric_a=a, geometric_r=r) for budget in _BUDGETS
        ]
        rates = tuple(replayer.replay(each).hit_rate for each in strategies)
        curves.append(HitCurve(name, length, _BUDGETS, rates, is_exact(strategies[0], 0)))
    deep = replayer.replay(Strategy("sd", max(8, length)))
    by_position = tuple(count / max(1, deep.rounds) for count in deep.accepted_at_least)
    return TraceSummary(drafted[0].draft or "", replayer.tokens, by_position, a, r, tuple(curves))


def surface(ranking: Ranking, tour: Tour) -> tuple[SurfacePoint, ...]:
    predictor, points = tour.trials.predictor, list[SurfacePoint]()
    for mode in ("sd", "ssd"):
        if lineup := ranking.roles.get(mode):
            site, level = lineup.site, lineup.setups[0].concurrency
            setups = setups_of(
                site, level, replace(tour.space, mode=(mode,)), predictor.replayer(site).geometric
            )
            best: dict[tuple[int, int], float] = {}
            for setup, speed in zip(setups, predictor.predict(setups), strict=True):
                cell = (setup.strategy.draft_length, setup.strategy.branches)
                best[cell] = max(best.get(cell, 0.0), speed)
            points += [SurfacePoint(mode, *cell, speed) for cell, speed in sorted(best.items())]
    return tuple(points)
