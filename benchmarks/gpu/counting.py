"""Lists the ops of whole steps."""

from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

from ssd_kernels.triton.launcher import DryLauncher, Launch
from ssd_runtime.policy import MAX_DRAFT_LENGTH, Policy, Strategy
from ssd_runtime.spec import Capacity, Tiles
from tests.support import dry_runs

CONTEXT, PREFILL_ROWS, RANKS = 512, 1024, (4, 8)
_CAPACITY = Capacity(max_batch=4, prefill_chunk=PREFILL_ROWS)
_PREFILL, _VERIFY, _HEAD = 0, 1, 4
_ONE_PROGRAM = 2


@dataclass(frozen=True)
class Op:
    name: str
    """A kernel's, or "collective", or "torch" for any other call."""
    dependent: bool = False
    """Whether it is launched so that it may start while the kernel before it ends."""
    weights: int = 0
    spilled: int = 0
    """Bytes of partial sums that are stored, to be read again."""
    other: int = 0
    """Bytes of keys and values, or of the residual stream."""
    received: int = 0
    """Bytes from other GPUs."""
    operations: int = 0


def kernel_op(launch: Launch, positions: list[int]) -> Op:
    """Counts a launch's bytes from its own arguments. `positions` are those of one request's rows."""
    given, name = launch.arguments, launch.kernel.__name__
    op = Op(name, bool(given.get("launch_pdl")))
    if name in ("linear", "linear_rope", "expert_linear"):
        sums, splits = given["rows"] * given["columns"], launch.grid[2]
        spilled = 4 * splits * sums if splits > 1 else 0
        weights = sum(
            part.nbytes for part in map(given.get, ("weight", "scale", "zeros")) if part is not None
        )
        if experts := given.get("EXPERTS"):  # each row chooses at random
            weights = round(
                weights * (1 - (1 - given["ACTIVE"] / experts) ** (given["rows"] / given["ACTIVE"]))
            )
        return replace(op, weights=weights, spilled=spilled, operations=2 * sums * given["inputs"])
    if name == "attend":
        requests, size = len(given["queries"]) // len(positions), given["DIM"]
        pairs, whole = requests * given["heads"], given.get("MERGE") == _ONE_PROGRAM
        window = given.get("WINDOW") or positions[-1] + 1
        splits = sum(min(launch.grid[2], position // given["BLOCK_N"] + 1) for position in positions)
        span = min(positions[-1] + 1, window + len(positions) - 1)
        keys = requests * given["kv_heads"] * span * size * given["keys"].itemsize
        products = 3 if whole else 2  # one program finds the largest score first
        operations = 2 * products * pairs * size * sum(min(position + 1, window) for position in positions)
        spilled = 0 if whole else 4 * pairs * splits * (size + 2)
        return replace(op, spilled=spilled, other=2 * keys, operations=operations)
    if name in ("add_rms_norm", "reduce_rms_norm"):
        part, peers = given["residual"].nbytes, given.get("RANKS", 1) - 1
        return replace(
            op, other=(given.get("part_count", 1) + 2) * part + given["out"].nbytes, received=peers * part
        )
    if name == "sum_experts":
        return replace(op, other=given["products"].nbytes + given["out"].nbytes)
    return op


class CountingRank(dry_runs.LoneRank):
    received = 0

    def all_gather(self, parts: Any, part: Any) -> None:
        self.received = (self.size - 1) * part.nbytes

    def all_to_all(self, received: Any, sent: Any) -> None:
        self.received = (self.size - 1) * sent.nbytes // self.size


def steps(config: Any, ranks: int, int8: bool = False, context: int = CONTEXT) -> dict[int, list[Op]]:
    """Returns one rank's ops on sm_90, by row count: verifies of up to 32 rows, and a prefill."""
    launcher, group, one_layer = DryLauncher(90), CountingRank(ranks), dry_runs.blank_model

    def all_layers(*arguments: Any) -> Any:
        loaded = one_layer(*arguments, int8=int8)
        if hasattr(config, "layer_specs"):
            whole = replace(loaded.weights.config, layer_specs=config.layer_specs)
            kinds = {layer.spec: layer for layer in loaded.weights.layers}
            layers = tuple(kinds[spec] for spec in whole.layer_specs)
        else:  # an earlier commit
            whole = replace(loaded.weights.config, layers=config.layers)
            layers = loaded.weights.layers * config.layers
        shapes = whole.shapes(ranks) if hasattr(whole, "rounded") else whole.shapes(ranks, int8)
        weights = replace(loaded.weights, config=whole, shapes=shapes, layers=layers)
        return replace(loaded, weights=weights, group=loaded.group and group)

    def torch_op(call: Any) -> Op:
        group.received = 0
        call()
        return Op("collective" if group.received else "torch", received=group.received)

    def ops(kind: int, requests: int, width: int) -> list[Op]:
        positions = [*range(width)] if kind == _PREFILL else [*range(context - width, context)]
        steps = {shape[:3]: step for shape, step in runner.steps.items()}  # none of them is packed
        recorded = launcher.record(steps[kind, requests, width].replay)
        if kind == _PREFILL:
            recorded = [*recorded, *launcher.record(steps[_HEAD, 1, 1].replay)]
        return [
            kernel_op(work, positions) if isinstance(work, Launch) else torch_op(work) for work in recorded
        ]

    with patch.object(dry_runs, "blank_model", all_layers):
        runner = dry_runs.dry_target(config, launcher, _CAPACITY, ranks)
    found = {PREFILL_ROWS: ops(_PREFILL, 1, PREFILL_ROWS)}
    for length in range(MAX_DRAFT_LENGTH, 0, -1):
        runner.configure(Policy.always(Strategy("sd", length)), Tiles())
        found[length + 1] = ops(_VERIFY, 1, length + 1)
        if length == 7:
            found |= {8 * requests: ops(_VERIFY, requests, 8) for requests in (3, 4)}
    return found | {1: ops(_VERIFY, 1, 1)}
