"""The tiles pass: tunes one deployment's kernel tiles for the row counts that its steps run."""

from ssd_kernels.tiles import TILE_SCHEMA
from ssd_runtime.spec import Tiles
from ssd_tune.search.candidates import Deployment
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.runner import TileJob, TrialRunner, TunedTiles


def tune_deployment(
    problem: Problem, deployment: Deployment, seconds: float, runner: TrialRunner
) -> TunedTiles:
    """Tunes for the row counts of a plain pass, a verify, a fan-out and a chunk of prefill."""
    batches, chunk = problem.prompts.concurrency, deployment.spec.capacity.prefill_chunk
    target_rows = {1, 4, 8, chunk} | {min(chunk, batch * width) for batch in batches for width in (1, 4)}
    draft_rows = {1, chunk, *batches}
    if deployment.placement.draft_is_worker:
        draft_rows |= {4, *(min(chunk, batch * 12) for batch in batches)}
    key = deployment.hardware
    target = f"{key.target} / {deployment.placement.ranks}" if key else "None"
    devices = {"target": target, "draft": str(key.draft) if key and key.draft else target}
    job = TileJob(seconds, sorted(target_rows), sorted(draft_rows), devices, _inherited(problem, deployment))
    return runner.tune_tiles(deployment, job)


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
