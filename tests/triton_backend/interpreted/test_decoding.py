"""A small model on Triton's kernels, through the whole engine. The draft worker inherits the interpreter."""

from unittest.mock import patch

import pytest

from ssd_kernels.numerics import Numerics
from ssd_runtime import Engine, SamplingParams, StructuredOutputsParams
from ssd_runtime.placement import Binding, Device, Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.speculation.draft_model import client
from ssd_runtime.steps.moves import MoveStep
from support.checkpoints import make_checkpoint
from support.families import family_checkpoint

PROMPTS = [[256, *b"Why is the sky"], [256, *b"1 + 1"], [256, *b"abc"]]
PARAMS = [
    SamplingParams(max_tokens=7, temperature=0, ignore_eos=True),
    SamplingParams(max_tokens=5, temperature=0.8, top_k=3, seed=5, ignore_eos=True, repetition_penalty=1.2),
    SamplingParams(
        max_tokens=6, temperature=0, ignore_eos=True, repetition_penalty=0.1, frequency_penalty=-2
    ),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    target = make_checkpoint(
        tmp_path_factory.mktemp("target"), dtype="fp32", num_hidden_layers=1, intermediate_size=64,
        hidden_size=32, num_attention_heads=2, num_key_value_heads=1,
    )  # fmt: skip
    return target, make_checkpoint(tmp_path_factory.mktemp("draft"), seed=1, like=target, noise=0.1)


def open_engine(models, backend, **settings):
    capacity = {"max_batch": 2, "max_context": 64, "kv_pages": 16, "page_size": 8, "prefill_chunk": 8}
    return Engine.from_models(*models, numerics=Numerics(backend), prefix_cache=False, **capacity, **settings)


@pytest.fixture(scope="module")
def expected(models):
    with open_engine(models, "reference", mode="ar") as engine:
        outputs = engine.generate(PROMPTS, PARAMS)
    return [output.token_ids for output in outputs]


@pytest.fixture(scope="module")
def engine(models):
    devices = {"placement": Placement(draft="cpu", draft_cores=1), "binding": Binding((Device(),), Device())}
    with (
        patch.object(client, "_WORKER", "support.interpreted_draft"),
        open_engine(models, "triton", mode="ar", draft_timeout=600, **devices) as engine,
    ):
        assert engine.backend_name == "triton"
        yield engine


STRATEGIES = {
    "ar": Strategy("ar"),
    "sd": Strategy("sd", 2),
    "ssd": Strategy("ssd", 2, fan_out_budget=4),
    "confident tree": Strategy("sd", 2, tree_nodes=3, min_confidence=0.01),
    "lookup": Strategy("sd", 2, proposer="lookup"),
}


@pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)
def test_each_mode_gives_the_references_tokens(engine, expected, strategy):
    engine.reconfigure(Policy.always(strategy))
    used = slice(1, 3) if strategy.proposer == "lookup" else slice(2)  # the last request repeats itself
    with patch.object(MoveStep, "fill", autospec=True, side_effect=MoveStep.fill) as moves:
        outputs = engine.generate(PROMPTS[used], PARAMS[used])
    assert [output.token_ids for output in outputs] == expected[used]
    assert moves.called == strategy.is_tree, "a path off the trunk is accepted"
    assert (sum(output.stats.accepted for output in outputs) > 0) == (strategy.mode != "ar")
    assert (sum(output.stats.cache_hits for output in outputs) > 0) == (strategy.mode == "ssd")
    assert engine.status().draft_restarts == 0


def test_a_grammar_a_bias_and_a_scored_prompt_give_the_references_results(engine, models):
    form = StructuredOutputsParams(regex="[a-z]{2}:[0-9]")
    params = SamplingParams(top_p=0.9, seed=1, structured_outputs=form, logit_bias={98: 5}, prompt_logprobs=1)
    with open_engine(models, "reference", mode="ar") as reference:
        (expected,) = reference.generate(PROMPTS[1], params)
    engine.reconfigure(Policy.always(STRATEGIES["confident tree"]))
    (output,) = engine.generate(PROMPTS[1], params)
    assert (output.token_ids, output.finish_reason) == (expected.token_ids, "stop")
    ours, theirs = ([each.logprob for each in one.prompt_logprobs[1:]] for one in (output, expected))
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"num_hidden_layers": 1, "num_experts": 5, "num_experts_per_tok": 2}),
        ("gemma3_text", {"num_hidden_layers": 2, "sliding_window": 3}),
    ],
    ids=["experts", "windows"],
)
def test_other_families_give_the_references_results(tmp_path, family, settings):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "head_dim": 16}
    model = family_checkpoint(
        tmp_path, family, num_attention_heads=2, num_key_value_heads=1, **sizes, **settings
    )
    params, results = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=1), []
    for backend in ("triton", "reference"):
        with open_engine([model], backend, mode="ar") as engine:
            (output,) = engine.generate([256, *b"Why is the"], params)
        results.append((output.token_ids, [each.logprob for each in output.logprobs]))
    (tokens, logprobs), expected = results
    assert tokens == expected[0] and logprobs == pytest.approx(expected[1], abs=1e-3)
