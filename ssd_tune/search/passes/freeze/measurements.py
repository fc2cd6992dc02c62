"""All that a search has measured."""

from collections.abc import Mapping
from dataclasses import dataclass

from ssd_tune.search.passes.confirm.ranking import Ranking
from ssd_tune.search.passes.optimize import SearchResult
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.study.history import History


@dataclass(frozen=True)
class Measurements:
    problem: Problem
    searched: SearchResult
    ranking: Ranking
    history: History
    importances: dict[str, float]
    seconds: float
    pass_seconds: Mapping[str, float]
    runner_warnings: tuple[str, ...]
    interrupted: bool
