"""The `vllm serve` command that comes nearest to a frozen config."""

import json
import shlex
from itertools import groupby
from typing import NamedTuple

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.spec import EngineSpec
from ssd_runtime.speculation.matching import LONGEST_MATCH

_SHORTEST_MATCH = 3  # the shortest after which a copied token is more often right than wrong
_NGRAM = "vLLM's ngram method copies a fixed number of tokens, however short the match."
_QUANTISED = "vLLM rounds activations too if the checkpoint asks for that, so its tokens may differ."


class Nearest(NamedTuple):
    flags: str | None
    obstacle: str | None = None
    difference: str | None = None


def nearest_in_vllm(winner: EngineSpec, chain: EngineSpec | None) -> Nearest:
    """Returns the winner's command. If vLLM lacks its kind of proposal, the best fixed chain's stands in."""
    flags, differences = vllm_flags(winner), []
    if obstacle := vllm_obstacle(winner):
        if not (chain and (flags := vllm_flags(chain))):
            return Nearest(None, obstacle)
        differences.append(f"vLLM gets the best fixed chain, since {obstacle}.")
    elif winner.draft is None and "sd" in winner.policy.modes:
        differences.append(_NGRAM)
    if read_config(winner.target).formats:
        differences.append(_QUANTISED)
    return Nearest(flags, difference=" ".join(differences) or None)


def vllm_obstacle(spec: EngineSpec) -> str | None:
    """Returns why vLLM cannot run this config, or None if it can."""
    if spec.target.quantize:
        return f"it lacks this rounding to {spec.target.quantize}, and would serve the float weights"
    if "ssd" in spec.policy.modes:
        return "it has no SSD"
    if spec.draft and spec.draft.quantize:
        return "it cannot draft with the target's own weights, rounded"
    for source in filter(None, (spec.target, spec.draft)):
        if _cuts_a_group(read_config(source), spec.placement.ranks):
            return f"its {spec.placement.ranks} ranks must each hold whole groups of {source.name}'s weights"
    if spec.draft is None:
        return None
    strategies = [entry.strategy for entry in spec.policy.entries if entry.strategy.lookahead]
    if any(each.is_tree for each in strategies):
        return "it verifies no tree from a draft model"
    if any(each.proposer != "model" for each in strategies):
        return "it cannot take turns between a draft model and lookup"
    if any(each.min_confidence for each in strategies):
        return "its draft models do not stop when unsure"
    ranks, draft, target = spec.placement.ranks, read_config(spec.draft), read_config(spec.target)
    if not draft.splits_over(ranks):
        return (
            f"it divides the draft among the target's {ranks} ranks, which the draft's {draft.heads} heads, "
            f"{draft.kv_heads} KV heads and {draft.intermediate} MLP units do not allow"
        )
    if draft.vocabulary != target.vocabulary:  # use_heterogeneous_vocab is gone from its later releases
        return f"it needs one vocab_size, and the models have {target.vocabulary} and {draft.vocabulary}"
    return None


def _cuts_a_group(config: ModelConfig, ranks: int) -> bool:
    cut = (shape for layer in config.shapes().per_layer for shape in (layer["output"], layer["down"]))
    groups = {(shape.inputs, shape.quantization.group) for shape in cut if shape.quantization}
    return any(0 < group < inputs and inputs % (ranks * group) for inputs, group in groups if ranks > 1)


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
    if "sd" in spec.policy.modes:
        words += ["--speculative-config", json.dumps(_speculative_config(spec))]
    return shlex.join(words)


def _speculative_config(spec: EngineSpec) -> dict[str, object]:
    schedule = []  # first batch size, last batch size, draft length
    sizes = range(1, spec.capacity.max_batch + 1)
    for length, group in groupby(sizes, lambda size: spec.policy.at(size).lookahead):
        batches = list(group)
        schedule.append((batches[0], batches[-1], length))
    config: dict[str, object]
    if draft := spec.draft:
        config = {"method": "draft_model", "model": draft.name}
    else:
        config = {"method": "ngram", "prompt_lookup_min": _SHORTEST_MATCH, "prompt_lookup_max": LONGEST_MATCH}
    config["num_speculative_tokens"] = max(entry.strategy.lookahead for entry in spec.policy.entries)
    if len(schedule) > 1:
        config["num_speculative_tokens_per_batch_size"] = schedule
    if draft and draft.revision:
        config["revision"] = draft.revision
    return config
