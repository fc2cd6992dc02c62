"""Makes the winner's frozen config."""

from dataclasses import replace

from ssd_runtime.frozen import FrozenConfig, freeze
from ssd_runtime.spec import EngineSpec, Tiles, TunedRange
from ssd_tune.results.evidence import Evidence
from ssd_tune.search.passes.confirm.selection import CandidateConfig
from ssd_tune.search.passes.freeze.measurements import Measurements
from ssd_tune.search.passes.predict.geometric import fit_geometric


def spec_of(config: CandidateConfig, measured: Measurements) -> EngineSpec:
    spec, tiles = config.deployment.spec, measured.findings.tiles_of(config.deployment, config.tiles)
    if config.draft is None:
        return replace(spec.without_draft(), tiles=Tiles(tiles.target))
    return replace(spec, policy=config.policy, tiles=tiles)


def frozen_config(measured: Measurements, evidence: Evidence, preset: str | None) -> FrozenConfig:
    roles, concurrency = measured.ranking.roles, measured.problem.prompts.concurrency
    winner, hardware = roles["winner"], roles["winner"].deployment.hardware
    if hardware and winner.draft is None:
        hardware = replace(hardware, draft=None)
    draft = measured.findings.predictor.drafts.get(winner.draft or "")
    acceptance = fit_geometric(draft.replayer.outputs)[0] if draft else None
    return freeze(
        spec_of(winner, measured),
        hardware,
        preset=preset,
        workload_digest=evidence.workload.digest,
        confirmed=evidence.confirmed,
        tuned_range=TunedRange(concurrency[0], concurrency[-1], acceptance),
        fast_paths=measured.findings.fast_paths.get(winner.deployment, ()),
        baselines={role: spec_of(each, measured) for role, each in roles.items() if "winner" not in role},
        evidence=evidence.to_json(),
    )
