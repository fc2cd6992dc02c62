"""What HTTP costs one stream, and what the prefix cache saves."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median

from benchmarks.findings import Finding
from ssd_runtime import Engine, SamplingParams
from ssd_tune.measure.alternate import alternate
from ssd_tune.measure.openai_client import RemoteReply, RemoteServer

_ENDING_TOKENS = 8


def http_against_library(
    config: Path, server: RemoteServer, prompts: Sequence[list[int]], tokens: int
) -> Finding:
    """Times one stream through HTTP and through the library in turn. The client shares the server's cores."""

    def over_http(number: int) -> tuple[int, float]:
        (reply,) = server.measure([prompts[number]], max_tokens=tokens).replies
        return reply.decode_tokens, reply.decode_seconds

    def in_process(engine: Engine, number: int) -> tuple[int, float]:
        (output,) = engine.generate([prompts[number]], SamplingParams(max_tokens=tokens, temperature=0))
        return output.stats.decode_tokens, output.stats.decode_seconds

    with Engine.from_config(config) as engine:
        engine.generate([prompts[0][-1:]], SamplingParams(max_tokens=8))
        server.measure([prompts[0][-1:]], max_tokens=8)
        rounds = alternate({"http": over_http, "library": partial(in_process, engine)}, len(prompts))
    http, library = (
        sum(n for n, _ in each) / sum(seconds for _, seconds in each) for each in rounds.values()
    )
    shares = [a[0] / a[1] / (b[0] / b[1]) for a, b in zip(*rounds.values(), strict=True) if a[0] and b[0]]
    spread = f"rounds {min(shares):.0%}–{max(shares):.0%}"
    measured = f"{http / library:.1%} ({spread}): {http:.1f} against {library:.1f} tok/s"
    return Finding("One stream through HTTP, against the library", measured, "95%", http >= 0.95 * library)


def repeated_prefix(server: RemoteServer, prompts: Sequence[list[int]], length: int, rounds: int) -> Finding:
    """Times the first token after a new prefix, and after the same prefix with another ending."""
    text = cycle(chain.from_iterable(reversed(prompts)))
    first: list[RemoteReply] = []
    again: list[RemoteReply] = []
    for number in range(rounds):
        prefix = [100 + number, *islice(text, length - 1)]
        for replies in (first, again):
            prompt = prefix + list(islice(text, _ENDING_TOKENS))
            replies += server.measure([prompt], max_tokens=1).replies
    cold, warm = (median(reply.time_to_first_token for reply in replies) for replies in (first, again))
    measured = f"{cold / warm:.1f}× sooner: {cold:.2f} s, then {warm:.3f} s"
    measured += f" with {again[-1].cached_tokens} tokens cached"
    return Finding(
        f"First token after a repeated {length:,}-token prefix", measured, "10×", cold >= 10 * warm
    )
