"""How to decode at each batch size."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

from ssd_runtime.errors import InputError
from ssd_runtime.validation import check_choice, check_number

Mode = Literal["ar", "sd", "ssd"]
FanOutName = Literal["uniform", "geometric", "adaptive"]
Acceptance = Literal["coupled", "rejection"]
Fallback = Literal["draft", "ngram"]
ProposerName = Literal["model", "lookup", "both"]

MODES: tuple[Mode, ...] = get_args(Mode)  # simplest first
MAX_DRAFT_LENGTH = 16
MAX_FAN_OUT_BUDGET = 128
MAX_TREE_NODES = 127


@dataclass(frozen=True)
class Strategy:
    """How a round is decoded. The fan-out and fallback matter only to `ssd`, and only `mode` to `ar`."""

    mode: Mode = "ar"
    draft_length: int = 3
    fan_out: FanOutName | tuple[int, ...] = "adaptive"
    """A list gives the guesses at each of the draft_length + 1 positions; its sum is then the budget."""
    fan_out_budget: int = 12
    acceptance: Acceptance = "coupled"
    fallback: Fallback = "draft"
    geometric_a: float = 0.75
    """The acceptance rate that `geometric` assumes."""
    geometric_r: float = 0.7
    """`geometric` assumes that misses fall as F^-r."""
    sharpness: float = 1.0
    """`adaptive` scores outcomes under softmax(sharpness * the draft's scores)."""
    saguaro_c: float = 1.0
    """Under `rejection`, the draft's `saguaro_top` likeliest tokens are made this much less likely."""
    saguaro_top: int = 3
    proposer: ProposerName = "model"
    """`lookup` copies from the request's own text, with no draft. `both` takes the likelier each round."""
    min_confidence: float = 0.0
    """Drafting stops once the product of the draft's top probabilities falls below this."""
    tree_nodes: int = 0
    """Above 0, the draft proposes a tree of at most this many tokens, `draft_length` deep."""

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, MODES)
        check_choice("acceptance", self.acceptance, get_args(Acceptance))
        check_choice("fallback", self.fallback, get_args(Fallback))
        check_choice("proposer", self.proposer, get_args(ProposerName))
        check_number("min_confidence", self.min_confidence, 0, 1)
        check_number("tree_nodes", self.tree_nodes, 0, MAX_TREE_NODES, whole=True)
        check_number("draft_length", self.draft_length, 1, MAX_DRAFT_LENGTH, whole=True)
        check_number("geometric_a", self.geometric_a, 0, 0.999, above=True)
        check_number("geometric_r", self.geometric_r, 0, above=True)
        check_number("sharpness", self.sharpness, 0, 100, above=True)
        check_number("saguaro_c", self.saguaro_c, 0, 1, above=True)
        check_number("saguaro_top", self.saguaro_top, 1, MAX_FAN_OUT_BUDGET, whole=True)
        if isinstance(self.fan_out, list | tuple):
            self._adopt_list(tuple(self.fan_out))
        else:
            check_choice("fan_out", self.fan_out, get_args(FanOutName))
        check_number("fan_out_budget", self.fan_out_budget, 1, MAX_FAN_OUT_BUDGET, whole=True)
        for name, value in list(vars(self).items()):
            if isinstance(value, Real):  # NumPy's numbers cannot be sent to a worker or frozen
                object.__setattr__(self, name, int(value) if isinstance(value, Integral) else float(value))
        if self.mode == "ssd" and self.proposer == "lookup":
            raise InputError(
                'proposer="lookup" has no draft to run beside the target. Use mode="sd", or proposer="both".',
                "proposer",
            )
        if self.is_tree and self.acceptance == "rejection":
            raise InputError(
                'acceptance="rejection" needs tokens drawn at random, and with tree_nodes the likeliest are '
                'taken, so it would not be exact. Use acceptance="coupled".',
                "tree_nodes",
            )

    def _adopt_list(self, counts: tuple[int, ...]) -> None:
        if len(counts) != self.draft_length + 1:
            raise InputError(
                f"fan_out lists {len(counts)} positions, but draft_length={self.draft_length} has "
                f"{self.draft_length + 1}. Give one count for each.",
                "fan_out",
            )
        for count in counts:
            check_number("fan_out", count, 0, whole=True)
        if not 1 <= sum(counts) <= MAX_FAN_OUT_BUDGET:
            raise InputError(
                f"fan_out adds up to {sum(counts)}. Give 1 to {MAX_FAN_OUT_BUDGET} guesses in all.", "fan_out"
            )
        object.__setattr__(self, "fan_out", tuple(map(int, counts)))
        object.__setattr__(self, "fan_out_budget", sum(counts))

    @property
    def lookahead(self) -> int:
        """The most positions that a proposal reaches ahead."""
        return 0 if self.mode == "ar" else min(self.draft_length, self.tree_nodes or self.draft_length)

    @property
    def most_drafted(self) -> int:
        """The most tokens in a proposal."""
        return self.tree_nodes if self.is_tree else self.lookahead

    @property
    def uses_draft(self) -> bool:
        return self.mode != "ar" and self.proposer != "lookup"

    @property
    def is_tree(self) -> bool:
        return self.uses_draft and self.tree_nodes > 0

    @property
    def is_grown(self) -> bool:
        """Whether the draft's confidence shapes its proposals, which then grow one pass at a time."""
        return self.uses_draft and bool(self.tree_nodes or self.min_confidence)

    @property
    def varies(self) -> bool:
        """Whether proposals vary in size, and so a verify in its rows."""
        return self.is_grown or (self.mode != "ar" and self.proposer != "model")

    @property
    def branches(self) -> int:
        """Outcomes drafted ahead for each request."""
        return self.fan_out_budget if self.mode == "ssd" else 0

    @property
    def branch_rows(self) -> int:
        """The most rows that a request has in one of the draft's passes over SSD's branches."""
        return self.branches and self.branches + 2 * self.tree_nodes

    @property
    def label(self) -> str:
        """A short name such as "SSD K=3 adaptive 12". Defaults are left out."""
        if self.mode == "ar":
            return "AR"
        words = [self.mode.upper(), f"K={self.draft_length}"]
        if self.proposer != "model":
            words.append(self.proposer)
        if self.tree_nodes:
            words.append(f"tree={self.tree_nodes}")
        if self.min_confidence:
            words.append(f"confidence={self.min_confidence:g}")
        if self.mode == "ssd":
            named = isinstance(self.fan_out, str)
            words.append(f"{self.fan_out} {self.fan_out_budget}" if named else str(list(self.fan_out)))
            if self.sharpness != 1:
                words.append(f"sharpness={self.sharpness:g}")
            if self.fallback != "draft":
                words.append(self.fallback)
        if self.acceptance != "coupled":
            words.append(self.acceptance)
        if self.saguaro_c < 1:
            words.append(f"C={self.saguaro_c:g} top={self.saguaro_top}")
        return " ".join(words)

    @property
    def fan_out_counts(self) -> tuple[int, ...] | None:
        """Guesses at each position, or None if they are chosen anew each round."""
        if isinstance(self.fan_out, tuple):
            return self.fan_out
        if self.fan_out == "adaptive":
            return None
        weights = [1.0] * (self.draft_length + 1)
        if self.fan_out == "geometric":
            power = 1 / (1 + self.geometric_r)
            weights = [self.geometric_a ** (k * power) for k in range(self.draft_length + 1)]
            weights[-1] *= (1 - self.geometric_a) ** -power
        return _apportion(self.fan_out_budget, weights)


