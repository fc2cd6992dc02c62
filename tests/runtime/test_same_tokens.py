"""Under one numerics, every way of decoding gives the tokens of plain decoding, exactly."""

import random
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import pytest

from ssd_kernels.numerics import Numerics
from ssd_kernels.registry import open_backend
from ssd_runtime import Engine, SamplingParams
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.policy import Policy, PolicyEntry, Strategy
from ssd_runtime.spec import Tiles
from support.checkpoints import make_checkpoint
from support.decoding import AR, SD, SSD, SSD_TREE, TREE, VARYING, exactly, ids, label, random_tiles, under

PROMPTS = ["Why is the sky blue?", "a", "def f(x):\n" * 5, [5, 6, 7, 8], "one two three " * 3, "Zürich"]
PARAMS = [
    exactly(40, logprobs=3),
    exactly(33, temperature=1, seed=1),
    exactly(25, temperature=0.7, top_p=0.8, seed=2**63 + 5, logprobs=0),
    exactly(40, temperature=1.3, top_k=5, min_p=0.05, seed=-3),
    exactly(30, repetition_penalty=1.4, presence_penalty=0.5, frequency_penalty=0.3),
    SamplingParams(
        max_tokens=40, min_tokens=9, stop_token_ids=range(0, 256, 8), seed=4, frequency_penalty=-1
    ),
]


def essence(outputs):
    return [(each.token_ids, each.text, each.finish_reason, each.logprobs) for each in outputs]


