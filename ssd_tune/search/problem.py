"""From settings to a checked problem. What can be refused is refused before any download."""

import logging
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ssd_kernels.tiles import TILE_SCHEMA
from ssd_runtime.checkpoint.locate import fetch, identify, read_config
from ssd_runtime.checkpoint.tokenizer import Tokenizer, check_pair
from ssd_runtime.errors import InputError
from ssd_runtime.frozen import FrozenConfig, read_frozen
from ssd_runtime.frozen.software import software_versions
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import Tiles
from ssd_tune.measure.prompts import Prompts
from ssd_tune.plan import Demand, plan_models, require_fit
from ssd_tune.search.settings import SearchSettings
from ssd_tune.search.site import Site
from ssd_tune.search.sites import plan_sites
from ssd_tune.search.space import SearchSpace
from ssd_tune.settings import ModelSettings
from ssd_tune.workloads import Workload, load_workload

logger = logging.getLogger(__name__)
_FEWEST_PASSES = 400  # of the target: a short trace, a trial for each mode, and two rounds of confirming
_FEWEST_ROWS = 600  # for each request of a batch: its prompts, those trials and those rounds
_MOST_PROMPTS = 256  # of each part: more than any budget gets to


@dataclass(frozen=True)
class Problem:
    settings: SearchSettings
    model: ModelSettings
    machine: Machine
    workload: Workload
    prompts: Prompts
    space: SearchSpace
    sites: list[Site]
    question: dict[str, Any]
    """All that a trial's result depends on, but for the hardware."""
    trace_keys: dict[str, object]
    earlier: FrozenConfig | None
    download_seconds: float

    @property
    def hints(self) -> list[Strategy]:
        setups = [self.earlier.tuned, *self.earlier.baselines.values()] if self.earlier else []
        return [entry.strategy for setup in setups for entry in setup.policy]

    def inherited_tiles(self, site: Site) -> Tiles | None:
        """The earlier file's, if they were tuned on these devices and still mean the same."""
        old = self.earlier
        if (
            old is None
            or old.tile_schema != TILE_SCHEMA
            or not any(s.hardware == old.hardware for s in self.sites)
        ):
            return None
        for setup in (old.tuned, *old.baselines.values()):
            if (setup.placement, setup.numerics) == (
                site.placement,
                site.spec.numerics,
            ) and setup.tiles.target:
                return setup.tiles
        return None


def pose(settings: SearchSettings) -> Problem:
    earlier = read_frozen(settings.from_) if settings.from_ else None
    model, workload, machine = _model(settings, earlier), load_workload(settings.workload), probe_machine()
    space, top = settings.space.for_workload(workload.temperature), workload.concurrency[-1]
    demand = Demand(max(settings.max_batch, top), settings.max_context, settings.objective.max_devices, top)
    require_fit(plan_models(model, machine, demand), model.name or model.target)
    _check_budget(settings, _sites(model.for_planning(), machine, demand, space, settings))

    start, target = time.monotonic(), model.target_source
    for draft in model.draft_sources:
        check_pair(target, draft)
    for source in (target, *model.draft_sources):
        if source.weights == "checkpoint":
            fetch(source)
    download_seconds = time.monotonic() - start

    prompts = _tokenize(workload, model)
    longest = max(map(len, (prompts.longest, *prompts.search, *prompts.held_out)))
    demand = replace(demand, max_context=max(demand.max_context, longest + workload.max_tokens))
    require_fit(plan_models(model, machine, demand), model.name or model.target)
    sites = _near(earlier, _sites(model, machine, demand, space, settings))
    drafts = {source.name: identify(source).fingerprint for source in model.draft_sources}
    common = {
        "target": identify(target).fingerprint,
        "workload": [workload.digest, workload.max_tokens, workload.temperature],
        "software": {**software_versions(sites[0].placement, machine), "driver": None},
    }
    trace_keys: dict[str, object] = {
        site.draft: [common, drafts[site.spec.draft.name], site.spec.draft.int8]
        for site in sites
        if site.draft and site.spec.draft
    }
    question = {**common, "drafts": list(drafts.values()), "deterministic": settings.deterministic}
    return Problem(
        settings,
        model,
        machine,
        workload,
        prompts,
        space,
        sites,
        question,
        trace_keys,
        earlier,
        download_seconds,
    )


