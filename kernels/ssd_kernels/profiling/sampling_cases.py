"""Seeded calls of each sampling op, on greedy, sampled and padding rows. Only real rows are compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ssd_kernels.backend import MAX_BIASES, MAX_TOP_TOKENS, NO_MASK
from ssd_kernels.operands import BatchLayout
from ssd_kernels.profiling.inputs import CaseInputs, Paths
from ssd_kernels.settings import pack_settings

_WIDTH = 3


@dataclass(frozen=True)
class _Operands:
    layout: BatchLayout
    settings: Tensor
    history: Tensor
    scores: Tensor
    real: Tensor


def _operands(inputs: CaseInputs, vocabulary: int, paths: Paths = "pages") -> _Operands:
    """Returns a step with every kind of request. A tree's step is also packed."""
    requests = [
        pack_settings(),
        pack_settings(repetition=1.3, presence=0.4, frequency=0.2, prompt_length=4),
        pack_settings(temperature=1.0, seed=2**64 - 1),
        pack_settings(temperature=0.7, top_k=5, seed=1, ban_until=23, banned=[0, 3, vocabulary + 1]),
        pack_settings(temperature=1.3, top_p=0.8, seed=2**40 + 5),
        pack_settings(temperature=0.9, min_p=0.05, seed=3, presence=-0.5),
        pack_settings(temperature=2.0, min_p=1e-3, top_k=40, top_p=0.5, repetition=0.8, seed=4),
    ]
    positions = [[7 * request + depth for depth in range(_WIDTH)] for request in range(len(requests))]
    positions.insert(2, [-1] * _WIDTH)
    requests.insert(2, pack_settings(temperature=1.0))
    if paths == "tree":
        positions = [[], *(rows[request % 2 :][::-1] for request, rows in enumerate(positions))]
        requests.insert(0, pack_settings(temperature=0.1, top_k=1))
    layout, slots = inputs.layout(positions, 4, 1 if paths == "branches" else 0, paths)
    settings = torch.frombuffer(bytearray().join(requests), dtype=torch.int32).view(len(requests), -1)
    history = inputs.place(inputs.integers(min(vocabulary, 30), slots))
    scores = inputs.matrix(len(layout.positions), vocabulary, scale=3)
    return _Operands(layout, inputs.place(settings), history, scores, layout.positions >= 0)


def record_tokens(inputs: CaseInputs, paths: Paths = "pages") -> list[Tensor]:
    step = _operands(inputs, 50, paths)
    tokens = inputs.place(inputs.integers(999, len(step.real)))
    inputs.backend.record_tokens(tokens, step.layout, step.history)
    return [step.history]


def constrain(inputs: CaseInputs, vocabulary: int) -> list[Tensor]:
    """Pairs each of four masks, or none, with each of three sets of biases. Compares bits."""
    size = math.ceil(vocabulary / 32)
    masks = inputs.normal(4, size).view(torch.int32) ^ inputs.integers(2**31 - 1, 4, size)
    masks[1:3], masks[3] = 0, -1
    masks[1, -1] = torch.tensor(1 << (vocabulary - 1) % 32).int()  # only the last token
    words, biases = torch.cat([masks.new_ones(1), masks.flatten()]), [(0, 0)]
    for count in (2, min(vocabulary, MAX_BIASES)):
        ids = torch.linspace(0, vocabulary - 1, count).round().int()
        biases.append((len(words), count))
        words = torch.cat([words, ids, (50 * inputs.normal(count)).view(torch.int32)])
    table = [(mask, *bias) for mask in (NO_MASK, *range(1, 4 * size, size)) for bias in biases]
    logits, out = (inputs.matrix(len(table), vocabulary) for _ in range(2))
    logits[:, 1], logits[:, 2], logits[::3, 3] = -0.0, torch.inf, torch.nan  # no bias meets the NaN
    inputs.backend.constrain(logits, inputs.place(words.new_tensor(table)), inputs.place(words), out)
    return [out.view(torch.int32), logits.view(torch.int32)]


def process_logits(inputs: CaseInputs, vocabulary: int, paths: Paths = "pages") -> list[Tensor]:
    step = _operands(inputs, vocabulary, paths)
    out = inputs.matrix(*step.scores.shape)
    inputs.backend.process_logits(step.scores, step.layout, step.settings, step.history, out)
    return [out[step.real], step.scores]


