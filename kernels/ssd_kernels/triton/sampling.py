"""Launches the ops that turn logits into tokens and guesses."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ssd_kernels.backend import Backend
from ssd_kernels.operands import BatchLayout
from ssd_kernels.triton.addressing import slot_arguments
from ssd_kernels.triton.launcher import Launcher
from ssd_kernels.triton.programs import draw, fork, rowwise
from ssd_kernels.triton.programs import scores as scoring

_CHUNK = 4096  # tokens for each program
_SURVEY = {"BLOCK": 8192, "num_warps": 16, "maxnreg": 128}  # one program reads a whole row


@dataclass(frozen=True)
class _Chunks:
    """A matrix of scores, cut so that many programs share each row."""

    scores: Tensor

    @property
    def count(self) -> int:
        return int(cdiv(self.scores.shape[1], _CHUNK))

    @property
    def padded_count(self) -> int:
        return max(64, int(next_power_of_2(self.count)))  # one binary for all common vocabularies

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.scores), self.count

    @property
    def programs(self) -> int:
        return len(self.scores) * self.count

    @property
    def matrix(self) -> dict[str, object]:
        return {
            "scores": self.scores,
            "vocabulary": self.scores.shape[1],
            "score_stride": self.scores.stride(0),
        }

    @property
    def arguments(self) -> dict[str, object]:
        # Without a register limit to aim at, the assembler may spill to fit one more program.
        return {**self.matrix, "CHUNK": _CHUNK, "num_warps": 8, "maxnreg": 128}


def _request_arguments(rows: BatchLayout, settings: Tensor) -> dict[str, object]:
    return {
        "settings": settings,
        "settings_stride": settings.stride(0),
        "positions": rows.positions,
        "width": rows.width,
    }


class TritonSampling(Backend):
    launcher: Launcher

    def record_tokens(self, tokens: Tensor, rows: BatchLayout, history: Tensor) -> None:
        self.launcher.launch(
            rowwise.record_tokens, (cdiv(len(tokens), 128),),
            tokens=tokens, history=history, rows=len(tokens), **slot_arguments(rows), BLOCK=128,
        )  # fmt: skip

    def process_logits(
        self, logits: Tensor, rows: BatchLayout, settings: Tensor, history: Tensor, scores: Tensor
    ) -> None:
        chunks = _Chunks(scores)
        self.launcher.launch(
            scoring.adjust, chunks.grid,
            logits=logits, logit_stride=logits.stride(0), tallies=scores.view(torch.int32), history=history,
            settings=settings, settings_stride=settings.stride(0), **slot_arguments(rows), **chunks.arguments,
        )  # fmt: skip
        self.launcher.launch(
            scoring.truncate, (len(scores),), **_request_arguments(rows, settings), **chunks.matrix, **_SURVEY
        )

    def damp_top(self, scores: Tensor, rows: BatchLayout, settings: Tensor, top: int, factor: float) -> None:
        self.launcher.launch(
            scoring.damp_top, (len(scores),),
            top=top, shift=math.log(factor), **_request_arguments(rows, settings), **_Chunks(scores).matrix,
            **_SURVEY,
        )  # fmt: skip

    def softmax(self, scores: Tensor, out: Tensor) -> None:
        chunks = _Chunks(scores)
        self.launcher.launch(
            draw.softmax, chunks.grid,
            out=out, out_stride=out.stride(0), **self._weigh(chunks), **chunks.arguments,
            CHUNKS=chunks.padded_count,
        )  # fmt: skip

    def reject(self, scores: Tensor, rows: BatchLayout, settings: Tensor, drafted: Tensor, q: Tensor) -> None:
        chunks = _Chunks(scores)
        weights = self._weigh(chunks)
        verdicts = self.launcher.workspace("marks", chunks.programs, torch.int32)
        for rewrite in (False, True):
            self.launcher.launch(
                draw.reject, chunks.grid,
                q=q, q_columns=q.shape[1], q_stride=q.stride(0), verdicts=verdicts, tokens=drafted,
                offset=rows.offset, **_request_arguments(rows, settings), **weights, **chunks.arguments,
                REWRITE=rewrite, CHUNKS=chunks.padded_count,
            )  # fmt: skip

    def sample(
        self, scores: Tensor, rows: BatchLayout, settings: Tensor, tokens: Tensor, *, private: bool = False
    ) -> None:
        chunks = _Chunks(scores)
        best = {
            "peaks": self.launcher.workspace("peaks", chunks.programs),
            "winners": self.launcher.workspace("marks", chunks.programs, torch.int32),
        }
        self.launcher.launch(
            draw.perturb, chunks.grid,
            offset=rows.offset, private=int(private), **_request_arguments(rows, settings), **best,
            **chunks.arguments,
        )  # fmt: skip
        self.launcher.launch(
            draw.choose, (len(scores),),
            tokens=tokens, chunks=chunks.count, vocabulary=scores.shape[1], **best,
            CHUNKS=chunks.padded_count, num_warps=1,
        )  # fmt: skip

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
        chunks, requests = _Chunks(scores), len(rows.block_tables)
        budget = len(guesses) // requests
        common = {
            "tokens": tokens,
            "counts": counts,
            "positions": rows.positions,
            "width": rows.width,
            "budget": budget,
            "listed_scores": self.launcher.workspace("sums", chunks.programs * budget),
            "listed_tokens": self.launcher.workspace("marks", chunks.programs * budget, torch.int32),
        }
        weights = self._weigh(chunks, sharpness) if counts is None else {"peaks": None, "masses": None}
        self.launcher.launch(fork.shortlist, chunks.grid, **common, **chunks.arguments)
        self.launcher.launch(
            fork.merge_lists, (requests,),
            guesses=guesses, guess_positions=positions, sharpness=float(sharpness), offset=rows.offset,
            chunks=chunks.count, **common, **weights, **chunks.matrix,
            DEPTHS=max(8, next_power_of_2(rows.width)), CHUNKS=chunks.padded_count,
        )  # fmt: skip

    def _weigh(self, chunks: _Chunks, sharpness: float = 1.0) -> dict[str, Tensor | None]:
        """Each chunk's largest score and its mass relative to that, under softmax(sharpness * scores)."""
        weights: dict[str, Tensor | None] = {
            name: self.launcher.workspace(name, chunks.programs) for name in ("peaks", "masses")
        }
        self.launcher.launch(
            draw.weigh_chunks, chunks.grid, sharpness=float(sharpness), **weights, **chunks.arguments
        )
        return weights
