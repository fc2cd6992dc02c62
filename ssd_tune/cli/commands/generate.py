"""`ssd-tune generate`: stream one answer."""

import io
import sys
from dataclasses import dataclass, fields

from ssd_runtime import EngineError, InputError, Output, SamplingParams
from ssd_runtime.files.text import decode_text
from ssd_runtime.wording import counted
from ssd_tune.cli.config_settings import EngineSettings
from ssd_tune.cli.terminal import Terminal


@dataclass(frozen=True, kw_only=True)
class Settings(EngineSettings):
    prompt: str
    """The text to answer. A single - reads it from stdin."""
    system: str | None = None
    """A system message."""
    chat: bool = True
    """Apply the model's chat template, if it has one. false continues the prompt as it is."""
    max_tokens: int | None = 256
    """The longest answer. null runs to the end of the context."""
    min_tokens: int = 0
    """The model may not end its answer before this many tokens."""
    temperature: float = 0.0
    """0 always takes the likeliest token."""
    top_p: float = 1.0
    """Sample among the likeliest tokens that together have this probability."""
    top_k: int = 0
    """Sample among this many likeliest tokens; 0 keeps all."""
    min_p: float = 0.0
    """Drop tokens less likely than this share of the likeliest."""
    seed: int | None = None
    """Makes a sampled answer repeat."""
    stop: tuple[str, ...] = ()
    """Text that ends the answer."""
    stop_token_ids: tuple[int, ...] = ()
    """Tokens that end the answer."""
    ignore_eos: bool = False
    """Go on past the model's end token."""
    logprobs: int | None = None
    """With json=true, report each token's log probability and this many alternatives."""
    repetition_penalty: float = 1.0
    """Above 1, discourages tokens of the prompt and the answer so far."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that the answer has used."""
    frequency_penalty: float = 0.0
    """The same, once for each use."""


def run(settings: Settings, terminal: Terminal) -> int:
    sampling = {each.name for each in fields(SamplingParams)}
    params = SamplingParams(**{name: value for name, value in vars(settings).items() if name in sampling})
    text = _prompt_text(settings)
    with terminal.progress("Loading the models"):
        engine = settings.open_engine()
    output = None
    with engine:
        prompt: str | list[int] = text
        if settings.chat and engine.tokenizer and (engine.tokenizer.has_chat_template or settings.system):
            system = [{"role": "system", "content": settings.system}] if settings.system else []
            prompt = engine.tokenizer.encode_chat([*system, {"role": "user", "content": text}])
        for delta in engine.stream(prompt, params):
            terminal.stream(delta.text)
            output = delta.output
    if output is None:
        raise EngineError("The engine stopped before the answer was complete.")
    terminal.stream("\n")
    terminal.note(_summary(output))
    terminal.document(_document(output))
    return 0


def _prompt_text(settings: Settings) -> str:
    if settings.system is not None and not settings.chat:
        raise InputError("system= needs the chat template. Drop it, or drop chat=false.", "system")
    text = _read_stdin() if settings.prompt == "-" else settings.prompt
    try:
        (text + (settings.system or "")).encode()
    except UnicodeError:
        raise InputError("The prompt is not valid UTF-8. Convert it and try again.", "prompt") from None
    if not text:
        raise InputError('The prompt is empty. Give one: prompt="Why is the sky blue?".', "prompt")
    return text


def _read_stdin() -> str:
    if isinstance(sys.stdin, io.TextIOWrapper):
        return decode_text(sys.stdin.buffer.read(), "The prompt on stdin")
    return sys.stdin.read()  # a program that calls `main` has put text there


def _speed(output: Output) -> float | None:
    return output.stats.decode_tokens / output.stats.decode_seconds if output.stats.decode_seconds else None


def _copied(output: Output) -> int:
    return sum(each.accepted for each in output.stats.history if each.copied)


def _summary(output: Output) -> str:
    stats, parts = output.stats, [counted(len(output.token_ids), "token")]
    if speed := _speed(output):
        parts.append(f"{speed:.1f} tok/s")
    if stats.drafted:
        parts.append(f"{stats.decode_tokens / stats.rounds:.2f} tokens a round")
        parts.append(f"{stats.accepted} of {stats.drafted} drafted tokens accepted")
    if copied := _copied(output):
        parts.append(f"{copied} of them copied")
    if stats.cache_lookups:
        parts.append(f"{stats.cache_hits} of {stats.cache_lookups} speculation lookups hit")
    if output.finish_reason == "length":
        parts.append("cut at max_tokens or the end of the context")
    return ", ".join(parts)


def _document(output: Output) -> dict[str, object]:
    counters = ("rounds", "drafted", "accepted", "cache_lookups", "cache_hits", "time_to_first_token")
    stats = {name: getattr(output.stats, name) for name in counters} | {"tokens_per_second": _speed(output)}
    return vars(output) | {"stats": stats | {"copied": _copied(output)}}