def masked_sampling(inputs: CaseInputs, vocabulary: int, paths: Paths = "pages") -> list[Tensor]:
    """Goes from logits to tokens in one buffer, on rows where a mask left one to a hundred tokens."""
    step, backend = _operands(inputs, vocabulary, paths), inputs.backend
    rows, operands = len(step.real), (step.scores, step.layout, step.settings)
    allowed = torch.zeros(rows, vocabulary, dtype=torch.bool)
    allowed[:, 4] = True  # a token that is never banned, and often penalised
    allowed[6::7, :: 1 + vocabulary // 100] = True  # among many more, rounding could move top-p's limit
    for row in range(rows):
        allowed[row, inputs.integers(vocabulary, row % 5)] = True
    step.scores.masked_fill_(~allowed.to(backend.device), -torch.inf)
    backend.process_logits(*operands, step.history, step.scores)
    scores = step.scores[step.real]
    # The draft knows no mask: half of its tokens are most likely forbidden.
    q = (inputs.normal(rows, vocabulary) + 7 * allowed).softmax(-1)
    drafted = torch.where(torch.arange(rows) % 2 == 0, q.argmax(-1), q.argmin(-1)).int()
    drafted[_WIDTH - 1 :: _WIDTH] = -1
    tokens = inputs.place(inputs.integers(vocabulary, rows))
    backend.reject(*operands, inputs.place(drafted), inputs.place(q, strided=True))
    backend.sample(*operands, tokens)
    return [scores, tokens[step.real]]


def damp_top(inputs: CaseInputs, vocabulary: int, top: int = 4, paths: Paths = "pages") -> list[Tensor]:
    step = _operands(inputs, vocabulary, paths)
    inputs.backend.damp_top(step.scores, step.layout, step.settings, top, 0.3)
    return [step.scores[step.real]]


def softmax(inputs: CaseInputs, vocabulary: int) -> list[Tensor]:
    scores, out = inputs.matrix(4, vocabulary, scale=3), inputs.matrix(4, vocabulary)
    scores[1, 1::2] = -torch.inf
    inputs.backend.softmax(scores, out)
    return [out]


def reject(inputs: CaseInputs, vocabulary: int, paths: Paths = "pages") -> list[Tensor]:
    step = _operands(inputs, vocabulary, paths)
    count, columns = len(step.real), vocabulary - 3
    q = (step.scores[:, :columns].cpu() + inputs.normal(count, columns)).softmax(-1)
    drafted = q.argmax(-1).int()
    drafted[_WIDTH - 1 :: _WIDTH] = -1
    q[3 * _WIDTH] = torch.nan  # a broken draft, on a sampled row
    operands = inputs.place(drafted), inputs.place(q, strided=True)
    inputs.backend.reject(step.scores, step.layout, step.settings, *operands)
    # Where p is close to q, the log of their difference has no precision to compare.
    return list(step.scores[step.real].softmax(-1))


def sample(inputs: CaseInputs, vocabulary: int, paths: Paths = "pages") -> list[Tensor]:
    step, private = _operands(inputs, vocabulary, paths), paths == "branches"
    step.scores[:, 1::3] = -torch.inf
    step.scores[0, [2, vocabulary - 1]] = 20  # a tie
    tokens = inputs.place(inputs.integers(vocabulary, len(step.real)))
    inputs.backend.sample(step.scores, step.layout, step.settings, tokens, private=private)
    return [tokens[step.real], step.scores[step.real], ((tokens >= 0) & (tokens < vocabulary)).int()]


def mark_nonfinite(inputs: CaseInputs, vocabulary: int) -> list[Tensor]:
    logits, tokens = inputs.matrix(6, vocabulary), inputs.place(inputs.integers(vocabulary, 6))
    logits[0, 0], logits[1, -1], logits[2, vocabulary // 2] = torch.nan, torch.inf, -torch.inf
    logits[4] = torch.finfo(torch.float32).max
    logits[5] = torch.nan
    inputs.backend.mark_nonfinite(logits, tokens)
    return [tokens]


def top_tokens(inputs: CaseInputs, vocabulary: int, count: int = MAX_TOP_TOKENS) -> list[Tensor]:
    step = _operands(inputs, vocabulary, "tree")
    step.scores[0, [2, vocabulary // 2, vocabulary - 1]] = 20  # a tie
    step.scores[1, 1:-1] = step.scores[2] = -torch.inf  # two candidates, and none
    step.scores[3, ::2] = step.scores[4] = torch.nan
    size = len(step.real), count
    tokens, logprobs = inputs.place(inputs.integers(vocabulary, *size)), inputs.place(inputs.normal(*size))
    inputs.backend.top_tokens(step.scores, step.layout, tokens, logprobs)
    sound = step.real & ~step.scores.isnan().any(-1)
    return [tokens[sound], logprobs[sound], ((tokens >= 0) & (tokens < vocabulary)).int()]


def fork(inputs: CaseInputs, vocabulary: int, counts: Sequence[int] | None = None) -> list[Tensor]:
    step = _operands(inputs, vocabulary)
    budget, requests = sum(counts or [9]), len(step.settings)
    step.scores[_WIDTH : 2 * _WIDTH, 2:] = -torch.inf  # fewer candidates than places
    tokens = inputs.place(step.scores.argmax(-1).roll(1).int())
    spread = None if counts is None else inputs.place(torch.tensor(counts, dtype=torch.int32))
    guesses, positions = (inputs.place(inputs.integers(vocabulary, requests * budget)) for _ in range(2))
    inputs.backend.fork(step.scores, step.layout, tokens, spread, 1.5, guesses, positions)
    outcomes = torch.where(positions >= 0, positions * vocabulary + guesses, positions)
    return [outcomes.view(requests, budget).sort().values, ((guesses >= 0) & (guesses < vocabulary)).int()]
