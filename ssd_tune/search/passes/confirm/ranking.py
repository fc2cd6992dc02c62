"""The confirm pass's result: the winner and the baselines, each with its own figures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ssd_tune.measure import Interval, Sample, Speed, summarize
from ssd_tune.measure.equality import Agreement, worst
from ssd_tune.measure.estimate import Estimate, Estimates
from ssd_tune.results.evidence import Role, WallClock
from ssd_tune.results.search_record import Timeline
from ssd_tune.search.candidates import HAND_SET, Candidate, CandidateConfig
from ssd_tune.search.objective import Score
from ssd_tune.search.passes.confirm.forecasting import Forecast
from ssd_tune.search.passes.confirm.selection import Selector
from ssd_tune.search.passes.optimize.findings import Findings
from ssd_tune.search.passes.optimize.standings import Standings, score

Roles = Mapping[Role, CandidateConfig]
_AGREEMENT = 0.05
"""Whole requests agree with the estimate if the interval of their ratio comes this near to 1."""


@dataclass(frozen=True)
class Ranking:
    roles: Roles = field(default_factory=dict)
    speeds: Mapping[Candidate, Speed] = field(default_factory=dict)
    speedups: Mapping[Candidate, Interval] = field(default_factory=dict)
    scores: Mapping[Candidate, Score] = field(default_factory=dict)
    wall_clocks: Mapping[Candidate, WallClock] = field(default_factory=dict)
    outputs: Mapping[Role, Agreement] = field(default_factory=dict)
    tile_gains: tuple[Interval, ...] | None = None
    over_chain: Mapping[Candidate, Interval] = field(default_factory=dict)
    """The winner's speed over the best fixed chain's, where its proposals vary."""
    confirmed: bool = False
    timeline: Timeline | None = None
    forecasts: Mapping[CandidateConfig, Forecast] = field(default_factory=dict)


def assign_roles(findings: Findings, standings: Standings, among: Sequence[Candidate] | None = None) -> Roles:
    """Returns each role's config among the timed candidates. The last two roles' may be untimed.

    The pooled estimates choose each mode's best. Among those, the figures that are shown choose the winner.
    """
    timed = [each for each in standings.timed if among is None or each in among]
    selector = Selector(timed, standings.scores.__getitem__)
    found: dict[Role, CandidateConfig | None] = {mode: selector.best([mode]) for mode in ("ar", "sd", "ssd")}
    leader = selector.winner()
    if any(each and each.varies for each in (leader, *found.values())):  # else it is the best SD or SSD
        found["chain"] = selector.best_chain()
    configs = filter(None, [leader, *found.values()])
    if not (finalists := list(dict.fromkeys(each for config in configs for each in config.candidates))):
        return {}
    own = findings.predictor.estimate(finalists, own=True)
    final = Selector(finalists, lambda each: score(findings, each, own.speed(each).value))
    winner, found["ar"] = final.winner(), final.best(["ar"])
    if ssd := found["ssd"]:
        strategy = replace(HAND_SET, acceptance=findings.predictor.problem.space.acceptance[0])
        candidates = tuple(replace(each, strategy=strategy) for each in ssd.candidates)
        found["hand_set_ssd"] = replace(ssd, candidates=candidates)
    if winner and winner.tiles != "default":
        found["winner_default_tiles"] = winner.on_default_tiles()
    found["winner"] = winner
    return {role: config for role, config in found.items() if config}


def rows_of(roles: Roles) -> list[Candidate]:
    """Returns the roles' candidates, the winner's first."""
    return list(dict.fromkeys(each for config in reversed([*roles.values()]) for each in config.candidates))


def rank(findings: Findings, roles: Roles) -> Ranking:
    """Returns the figures of those roles that have been timed."""
    predictor = findings.predictor
    roles = {role: each for role, each in roles.items() if all(map(predictor.is_timed, each.candidates))}
    if "winner" not in roles:
        return Ranking()
    rows = rows_of(roles)
    own, winner = predictor.estimate(rows, own=True), roles["winner"]
    plain = {each.concurrency: each for each in roles["ar"].candidates} if "ar" in roles else {}
    gains: tuple[Interval, ...] | None = () if winner.tiles == "default" else None
    if default := roles.get("winner_default_tiles"):
        gains = tuple(
            own.speed(*pair).interval for pair in zip(winner.candidates, default.candidates, strict=True)
        )
    chain = {each.concurrency: each for each in roles["chain"].candidates} if "chain" in roles else {}
    varying = [each for each in winner.candidates if each.strategy.varies and chain]
    clocks = {each: wall_clock(findings, each) for each in winner.candidates}
    clocks |= {each: wall_clock(findings, each) for each in rows if each.work in predictor.by_clock}
    bases = {each: plain[each.concurrency] for each in rows if plain}
    bases |= {each: each for each, base in bases.items() if each.work == base.work}  # the same timings
    return Ranking(
        roles,
        speeds={each: _speed(findings, own, each) for each in rows},
        speedups={each: own.speed(each, over=base).interval for each, base in bases.items()},
        scores={each: score(findings, each, own.speed(each).value) for each in rows},
        wall_clocks={each: found for each, found in clocks.items() if found},
        outputs={
            role: worst(_agreement(findings, each) for each in roles[role].candidates) for role in roles
        },
        tile_gains=gains,
        over_chain={each: own.speed(each, over=chain[each.concurrency]).interval for each in varying},
    )


def wall_clock(findings: Findings, candidate: Candidate) -> WallClock | None:
    """Compares a candidate's whole requests with its short trials and the replay, net of drift."""
    predictor = findings.predictor
    whole = [each for each in predictor.trials.get(candidate.work, ()) if each.whole]
    samples = findings.requests.get(candidate.work)
    if not (whole and samples):
        return None
    found = predictor.model.measured([(candidate, predictor.shape(candidate))] * 2, [False, True])
    error = math.sqrt(found.covariance.trace() - 2 * found.covariance[0, 1])
    log = found.logs[0] - found.logs[1] + predictor.whole_replay_error(candidate)
    ratio = Estimate(log, 0.0, error, 0, found.freedom).interval
    is_near = (ratio.low or 0) < 1 + _AGREEMENT and (ratio.high or math.inf) > 1 - _AGREEMENT
    speed = summarize(samples)
    followed = candidate.work in predictor.by_clock
    agrees = is_near and not followed
    return WallClock(speed.requests, speed.tokens, speed.tokens_per_second.value, ratio, agrees, followed)


