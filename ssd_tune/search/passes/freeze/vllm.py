"""The `vllm serve` command that comes nearest to a frozen config."""

import json
import shlex
from itertools import groupby

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.spec import EngineSpec, ModelSource


def vllm_obstacle(spec: EngineSpec) -> str | None:
    """Returns why vLLM cannot run this config, or None if it can."""
    if "ssd" in spec.policy.modes:
        return "it has no SSD"
    if spec.draft is None:
        return None
    ranks, draft, target = spec.placement.ranks, read_config(spec.draft), read_config(spec.target)
    if not draft.splits_over(ranks):
        return (
            f"it divides the draft among the target's {ranks} ranks, which the draft's {draft.heads} heads, "
            f"{draft.kv_heads} KV heads and {draft.intermediate} MLP units do not allow"
        )
    if draft.vocabulary != target.vocabulary:  # use_heterogeneous_vocab is gone from its later releases
        return f"it needs one vocab_size, and the models have {target.vocabulary} and {draft.vocabulary}"
    return None


def vllm_flags(spec: EngineSpec) -> str | None:
    """Returns the command, or None if there is an obstacle. Give the spec with its models pinned."""
    if vllm_obstacle(spec):
        return None
    words = ["vllm", "serve", spec.target.name]
    if spec.target.revision:
        words += ["--revision", spec.target.revision]
    words += ["--tensor-parallel-size", str(spec.placement.ranks)]
    words += ["--max-num-seqs", str(spec.capacity.max_batch)]
    words += ["--max-model-len", str(min(spec.capacity.max_context, read_config(spec.target).context))]
    words += ["--generation-config", "vllm"]  # it would apply the model's own sampling defaults
    if spec.draft and "sd" in spec.policy.modes:
        words += ["--speculative-config", json.dumps(_speculative_config(spec, spec.draft))]
    return shlex.join(words)


def _speculative_config(spec: EngineSpec, draft: ModelSource) -> dict[str, object]:
    schedule = []  # first batch size, last batch size, draft length
    sizes = range(1, spec.capacity.max_batch + 1)
    for length, group in groupby(sizes, lambda size: spec.policy.at(size).lookahead):
        batches = list(group)
        schedule.append((batches[0], batches[-1], length))
    config: dict[str, object] = {
        "method": "draft_model",
        "model": draft.name,
        "num_speculative_tokens": max(entry.strategy.lookahead for entry in spec.policy.entries),
    }
    if len(schedule) > 1:
        config["num_speculative_tokens_per_batch_size"] = schedule
    if draft.revision:
        config["revision"] = draft.revision
    return config
