"""The target's greedy answers, and how the draft ranks their tokens. Every strategy gives this same text."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from ssd_runtime import Device, Engine, EngineSpec, SamplingParams
from ssd_runtime.speculation.draft_model.tracer import DraftTracer
from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.cache import PassCache

Ids = Sequence[int]


class Answered(NamedTuple):
    spec: EngineSpec
    """Of an engine with the int8 draft."""
    params: SamplingParams
    texts: list[tuple[Ids, Ids]]
    """Each prompt with its answer."""
    traces: list[DraftTrace]


def answer(arguments: argparse.Namespace, prompts: Sequence[Ids]) -> Answered:
    store, key = PassCache(arguments.store), [arguments.target, prompts, arguments.tokens]
    params, models = (
        SamplingParams(temperature=0, max_tokens=arguments.tokens),
        (arguments.target, arguments.draft),
    )
    with Engine.from_models(*models, int8_draft=True, max_context=512, draft_timeout=600) as engine:
        spec = engine.spec
    if (answers := store.get("answers", key)) is None:
        with Engine.from_models(arguments.target, max_batch=16, max_context=512) as engine:
            answers = [each.token_ids for each in engine.generate(prompts, params)]
        store.put("answers", key, answers)
    texts = list(zip(prompts, answers, strict=True))
    with closing(DraftTracer(spec, Device())) as tracer:
        return Answered(spec, params, texts, [tracer.trace(*text, params) for text in texts])
