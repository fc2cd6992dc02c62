"""One request's sampling settings as a row of int32 words, the form that every back end reads."""

import struct
from collections.abc import Sequence
from enum import IntEnum

MAX_BANNED = 36


class Column(IntEnum):
    TEMPERATURE = 0  # columns 0 to 5 hold float32 bits
    TOP_P = 1
    MIN_P = 2
    REPETITION = 3
    PRESENCE = 4
    FREQUENCY = 5
    TOP_K = 6  # 0 keeps every token
    SEED_LOW = 7
    SEED_HIGH = 8
    PROMPT_LENGTH = 9
    BAN_UNTIL = 10  # banned tokens cannot be chosen for a position below this one
    BANNED_COUNT = 11
    BANNED = 12


SETTINGS_WIDTH = Column.BANNED + MAX_BANNED
_LAYOUT = struct.Struct(f"<6fiQ3i{MAX_BANNED}i")


def pack_settings(
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition: float = 1.0,
    presence: float = 0.0,
    frequency: float = 0.0,
    top_k: int = 0,
    seed: int = 0,
    prompt_length: int = 0,
    ban_until: int = 0,
    banned: Sequence[int] = (),
) -> bytes:
    floats = (temperature, top_p, min_p, repetition, presence, frequency)
    padding = [0] * (MAX_BANNED - len(banned))
    integers = (top_k, seed % 2**64, prompt_length, ban_until, len(banned))
    return _LAYOUT.pack(*floats, *integers, *banned, *padding)
