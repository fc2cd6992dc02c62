"""Runs the draft alone over a target's answers, and records a `DraftTrace` of each."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.models.forward import Model
from ssd_runtime.models.kv_cache import KVCache
from ssd_runtime.placement import Device
from ssd_runtime.requests.inputs import InputProcessor
from ssd_runtime.sampling_params import SamplingParams
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.speculation.draft_model.runner import PrefillStep, load_draft, open_draft_device
from ssd_runtime.speculation.forest import COST_UNIT, costs_of
from ssd_runtime.speculation.trace import TOP, UNREACHABLE, DraftTrace, text_trace
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.loading import memory_errors
from ssd_runtime.steps.segment import Segment

_CHUNK = 32


class DraftTracer:
    """Loads the spec's draft alone, on a thread of its own. It must be closed."""

    def __init__(self, spec: EngineSpec, device: Device, options: Options | None = None) -> None:
        self._thread = ThreadPoolExecutor(1, "ssd-trace")
        try:
            self._thread.submit(self._load, spec, device, options or Options()).result()
        except BaseException:
            self._thread.shutdown(wait=False)
            raise

    def trace(
        self, prompt_ids: Sequence[int], output_ids: Sequence[int], params: SamplingParams
    ) -> DraftTrace:
        """Ranks each output token. `params` must be the ones that produced the output, seed included."""
        params = replace(params, stop=None, structured_outputs=None)  # the draft is not masked
        request = self._input_processor.request(prompt_ids, params, lambda _: None)
        tokens = [*prompt_ids, *output_ids][: self._context]
        return self._thread.submit(self._trace, tokens, len(prompt_ids), request.settings).result()

    def close(self) -> None:
        self._thread.submit(self._model.backend.close).result()
        self._thread.shutdown()

    @memory_errors("draft")
    def _load(self, spec: EngineSpec, device: Device, options: Options) -> None:
        backend = open_draft_device(spec, device, options)
        loaded = load_draft(spec, backend)
        backend.claim_thread()
        capacity = replace(spec.capacity, kv_pages=spec.capacity.pages_for(spec.capacity.max_context))
        self._input_processor = InputProcessor(read_config(spec.target), capacity, None)
        self._context = min(capacity.max_context, loaded.weights.config.context)
        self._block_table = range(capacity.kv_pages)
        cache = KVCache(backend, loaded.weights.shapes, capacity.kv_slots)
        self._model = Model(loaded, cache, spec.tiles.draft, _CHUNK, _CHUNK)
        self._prefill = PrefillStep(self._model, capacity, _CHUNK)
        self._inputs = StepInputs(backend, capacity, 1, _CHUNK)
        self._chosen = backend.zeros((_CHUNK,), torch.int32)
        self._top = backend.zeros((_CHUNK, TOP), torch.int32), backend.zeros((_CHUNK, TOP), torch.float32)
        self._score = backend.capture(self._run)

    def _run(self) -> None:
        model, inputs = self._model, self._inputs
        logits = model.logits(model.forward(inputs.tokens, inputs.layout))
        self._scores = model.scores(logits, inputs.layout, inputs.settings)
        model.backend.sample(self._scores, inputs.layout, inputs.settings, self._chosen)
        model.backend.top_tokens(self._scores, inputs.layout, *self._top)

    def _trace(self, tokens: list[int], prompt: int, settings: bytes) -> DraftTrace:
        def segments(first: int, end: int) -> list[Segment]:
            pieces = {start: tokens[start : min(start + _CHUNK, end)] for start in range(first, end, _CHUNK)}
            return [Segment(piece, start, self._block_table, settings) for start, piece in pieces.items()]

        ranks: list[int] = []
        top_logprobs: list[list[float]] = []
        for segment in segments(0, min(prompt, len(tokens)) - 1):
            self._prefill.inputs.fill([segment])
            self._prefill.replay()
        for segment in segments(prompt - 1, len(tokens) - 1):
            self._inputs.fill([segment])
            self._score()
            rows = self._scores[-len(segment.tokens) :].cpu().numpy()
            ranks += map(_rank, rows, tokens[segment.start + 1 :])
            costs = costs_of(self._top[1][-len(rows) :, : rows.shape[1]].cpu().numpy())
            top_logprobs += (costs / -COST_UNIT).tolist()
        return replace(text_trace(tokens[:prompt], tokens[prompt:]), ranks=ranks, top_logprobs=top_logprobs)


def _rank(scores: NDArray[np.float32], token: int) -> int:
    if token >= len(scores) or scores[token] == -np.inf:
        return UNREACHABLE
    return int((scores > scores[token]).sum() + (scores[:token] == scores[token]).sum())