def _agreement(findings: Findings, candidate: Candidate) -> Agreement:
    return findings.outputs.get(candidate.work, "not_compared" if candidate.strategy.lookahead else "equal")


def _speed(findings: Findings, own: Estimates[Candidate], candidate: Candidate) -> Speed:
    predictor, batch, strategy = findings.predictor, candidate.concurrency, candidate.strategy
    by_clock = candidate.work in predictor.by_clock
    trials = [each for each in predictor.trials[candidate.work] if each.whole == by_clock]
    samples: Sequence[Sample] = findings.requests.get(candidate.work, ())
    speed, replayed = own.speed(candidate), predictor.replay(candidate)
    latencies = summarize(samples) if samples else Speed(batch, 0, speed.interval, 0.0)
    found = replace(
        latencies,
        ttft=None,  # a row's latencies are its whole policy's, as served
        tpot=None,
        requests=0,
        samples=len(trials),
        tokens_per_second=speed.interval,
        stream_tokens_per_second=speed.value / batch,
        tokens_per_round=math.exp(own.tokens[own.rows[candidate]]) / batch,
        seconds_per_round=own.round_seconds(candidate).interval,
        rounds=round(sum(each.steps for each in trials)),
    )
    if not strategy.lookahead:
        prompts = len({number for each in trials for number in each.prompts})
        return replace(found, prompts=prompts, tokens=sum(each.tokens for each in trials), rows_per_round=1.0)
    prompts = len(predictor.draft(candidate.deployment).numbers)
    return replace(
        found,
        acceptance=replayed.accepted / max(1, replayed.accepted + replayed.rejections),
        rows_per_round=1 + float(replayed.shape.size),
        copied=replayed.copied / max(1, replayed.tokens),
        hit_rate=replayed.hit_rate if strategy.branches else None,
        prompts=prompts,
        tokens=replayed.tokens + prompts if prompts else 0,
        basis="replay" if prompts else "predicted",
    )
