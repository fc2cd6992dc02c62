"""Figures and names as the reports print them. What could not be read is "unknown", never zero."""

import math
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import groupby

from ssd_runtime.wording import counted

UNKNOWN = "unknown"
FILLED = "The trace has no text, so its prompts are filled from real ones."


def number(value: float | None) -> str:
    """Formats a number with three significant digits or more, and never an exponent."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    rounded = float(f"{value:.3g}")
    decimals = 2 - math.floor(math.log10(abs(rounded))) if rounded else 0
    return f"{value:,.{min(max(decimals, 0), 4)}f}"


def _scaled(value: float | None, units: Sequence[tuple[float, str]]) -> str:
    if value is None or not math.isfinite(value):
        return UNKNOWN
    size, unit = next((each for each in units if abs(value) >= each[0]), units[-1])
    return f"{number(value / size)} {unit}"


def duration(seconds: float | None) -> str:
    if seconds is not None and 120 <= seconds < math.inf:
        return "{} min {} s".format(*divmod(round(seconds), 60)).removesuffix(" 0 s")
    return _scaled(seconds, [(1, "s"), (1e-3, "ms"), (1e-6, "µs")])


def timestamp(iso: str) -> str:
    """Formats an ISO 8601 time in UTC. Text that is no time with a zone is returned as it is."""
    try:
        time = datetime.fromisoformat(iso)
        return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if time.tzinfo else iso
    except (ValueError, OverflowError):
        return iso


def memory(size: float | None) -> str:
    return _scaled(size, [(2**30, "GiB"), (2**20, "MiB")])


def bandwidth(bytes_per_second: float | None) -> str:
    return _scaled(bytes_per_second, [(1e9, "GB/s"), (1e6, "MB/s")])


def flops_text(flops: float | None) -> str:
    return _scaled(flops, [(1e12, "TFLOP/s"), (1e9, "GFLOP/s")])


def percent(share: float | None) -> str:
    return UNKNOWN if share is None or not math.isfinite(share) else f"{share:.0%}"


def times(ratio: float | None) -> str:
    return UNKNOWN if ratio is None or not math.isfinite(ratio) else f"{ratio:.2f}×"


def whole(value: float | None, unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:,.0f} {unit}".rstrip()


def known(value: object) -> str:
    return UNKNOWN if value is None else str(value)


def runs(numbers: Iterable[int]) -> str:
    """Formats numbers as ranges: [0, 1, 2, 5] becomes "0–2, 5"."""
    parts: list[str] = []
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [value for _, value in pairs]
        parts += [f"{run[0]}–{run[-1]}"] if len(run) > 2 else map(str, run)
    return ", ".join(parts)


def subjects(labels: Iterable[str]) -> str:
    """Formats the labels of devices and links in few words: "CPU, GPU 0–7, 28 links"."""
    distinct = list(dict.fromkeys(labels))
    gpus = [label for label in distinct if re.fullmatch(r"GPU \d+", label)]
    links = [label for label in distinct if "↔" in label]
    parts = [label for label in distinct if label not in gpus + links]
    if gpus:
        parts.append(f"GPU {runs(int(label.removeprefix('GPU ')) for label in gpus)}")
    return ", ".join(parts + (links if len(links) < 3 else [counted(len(links), "link")]))


def model_label(name: str, quantize: str | None) -> str:
    """Names a target so that a rounded one is not taken for its checkpoint."""
    return f"{name} (rounded to {quantize})" if quantize else name


def printable(text: str, limit: int) -> str:
    """Returns text from outside without control codes, and without its middle if it is over `limit`."""
    if len(text) > limit:
        head, tail = limit // 2, (limit - 1) // 2
        text = f"{text[:head]}…{text[-tail:]}"
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text)


def constraints(prompts: int, with_tools: int, with_grammar: int) -> str:
    """Says how many of the prompts have tools or a grammar. Empty if none has."""
    if not (with_tools or with_grammar):
        return ""
    return f"Prompts with tools: {with_tools:,} of {prompts:,}. With a grammar: {with_grammar:,}."
