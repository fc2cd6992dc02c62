"""The device, types and models that a self-test covers."""

import json
import re
from dataclasses import dataclass, replace

import torch

from ssd_kernels.backend import Backend
from ssd_kernels.formats import ROUNDED
from ssd_kernels.numerics import Numerics, WeightFormat
from ssd_kernels.profiling import QUANTISED_FORMATS
from ssd_kernels.registry import open_backend
from ssd_kernels.tiles import ExpertsShape
from ssd_runtime.errors import InputError
from ssd_runtime.hardware.host import probe_cpu
from ssd_runtime.models.forward import Model
from ssd_runtime.models.kv_cache import KVCache
from ssd_runtime.placement import Binding, Device, Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Capacity, EngineSpec, ModelSource
from ssd_runtime.steps.loading import load_model

CAPACITY = Capacity(max_batch=4, max_context=1024, kv_pages=256, page_size=16, prefill_chunk=128)
MOST_ROWS = 160
_PROCESS_BYTES = 4 << 30  # a CUDA context, the small model and its logits


@dataclass(frozen=True)
class Scope:
    device: str
    numerics: Numerics
    """For the models. The kernels are checked under `other_numerics` too."""
    other_numerics: tuple[Numerics, ...]
    small: ModelSource
    """The model that is checked for equal bits and tokens."""
    experts: ModelSource
    windowed: ModelSource
    """These two are checked in the same way."""
    wide: ModelSource
    """For two ranks. Its layers are thin, so that reductions take much of a step."""
    timed_target: ModelSource
    timed_draft: ModelSource
    timed_experts: tuple[ExpertsShape, ...]
    """The gate and up products of some layers."""
    search_seconds: int
    tile_rows: tuple[int, ...]
    """The row counts at which tiles are compared. The last is more than the tallest tile holds."""
    formats: tuple[WeightFormat, ...]
    """The quantised formats that are checked and timed at a model's shapes."""

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def cold_bytes(self) -> int | None:
        """The bytes that a timing cycles through. The CPU's run only exercises the code, so it is small."""
        return None if self.on_gpu else 1 << 20

    def require_device(self) -> None:
        if self.on_gpu and torch.device(self.device).index >= (count := torch.cuda.device_count()):
            raise InputError(
                f"There is no {self.device}: torch {torch.__version__} sees {count} CUDA devices. Check the "
                "driver, CUDA_VISIBLE_DEVICES and that torch is a CUDA build. "
                "device=cpu tests the cpu back end.",
                "device",
            )

    def second_device(self) -> str | None:
        if not self.on_gpu:
            return self.device
        count = torch.cuda.device_count()
        return f"cuda:{(torch.device(self.device).index + 1) % count}" if count > 1 else None

    def most_processes(self) -> int:
        """Returns how many stage processes the cores and the GPU's memory take at once."""
        cores = len(probe_cpu().cores)
        if not self.on_gpu:
            return cores
        memory: int = torch.cuda.get_device_properties(self.device).total_memory
        return max(1, min(cores, memory // _PROCESS_BYTES))

    def open(self, *, deterministic: bool = True, fast_paths: bool = True) -> Backend:
        numerics = replace(self.numerics, deterministic=deterministic)
        return open_backend(numerics, self.device, fast_paths=fast_paths)

    def small_model(self, backend: Backend) -> Model:
        """Loads the small model in this process, so that single passes can be compared."""
        loaded = load_model(self.small, backend, CAPACITY)
        cache = KVCache(backend, loaded.weights.shapes, CAPACITY.kv_slots)
        return Model(loaded, cache, {}, MOST_ROWS, MOST_ROWS)

    def spec(self, target: ModelSource, draft: ModelSource, strategy: Strategy) -> EngineSpec:
        placement = Placement("gpu", draft="gpu") if self.on_gpu else Placement(draft="cpu", draft_cores=1)
        return EngineSpec(target, draft, placement, self.numerics, Policy.always(strategy), CAPACITY)

    @property
    def binding(self) -> Binding:
        """The one device, for the target and the draft worker alike. It is slow, but all of SSD runs."""
        return Binding((Device(self.device),), Device(self.device))


def differing_bits(found: torch.Tensor, expected: torch.Tensor) -> int:
    """Returns how many values are not exactly equal. A NaN counts as different."""
    return int(torch.ne(found, expected).sum())


def random_model(
    name: str,
    layers: int,
    hidden: int,
    inner: int,
    heads: int,
    kv_heads: int,
    vocabulary: int,
    **more: object,
) -> ModelSource:
    config = {
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "eos_token_id": 0,
    }
    return ModelSource(f"selftest/{name}", weights="random", config_json=json.dumps(config | more))


def _experts(hidden: int, width: int, heads: int, count: int, active: int) -> ModelSource:
    return random_model(
        "experts", 2, hidden, width, heads, 2, 512, model_type="qwen3_moe", moe_intermediate_size=width,
        num_experts=count, num_experts_per_tok=active, norm_topk_prob=True,
    )  # fmt: skip


def _windowed(hidden: int, heads: int, head_dim: int, window: int) -> ModelSource:
    return random_model(
        "windowed", 2, hidden, hidden, heads, 2, 512, model_type="gemma3_text", head_dim=head_dim,
        sliding_window=window, sliding_window_pattern=2,
    )  # fmt: skip


def scope_for(device: str) -> Scope:
    if device == "cpu":
        small = random_model("small", 2, 64, 128, 4, 2, 500)
        draft = random_model("draft", 1, 64, 128, 4, 2, 500)
        return Scope(
            device,
            Numerics("cpu", "fp32", "bf16"),
            (),
            small=small,
            experts=_experts(64, 64, 4, count=6, active=2),
            windowed=_windowed(64, 4, head_dim=16, window=7),
            wide=small,
            timed_target=small,
            timed_draft=draft,
            timed_experts=(ExpertsShape(64, 64, "bf16", gated=True, experts=6, active=2),),
            search_seconds=10,
            tile_rows=(1, 5, 13),
            formats=(ROUNDED["int4"],),
        )
    named = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", device)
    if named is None:
        raise InputError(f'The device must be "cuda:N" or "cpu", not {device!r}.', "device")
    return Scope(
        f"cuda:{int(named[1] or 0)}",
        Numerics("triton", "bf16", "bf16"),
        (Numerics("triton", "fp16", "fp16"), Numerics("triton", "fp32", "fp32")),
        small=random_model("small", 4, 2048, 5632, 16, 4, 151_936),
        experts=_experts(2048, 512, 16, count=24, active=4),
        windowed=_windowed(2560, 4, head_dim=256, window=100),
        wide=random_model("wide", 16, 8192, 512, 8, 2, 2048, head_dim=128),
        timed_target=random_model("8B", 32, 4096, 14336, 32, 8, 128_256),
        timed_draft=random_model("1B", 16, 2048, 8192, 32, 8, 128_256),
        timed_experts=(  # Qwen3-30B-A3B whole and on 8 GPUs, and Mixtral on 4
            ExpertsShape(2048, 768, "bf16", gated=True, experts=128, active=8),
            ExpertsShape(2048, 96, "bf16", gated=True, experts=128, active=8),
            ExpertsShape(4096, 3584, "bf16", gated=True, experts=8, active=2),
        ),
        search_seconds=100,
        tile_rows=(1, 17, 130),
        formats=QUANTISED_FORMATS,
    )