def alone(engine, prompts=PROMPTS, params=PARAMS):
    return [engine.generate([prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)]


@pytest.fixture(scope="module")
def plain(engine):
    assert engine.backend_name == "cpu"
    return essence(alone(under(engine, AR)))


@pytest.mark.parametrize(
    "strategy",
    [
        AR,
        *(Strategy(mode, length) for mode in ("sd", "ssd") for length in (1, 2, 3, 4, 5, 6, 7, 8, 16)),
        Strategy("ssd", 3, "uniform", 12),
        Strategy("ssd", 3, "uniform", 1),
        Strategy("ssd", 4, "geometric", 9),
        Strategy("ssd", 2, (3, 0, 2)),
        Strategy("ssd", 3, fallback="ngram", fan_out_budget=2),
        Strategy("ssd", 3, sharpness=2.0, fan_out_budget=128),
        *VARYING,
        Strategy("sd", 5, tree_nodes=1),
        Strategy("sd", 16, tree_nodes=127),
        Strategy("sd", 6, tree_nodes=12, proposer="both", min_confidence=0.05),
        Strategy("sd", 6, tree_nodes=4, proposer="lookup", acceptance="rejection"),
        Strategy("sd", 16, min_confidence=1, proposer="both"),
        Strategy("ssd", 3, proposer="both"),
        Strategy("ssd", 16, min_confidence=0.1, fan_out="geometric"),
        Strategy("ssd", 6, tree_nodes=31, fan_out_budget=24, sharpness=2),
        Strategy("ssd", 3, (1, 0, 2, 1), tree_nodes=6, proposer="both", fallback="ngram"),
    ],
    ids=label,
)
def test_every_strategy_alone_and_in_a_batch(engine, plain, strategy):
    assert essence(alone(under(engine, strategy))) == plain
    batch = under(engine, strategy).generate(PROMPTS, PARAMS)
    assert essence(batch) == plain
    assert (sum(each.stats.accepted for each in batch) > 0) == (strategy.mode != "ar")
    assert (sum(each.stats.cache_hits for each in batch) > 0) == (strategy.mode == "ssd")


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_rejection_is_greedy_matching_at_temperature_zero(engine, plain, mode):
    under(engine, Strategy(mode, acceptance="rejection", saguaro_c=0.3))
    outputs = essence(engine.generate(PROMPTS, PARAMS))
    assert [outputs[0], outputs[4]] == [plain[0], plain[4]]


def test_the_policy_switches_in_mid_request_and_back(engine):
    policy = Policy((PolicyEntry(1, SSD), PolicyEntry(2, Strategy("sd", 2)), PolicyEntry(3, AR)))
    params = [exactly(120, temperature=0.8, seed=7), exactly(50), exactly(25)]
    prompts = ["a" * 15, "b", "c"]
    expected = ids(under(engine, AR).generate(prompts, params))
    outputs, ended = [None] * 3, SimpleQueue()

    def deliver(first, index, delta):
        if first == 0 and not others:  # they arrive when the first has had a round alone
            seen.append(delta)
            if len(seen) == 2:
                others.append(engine.submit(prompts[1:], params[1:], partial(deliver, 1)))
        if delta.output:
            ended.put((first + index, delta.output))

    seen, others = [], []
    under(engine, policy).submit(prompts[:1], params[0], partial(deliver, 0))
    for index, output in (ended.get(timeout=120) for _ in prompts):
        outputs[index] = output
    assert ids(outputs) == expected
    lengths = [each.drafted for each in outputs[0].stats.history[:-1]]
    phases = [length for length, before in zip(lengths, [None, *lengths], strict=False) if length != before]
    assert phases[:3] == [4, 0, 2]
    assert phases[-1] == 4
    assert any(each.hit for each in outputs[0].stats.history[-8:])


@pytest.mark.parametrize("seed", range(4))
def test_any_tiles(engine, plain, seed):
    backend, shapes = open_backend(engine.spec.numerics), read_config(engine.spec.target).shapes()
    rng = random.Random(seed)
    try:
        engine.reconfigure(
            tiles=Tiles(random_tiles(backend, shapes, rng), random_tiles(backend, shapes, rng))
        )
        for strategy in (AR, SD, SSD, SSD_TREE):
            assert essence(under(engine, strategy).generate(PROMPTS, PARAMS)) == plain
    finally:
        engine.reconfigure(tiles=Tiles())
        backend.close()


@pytest.mark.parametrize("seed", range(12))
def test_random_lengths_pages_stops_and_batches(engine, tiny_target, tiny_draft, seed):
    rng = random.Random(seed)
    prompts = [
        rng.choices(range(97, 100), k=rng.choice([1, 2, 7, 8, 16, 33])) for _ in range(rng.randint(1, 9))
    ]
    free = [
        exactly(rng.randint(1, 40), temperature=rng.choice([0, 0.5, 1]), seed=rng.getrandbits(40), top_k=20)
        for _ in prompts
    ]
    params = []
    for each, output in zip(free, under(engine, AR).generate(prompts, free), strict=True):
        start = rng.randrange(len(output.text) + 1)
        stops = [
            {},
            {"stop": output.text[start : start + 3] or "x"},
            {"stop_token_ids": output.token_ids[-3:]},
        ]
        params.append(replace(each, **rng.choice(stops)))
    expected = essence(alone(engine, prompts, params))

    page_size = rng.choice([1, 3, 8, 16])
    with Engine.from_models(
        tiny_target,
        tiny_draft,
        mode="ssd" if seed % 6 == 0 else "sd",
        draft_length=rng.randint(1, 9),
        int8_draft=seed % 2 == 0,
        **({"proposer": "both", "min_confidence": 0.1} if seed % 3 == 0 else {}),
        tree_nodes=rng.randint(2, 20) if seed % 4 in (1, 2) else 0,
        page_size=page_size,
        kv_pages=-(-rng.randint(73, 200) // page_size),
        prefill_chunk=rng.choice([1, 5, 64]),
        max_batch=rng.randint(1, 11),
        max_context=73,
    ) as other:
        assert essence(other.generate(prompts, params)) == expected
        assert other.status().free_pages == other.status().pages


def test_on_the_reference_back_end(tiny_target, tiny_draft):
    with Engine.from_models(tiny_target, tiny_draft, numerics=Numerics("reference"), max_batch=3) as engine:
        prompts, params = PROMPTS[:3], [replace(each, max_tokens=14) for each in PARAMS[:3]]
        expected = ids(alone(under(engine, AR), prompts, params))
        for strategy in (SD, Strategy("ssd", 2, fan_out_budget=4), Strategy("sd", 2, tree_nodes=4)):
            assert ids(under(engine, strategy).generate(prompts, params)) == expected


@pytest.mark.parametrize(("target_size", "draft_size"), [(260, 320), (320, 260)])
def test_vocabularies_padded_differently(tmp_path, target_size, draft_size):
    target = make_checkpoint(tmp_path / "target", vocab_size=target_size)
    draft = make_checkpoint(tmp_path / "draft", like=target, noise=0.1, vocab_size=draft_size)
    with Engine.from_models(target, draft, mode="sd") as engine:
        outputs = engine.generate(PROMPTS, PARAMS)
        assert ids(outputs) == ids(under(engine, AR).generate(PROMPTS, PARAMS))
        assert ids(outputs) == ids(under(engine, TREE).generate(PROMPTS, PARAMS))
        rejecting = under(engine, Strategy("sd", acceptance="rejection")).generate(PROMPTS, PARAMS)
    assert max(map(max, ids(rejecting))) < target_size
    assert all(sum(each.stats.accepted for each in run) for run in (outputs, rejecting))


def test_real_smollm2():
    target, draft = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
    chats = [
        [{"role": "user", "content": text}] for text in ("What is the capital of France?", "Write a haiku.")
    ]
    params = [SamplingParams(max_tokens=20, temperature=0), SamplingParams(max_tokens=20, seed=3)]
    with Engine.from_models(target, draft, int8_draft=True, max_batch=2, max_context=128) as engine:
        under(engine, AR)
        expected = [engine.chat(chat, each)[0] for chat, each in zip(chats, params, strict=True)]
        assert "Paris" in expected[0].text
        for strategy in (SD, Strategy("ssd", 3, fan_out_budget=6)):
            outputs = under(engine, strategy).chat(chats, params)
            assert essence(outputs) == essence(expected)
            assert outputs[0].stats.accepted > 0
