"""Tokenises a workload for a model, and fits its prompts to the model's context."""

import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.errors import InputError
from ssd_runtime.spec import ModelSource
from ssd_tune.measure.prompts import Prompts
from ssd_tune.workloads.rows import listed
from ssd_tune.workloads.workload import Workload

logger = logging.getLogger(__name__)
_MOST_PROMPTS = 256  # of each part: more than any budget gets to


def tokenize_workload(workload: Workload, target: ModelSource) -> Prompts:
    """Returns the workload as every command runs it on this model, and logs what was read."""
    config, tokenizer = read_config(target), Tokenizer.find(target)
    room = config.context - workload.max_tokens
    if room < 1:
        raise InputError(
            f"workload.max_tokens={workload.max_tokens} leaves no room for a prompt: the context of "
            f"{Path(target.name).name} is {config.context} tokens. Lower it.",
            "workload.max_tokens",
        )
    parts = workload.search[:_MOST_PROMPTS], workload.held_out[:_MOST_PROMPTS]
    ids, lengths = {}, []
    for prompt in dict.fromkeys((workload.longest, *parts[0], *parts[1])):
        whole = prompt.token_ids(tokenizer, config.vocabulary)
        ids[prompt] = whole[-room:]
        lengths.append(len(whole))
    _log_summary(workload, lengths, room)
    search, held_out = ([ids[prompt] for prompt in part] for part in parts)
    longest = max(ids.values(), key=len)
    strata = [workload.files.get(prompt, 0) for part in parts for prompt in part]
    decoding = workload.max_tokens, workload.temperature, workload.concurrency
    return Prompts(search, held_out, longest, *decoding, strata)


def _log_summary(workload: Workload, lengths: Sequence[int], room: int) -> None:
    fields = f", read from {listed(workload.fields)}" if workload.fields else ""
    sizes = f"{min(lengths):,} to {max(lengths):,} tokens, median {median_low(lengths):,}"
    logger.info("Workload %s: %s rows%s. Prompts of %s.", workload.name, f"{workload.rows:,}", fields, sizes)
    if cut := sum(length > room for length in lengths):
        message = "%d of %d prompts do not fit the model's context, and keep their last %d tokens."
        logger.warning(message, cut, len(lengths), room)
