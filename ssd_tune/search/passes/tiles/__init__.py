"""The tiles pass: tunes one deployment's kernel tiles for the row counts that its leaders run."""

from collections.abc import Mapping

from ssd_runtime.spec import Tiles
from ssd_runtime.steps.sizes import bucket
from ssd_tune.plan.rounds import RoundShape
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.runner import TileJob, TrialRunner, TunedTiles


def tune_deployment(
    problem: Problem, leaders: Mapping[Candidate, RoundShape], seconds: float, runner: TrialRunner
) -> TunedTiles:
    """Tunes for the row counts that these candidates of one deployment run, in their order."""
    deployment, target_rows, draft_rows = next(iter(leaders)).deployment, [], []
    capacity = deployment.spec.capacity
    for each, shape in leaders.items():
        wide = min(shape.size + shape.variance**0.5, each.strategy.most_drafted)
        target_rows += [each.rows_at(shape.size), each.rows_at(wide)]
        draft_rows += _draft_rows(each, shape) if each.strategy.uses_draft else []
    if problem.objective.counts_prefill:
        target_rows.append(capacity.prefill_chunk)
    key = deployment.hardware
    target = f"{key.target} / {deployment.placement.ranks}" if key else "None"
    devices = {"target": target, "draft": str(key.draft) if key and key.draft else target}
    rows = [list(dict.fromkeys(each)) for each in (target_rows, draft_rows)]
    return runner.tune_tiles(
        deployment, TileJob(seconds, rows[0], rows[1], devices, _inherited(problem, deployment))
    )


def _draft_rows(candidate: Candidate, shape: RoundShape) -> list[int]:
    """Returns the rows of a mean pass over SSD's branches, and of one for a proposal on the spot."""
    strategy, most = candidate.strategy, candidate.deployment.spec.capacity.max_batch
    if not strategy.is_grown:
        return [bucket(candidate.concurrency, most) * rows for rows in (strategy.branches, 1) if rows]
    means = shape.branch_rows / shape.length, shape.draft_rows / shape.passes
    limit = most * max(strategy.branch_rows, strategy.most_drafted)
    return [bucket(max(1, round(candidate.concurrency * rows)), limit) for rows in means if rows]


def _inherited(problem: Problem, deployment: Deployment) -> Tiles | None:
    """Returns an earlier file's tiles, if they were tuned on these devices and still mean the same."""
    old = problem.earlier
    if old is None or not old.tiles_usable:
        return None
    if all(each.hardware != old.hardware for each in problem.deployments):
        return None
    for setup in (old.tuned, *old.baselines.values()):
        same = (setup.placement, setup.numerics) == (deployment.placement, deployment.spec.numerics)
        if same and setup.tiles.target:
            return setup.tiles
    return None
