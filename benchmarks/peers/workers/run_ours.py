"""Our engine from a frozen file, with its prefix cache off: as tuned, or AR on all the same cores."""

from dataclasses import replace
from importlib.metadata import version
from queue import SimpleQueue
from typing import Any

from benchmarks.peers.workers.protocol import Generate, Trace, answer_requests
from ssd_runtime import Delta, Engine, EngineError, SamplingParams
from ssd_runtime.frozen import open_config
from ssd_runtime.hardware.binding import assign
from ssd_runtime.spec import Options
from ssd_tune.compare.baselines import baseline_spec


def load(settings: dict[str, Any]) -> tuple[Generate, str]:
    opened = open_config(settings["config"])
    spec, binding = opened.spec, opened.binding
    if settings["plain"]:
        plain = baseline_spec(opened, "ar", None, ())
        cores = max(plain.placement.target_cores, spec.placement.cores // plain.placement.ranks)
        spec = replace(plain, placement=replace(plain.placement, target_cores=cores))
        binding = assign(spec.placement).binding
    # With no binding of its own, it would run unpinned beside our other engine, which only waits.
    engine = Engine(spec, binding=binding, options=Options(prefix_cache=False))

    def generate(prompts: list[list[int]], max_tokens: int) -> list[Trace]:
        traces = [Trace() for _ in prompts]
        ends: SimpleQueue[EngineError | None] = SimpleQueue()

        def deliver(index: int, event: Delta | EngineError) -> None:
            if isinstance(event, EngineError):
                ends.put(event)
                return
            traces[index].mark(len(event.token_ids))
            if event.output:
                traces[index].text = event.output.text
                ends.put(None)

        engine.submit(prompts, SamplingParams(max_tokens=max_tokens, temperature=0), deliver)
        for _ in prompts:
            if error := ends.get():
                raise error
        return traces

    return generate, f"ssd-tune {version('ssd-tune')}"


if __name__ == "__main__":
    answer_requests(load)
