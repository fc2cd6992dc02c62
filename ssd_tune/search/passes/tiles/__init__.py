"""The tiles pass: tunes one deployment's kernel tiles for the row counts that its leaders run."""

from collections.abc import Sequence

from ssd_kernels.tiles import TILE_SCHEMA
from ssd_runtime.spec import Tiles
from ssd_runtime.steps.sizes import bucket
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.runner import TileJob, TrialRunner, TunedTiles


def tune_deployment(
    problem: Problem, leaders: Sequence[Candidate], seconds: float, runner: TrialRunner
) -> TunedTiles:
    """Tunes for the row counts that these candidates of one deployment run, in their order."""
    deployment, target_rows, draft_rows = leaders[0].deployment, [], []
    capacity = deployment.spec.capacity
    for each in leaders:
        batch, strategy = bucket(each.concurrency, capacity.max_batch), each.strategy
        target_rows.append(each.rows)
        draft_rows += [batch * rows for rows in (strategy.branches, 1) if rows and strategy.lookahead]
    if problem.objective.counts_prefill:
        target_rows.append(capacity.prefill_chunk)
    key = deployment.hardware
    target = f"{key.target} / {deployment.placement.ranks}" if key else "None"
    devices = {"target": target, "draft": str(key.draft) if key and key.draft else target}
    rows = [list(dict.fromkeys(each)) for each in (target_rows, draft_rows)]
    return runner.tune_tiles(
        deployment, TileJob(seconds, rows[0], rows[1], devices, _inherited(problem, deployment))
    )


def _inherited(problem: Problem, deployment: Deployment) -> Tiles | None:
    """Returns an earlier file's tiles, if they were tuned on these devices and still mean the same."""
    old = problem.earlier
    if old is None or old.tile_schema != TILE_SCHEMA:
        return None
    if all(each.hardware != old.hardware for each in problem.deployments):
        return None
    for setup in (old.tuned, *old.baselines.values()):
        same = (setup.placement, setup.numerics) == (deployment.placement, deployment.spec.numerics)
        if same and setup.tiles.target:
            return setup.tiles
    return None
