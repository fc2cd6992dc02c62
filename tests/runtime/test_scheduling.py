"""Seeded walks of arrivals, cancels and preemptions through a real engine core, a step at a time."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from ssd_runtime import Engine, InputError
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.loop.core import Core
from ssd_runtime.placement import Binding, Device
from ssd_runtime.policy import Policy, PolicyEntry
from ssd_runtime.requests.inputs import InputProcessor
from ssd_runtime.spec import Capacity, Options
from support.decoding import AR, BOTH, LOOKUP, SD, SSD, SSD_TREE, TREE, exactly, ids, under

CAPACITY = Capacity(max_batch=5, max_context=64, kv_pages=20, page_size=4, prefill_chunk=8)
POLICIES = {
    **{strategy.mode: Policy.always(strategy) for strategy in (AR, SD, SSD)},
    "switching": Policy((PolicyEntry(1, SSD), PolicyEntry(2, SD), PolicyEntry(3, AR))),
    "varying": Policy(tuple(map(PolicyEntry, range(1, 5), (SSD_TREE, TREE, BOTH, LOOKUP)))),
}


@pytest.fixture(scope="module")
def core(engine):
    core = Core(replace(engine.spec, capacity=CAPACITY), Binding((Device(),), Device()), Options())
    yield core
    core.close()


def arrive(core, prompt, params, events):
    request = InputProcessor(read_config(core.spec.target), CAPACITY, None).request(
        prompt, params, events.append
    )
    core.scheduler.waiting.append(request)
    return request


def step(core):
    core.poll()
    core.loop.step()
    core.loop.deliver()


def assert_pages_add_up(scheduler):
    holders = Counter(page for request in scheduler.running for page in request.block_table)
    assert len(holders) + scheduler.free_pages == CAPACITY.kv_pages
    assert len(scheduler.running) <= CAPACITY.max_batch
    for request in scheduler.running:
        written_next = request.block_table[request.computed // CAPACITY.page_size :]
        assert all(holders[page] == 1 for page in written_next)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("policy", POLICIES)
def test_no_leak_no_starvation_and_every_output_is_the_request_run_alone(core, engine, policy, seed):
    core.reconfigure(core.changed_spec(POLICIES[policy], None))
    rng, scheduler, arrivals = random.Random(seed), core.scheduler, []
    stems = [rng.choices(range(256), k=24) for _ in range(3)]
    for _ in range(600):
        roll = rng.random()
        if roll < 0.15:
            prompt = rng.choice(stems)[: rng.randint(1, 24)] + rng.choices(
                range(256), k=rng.choice([0, 0, 5])
            )
            params, events = (
                exactly(rng.randint(1, 35), temperature=rng.choice([0, 1]), seed=len(arrivals)),
                [],
            )
            arrivals.append((prompt, params, events, arrive(core, prompt, params, events)))
        elif roll < 0.19 and (live := [*scheduler.running, *scheduler.waiting]):
            core.loop.cancel(rng.choice(live))
        elif roll < 0.2:
            scheduler.clear_prefix_cache()
        oldest = min([*scheduler.running, *scheduler.waiting], key=lambda each: each.id, default=None)
        before = oldest and oldest.computed
        step(core)
        assert_pages_add_up(scheduler)
        assert oldest is None or oldest.output.finish_reason or oldest.computed > before
    for _ in range(5000):
        step(core)
        if core.idle:
            break
    assert scheduler.free_pages == CAPACITY.kv_pages

    under(engine, AR)
    outputs = [events[-1].output for _, _, events, _ in arrivals]
    for (prompt, params, events, _), output in zip(arrivals, outputs, strict=True):
        (expected,) = ids(engine.generate([prompt], params))
        cancelled = output.finish_reason == "cancelled"
        assert output.token_ids == (expected[: len(output.token_ids)] if cancelled else expected)
        assert [token for delta in events for token in delta.token_ids] == output.token_ids
    assert {output.finish_reason for output in outputs} == {"length", "cancelled"}
    assert any(output.stats.preemptions for output in outputs)
    assert any(output.stats.cached_tokens for output in outputs)


@pytest.mark.parametrize("policy", ["ar", "sd", "ssd"])
def test_a_long_prompt_does_not_stall_a_running_request(core, policy):
    core.reconfigure(core.changed_spec(POLICIES[policy], None))
    core.scheduler.clear_prefix_cache()
    running = arrive(core, [1], exactly(30), [])
    step(core)
    long = arrive(core, [2] * 40, exactly(1), [])
    for chunk in range(1, 5):
        before = len(running.tokens)
        step(core)
        assert long.computed == chunk * (7 if policy == "ar" else 4)  # what the round leaves, or half
        assert len(running.tokens) > before
    for request in (running, long):
        core.loop.cancel(request)


def test_short_prompts_join_the_batch_in_one_step(core):
    core.reconfigure(core.changed_spec(POLICIES["ar"], None))
    requests = [arrive(core, [token] * 3, exactly(9), []) for token in range(3)]
    step(core)
    assert [request.computed for request in requests] == [3, 3, 2]
    assert [request.decoding for request in requests] == [True, True, False]
    for request in requests:
        core.loop.cancel(request)


def test_a_request_that_can_never_fit_is_refused_and_harms_no_other(tiny_target):
    with Engine.from_models(tiny_target, kv_pages=4, page_size=4, max_context=64) as engine:
        stream = engine.stream([1] * 4, exactly(13))
        next(stream)
        with pytest.raises(InputError, match="can never fit the KV pool of 16"):
            engine.generate([[1], [1] * 4], exactly(14))
        assert len(list(stream)[-1].output.token_ids) == 13
        assert len(engine.generate([[1] * 4], exactly(None))[0].token_ids) == 13
