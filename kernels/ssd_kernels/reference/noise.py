"""Counter-based noise: a pure function of (seed, position, stream, token id). All arithmetic is mod 2^32."""

from typing import TypeVar

import torch
from torch import Tensor

SHARED_STREAM = 0  # Gumbel noise that target and draft have in common
ACCEPT_STREAM = 1  # the rejection rule's uniform, taken at token id 0
PRIVATE_STREAM = 2  # plus the position where a draft began, so that no two rounds share noise

_MASK = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9
_Word = TypeVar("_Word", int, Tensor)


def _mix(x: _Word) -> _Word:
    """Applies MurmurHash3's 32-bit finaliser."""
    x = x & _MASK
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _MASK
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _MASK
    return x ^ (x >> 16)


def random_words(seed_low: int, seed_high: int, position: int, stream: int, tokens: Tensor) -> Tensor:
    """Returns a 32-bit word for each token id (int64). `position` is that of the token being chosen."""
    inner = _mix(_mix(_mix(_mix(seed_low + _GOLDEN) + seed_high) + position) + stream)
    outer = _mix(_mix(_mix(_mix(seed_high + 2 * _GOLDEN) + seed_low) + stream) + position)
    return _mix(_mix(tokens * _GOLDEN + inner) ^ outer)


def uniforms(words: Tensor) -> Tensor:
    """Turns words into fp32 values strictly inside (0, 1), with all 32 bits of resolution near 0."""
    return ((words.float() + 0.5) * 2.0**-32).clamp_max(1 - 2.0**-24)


def gumbels(words: Tensor) -> Tensor:
    """Returns Gumbel noise. Small uniforms give the large values, so rare tokens keep their true rate."""
    return -torch.log(-torch.log1p(-uniforms(words)))
