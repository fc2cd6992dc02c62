"""With windows and experts too, every way of decoding gives the tokens of plain decoding, exactly."""

import random

import pytest

from ssd_kernels.registry import open_backend
from ssd_runtime import Engine
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import Tiles
from support.decoding import AR, SD, SSD, VARYING, exactly, random_tiles, under
from support.families import FAMILIES, family_checkpoint

PROMPTS = ["Why is the sky blue? " * 3, "a", "def f(x):\n" * 5, "one two three " * 9]
PARAMS = [exactly(40, logprobs=2), *(exactly(30, temperature=1, seed=n, logprobs=1) for n in range(3))]
DEEPER_THAN_THE_WINDOW = [Strategy("ssd", 12), Strategy("sd", 12, tree_nodes=31)]


def essence(outputs):
    return [(each.token_ids, each.logprobs) for each in outputs]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((each, {}) for each in FAMILIES if each != "gemma3"),
        ("granitemoe", {"quantize": "int4"}),
        ("qwen3_moe", {"quantize": "int8", "placement": Placement(ranks=2, draft="shared"), "mode": "sd"}),
    ],
    ids=str,
)
def test_every_mode_batch_and_tile_gives_plain_decodings_tokens(tmp_path, family, settings):
    target = family_checkpoint(tmp_path / "target", family, tie_word_embeddings=False)
    draft = family_checkpoint(tmp_path / "draft", family, noise=0.05, tie_word_embeddings=False)
    with Engine.from_models(target, draft, page_size=8, prefill_chunk=24, **settings) as engine:
        assert engine.spec.placement.draft_is_worker == ("placement" not in settings)
        under(engine, AR)
        plain = essence(
            engine.generate([prompt], each)[0] for prompt, each in zip(PROMPTS, PARAMS, strict=True)
        )
        assert len({token for tokens, _ in plain for token in tokens}) > 20
        for strategy in (AR, SD, SSD, *VARYING, *DEEPER_THAN_THE_WINDOW):
            if strategy.mode == "ssd" and not engine.spec.placement.draft_is_worker:
                continue
            outputs = under(engine, strategy).generate(PROMPTS, PARAMS)
            assert essence(outputs) == plain, strategy.label
            assert sum(each.stats.accepted for each in outputs) > 0 or not strategy.uses_draft

        backend, shapes = open_backend(engine.spec.numerics), read_config(engine.spec.target).shapes()
        engine.reconfigure(tiles=Tiles(random_tiles(backend, shapes, random.Random(0))))
        backend.close()
        assert essence(under(engine, SD).generate(PROMPTS, PARAMS)) == plain
