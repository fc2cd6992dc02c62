"""All that a search knows at one moment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ssd_runtime.spec import Tiles
from ssd_tune.measure import Sample
from ssd_tune.measure.equality import Agreement
from ssd_tune.measure.statistics import percentile
from ssd_tune.search.candidates import Candidate, Deployment, Work
from ssd_tune.search.passes.predict import Predictor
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
    """Runs on held-out prompts from an empty prefix cache, which give the latencies."""
    outputs: Mapping[Work, Agreement] = field(default_factory=dict)
    fast_paths: Mapping[Deployment, tuple[str, ...]] = field(default_factory=dict)
    """Those of each deployment's latest run."""
    warnings: tuple[str, ...] = ()
    interrupted: bool = False

    def latencies(self, work: Work) -> tuple[float, float] | None:
        """Returns its requests' TTFT and TPOT at the objective's percentile. None if it has run none."""
        if not (requests := [each for sample in self.requests.get(work, ()) for each in sample.requests]):
            return None
        share = self.predictor.problem.objective.percentile
        ttft = percentile([each.first_token_seconds for each in requests], share)
        return ttft, percentile([each.seconds_per_token or 0.0 for each in requests], share)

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
