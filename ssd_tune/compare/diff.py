"""The differences between two frozen configs, in a reader's terms."""

from dataclasses import asdict, dataclass
from typing import Any

from ssd_runtime.frozen import FrozenConfig
from ssd_runtime.frozen.schema import Setup
from ssd_runtime.policy import Strategy
from ssd_tune.report.rows import Row, rows_at
from ssd_tune.results.evidence import Evidence

_OF_SSD = ("fan_out", "fan_out_budget", "fallback", "geometric_a", "geometric_r", "sharpness")
_OF_DRAFTS = ("acceptance", "saguaro_c", "saguaro_top", "tree_nodes")


@dataclass(frozen=True)
class Change:
    """A value that differs. None stands for one that a file lacks."""

    key: str
    first: Any
    second: Any
    notes: tuple[str, str] = ("", "")
    """For a speed: each file's interval, where the figure comes from, and its counts."""


def differences(first: FrozenConfig, second: FrozenConfig) -> list[Change]:
    """Lists the differences, but for the files' dates. Of the evidence, only workload and speeds count."""
    one, other = _facts(first), _facts(second)
    sections = list(dict.fromkeys(key.partition(".")[0] for key in one | other))
    keys = sorted(one | other, key=lambda key: sections.index(key.partition(".")[0]))
    ours, theirs = ({key: _note(row) for key, row in _rows(each).items()} for each in (first, second))
    return [
        Change(key, one.get(key), other.get(key), (ours.get(key, ""), theirs.get(key, "")))
        for key in keys
        if one.get(key) != other.get(key)
    ]


def _rows(config: FrozenConfig) -> dict[str, Row]:
    if not (evidence := Evidence.from_json(config.evidence)):
        return {}
    return {
        f"tokens_per_second.{row.contender.role}.at_{concurrency}": row
        for concurrency in evidence.workload.concurrency
        for row in rows_at(evidence, concurrency)
    }


def _note(row: Row) -> str:
    speed = row.result.speed.tokens_per_second
    bounds = f"{speed.low:.1f}–{speed.high:.1f}" if speed.low and speed.high else ""
    return "; ".join(filter(None, [bounds, row.basis, row.counts, row.limits and f"limits {row.limits}"]))


def _facts(config: FrozenConfig) -> dict[str, Any]:
    facts = {
        "models": asdict(config.models),
        "hardware": str(config.hardware),
        "software": config.software,
        "workload": {"digest": config.workload_digest},
        "confirmed": config.confirmed,
        "tuned_range": asdict(config.tuned_range) if config.tuned_range else {},
        "fast_paths": ", ".join(config.fast_paths) or "none",
        "tile_schema": config.tile_schema,
        **_setup_facts(config.tuned),
        "baselines": {role: str(setup.placement) for role, setup in config.baselines.items()},
    }
    if evidence := Evidence.from_json(config.evidence):
        facts["workload"] = asdict(evidence.workload)
        facts["objective"] = evidence.objective
        facts |= {
            key: round(row.result.speed.tokens_per_second.value, 1) for key, row in _rows(config).items()
        }
    return _flatten(facts)


def _setup_facts(setup: Setup) -> dict[str, Any]:
    tiles = {
        f"{model}.{shape}.rows_{rows}": " ".join(f"{name}={value}" for name, value in sorted(tile.items()))
        for model, table in vars(setup.tiles).items()
        for shape, by_rows in table.items()
        for rows, tile in by_rows.items()
    }
    return {
        "placement": asdict(setup.placement),
        "numerics": asdict(setup.numerics),
        "capacity": asdict(setup.capacity),
        "policy": {f"from_{entry.min_batch}": _strategy_facts(entry.strategy) for entry in setup.policy},
        "tiles": tiles,
    }


def _strategy_facts(strategy: Strategy) -> dict[str, Any]:
    """Returns the settings that the strategy's mode reads."""
    if strategy.mode == "ar":
        return {"mode": "ar"}
    unread = (*(() if strategy.branches else _OF_SSD), *(() if strategy.uses_draft else _OF_DRAFTS))
    return {name: value for name, value in asdict(strategy).items() if name not in unread}


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
