# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""Softmax, sampling and the rejection rule.

Program (row, chunk) handles CHUNK tokens. What a whole row must agree on passes through small
[rows, chunks] arrays, and a later kernel combines them.
"""

import triton
import triton.language as tl

from ssd_kernels.triton.programs.language import NOTHING, kernel
from ssd_kernels.triton.programs.settings import (
    ACCEPT_STREAM,
    PRIVATE_STREAM,
    SHARED_STREAM,
    TEMPERATURE,
    gumbels,
    random_words,
    real,
    uniforms,
)

# What a chunk knows about its row's drafted token; the highest value decides.
_NO_RESIDUAL = tl.constexpr(0)
_RESIDUAL = tl.constexpr(1)
_ACCEPTED = tl.constexpr(2)


@triton.jit
def load_chunk(scores, stride, vocabulary, CHUNK: tl.constexpr):
    """This program's token ids, their scores, and its place in a [rows, chunks] array."""
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    line = tl.load(
        scores + tl.program_id(0).to(tl.int64) * stride + token, mask=token < vocabulary, other=NOTHING
    )
    return token, line, tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def best_of(values, names, limit):
    """The largest value and the lowest name that has it. Even among NaNs the name is below `limit`."""
    best = tl.max(values, 0)
    return best, tl.min(tl.where(values == best, names, limit - 1), 0)


@kernel
def weigh_chunks(scores, peaks, masses, sharpness, vocabulary, score_stride, CHUNK: tl.constexpr):
    _, line, part = load_chunk(scores, score_stride, vocabulary, CHUNK)
    line *= sharpness
    peak = tl.max(line, 0)
    tl.store(peaks + part, peak)
    tl.store(masses + part, tl.sum(tl.where(line > NOTHING, tl.exp(line - peak), 0.0), 0))


@triton.jit
def _probabilities(line, peaks, masses, CHUNKS: tl.constexpr):
    chunk = tl.arange(0, CHUNKS)
    part, inside = tl.program_id(0) * tl.num_programs(1) + chunk, chunk < tl.num_programs(1)
    chunk_peaks = tl.load(peaks + part, mask=inside, other=NOTHING)
    peak = tl.max(chunk_peaks, 0)
    mass = tl.sum(tl.load(masses + part, mask=inside, other=0.0) * tl.exp(chunk_peaks - peak), 0)
    return tl.div_rn(tl.exp(line - peak), mass)


@kernel
def softmax(
    scores,
    peaks,
    masses,
    out,
    vocabulary,
    score_stride,
    out_stride,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
):
    token, line, _ = load_chunk(scores, score_stride, vocabulary, CHUNK)
    p = _probabilities(line, peaks, masses, CHUNKS)
    tl.debug_barrier()  # `out` may be `scores`
    tl.store(out + tl.program_id(0).to(tl.int64) * out_stride + token, p, mask=token < vocabulary)


@kernel
def perturb(
    scores, peaks, winners, settings, positions, width, offset, private, vocabulary, score_stride,
    settings_stride, CHUNK: tl.constexpr,
):  # fmt: skip
    """Adds the noise and finds each chunk's best token."""
    row = tl.program_id(0)
    token, line, part = load_chunk(scores, score_stride, vocabulary, CHUNK)
    own = settings + (row // width) * settings_stride
    start = tl.load(positions + row)
    if (start >= 0) & (real(own, TEMPERATURE) > 0):
        stream = tl.where(private != 0, start + PRIVATE_STREAM, SHARED_STREAM)
        line += gumbels(random_words(own, start + offset + 1, stream, token))
        tl.debug_barrier()
        tl.store(scores + row.to(tl.int64) * score_stride + token, line, mask=token < vocabulary)
    best, winner = best_of(line, token, vocabulary)
    tl.store(peaks + part, best)
    tl.store(winners + part, winner)


@kernel
def choose(peaks, winners, tokens, chunks, vocabulary, CHUNKS: tl.constexpr):
    row, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    values = tl.load(peaks + row * chunks + chunk, mask=chunk < chunks, other=NOTHING)
    names = tl.load(winners + row * chunks + chunk, mask=chunk < chunks, other=vocabulary - 1)
    _, winner = best_of(values, names, vocabulary)
    tl.store(tokens + row, tl.minimum(winner, vocabulary - 1))


@kernel
def reject(
    scores, q, peaks, masses, verdicts, tokens, settings, positions, width, offset, vocabulary, q_columns,
    score_stride, q_stride, settings_stride, REWRITE: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Runs twice: first each chunk gives its verdict on the drafted token, then all rewrite the row."""
    row = tl.program_id(0)
    own = settings + (row // width) * settings_stride
    start, drafted = tl.load(positions + row), tl.load(tokens + row)
    if (start >= 0) & (drafted >= 0) & (real(own, TEMPERATURE) > 0):
        token, line, part = load_chunk(scores, score_stride, vocabulary, CHUNK)
        p = _probabilities(line, peaks, masses, CHUNKS)
        proposed = tl.load(q + row.to(tl.int64) * q_stride + token, mask=token < q_columns, other=0.0)
        if REWRITE:
            chunk = tl.arange(0, CHUNKS)
            given = tl.load(
                verdicts + row * tl.num_programs(1) + chunk, mask=chunk < tl.num_programs(1), other=0
            )
            stands = tl.max(given, 0) != _RESIDUAL
            line = tl.where(
                stands, tl.where(token == drafted, 0.0, NOTHING), tl.log(tl.maximum(p - proposed, 0.0))
            )
            tl.debug_barrier()
            tl.store(scores + row.to(tl.int64) * score_stride + token, line, mask=token < vocabulary)
        else:
            uniform = uniforms(random_words(own, start + offset + 1, ACCEPT_STREAM, row * 0))
            accepted = (token == drafted) & (uniform * proposed < p)
            verdict = tl.where(accepted, _ACCEPTED, tl.where(p > proposed, _RESIDUAL, _NO_RESIDUAL))
            tl.store(verdicts + part, tl.max(verdict, 0))
