"""Records what the presets and the self-test launch, by running their own code on a dry launcher."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, get_args
from unittest.mock import patch

from benchmarks.gpu.models import MODELS
from ssd_kernels import triton
from ssd_kernels.formats import ROUNDED
from ssd_kernels.numerics import Numerics
from ssd_kernels.tiles import Shape, Tile
from ssd_kernels.triton import start_check
from ssd_kernels.triton.backend import TritonBackend
from ssd_kernels.triton.launcher import Launch
from ssd_kernels.triton.resources import Specialisation
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.hardware.defaults import PREFILL_CHUNKS
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.policy import MAX_DRAFT_LENGTH, Acceptance, Policy, PolicyEntry, Strategy
from ssd_runtime.ranks.peer_check import PeerCheck
from ssd_runtime.spec import Capacity, ModelSource, Tiles
from ssd_runtime.steps.sizes import buckets
from ssd_tune.selftest.baselines import Baselines
from ssd_tune.selftest.result import Part
from ssd_tune.selftest.scope import CAPACITY, Scope, scope_for
from ssd_tune.selftest.stages import bits, families, formats, kernels, modes, replay, speed
from ssd_tune.selftest.timing import TIMED_CAPACITY
from ssd_tune.settings import ModelSettings, load_group
from ssd_tune.settings.presets import preset_names
from tests.support.dry_runs import VARYING, Collector, LoneRank, blank_peers, dry_draft, dry_target

SOURCES = (*preset_names("model"), "rounded", *MODELS, "selftest")
RANKS = (1, 2, 4, 8)
_CAPACITY = Capacity(max_batch=32, kv_pages=1 << 14, prefill_chunk=PREFILL_CHUNKS["gpu"])
_AR, _RULES = Policy.always(Strategy("ar")), get_args(Acceptance)
_LENGTHS = (MAX_DRAFT_LENGTH, 8, 7, 4, 3, 2, 1)  # the widest first, or buffers would grow again and again
_TARGET_POLICIES = [
    *(Policy.always(Strategy("sd", MAX_DRAFT_LENGTH, acceptance=rule)) for rule in _RULES),
    VARYING,  # a packed step has the binaries of a plain one with as many rows, so small ones are enough
]
# SSD captures SD's steps too. A chain's later passes repeat its second, so long ones run at batch 1 only.
_DRAFT_POLICIES = [
    Policy((
        PolicyEntry(1, Strategy("ssd", length, fan_out, 3 * length, rule, saguaro_c=0.5)),
        PolicyEntry(_CAPACITY.max_batch, Strategy("ssd", 2, fan_out, 48, rule, saguaro_c=0.5)),
    ))
    for rule, fan_out in zip(_RULES, ("adaptive", "geometric"), strict=True)
    for length in _LENGTHS
] + [VARYING]  # fmt: skip


@dataclass
class Recording:
    """One launch for each binary of a preset, or of a part of the self-test."""

    name: str
    launches: dict[Specialisation, Launch] = field(default_factory=dict)
    tried: dict[Specialisation, Launch] = field(default_factory=dict)
    """Of tiles that are compiled first, and launched only if they fit the GPU."""


def record(source: str) -> Iterator[Recording]:
    if source == "selftest":
        yield from _selftest()
        return
    if source == "rounded":
        yield _rounded()
        return
    if source in MODELS:
        collector = Collector()
        for ranks in filter(MODELS[source].splits_over, RANKS):
            dry_target(MODELS[source], collector, _CAPACITY, ranks)
        yield Recording(source, collector.launches)
        return
    models = load_group(ModelSettings, "model", source).for_planning()
    collector, target = Collector(), read_config(models.target_source)
    for ranks in filter(target.splits_over, RANKS):
        _target(collector, target, _CAPACITY, _TARGET_POLICIES, ranks)
    for draft in models.draft_sources:
        _draft(collector, read_config(draft), _CAPACITY, _DRAFT_POLICIES)
    yield Recording(source, collector.launches)


def _rounded() -> Recording:
    """Records the 8B in each rounding. As its own draft it launches the same products."""
    collector, target = (
        Collector(),
        load_group(ModelSettings, "model", "llama3-8b").for_planning().target_source,
    )
    for rounding, ranks in product(ROUNDED, RANKS):
        dry_target(read_config(replace(target, quantize=rounding)), collector, _CAPACITY, ranks)
    return Recording("rounded", collector.launches)


def _target(
    collector: Collector, config: ModelConfig, capacity: Capacity, policies: Sequence[Policy], ranks: int
) -> None:
    """Captures every step under each policy, then under each method of reduction."""
    for deterministic in (True, False):
        runner = dry_target(config, collector, capacity, ranks, deterministic)
        for policy in policies:
            runner.configure(policy, Tiles())
        if reduction := runner.tiling.reduction:
            counts = buckets(capacity.prefill_chunk, capacity.prefill_chunk)
            for method in reduction.methods(1):
                table = {reduction.key: {rows: {"method": method} for rows in counts}}
                runner.configure(_AR, Tiles(target=table))
    if ranks > 1:
        peers = blank_peers(runner.backend, config.hidden, ranks)
        PeerCheck(LoneRank(ranks), runner.backend, peers, config.hidden)


def _draft(collector: Collector, config: ModelConfig, capacity: Capacity, policies: Sequence[Policy]) -> None:
    for int8, deterministic in product((False, True), repeat=2):  # the latter beside the target
        draft = dry_draft(config, collector, capacity, int8, deterministic)
        for policy in policies:
            draft.configure(policy, Tiles())


def _selftest() -> Iterator[Recording]:
    scope = _dry_scope()
    for stage in (kernels, bits, formats, families, replay, speed):
        for number, part in enumerate(stage.parts(scope), 1):
            yield _record_part(f"selftest {stage.__name__.rpartition('.')[2]} {number}", part)

    collector = Collector("cpu")
    start_check._run_layers(TritonBackend(Numerics("triton", "bf16", "bf16"), collector), replays=1)
    yield Recording("selftest machine", collector.launches)

    # The other stages start engines in other processes, so their models' steps are captured here.
    small, policies = read_config(scope.small), [Policy.always(each) for each in modes.STRATEGIES.values()]
    _target(collector := Collector(), small, CAPACITY, policies, 1)
    _draft(collector, small, CAPACITY, policies)
    yield Recording("selftest modes", collector.launches)
    collector = Collector()
    for ranks in (1, 2):
        _target(collector, read_config(scope.wide), TIMED_CAPACITY, [], ranks)
    yield Recording("selftest ranks", collector.launches)
    _target(collector := Collector(), small, _CAPACITY, _TARGET_POLICIES, 1)
    _draft(collector, small, _CAPACITY, _DRAFT_POLICIES)
    yield Recording("selftest search", collector.launches)


def _dry_scope() -> Scope:
    """Returns a GPU's scope in the host's memory, with one layer of each model: it launches all of them."""

    def one_layer(source: ModelSource) -> ModelSource:
        config = json.loads(source.config_json or "") | {"num_hidden_layers": 1, "tie_word_embeddings": True}
        return replace(source, config_json=json.dumps(config))

    scope = scope_for("cuda:0")
    models: dict[str, Any] = {
        name: one_layer(getattr(scope, name)) for name in ("small", "timed_target", "timed_draft")
    }
    return replace(scope, device="cpu", **models)


def _record_part(name: str, part: Part) -> Recording:
    """Runs a part on buffers that no kernel writes, so its verdicts mean nothing."""
    launched, tried = Collector("cpu"), Collector()

    class DryBackend(TritonBackend):
        def tile_problem(self, shape: Shape, rows: int, tile: Tile) -> str | None:
            TritonBackend(self.numerics, tried)._call_on_dummy_operands(shape, rows, tile)
            return None

    with (
        patch.object(triton, "create", lambda numerics, *_, **__: DryBackend(numerics, launched)),
        patch.object(bits, "differing_bits", lambda *_: 0),  # or every tile would start the text again
        patch.multiple(Baselines, product=lambda *_: 1.0, attention=lambda *_: (1.0, "")),  # none is ours
    ):
        for _ in part():
            pass
    others = {key: launch for key, launch in launched.launches.items() if key not in tried.launches}
    return Recording(name, others, tried.launches)
