"""A real mixture of experts against transformers in fp32, on model-written prompts."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ssd_kernels.numerics import Numerics
from ssd_runtime import Engine
from ssd_runtime.checkpoint.locate import fetch
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.spec import ModelSource
from support.decoding import exactly

SOURCE = ModelSource("ibm-granite/granite-3.1-1b-a400m-instruct")
CHATS = [
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    for question in ("Why is the sky blue?", "Rename x to total:\nx = 0\nfor n in items:\n    x += n")
]


def test_granite_gives_transformers_prompts_tokens_and_logprobs():
    ours, theirs = Tokenizer.load(SOURCE), AutoTokenizer.from_pretrained(fetch(SOURCE))
    prompts = [ours.encode_chat(chat) for chat in CHATS]
    assert prompts == theirs.apply_chat_template(CHATS, add_generation_prompt=True)["input_ids"]

    params = exactly(20, logprobs=5)
    with Engine.from_models(SOURCE, proposer="lookup", numerics=Numerics("cpu"), max_context=128) as engine:
        outputs = engine.generate(prompts, params)
        assert sum(each.stats.accepted for each in outputs) > 0

    model = AutoModelForCausalLM.from_pretrained(fetch(SOURCE), dtype=torch.float32)
    for prompt, output in zip(prompts, outputs, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *output.token_ids[:-1]]])).logits[0, len(prompt) - 1 :]
        assert logits.argmax(1).tolist() == list(output.token_ids)
        found = [[logprob for _, logprob in each.top] for each in output.logprobs]
        np.testing.assert_allclose(found, logits.log_softmax(1).topk(5).values, atol=1e-3, rtol=0)
