"""The ops that turn logits into tokens and guesses, as calls of the C functions."""

import torch
from torch import Tensor

from ssd_kernels.cpu.arguments import choices, dense, double, matrix, rows_fields
from ssd_kernels.cpu.running import CpuRunner
from ssd_kernels.operands import BatchLayout


class CpuSampling(CpuRunner):
    def record_tokens(self, tokens: Tensor, rows: BatchLayout, history: Tensor) -> None:
        count = rows.positions.shape[0]
        vectors = dense(tokens, torch.int32, count), dense(history, torch.int32, 0)
        self._call(self._op("record_tokens"), (tokens, rows, history), *rows_fields(rows, count), *vectors)

    def process_logits(
        self, logits: Tensor, rows: BatchLayout, settings: Tensor, history: Tensor, scores: Tensor
    ) -> None:
        self._call(
            self._op("process_logits"),
            (logits, rows, settings, history, scores),
            *choices(scores, rows, settings),
            *matrix(logits, *scores.shape),
            dense(history, torch.int32, 0),
        )

    def damp_top(self, scores: Tensor, rows: BatchLayout, settings: Tensor, top: int, factor: float) -> None:
        operands = scores, rows, settings
        self._call(self._op("damp_top"), operands, *choices(*operands), top, double(factor))

    def softmax(self, scores: Tensor, out: Tensor) -> None:
        size = scores.shape
        self._call(self._op("softmax"), (scores, out), *matrix(scores, *size), *matrix(out, *size), *size)

    def reject(self, scores: Tensor, rows: BatchLayout, settings: Tensor, drafted: Tensor, q: Tensor) -> None:
        count, columns = scores.shape[0], q.shape[1]
        self._call(
            self._op("reject"),
            (scores, rows, settings, drafted, q),
            *choices(scores, rows, settings),
            dense(drafted, torch.int32, count),
            *matrix(q, count, columns),
            columns,
        )

    def sample(
        self, scores: Tensor, rows: BatchLayout, settings: Tensor, tokens: Tensor, *, private: bool = False
    ) -> None:
        self._call(
            self._op("sample"),
            (scores, rows, settings, tokens),
            *choices(scores, rows, settings),
            dense(tokens, torch.int32, scores.shape[0]),
            private,
        )

    def fork(
        self,
        scores: Tensor,
        rows: BatchLayout,
        tokens: Tensor,
        counts: Tensor | None,
        sharpness: float,
        guesses: Tensor,
        positions: Tensor,
    ) -> None:
        (count, vocabulary), places = scores.shape, guesses.shape[0]
        self._call(
            self._op("fork_outcomes"),
            (scores, rows, tokens, counts, guesses, positions),
            *rows_fields(rows, count),
            *matrix(scores, count, vocabulary),
            vocabulary,
            dense(tokens, torch.int32, count),
            0 if counts is None else dense(counts, torch.int32, rows.width),
            double(sharpness),
            dense(guesses, torch.int32, places),
            dense(positions, torch.int32, places),
            places // (count // rows.width),
        )
