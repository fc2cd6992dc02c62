"""Turns a caller's arguments into a checked spec with its devices."""

import os
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from ssd_kernels.numerics import Numerics
from ssd_runtime.checkpoint.loading import check_ranks
from ssd_runtime.checkpoint.locate import fetch, read_config
from ssd_runtime.checkpoint.tokenizer import check_pair
from ssd_runtime.errors import InputError
from ssd_runtime.hardware.claims import claim_cores
from ssd_runtime.hardware.defaults import assign_spec, default_spec
from ssd_runtime.hardware.job import job_for
from ssd_runtime.placement import Binding, Placement
from ssd_runtime.policy import Mode, Policy, Strategy
from ssd_runtime.spec import SELF_DRAFT, Capacity, EngineSpec, ModelSource, Options, Tiles
from ssd_runtime.torchrun import share_job
from ssd_runtime.validation import did_you_mean

PathLike = str | os.PathLike[str]
ModelLike = PathLike | ModelSource
_PROPOSAL_KEYWORDS = ("proposer", "min_confidence", "tree_nodes")
_CAPACITY_KEYWORDS = ("max_context", "max_batch", "prefill_chunk")
_CONFIG_KEYWORDS = ("allow", "mode", "model", "target", "draft", *_CAPACITY_KEYWORDS, *_PROPOSAL_KEYWORDS)
_MODEL_KEYWORDS: Mapping[str, type] = {
    "policy": Policy,
    "placement": Placement,
    "binding": Binding,
    "numerics": Numerics,
    "tiles": Tiles,
    "int8_draft": bool,
}


class _Assigned(Binding):
    """A binding that was chosen for a frozen file, and not given by the caller."""


def arguments_from_config(path: PathLike, **settings: Any) -> tuple[EngineSpec, Binding, Options, str]:
    from ssd_runtime.frozen import open_config  # only frozen files need pydantic

    own, options = _sort_keywords(settings, _CONFIG_KEYWORDS, _names(Options))
    opened = open_config(path, **own)
    options.setdefault("tuned_range", opened.tuned_range)
    options.setdefault("timed_paths", opened.config.fast_paths)
    return opened.spec, _Assigned(**vars(opened.binding)), Options(**options), opened.digest


def arguments_from_models(
    target: ModelLike, draft: ModelLike | None, **settings: Any
) -> tuple[EngineSpec, Binding | None, Options]:
    groups = _MODEL_KEYWORDS, ["quantize"], _names(Strategy), _names(Capacity), _names(Options)
    own, rounding, strategy, capacity, options = _sort_keywords(settings, *groups)
    check_types(**own)
    if strategy and own.get("policy"):
        raise InputError(f"Give either policy or {', '.join(strategy)}, which a policy already holds.")
    policy = own.get("policy") or Policy.always(Strategy(**{"mode": _mode(draft, strategy), **strategy}))
    placement, numerics = own.get("placement"), own.get("numerics")
    target_source, draft_source = _source(target), None
    if rounding.get("quantize") is not None:
        target_source = replace(target_source, **rounding)
    if placement:  # before the download
        check_ranks(target_source.name, read_config(target_source), placement.ranks)
    if draft is not None and (placement.draft != "none" if placement else policy.needs_draft):
        draft_source = _draft_source(target_source, draft, bool(own.get("int8_draft")))
    spec = default_spec(
        target_source, draft_source, policy, placement=placement, numerics=numerics, **capacity
    )
    if _download(spec):  # the stored tensors' type sets the default numerics
        return arguments_from_models(target, draft, **settings)
    return replace(spec, tiles=own.get("tiles") or Tiles()), own.get("binding"), Options(**options)


def _draft_source(target: ModelSource, draft: ModelLike, int8: bool) -> ModelSource:
    if draft == SELF_DRAFT:
        return target.self_draft(int8)
    return replace(_source(draft), int8=True) if int8 else _source(draft)


def _mode(draft: ModelLike | None, strategy: Mapping[str, Any]) -> Mode:
    """Returns the default mode. Settings that need a missing draft get one in which they are refused."""
    proposer = strategy.get("proposer", "model")
    if draft and proposer != "lookup":
        return "ssd"
    return (
        "sd" if proposer != "model" or strategy.get("tree_nodes") or strategy.get("min_confidence") else "ar"
    )


def check_types(**settings: object) -> None:
    for name, value in settings.items():
        kind = _MODEL_KEYWORDS[name]
        if value is not None and not isinstance(value, kind):
            wanted = "True or False" if kind is bool else f"a {kind.__module__}.{kind.__name__}"
            hint = " Pass Policy.always(strategy)." if isinstance(value, Strategy) else ""
            raise InputError(f"{name} must be {wanted}, not a {type(value).__name__}.{hint}", name)


def prepare(spec: EngineSpec, binding: Binding | None) -> tuple[EngineSpec, Binding]:
    """Checks the spec, downloads its models and claims its cores, once and before any worker starts.

    Engines whose callers give a binding are taken to run in turns, as in a search, and may share cores.
    """
    shared = binding is not None and not isinstance(binding, _Assigned)
    if job_for(spec.placement.ranks):
        share_job()
    config, placement = read_config(spec.target), spec.placement
    check_ranks(spec.target.name, config, placement.ranks)
    if spec.draft:
        check_pair(spec.target, spec.draft)
    context = min(spec.capacity.max_context, config.context)
    spec = replace(spec, capacity=replace(spec.capacity, max_context=context))
    binding = binding or assign_spec(spec).binding
    if len(binding.ranks) != placement.ranks or (placement.draft_is_worker and binding.draft is None):
        raise InputError(f'The binding lacks a device for a role of the placement "{placement}".', "binding")
    _download(spec)
    return spec, claim_cores(binding, shared=shared)


def _download(spec: EngineSpec) -> bool:
    """Fetches the weights, and returns whether they differ from what their config said."""
    sources = [source for source in (spec.target, spec.draft) if source and source.weights == "checkpoint"]
    expected = [read_config(source) for source in sources]
    for source in sources:
        fetch(source)
    return expected != [read_config(source) for source in sources]


def _source(model: ModelLike) -> ModelSource:
    if not isinstance(model, str | os.PathLike | ModelSource):
        raise InputError(f"A model is a Hugging Face id or a folder, not {model!r}.")
    return model if isinstance(model, ModelSource) else ModelSource(os.fspath(model))


def _names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


def _sort_keywords(settings: Mapping[str, Any], *groups: Collection[str]) -> list[dict[str, Any]]:
    known = [name for group in groups for name in group]
    for name in settings:
        if name not in known:
            raise InputError(f"Unknown setting {name!r}. {did_you_mean(name, known)}", name)
    return [{name: settings[name] for name in group if name in settings} for group in groups]
