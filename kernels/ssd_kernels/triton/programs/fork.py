# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""A row's best tokens, or a request's likeliest outcomes: each chunk lists its best, and a program merges."""

import triton.language as tl

from ssd_kernels.triton.programs.draw import best_of, load_chunk, row_stats
from ssd_kernels.triton.programs.language import NEG_INF, kernel
from ssd_kernels.triton.programs.ordering import start_kernel


@kernel
def shortlist(
    scores, tokens, counts, positions, listed_scores, listed_tokens, width, budget, vocabulary, score_stride,
    CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Writes, best first, as many of the chunk's tokens as the merge could take from it."""
    start_kernel(PDL)
    row = tl.program_id(0)
    if tl.load(positions + row) >= 0:
        token, line, part = load_chunk(scores, score_stride, vocabulary, CHUNK)
        drafted = tl.load(tokens + row + 1, mask=row % width < width - 1, other=-1)
        line = tl.where(token == drafted, NEG_INF, line)
        wanted = budget
        if counts is not None:
            wanted = tl.minimum(tl.load(counts + row % width), budget)
        for rank in range(wanted):
            best, winner = best_of(line, token, vocabulary)
            tl.store(listed_scores + part * budget + rank, best)
            tl.store(listed_tokens + part * budget + rank, winner)
            line = tl.where(token == winner, NEG_INF, line)


@kernel
def merge_row(
    positions, listed_scores, listed_tokens, row_max, row_sum, tokens, logprobs, budget, chunks,
    CHUNKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Merges a row's shortlists into its `budget` best tokens and their log-softmax."""
    start_kernel(PDL)
    row, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    if tl.load(positions + row) >= 0:
        top, exp_sum = row_stats(row_max, row_sum, chunks, CHUNKS)
        log_sum, lists = tl.log(exp_sum), row * chunks * budget
        head = chunk * budget  # where each list's best remaining token is
        for place in range(row * budget, (row + 1) * budget):
            offered = tl.load(listed_scores + lists + head, mask=chunk < chunks, other=NEG_INF)
            best, winner = best_of(offered, head, chunks * budget)
            found = best > NEG_INF
            tl.store(tokens + place, tl.load(listed_tokens + lists + winner, mask=found, other=0))
            tl.store(logprobs + place, tl.where(found, best - top - log_sum, NEG_INF))
            head += (head == winner).to(tl.int32)


@kernel
def merge_lists(
    scores, tokens, counts, positions, listed_scores, listed_tokens, row_max, row_sum, guesses,
    guess_positions, sharpness, width, offset, budget, chunks, vocabulary, score_stride, DEPTHS: tl.constexpr,
    CHUNKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Merges a request's shortlists, laid out [depth, chunk], into its `budget` best guesses."""
    start_kernel(PDL)
    request = tl.program_id(0)
    first = request * width
    start = tl.load(positions + first)
    depth, chunk = tl.arange(0, DEPTHS), tl.arange(0, CHUNKS)
    row = first + depth
    present = depth < tl.where(start >= 0, width, 0)
    lists = present[:, None] & (chunk < chunks)[None, :]
    part = row[:, None] * chunks + chunk[None, :]
    if counts is None:
        chunk_max = tl.load(row_max + part, mask=lists, other=NEG_INF)
        top = tl.max(chunk_max, 1)
        exp_sum = tl.sum(tl.load(row_sum + part, mask=lists, other=0.0) * tl.exp(chunk_max - top[:, None]), 1)
        log_sum = tl.where(top > NEG_INF, top + tl.log(exp_sum), 0.0)
        drafted = tl.load(tokens + row + 1, mask=present & (depth < width - 1), other=vocabulary)
        held = (drafted >= 0) & (drafted < vocabulary)
        drafted_score = tl.load(scores + row.to(tl.int64) * score_stride + drafted, mask=held, other=NEG_INF)
        earlier = depth[None, :] < depth[:, None]
        shift = tl.sum(tl.where(earlier, (drafted_score * sharpness - log_sum)[None, :], 0.0), 1) - log_sum
        quota = tl.where(present, budget, 0)
    else:
        quota = tl.load(counts + depth, mask=present, other=0)

    name = depth[:, None] * CHUNKS + chunk[None, :]
    taken = tl.full((DEPTHS, CHUNKS), 0, tl.int32)
    for place in range(budget):
        odds = tl.load(
            listed_scores + part * budget + taken, mask=lists & (quota > 0)[:, None], other=NEG_INF
        )
        if counts is None:
            odds = odds * sharpness + shift[:, None]
        best = tl.max(tl.max(odds, 1), 0)
        # One reduction carries both the winning list and its place in that list.
        code = tl.min(tl.min(tl.where(odds == best, name * budget + taken, DEPTHS * CHUNKS * budget), 1), 0)
        winner, found = code // budget, best > NEG_INF
        listed = ((first + winner // CHUNKS) * chunks + winner % CHUNKS) * budget + code % budget
        tl.store(guesses + request * budget + place, tl.load(listed_tokens + listed, mask=found, other=0))
        position = tl.where(found, start + offset + winner // CHUNKS + 1, -1)
        tl.store(guess_positions + request * budget + place, position)
        taken += (name == winner).to(tl.int32)
        quota -= (depth == winner // CHUNKS).to(tl.int32)
