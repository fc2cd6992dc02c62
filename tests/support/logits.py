"""The target's logits at every position of a text, from our steps and from transformers."""

from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from ssd_kernels.settings import pack_settings
from ssd_runtime.placement import Binding, Device, Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.ranks import start_ranks
from ssd_runtime.spec import Capacity, EngineSpec, ModelSource, Options
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.target import TargetRunner

WIDEST = Strategy("sd", 7)
CAPACITY = Capacity(max_batch=4, max_context=64, kv_pages=16, page_size=16, prefill_chunk=16)


@contextmanager
def target_runner(model, numerics, ranks=1, weights="checkpoint"):
    source, placement = ModelSource(str(model), weights=weights), Placement(ranks=ranks, draft="shared")
    spec = EngineSpec(source, source, placement, numerics, Policy.always(WIDEST), CAPACITY)
    with ExitStack() as resources:
        group = start_ranks(spec, Binding((Device(),) * ranks), Options()) if ranks > 1 else None
        if group:
            resources.callback(group.close)
        runner = TargetRunner(spec, Device(), Options(), group)
        resources.callback(runner.backend.close)
        yield runner


def segment(tokens, start, request=0):
    return Segment(tokens, start, range(4 * request, 4 * request + 4), pack_settings())


def our_logits(runner, tokens, width=8, requests=1):
    """In passes of `width` tokens (1, or up to 8), as the last of `requests` that run together."""
    rows, strategy = [], WIDEST if width > 1 else Strategy("ar")
    for start in range(0, len(tokens), width):
        piece = tokens[start : start + width]
        others = [segment([request + 1] * len(piece), start, request) for request in range(1, requests)]
        runner.verify([*others, segment(piece, start)], strategy, {})
        rows.append(runner.logits(requests - 1, range(len(piece))))
    return np.concatenate(rows)


def transformers_logits(folder, tokens, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().numpy()
