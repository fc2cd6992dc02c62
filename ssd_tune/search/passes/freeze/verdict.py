"""The result in words: what won, by how much, on which devices, and why SSD did or did not."""

from dataclasses import astuple

from ssd_runtime.speculation.imposed import imposed_rates
from ssd_tune.plan.rounds import RoundParts
from ssd_tune.results.service import UnderLoad
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.confirm.ranking import Ranking
from ssd_tune.search.passes.freeze.measurements import Measurements
from ssd_tune.search.passes.freeze.summary import meets_limits, under_loads
from ssd_tune.search.passes.predict.geometric import ASSUMED_A


def verdict(measured: Measurements) -> str:
    acceptance, result = measured.problem.acceptance, _result(measured)
    if quantize := measured.ranking.roles["winner"].deployment.spec.target.quantize:
        result += f" The target is rounded to {quantize} in every config, AR too."
    return result if acceptance is None else f"{result} {imposed_rates(acceptance)}"


def _result(measured: Measurements) -> str:
    ranking, objective = measured.ranking, measured.problem.objective
    winner, index = ranking.roles["winner"], 0 if objective.kind == "latency" else -1
    candidate, draft = winner.candidates[index], winner.deployment.spec.draft
    config = winner.label if len(winner.reached) == 1 else f"The policy ({winner.label})"
    if winner.draft and draft and draft.int8:
        config += " with an int8 draft"
    elif winner.draft and draft and draft.quantize:
        config += f" with an {draft.quantize} self draft"
    forecast, loads = ranking.forecasts.get(winner), under_loads(measured, winner)
    speeds = [_decoding(each, ranking, len(winner.candidates) > 1) for each in winner.candidates]
    if forecast and forecast.capacity:
        speeds = [_capacity(forecast.capacity, ranking), *map(_served, loads[: len(measured.problem.loads)])]
    elif forecast and any(each.objective for each in loads):
        speeds = [_served(each) for each in loads]
    result = f"on {winner.placement}: {'; '.join(speeds)}"
    if meets_limits(measured, winner) is False:
        over = {
            str(load.arrivals): (each.value or 0) / each.limit - 1
            for load in loads
            for each in sorted(load.latencies, key=lambda each: (each.value or 0) / each.limit)
            if each.met is False
        } or {"even the lowest rate": forecast.score.excess if forecast else 0.0}
        return (
            f"Nothing meets the limits ({objective}). {config} comes nearest {result}. It is "
            f"{max(over.values()):.0%} over a limit at {', '.join(over)}."
        )
    if measured.problem.assumes_acceptance and draft:
        return (
            f"{config} would lead {result}, if {ASSUMED_A:.0%} of drafted tokens were accepted. "
            "On random weights, step times are measured and acceptance is assumed. To time whole "
            "engines, add model.acceptance=RATE."
        )
    stands = "wins" if ranking.confirmed else "leads, unconfirmed,"
    rounds = f" Its round gives {_round(candidate, ranking)}." if candidate.strategy.lookahead else ""
    if rounds and len(winner.candidates) > 1:
        rounds = f" At batch {candidate.concurrency} its{rounds.removeprefix(' Its')}"
    about = filter(
        None, [_about_proposals(ranking, index), _about_experts(measured), _about_ssd(measured, index)]
    )
    if forecast:
        batch, chunk = winner.capacity.max_batch, winner.capacity.prefill_chunk
        rounds = f" It runs with max_batch={batch} and prefill_chunk={chunk}.{rounds}"
    return f"{config} {stands} {result}.{rounds} {' '.join(about)}"


def _decoding(candidate: Candidate, ranking: Ranking, is_one_of_several: bool) -> str:
    text = f"{ranking.speeds[candidate].tokens_per_second.value:.1f} tok/s"
    if candidate.concurrency > 1 or is_one_of_several:
        text += f" at concurrency {candidate.concurrency}"
    if candidate.strategy.mode != "ar" and candidate in ranking.speedups:
        text += f", {ranking.speedups[candidate].text(2, '×')} AR"
    return text


def _capacity(rate: float, ranking: Ranking) -> str:
    text, plain = f"a simulated {rate:.3g} requests/s within the limits", ranking.roles.get("ar")
    theirs = ranking.forecasts[plain].capacity if plain and plain != ranking.roles["winner"] else None
    return f"{text}, {rate / theirs:.2f}× AR's" if theirs else text


def _served(load: UnderLoad) -> str:
    if load.objective is None:
        return f"also judged at {load.arrivals}"
    whose = "" if load.arrivals.concurrency else " for each request"
    return f"a simulated {load.objective:.1f} tok/s{whose} at {load.arrivals}"


def _about_proposals(ranking: Ranking, index: int) -> str | None:
    """Returns the winner's gain over the best fixed chain, or how lookup fared where AR beat it."""
    winner, sd, chain = ranking.roles["winner"], ranking.roles.get("sd"), ranking.roles.get("chain")
    ours = winner.candidates[index]
    if chain and (gain := ranking.over_chain.get(ours)):
        return f"That is {gain.text(2, '×')} the best fixed chain, {chain.candidates[index].strategy.label}."
    if winner.mode == "ar" and sd and not sd.draft:
        theirs = sd.candidates[index]
        return f"Lookup reached {_ratio(theirs, ours, ranking):.2f}× that, with {_round(theirs, ranking)}."
    return None


