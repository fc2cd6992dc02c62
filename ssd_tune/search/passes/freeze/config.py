"""Makes the winner's frozen config."""

from dataclasses import replace

from ssd_runtime.frozen import FrozenConfig, freeze
from ssd_runtime.spec import EngineSpec, Tiles, TunedRange
from ssd_tune.results.evidence import Evidence
from ssd_tune.search.passes.confirm.selection import CandidateConfig
from ssd_tune.search.passes.freeze.measurements import Measurements


def spec_of(config: CandidateConfig, measured: Measurements) -> EngineSpec:
    spec, tiles = config.deployment.spec, measured.searched.tiles[config.deployment].named(config.tiles)
    if config.draft is None:
        return replace(spec.without_draft(), tiles=Tiles(tiles.target))
    return replace(spec, policy=config.policy, tiles=tiles)


def frozen_config(measured: Measurements, evidence: Evidence, preset: str | None) -> FrozenConfig:
    roles, concurrency = measured.ranking.roles, measured.problem.prompts.concurrency
    winner, hardware = roles["winner"], roles["winner"].deployment.hardware
    if hardware and winner.draft is None:
        hardware = replace(hardware, draft=None)
    # The long trace knows the acceptance better than the confirm pass's few prompts do.
    replayer = measured.searched.predictor.traces.get(winner.draft or "")
    return freeze(
        spec_of(winner, measured),
        hardware,
        preset=preset,
        workload_digest=evidence.workload.digest,
        confirmed=evidence.confirmed,
        tuned_range=TunedRange(concurrency[0], concurrency[-1], replayer.geometric[0] if replayer else None),
        baselines={role: spec_of(each, measured) for role, each in roles.items() if "winner" not in role},
        evidence=evidence.to_json(),
    )
