"""Runs a model over given texts one layer at a time, so that a model of any size needs only one device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.operands import BatchLayout
from ssd_runtime.checkpoint.loading import load_lazily
from ssd_runtime.models.forward import LoadedModel, Model
from ssd_runtime.models.kv_cache import KVCache
from ssd_runtime.models.rope import rope_tables
from ssd_runtime.spec import ModelSource

_PAGE = 16  # texts are padded to whole pages, so a GPU compiles for few sizes
_CHUNK = 128
_LOGIT_ROWS = 64


class LayerwisePass:
    """A model's final states after each token of some texts, from token `starts[i]` of text i.

    While it is made, the device holds the embedding, the head, one layer, one layer's KV for one text, and
    two states for every token. The logits are those of an engine on one rank with the default tiles, whose
    context is the longest text.
    """

    def __init__(
        self, source: ModelSource, backend: Backend, texts: Sequence[Sequence[int]], starts: Sequence[int]
    ) -> None:
        weights, layers = load_lazily(source, backend)
        config, padded = weights.config, [[*text, *[0] * (-len(text) % _PAGE)] for text in texts]
        longest = max(map(len, padded))
        cache = KVCache(backend, replace(weights.shapes, per_layer=weights.shapes.per_layer[:1]), longest)
        ropes = rope_tables(config, max(map(len, texts)), _PAGE, backend.device)
        loaded = LoadedModel(backend, weights, ropes, config.vocabulary)
        self._model = Model(loaded, cache, {}, _CHUNK, _LOGIT_ROWS)

        residuals = [backend.zeros((len(text), config.hidden), torch.float32) for text in padded]
        for text, residual in zip(padded, residuals, strict=True):
            tokens = torch.tensor(text, dtype=torch.int32, device=backend.device)
            self._model.embed(tokens, residual)
        positions = torch.arange(longest, dtype=torch.int32, device=backend.device)
        pages = positions[None, : longest // _PAGE]
        finals = [backend.zeros(each.shape, backend.buffer_type) for each in residuals]
        for layer in layers:
            for residual, final in zip(residuals, finals, strict=True):  # each overwrites the last one's KV
                chunks = (each.split(_CHUNK) for each in (residual, final, positions[: len(final)]))
                for rows, states, at in zip(*chunks, strict=True):
                    states.copy_(
                        self._model.apply_layer(layer, rows, BatchLayout(len(rows), at, pages, _PAGE))
                    )
            del layer  # before the next is loaded

        kept = zip(finals, texts, starts, strict=True)
        self._states = torch.cat([final[start : len(text)] for final, text, start in kept])

    def logits(self) -> Iterator[Tensor]:
        """Yields the logits in order, as fp32 [rows, vocabulary]. A block is valid until the next."""
        return map(self._model.logits, self._states.split(_LOGIT_ROWS))
