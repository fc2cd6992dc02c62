"""The plan pass: lists the deployments that fit, fetches the models and tokenises the prompts.

What can be refused is refused before any download.
"""

import hashlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version

from ssd_runtime.checkpoint.locate import fetch, identify, read_config
from ssd_runtime.checkpoint.tokenizer import check_pair
from ssd_runtime.errors import InputError
from ssd_runtime.frozen import FrozenConfig
from ssd_runtime.frozen.software import software_versions
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import ModelSource
from ssd_runtime.speculation.imposed import MISS_EXPONENT, MISS_SCALE
from ssd_tune.measure.prompts import Prompts
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.plan import Demand, fitting_plan
from ssd_tune.search.candidates import Deployment
from ssd_tune.search.objective import Objective
from ssd_tune.search.passes.plan.deployments import like_earlier, plan_deployments
from ssd_tune.search.passes.probe import Inputs
from ssd_tune.search.settings import SearchSettings
from ssd_tune.search.space import SearchSpace
from ssd_tune.settings import ModelSettings
from ssd_tune.workloads.fitting import tokenize_workload

_FEWEST_PASSES = 400  # of the target: a short trace, a trial for each mode, and two rounds of confirming
_FEWEST_ROWS = 600  # for each request of a batch: its prompts, those trials and those rounds


@dataclass(frozen=True)
class Problem:
    deployments: Sequence[Deployment]
    prompts: Prompts
    space: SearchSpace
    objective: Objective
    study_key: Mapping[str, object]
    """All that a trial's result depends on, but for the space and the hardware."""
    trace_keys: Mapping[str, object]
    """By draft, all that its trace depends on, but for the numerics. With no draft, the name is empty."""
    random_weights: bool = False
    earlier: FrozenConfig | None = None
    download_seconds: float = 0.0
    acceptance: float | None = None
    """The rate that is imposed on random weights."""
    rates: tuple[Arrivals, ...] = ()

    @property
    def loads(self) -> tuple[Arrivals, ...]:
        """Those at which a config is judged, beside its capacity if that is the objective."""
        is_open = self.rates or self.objective.kind == "capacity"
        return self.rates if is_open else tuple(map(Arrivals, self.prompts.concurrency))

    @property
    def is_simulated(self) -> bool:
        """Whether more than decode speed counts, so that the simulator judges whole configs."""
        return bool(self.rates) or self.objective.counts_prefill

    def counts(self, arrivals: Arrivals, capacity: float | None) -> bool:
        """Tells whether the limits must hold at this load. Others were served only for the fit."""
        return arrivals in self.loads or not capacity or (arrivals.rate or math.inf) <= capacity

    @property
    def assumes_acceptance(self) -> bool:
        """Whether the engines accept nothing, so that only the times of their steps mean anything."""
        return self.random_weights and self.acceptance is None

    @property
    def earlier_strategies(self) -> list[Strategy]:
        setups = [self.earlier.tuned, *self.earlier.baselines.values()] if self.earlier else []
        strategies = [entry.strategy for setup in setups for entry in setup.policy]
        if self.acceptance is None:
            return strategies
        return [each for each in strategies if each.fallback == "draft" and not each.varies]


