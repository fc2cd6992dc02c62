"""The library as a program meets it."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from ssd_runtime import Engine, EngineError, InputError, Overloaded, SamplingParams
from ssd_runtime.loop.drift import WINDOW, DriftMonitor
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.requests.outputs import token_logprobs
from ssd_runtime.spec import EngineSpec, Tiles, TunedRange
from ssd_runtime.workers.messages import from_json, to_json
from support.decoding import AR, SSD, eventually, exactly, ids, under


@contextmanager
def held(engine):
    """The engine stands still, with one request running."""
    reached, release = threading.Event(), threading.Event()
    ticket = engine.submit(["hold"], exactly(200), lambda *_: (reached.set(), release.wait(60)))
    assert reached.wait(60)
    try:
        yield
    finally:
        ticket.cancel()
        release.set()


def test_many_threads_share_an_engine(engine):
    prompts = [f"prompt {number}" for number in range(24)]
    expected = ids(under(engine, AR).generate(prompts, exactly(30)))
    under(engine, SSD)

    def streamed(prompt):
        return [token for delta in engine.stream(prompt, exactly(30)) for token in delta.token_ids]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(streamed, prompts)) == expected


def test_one_prompt_needs_no_list(engine):
    assert ids(engine.generate("hi", exactly(3))) == ids(engine.generate(["hi"], exactly(3)))
    assert ids(engine.generate([4, 5], exactly(3))) == ids(engine.generate([[4, 5]], exactly(3)))
    assert engine.generate([]) == []


def test_arrays_and_tensors_are_token_ids(engine):
    for prompts in (np.array([4, 5]), [np.array([4, 5])], list(np.array([4, 5])), torch.tensor([[4, 5]])):
        assert [each.prompt_token_ids for each in engine.generate(prompts, exactly(1))] == [[4, 5]]


@pytest.mark.parametrize("prompt", [{"prompt": "hi"}, b"hi", 4])
def test_a_lone_value_of_another_kind_is_not_taken_for_a_batch(engine, prompt):
    with pytest.raises(InputError, match=f"not {type(prompt).__name__}"):
        engine.generate(prompt)


def test_a_strategy_may_hold_numpy_numbers(engine):
    under(engine, Strategy("ssd", np.int64(2), list(np.arange(3)), sharpness=np.float32(1)))
    assert engine.generate("hi", exactly(9))[0].stats.history[0].drafted == 2


def test_closing_a_stream_cancels_its_request(tiny_target):
    with Engine.from_models(tiny_target, max_context=2048) as engine:
        stream = engine.stream("hello", exactly(2000))
        next(stream)
        with held(engine):
            stream.close()
            generated = engine.status().generated_tokens
        eventually(lambda: engine.status().free_pages == engine.status().pages)
        assert engine.status().generated_tokens <= generated + 2


@pytest.mark.parametrize(
    ("receiver", "error"), [(lambda *_: 1 / 0, "ZeroDivisionError"), (lambda *_: sys.exit(), "SystemExit")]
)
def test_a_receiver_that_raises_loses_only_its_own_request(engine, caplog, receiver, error):
    engine.submit(["bad"], exactly(100), receiver)
    assert len(engine.generate(["good"], exactly(20))[0].token_ids) == 20
    assert engine.status().running == 0
    assert error in caplog.text


def test_a_full_queue_refuses_and_closing_fails_what_is_left(tiny_target):
    events = []
    with Engine.from_models(tiny_target, max_batch=1, max_queue=2) as engine, held(engine):
        engine.submit(["a", "b"], exactly(5), lambda _, event: events.append(event))
        with pytest.raises(Overloaded, match="3 of at most 3"):
            engine.generate(["c"])
        assert engine.status().waiting == 2
        threading.Thread(target=engine.close).start()
        eventually(lambda: engine.status().failure)
    eventually(lambda: len(events) == 2)
    assert all(isinstance(event, EngineError) for event in events)
    with pytest.raises(EngineError, match="closed"):
        engine.generate(["d"])


def test_a_refused_reconfiguration_leaves_the_engine_running(tiny_target, tiny_draft):
    with Engine.from_models(tiny_target, tiny_draft, mode="sd") as engine:
        with pytest.raises(InputError, match="device for the draft alone"):
            engine.reconfigure(Policy.always(SSD))
        with pytest.raises(InputError, match=r"Pass Policy\.always"):
            engine.reconfigure(AR)
        assert engine.generate(["hello"], exactly(9))[0].stats.drafted > 0
        with pytest.raises(InputError, match=r"attention/4x2x16 at .* cannot run"):
            engine.reconfigure(tiles=Tiles({"attention/4x2x16": {4: {"nonsense": 1}}}))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ([260], "260 is not a token id"),
        ([-1], "-1 is not a token id"),
        ([1.5], "1.5 is not a token id"),
        (b"bytes", "not bytes"),
        (None, "not NoneType"),
        ([1] * 256, "256 tokens, but the context holds 256"),
    ],
)
def test_bad_prompts(engine, prompt, message):
    with pytest.raises(InputError, match=message):
        engine.generate(["fine", prompt])


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"min_tokens": 17},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_k": -2},
        {"min_p": 1.1},
        {"seed": 2**64},
        {"seed": True},
        {"stop": [""]},
        {"stop": 3},
        {"stop_token_ids": 3},
        {"ignore_eos": "false"},
        {"logprobs": 21},
        {"repetition_penalty": 0},
        {"presence_penalty": 3},
    ],
    ids=str,
)
def test_bad_sampling_params_name_their_field(settings):
    with pytest.raises(InputError, match=next(iter(settings))) as refusal:
        SamplingParams(**settings)
    assert refusal.value.field in settings


def test_extreme_sampling_params_that_leave_one_token_are_greedy(engine):
    extremes = [{"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}, {"temperature": 1e-30, "top_k": 10**12}]
    params = [exactly(20), *(exactly(20, **{"temperature": 1, **each}) for each in extremes)]
    greedy, *others = ids(under(engine, SSD).generate(["hello"] * 5, params))
    assert others == [greedy] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_lenght": 3}, "Did you mean 'draft_length'"),
        ({"mode": "sdd"}, "Unknown mode 'sdd'"),
        ({"mode": "sd"}, "need a draft model"),
        ({"fan_out": [1, 2]}, "lists 2 positions"),
        ({"fan_out": [0, 0, 0, 0]}, "fan_out adds up to 0"),
        ({"placement": "cpu"}, "Placement, not a str"),
        ({"int8_draft": "false"}, "True or False"),
        ({"draft_timeout": 0}, "draft_timeout must be a number above 0"),
    ],
)
def test_bad_settings(tiny_target, settings, message):
    with pytest.raises(InputError, match=message):
        Engine.from_models(tiny_target, **settings)


def test_logprobs_are_the_unprocessed_distribution():
    found = token_logprobs(np.log(np.array([0.1, 0.6, 0.3], np.float32)) + 5, 0, 2)
    assert found.logprob == pytest.approx(np.log(0.1))
    assert dict(found.top) == pytest.approx({1: np.log(0.6), 2: np.log(0.3)})
    assert list(dict(found.top)) == [1, 2]


def test_a_spec_survives_the_trip_to_a_worker(engine):
    policy, tiles = Policy.always(Strategy("ssd", 2, (1, 2, 3))), Tiles({"a": {4: {"b": 2}}})
    spec = EngineSpec(**{**vars(engine.spec), "policy": policy, "tiles": tiles})
    assert from_json(EngineSpec, to_json(spec)) == spec


@pytest.mark.parametrize(
    ("step", "reason"),
    [((9, 3, 1), "batch size averages 9.0"), ((2, 1, 1), "acceptance is 50%"), ((4, 4, 1), None)],
)
def test_drift_is_reported_once_and_clears(step, reason, caplog):
    watch = DriftMonitor(TunedRange(1, 4, 0.75))
    for _ in range(3 * WINDOW):
        watch.observe(*step)
    assert watch.reason is None if reason is None else reason in watch.reason
    assert caplog.text.count("time to retune") == (reason is not None)
    for _ in range(WINDOW):
        watch.observe(1, 3, 1)
    assert watch.reason is None


def test_live_acceptance_reaches_the_status(tiny_target):
    with Engine.from_models(tiny_target, tiny_target, mode="sd", tuned_range=TunedRange(1, 1, 0.5)) as engine:
        for prompt in "ab":
            engine.generate([prompt], exactly(1100))
        assert "acceptance is 100%" in engine.status().drift
