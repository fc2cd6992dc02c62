"""What a change of policy or tiles captures and allocates."""

import gc
import json
import os
import signal
import weakref
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from ssd_kernels.cpu import CpuBackend
from ssd_kernels.registry import open_backend
from ssd_runtime import Engine
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.models.forward import Model
from ssd_runtime.placement import Device
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Options, Tiles
from ssd_runtime.speculation.draft_model.client import RemoteDraft
from ssd_runtime.speculation.draft_model.runner import LocalDraft, load_draft, open_draft_device
from ssd_runtime.speculation.draft_model.wire import DraftMessage
from ssd_runtime.steps import step_cache
from ssd_runtime.steps.sizes import BufferSizes, draft_sizes
from ssd_runtime.steps.target import TargetRunner
from ssd_runtime.timeline import TimelineRecorder
from ssd_runtime.workers.process import WorkerProcess
from support.decoding import AR, eventually, exactly, ids, under

WIDEST = Strategy("ssd", 16, fan_out_budget=48, acceptance="rejection")
PROMPTS, PARAMS = ["A long answer", "Another one"], exactly(24, temperature=1, seed=3)


@pytest.fixture(scope="module")
def wide(tiny_target, tiny_draft):
    sizes = {"max_batch": 2, "prefill_chunk": 8, "max_context": 128}
    with Engine.from_models(tiny_target, tiny_draft, policy=Policy.always(WIDEST), **sizes) as engine:
        yield engine


@pytest.fixture
def both(wide):
    """Configures a target and a draft in this process, and returns what that captured and allocated."""
    spec, made = replace(wide.spec, policy=Policy.always(WIDEST), tiles=Tiles()), Counter()
    capture, allocate = CpuBackend.capture, Model.__init__

    def counted_capture(backend, step):
        made[type(step.__self__).__name__] += 1
        configure.steps.add(step.__self__)
        return capture(backend, step)

    def counted_model(*arguments):
        made["Model"] += 1
        allocate(*arguments)

    def configure(strategy, tiles=spec.tiles):
        made.clear()
        for each in (target, draft):
            each.configure(Policy.always(strategy), tiles)
        return dict(made)

    configure.steps = weakref.WeakSet()
    target = TargetRunner(spec, Device(), Options())
    with (
        closing(target.backend),
        closing(open_draft_device(spec, Device(), Options())) as backend,
        pytest.MonkeyPatch.context() as patch,
    ):
        draft = LocalDraft(load_draft(spec, backend), spec, TimelineRecorder())
        patch.setattr(CpuBackend, "capture", counted_capture)
        patch.setattr(Model, "__init__", counted_model)
        yield configure


def table(engine, source, rows, **changes):
    shape = read_config(source).shapes().layer["down"]
    with closing(open_backend(engine.spec.numerics)) as backend:
        return {shape.key: {rows: {**backend.default_tile(shape, rows), **changes}}}


def test_only_new_steps_are_captured_and_nothing_is_allocated(both):
    visits = {
        AR: {},
        Strategy("sd", 4): {"TargetStep": 2, "ChainStep": 2},
        Strategy("ssd", 4): {"BranchStep": 2},
        Strategy("ssd", 4, fallback="ngram"): {},
        Strategy("ssd", 4, "uniform"): {"BranchStep": 2},
        Strategy("ssd", 4, sharpness=2): {"BranchStep": 2},
        Strategy("ssd", 4, fan_out_budget=48): {"BranchStep": 2},
        Strategy("sd", 4, acceptance="rejection"): {"TargetStep": 2, "ChainStep": 2},
        Strategy("sd", 4, acceptance="rejection", saguaro_c=0.5): {"ChainStep": 2},
    }
    assert {strategy: both(strategy) for strategy in visits} == visits
    assert not any(map(both, [*visits, WIDEST]))


