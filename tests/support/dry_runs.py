"""The runtime's own steps on a Triton back end that launches nothing, so that any size costs no memory."""

from dataclasses import replace
from unittest.mock import patch

import torch

from ssd_kernels.numerics import Numerics
from ssd_kernels.peers import PeerBuffers
from ssd_kernels.tiles import ExpertsShape
from ssd_kernels.triton.backend import TritonBackend
from ssd_kernels.triton.launcher import DryLauncher, Launch
from ssd_kernels.triton.resources import specialise
from ssd_runtime.models.forward import LoadedModel
from ssd_runtime.models.reduce_methods import peer_rows
from ssd_runtime.models.weights import LayerWeights, ModelWeights
from ssd_runtime.placement import Device, Placement
from ssd_runtime.policy import Policy, PolicyEntry, Strategy
from ssd_runtime.spec import EngineSpec, ModelSource, Options
from ssd_runtime.speculation.draft_model.runner import LocalDraft
from ssd_runtime.steps import target
from ssd_runtime.timeline import TimelineRecorder

FIXED = Policy(
    (
        PolicyEntry(1, Strategy("ssd", 3, "adaptive", 12)),
        PolicyEntry(2, Strategy("ssd", 2, "geometric", 6, acceptance="rejection", saguaro_c=0.5)),
        PolicyEntry(3, Strategy("sd", 4)),
        PolicyEntry(4, Strategy("ar")),
    )
)
"""Strategies whose proposals have one size."""
VARYING = Policy(
    (
        PolicyEntry(1, Strategy("ssd", 2, fan_out_budget=2, tree_nodes=3)),
        PolicyEntry(2, Strategy("sd", 2, acceptance="rejection", saguaro_c=0.5, min_confidence=0.3)),
        PolicyEntry(3, Strategy("sd", 2, proposer="lookup")),
    )
)
"""Strategies whose steps are packed. The two policies between them use every op."""


def _traits(launch):
    """All that Triton may specialise a launch on, and more. Asking Triton is far slower."""
    variables = {each.name for each in launch.kernel.params if not each.is_constexpr}

    def trait(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16
        if name in variables and type(value) is int:
            return value == 1, value % 16 == 0, value >> 31
        return value

    return id(launch.kernel), *(trait(*argument) for argument in launch.arguments.items())


class Collector(DryLauncher):
    """Keeps one launch for each binary, of those that are launched or captured."""

    def __init__(self, device="meta"):
        super().__init__()
        self.device, self.launches, self._seen = torch.device(device), {}, set()

    def execute(self, work):
        if isinstance(work, Launch) and (traits := _traits(work)) not in self._seen:
            self._seen.add(traits)
            self.launches.setdefault(specialise(work, 90), work)

    def capture(self, step):
        for work in self.record(step):
            self.execute(work)
        return lambda: None


class LoneRank:
    """Rank 0 of a group whose collectives only copy."""

    rank = 0

    def __init__(self, size):
        self.size = size

    def all_gather(self, parts, part):
        parts.view(self.size, *part.shape).copy_(part)

    def all_to_all(self, received, sent):
        received.copy_(sent.view(received.shape))

    def all_reduce(self, part):
        part.mul_(self.size)

    def barrier(self):
        pass

    def await_step(self):
        pass

    def fail(self, message):
        raise RuntimeError(message)

    def send(self, kind, *parts):
        pass


def blank_peers(backend, hidden, ranks):
    memory = backend.zeros((PeerBuffers.nbytes(peer_rows(hidden, ranks), hidden),), torch.uint8)
    return PeerBuffers(0, memory, backend.zeros((ranks,), torch.int64), torch.zeros(1, dtype=torch.int32))


def blank_model(config, backend, ranks=1, int8=False):
    """One layer of each kind, which launches all that the others would."""
    config = config.rounded("int8", "int8") if int8 else config
    config = replace(config, layer_specs=tuple(dict.fromkeys(config.layer_specs)))
    shapes = config.shapes(ranks)

    def gain(size=config.hidden):
        return backend.zeros((size,), torch.float32)

    def weight(shape, biased=False):
        matrix = backend.zeros((shape.weight_rows, shape.inputs), torch.float32)
        if isinstance(shape, ExpertsShape):
            return backend.pack_experts(shape, [matrix] * shape.experts)
        return backend.pack(shape, matrix, gain(shape.weight_rows) if biased else None)

    def layer(spec, shapes):
        matrices = {name: weight(shapes[name], each.biased) for name, each in spec.matrices(ranks).items()}
        return LayerWeights(spec, matrices, {name: gain(size) for name, size in spec.norms().items()})

    head, layers = weight(shapes.head), tuple(map(layer, config.layer_specs, shapes.per_layer))
    weights = ModelWeights(config, shapes, head, layers, gain(), head)
    rope = backend.zeros((config.context, config.head_dim), torch.float32)
    group = (LoneRank(ranks), blank_peers(backend, config.hidden, ranks)) if ranks > 1 else ()
    return LoadedModel(backend, weights, dict.fromkeys(config.parts, rope), config.vocabulary, *group)


def _spec(config, capacity, deterministic, policy):
    numerics, model = Numerics("triton", config.dtype, config.dtype, deterministic), ModelSource("blank")
    return EngineSpec(model, model, Placement("gpu", draft="gpu"), numerics, policy, capacity)


def dry_target(config, launcher, capacity, ranks=1, deterministic=True, policy=FIXED):
    spec = _spec(config, capacity, deterministic, policy)
    loaded = blank_model(config, TritonBackend(spec.numerics, launcher), ranks)
    with patch.multiple(target, open_device=lambda *_: loaded.backend, load_model=lambda *_: loaded):
        return target.TargetRunner(spec, Device(), Options(), loaded.group)


def dry_draft(config, launcher, capacity, int8=False, deterministic=False, policy=FIXED):
    spec = _spec(config, capacity, deterministic, policy)
    return LocalDraft(
        blank_model(config, TritonBackend(spec.numerics, launcher), int8=int8), spec, TimelineRecorder()
    )