def _about_experts(measured: Measurements) -> str | None:
    costs = measured.findings.predictor.model.costs(measured.ranking.roles["winner"].deployment)
    if not costs.target_unread:
        return None
    ratio = costs.target_pass(4) / costs.target_pass(1)
    return (
        f"Each row of a verify reads more of the target's experts, so four take a predicted {ratio:.1f}× one."
    )


def _round(candidate: Candidate, ranking: Ranking) -> str:
    speed = ranking.speeds[candidate]
    tokens = candidate.concurrency * (speed.tokens_per_round or 1)
    text = f"{tokens:.2f} tokens in {_ms(tokens / speed.tokens_per_second.value)}"
    if candidate.strategy.varies and speed.rows_per_round:
        text += f" from {candidate.concurrency * speed.rows_per_round:.1f} rows"
    return f"{text} ({speed.copied:.0%} of the tokens are copied)" if speed.copied else text


def _parts(candidate: Candidate, measured: Measurements) -> RoundParts:
    """Returns the measured time of a round, divided as the cost model divides it."""
    predictor, seconds = measured.findings.predictor, measured.ranking.speeds[candidate].seconds_per_round
    parts = predictor.model.costs(candidate.deployment).parts(predictor.shape(candidate))
    scale = seconds.value / parts.seconds if seconds else 1.0
    return RoundParts(*(scale * each for each in astuple(parts)))


def _about_ssd(measured: Measurements, index: int) -> str:
    ranking = measured.ranking
    winner, sd, ssd = ranking.roles["winner"], ranking.roles.get("sd"), ranking.roles.get("ssd")
    if ssd is None:
        return f"SSD was not measured: {_why_no_ssd(measured)}."
    if winner.mode != "ssd":
        ours, theirs = ssd.candidates[index], winner.candidates[index]
        reason = _why_ssd_lost(ours, theirs, measured)
        ratio = f"{_ratio(ours, theirs, ranking):.2f}× that"
        return f"SSD on {ssd.placement} reached {ratio}, with {_round(ours, ranking)}: {reason}."
    index = next(at for at, each in enumerate(winner.candidates) if each.strategy.mode == "ssd")
    ours = winner.candidates[index]
    hits, waiting = ranking.speeds[ours].hit_rate or 0, _ms(_parts(ours, measured).drafting)
    text = (
        f"Its next proposal is ready in {hits:.0%} of rounds, so a predicted {waiting} of a round is drafting"
    )
    if len(winner.candidates) > 1:
        text += f" at concurrency {ours.concurrency}"
    if sd:
        text += f", which makes it {_ratio(ours, sd.candidates[index], ranking):.2f}× SD on {sd.placement}"
    return f"{text}."


def _ratio(candidate: Candidate, other: Candidate, ranking: Ranking) -> float:
    speed, other_speed = (ranking.speeds[each].tokens_per_second.value for each in (candidate, other))
    return speed / other_speed if other_speed else 0.0


def _why_ssd_lost(ssd: Candidate, winner: Candidate, measured: Measurements) -> str:
    ranking, parts = measured.ranking, _parts(ssd, measured)
    verify, speed = _ms(parts.verify), ranking.speeds[ssd]
    if meets_limits(measured, ranking.roles["ssd"]) is False:
        latencies = (each for load in under_loads(measured, ranking.roles["ssd"]) for each in load.latencies)
        is_measured = any((each.measured or 0) > each.limit for each in latencies)
        return "it misses the limits" if is_measured else "it is predicted to miss the limits"
    if _ratio(ssd, winner, ranking) >= 0.97:
        objective = measured.problem.objective
        return f"it is not clearly ahead in {objective}, and a tie goes to the simpler config"
    if parts.branches > parts.verify:
        return f"its branches take a predicted {_ms(parts.branches)} of that, and a verify hides {verify}"
    fewer, more = ssd.deployment.ar_placement, winner.deployment.ar_placement
    if fewer != more and parts.verify > (elsewhere := _parts(winner, measured).verify):
        return (
            f"it leaves the target {fewer} in place of {more}, so a predicted {verify} of that is the "
            f"verify, against {_ms(elsewhere)}"
        )
    if winner.strategy.mode == "ar":
        return "those are too few tokens for its wider pass"
    hits = speed.hit_rate or 0
    return f"its cache hits in {hits:.0%} of rounds, so a predicted {_ms(parts.drafting)} is drafting"


def _why_no_ssd(measured: Measurements) -> str:
    deployments = measured.problem.deployments
    able = {each.name for each in deployments if "ssd" in each.modes}
    if "ssd" not in measured.problem.space.mode:
        return "the search space leaves it out"
    if measured.problem.space.proposer == ("lookup",):
        return "the search space has only lookup"
    if not any(each.draft for each in deployments):
        return "there is no draft"
    if not able and not {"cpu", "gpu"} <= set(measured.problem.space.draft_placement):
        return "it needs a device for the draft alone, and space.draft_placement allows none that is here"
    if not able:
        return "it needs a device for the draft alone, and no placement here has one"
    if any(each.failure and each.site in able for each in measured.history.results):
        return "its trials failed"
    return "the search ended first"


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 1 else f"{seconds:.1f} s"
