"""Makes the winner's frozen file, and writes it so that no earlier one is lost."""

import hashlib
from dataclasses import replace
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_runtime.files.atomic import write_atomically
from ssd_runtime.frozen import FrozenConfig, freeze, read_frozen, write_frozen
from ssd_runtime.spec import EngineSpec, Tiles, TunedRange
from ssd_tune.results.evidence import Evidence
from ssd_tune.search.passes.confirm.selection import CandidateConfig
from ssd_tune.search.passes.freeze.measurements import Measurements

FILE_NAME = "tuned.json"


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


def destination(folder: Path, confirmed: bool, limits_met: bool | None) -> Path:
    """Returns the frozen file's path, in a subfolder if it misses limits or would replace a confirmed one."""
    if limits_met is False:
        return folder / "nearest" / FILE_NAME
    try:
        outranked = not confirmed and read_frozen(folder / FILE_NAME).confirmed
    except InputError:
        outranked = False
    return folder / "unconfirmed" / FILE_NAME if outranked else folder / FILE_NAME


def write_config(config: FrozenConfig, path: Path) -> None:
    """Writes the frozen file, and keeps the one that it replaces in earlier/."""
    if path.is_file():
        content = path.read_bytes()
        name = f"tuned-{hashlib.sha256(content).hexdigest()[:12]}.json"
        write_atomically(path.parent / "earlier" / name, content)
    write_frozen(config, path)
