from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.overrides import TorchFunctionMode

pytest.importorskip("triton")

from ssd_kernels.numerics import Numerics
from ssd_kernels.settings import pack_settings
from ssd_kernels.triton.backend import TritonBackend
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import Capacity
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.constraints import Constraint, pack_biases
from ssd_runtime.steps.segment import Segment
from ssd_tune.selftest.scope import scope_for
from support.capture_safety import CheckingLauncher, UnsafeStep
from support.checkpoints import dense_config
from support.dry_runs import FIXED, VARYING, dry_draft, dry_target

CONFIG = dense_config(1, 32, 64, 4, 2, 16, 100, 64, "bf16", "qwen3", attention_bias=True)
CAPACITY = Capacity(max_batch=4, max_context=64, kv_pages=16, prefill_chunk=8)
TARGETS = [{"ranks": 1}, {"ranks": 4}, {"ranks": 2, "deterministic": False}]


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in {"tolist", "item", "cpu", "__int__", "__bool__", "__index__"}
        return function(*args, **(kwargs or {}))


def reads(action, *arguments):
    with HostReads() as seen:
        action(*arguments)
    return seen.count


def segments(count, width, turn):
    """Each turn has other tokens, positions, pages and sampling settings."""
    settings = pack_settings(temperature=turn, top_k=3 * turn, seed=turn, repetition=1 + turn)
    return [
        Segment([turn + 1] * width, 1 + 20 * turn + n, [n, 5, 9][: 2 + turn], settings) for n in range(count)
    ]


def owners(steps):
    return Counter(type(step.__self__).__name__ for step in steps)


def test_no_step_reads_the_device_or_has_a_shape_that_depends_on_it():
    launcher = CheckingLauncher("meta")
    for variant in TARGETS:
        dry_target(CONFIG, launcher, CAPACITY, **variant)
    dry_draft(CONFIG, launcher, CAPACITY)
    dry_target(CONFIG, launcher, CAPACITY, policy=VARYING)
    dry_draft(CONFIG, launcher, CAPACITY, policy=VARYING)
    steps = {"TargetStep", "ScoringStep", "MoveStep", "PrefillStep", "ChainStep", "BranchStep", "RankingStep"}
    assert set(owners(launcher.captured)) == steps


@pytest.mark.parametrize("variant", TARGETS, ids=str)
def test_the_target_freezes_no_value_and_reads_once_a_round(variant):
    launcher = CheckingLauncher("cpu")
    target = dry_target(CONFIG, launcher, CAPACITY, **variant)
    for turn, biased in enumerate((None, {0: Constraint(pack_biases({3: 1.0}), None)})):
        for size in range(1, 9):
            assert reads(target.prefill, *segments(1, size, turn), biased) == 1
        target.score(0, turn, [turn] * (7 - turn), turn)
        for batch in range(1, 5):
            for strategy in (FIXED.at(batch), Strategy("ar")):
                q = (
                    {0: torch.rand(strategy.lookahead, 100)}
                    if turn and strategy.acceptance == "rejection"
                    else {}
                )
                verified = segments(batch, strategy.lookahead + 1, turn)
                assert reads(target.verify, verified, strategy, q, None, biased) == 1
                for rows, read in product(range(1, (batch - 1) * (strategy.lookahead + 1) + 2), range(4)):
                    ragged = segments(1, rows, turn)
                    judged = {0: torch.rand(1, 100)} if q and rows > 1 else {}
                    prompts = segments(1, read, 1 - turn)
                    assert reads(target.verify, ragged, strategy, judged, None, biased, prompts) == 1
    assert set(launcher.replayed) == set(launcher.captured)


@pytest.mark.parametrize(("model", "ranks"), [("experts", 1), ("windowed", 2)])
def test_other_families_read_nothing_more_and_freeze_no_value(model, ranks):
    config, capacity = (
        read_config(getattr(scope_for("cpu"), model)),
        replace(CAPACITY, max_batch=1, prefill_chunk=2),
    )
    dry_target(config, CheckingLauncher("meta"), capacity, ranks)
    target, strategy = dry_target(config, CheckingLauncher("cpu"), capacity, ranks), FIXED.at(1)
    for turn in (0, 1):
        assert reads(target.prefill, *segments(1, 2, turn)) == 1
        assert reads(target.verify, segments(1, strategy.lookahead + 1, turn), strategy, {}) == 1


def test_the_draft_freezes_no_value_and_its_round_is_one_replay():
    launcher = CheckingLauncher("cpu")
    draft = dry_draft(CONFIG, launcher, CAPACITY)
    for turn in (0, 1):
        for size in range(1, 9):
            assert reads(draft.prefill, *segments(1, size, turn)) == 0
        for largest, strategy in enumerate(map(FIXED.at, (1, 2, 3)), 1):
            for batch in range(1, largest + 1):
                queries = [Query(n, segment) for n, segment in enumerate(segments(batch, 1 + turn, turn))]
                assert reads(draft.draft, queries, strategy) == 1
                sent, before = [Proposal([turn] * strategy.lookahead)] * batch, len(launcher.replayed)
                count = reads(draft.look_ahead, queries, sent, strategy)
                assert count == len(launcher.replayed) - before == (strategy.mode == "ssd")
    assert set(launcher.replayed) == set(launcher.captured)


