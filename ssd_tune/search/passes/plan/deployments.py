"""Makes a deployment of each placement that fits, with each draft and precision."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.errors import InputError
from ssd_runtime.frozen import FrozenConfig
from ssd_runtime.hardware.binding import Assignment, assign
from ssd_runtime.hardware.defaults import default_numerics, spec_needs
from ssd_runtime.hardware.key import hardware_key
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.hardware.memory import Resident
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Acceptance, Policy, Strategy
from ssd_runtime.spec import SELF_DRAFT, Capacity, EngineSpec, ModelSource
from ssd_tune.measure.engine_pool import memory_shares
from ssd_tune.plan import Demand, Figures, Option, make_plan
from ssd_tune.plan.roofline import ModelTimer, Traffic, timers
from ssd_tune.plan.sheets import gpu_sheet
from ssd_tune.search.candidates import HAND_SET, Deployment, ForwardCost
from ssd_tune.search.space import SearchSpace
from ssd_tune.settings import ModelSettings

_START_SECONDS = 2.5
LOAD_BYTES_PER_SECOND = 1e9
_UNLISTED_GPU = Figures(gpu_bandwidth=1e12, gpu_flops=1e14)  # only a start: trials correct it
_POOL_KEPT = 0.9  # where pages are scarce, trees may not take so many that every trial is preempted


def plan_deployments(
    model: ModelSettings,
    machine: Machine,
    demand: Demand,
    space: SearchSpace,
    deterministic: bool,
    prefill_chunk: int = Capacity.prefill_chunk,
) -> list[Deployment]:
    """Lists each draft on each placement that fits, and the target alone where none of those covers it."""
    target = model.target_source
    found: list[Deployment] = []
    for draft, option, name in _options(model, machine, demand, space):
        placement, config = option.placement, read_config(target)
        device = machine.gpus[0].device if placement.target == "gpu" else "cpu"
        numerics = replace(default_numerics(device, config.dtype), deterministic=deterministic)
        capacity = replace(option.capacity, max_context=min(demand.max_context, config.context))
        capacity = replace(capacity, prefill_chunk=prefill_chunk)
        spec = EngineSpec(target, draft, placement, numerics, _widest_chain(option, space), capacity)
        if (deployment := _deployment(name, spec, machine, option.replicas)) is None:
            continue
        deployment = _with_room(deployment, space, machine, demand.concurrency)
        if draft or not any(each.ar_placement == placement for each in found):
            found.append(deployment)
        if draft is None:
            found = [
                replace(each, ar_replicas=option.replicas) if each.ar_placement == placement else each
                for each in found
            ]
    if not found:
        raise InputError(
            "No placement in the search space fits this machine. `ssd-tune plan` lists those that do: widen "
            "space.ranks, or lower max_batch or max_context.",
            "space",
        )
    return found


def like_earlier(earlier: FrozenConfig, deployments: list[Deployment]) -> list[Deployment]:
    """Returns the deployments with an earlier file's placements and precisions; all, if one is missing."""
    kept: list[Deployment] = []
    for old in (earlier.tuned, *earlier.baselines.values()):
        if old.draft is None:
            same = [each for each in (*kept, *deployments) if each.ar_placement == old.placement][:1]
        else:
            alike = [each for each in deployments if each.placement == old.placement]
            same = [each for each in alike if _rounding(each.spec.draft) == _rounding(old.draft.source)]
        if not same:
            return deployments
        kept += same
    return list(dict.fromkeys(kept))


def _rounding(draft: ModelSource | None) -> object:
    return draft and (draft.int8, draft.quantize)


def _options(
    model: ModelSettings, machine: Machine, demand: Demand, space: SearchSpace
) -> Iterator[tuple[ModelSource | None, Option, str]]:
    """Yields each draft with each of its placements and a name for the pair, then the target alone."""
    target = read_config(model.target_source)
    for draft, name in _named_drafts(model, space):
        config = read_config(draft)
        precisions = (False,) if config.formats else space.int8_draft  # only floats can be rounded
        for option in make_plan(target, config, machine, demand).options:
            for int8 in precisions if _is_searched(option.placement, space) else ():
                notes = ", ".join(filter(None, [name, "int8" if int8 else ""]))
                label = f"{option.placement} ({notes})" if notes else str(option.placement)
                yield replace(draft, int8=int8), option, label
    for option in make_plan(target, None, machine, demand).options:
        if space.ranks is None or option.placement.ranks in space.ranks:
            yield None, option, str(option.placement)


