"""The plan pass: each placement that fits, with each draft and precision, as a site."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.hardware.binding import Assignment, assign
from ssd_runtime.hardware.defaults import default_numerics, spec_needs
from ssd_runtime.hardware.key import hardware_key
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.hardware.memory import Resident, usable
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import EngineSpec, ModelSource
from ssd_tune.plan import Demand, Figures, Option, make_plan
from ssd_tune.plan.roofline import ModelTimer, Traffic, timers
from ssd_tune.plan.sheets import gpu_sheet
from ssd_tune.search.finalists import HAND_SET
from ssd_tune.search.site import PassCost, Site
from ssd_tune.search.space import SearchSpace
from ssd_tune.settings import ModelSettings

_START_SECONDS = 2.5
_LOAD_BYTES_PER_SECOND = 1e9
_UNLISTED_GPU = Figures(gpu_bandwidth=1e12, gpu_flops=1e14)  # only a start: trials correct it
_MANY_ROWS = 4096


def plan_sites(
    model: ModelSettings, machine: Machine, demand: Demand, space: SearchSpace, deterministic: bool
) -> list[Site]:
    """A placement with no draft is listed only where no other gives the target the same devices."""
    target, sites = model.target_source, list[Site]()
    for draft, option, suffix in _options(model, machine, demand, space):
        placement, config = option.placement, read_config(target)
        device = machine.gpus[0].device if placement.target == "gpu" else "cpu"
        numerics = replace(default_numerics(device, config.dtype), deterministic=deterministic)
        capacity = replace(option.capacity, max_context=min(demand.max_context, config.context))
        spec = EngineSpec(target, draft, placement, numerics, _widest(option, space), capacity)
        site = _site(f"{placement}{suffix}", spec, machine, option.replicas)
        if site and draft is None:
            twins = [other for other in sites if other.has_target_of(site)]
            sites = [replace(each, plain_replicas=site.replicas) if each in twins else each for each in sites]
            sites += [] if twins else [replace(site, plain_replicas=site.replicas)]
        elif site:
            sites.append(site)
    return sites


def _options(
    model: ModelSettings, machine: Machine, demand: Demand, space: SearchSpace
) -> Iterator[tuple[ModelSource | None, Option, str]]:
    target = read_config(model.target_source)
    short = [Path(name).name for name in model.draft]
    for index, draft in enumerate(model.draft_sources):
        name = short[index] if short.count(short[index]) == 1 else f"draft {index + 1}"
        for option in make_plan(target, read_config(draft), machine, demand).options:
            for int8 in space.int8_draft if _is_searched(option.placement, space) else ():
                words = [name] * (len(short) > 1) + ["int8"] * int8
                yield replace(draft, int8=int8), option, f" ({', '.join(words)})" if words else ""
    for option in make_plan(target, None, machine, demand).options:
        if option.placement.ranks in (space.ranks or [option.placement.ranks]):
            yield None, option, ""


def _is_searched(placement: Placement, space: SearchSpace) -> bool:
    useful = "sd" in space.mode or ("ssd" in space.mode and placement.draft_is_worker)
    ranks = space.ranks or [placement.ranks]
    return useful and placement.draft in space.draft_placement and placement.ranks in ranks


def _widest(option: Option, space: SearchSpace) -> Policy:
    """The strategy that needs the most memory, so that the KV pool leaves room for any trial."""
    lists = [each for each in space.fan_out if isinstance(each, tuple)]
    length = max(*space.draft_length, *(len(each) - 1 for each in lists), HAND_SET.draft_length)
    budget = max(*space.fan_out_budget, *map(sum, lists), HAND_SET.fan_out_budget)
    acceptance = max(space.acceptance, key=lambda rule: rule == "rejection")
    return Policy.always(Strategy(option.mode, length, fan_out_budget=budget, acceptance=acceptance))


def _site(name: str, spec: EngineSpec, machine: Machine, replicas: int) -> Site | None:
    needs = spec_needs(spec)
    assignment = assign(spec.placement, machine, needs)
    # A GPU is the engine's own. The host's memory is shared, so there the pool is for two long requests.
    wanted = (
        needs.most_pages if spec.placement.target == "gpu" else min(needs.most_pages, 2 * needs.least_pages)
    )
    pages = min(wanted, assignment.pages(needs))
    if pages < needs.least_pages:
        return None
    uses, (verifier, drafter) = assignment.uses(needs), _timers(assignment, spec)
    return Site(
        name=name,
        spec=replace(spec, capacity=replace(spec.capacity, kv_pages=pages)),
        binding=assignment.binding,
        target_cost=_cost(verifier),
        draft_cost=_cost(drafter) if drafter else None,
        load_seconds=_START_SECONDS + sum(use.footprint.weights for use in uses) / _LOAD_BYTES_PER_SECOND,
        memory={use.where: use.footprint.total(pages) / usable(use.free) for use in uses},
        gpus=assignment.gpus,
        hardware=hardware_key(assignment),
        replicas=replicas,
    )


def _timers(assignment: Assignment, spec: EngineSpec) -> tuple[ModelTimer, ModelTimer | None]:
    target = Resident(read_config(spec.target), spec.numerics.kv)
    draft = Resident(read_config(spec.draft), spec.numerics.kv, spec.draft.int8) if spec.draft else None
    figures = Figures() if all(gpu_sheet(gpu.name) for gpu in assignment.gpus) else _UNLISTED_GPU
    verifier, drafter = timers(assignment, target, draft, Traffic(1, 256, 0.0), figures)
    if verifier is None:
        raise ValueError(f"No figures for {assignment.placement}.")
    return verifier, drafter


def _cost(timer: ModelTimer) -> PassCost:
    return PassCost(timer.seconds(1), timer.seconds(_MANY_ROWS) / _MANY_ROWS)