def _apportion(total: int, weights: list[float]) -> tuple[int, ...]:
    """Splits `total` by weight, rounding by largest remainder. Ties go to the last, then the first."""
    shares = [total * weight / sum(weights) for weight in weights]
    counts = [int(share) for share in shares]
    last_then_rest = [len(shares) - 1, *range(len(shares) - 1)]
    order = sorted(last_then_rest, key=lambda k: counts[k] - shares[k])
    for k in order[: total - sum(counts)]:
        counts[k] += 1
    return tuple(counts)


@dataclass(frozen=True)
class PolicyEntry:
    min_batch: int
    strategy: Strategy


@dataclass(frozen=True)
class Policy:
    """A strategy for each batch size. An entry holds from its `min_batch` up to the next entry's."""

    entries: tuple[PolicyEntry, ...]

    def __post_init__(self) -> None:
        starts = [entry.min_batch for entry in self.entries]
        if starts[:1] != [1] or starts != sorted(set(starts)):
            raise InputError(f"A policy's min_batch values must rise from 1, not {starts}.", "policy")

    @classmethod
    def always(cls, strategy: Strategy) -> "Policy":
        return cls((PolicyEntry(1, strategy),))

    def entry_of(self, strategy: Strategy) -> int:
        """Returns the index of the first entry that has this strategy."""
        return [each.strategy for each in self.entries].index(strategy)

    def at(self, batch: int) -> Strategy:
        return next(entry.strategy for entry in reversed(self.entries) if entry.min_batch <= batch)

    @property
    def modes(self) -> set[Mode]:
        return {entry.strategy.mode for entry in self.entries}

    @property
    def needs_draft(self) -> bool:
        return any(entry.strategy.uses_draft for entry in self.entries)
