"""A loaded workload."""

import hashlib
import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ssd_runtime.structured_outputs import StructuredOutputsParams
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.workloads.messages import is_plain
from ssd_tune.workloads.settings import Rate

if TYPE_CHECKING:
    from ssd_runtime.checkpoint.tokenizer import Tokenizer

CHARACTERS_PER_TOKEN = 4
_TURN_KEYS = ("role", "content")


class Encoded(NamedTuple):
    ids: list[int]
    grammar: StructuredOutputsParams | None = None


class _Utf8Turns:
    """A field of turns that is kept in UTF-8, since one emoji makes a `str` four times as large."""

    def __get__(self, prompt: "Prompt | None", owner: type) -> tuple[tuple[str, str], ...]:
        if prompt is None:
            raise AttributeError("turns")  # tells `dataclass` that the field has no default
        return tuple((role, text.decode(errors="surrogatepass")) for role, text in vars(prompt)["turns"])

    def __set__(self, prompt: "Prompt", turns: tuple[tuple[str, str], ...]) -> None:
        vars(prompt)["turns"] = tuple((role, text.encode(errors="surrogatepass")) for role, text in turns)


@dataclass(frozen=True, repr=False)  # no repr, so that no log or traceback shows a user's text
class Prompt:
    turns: _Utf8Turns = _Utf8Turns()
    """(role, content) pairs. A plain prompt is one turn of the user."""
    chat: bool = True
    """Whether the chat template applies."""
    extras: bytes = b""
    """JSON of the options, and of each turn's tool calls and reasoning. A plain prompt has none."""
    origin: str = field(default="", compare=False)
    """The file and line of a prompt with extras."""

    @classmethod
    def of(
        cls, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], chat: bool, origin: str = ""
    ) -> "Prompt":
        """Takes the messages and the other fields of a request to OpenAI's chat API."""
        turns = tuple((message["role"], message["content"]) for message in messages)
        if not options and is_plain(messages):
            return cls(turns, chat)
        details = [{key: each[key] for key in each if key not in _TURN_KEYS} for each in messages]
        extras = json.dumps([options, details], ensure_ascii=False)
        return cls(turns, chat, extras.encode(errors="surrogatepass"), origin)

    @property
    def messages(self) -> list[dict[str, Any]]:
        turns = self.turns
        details = json.loads(self.extras)[1] if self.extras else [{}] * len(turns)
        pairs = zip(turns, details, strict=True)
        return [{"role": role, "content": content, **more} for (role, content), more in pairs]

    @property
    def options(self) -> dict[str, Any]:
        """The request's `tools`, `response_format` and the like, as OpenAI's chat API has them."""
        return dict(json.loads(self.extras)[0]) if self.extras else {}

    @property
    def has_tools(self) -> bool:
        return "tools" in self.options

    @property
    def text(self) -> str:
        """The prompt for a model with no chat template."""
        if not self.extras:
            return "\n\n".join(content for _, content in self.turns)
        return "\n\n".join(filter(None, (text for each in self.messages for text in _texts(each))))

    @property
    def characters(self) -> int:
        """About how long the prompt is, with its tools. An answer's schema takes no room in it."""
        tools = self.options.get("tools")
        return len(self.text) + (len(json.dumps(tools, ensure_ascii=False)) if tools else 0)

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.turns, self.chat]).encode() + self.extras).hexdigest()

    def is_templated(self, tokenizer: "Tokenizer | None") -> bool:
        return self.chat and (tokenizer is None or tokenizer.has_chat_template)

    def token_ids(self, tokenizer: "Tokenizer | None", vocab_size: int = 100) -> list[int]:
        return self.encode(tokenizer, vocab_size).ids

    def encode(self, tokenizer: "Tokenizer | None", vocab_size: int = 100) -> Encoded:
        """Encodes the prompt. Random weights have no tokenizer, and get about as many repeatable ids."""
        if tokenizer is None:
            count = max(1, self.characters // CHARACTERS_PER_TOKEN)
            return Encoded(random.Random(self.digest).choices(range(vocab_size), k=count))
        if self.extras or any(role == "tool" for role, _ in self.turns):
            from ssd_tune.workloads.chats import as_chat, encode_chat  # `--help` needs none of its libraries

            chat = as_chat(self.messages, self.options)
            if self.is_templated(tokenizer):
                return Encoded(*encode_chat(chat, tokenizer))
            return Encoded(tokenizer.encode(self.text), chat.structured_outputs)  # a completion has no tools
        if self.is_templated(tokenizer):
            return Encoded(tokenizer.encode_chat(self.messages))
        return Encoded(tokenizer.encode(self.text))


def _texts(message: Mapping[str, Any]) -> list[str]:
    return [message["content"], *(json.dumps(call["function"]) for call in message.get("tool_calls", ()))]


class Request(NamedTuple):
    """One row of a workload."""

    prompt: Prompt | int
    """A trace has only its length in tokens."""
    decoding: Mapping[str, float]
    """The row's own fields of `SamplingParams`. `Workload.decoding` adds the workload's."""
    time: float | None = None
    blocks: Sequence[int] = ()
    """Mooncake's `hash_ids`."""

    @property
    def prompt_tokens(self) -> int:
        """The prompt's length. With no tokenizer, that of a text is an estimate."""
        prompt = self.prompt
        return prompt if isinstance(prompt, int) else max(1, prompt.characters // CHARACTERS_PER_TOKEN)


@dataclass(frozen=True)
class Workload:
    """The sampled prompts, split into a part to search with and a held-out part, and how to decode them.

    Each part has at least one prompt, and takes the files in turn, so its first few are a fair mix.
    """

    name: str
    search: tuple[Prompt, ...]
    held_out: tuple[Prompt, ...]
    longest: Prompt
    """The prompt with the most characters, whether or not it was sampled. Size the capacity for it."""
    rows: int
    """Prompts read, before sampling."""
    digest: str
    """The SHA-256 of the two parts' prompts alone. Store it in place of their text."""
    max_tokens: int
    """For a request that has none of its own, like `temperature`."""
    temperature: float
    concurrency: tuple[int, ...]  # rising
    fields: tuple[str, ...] = ()
    """The paths of the fields that were read, such as `request.messages`."""
    files: Mapping[Prompt, int] = field(default_factory=dict, repr=False, compare=False)
    """The number of the file that each prompt comes from."""
    skip_bad_rows: bool = False
    """Whether to leave out a prompt that the model's template or llguidance refuses."""
    requests: Sequence[Request] = field(default=(), repr=False)
    """Every row that has one of the sampled prompts, shuffled; or every row of a trace, in its order."""
    timed: Sequence[Request] = field(default=(), repr=False)
    """The log's first rows, by their times. Empty if some have no time."""
    from_rows: tuple[str, ...] = ()
    """The fields of `SamplingParams` that requests take from their rows."""
    rate: tuple[Rate, ...] = ()
    ignored: tuple[str, ...] = ()
    """The paths of the fields that were not read."""

    @property
    def loads(self) -> tuple[Arrivals, ...]:
        """The rates, or else the concurrencies."""
        rates = tuple(Arrivals(rate=None if isinstance(each, str) else each) for each in self.rate)
        return rates or tuple(map(Arrivals, self.concurrency))

    @property
    def is_trace(self) -> bool:
        """Whether the rows have only lengths, so that `prompts` are the text to fill them with."""
        return bool(self.requests) and isinstance(self.requests[0].prompt, int)

    def decoding(self, request: Request) -> dict[str, float]:
        """Returns the request's `max_tokens`, `temperature` and any other sampling settings."""
        own = {name: value for name, value in request.decoding.items() if name in self.from_rows}
        return {"max_tokens": self.max_tokens, "temperature": self.temperature, **own}

    def highest(self, name: str) -> float:
        """Returns the highest `max_tokens` or `temperature` of any request."""
        return max((self.decoding(each)[name] for each in self.requests), default=getattr(self, name))

    @property
    def prompts(self) -> tuple[Prompt, ...]:
        return self.search + self.held_out
