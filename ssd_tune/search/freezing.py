"""The freeze pass: the winner as a file, written so that no earlier one is lost."""

import hashlib
from dataclasses import replace
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_runtime.files.atomic import write_atomically
from ssd_runtime.frozen import FrozenConfig, freeze, read_frozen, write_frozen
from ssd_runtime.spec import EngineSpec, Tiles, TunedRange
from ssd_tune.results.evidence import Evidence
from ssd_tune.search.confirm import Ranking
from ssd_tune.search.lineup import Lineup
from ssd_tune.search.tour import Tour

FILE_NAME = "tuned.json"


def spec_of(lineup: Lineup, tour: Tour) -> EngineSpec:
    tiles = tour.tiles_of(lineup)
    if lineup.draft is None:
        return replace(lineup.site.spec.without_draft(), tiles=Tiles(tiles.target))
    return replace(lineup.site.spec, policy=lineup.policy, tiles=tiles)


def config_of(ranking: Ranking, tour: Tour, evidence: Evidence, preset: str | None) -> FrozenConfig:
    winner, levels = ranking.roles["winner"], tour.trials.prompts.concurrency
    hardware = winner.site.hardware
    if hardware and winner.draft is None:
        hardware = replace(hardware, draft=None)
    # The long trace knows the acceptance better than the confirm pass's few prompts do.
    replayer = tour.trials.predictor.traces.get(winner.draft or "")
    return freeze(
        spec_of(winner, tour),
        hardware,
        preset=preset,
        workload_digest=evidence.workload.digest,
        confirmed=evidence.confirmed,
        tuned_range=TunedRange(levels[0], levels[-1], replayer.geometric[0] if replayer else None),
        baselines={role: spec_of(each, tour) for role, each in ranking.roles.items() if "winner" not in role},
        evidence=evidence.to_json(),
    )


def destination(folder: Path, confirmed: bool, limits_met: bool | None) -> Path:
    """A result that misses the limits, or is unconfirmed where a confirmed one exists, is set aside."""
    if limits_met is False:
        return folder / "nearest" / FILE_NAME
    try:
        outranked = not confirmed and read_frozen(folder / FILE_NAME).confirmed
    except InputError:
        outranked = False
    return folder / "unconfirmed" / FILE_NAME if outranked else folder / FILE_NAME


def write_config(config: FrozenConfig, path: Path) -> None:
    """The file that it replaces moves to earlier/."""
    if path.is_file():
        content = path.read_bytes()
        name = f"tuned-{hashlib.sha256(content).hexdigest()[:12]}.json"
        write_atomically(path.parent / "earlier" / name, content)
    write_frozen(config, path)
