"""Makes the winner's frozen config."""

from dataclasses import replace
from statistics import fmean

from ssd_runtime.frozen import FrozenConfig, freeze
from ssd_runtime.loop.drift import ACCEPTANCE_MARGIN
from ssd_runtime.spec import EngineSpec, Tiles, TunedRange
from ssd_tune.results.evidence import Evidence
from ssd_tune.search.candidates import CandidateConfig
from ssd_tune.search.passes.freeze.measurements import Measurements
from ssd_tune.search.passes.predict.geometric import fit_geometric


def spec_of(config: CandidateConfig, measured: Measurements) -> EngineSpec:
    spec, tiles = config.deployment.spec, measured.findings.tiles_of(config.deployment, config.tiles)
    spec = replace(spec, capacity=config.capacity)
    has_tree = any(each.strategy.is_tree for each in config.candidates)
    needs_room = has_tree if spec.draft else config.varies
    if config.deployment.full_kv_pages and not needs_room:
        spec = replace(spec, capacity=replace(spec.capacity, kv_pages=config.deployment.full_kv_pages))
    if config.draft is None:
        spec, tiles = spec.without_draft(), Tiles(tiles.target)
    return replace(spec, policy=config.policy, tiles=tiles)


def _tuned_acceptance(measured: Measurements) -> float | None:
    """Returns the acceptance that a server should see, or None if no one rate holds for the whole policy."""
    winner = measured.ranking.roles["winner"]
    draft = measured.findings.predictor.drafts.get(winner.draft) if winner.draft else None
    if draft is None:  # lookup's rate differs too much from one request to the next
        return None
    if not winner.varies:
        return fit_geometric(draft.replayer.outputs)[0]
    speculating = [each for each in winner.candidates if each.strategy.lookahead]
    rates = [measured.ranking.speeds[each].acceptance or 0.0 for each in speculating]
    is_one_rate = max(rates) - min(rates) <= ACCEPTANCE_MARGIN / 2
    return round(fmean(rates), 2) if is_one_rate and all(c.strategy.uses_draft for c in speculating) else None


def frozen_config(measured: Measurements, evidence: Evidence, preset: str | None) -> FrozenConfig:
    roles, concurrency = measured.ranking.roles, measured.problem.prompts.concurrency
    winner, hardware = roles["winner"], roles["winner"].deployment.hardware
    if hardware and winner.draft is None:
        hardware = replace(hardware, draft=None)
    return freeze(
        spec_of(winner, measured),
        hardware,
        preset=preset,
        workload_digest=evidence.workload.digest,
        confirmed=evidence.confirmed,
        tuned_range=TunedRange(concurrency[0], concurrency[-1], _tuned_acceptance(measured)),
        fast_paths=measured.findings.fast_paths.get(winner.deployment, ()),
        baselines={role: spec_of(each, measured) for role, each in roles.items() if "winner" not in role},
        evidence=evidence.to_json(),
    )
