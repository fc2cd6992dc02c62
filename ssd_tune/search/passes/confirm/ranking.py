"""The confirm pass's result, and the one that stands in where that pass does not finish."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ssd_tune.measure import Interval, Speed
from ssd_tune.measure.equality import Agreement
from ssd_tune.results.evidence import Role
from ssd_tune.results.search_record import Timeline
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.objective import Score
from ssd_tune.search.passes.confirm.finalists import Shortlist
from ssd_tune.search.passes.confirm.selection import CandidateConfig, Selector
from ssd_tune.search.passes.optimize import SearchResult
from ssd_tune.search.passes.plan import Problem


@dataclass(frozen=True)
class Ranking:
    """The winner and the baselines, with their figures."""

    roles: Mapping[Role, CandidateConfig]
    speeds: Mapping[Candidate, Speed]
    speedups: Mapping[Candidate, Interval]
    scores: Mapping[Candidate, Score]
    outputs: Mapping[Role, Agreement] = field(default_factory=dict)
    confirmed: bool = False
    measured_tokens: int = 0
    warnings: tuple[str, ...] = ()
    timeline: Timeline | None = None
    failure: str | None = None


def assign_roles(selector: Selector, hand_set: CandidateConfig | None) -> dict[Role, CandidateConfig]:
    found: dict[Role, CandidateConfig | None] = {
        "ar": selector.best(["ar"]),
        "sd": selector.best(["sd"]),
        "ssd": selector.best(["ssd"]),
        "hand_set_ssd": hand_set
        if hand_set and set(hand_set.candidates) <= set(selector.candidates)
        else None,
        "winner": selector.winner(),
    }
    return {role: config for role, config in found.items() if config}


def rank_by_trials(problem: Problem, searched: SearchResult) -> Ranking:
    shortlist = Shortlist.of(problem, searched)
    roles, speeds = assign_roles(shortlist.selector, shortlist.hand_set), shortlist.speeds
    candidates = {candidate for config in roles.values() for candidate in config.candidates}
    plain = {each.concurrency: speeds[each] for each in roles["ar"].candidates} if "ar" in roles else {}

    def speed(candidate: Candidate) -> Speed:
        replayed, batch = searched.predictor.replay(candidate), candidate.concurrency
        found = Speed(batch, 0, Interval(speeds[candidate]), speeds[candidate] / batch)
        hit_rate = replayed.hit_rate if replayed.cache_lookups else None
        return replace(found, tokens_per_round=replayed.tokens_per_round, hit_rate=hit_rate)

    return Ranking(
        roles,
        speeds={each: speed(each) for each in candidates},
        speedups={each: Interval(speeds[each] / plain[each.concurrency]) for each in candidates if plain},
        scores={each: shortlist.selector.score_of(each) for each in candidates},
    )