def _model(settings: SearchSettings, earlier: FrozenConfig | None) -> ModelSettings:
    if settings.model:
        return settings.model
    if earlier is None:
        raise InputError(
            "model is required. Add model=NAME (`ssd-tune search --help` lists the presets), or "
            "model.target=ID_OR_DIR model.draft=ID_OR_DIR.",
            "model",
        )
    if earlier.models.random:
        raise InputError(
            f"{settings.from_} was made on random weights. Name the models with model=.", "model"
        )
    target = earlier.models.target
    drafts = [setup.draft for setup in (earlier.tuned, *earlier.baselines.values()) if setup.draft]
    return ModelSettings(
        target=target.name,
        draft=tuple(draft.name for draft in drafts),
        name=earlier.models.preset,
        revisions={each.name: each.revision for each in (target, *drafts) if each.revision},
    )


def _sites(
    model: ModelSettings, machine: Machine, demand: Demand, space: SearchSpace, settings: SearchSettings
) -> list[Site]:
    if sites := plan_sites(model, machine, demand, space, settings.deterministic):
        return sites
    raise InputError(
        "No placement in the search space fits this machine. `ssd-tune plan` lists those that do: widen "
        "space.ranks, or lower max_batch or max_context.",
        "space",
    )


def _near(earlier: FrozenConfig | None, sites: list[Site]) -> list[Site]:
    """Retuning keeps to the earlier file's placements and precisions, if this machine has them all."""
    if earlier is None:
        return sites
    kept: list[Site] = []
    for old in (earlier.tuned, *earlier.baselines.values()):
        if old.draft is None:
            same = [site for site in (*kept, *sites) if site.placement_for({"ar"}) == old.placement][:1]
        else:
            alike = [site for site in sites if site.placement == old.placement]
            same = [site for site in alike if site.spec.draft and site.spec.draft.int8 == old.draft.int8]
        if not same:
            return sites
        kept += same
    return list(dict.fromkeys(kept))


def _check_budget(settings: SearchSettings, sites: list[Site]) -> None:
    """Each kind of placement needs a load and some passes."""
    fastest = {}
    for site in sorted(sites, key=lambda site: -site.target_cost.stream_seconds):
        fastest[site.placement.draft_is_worker] = site
    loading = sum(site.load_seconds for site in fastest.values())
    timing = _FEWEST_PASSES * min(site.target_cost.stream_seconds for site in sites)
    batched = sum(level - 1 for level in settings.workload.concurrency)
    timing += _FEWEST_ROWS * batched * sum(site.target_cost.row_seconds for site in fastest.values())
    if settings.budget < (least := math.ceil(loading + timing)):
        raise InputError(
            f"budget={settings.budget:g}s is too small to load and measure these models here: loading takes "
            f"about {loading:.0f} s. The minimum is budget={least}s, and several times that tunes better.",
            "budget",
        )


def _tokenize(workload: Workload, model: ModelSettings) -> Prompts:
    config, tokenizer = read_config(model.target_source), Tokenizer.find(model.target_source)
    room = config.context - workload.max_tokens
    if room < 1:
        raise InputError(
            f"workload.max_tokens={workload.max_tokens} leaves no room for a prompt: the context of "
            f"{Path(model.target).name} is {config.context} tokens. Lower it.",
            "workload.max_tokens",
        )
    parts = (workload.search[:_MOST_PROMPTS], workload.held_out[:_MOST_PROMPTS], [workload.longest])
    ids = [[prompt.token_ids(tokenizer, config.vocabulary) for prompt in part] for part in parts]
    if any(len(each) > room for part in ids for each in part):
        logger.warning(
            f"Some prompts do not fit the model's context, and keep only their last {room} tokens."
        )
    search, held_out, (longest,) = ([each[-room:] for each in part] for part in ids)
    longest = max((longest, *search, *held_out), key=len)
    return Prompts(search, held_out, longest, workload.max_tokens, workload.temperature, workload.concurrency)
