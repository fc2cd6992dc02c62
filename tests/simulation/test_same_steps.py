"""The simulator against a real engine core whose draft is its target, so that each round's yield is known."""

import random
from dataclasses import dataclass, field

import pytest

from ssd_runtime import Binding, Capacity, Device, Options, Placement, Policy, PolicyEntry, Strategy
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.loop.core import Core
from ssd_runtime.loop.startup import arguments_from_models
from ssd_runtime.requests.inputs import InputProcessor
from ssd_tune.simulation import Request, Server, Work, page_keys, simulate
from support.decoding import AR, exactly

CAPACITY = Capacity(max_batch=5, max_context=96, kv_pages=36, page_size=4, prefill_chunk=16)


@dataclass
class OneSecondSteps:
    prefills: list = field(default_factory=list)
    draft_prefills: list = field(default_factory=list)

    def step_seconds(self, work):
        if work.chunks:
            self.prefills.append(work)
        return 1.0

    def draft_prefill_seconds(self, start, end):
        self.draft_prefills.append((start, end))
        return 0.0

    def round_tokens(self, strategy, request):
        return strategy.lookahead + 1


@pytest.fixture(scope="module", params=["sd", "ssd"])
def core(request, tiny_target):
    placement = Placement(draft="shared") if request.param == "sd" else Placement(draft="cpu", draft_cores=1)
    policy = Policy((PolicyEntry(1, Strategy(request.param, 3)), PolicyEntry(3, AR)))
    spec, _, _ = arguments_from_models(
        tiny_target, tiny_target, policy=policy, placement=placement, **vars(CAPACITY)
    )
    core = Core(spec, Binding((Device(),), Device()), Options())
    yield core
    core.close()


def traffic(seed):
    """Bursts and lulls of prompts that share stems: (tokens, answer, the step of arrival)."""
    rng, now = random.Random(seed), 0
    stems = [rng.choices(range(200), k=40) for _ in range(2)]
    for number in range(30):
        now += rng.choice([0, 0, 0, 2, 40])
        own = [200 + number, *rng.choices(range(200), k=rng.randint(0, 12))]
        yield rng.choice(stems)[: rng.randint(0, 40)] + own, rng.choice([1, *range(2, 40, 4)]), now


def run_engine(core, arrivals, monkeypatch):
    """Returns the steps that read prompts, the draft's prefills, and the figures of each request."""
    prefills, draft_prefills, steps, events = [], [], [], [[] for _ in arrivals]
    schedule, verify, draft = core.scheduler.schedule, core.target.verify, core.proposer._inner._inner._draft
    prefill = draft.prefill

    def spy(segments, *others):
        strategy, batch = steps[-1][:2]
        if prompts := others[-1]:
            rounds, lasts = segments[: len(batch)], segments[len(batch) :]
            spans = tuple((each.start, each.end + (n < len(lasts))) for n, each in enumerate(prompts))
            counts = sum(len(each.tokens) > 1 for each in rounds), sum(each.start + 1 for each in rounds)
            prefills.append(Work(strategy, len(rounds), *counts, spans, len(lasts)))
        return verify(segments, *others)

    monkeypatch.setattr(core.scheduler, "schedule", lambda *a: steps.append(schedule(*a)) or steps[-1])
    monkeypatch.setattr(core.target, "verify", spy)
    monkeypatch.setattr(draft, "prefill", lambda s: draft_prefills.append((s.start, s.end)) or prefill(s))
    inputs = InputProcessor(read_config(core.spec.target), CAPACITY, None)
    while len(steps) <= arrivals[-1][2] or not core.idle:
        for (prompt, answer, arrival), own in zip(arrivals, events, strict=True):
            if arrival == len(steps):
                request = inputs.request(
                    prompt, exactly(answer), lambda e, own=own: own.append((len(steps), e))
                )
                core.scheduler.waiting.append(request)
        core.loop.step()
        core.loop.deliver()
    stats = [own[-1][1].output.stats for own in events]
    figures = [
        (own[0][0], own[-1][0], s.cached_tokens, s.preemptions) for own, s in zip(events, stats, strict=True)
    ]
    return prefills, draft_prefills, figures


@pytest.mark.parametrize(("seed", "max_batch", "budget"), [(0, 5, 16), (1, 4, 9), (2, 2, 3)])
def test_the_simulator_makes_the_engines_steps(core, monkeypatch, seed, max_batch, budget):
    core.reconfigure(core.changed_spec(None, None, max_batch, budget))
    core.scheduler.clear_prefix_cache()
    arrivals, costs, spec = list(traffic(seed)), OneSecondSteps(), core.spec
    prefills, draft_prefills, figures = run_engine(core, arrivals, monkeypatch)

    requests = [Request(len(ids), answer, at, page_keys(ids, 4)) for ids, answer, at in arrivals]
    run = simulate(Server(spec.capacity, spec.policy, costs, spec.placement.draft_is_worker), requests)
    assert costs.prefills == prefills
    assert costs.draft_prefills == draft_prefills
    assert [(r.first_token, r.end, r.cached_tokens, r.preemptions) for r in run.requests] == figures
    assert any(each.cached_tokens for each in run.requests)
    if seed == 0:
        assert any(each.preemptions for each in run.requests)
        assert any(len(work.chunks) > 1 and work.batch for work in prefills)
    else:
        assert any(work.speculating for work in prefills)
