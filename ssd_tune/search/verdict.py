"""The result in words: what won, by how much, on which devices, and why SSD did or did not."""

import json
import shlex

from ssd_runtime.spec import EngineSpec
from ssd_tune.search.confirm import Ranking
from ssd_tune.search.site import Setup
from ssd_tune.search.tour import Tour
from ssd_tune.search.trace import ASSUMED_A


def verdict(ranking: Ranking, tour: Tour) -> str:
    winner = ranking.roles["winner"]
    index = 0 if tour.objective.kind == "latency" else -1
    setup = winner.setups[index]
    figure = f"{ranking.speeds[setup].tokens_per_second.value:.1f} tok/s"
    if setup.concurrency > 1 or len(winner.setups) > 1:
        figure += f" at concurrency {setup.concurrency}"
    if setup.strategy.mode != "ar" and setup in ranking.speedups:
        figure += f", {ranking.speedups[setup].text(2, '×')} AR"
    precision = " with an int8 draft" * (winner.draft or "").endswith("(int8)")
    label = winner.label if len(winner.policy.entries) == 1 else f"The policy ({winner.label})"
    config, result = label + precision, f"on {winner.placement}: {figure}"
    if missed := [str(each.concurrency) for each in winner.setups if ranking.merits[each].excess]:
        excess = max(ranking.merits[each].excess for each in winner.setups)
        return (
            f"Nothing meets the limits ({tour.objective}). {config} comes nearest {result}. It is "
            f"{excess:.0%} over a limit at concurrency {', '.join(missed)}."
        )
    if tour.trace_pass is None and winner.site.draft:
        return (
            f"{config} would lead {result}, if {ASSUMED_A:.0%} of drafted tokens were accepted. "
            "On random weights, step times are measured and acceptance is assumed."
        )
    stands = "wins" if ranking.confirmed else "leads, unconfirmed,"
    return f"{config} {stands} {result}. {_why(ranking, tour, index)}"


def _why(ranking: Ranking, tour: Tour, index: int) -> str:
    winner, sd, ssd = ranking.roles["winner"], ranking.roles.get("sd"), ranking.roles.get("ssd")
    if ssd is None:
        return f"SSD was not measured: {_absence(tour)}."
    if winner.mode != "ssd":
        ours, theirs = ssd.setups[index], winner.setups[index]
        reason = _defeat(ours, theirs, ranking, tour)
        return f"SSD on {ssd.placement} reached {_ratio(ours, theirs, ranking):.2f}× that: {reason}."
    index = next(at for at, each in enumerate(winner.setups) if each.strategy.mode == "ssd")
    ours = winner.setups[index]
    drafting, hits = (
        tour.trials.predictor.costs(ours.site).parts(ours).drafting,
        ranking.speeds[ours].hit_rate,
    )
    where = f" at concurrency {ours.concurrency}" * (len(winner.setups) > 1)
    text = f"SSD hides {_ms(drafting)} of drafting behind the verify in {hits or 0:.0%} of its rounds{where}"
    if sd is None:
        return f"{text}."
    return f"{text}, which makes it {_ratio(ours, sd.setups[index], ranking):.2f}× SD on {sd.placement}."


def _ratio(setup: Setup, other: Setup, ranking: Ranking) -> float:
    speed, other_speed = (ranking.speeds[each].tokens_per_second.value for each in (setup, other))
    return speed / other_speed if other_speed else 0.0


def _defeat(ssd: Setup, winner: Setup, ranking: Ranking, tour: Tour) -> str:
    """The times are the cost model's, fitted to the trials."""
    costs, speed = tour.trials.predictor.costs, ranking.speeds[ssd]
    parts = costs(ssd.site).parts(ssd)
    verify, drafting = _ms(parts.verify), _ms(parts.drafting)
    if ranking.merits[ssd].excess > ranking.merits[winner].excess:
        return "it misses the limits"
    if _ratio(ssd, winner, ranking) >= 0.97:
        return f"it is not clearly ahead in {tour.objective}, and a tie goes to the simpler config"
    elsewhere = costs(winner.site).target_pass(ssd.concurrency * (ssd.strategy.lookahead + 1))
    hidden = (speed.hit_rate or 0) * parts.drafting
    if not ssd.site.has_target_of(winner.site) and parts.verify - elsewhere > hidden:
        fewer, more = (each.site.placement_for({"ar"}) for each in (ssd, winner))
        return (
            f"it leaves the target {fewer} in place of {more}, so a verify takes {verify} in place of "
            f"{_ms(elsewhere)}, which costs more than the {_ms(hidden)} of drafting that it hides"
        )
    if parts.branches > parts.verify:
        return f"the draft needs {_ms(parts.branches)} for its branches, and a verify hides only {verify}"
    if winner.strategy.mode == "ar":
        return f"a round yields only {speed.tokens_per_round or 1:.2f} tokens, too few for its wider pass"
    return f"its cache hits in {speed.hit_rate or 0:.0%} of rounds, and there is only {drafting} to hide"


def _absence(tour: Tour) -> str:
    able = [site for site in tour.sites if "ssd" in site.modes]
    if "ssd" not in tour.space.mode:
        return "the search space leaves it out"
    if not any(site.draft for site in tour.sites):
        return "there is no draft"
    if not able:
        return "it needs a device for the draft alone, and no placement here has one"
    if any(each.failure and each.site in {site.name for site in able} for each in tour.trials.observations):
        return "its trials failed"
    return "the search ended first"


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 1 else f"{seconds:.1f} s"


def vllm_flags(spec: EngineSpec) -> str | None:
    """For an AR or SD winner, with the draft length of its smallest batches. vLLM has no SSD."""
    if "ssd" in spec.policy.modes:
        return None
    words = ["vllm", "serve", spec.target.name, "--tensor-parallel-size", str(spec.placement.ranks)]
    words += [
        "--max-num-seqs",
        str(spec.capacity.max_batch),
        "--max-model-len",
        str(spec.capacity.max_context),
    ]
    length = next((entry.strategy.lookahead for entry in spec.policy.entries if entry.strategy.lookahead), 0)
    if spec.draft and length:
        config = {"method": "draft_model", "model": spec.draft.name, "num_speculative_tokens": length}
        words += ["--speculative-config", json.dumps(config)]
    return shlex.join(words)
