"""The process that holds one site's engine, so that a crash, a hang or a lack of memory ends only it."""

import math
from dataclasses import replace
from typing import Any

import torch

from ssd_kernels.reference import noise
from ssd_runtime.engine import Engine
from ssd_runtime.placement import Binding
from ssd_runtime.policy import Policy
from ssd_runtime.sampling_params import MAX_LOGPROBS
from ssd_runtime.spec import EngineSpec, Options, Tiles
from ssd_runtime.speculation.draft_model.tracer import DraftTracer
from ssd_runtime.workers.link import Link
from ssd_runtime.workers.messages import from_json, to_json
from ssd_runtime.workers.process import worker_main
from ssd_tune.measure import Load, run_load
from ssd_tune.search.rig import TileJob


class Jobs:
    """Each public method is a job. Arguments and results are JSON values."""

    engine: Engine

    def tiles(self, job: Any) -> Any:
        from ssd_tune.search.site_tiles import tune_site_tiles  # Optuna is slow to import

        return tune_site_tiles(from_json(TileJob, job))

    def load(self, spec: Any, binding: Any, options: Any) -> str:
        self.engine = Engine(
            from_json(EngineSpec, spec),
            binding=from_json(Binding, binding),
            options=from_json(Options, options),
        )
        return self.engine.backend_name

    def configure(self, policy: Any, tiles: Any) -> None:
        self.engine.reconfigure(from_json(Policy, policy), from_json(Tiles, tiles))

    def run(self, load: Any) -> dict[str, Any]:
        sample = run_load(self.engine, from_json(Load, load))
        status = self.engine.status()
        return {"sample": sample, "draft_died": status.draft == "restarting" or status.draft_restarts > 0}

    def timeline(self, load: Any) -> Any:
        with self.engine.timeline() as spans:
            run_load(self.engine, from_json(Load, load))
        return spans

    def trace(self, spec: Any, binding: Any, options: Any, load: Any, answers: list[list[int]]) -> Any:
        devices, asked, outputs = from_json(Binding, binding), from_json(Load, load), []
        device = devices.draft or devices.ranks[0]
        with DraftTracer(from_json(EngineSpec, spec), device, from_json(Options, options)) as tracer:
            for index, (prompt, answer) in enumerate(zip(asked.prompts, answers, strict=True)):
                found = tracer.trace(prompt, answer, asked.params(index))
                if found.ranks:
                    outputs.append(found)
        return outputs

    def margin(self, load: Any, index: int, common: list[int], rivals: list[int]) -> float:
        asked = from_json(Load, load)
        prompt, params = [*asked.prompts[index], *common], asked.params(index)
        (output,) = self.engine.generate([prompt], replace(params, max_tokens=1, logprobs=MAX_LOGPROBS))
        logprobs = {
            token: logprob
            for each in output.logprobs or ()
            for token, logprob in (*each.top, (each.token_id, each.logprob))
        }
        if not set(rivals) <= logprobs.keys():
            return math.inf
        scores = torch.tensor([logprobs[token] for token in rivals])
        if asked.temperature:
            high, low = divmod((params.seed or 0) % 2**64, 2**32)
            words = noise.random_words(low, high, len(prompt), noise.SHARED_STREAM, torch.tensor(rivals))
            scores += asked.temperature * noise.gumbels(words)
        return float(scores.max() - scores.min())


def serve(link: Link, jobs: Jobs | None = None) -> None:
    jobs = jobs or Jobs()
    while True:
        name, arguments = link.receive().json()
        link.send_json(0, to_json(getattr(jobs, name)(**arguments)))


if __name__ == "__main__":
    worker_main(serve)
