"""llama.cpp's server, with a setting of its own for each stage.

Some settings are not swept, because they lost or tied on every target that was tried: a draft in Q4_0 or on
fewer threads, four drafted tokens, lookup beside a draft, a draft at batch 8, smaller micro-batches, a KV
cache for each slot, and prefill without flash attention.
"""

import socket
import subprocess
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from benchmarks.peers.comparisons import Comparison, Contender, Setting, Setup
from benchmarks.peers.installation import LLAMA_CPP_PYTHON, ROUNDED_FORMS
from benchmarks.peers.runners import HUGE_PAGES, Child, Runner, ServerRunner
from benchmarks.peers.stages import Stage
from ssd_runtime import InputError
from ssd_tune.measure.openai_client import RemoteServer

_DRAFT_FORM = "q8_0"
_LENGTHS = ({"draft_length": 2}, {"draft_length": 5})
_STOPPING = tuple({"draft_length": length, "min_confidence": 0.6} for length in (3, 7))
_LOOKUP = {"lookup_match": 4, "lookup_length": 8}


def comparisons(setup: Setup) -> list[Comparison]:
    """Builds the server and converts the models. A float target is tried in both 16-bit forms."""
    installation, stages, rounding = setup.installation, setup.stages, setup.target.quantize
    forms = (ROUNDED_FORMS[rounding],) if rounding else ("f16", "bf16")
    files = {form: installation.gguf(setup.target, form) for form in forms}
    if setup.draft:
        files["draft"] = installation.gguf(setup.draft, _DRAFT_FORM)
    start = partial(_start, setup, installation.llama_program("llama-server"), files)
    usual: Setting = {"weights": forms[0], "threads": setup.cpu.fast_cores}
    weights: list[Setting] = [{"weights": form} for form in forms[1:]]
    weights += [{"repack": "off"}] if rounding == "int4" else []  # on x86 it repacks none of the other forms
    common = (weights, setup.other_threads)

    decode, brief = partial(start, stages.decode), stages.brief_decode
    decoders = [Contender("llama.cpp, plain", decode, usual, (*common, [{"flash_attention": "off"}]), brief)]
    if setup.draft:
        drafting, sweep = {**usual, "draft": _DRAFT_FORM, "draft_length": 3}, (*common, _LENGTHS, _STOPPING)
        decoders.append(
            Contender("llama.cpp, with a draft", decode, drafting, sweep, stages.draft_sweep, True)
        )
    if rounding or not setup.draft:  # in 16 bits, a draft gains several times as much
        decoders.append(Contender("llama.cpp, with lookup", decode, {**usual, **_LOOKUP}, speculates=True))
    planned = [Comparison("llama.cpp's decode", decoders, [stages.decode])]
    for stage in (stages.prefill, stages.batch):
        reader = Contender(
            "llama.cpp, for prompts", partial(start, stage), usual, common, stages.brief_prefill
        )
        planned.append(Comparison(f"llama.cpp's {stage.kind}", [reader], [stage]))
    return planned


def _flags(files: Mapping[str, Path], stage: Stage, setting: Setting) -> list[object]:
    flags: list[object] = [
        *("--model", files[str(setting["weights"])], "--threads", setting["threads"]),
        *("--load-mode", "none"),  # mapped weights would not get huge pages
        *("--parallel", stage.width, "--ctx-size", stage.width * stage.context, "--kv-unified"),
        *("--no-cache-prompt", "--cache-ram", 0, "--flash-attn", setting.get("flash_attention", "on")),
        "--no-repack" if setting.get("repack") == "off" else "--repack",
    ]
    if "draft" in setting:
        flags += ["--spec-type", "draft-simple", "--spec-draft-model", files["draft"]]
        flags += ["--spec-draft-n-max", setting["draft_length"]]
        flags += ["--spec-draft-p-min", setting.get("min_confidence", 0)]
    elif "lookup_match" in setting:
        # Its other kinds of lookup remember earlier requests.
        flags += ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", setting["lookup_match"]]
        flags += ["--spec-ngram-simple-size-m", setting["lookup_length"]]
    return flags


def _start(setup: Setup, server: Path, files: Mapping[str, Path], stage: Stage, setting: Setting) -> Runner:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [*_flags(files, stage, setting), "--host", "127.0.0.1", "--port", port, "--offline"]
    about = subprocess.run([server, "--version"], capture_output=True, text=True, check=False)
    build = (about.stderr + about.stdout).partition("version: ")[2].partition("\n")[0]
    version = f"llama.cpp {build} from llama-cpp-python {LLAMA_CPP_PYTHON}"
    log = setup.installation.log("-".join(["llama.cpp", stage.kind, *map(str, setting.values())]))
    child = Child([str(server), *map(str, flags)], log, HUGE_PAGES, piped=False)
    try:
        while child.process.poll() is None:
            try:
                remote = RemoteServer(f"http://127.0.0.1:{port}", extra={"repeat_penalty": 1.0})
                return ServerRunner(remote, version, child)
            except InputError:  # still loading
                time.sleep(0.2)
        raise child.failure()
    except BaseException:
        child.signal_all("kill")
        raise
