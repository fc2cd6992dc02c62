"""Compiles a grammar in a child process first, with little time, memory and stack.

llguidance's own limits miss some large grammars: they take minutes, or overflow the process's stack.
"""

from __future__ import annotations

import json
import os
import random
import re
import resource
import signal
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from subprocess import PIPE
from typing import TYPE_CHECKING, Any

from ssd_runtime.errors import InputError
from ssd_runtime.grammar.matcher import new_matcher
from ssd_runtime.grammar.sources import grammar_of
from ssd_runtime.grammar.vocabulary import byte_vocabulary
from ssd_runtime.structured_outputs import StructuredOutputsParams
from ssd_runtime.workers.child import start_child

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CPU_SECONDS = 2
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # an eighth of a thread's on Linux
_WALKS, _CHOICES, _MOST_FORCED = 3, 64, 64 << 10
_LONGEST_CAUSE = 400
_TOO_WIDE = "Current row has"  # how llguidance says that its parser holds too many items


def tried_grammar(
    params: StructuredOutputsParams, reasoning: str | None, size: int, special_tokens: Mapping[int, str]
) -> str:
    """Returns llguidance's grammar, once it is known to be quick to compile. Raises InputError otherwise."""
    specials = [pair for pair in special_tokens.items() if pair[0] < size]
    with start_child(__name__, stdin=PIPE, stdout=PIPE, stderr=PIPE) as child:
        grammar, cause = child.communicate(json.dumps([asdict(params), reasoning, size, specials]).encode())
    if child.returncode == -signal.SIGXCPU:
        raise refusal(f"it is too large to compile in {_CPU_SECONDS} s")
    if child.returncode < 0:
        raise refusal("it is too large, or its references are nested too deeply")
    if child.returncode:
        raise refusal(cause.decode(errors="replace"))
    return grammar.decode()


def refusal(cause: str) -> InputError:
    # Of the lines that llguidance quotes, only the faulty one stays.
    cause = re.sub(r"(?ms)^ *\d+ \| [^\n]*\n(?! *\^)|^ *\^.*", "", cause + "\n")
    cause = re.sub(r"(?m)^ *\d+ \| (.{,80}).*", r"in: \1", cause)
    cause = cause.replace("Enable 'coerce_one_of' option to approximate oneOf with anyOf", "Use anyOf")
    cause = " ".join(cause.replace("NoExtensionBias", "no text can match it").split())
    if len(cause) > _LONGEST_CAUSE:  # llguidance quotes the grammar's line, however long
        cause = f"{cause[: _LONGEST_CAUSE // 2]} ... {cause[-_LONGEST_CAUSE // 2 :]}"
    return InputError(f"The schema or grammar cannot be used: {cause.rstrip('.')}.", "structured_outputs")


def _compile(settings: dict[str, Any], reasoning: str | None, size: int, specials: list[Any]) -> str:
    grammar = grammar_of(StructuredOutputsParams(**settings), reasoning)
    start = new_matcher(byte_vocabulary(size, specials), grammar)
    for seed in range(_WALKS):
        _walk(start.deep_copy(), size, random.Random(seed))
    return grammar


def _walk(matcher: LLMatcher, first_byte: int, chance: random.Random) -> None:
    """Writes the start of a random output, since a few characters can force megabytes of text."""
    for _ in range(_CHOICES):
        forced = matcher.compute_ff_bytes()
        if len(forced) > _MOST_FORCED:
            raise ValueError(f"it forces over {_MOST_FORCED:,} bytes of text in a row")
        matcher.try_consume_tokens([first_byte + byte for byte in forced])
        allowed = matcher.compute_logit_bias()[first_byte:]
        if _TOO_WIDE in matcher.get_error():
            raise ValueError("it is too large, with hundreds of optional keys or choices at one place")
        closing = [byte for byte in b'",' if allowed[byte]] if chance.random() < 0.5 else []
        if not (choices := closing or [byte for byte in range(256) if allowed[byte]]):
            return
        matcher.consume_token(first_byte + chance.choice(choices))


def _main() -> None:
    os.nice(5)  # decoding goes first
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    try:
        grammar = ThreadPoolExecutor(1).submit(_compile, *json.load(sys.stdin)).result()
    except (ValueError, RecursionError) as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(grammar.encode())


if __name__ == "__main__":
    _main()
