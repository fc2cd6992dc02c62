"""Every contender: how it starts, with which flags, and what its sweep may vary."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from ctypes.util import find_library
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.peers.installation import LLAMA_CPP_PYTHON, ROUNDED_FORMS, Installation, folder_of
from benchmarks.peers.prompts import PromptSet
from benchmarks.peers.runners import Child, Runner, ServerRunner, WorkerRunner
from ssd_runtime import InputError
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.hardware.machine import Cpu
from ssd_runtime.spec import ModelSource
from ssd_tune.measure.openai_client import RemoteServer

Setting = Mapping[str, str | int | float]
Choices = Mapping[str, Sequence[str | int | float]]
TUNED, PLAIN = "ssd-tune, tuned", "ssd-tune, AR"
_DRAFT_LENGTHS = (2, 4, 3)
_TORCH_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}
_TORCH_TYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[[Setting], Runner]
    choices: Choices = field(default_factory=dict)
    """What the sweep varies. It starts from each list's last value, the likeliest winner."""
    inherits: str | None = None
    """The contender whose best setting supplies the keys that `choices` lacks."""
    measures: Sequence[str] = ("decode", "prefill", "batch")
    """The stages that it is timed in. It is swept for the first."""


def ours(config: Path, installation: Installation, plain: bool) -> Contender:
    def start(setting: Setting) -> Runner:
        log = installation.log("ours-ar" if plain else "ours-tuned")
        return WorkerRunner(sys.executable, "run_ours", {"config": str(config), "plain": plain}, log, {})

    return Contender(PLAIN if plain else TUNED, start)


def at_url(server: RemoteServer) -> Contender:
    return Contender(f"{server.model} at {server.url}", lambda _: ServerRunner(server, "not reported"))


