"""Runs one rank of the target: fills and replays its steps, and has the other ranks do the same."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ssd_kernels.tiles import TileTable
from ssd_runtime.models.reduce_methods import PEER_REDUCTION
from ssd_runtime.outputs import TokenLogprobs
from ssd_runtime.placement import Device
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import EngineSpec, Options, Tiles
from ssd_runtime.steps.constraints import Constraint
from ssd_runtime.steps.copying import Rows, copy_rows
from ssd_runtime.steps.loading import load_model, open_device
from ssd_runtime.steps.moves import Move, path_moves
from ssd_runtime.steps.places import tree_places
from ssd_runtime.steps.rank_group import RankGroup
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.sizes import SCORED_ROWS, batch_ranges, bucket
from ssd_runtime.steps.target_capture import CapturedTarget
from ssd_runtime.steps.target_step import StepShape, TargetStep, head_shape, prefill_shape, verify_shape
from ssd_runtime.workers.messages import encode_json, from_json

_RUN, _CONFIGURE, _MOVE, _SCORE = range(4)  # the messages to other ranks


class TargetRunner:
    """Runs one rank of the target. Rank 0 is called by the engine, and the others `follow` it.

    It claims the thread that builds it, and must be used from that thread.
    """

    def __init__(self, spec: EngineSpec, device: Device, options: Options, group: RankGroup | None = None):
        self._capacity, self._group = spec.capacity, group
        self.backend = open_device(spec.numerics, device, options)
        try:
            loaded = load_model(spec.target, self.backend, spec.capacity, group)
            self.fast_paths = self.backend.fast_paths + ((PEER_REDUCTION,) if loaded.peers else ())
            """Those that passed their check on this rank, and are in use."""
            self.backend.claim_thread()
            self._captured = CapturedTarget(loaded, spec.capacity, options, group)
            self._capture(spec.policy, spec.tiles.target)
            step = next(step for shape, step in self.steps.items() if shape.sampled)
            if hasattr(step, "logits"):  # a back end that records no steps has none yet, and compiles nothing
                step.resample(self._captured.constraints)  # compile before a request needs it
        except BaseException:
            self.backend.close()
            raise

    @property
    def steps(self) -> Mapping[StepShape, TargetStep]:
        return self._captured.steps

    def configure(self, policy: Policy, tiles: Tiles) -> bool:
        """Captures the policy's steps. Returns whether the KV in the pages is still valid."""
        if self._group:
            self._group.send(_CONFIGURE, encode_json([policy, tiles]))
        before = self.tiling.sum_order, self._captured.sizes.scratch
        self._capture(policy, tiles.target)
        return before == (self.tiling.sum_order, self._captured.sizes.scratch)

    def prefill(self, segment: Segment, constraints: Mapping[int, Constraint] | None = None) -> int:
        """Writes the segment's KV, and returns the token that follows it."""
        body, last = segment.split_last()
        return self.verify([last], Strategy("ar"), {}, None, constraints, [body])[0][0]

    def score(
        self, prompt: int, first: int, tokens: Sequence[int], alternatives: int
    ) -> list[TokenLogprobs] | None:
        """Scores the tokens that follow the rows of one of the latest pass's `prompts`, from `first` on.

        Returns None for NaN. It overwrites that pass's `logits`.
        """
        scored, first = [], first + self._spans[len(self._segments) + prompt].start
        for start in range(0, len(tokens), SCORED_ROWS):
            if self._group:
                self._group.send(_SCORE, json.dumps(first + start).encode())
            self._replay_scoring(first + start)
            self._await_ranks()
            part = self._captured.scoring.read(tokens[start : start + SCORED_ROWS], alternatives)
            if part is None:
                return None
            scored += part
        return scored

    def verify(
        self,
        segments: Sequence[Segment],
        strategy: Strategy,
        q: Mapping[int, Rows],
        trees: Mapping[int, Sequence[int]] | None = None,
        constraints: Mapping[int, Constraint] | None = None,
        prompts: Sequence[Segment] = (),
    ) -> list[list[int]]:
        """Returns the target's token after each token of each segment. Segments may differ in length.

        By segment, `q` gives the probabilities that its leading drafted tokens were drawn from, and
        `trees` the parent of each token after the first. The same pass writes the KV of `prompts`, which
        get no tokens, and may be empty.
        """
        segments, max_batch = list(segments), self._capacity.max_batch
        for index, parents in (trees or {}).items():
            scratch = self._capacity.kv_slots + index * strategy.tree_nodes
            places = tree_places(segments[index].start, 1, parents, scratch)
            segments[index] = replace(segments[index], places=places)
        rows = sum(len(each.tokens) for each in segments)
        if prompts:
            read, sizes = sum(len(each.tokens) for each in prompts), self._captured.sizes
            shapes = [prefill_shape(rows + read, self._capacity, sizes)]
            shapes += [head_shape(rows, bool(q), sizes)] if rows else []
        else:
            most = bucket(self._batches[strategy][1], max_batch) if strategy.varies else max_batch
            shapes = [verify_shape(strategy, len(segments), rows, most)]
        return self._run(shapes, segments, prompts, q, constraints)

    def keep(self, last_rows: Sequence[int]) -> None:
        """Leaves in each segment's pages the KV of the path to this row of the latest verify."""
        moves = map(partial(path_moves, page_size=self._capacity.page_size), self._segments, last_rows)
        if joined := list(chain.from_iterable(moves)):
            if self._group:
                self._group.send(_MOVE, json.dumps(joined).encode())
            self._replay_moves(joined)

    def logits(self, segment: int, rows: Iterable[int]) -> NDArray[np.float32]:
        """Returns the latest step's unprocessed logits after these of a segment's sampled rows."""
        logits = self._latest.logits[self._spans[segment]]
        return np.stack([logits[row].cpu().numpy() for row in rows])

    def sum_order(self) -> str | None:
        """Returns a key that is equal for targets that round alike. None if rounding varies with the step."""
        numerics, values = self.backend.numerics, self.tiling.order_values()
        if not numerics.deterministic and (self._group or any(values.values())):
            return None
        ranks = self._group.size if self._group else 1
        return json.dumps([numerics.backend, numerics.activations, numerics.kv, ranks, values])

    def follow(self, kind: int, parts: Sequence[bytes]) -> None:
        """Repeats the step, or the change of configuration, that rank 0 has sent."""
        if kind == _CONFIGURE:
            policy, tiles = json.loads(parts[0])
            self._capture(from_json(Policy, policy), from_json(Tiles, tiles).target)
        elif kind == _MOVE:
            self._replay_moves(json.loads(parts[0]))
        elif kind == _SCORE:
            self._replay_scoring(json.loads(parts[0]))
        else:
            steps = [self.steps[StepShape(*shape)] for shape in json.loads(parts[0])]
            steps[0].inputs.fill([Segment.from_bytes(part) for part in parts[1:]])
            for step in steps:
                step.replay()

    def _capture(self, policy: Policy, tiles: TileTable) -> None:
        self._batches = batch_ranges(policy, self._capacity)
        self._captured.capture(policy, tiles)
        self.tiling = self._captured.tiling

    def _await_ranks(self) -> None:
        if self._group:
            self._group.await_step()

    def _replay_scoring(self, first: int) -> None:
        self._captured.scoring.replay(self._captured.model.final_states(first + SCORED_ROWS)[first:])

    def _replay_moves(self, moves: Sequence[Move]) -> None:
        if step := self._captured.move:
            step.fill(moves)
            step.replay()

    def _run(
        self,
        shapes: Sequence[StepShape],
        segments: Sequence[Segment],
        prompts: Sequence[Segment],
        q: Mapping[int, Rows],
        constraints: Mapping[int, Constraint] | None,
    ) -> list[list[int]]:
        every, steps = [*segments, *prompts], [self.steps[shape] for shape in shapes]
        if self._group:
            self._group.send(_RUN, json.dumps(shapes).encode(), *map(Segment.to_bytes, every))
        self._segments, step = segments, steps[-1]
        self._latest = step
        self._spans = spans = steps[0].inputs.fill(every, {index: len(rows) for index, rows in q.items()})
        for index, rows in q.items():
            copy_rows(step.q[spans[index]][: len(rows), : rows[0].numel()], rows)
        for each in steps:
            each.replay()
        if constraints:
            self._captured.constraints.fill(constraints, self._spans)  # a GPU is running the pass meanwhile
        self._await_ranks()
        if constraints:
            self._captured.constraints.upload()
            step.resample(self._captured.constraints)
        if not segments:
            self.backend.synchronize()  # or the host would queue chunks ahead of requests that arrive
            return []
        tokens = step.tokens.tolist()
        return [tokens[span] for span in spans[: len(segments)]]