def test_a_tile_recaptures_only_the_steps_that_use_it(wide, both):
    strategy, spec = Strategy("sd", 4), wide.spec
    both(strategy)
    assert both(strategy, Tiles(table(wide, spec.target, 10), table(wide, spec.draft, 1))) == {}
    assert both(strategy, Tiles(table(wide, spec.target, 100, prefetch=0))) == {}
    one_row = Tiles(table(wide, spec.target, 1, prefetch=0), table(wide, spec.draft, 1, prefetch=0))
    assert both(strategy, one_row) == {"TargetStep": 3, "ChainStep": 1, "PrefillStep": 1}
    assert both(strategy) == both(strategy, one_row) == {}


def test_larger_buffers_replace_the_old_ones_and_their_steps(both):
    both(Strategy("sd", 4))
    old = [weakref.ref(step) for step in both.steps if type(step).__name__ == "ChainStep"]
    assert both(replace(WIDEST, fan_out_budget=49)) == {
        "Model": 1, "PrefillStep": 8, "ChainStep": 2, "BranchStep": 2,
    }  # fmt: skip
    assert old and not any(step() for step in old)
    assert both(WIDEST) == {"BranchStep": 2}


def test_the_oldest_spare_steps_are_dropped(both, monkeypatch):
    monkeypatch.setattr(step_cache, "SPARE_STEP_BYTES", 200_000)
    strategies = [Strategy("ssd", 3, fan_out_budget=budget) for budget in range(1, 21)]
    for strategy in strategies:
        both(strategy)
    gc.collect()
    assert 4 <= sum(type(step).__name__ == "BranchStep" for step in both.steps) <= 10
    assert both(strategies[-2]) == {}
    assert both(strategies[0]) == {"BranchStep": 2}


def test_kept_steps_give_the_same_tokens_and_a_request_captures_nothing(wide, monkeypatch):
    coupled = [AR, Strategy("sd", 16), Strategy("ssd", 2), Strategy("ssd", 16, fan_out_budget=48)]
    rejecting = [
        WIDEST,
        Strategy("ssd", 2, acceptance="rejection"),
        Strategy("sd", 3, acceptance="rejection"),
    ]
    first = {each: ids(under(wide, each).generate(PROMPTS, PARAMS)) for each in coupled + rejecting}
    assert all(first[each] == first[AR] for each in coupled)
    monkeypatch.setattr(CpuBackend, "capture", lambda *_: pytest.fail("captured"))
    assert {each: ids(under(wide, each).generate(PROMPTS, PARAMS)) for each in reversed(first)} == first


def test_the_worker_is_told_before_the_target_captures_and_awaited_after(wide, monkeypatch):
    calls = []

    def note(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (calls.append((owner, name)), method(*args))[1])

    order = [(RemoteDraft, "configure"), (TargetRunner, "configure"), (RemoteDraft, "await_ready")]
    for each in order:
        note(*each)
    under(wide, AR)
    assert calls == order


def test_a_restarted_worker_allocates_for_the_widest_policy_so_far(wide, monkeypatch):
    loads, send = [], WorkerProcess.send

    def spy(worker, kind, *parts, **more):
        loads.extend(parts if kind == DraftMessage.LOAD else ())
        send(worker, kind, *parts, **more)

    monkeypatch.setattr(WorkerProcess, "send", spy)
    expected = ids(under(wide, Strategy("ssd", 2)).generate(PROMPTS, PARAMS))
    os.kill(wide.draft_pid, signal.SIGKILL)
    eventually(lambda: wide.status().draft_restarts == 1 and wide.status().draft == "ready")
    sizes = BufferSizes(**json.loads(loads[0])[3])
    assert sizes == draft_sizes(Policy.always(WIDEST), wide.spec.capacity)
    outputs = under(wide, Strategy("ssd", 16, fan_out_budget=48)).generate(PROMPTS, PARAMS)
    assert ids(outputs) == expected and outputs[0].stats.cache_lookups
