"""Reads one rank's slice of a model, one fused matrix at a time, and packs it for the back end."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.cpu.memory import small_page_zeros
from ssd_kernels.errors import allocating
from ssd_kernels.numerics import BYTES
from ssd_kernels.operands import TORCH_TYPES, Weight
from ssd_kernels.quantized import VALUE_TYPES, Quantized
from ssd_kernels.tiles import ExpertsShape, LinearShape
from ssd_runtime.checkpoint.files import model_files
from ssd_runtime.checkpoint.locate import fetch, read_config
from ssd_runtime.checkpoint.random_tensors import RandomTensors
from ssd_runtime.checkpoint.shards import read_headers
from ssd_runtime.checkpoint.tensors import CheckpointTensors
from ssd_runtime.checkpoint.torch_threads import serial_torch
from ssd_runtime.errors import InputError
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.layers.part import Matrix
from ssd_runtime.models.tensor_names import EMBEDDING, FINAL_NORM, HEAD, layer_prefix
from ssd_runtime.models.weights import LayerWeights, ModelWeights
from ssd_runtime.spec import ModelSource


def check_ranks(name: str, config: ModelConfig, ranks: int) -> None:
    if not config.splits_over(ranks):
        fitting = [str(count) for count in range(1, min(config.heads, 256) + 1) if config.splits_over(count)]
        widths = " and ".join(dict.fromkeys(str(spec.mlp.width) for spec in config.layer_specs))
        cause = f": {problem}" if (problem := config.cut_problem(ranks)) else ""
        raise InputError(
            f"The model {name} ({config.heads} heads, {config.kv_heads} KV heads, MLP width {widths}) "
            f"cannot be split over {ranks} ranks{cause}. "
            f"Choose from: {', '.join(fitting)}."
        )


def load_weights(source: ModelSource, backend: Backend, rank: int = 0, ranks: int = 1) -> ModelWeights:
    weights, layers = load_lazily(source, backend, rank, ranks)
    return replace(weights, layers=tuple(layers))


def load_lazily(
    source: ModelSource, backend: Backend, rank: int = 0, ranks: int = 1
) -> tuple[ModelWeights, Iterator[LayerWeights]]:
    """Returns the weights without their layers, and an iterator that loads each layer as it is asked for."""
    check_ranks(source.name, read_config(source), ranks)
    tensors: CheckpointTensors | RandomTensors
    if source.weights == "random":
        tensors = RandomTensors(read_config(source))
    else:
        fetch(source)  # first, because the stored type decides the config's
        tensors = CheckpointTensors(
            source.name, read_config(source), read_headers(model_files(source)), backend
        )
    with allocating(), serial_torch(backend):  # the shapes have been checked, so only memory can run out
        loader = _RankLoader(tensors, backend, rank, ranks)
        return loader.without_layers(), loader.layers()


class _RankLoader:
    def __init__(
        self, tensors: CheckpointTensors | RandomTensors, backend: Backend, rank: int, ranks: int
    ) -> None:
        self._tensors, self._backend, self._rank, self._ranks = tensors, backend, rank, ranks
        self._config = tensors.config
        self._shapes = tensors.config.shapes(ranks)
        # Every layer passes through this one buffer: fresh ones would cost page faults and fragment the heap.
        shapes = (shape for layer in set(self._shapes.per_layer) for shape in layer)
        largest = max((each.expert if isinstance(each, ExpertsShape) else each).nbytes for each in shapes)
        self._staging = torch.empty(largest, dtype=torch.uint8, device="cpu")

    def without_layers(self) -> ModelWeights:
        # The largest matrices come first, while their temporary copies cannot raise the peak.
        embedding = self._vocabulary(EMBEDDING, self._shapes.embedding)
        head = embedding if self._config.tied_embeddings else self._vocabulary(HEAD, self._shapes.head)
        final_norm = self._norm_weight(FINAL_NORM, self._config.hidden).mul_(self._config.logit_scale)
        return ModelWeights(self._config, self._shapes, embedding, (), final_norm, head)

    def layers(self) -> Iterator[LayerWeights]:
        return map(serial_torch(self._backend)(self._layer), range(self._config.layers))

    @allocating()
    def _layer(self, index: int) -> LayerWeights:
        spec = self._config.layer_specs[index]
        shapes = self._shapes.per_layer[index]
        prefix = layer_prefix(index)
        matrices = {
            name: self._packed(replace(each, shape=shapes[name]), prefix)
            for name, each in spec.matrices(self._ranks).items()
        }
        norms = {
            name: self._norm_weight(f"{prefix}{name}.weight", size) for name, size in spec.norms().items()
        }
        return LayerWeights(spec, matrices, norms)

    def _packed(self, matrix: Matrix, prefix: str) -> Weight:
        if isinstance(matrix.shape, ExpertsShape):
            return self._backend.pack_experts(matrix.shape, map(self._read, matrix.stored(prefix)))
        (matrix,) = matrix.stored(prefix)
        bias = None
        if matrix.biased and (matrix.split != "inputs" or self._rank == 0):  # the ranks' results are summed
            bias = torch.cat([self._vector(f"{name}.bias", rows) for name, rows in self._shares(matrix)])
            bias = bias[list(matrix.order) or slice(None)]
        return self._backend.pack(matrix.shape, self._read(matrix), bias)

    def _read(self, matrix: Matrix) -> Tensor | Quantized:
        """Returns this rank's share of a matrix, which is valid until the next is read."""
        held, filled, inputs = _matrix(matrix.shape, self._staging), 0, matrix.shape.inputs
        first = self._rank * inputs if matrix.split == "inputs" else 0
        importance = self._tensors.importance(matrix, range(first, first + inputs))
        for name, rows in self._shares(matrix):
            self._tensors.read(
                f"{name}.weight", held[filled : filled + len(rows)], rows.start, first, importance
            )
            filled += len(rows)
        return held[torch.tensor(matrix.order, device="cpu")] if matrix.order else held

    def _shares(self, matrix: Matrix) -> list[tuple[str, range]]:
        place = (self._rank, self._ranks) if matrix.split == "outputs" else ()
        return [(block.module, block.share(*place)) for block in matrix.blocks]

    def _vocabulary(self, name: str, shape: LinearShape) -> Weight:
        first = self._rank * shape.outputs
        held = max(0, min(shape.outputs, self._config.vocabulary - first))
        # Not from the heap, which would keep this memory once it is freed.
        matrix = _matrix(shape, small_page_zeros([shape.nbytes], torch.uint8))
        if held:
            self._tensors.read(name, matrix[:held], first)
        return self._backend.pack(shape, matrix)

    def _norm_weight(self, name: str, size: int) -> Tensor:
        weight = self._vector(name, range(size)) + self._config.norm_offset
        return self._backend.zeros([size], torch.float32).copy_(weight)

    def _vector(self, name: str, rows: range) -> Tensor:
        vector = torch.empty(len(rows), dtype=torch.float32, device="cpu")
        self._tensors.read(name, vector, rows.start)
        return vector


def _matrix(shape: LinearShape, room: Tensor) -> Tensor | Quantized:
    """Lays out a matrix in `room`, which is bytes."""
    form, rows = shape.quantization, shape.weight_rows
    if form is None:
        return room[: shape.nbytes].view(TORCH_TYPES[shape.format]).view(rows, -1)
    groups = rows * form.groups(shape.inputs)
    sizes = [groups * BYTES[form.scales], groups * form.zeros, rows * form.value_bytes(shape.inputs)]
    scales, zeros, values = room[: shape.nbytes].split(sizes)  # the scales first, to align them
    return Quantized(
        form,
        shape.inputs,
        values.view(VALUE_TYPES[form.values]).view(rows, -1),
        scales.view(TORCH_TYPES[form.scales]).view(rows, -1),
        zeros.view(rows, -1) if form.zeros else None,
    )
