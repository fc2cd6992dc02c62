"""One rank's buffers, and the steps that a policy needs captured over them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ssd_kernels.tiles import TileTable
from ssd_runtime.models.forward import LoadedModel, Model
from ssd_runtime.models.kv_cache import KVCache
from ssd_runtime.policy import Policy
from ssd_runtime.spec import Capacity, Options
from ssd_runtime.steps.constraints import ConstraintInputs
from ssd_runtime.steps.deadlines import failing_after
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.moves import MoveStep
from ssd_runtime.steps.rank_group import RankGroup
from ssd_runtime.steps.scoring import ScoringStep
from ssd_runtime.steps.sizes import SCORED_ROWS, BufferSizes, pass_rows, target_sizes
from ssd_runtime.steps.step_cache import S, StepCache
from ssd_runtime.steps.target_step import StepShape, TargetStep, policy_shapes

_CAPTURE_SECONDS = 300.0  # for one step, which may have to compile its kernels


class CapturedTarget:
    steps: dict[StepShape, TargetStep]
    scoring: ScoringStep
    move: MoveStep | None
    constraints: ConstraintInputs
    model: Model
    _prompts: StepInputs
    _q: Tensor
    _cache: KVCache

    def __init__(self, loaded: LoadedModel, capacity: Capacity, options: Options, group: RankGroup | None):
        self._loaded, self._capacity, self._group = loaded, capacity, group
        self._backend = loaded.backend
        self._capture_seconds = max(_CAPTURE_SECONDS, options.rank_timeout)
        self._kept = StepCache(loaded.backend, loaded.weights.shapes.layers)
        self.sizes = BufferSizes()

    def capture(self, policy: Policy, tiles: TileTable) -> None:
        self._reserve(target_sizes(policy, self._capacity), tiles)
        self.model = self.model.with_tiles(tiles)
        self.tiling = self.model.tiling
        self._prompts.fill([])  # capturing may run a step, which must not write the latest prompt again
        self._barrier()
        # Every rank captures in the same order, largest first so that workspaces are sized once.
        ordered = sorted(
            policy_shapes(policy, self._capacity, self.sizes), key=lambda shape: (-shape.rows, shape)
        )
        with self._kept.selecting():
            self.steps = {shape: self._step(shape) for shape in ordered}
            self.scoring = self._scoring_step()
        self._barrier()

    def _reserve(self, needed: BufferSizes, tiles: TileTable) -> None:
        """Replaces the buffers, and so every step, if they are too small."""
        sizes = self.sizes.covering(needed)
        if sizes == self.sizes:
            return
        if self.sizes.rows:
            del self.steps, self.scoring, self.model, self._q, self._prompts, self.move, self.constraints
            if sizes.scratch > self.sizes.scratch:  # a GPU has no room for two pools, so the KV is lost
                del self._cache
            self._kept.clear()
        if not self.sizes.rows or sizes.scratch > self.sizes.scratch:
            slots = self._capacity.kv_slots + sizes.scratch
            self._cache = KVCache(self._backend, self._loaded.weights.shapes, slots)
        rows = pass_rows(self._capacity, sizes.rows)
        self.model = Model(self._loaded, self._cache, tiles, rows, sizes.rows)
        self._q = self._backend.zeros((sizes.chain_q, self.model.vocabulary), torch.float32)
        self.move = MoveStep(self.model, self._capacity) if sizes.scratch else None
        batch, vocabulary = self._capacity.max_batch, self.model.vocabulary
        self.constraints = ConstraintInputs(self._backend, sizes.rows, batch, vocabulary)
        # A prompt's last token is a segment of its own, so a request may have two.
        self._prompts = StepInputs(self._backend, self._capacity, 2 * batch, rows, rows, sizes.scratch > 0)
        self.sizes = sizes

    def _step(self, shape: StepShape) -> TargetStep:
        key = shape, self.tiling.pass_key(shape.rows, shape.sampled)
        build = partial(TargetStep, self.model, self._capacity, shape, self._q, self._prompts)
        return self._kept.get(key, 0 if shape.is_head else 1, partial(self._in_time, build))

    def _scoring_step(self) -> ScoringStep:
        key = ScoringStep, self.tiling.pass_key(SCORED_ROWS, SCORED_ROWS)
        build = partial(ScoringStep, self.model, self._capacity, self._loaded.weights.config.hidden)
        return self._kept.get(key, 0, partial(self._in_time, build))

    def _in_time(self, build: Callable[[], S]) -> S:
        late = (
            f"Capturing a step took over {self._capture_seconds:g} s, so a collective has probably hung. Run "
            "`ssd-tune bringup`, or raise rank_timeout above that if compiling is this slow here."
        )
        with failing_after(self._capture_seconds, self._group, late):
            return build()

    def _barrier(self) -> None:
        if self._group:
            self._group.barrier()
