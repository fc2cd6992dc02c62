"""The `space` group: what is searched.

To search a field of `Strategy`, declare it here as a `dimension` of the same name.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import islice
from operator import attrgetter
from typing import Any, Literal

from ssd_runtime.errors import InputError
from ssd_runtime.policy import (
    MAX_DRAFT_LENGTH,
    Acceptance,
    Fallback,
    FanOutName,
    Mode,
    ProposerName,
    Strategy,
)
from ssd_runtime.spec import Capacity
from ssd_runtime.validation import check_number
from ssd_tune.search.thinning import Point, Thinning, few_budgets, few_lengths, few_limits, first_only

MAX_POINTS = 50_000
TileSet = Literal["tuned", "runner_up", "default"]
_USUAL_CHUNK = Capacity.prefill_chunk
_MAY_CONFLICT = ("mode", "proposer", "tree_nodes", "acceptance")


def dimension(
    *values: Any, applies: Callable[[Point], bool], changes_work: bool = True, thinned: Thinning | None = None
) -> Any:
    """Declares a searched field of `Strategy`, with its default values.

    `applies` tells from the dimensions above it whether it matters. Without `changes_work`, only the hit
    rate depends on it, so replay compares its values and no trial is spent on them. `thinned` picks the
    values to try where the dimensions above make proposals vary in size, which keeps the points few.
    """
    metadata = {"applies": applies, "changes_work": changes_work, "thinned": thinned}
    return field(default=values, metadata=metadata)


def _varies(point: Point) -> bool:
    return point.get("proposer", "model") != "model" or any(map(point.get, ("tree_nodes", "min_confidence")))


def _speculates(point: Point) -> bool:
    return bool(point["mode"] != "ar")


def _is_ssd(point: Point) -> bool:
    return bool(point["mode"] == "ssd")


def _has_list(point: Point) -> bool:
    """Tells whether the fan-out is an explicit list, which fixes both the draft length and the budget."""
    return isinstance(point.get("fan_out"), tuple)


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    mode: tuple[Mode, ...] = dimension("ar", "sd", "ssd", applies=lambda point: True)
    """AR is always measured, and wins if nothing beats it."""
    proposer: tuple[ProposerName, ...] = dimension("model", applies=_speculates)
    """What proposes: the draft model, lookup in the request's own text, or the likelier of both."""
    tree_nodes: tuple[int, ...] = dimension(0, applies=lambda p: _speculates(p) and p["proposer"] != "lookup")
    """The most tokens in a drafted tree. 0 drafts a chain."""
    min_confidence: tuple[float, ...] = dimension(0.0, applies=_speculates, thinned=few_limits)
    """A proposal stops once its chance falls below this."""
    fan_out: tuple[FanOutName | tuple[int, ...], ...] = dimension(
        "adaptive", applies=_is_ssd, changes_work=False, thinned=first_only
    )
    """How SSD spreads its guesses: a rule, or a list with a count for each of K + 1 positions."""
    draft_length: tuple[int, ...] = dimension(
        3, applies=lambda p: _speculates(p) and not _has_list(p), thinned=few_lengths
    )
    """K: the tokens drafted in a round, or the most that a proposal reaches ahead."""
    fan_out_budget: tuple[int, ...] = dimension(
        12,
        applies=lambda p: _is_ssd(p) and not _has_list(p),
        thinned=few_budgets,
    )
    """Outcomes that SSD drafts ahead, for each request."""
    sharpness: tuple[float, ...] = dimension(
        1.0, applies=lambda p: p.get("fan_out") == "adaptive", changes_work=False, thinned=first_only
    )
    """How far adaptive trusts the draft's confidence."""
    geometric_a: float | None = None
    """The acceptance rate that geometric assumes. null fits it from the workload."""
    geometric_r: float | None = None
    """The power at which geometric assumes that misses fall. null fits it from the workload."""
    fallback: tuple[Fallback, ...] = dimension("draft", applies=_is_ssd, thinned=first_only)
    """What answers a miss."""
    acceptance: tuple[Acceptance, ...] = dimension("coupled", applies=_speculates)
    """How a sampled token is verified."""
    saguaro_c: tuple[float, ...] = dimension(
        1.0, applies=lambda p: _is_ssd(p) and p["acceptance"] == "rejection"
    )
    """Saguaro sampling's factor, under rejection."""
    saguaro_top: tuple[int, ...] = dimension(3, applies=lambda p: p.get("saguaro_c", 1) < 1)
    """How many tokens that factor applies to."""
    int8_draft: tuple[bool, ...] = (False,)
    """Whether a float draft is rounded to int8. For model.draft=self, true is 8 bits and false is 4."""
    draft_placement: tuple[Literal["shared", "cpu", "gpu"], ...] = ("shared", "cpu", "gpu")
    """The draft runs on the target's devices, on cores of its own, or on a GPU of its own."""
    ranks: tuple[int, ...] | None = None
    """Tensor-parallel degrees. null tries each that fits."""
    tiles: tuple[TileSet, ...] = ("tuned",)
    """The tile pass's first or second choices, or the back end's own. default alone skips the pass."""
    prefill_chunk: tuple[int, ...] = (8, 16, 32, 64, 128, 256, 512)
    """The budget of tokens for a pass that reads prompts. Decode speed alone takes the nearest to 128."""
    max_batch: tuple[int, ...] | None = None
    """The most requests that decode at once. null tries max_batch and each power of two below it."""

    def __post_init__(self) -> None:
        for name, values in list(vars(self).items()):
            if isinstance(values, tuple | list):
                if not values:
                    raise InputError(f"space.{name} is empty. Give a value.", f"space.{name}")
                object.__setattr__(self, name, tuple(dict.fromkeys(values)))
        for name, most in (("ranks", math.inf), ("prefill_chunk", 2**16), ("max_batch", 1024)):
            for value in getattr(self, name) or ():
                check_number(f"space.{name}", value, 1, most, whole=True)
        for counts in self.fan_out:
            if isinstance(counts, tuple) and not 2 <= len(counts) <= MAX_DRAFT_LENGTH + 1:
                raise InputError(
                    f"Each list in space.fan_out needs 2 to {MAX_DRAFT_LENGTH + 1} counts, not "
                    f"{len(counts)}. To try one list, put it inside another: [[3, 1, 4]].",
                    "space.fan_out",
                )
        settings = [{name: value} for name in APPLIES for value in getattr(self, name)]
        for setting in [*settings, self._geometric(1 / 2, 1)]:
            try:
                _strategy(setting)
            except InputError as error:
                raise InputError(f"In the search space: {error}", f"space.{error.field}") from None
        may_be_many = math.prod(len(getattr(self, name)) for name in APPLIES) > MAX_POINTS
        if may_be_many and any(islice(self.points(), MAX_POINTS, None)):
            raise InputError(f"The search space has over {MAX_POINTS:,} combinations. List fewer values.")
        modes = [each for each in self.mode if each != "ar"]
        if modes and not any(any(self.points({"mode": each})) for each in modes):
            reason = _conflict(modes[0], self.proposer[0], self.tree_nodes[0], self.acceptance[0])
            raise InputError(f"Nothing in the search space but AR can run: {reason}", "space")

    def for_workload(self, temperature: float) -> "SearchSpace":
        """Returns the space with AR added, and at temperature 0 with one acceptance rule: they are equal."""
        space = replace(self, mode=("ar", *self.mode))
        rule = "coupled" if any(self.tree_nodes) and "coupled" in self.acceptance else self.acceptance[0]
        return space if temperature else replace(space, acceptance=(rule,), saguaro_c=(1.0,))

    def for_decode_speed(self) -> "SearchSpace":
        """Returns the space with one budget of tokens, since that does not change a round."""
        return replace(
            self, prefill_chunk=(min(self.prefill_chunk, key=lambda n: abs(math.log(n / _USUAL_CHUNK))),)
        )

    def scheduling(self, most_batch: int) -> dict[str, Sequence[int]]:
        """Returns the values of the dimensions that only the simulator tells apart."""
        powers = [2**each for each in range((most_batch - 1).bit_length())]
        return {"prefill_chunk": self.prefill_chunk, "max_batch": self.max_batch or [*powers, most_batch]}

    def with_fixed_chains(self) -> "SearchSpace":
        """Returns the space in which every proposal is `draft_length` tokens from the draft."""
        return replace(self, proposer=("model",), tree_nodes=(0,), min_confidence=(0.0,))

    def for_imposed_acceptance(self) -> "SearchSpace":
        """Returns the space without what would change the acceptance or the hits, which are fixed."""
        chains = self.with_fixed_chains()
        return replace(chains, fallback=("draft",), saguaro_c=(1.0,), sharpness=self.sharpness[:1])

    def points(self, start: Point | None = None) -> Iterator[Point]:
        """Yields the points to try. Combinations that `Strategy` refuses are left out."""
        point = start or {}
        name = next((name for name in APPLIES if name not in point and APPLIES[name](point)), None)
        if name is None:
            if not _conflict(*map(point.get, _MAY_CONFLICT)):
                yield point
            return
        values, thinned = getattr(self, name), _DIMENSIONS[name]["thinned"]
        for value in thinned(values, point) if thinned and _varies(point) else values:
            yield from self.points({**point, name: value})

    def strategy(self, point: Point, fitted_a: float, fitted_r: float) -> Strategy:
        geometric = self._geometric(fitted_a, fitted_r) if point.get("fan_out") == "geometric" else {}
        return _strategy({**point, **geometric})

    def _geometric(self, fitted_a: float, fitted_r: float) -> Point:
        return {
            "geometric_a": fitted_a if self.geometric_a is None else self.geometric_a,
            "geometric_r": fitted_r if self.geometric_r is None else self.geometric_r,
        }


_DIMENSIONS = {each.name: each.metadata for each in fields(SearchSpace) if each.metadata}
APPLIES: dict[str, Callable[[Point], bool]] = {name: each["applies"] for name, each in _DIMENSIONS.items()}
work_of = attrgetter(*(name for name, each in _DIMENSIONS.items() if each["changes_work"]))
"""Returns those values of a strategy that set the work of its rounds."""


def _strategy(point: Point) -> Strategy:
    length: Point = {"draft_length": len(point["fan_out"]) - 1} if _has_list(point) else {}
    return Strategy(**point, **length)


@cache
def _conflict(*values: Any) -> str | None:
    """Returns why `Strategy` refuses these values of `_MAY_CONFLICT` together, if it does."""
    try:
        _strategy({name: each for name, each in zip(_MAY_CONFLICT, values, strict=True) if each is not None})
    except InputError as error:
        return str(error)
    return None


def point_of(strategy: Strategy) -> Point:
    point: dict[str, Any] = {}
    for name, applies in APPLIES.items():
        if applies(point):
            point[name] = getattr(strategy, name)
    return point