def test_packed_verifies_and_moves_freeze_no_value():
    launcher = CheckingLauncher("cpu")
    target = dry_target(CONFIG, launcher, CAPACITY, policy=VARYING)
    for turn, (parents, leaf) in enumerate((([0, 0, 2], 3), ([0, 1, 0], 3), ([0, 0], 2))):
        assert reads(target.verify, segments(1, len(parents) + 1, turn), VARYING.at(1), {}, {0: parents}) == 1
        assert reads(target.keep, [leaf]) == 0
    for turn, widths in enumerate(((3, 1), (2, 2), (1, 3, 2), (2, 2, 1, 1))):
        ragged = [segments(4, width, turn % 2)[n] for n, width in enumerate(widths)]
        strategy = VARYING.at(len(widths))
        q = {0: torch.rand(widths[0] - 1, 100)} if strategy.acceptance == "rejection" else {}
        assert reads(target.verify, ragged, strategy, q) == 1
    assert owners(launcher.replayed) == {"TargetStep": 7, "MoveStep": 3}
    assert len(set(launcher.replayed)) == 5  # steps with as many rows are replayed with other contents


@pytest.mark.parametrize("batch", [1, 2], ids=["tree", "confidence"])
def test_a_growing_proposal_freezes_no_value_and_reads_once_a_pass(batch):
    launcher, strategy = CheckingLauncher("cpu"), VARYING.at(batch)
    draft = dry_draft(CONFIG, launcher, CAPACITY, policy=VARYING)
    sent = [Proposal([1, 2, 3], tree=[0, 0, 2])]
    for turn in (0, 1):
        queries = [Query(n, segment) for n, segment in enumerate(segments(batch, 1 + turn, turn))]
        before = len(launcher.replayed)
        count = reads(draft.draft, queries, strategy) + reads(draft.look_ahead, queries, sent, strategy)
        assert count == len(launcher.replayed) - before > 1


class Planted:
    """A step of one op, with room for a fault."""

    def __init__(self, device):
        self.ops = TritonBackend(Numerics("triton"), CheckingLauncher(device))
        self.scores, self.length = self.ops.zeros((4, 50), torch.float32), 2
        self.positions = self.ops.zeros((4,), torch.int32)

    def softmax(self, scores):
        self.ops.softmax(scores, scores)

    def in_torch(self, function):
        self.ops.call_torch(lambda: function(self.scores))


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda s: s.softmax(s.scores[: s.positions[0].item() + 1]), id="item"),
        pytest.param(lambda s: s.softmax(s.scores[: len(s.positions.tolist())]), id="tolist"),
        pytest.param(lambda s: s.in_torch(lambda x: x.zero_() if x.sum() > 0 else None), id="branch on data"),
        pytest.param(lambda s: s.in_torch(lambda x: x[x > 0]), id="boolean mask"),
        pytest.param(lambda s: s.in_torch(torch.unique), id="unique"),
    ],
)
def test_a_host_read_or_data_dependent_shape_is_caught(fault):
    planted = Planted("meta")
    with pytest.raises(UnsafeStep, match="depends on the device's data"):
        planted.ops.capture(lambda: fault(planted))


def test_torch_code_outside_call_torch_is_caught():
    planted = Planted("meta")
    with pytest.raises(UnsafeStep, match="outside call_torch"):
        planted.ops.capture(planted.scores.zero_)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda s: s.softmax(s.scores[: s.length]), id="row count"),
        pytest.param(lambda s: s.softmax(s.scores[s.length :][:1]), id="address"),
        pytest.param(lambda s: s.in_torch(lambda x: x.add_(s.length)), id="scalar"),
        pytest.param(lambda s: [s.softmax(s.scores) for _ in range(s.length)], id="loop count"),
    ],
)
def test_a_frozen_python_value_is_caught(fault):
    planted = Planted("cpu")
    replay = planted.ops.capture(lambda: fault(planted))
    replay()
    planted.length = 3
    with pytest.raises(UnsafeStep, match="frozen"):
        replay()


def test_a_value_frozen_into_the_runtimes_own_step_is_caught():
    target = dry_target(CONFIG, CheckingLauncher("cpu"), CAPACITY)
    for step in target.steps.values():
        step.inputs.layout = replace(step.inputs.layout, offset=5)  # as if a position were passed by value
    with pytest.raises(UnsafeStep, match="frozen"):
        target.prefill(*segments(1, 3, 0))
