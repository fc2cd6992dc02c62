"""The specs that a tuned config is compared with: the search's own, or the config in another mode."""

from collections.abc import Collection
from dataclasses import replace

from ssd_runtime.errors import InputError
from ssd_runtime.frozen import Opened
from ssd_runtime.frozen.opening import locate_draft
from ssd_runtime.frozen.overrides import in_mode, strategy_in_mode
from ssd_runtime.frozen.schema import Setup
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.policy import Mode, Policy, Strategy
from ssd_runtime.spec import EngineSpec, Tiles

_LOOKUP = Strategy("sd", 8, proposer="lookup")


def baseline_spec(opened: Opened, mode: Mode, draft: str | None, allow: Collection[str]) -> EngineSpec:
    """Returns the search's best for this mode, or else the tuned config in this mode. Raises InputError."""
    setup = opened.config.baselines.get(mode)
    if setup is None and mode == "ssd" and opened.spec.draft is None:
        raise InputError("It needs a draft model, and this config has none.")
    return stored_spec(opened, setup, draft, allow) if setup else in_mode(opened.spec, mode)


def stored_spec(opened: Opened, setup: Setup, draft: str | None, allow: Collection[str]) -> EngineSpec:
    """Returns a stored baseline's spec, with its models where they are now."""
    config = opened.config
    spec = setup.spec(opened.spec.target)
    if setup.draft is not None:
        tuned_draft = config.models.draft or setup.draft
        moved = draft if tuned_draft.fingerprint == setup.draft.fingerprint else None
        spec = replace(spec, draft=locate_draft(config, setup.draft, spec.target, moved, allow))
    return spec if config.tiles_usable else replace(spec, tiles=Tiles())


def racing_spec(opened: Opened, mode: Mode, draft: str | None, allow: Collection[str]) -> EngineSpec:
    """Returns the search's best for this mode, or else the tuned draft on a default placement.

    With no draft, SD is lookup.
    """
    try:
        return baseline_spec(opened, mode, draft, allow)
    except InputError:
        tuned = opened.spec
        if tuned.draft is None and mode == "sd" and mode not in opened.config.baselines:
            return replace(tuned, policy=Policy.always(_LOOKUP))
        if tuned.draft is None:
            raise
        policy = Policy.always(strategy_in_mode(tuned.policy.at(1), mode))
        context = tuned.capacity.max_context
        return default_spec(tuned.target, tuned.draft, policy, numerics=tuned.numerics, max_context=context)
