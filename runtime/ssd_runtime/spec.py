"""Everything that defines an engine. A frozen file is a spec with its provenance and evidence."""

import math
import os
from dataclasses import dataclass, field, replace
from typing import Literal

from ssd_kernels.formats import ROUNDED, Rounding
from ssd_kernels.numerics import Numerics
from ssd_kernels.tiles import TileTable
from ssd_runtime.errors import InputError
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.validation import check_number

SELF_DRAFT = "self"
"""In place of a draft's name: the target's own weights, rounded."""


@dataclass(frozen=True)
class ModelSource:
    name: str
    """A Hugging Face id or a folder."""
    revision: str | None = None
    int8: bool = False
    """For a draft: whether to round it as it loads, to int8 with one scale a row, if it is in floats."""
    weights: Literal["checkpoint", "random"] = "checkpoint"
    config_json: str | None = None
    """For random weights: the text of a config.json, so that nothing is downloaded."""
    acceptance: float | None = None
    """For a target with random weights: the chance that it accepts each drafted token that it judges. SSD
    then hits at `speculation.imposed.hit_rate`, and the modes' tokens differ."""
    quantize: Rounding | None = None
    """Rounds a float checkpoint as it loads, in groups. This changes a target's output."""

    def __post_init__(self) -> None:
        if self.quantize not in (None, *ROUNDED):
            raise InputError(f'quantize must be "int8" or "int4", not {self.quantize!r}.', "quantize")
        if self.acceptance is not None:
            check_acceptance("acceptance", self.acceptance, self.weights)
            object.__setattr__(self, "acceptance", float(self.acceptance))

    def self_draft(self, int8: bool = False) -> "ModelSource":
        """Returns the draft that is this target's checkpoint, rounded to int4 or int8."""
        rounding: Rounding = "int8" if int8 else "int4"
        if self.quantize in ("int4", rounding):
            raise InputError(
                f"A self draft has fewer bits than its target, and quantize={self.quantize} leaves none to "
                f"save in {rounding}. Name a small draft, or draft in int4 for a target in int8 or floats.",
                "draft",
            )
        return replace(self, quantize=rounding, acceptance=None)


def check_acceptance(name: str, acceptance: float, weights: str) -> None:
    check_number(name, acceptance, 0, 1)
    if weights != "random":
        raise InputError(
            f"{name} imposes a rate on random weights, and would spoil a real model's output. Leave it out, "
            f"or set {name.replace('acceptance', 'weights')}=random.",
            name,
        )


@dataclass(frozen=True)
class Capacity:
    max_batch: int = 8
    max_context: int = 4096
    """The engine uses the lower of this and the target's own limit."""
    kv_pages: int = 1024
    page_size: int = 16
    prefill_chunk: int = 128
    """The budget of tokens for a pass of the target. Prompts get what decoding leaves, and at least half."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_number(name, value, 2 if name == "max_context" else 1, whole=True)
            object.__setattr__(self, name, int(value))  # NumPy's numbers cannot be sent to a worker

    @property
    def kv_slots(self) -> int:
        """The tokens that the pages hold. Scratch slots are numbered from here."""
        return self.kv_pages * self.page_size

    def pages_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.page_size)

    def prompt_room(self, decode_rows: int) -> int:
        """Returns how many tokens of prompts a pass may read beside these rows."""
        return max(self.prefill_chunk - decode_rows, math.ceil(self.prefill_chunk / 2))

    def limited(self, max_batch: int | None, prefill_chunk: int | None) -> "Capacity":
        """Returns the capacity with those of these values that are not None."""
        given = {"max_batch": max_batch, "prefill_chunk": prefill_chunk}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class Tiles:
    target: TileTable = field(default_factory=dict)
    draft: TileTable = field(default_factory=dict)


@dataclass(frozen=True)
class EngineSpec:
    target: ModelSource
    draft: ModelSource | None
    placement: Placement
    numerics: Numerics
    """The target's numerics. A draft worker on another kind of device uses that kind's default."""
    policy: Policy
    capacity: Capacity = field(default_factory=Capacity)
    tiles: Tiles = field(default_factory=Tiles)

    def __post_init__(self) -> None:
        if self.target.int8:
            raise InputError('Only the draft may be int8. To round the target, give it quantize="int8".')
        if self.draft and self.draft.acceptance is not None:
            raise InputError("It is the target that accepts tokens. Give acceptance there.", "acceptance")
        strategies = [entry.strategy for entry in self.policy.entries]
        if self.target.acceptance is not None and any(
            s.branches and s.fallback != "draft" for s in strategies
        ):
            raise InputError(
                'An imposed acceptance is for the draft model alone. Use fallback="draft".', "fallback"
            )
        if self.target.acceptance is not None and any(s.varies for s in strategies):
            raise InputError(
                "An imposed acceptance is for the draft model's chains of a fixed length. Leave out "
                "proposer, min_confidence and tree_nodes.",
                "acceptance",
            )
        if (self.draft is None) != (self.placement.draft == "none"):
            raise InputError("Give a draft model and a place for it together, or neither.", "draft")
        if self.draft is None and self.policy.needs_draft:
            raise InputError(
                'Modes "sd" and "ssd" need a draft model. Give one, or use proposer="lookup" or mode="ar".',
                "draft",
            )
        if "ssd" in self.policy.modes and not self.placement.draft_is_worker:
            raise InputError(
                f'Mode "ssd" needs a device for the draft alone, but the placement is "{self.placement}". '
                'Use mode="sd", or place the draft on "cpu" or "gpu".',
                "mode",
            )

    def without_draft(self) -> "EngineSpec":
        """Returns the spec for plain decoding under the same numerics, with no draft loaded."""
        placement = self.placement.without_draft()
        return replace(self, draft=None, placement=placement, policy=Policy.always(Strategy("ar")))


@dataclass(frozen=True)
class TunedRange:
    """What a config was tuned for. Live traffic that leaves it is reported as drift."""

    min_batch: int
    max_batch: int
    acceptance: float | None = None
    """Of the drafted tokens that the target judged, the share that it kept: accepted / (accepted +
    rounds that ended in a rejection). Unlike accepted / drafted, it hardly depends on the draft length."""


@dataclass(frozen=True)
class Options:
    """How an engine is operated. None of these changes its tokens."""

    cache_dir: str | None = None
    """For compiled kernels; None is the user's cache folder."""
    max_queue: int | None = None
    """Requests that may wait for a place in the batch before `Overloaded` is raised."""
    prefix_cache: bool = True
    draft_timeout: float = 10.0
    """Seconds of silence after which the draft worker is replaced."""
    rank_timeout: float = 60.0
    """Seconds that a step may wait for another rank before the engine fails."""
    load_timeout: float = 1800.0
    tuned_range: TunedRange | None = None
    fast_paths: bool = True
    """Whether a GPU may take the fast paths that pass their check."""
    timed_paths: tuple[str, ...] = ()
    """The fast paths that a frozen file was timed with. A missing one is warned of."""

    def __post_init__(self) -> None:
        if self.cache_dir is not None:
            object.__setattr__(self, "cache_dir", os.fspath(self.cache_dir))
        if not isinstance(self.fast_paths, bool):
            raise InputError(f"fast_paths must be True or False, not {self.fast_paths!r}.", "fast_paths")
        if self.max_queue is not None:
            check_number("max_queue", self.max_queue, 0, whole=True)
        for name in ("draft_timeout", "rank_timeout", "load_timeout"):
            check_number(name, getattr(self, name), 0, 10**6, above=True)