def plan(inputs: Inputs) -> Problem:
    settings, model, workload, machine = inputs.settings, inputs.model, inputs.workload, inputs.machine
    space, top = settings.space.for_workload(workload.highest("temperature")), workload.concurrency[-1]
    if model.acceptance is not None:
        space = space.for_imposed_acceptance()
    elif model.weights == "random":  # their confidence and their text would give proposals of the wrong sizes
        space = space.with_fixed_chains()
    if not (workload.rate or settings.objective.counts_prefill):
        space = space.for_decode_speed()
    demand = Demand(
        max(*space.max_batch or [settings.max_batch], top),
        settings.max_context,
        settings.objective.max_devices,
        top,
    )
    fitting_plan(model, machine, demand)
    planned = plan_deployments(
        model.for_planning(), machine, demand, space, settings.deterministic, max(space.prefill_chunk)
    )
    _check_budget(settings, workload.concurrency, planned)
    download_seconds = _download(model)

    prompts = tokenize_workload(workload, model.target_source)
    longest = max(
        len(prompts.longest) + min(workload.max_tokens, prompts.max_tokens), prompts.traffic.longest
    )
    longest = max(longest, prompts.traffic_at(Arrivals()).longest)
    demand = replace(demand, max_context=max(demand.max_context, longest))
    fitting_plan(model, machine, demand)
    deployments = plan_deployments(
        model, machine, demand, space, settings.deterministic, max(space.prefill_chunk)
    )
    if inputs.earlier:
        deployments = like_earlier(inputs.earlier, deployments)
    identity = cache(_identity)
    drafts = [identity(source) for source in model.draft_sources]
    common = {
        "target": identity(model.target_source),
        "workload": [workload.digest, workload.max_tokens, workload.temperature],
        "software": {**software_versions(deployments[0].placement, machine), "driver": None},
    }
    if model.acceptance is not None:  # only then, so that other studies keep their names
        common["acceptance"] = [model.acceptance, MISS_SCALE, MISS_EXPONENT]
    if prompts.grammars:  # llguidance decides which tokens are legal and which are forced
        digest = hashlib.sha256(repr(list(prompts.grammars)).encode()).hexdigest()
        common["grammars"] = [digest, version("llguidance")]
    if workload.from_rows:
        own = repr([list(prompts.lengths), list(prompts.sampling)])
        common["decoding"] = hashlib.sha256(own.encode()).hexdigest()
    context, models = deployments[0].spec.capacity.max_context, (model.target_source, *model.draft_sources)
    if any(read_config(each).attention.rope.is_stretched(context) for each in models):
        common["rope_context"] = context  # it sets the frequencies, and so the tokens
    if not settings.fast_paths:
        common["fast_paths"] = []
    return Problem(
        deployments,
        prompts,
        space,
        settings.objective,
        study_key={**common, "drafts": drafts, "deterministic": settings.deterministic},
        trace_keys={
            each.draft: [common, identity(replace(draft, int8=False)), draft.int8]
            for each in deployments
            if each.draft and (draft := each.spec.draft)
        }
        | {"": [common]},
        random_weights=model.weights == "random",
        earlier=inputs.earlier,
        download_seconds=download_seconds,
        acceptance=model.acceptance,
        rates=workload.loads if workload.rate else (),
    )


def _identity(source: ModelSource) -> object:
    """Returns a model's fingerprint, with any quantised formats, since rounding leaves that as it is."""
    fingerprint, formats = identify(source).fingerprint, read_config(source).formats
    return [fingerprint, dict(formats)] if formats else fingerprint


def _check_budget(settings: SearchSettings, sizes: Sequence[int], deployments: Sequence[Deployment]) -> None:
    """Refuses a budget with no room for a load and some passes on each kind of placement."""
    slowest_first = sorted(deployments, key=lambda each: -each.target_cost.stream_seconds)
    fastest = {each.placement.draft_is_worker: each for each in slowest_first}.values()
    loading = sum(each.load_seconds for each in fastest)
    timing = _FEWEST_PASSES * slowest_first[-1].target_cost.stream_seconds
    batched = sum(concurrency - 1 for concurrency in sizes)
    timing += _FEWEST_ROWS * batched * sum(each.target_cost.row_seconds for each in fastest)
    if settings.budget < (least := math.ceil(loading + timing)):
        raise InputError(
            f"budget={settings.budget:g}s is too small to load and measure these models here: loading takes "
            f"about {loading:.0f} s. The minimum is budget={least}s, and several times that tunes better.",
            "budget",
        )


def _download(model: ModelSettings) -> float:
    """Checks each pair's tokenizers and fetches the weights. Returns the seconds that it took."""
    start = time.monotonic()
    for draft in model.draft_sources:
        check_pair(model.target_source, draft)
    for source in (model.target_source, *model.draft_sources):
        if source.weights == "checkpoint":
            fetch(source)
    return time.monotonic() - start
