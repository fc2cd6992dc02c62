# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""Softmax, sampling and the rejection rule.

Program (row, chunk) handles CHUNK tokens. What a whole row must agree on passes through small
[rows, chunks] arrays, and a later kernel combines them.
"""

import triton
import triton.language as tl

from ssd_kernels.backend import NO_TOKEN
from ssd_kernels.triton.programs.language import NEG_INF, kernel, request_of
from ssd_kernels.triton.programs.ordering import start_kernel
from ssd_kernels.triton.programs.settings import (
    ACCEPT_STREAM,
    PRIVATE_STREAM,
    SHARED_STREAM,
    TEMPERATURE,
    gumbels,
    load_float,
    random_words,
    uniforms,
)

_NO_TOKEN = tl.constexpr(NO_TOKEN)
# What a chunk knows about its row's drafted token; the highest value decides.
_NO_RESIDUAL = tl.constexpr(0)
_RESIDUAL = tl.constexpr(1)
_ACCEPTED = tl.constexpr(2)


@triton.jit
def load_chunk(scores, stride, vocabulary, CHUNK: tl.constexpr):
    """Returns this program's token ids, their scores, and its place in a [rows, chunks] array."""
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    line = tl.load(
        scores + tl.program_id(0).to(tl.int64) * stride + token, mask=token < vocabulary, other=NEG_INF
    )
    return token, line, tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def best_of(values, ids, limit):
    """Returns the largest value and the lowest id that has it. Even among NaNs the id is below `limit`."""
    best = tl.max(values, 0)
    return best, tl.min(tl.where(values == best, ids, limit - 1), 0)


@kernel
def softmax_stats(
    scores, row_max, row_sum, sharpness, vocabulary, score_stride, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_kernel(PDL)
    _, line, part = load_chunk(scores, score_stride, vocabulary, CHUNK)
    line *= sharpness
    top = tl.max(line, 0)
    tl.store(row_max + part, top)
    tl.store(row_sum + part, tl.sum(tl.where(line > NEG_INF, tl.exp(line - top), 0.0), 0))


@triton.jit
def row_stats(row_max, row_sum, chunks, CHUNKS: tl.constexpr):
    """Joins `softmax_stats` of this program's row: its largest score, and its sum of exp(score - that)."""
    chunk = tl.arange(0, CHUNKS)
    part, inside = tl.program_id(0) * chunks + chunk, chunk < chunks
    chunk_max = tl.load(row_max + part, mask=inside, other=NEG_INF)
    top = tl.max(chunk_max, 0)
    return top, tl.sum(tl.load(row_sum + part, mask=inside, other=0.0) * tl.exp(chunk_max - top), 0)


@triton.jit
def _probabilities(line, row_max, row_sum, CHUNKS: tl.constexpr):
    top, exp_sum = row_stats(row_max, row_sum, tl.num_programs(1), CHUNKS)
    return tl.div_rn(tl.exp(line - top), exp_sum)


@kernel
def softmax(
    scores, row_max, row_sum, out, vocabulary, score_stride, out_stride, CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_kernel(PDL)
    token, line, _ = load_chunk(scores, score_stride, vocabulary, CHUNK)
    p = _probabilities(line, row_max, row_sum, CHUNKS)
    tl.debug_barrier()  # `out` may be `scores`
    tl.store(out + tl.program_id(0).to(tl.int64) * out_stride + token, p, mask=token < vocabulary)


@kernel
def perturb(
    scores, row_max, winners, settings, positions, requests, packed, width, offset, private, vocabulary,
    score_stride, settings_stride, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Adds the noise and finds each chunk's best token."""
    start_kernel(PDL)
    row = tl.program_id(0)
    token, line, part = load_chunk(scores, score_stride, vocabulary, CHUNK)
    own = settings + request_of(row, True, requests, packed, width) * settings_stride
    start = tl.load(positions + row)
    if (start >= 0) & (load_float(own, TEMPERATURE) > 0):
        stream = tl.where(private != 0, start + PRIVATE_STREAM, SHARED_STREAM)
        line += gumbels(random_words(own, start + offset + 1, stream, token))
        tl.debug_barrier()
        tl.store(scores + row.to(tl.int64) * score_stride + token, line, mask=token < vocabulary)
    best, winner = best_of(line, token, vocabulary)
    tl.store(row_max + part, best)
    tl.store(winners + part, winner)


@kernel
def choose(row_max, winners, tokens, chunks, vocabulary, CHUNKS: tl.constexpr, PDL: tl.constexpr):
    start_kernel(PDL)
    row, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    values = tl.load(row_max + row * chunks + chunk, mask=chunk < chunks, other=NEG_INF)
    ids = tl.load(winners + row * chunks + chunk, mask=chunk < chunks, other=vocabulary - 1)
    _, winner = best_of(values, ids, vocabulary)
    tl.store(tokens + row, tl.minimum(winner, vocabulary - 1))


@kernel
def mark_nonfinite(scores, tokens, vocabulary, score_stride, CHUNK: tl.constexpr, PDL: tl.constexpr):
    start_kernel(PDL)
    token, line, _ = load_chunk(scores, score_stride, vocabulary, CHUNK)
    sound = (tl.abs(line) < -NEG_INF) | (token >= vocabulary)
    if tl.min(sound.to(tl.int32), 0) == 0:
        tl.store(tokens + tl.program_id(0), _NO_TOKEN)


@kernel
def reject(
    scores, q, row_max, row_sum, verdicts, tokens, settings, positions, requests, packed, width, offset,
    vocabulary, q_columns, score_stride, q_stride, settings_stride, REWRITE: tl.constexpr,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Applies the rejection rule in two launches: each chunk stores a verdict, then all rewrite the row."""
    start_kernel(PDL)
    row = tl.program_id(0)
    own = settings + request_of(row, True, requests, packed, width) * settings_stride
    start, drafted = tl.load(positions + row), tl.load(tokens + row)
    if (start >= 0) & (drafted >= 0) & (load_float(own, TEMPERATURE) > 0):
        token, line, part = load_chunk(scores, score_stride, vocabulary, CHUNK)
        p = _probabilities(line, row_max, row_sum, CHUNKS)
        proposed = tl.load(q + row.to(tl.int64) * q_stride + token, mask=token < q_columns, other=0.0)
        residual = tl.where(proposed > 0, p - proposed, p)  # a NaN takes nothing away
        if REWRITE:
            chunk = tl.arange(0, CHUNKS)
            given = tl.load(
                verdicts + row * tl.num_programs(1) + chunk, mask=chunk < tl.num_programs(1), other=0
            )
            stands = tl.max(given, 0) != _RESIDUAL
            line = tl.where(
                stands, tl.where(token == drafted, 0.0, NEG_INF), tl.log(tl.maximum(residual, 0.0))
            )
            tl.debug_barrier()
            tl.store(scores + row.to(tl.int64) * score_stride + token, line, mask=token < vocabulary)
        else:
            uniform = uniforms(random_words(own, start + offset + 1, ACCEPT_STREAM, row * 0))
            accepted = (token == drafted) & (uniform * proposed < p)
            verdict = tl.where(accepted, _ACCEPTED, tl.where(residual > 0, _RESIDUAL, _NO_RESIDUAL))
            tl.store(verdicts + part, tl.max(verdict, 0))