@dataclass(frozen=True)
class Peers:
    """Each public method installs one engine and returns its comparisons, plain before speculative."""

    installation: Installation
    target: ModelSource
    draft: ModelSource | None
    cpu: Cpu
    prompt_set: PromptSet

    def llama_cpp(self) -> list[list[Contender]]:
        """Returns llama.cpp's one comparison, in which each stage has its own best setting.

        A float target meets F16, and BF16 too where the processor multiplies it natively.
        """
        forms = ("f16", "bf16") if "avx512_bf16" in self.cpu.features else ("f16",)
        if self.target.quantize:
            forms = (ROUNDED_FORMS[self.target.quantize],)
        targets = {form: self.installation.gguf(self.target, form) for form in forms}
        drafts = {form: self.installation.gguf(self.draft, form) for form in ("q4_0", "q8_0") if self.draft}
        start = partial(self._start_llama, self.installation.llama_program("llama-server"), targets, drafts)
        first, attention = f"llama.cpp, {forms[0].upper()}", {"flash_attention": ("off", "on")}
        plain = {"target": forms[:1], "threads": self._threads, **attention}
        prefill = {"target": forms, **attention, "micro_batch": (128, 512)}
        batch = {"target": forms, **attention, "kv": ("split", "unified")}
        drafted = {
            "target": forms,
            "draft": tuple(drafts),
            "draft_threads": self._threads,
            "draft_length": _DRAFT_LENGTHS,
            "min_confidence": (0.6, 0.3, 0.0),
            "lookup_match": (3, 0),
        }
        lookup = {"lookup_match": (2, 4, 12, 3), "lookup_length": (8, 16, 4)}
        speculative = Contender("llama.cpp, with a draft", start, drafted, first, ("decode", "batch"))
        comparison = [
            Contender(first, start, plain, None, ("decode",)),
            *(
                Contender(f"llama.cpp, {form.upper()}", start, {"target": (form,)}, first, ("decode",))
                for form in forms[1:]
            ),
            Contender("llama.cpp, set for prefill", start, prefill, first, ("prefill",)),
            Contender("llama.cpp, set for batches", start, batch, first, ("batch",)),
            *([speculative] if drafts else []),
            Contender("llama.cpp, drafting by lookup", start, lookup, first, ("decode",)),
        ]
        return [comparison]

    def vllm(self) -> list[list[Contender]]:
        zentorch = self.installation.zentorch()
        start = partial(self._start_vllm, self.installation.vllm_python(), zentorch)
        kernels = ("stock", "zentorch") if zentorch else ("stock",)
        return self._torch_comparisons("vLLM", start, {"kernels": kernels}, "draft", {})

    def transformers(self) -> list[list[Contender]]:
        confidence = {"min_confidence": (0.0, 0.4)}
        return self._torch_comparisons("transformers", self._start_transformers, {}, "assisted", confidence)

    def _torch_comparisons(
        self, name: str, start: Callable[[Setting], Runner], plain: Choices, drafted: str, drafting: Choices
    ) -> list[list[Contender]]:
        """Returns a plain and a speculative comparison, apart because two fp32 copies may not fit in memory.

        Without native bf16, torch's 16-bit products cost a whole pass for each row. They then suit plain
        decoding alone, and fp32 does the rest.
        """
        stored = read_config(self.target).dtype
        main = stored if "avx512_bf16" in self.cpu.features else "fp32"
        first, decode = f"{name}, {main}", ("decode",)
        comparison = [
            Contender(first, start, {**plain, "dtype": (_TORCH_TYPES[main],), "threads": self._threads})
        ]
        if stored != main:
            narrow = {"dtype": (_TORCH_TYPES[stored],)}
            comparison.append(Contender(f"{name}, {stored}", start, narrow, first, decode))
        choices = {"draft_length": _DRAFT_LENGTHS, **drafting}
        speculative = [Contender(f"{first}, {drafted}", start, choices, first, decode)]
        return [comparison, speculative] if self.draft else [comparison]

    @property
    def _threads(self) -> list[int]:
        cores = self.cpu.fast_cores
        logical = [self.cpu.usable_cores] if self.cpu.usable_cores != cores else []
        return list(dict.fromkeys([max(1, cores // 2), *logical, cores]))

    def _start_llama(
        self, server: Path, targets: Mapping[str, Path], drafts: Mapping[str, Path], setting: Setting
    ) -> Runner:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        batch = self.prompt_set.sizes.batch
        flags: list[object] = [
            *("--model", targets[str(setting["target"])], "--threads", setting["threads"]),
            *("--parallel", batch, "--ctx-size", batch * self.prompt_set.context),
            *("--no-cache-prompt", "--cache-ram", 0, "--load-mode", "none"),
            *("--flash-attn", setting["flash_attention"], "--ubatch-size", setting.get("micro_batch", 512)),
            "--kv-unified" if setting.get("kv") == "unified" else "--no-kv-unified",
            *("--host", "127.0.0.1", "--port", port, "--offline"),
        ]
        # Its other kinds of lookup remember earlier requests, and these prompts are repeated.
        kinds = {"ngram-simple": setting.get("lookup_match"), "draft-simple": setting.get("draft_length")}
        flags += ["--spec-type", ",".join(kind for kind, used in kinds.items() if used) or "none"]
        if match := setting.get("lookup_match"):
            length = max(int(match), int(setting.get("lookup_length", 4)))  # it drops a shorter copy
            flags += ["--spec-ngram-simple-size-n", match, "--spec-ngram-simple-size-m", length]
        if "draft_length" in setting:
            flags += ["--spec-draft-model", drafts[str(setting["draft"])]]
            flags += ["--spec-draft-n-max", setting["draft_length"]]
            flags += ["--spec-draft-p-min", setting["min_confidence"]]
            flags += ["--spec-draft-threads", setting["draft_threads"]]
            flags += ["--spec-draft-threads-batch", setting["threads"]]
        about = subprocess.run([server, "--version"], capture_output=True, text=True, check=False)
        build = (about.stderr + about.stdout).partition("version: ")[2].partition("\n")[0]
        log = self.installation.log("-".join(["llama.cpp", *map(str, setting.values())]))
        huge_pages = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # which mapped weights would not get
        child = Child([str(server), *map(str, flags)], log, huge_pages, piped=False)
        try:
            while child.process.poll() is None:
                try:
                    remote = RemoteServer(f"http://127.0.0.1:{port}", extra={"repeat_penalty": 1.0})
                    return ServerRunner(
                        remote, f"llama.cpp {build} from llama-cpp-python {LLAMA_CPP_PYTHON}", child
                    )
                except InputError:  # still loading
                    time.sleep(0.2)
            raise child.failure()
        except BaseException:
            child.signal_all("kill")
            raise

    def _start_vllm(self, python: Path, zentorch: Path | None, setting: Setting) -> Runner:
        kv_type = "fp32" if setting["dtype"] == "float32" else "bf16"
        shapes = [read_config(model).shapes() for model in (self.target, self.draft) if model]
        kv_bytes = sum(each.kv_bytes_per_token(kv_type) for each in shapes)
        # Eager, and with its cache's size given, it skips a warm-up that takes minutes on a small processor.
        arguments: dict[str, object] = {
            "model": folder_of(self.target),
            "dtype": setting["dtype"],
            "enforce_eager": True,
            "enable_prefix_caching": False,
            "max_model_len": self.prompt_set.context,
            "max_num_seqs": self.prompt_set.sizes.batch,
            "max_num_batched_tokens": 2048,
            "kv_cache_memory_bytes": kv_bytes * self.prompt_set.cached_tokens,
        }
        if self.draft and "draft_length" in setting:
            draft = {"model": folder_of(self.draft), "num_speculative_tokens": setting["draft_length"]}
            arguments["speculative_config"] = {"method": "draft_model", **draft}
        cores = ",".join(map(str, self.cpu.cores[: int(setting["threads"])]))
        # The allocator, OpenMP library and binding that vLLM asks for, and sets up for its own workers.
        preloads = [find_library("tcmalloc_minimal"), *python.parents[1].glob("lib/libiomp5.so")]
        environment = {
            **_TORCH_HUGE_PAGES,
            "LD_PRELOAD": ":".join(str(library) for library in preloads if library),
            "OMP_NUM_THREADS": str(setting["threads"]),
            "KMP_AFFINITY": f"granularity=fine,explicit,proclist=[{cores}]",
            "KMP_BLOCKTIME": "5",
            "KMP_TPAUSE": "0",
            "PYTHONPATH": str(zentorch) if setting["kernels"] == "zentorch" else "",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
        }
        log = self.installation.log("vllm-draft" if "draft_length" in setting else "vllm")
        return WorkerRunner(str(python), "run_vllm", arguments, log, environment)

    def _start_transformers(self, setting: Setting) -> Runner:
        assisted = "draft_length" in setting
        models = {
            "target": folder_of(self.target),
            "draft": folder_of(self.draft) if self.draft and assisted else None,
        }
        log = self.installation.log("transformers-assisted" if assisted else "transformers")
        return WorkerRunner(sys.executable, "run_transformers", {**setting, **models}, log, _TORCH_HUGE_PAGES)
