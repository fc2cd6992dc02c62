"""From the start of a process to its first token. Run as a module, this file is that process."""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from types import FrameType

from benchmarks.findings import Finding
from ssd_runtime import EngineError, SamplingParams

_PROMPT = "Why is the sky blue?"
_TARGET_SECONDS = 15


def first_token(config: Path) -> list[Finding]:
    """Starts an engine twice: to warm the caches and count compiles and captures, and then to time it."""
    counted, timed = (_run(config, how) for how in ("count", "time"))
    late = counted["request"]
    return [
        Finding(
            "First token from process start",
            f"{timed['first token']:.1f} s, of which {timed['loaded']:.1f} s to import and load",
            f"{_TARGET_SECONDS} s",
            timed["first token"] <= _TARGET_SECONDS,
        ),
        Finding(
            "Steps captured, programs run and libraries opened in the engine's process",
            f"{counted['load']:.0f} while loading, {late:.0f} during requests",
            "none during requests",
            late == 0 and counted["load"] > 0,
        ),
    ]


def _run(config: Path, how: str) -> dict[str, float]:
    command = [sys.executable, "-m", __name__, how, str(config), str(time.time())]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        raise EngineError("The engine did not load.")
    return dict(json.loads(result.stdout))


def _time(config: str, started: float) -> dict[str, float]:
    from ssd_runtime import Engine

    with Engine.from_config(config) as engine:
        loaded = time.time() - started
        next(engine.stream(_PROMPT, SamplingParams(max_tokens=1)))
        return {"loaded": loaded, "first token": time.time() - started}


def _count(config: str) -> dict[str, float]:
    import threading

    from ssd_runtime import Engine

    counts, phase = Counter(load=0, request=0), "load"

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code.co_name == "capture":
            counts[phase] += 1

    def on_event(event: str, arguments: object) -> None:
        if event in ("subprocess.Popen", "ctypes.dlopen"):
            counts[phase] += 1

    sys.addaudithook(on_event)
    threading.settrace(on_call)
    with Engine.from_config(config) as engine:
        phase = "request"
        engine.generate([_PROMPT], SamplingParams(max_tokens=8, temperature=0))
        prompts = [f"{number}. {_PROMPT}" for number in range(engine.spec.capacity.max_batch)]
        engine.generate(prompts, SamplingParams(max_tokens=12, top_p=0.9, presence_penalty=0.5, logprobs=2))
        return dict(counts)


if __name__ == "__main__":
    _, how, config, started = sys.argv
    print(json.dumps(_count(config) if how == "count" else _time(config, float(started))))
