"""The peak resident memory of a fresh process that loads a rounded target and fills its KV pool."""

import json
import multiprocessing
import re
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.findings import Finding
from benchmarks.tables import print_table
from ssd_kernels.formats import Rounding
from ssd_runtime import Engine, SamplingParams
from ssd_runtime.checkpoint.locate import fetch, read_config
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.spec import ModelSource

_MOST_OVER_WEIGHTS = 1.3
_BATCH, _CONTEXT, _ANSWER = 8, 64, 8
_TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "vocab_size": _BATCH * _CONTEXT,
    "max_position_embeddings": _CONTEXT,
    "torch_dtype": "bfloat16",
}


@dataclass(frozen=True)
class Usage:
    peak: int
    weights: int
    pool: int
    load_seconds: float


def judge(rounding: Rounding, usage: Usage, own: int) -> Finding:
    most = _MOST_OVER_WEIGHTS * usage.weights + usage.pool + own
    times = (usage.peak - usage.pool - own) / usage.weights
    return Finding(
        f"Peak memory in {rounding}",
        f"{_megabytes(usage.peak)}: {times:.2f} × weights + pool + own",
        f"at most {_megabytes(most)}: {_MOST_OVER_WEIGHTS} ×",
        usage.peak <= most,
    )


def measure(target: ModelSource, roundings: Sequence[Rounding]) -> list[Finding]:
    """Prints a table, and returns the verdicts."""
    fetch(target)  # a download is no part of loading
    tiny, rows, found = ModelSource("tiny", weights="random", config_json=json.dumps(_TINY)), [], []
    for rounding in roundings:
        least, usage = (
            _in_fresh_process(replace(each, quantize=rounding), target) for each in (tiny, target)
        )
        own = least.peak - least.weights - least.pool
        sizes = map(_megabytes, (usage.peak, usage.weights, usage.pool, own))
        rows.append([rounding, *sizes, f"{usage.load_seconds:.1f} s"])
        found.append(judge(rounding, usage, own))
    about = (
        f"{Path(target.name).name} in a fresh process, loading included, with its whole KV pool in use. The "
        "process's own is the peak of the same engine and tokenizer on a tiny model."
    )
    header = ["", "Peak", "Packed weights", "KV pool", "The process's own", "Loading"]
    print(about, end="\n\n")
    print_table(header, rows)
    return found


def _in_fresh_process(model: ModelSource, tokenized: ModelSource) -> Usage:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_use, model, tokenized).result()


def _use(model: ModelSource, tokenized: ModelSource) -> Usage:
    started = time.perf_counter()
    if model != replace(tokenized, quantize=model.quantize):
        Tokenizer.find(tokenized)  # a tiny model has none of its own
    with Engine.from_models(model, max_batch=_BATCH, max_context=_CONTEXT) as engine:
        load_seconds = time.perf_counter() - started
        prompts = [list(range(n * _CONTEXT, (n + 1) * _CONTEXT - _ANSWER)) for n in range(_BATCH)]
        engine.generate(prompts, SamplingParams(max_tokens=_ANSWER, ignore_eos=True))
    # getrusage's peak would include the parent's, from before the exec.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    shapes = read_config(model).shapes()
    pool = _BATCH * _CONTEXT * shapes.kv_bytes_per_token(engine.spec.numerics.kv)
    return Usage(1024 * int(kibibytes), shapes.weight_bytes, pool, load_seconds)


def _megabytes(nbytes: float) -> str:
    return f"{nbytes / 1e6:,.0f} MB"
