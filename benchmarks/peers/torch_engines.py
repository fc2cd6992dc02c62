"""vLLM and transformers, for a float target. Both decode far slower than llama.cpp, so briefly."""

import sys
from collections.abc import Callable, Sequence
from ctypes.util import find_library
from functools import partial
from pathlib import Path

from benchmarks.peers.comparisons import Comparison, Contender, Setting, Setup
from benchmarks.peers.installation import folder_of
from benchmarks.peers.runners import HUGE_PAGES, Runner, WorkerRunner
from benchmarks.peers.stages import Stage
from ssd_runtime.checkpoint.locate import read_config

_TORCH_TYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_SPARE_TOKENS = 256


def vllm(setup: Setup) -> list[Comparison]:
    zentorch = setup.installation.zentorch()
    start = partial(_start_vllm, setup, setup.installation.vllm_python(), zentorch)
    kernels: list[Setting] = [{"kernels": "zentorch"}] if zentorch else []
    stages = setup.stages.prefill, setup.stages.batch
    return _comparisons(setup, "vLLM", start, kernels, {"draft_length": 2}, stages)


def transformers(setup: Setup) -> list[Comparison]:
    """It is not timed on batches, where it pads the prompts and has half of vLLM's speed."""
    start, drafting = partial(_start_transformers, setup), {"draft_length": 4, "min_confidence": 0.4}
    return _comparisons(setup, "transformers", start, [], drafting, [setup.stages.prefill])


def _comparisons(
    setup: Setup,
    engine: str,
    start: Callable[[Setting], Runner],
    kernels: Sequence[Setting],
    drafting: Setting,
    prompt_stages: Sequence[Stage],
) -> list[Comparison]:
    """Without bf16 arithmetic, torch's 16-bit products cost a whole pass for each row.

    They then suit plain decoding alone, and fp32 does the rest.
    """
    stored, brief = read_config(setup.target).dtype, setup.stages.brief_decode
    one_row: Setting = {"weights": stored, "threads": setup.cpu.fast_cores}
    rows = one_row if "avx512_bf16" in setup.cpu.features else {**one_row, "weights": "fp32"}
    sweep = kernels, setup.other_threads
    plain = Contender(f"{engine}, plain", start, one_row, sweep, brief)
    reader = Contender(f"{engine}, for prompts", start, rows, sweep, setup.stages.brief_prefill)
    planned = [Comparison(plain.name, [plain], [brief]), Comparison(reader.name, [reader], prompt_stages)]
    if setup.draft:
        drafted = Contender(f"{engine}, with a draft", start, {**rows, **drafting}, sweep, brief, True)
        planned.append(Comparison(drafted.name, [drafted], [brief]))
    return planned


def _start_vllm(setup: Setup, python: Path, zentorch: Path | None, setting: Setting) -> Runner:
    draft, weights = setup.draft if "draft_length" in setting else None, str(setting["weights"])
    shapes = [read_config(model).shapes() for model in (setup.target, draft) if model]
    kv_bytes = sum(each.kv_bytes_per_token("fp32" if weights == "fp32" else "bf16") for each in shapes)
    stages = setup.stages.decode, setup.stages.prefill, setup.stages.batch
    # Eager, and with its cache's size given, it skips a warm-up that takes minutes on a small processor.
    arguments: dict[str, object] = {
        "model": folder_of(setup.target),
        "dtype": _TORCH_TYPES[weights],
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "max_model_len": max(each.context for each in stages),
        "max_num_seqs": setup.stages.batch.width,
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": kv_bytes * (max(e.width * e.context for e in stages) + _SPARE_TOKENS),
    }
    if draft:
        drafting = {"model": folder_of(draft), "num_speculative_tokens": setting["draft_length"]}
        arguments["speculative_config"] = {"method": "draft_model", **drafting}
    cores = ",".join(map(str, setup.cpu.cores[: int(setting["threads"])]))
    # The allocator, OpenMP library and binding that vLLM asks for, and sets up for its own workers.
    preloads = [find_library("tcmalloc_minimal"), *python.parents[1].glob("lib/libiomp5.so")]
    environment = {
        **HUGE_PAGES,
        "LD_PRELOAD": ":".join(str(library) for library in preloads if library),
        "OMP_NUM_THREADS": str(setting["threads"]),
        "KMP_AFFINITY": f"granularity=fine,explicit,proclist=[{cores}]",
        "KMP_BLOCKTIME": "5",
        "KMP_TPAUSE": "0",
        "PYTHONPATH": str(zentorch) if "kernels" in setting else "",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    log = setup.installation.log("-".join(["vllm", *map(str, setting.values())]))
    return WorkerRunner(str(python), "run_vllm", arguments, log, environment)


def _start_transformers(setup: Setup, setting: Setting) -> Runner:
    arguments = {
        **setting,
        "dtype": _TORCH_TYPES[str(setting["weights"])],
        "target": folder_of(setup.target),
        "draft": folder_of(setup.draft) if setup.draft and "draft_length" in setting else None,
    }
    log = setup.installation.log("-".join(["transformers", *map(str, setting.values())]))
    return WorkerRunner(sys.executable, "run_transformers", arguments, log, HUGE_PAGES)
