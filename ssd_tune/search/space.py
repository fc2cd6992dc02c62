"""The `space` group: what is searched.

A new dimension of `Strategy` is a field of the same name here, and its line in `APPLIES`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from ssd_runtime.errors import InputError
from ssd_runtime.policy import Acceptance, Fallback, FanOutName, Mode, Strategy
from ssd_runtime.validation import check_number

MAX_POINTS = 50_000
TileSet = Literal["tuned", "runner_up", "default"]
Point = Mapping[str, Any]
"""A value for each dimension that applies."""


def _counted(point: Point) -> bool:
    """An explicit fan-out list fixes both the draft length and the budget."""
    return not isinstance(point.get("fan_out"), tuple)


APPLIES: dict[str, Callable[[Point], bool]] = {
    "mode": lambda point: True,
    "fan_out": lambda point: point["mode"] == "ssd",
    "draft_length": lambda point: point["mode"] != "ar" and _counted(point),
    "fan_out_budget": lambda point: point["mode"] == "ssd" and _counted(point),
    "sharpness": lambda point: point.get("fan_out") == "adaptive",
    "fallback": lambda point: point["mode"] == "ssd",
    "acceptance": lambda point: point["mode"] != "ar",
    "saguaro_c": lambda point: point["mode"] == "ssd" and point["acceptance"] == "rejection",
    "saguaro_top": lambda point: point.get("saguaro_c", 1) < 1,
}
"""Each dimension of a strategy, and when it matters given those before it."""


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    mode: tuple[Mode, ...] = ("ar", "sd", "ssd")
    """AR is always measured, and wins if nothing beats it."""
    draft_length: tuple[int, ...] = (3,)
    """K: the tokens drafted in a round."""
    fan_out: tuple[FanOutName | tuple[int, ...], ...] = ("adaptive",)
    """How SSD spreads its guesses: a rule, or a list with a count for each of K + 1 positions."""
    fan_out_budget: tuple[int, ...] = (12,)
    """Outcomes that SSD drafts ahead, for each request."""
    sharpness: tuple[float, ...] = (1.0,)
    """How far adaptive trusts the draft's confidence."""
    geometric_a: float | None = None
    """The acceptance rate that geometric assumes. null fits it from the workload."""
    geometric_r: float | None = None
    """The power at which geometric assumes that misses fall. null fits it from the workload."""
    fallback: tuple[Fallback, ...] = ("draft",)
    """What answers a miss."""
    acceptance: tuple[Acceptance, ...] = ("coupled",)
    """How a sampled token is verified."""
    saguaro_c: tuple[float, ...] = (1.0,)
    """Saguaro sampling's factor, under rejection."""
    saguaro_top: tuple[int, ...] = (3,)
    """How many tokens that factor applies to."""
    int8_draft: tuple[bool, ...] = (False,)
    """Whether the draft's weights are quantised."""
    draft_placement: tuple[Literal["shared", "cpu", "gpu"], ...] = ("shared", "cpu", "gpu")
    """The draft runs on the target's devices, on cores of its own, or on a GPU of its own."""
    ranks: tuple[int, ...] | None = None
    """Tensor-parallel degrees. null tries each that fits."""
    tiles: tuple[TileSet, ...] = ("tuned",)
    """The tile pass's first or second choices, or the back end's own. default alone skips the pass."""

    def __post_init__(self) -> None:
        for field in fields(self):
            values = getattr(self, field.name)
            if isinstance(values, tuple | list):
                if not values:
                    raise InputError(f"space.{field.name} is empty. Give a value.", f"space.{field.name}")
                object.__setattr__(self, field.name, tuple(dict.fromkeys(values)))
        for degree in self.ranks or ():
            check_number("space.ranks", degree, 1, whole=True)
        settings = [{name: value} for name in APPLIES for value in getattr(self, name)]
        for setting in [*settings, self._geometric(1 / 2, 1)]:
            try:
                _strategy(setting)
            except InputError as error:
                raise InputError(f"In the search space: {error}", f"space.{error.field}") from None
        if math.prod(len(getattr(self, name)) for name in APPLIES) > MAX_POINTS:
            raise InputError(f"The search space has over {MAX_POINTS:,} combinations. List fewer values.")

    def for_workload(self, temperature: float) -> "SearchSpace":
        """Adds AR. At temperature 0 the acceptance rules are one and the same."""
        space = replace(self, mode=("ar", *self.mode))
        return space if temperature else replace(space, acceptance=self.acceptance[:1], saguaro_c=(1.0,))

    def points(self, start: Point | None = None) -> Iterator[Point]:
        point = start or {}
        name = next((name for name in APPLIES if name not in point and APPLIES[name](point)), None)
        if name is None:
            yield point
            return
        for value in getattr(self, name):
            yield from self.points({**point, name: value})

    def strategy(self, point: Point, fitted_a: float, fitted_r: float) -> Strategy:
        geometric = self._geometric(fitted_a, fitted_r) if point.get("fan_out") == "geometric" else {}
        return _strategy({**point, **geometric})

    def _geometric(self, fitted_a: float, fitted_r: float) -> Point:
        return {
            "geometric_a": fitted_a if self.geometric_a is None else self.geometric_a,
            "geometric_r": fitted_r if self.geometric_r is None else self.geometric_r,
        }


def _strategy(point: Point) -> Strategy:
    length: Point = {} if _counted(point) else {"draft_length": len(point["fan_out"]) - 1}
    return Strategy(**point, **length)


def point_of(strategy: Strategy) -> Point:
    point: dict[str, Any] = {}
    for name, applies in APPLIES.items():
        if applies(point):
            point[name] = getattr(strategy, name)
    return point
