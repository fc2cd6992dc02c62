# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""A request's sampling settings as kernels read them, and the noise that its seed gives."""

import triton
import triton.language as tl

from ssd_kernels.reference import noise
from ssd_kernels.settings import Column

TEMPERATURE = tl.constexpr(Column.TEMPERATURE.value)
TOP_P = tl.constexpr(Column.TOP_P.value)
MIN_P = tl.constexpr(Column.MIN_P.value)
REPETITION = tl.constexpr(Column.REPETITION.value)
PRESENCE = tl.constexpr(Column.PRESENCE.value)
FREQUENCY = tl.constexpr(Column.FREQUENCY.value)
TOP_K = tl.constexpr(Column.TOP_K.value)
SEED_LOW = tl.constexpr(Column.SEED_LOW.value)
SEED_HIGH = tl.constexpr(Column.SEED_HIGH.value)
PROMPT_LENGTH = tl.constexpr(Column.PROMPT_LENGTH.value)
BAN_UNTIL = tl.constexpr(Column.BAN_UNTIL.value)
BANNED_COUNT = tl.constexpr(Column.BANNED_COUNT.value)
BANNED = tl.constexpr(Column.BANNED.value)

SHARED_STREAM = tl.constexpr(noise.SHARED_STREAM)
ACCEPT_STREAM = tl.constexpr(noise.ACCEPT_STREAM)
PRIVATE_STREAM = tl.constexpr(noise.PRIVATE_STREAM)

_GOLDEN = tl.constexpr(0x9E3779B9)
_TWICE_GOLDEN = tl.constexpr(2 * 0x9E3779B9 % 2**32)


@triton.jit
def load_float(own, COLUMN: tl.constexpr):
    return tl.load(own + COLUMN).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def random_words(own, position, stream, token):
    """Returns the words of `reference.noise.random_words`, in uint32."""
    low, high = tl.load(own + SEED_LOW).to(tl.uint32), tl.load(own + SEED_HIGH).to(tl.uint32)
    at, lane = position.to(tl.uint32), tl.cast(stream, tl.uint32)
    inner = _mix(_mix(_mix(_mix(low + _GOLDEN) + high) + at) + lane)
    outer = _mix(_mix(_mix(_mix(high + _TWICE_GOLDEN) + low) + lane) + at)
    return _mix(_mix(token.to(tl.uint32) * _GOLDEN + inner) ^ outer)


@triton.jit
def uniforms(words):
    return tl.minimum((words.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@triton.jit
def gumbels(words):
    """Returns -log(-log1p(-u)). The ratio cancels the rounding of 1 - u, which would swamp a small u."""
    u = uniforms(words)
    rest = 1 - u
    return -tl.log(tl.where(rest == 1, u, tl.log(rest) * (u / (rest - 1))))
