"""All that a search knows at one moment."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ssd_runtime.spec import Tiles
from ssd_tune.measure import Sample
from ssd_tune.measure.equality import Agreement
from ssd_tune.measure.traffic import Arrivals, Traffic
from ssd_tune.results.service import Service, UnderLoad
from ssd_tune.search.candidates import Candidate, CandidateConfig, Deployment, Work
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.passes.predict.step_fit import Observed
from ssd_tune.search.passes.trace import Trace
from ssd_tune.search.runner import TunedTiles
from ssd_tune.search.space import TileSet


@dataclass(frozen=True)
class Findings:
    predictor: Predictor
    trace: Trace = field(default_factory=Trace)
    loaded: Sequence[Deployment] = ()
    """Those that this search has loaded, though one may have made room for another since."""
    tiles: Mapping[Deployment, TunedTiles] = field(default_factory=dict)
    requests: Mapping[Work, Sequence[Sample]] = field(default_factory=dict)
    """Runs on held-out prompts from an empty prefix cache, which check the estimate."""
    served: Mapping[tuple[CandidateConfig, Arrivals], Sequence[Sample]] = field(default_factory=dict)
    """Runs of the workload's traffic, which give the latencies."""
    observed: Sequence[Observed] = ()
    """The runs that the simulator is fitted to."""
    outputs: Mapping[Work, Agreement] = field(default_factory=dict)
    fast_paths: Mapping[Deployment, tuple[str, ...]] = field(default_factory=dict)
    """Those of each deployment's latest run."""
    warnings: tuple[str, ...] = ()
    interrupted: bool = False

    def under_load(self, config: CandidateConfig, arrivals: Arrivals, simulated: Service | None) -> UnderLoad:
        objective, samples = self.predictor.problem.objective, self.served.get((config, arrivals), ())
        return UnderLoad.of(arrivals, samples, objective.limits, objective.percentile, simulated)

    def sent(self, config: CandidateConfig, arrivals: Arrivals) -> int:
        return sum(len(each.requests) for each in self.served.get((config, arrivals), ()))

    def answer_lengths(self, traffic: Traffic, count: int) -> list[int]:
        """Returns the tokens that each of the first requests gets, by a real answer to its prompt.

        A prompt with no answer borrows one. An answer that was cut goes on as long as the others suggest:
        for the tokens that were written, over the answers that ended.
        """
        requests, answers = list(map(traffic.request, range(count))), self._answers()
        ends = sum(ended for ended, _ in answers.values())
        if traffic.filled or not ends:
            return [each.max_tokens for each in requests]
        more = sum(tokens for _, tokens in answers.values()) // ends
        natural = {n: max(1, tokens if ended else tokens + more) for n, (ended, tokens) in answers.items()}
        others = list(natural.values())
        return [
            min(each.max_tokens, natural.get(each.text, others[each.text % len(others)])) for each in requests
        ]

    def _answers(self) -> dict[int, tuple[bool, int]]:
        """Returns, by prompt, whether a traced or served answer ended by itself, and its tokens."""
        limits, found = self.predictor.problem.prompts.lengths, {}
        for n, traced in next(iter(self.trace.drafts.values()), {}).items():
            limit = min(self.trace.length, limits[n] if limits else math.inf)
            found[n] = len(traced.ranks) < limit, len(traced.ranks)
        for run in self.observed:
            if run.load.ignore_eos or run.load.rounds:
                continue
            for index, (n, each) in enumerate(zip(run.load.seeds, run.sample.requests, strict=False)):
                ended, tokens = found.get(n, (False, 0))
                if not ended and each.tokens > tokens:
                    found[n] = each.ended and each.tokens < run.load.length(index), each.tokens
        return found

    def tiles_of(self, deployment: Deployment, name: TileSet) -> Tiles:
        return self.tiles.get(deployment, TunedTiles()).named(name)

    def repeats_default(self, candidate: Candidate) -> bool:
        """Tells whether this is AR on tuned tiles that leave its passes as the default tiles do."""
        if candidate.strategy.lookahead or candidate.tiles == "default":
            return False
        table, rows = self.tiles_of(candidate.deployment, candidate.tiles).target, candidate.rows
        has_default = "default" in self.tile_sets(candidate.deployment)
        return has_default and not any(rows <= n < 2 * rows for each in table.values() for n in each)

    def tile_sets(self, deployment: Deployment) -> list[TileSet]:
        """Returns the space's tile sets that differ here. One that changes no tile is called `default`."""
        names = self.predictor.problem.space.tiles
        tables = [self.tiles_of(deployment, name) for name in names]
        distinct = [
            (name, table)
            for at, (name, table) in enumerate(zip(names, tables, strict=True))
            if table not in tables[:at]
        ]
        return ["default" if table == Tiles() else name for name, table in distinct]
