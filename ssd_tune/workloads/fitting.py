"""Tokenises a workload for a model, compiles its grammars, and fits its prompts to the model's context."""

import logging
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.errors import InputError
from ssd_runtime.grammar.compiler import GrammarCompiler
from ssd_runtime.spec import ModelSource
from ssd_tune.measure.prompts import Prompts
from ssd_tune.wording import FILLED, constraints
from ssd_tune.workloads.rows import listed
from ssd_tune.workloads.traffic import as_traffic, prompt_room
from ssd_tune.workloads.workload import Encoded, Prompt, Workload

logger = logging.getLogger(__name__)
_MOST_PROMPTS = 256  # of each part: more than any budget gets to
_COMPILING_THREADS = 4


class Fitted(NamedTuple):
    prompts: Prompts
    sources: Sequence[Prompt]
    """What each of `prompts.numbered` was made of."""


def tokenize_workload(workload: Workload, target: ModelSource) -> Prompts:
    """Returns the workload as every command runs it on this model, and logs what was read."""
    return fit_workload(workload, target).prompts


def fit_workload(workload: Workload, target: ModelSource) -> Fitted:
    config, tokenizer = read_config(target), Tokenizer.find(target)
    own_lengths = "max_tokens" in workload.from_rows
    room = prompt_room(workload, config.context, Path(target.name).name)
    parts = workload.search[:_MOST_PROMPTS], workload.held_out[:_MOST_PROMPTS]
    timed = workload.timed if "trace" in workload.rate else ()
    logged = [each.prompt for each in timed if isinstance(each.prompt, Prompt)]
    encoded, lengths, refused = {}, {}, {}
    for prompt in dict.fromkeys((workload.longest, *parts[0], *parts[1], *logged)):
        try:
            ids, grammar = prompt.encode(tokenizer, config.vocabulary)
            encoded[prompt], lengths[prompt] = Encoded(ids[-room:], grammar), len(ids)
        except InputError as error:
            if not prompt.origin:
                raise
            refused[prompt] = error
    compiler, ends = None, [*config.end_tokens]
    if tokenizer and any(each.grammar for each in encoded.values()):
        ends = list(tokenizer.with_end_token(ends))
        compiler = GrammarCompiler(tokenizer, config.vocabulary, ends)
        refused |= _refused_grammars(encoded, compiler)
    search, held_out = ([prompt for prompt in part if prompt not in refused] for part in parts)
    _report_refused(refused, may_skip=workload.skip_bad_rows and bool(search and held_out))
    sources = [*search, *held_out]
    texts = {each: encoded[each] for each in (*sources, *logged) if each not in refused}
    digits = [tokenizer.encode(str(each))[-1] for each in range(10)] if tokenizer else range(10)
    fit = partial(as_traffic, workload, texts=texts, digits=digits, room=room, context=config.context)
    traffic = fit(workload.requests)
    if traffic.filled:  # the other passes run some of the trace's own requests
        step = max(1, len(traffic.requests) // len(sources))
        numbers = random.Random(0).sample(range(0, step * len(sources), step), len(sources))
        numbered, requests = list(map(traffic.prompt, numbers)), list(map(traffic.request, numbers))
        longest = traffic.prompt(max(enumerate(traffic.requests), key=lambda each: each[1].prompt_tokens)[0])
    else:  # of a prompt's requests, the longest stands for all
        by_text = {each.text: each for each in sorted(traffic.requests, key=attrgetter("max_tokens"))}
        numbered = [encoded[each].ids for each in sources]
        requests = [by_text[n] for n in range(len(sources))]
        longest = max((each.ids for each in encoded.values()), key=len)
    has_grammars = compiler is not None and not traffic.filled
    prompts = Prompts(
        numbered[: len(search)],
        numbered[len(search) :],
        longest,
        max(2, *(each.max_tokens for each in traffic.requests)),
        max(each.sampling["temperature"] for each in traffic.requests),
        workload.concurrency,
        strata=() if traffic.filled else [workload.files.get(prompt, 0) for prompt in sources],
        grammars=[encoded[prompt].grammar for prompt in sources] if has_grammars else (),
        compiler=compiler,
        end_tokens=ends,
        with_tools=sum(prompt.has_tools and prompt.is_templated(tokenizer) for prompt in sources),
        lengths=[max(2, each.max_tokens) for each in requests] if own_lengths else (),
        sampling=[each.sampling for each in requests] if workload.from_rows else (),
        sampled=traffic,
        timed=fit(timed) if timed else None,
    )
    if traffic.filled:
        _log_summary(workload, prompts, [each.prompt_tokens for each in workload.requests], room)
    else:
        _log_summary(workload, prompts, list(lengths.values()), room)
    _warn_of_unused_options(sources, tokenizer)
    return Fitted(prompts, sources)


def _refused_grammars(encoded: dict[Prompt, Encoded], compiler: GrammarCompiler) -> dict[Prompt, InputError]:
    """Compiles each grammar once, so that none is refused in mid-search."""
    compiler.prepare()  # its failure is no row's fault
    grammars = {each.grammar for each in encoded.values() if each.grammar}
    with ThreadPoolExecutor(_COMPILING_THREADS) as pool:
        results = {
            each: pool.submit(lambda grammar: bool(compiler.matcher(grammar)), each) for each in grammars
        }
    refused = {}
    for prompt, (_, grammar) in encoded.items():
        try:
            if grammar:
                results[grammar].result()
        except InputError as error:
            refused[prompt] = error
    return refused


def _report_refused(refused: dict[Prompt, InputError], may_skip: bool) -> None:
    if not refused:
        return
    prompt, error = next(iter(refused.items()))
    if not may_skip:
        remedy = "Correct the row. workload.skip_bad_rows=true leaves such rows out, if others remain."
        raise InputError(f"{prompt.origin}: the server would refuse it. {error} {remedy}", "workload.path")
    # A warning may be stored, and the cause may quote the schema.
    message = "Left out %d of the prompts, which the server would refuse for this model. The first: %s."
    logger.warning(message, len(refused), prompt.origin)


def _log_summary(workload: Workload, prompts: Prompts, lengths: Sequence[int], room: int) -> None:
    fields = f", read from {listed(workload.fields)}" if workload.fields else ""
    requests, own = prompts.traffic.requests, listed(workload.from_rows)
    answers = f"Answers of {'' if workload.is_trace else 'up to '}{_sizes([r.max_tokens for r in requests])}."
    sentences = [
        f"Workload {workload.name}: {workload.rows:,} rows{fields}. Prompts of {_sizes(lengths)}.",
        FILLED if workload.is_trace else "",
        answers,
        f"Each request has its row's {own}." if workload.from_rows else "",
        f"Shared prefixes are {prompts.traffic.shared:.0%} of the prompts' tokens.",
        constraints(len(prompts.numbered), prompts.with_tools, prompts.with_grammar),
        f"Ignored: {listed(workload.ignored)}." if workload.ignored else "",
    ]
    logger.info("%s", " ".join(filter(None, sentences)))
    if cut := sum(length > room for length in lengths):
        message = "%d of %d prompts do not fit the model's context, and keep their last %d tokens."
        logger.warning(message, cut, len(lengths), room)


def _sizes(tokens: Sequence[int]) -> str:
    if min(tokens) == max(tokens):
        return f"{tokens[0]:,} tokens"
    return f"{min(tokens):,} to {max(tokens):,} tokens, median {median_low(tokens):,}"


def _warn_of_unused_options(prompts: Sequence[Prompt], tokenizer: Tokenizer | None) -> None:
    if tokenizer is None:
        if count := sum(bool(prompt.options) for prompt in prompts):
            logger.warning(
                "%d of the prompts have tools or a schema, but the model has no tokenizer. Tools only add to "
                "a prompt's length, and no grammar applies.",
                count,
            )
    elif count := sum(prompt.has_tools and not prompt.is_templated(tokenizer) for prompt in prompts):
        logger.warning("The tools of %d of the prompts are left out, since no chat template applies.", count)
