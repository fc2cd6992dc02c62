"""The `workload` group."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ssd_runtime.errors import InputError
from ssd_runtime.validation import check_number
from ssd_tune.settings.defaults import DefaultFloat, DefaultInt, DefaultTuple, is_given

Format = Literal["jsonl", "json", "csv", "text", "parquet"]
BuiltIn = Literal["chat", "code", "math"]
Rate = float | Literal["trace"]


_MAX_TOKENS, _GREEDY, _ALONE = DefaultInt(128), DefaultFloat(0.0), DefaultTuple((1,))


@dataclass(frozen=True, kw_only=True)
class WorkloadSettings:
    path: tuple[Path, ...] = ()
    """Your own prompts, or a trace of lengths: JSONL, JSON, CSV, text or Parquet."""
    field: str | None = None
    """The column, key or path that holds the prompt, such as request.messages."""
    format: Format | None = None
    """The files' format, if their names do not show it."""
    skip_bad_rows: bool = False
    """Leave out rows that hold no usable prompt, with a warning, in place of stopping at the first."""
    max_tokens: int = _MAX_TOKENS
    """The most tokens in each output. If it is not given, a row's own comes first."""
    temperature: float = _GREEDY
    """The sampling temperature; 0 is greedy. If it is not given, a row's own comes first."""
    concurrency: tuple[int, ...] = _ALONE
    """Requests in flight. Several values give a policy with an entry for each."""
    rate: tuple[Rate, ...] = ()
    """Requests a second, arriving at random, in place of a concurrency. trace keeps a log's own times."""
    chat: bool = True
    """Send plain prompts through the model's chat template, if it has one."""
    max_prompts: int = 512
    """A larger set is sampled down to this."""
    held_out: float = 0.25
    """The share of prompts that the search never sees, kept to confirm its result."""
    seed: int = 0
    """Decides the sample and the split."""
    built_in: tuple[BuiltIn, ...] = ("chat", "code", "math")
    """The model-written sets to use when there is no path."""
    name: str | None = None
    """What reports call the built-in prompts. Your own go by their files' names."""
    set_size: int = 56
    """How many prompts of each built-in set to use."""

    def __post_init__(self) -> None:
        check_number("workload.max_tokens", self.max_tokens, 2, 2**20, whole=True)
        check_number("workload.temperature", self.temperature, 0, 1000)
        check_number("workload.max_prompts", self.max_prompts, 2, 100_000, whole=True)
        check_number("workload.held_out", self.held_out, 0, 0.9, above=True)
        check_number("workload.set_size", self.set_size, 2, 56, whole=True)
        if not self.concurrency:
            raise InputError("workload.concurrency is empty. Give 1, or [1,4,16].", "workload.concurrency")
        for concurrency in self.concurrency:
            check_number("workload.concurrency", concurrency, 1, 1024, whole=True)
        if "concurrency" in self.given:
            object.__setattr__(self, "concurrency", tuple(sorted(set(self.concurrency))))
        rates = sorted({each for each in self.rate if not isinstance(each, str)})
        for rate in rates:
            check_number("workload.rate", rate, 0, 10**6, above=True)
        object.__setattr__(self, "rate", (*rates, *["trace"] * ("trace" in self.rate)))
        if "trace" in self.rate and not self.path:
            raise InputError("workload.rate=trace needs a log. Add workload.path=FILE.", "workload.rate")
        if not self.path and (self.field or self.format or not self.built_in):
            raise InputError("The workload names no file. Add workload.path=FILE.", "workload.path")

    @property
    def given(self) -> dict[str, object]:
        """The fields, without those defaults that give way to a row's or a frozen file's own."""
        return {name: each for name, each in vars(self).items() if is_given(each)}
