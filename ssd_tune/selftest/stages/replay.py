"""Checks that replaying a step captured on padding gives the same bits as running it eagerly."""

import random
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import torch

from ssd_kernels.settings import pack_settings
from ssd_runtime.models.forward import Model
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.segment import Segment
from ssd_tune.selftest.result import Part, StageResult, pass_or_fail
from ssd_tune.selftest.scope import CAPACITY, Scope, differing_bits

_REPEATS = 24  # also enough to meet a race between programs


def parts(scope: Scope) -> list[Part]:
    return [partial(against_eager, scope)]


def against_eager(scope: Scope) -> Iterator[StageResult]:
    with closing(scope.open()) as backend:
        backend.claim_thread()
        model = scope.small_model(backend)
        # The smallest comes first, so that its graph must outlive the workspaces that it began with.
        steps = [_CapturedStep(model, requests, width) for requests, width in ((1, 1), (4, 5), (1, 40))]
        for step in steps:
            wrong = sum(step.differences(repeat) > 0 for repeat in range(_REPEATS))
            name = f"{step.inputs.requests} x {step.inputs.width} rows, replay against eager"
            yield pass_or_fail(name, not wrong, f"{wrong} of {_REPEATS} turns differ")


class _CapturedStep:
    def __init__(self, model: Model, requests: int, width: int) -> None:
        self._model, self.inputs = model, StepInputs(model.backend, CAPACITY, requests, width)
        self._tokens = model.backend.zeros((requests * width,), torch.int32)
        self._replay = model.backend.capture(self._run)

    def _run(self) -> None:
        model, inputs = self._model, self.inputs
        logits = model.logits(model.forward(inputs.tokens, inputs.layout))
        self._scores = model.scores(logits, inputs.layout, inputs.settings)
        model.backend.sample(self._scores, inputs.layout, inputs.settings, self._tokens)

    def differences(self, repeat: int) -> int:
        chance, width = random.Random(repeat), self.inputs.width
        pages = CAPACITY.kv_pages // self.inputs.requests
        top_k = 50 * (repeat % 3)
        settings = pack_settings(temperature=repeat % 2, top_p=0.9, top_k=top_k, repetition=1.1, seed=repeat)
        segments = []
        for request in range(self.inputs.requests):
            tokens = [chance.randrange(self._model.vocabulary) for _ in range(width)]
            block_table = range(request * pages, request * pages + CAPACITY.max_context // CAPACITY.page_size)
            segments.append(Segment(tokens, repeat * width, block_table, settings))
        self.inputs.fill(segments)
        self._replay()
        replayed = self._scores.clone(), self._tokens.clone()
        self._scores.fill_(torch.nan)
        self._tokens.fill_(-1)
        self._run()
        return differing_bits(replayed[0], self._scores) + differing_bits(replayed[1], self._tokens)
