"""Replaces a tuned spec's mode, or how it proposes, with what the caller asks for."""

from dataclasses import replace
from typing import Any

from ssd_runtime.policy import Mode, Policy, Strategy
from ssd_runtime.spec import EngineSpec


def in_mode(spec: EngineSpec, mode: Mode | None, **changes: Any) -> EngineSpec:
    """Returns the spec with one mode at every batch size, and with `changes` wherever it speculates.

    Numerics and draft lengths stay. So do the devices, but for those of a draft that is no longer used.
    """
    if mode == "ar":
        return spec.without_draft()
    if mode is None and not changes:
        return spec
    if mode is None and spec.policy.modes == {"ar"}:
        mode = "sd"  # the changes would otherwise do nothing
    if spec.draft is None and "sd" in spec.policy.modes and mode != "ssd":
        changes = {"proposer": "lookup", **changes}  # also for the entries that were AR
    entries = (
        replace(each, strategy=strategy_in_mode(each.strategy, mode, **changes))
        for each in spec.policy.entries
    )
    policy = Policy(tuple(entries))
    return replace(spec if policy.needs_draft else spec.without_draft(), policy=policy)


def strategy_in_mode(strategy: Strategy, mode: Mode | None, **changes: Any) -> Strategy:
    """Returns the strategy in this mode, with these changes. Settings that they rule out are reset."""
    if mode is None and strategy.mode == "ar":
        return strategy
    if changes.get("proposer") == "lookup":
        return replace(strategy, **{"mode": mode or "sd", "tree_nodes": 0, **changes})
    if mode == "ssd" and strategy.proposer == "lookup":
        changes = {"proposer": "both", **changes}
    return replace(strategy, mode=mode or strategy.mode, **changes)