def _named_drafts(model: ModelSettings, space: SearchSpace) -> Iterator[tuple[ModelSource, str]]:
    """Yields each draft with what tells it from the others. A self draft comes once for each width."""
    target, short = model.target_source, [Path(name).name for name in model.draft]
    for index, draft in enumerate(model.draft_sources):
        if model.draft[index] == SELF_DRAFT:
            widths = [draft] if target.quantize else map(target.self_draft, space.int8_draft)
            yield from ((each, f"{SELF_DRAFT}, {each.quantize}") for each in widths)
        else:
            name = short[index] if short.count(short[index]) == 1 else f"draft {index + 1}"
            yield draft, name if len(short) > 1 else ""


def _is_searched(placement: Placement, space: SearchSpace) -> bool:
    useful = "sd" in space.mode or ("ssd" in space.mode and placement.draft_is_worker)
    has_ranks = space.ranks is None or placement.ranks in space.ranks
    return useful and space.proposer != ("lookup",) and has_ranks and placement.draft in space.draft_placement


def _widest_chain(option: Option, space: SearchSpace) -> Policy:
    """Returns a policy with the space's largest K and budget, so that memory is left for any fixed chain."""
    lists = [each for each in space.fan_out if isinstance(each, tuple)]
    length = max(*space.draft_length, *(len(each) - 1 for each in lists), HAND_SET.draft_length)
    budget = max(*space.fan_out_budget, *map(sum, lists), HAND_SET.fan_out_budget)
    acceptance: Acceptance = "rejection" if "rejection" in space.acceptance else "coupled"
    return Policy.always(Strategy(option.mode, length, fan_out_budget=budget, acceptance=acceptance))


def _with_room(chains: Deployment, space: SearchSpace, machine: Machine, concurrency: int) -> Deployment:
    """Returns the deployment with a KV pool that leaves room for the widest proposals that fit.

    It still loads with the chain's policy, which has far fewer steps to capture.
    """
    spec, chain = chains.spec, chains.spec.policy.at(1)
    chain = replace(chain, min_confidence=max(space.min_confidence))
    if spec.draft is None:
        copies = "sd" in space.mode and "lookup" in space.proposer
        others = [replace(chain, mode="sd", proposer="lookup")] if copies else []
    else:
        sizes = sorted(filter(None, space.tree_nodes)) if "coupled" in space.acceptance else []
        others = [chain, *(replace(chain, acceptance="coupled", tree_nodes=each) for each in sizes)]
    tightest, most_nodes, capacity = chains, 0, spec.capacity
    enough = min(_POOL_KEPT * capacity.kv_pages, concurrency * capacity.pages_for(capacity.max_context))
    for each in others:
        wider = _deployment(chains.name, replace(spec, policy=Policy.always(each)), machine, chains.replicas)
        if wider is None or (each.is_tree and wider.spec.capacity.kv_pages < enough):
            break
        most_nodes = each.tree_nodes
        tightest = min(wider, tightest, key=lambda found: found.spec.capacity.kv_pages)
    return replace(
        tightest,
        spec=replace(tightest.spec, policy=spec.policy),
        most_tree_nodes=most_nodes,
        full_kv_pages=spec.capacity.kv_pages,
    )


def _deployment(name: str, spec: EngineSpec, machine: Machine, replicas: int) -> Deployment | None:
    needs = spec_needs(spec)
    assignment = assign(spec.placement, machine, needs)
    pages = min(needs.most_pages, assignment.pages(needs))
    if spec.placement.target == "cpu":  # the host's memory is shared, so its pool is for two long requests
        pages = min(pages, 2 * needs.least_pages)
    if pages < needs.least_pages:
        return None
    spec = replace(spec, capacity=replace(spec.capacity, kv_pages=pages))
    weight_bytes = sum(use.footprint.weights for use in assignment.uses(needs))
    verifier, drafter = _timers(assignment, spec)
    return Deployment(
        name=name,
        spec=spec,
        binding=assignment.binding,
        target_cost=ForwardCost.of(verifier),
        draft_cost=ForwardCost.of(drafter) if drafter else None,
        load_seconds=_START_SECONDS + weight_bytes / LOAD_BYTES_PER_SECOND,
        memory=memory_shares(spec, assignment),
        gpus=assignment.gpus,
        hardware=hardware_key(assignment),
        replicas=replicas,
    )


def _timers(assignment: Assignment, spec: EngineSpec) -> tuple[ModelTimer, ModelTimer | None]:
    target = Resident(read_config(spec.target), spec.numerics.kv)
    draft = Resident(read_config(spec.draft), spec.numerics.kv) if spec.draft else None
    figures = Figures() if all(gpu_sheet(gpu.name) for gpu in assignment.gpus) else _UNLISTED_GPU
    verifier, drafter = timers(assignment, target, draft, Traffic(1, 256, 0.0), figures)
    if verifier is None:
        raise ValueError(f"No figures for {assignment.placement}.")
    return verifier, drafter
