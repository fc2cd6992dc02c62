"""A loaded workload."""

import hashlib
import json
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ssd_runtime.checkpoint.tokenizer import Tokenizer

_CHARACTERS_PER_TOKEN = 4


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

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": role, "content": content} for role, content in self.turns]

    @property
    def text(self) -> str:
        """The prompt for a model with no chat template."""
        return "\n\n".join(content for _, content in self.turns)

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.turns, self.chat]).encode()).hexdigest()

    def token_ids(self, tokenizer: "Tokenizer | None", vocab_size: int = 100) -> list[int]:
        """Encodes the prompt. Random weights have no tokenizer, and get about as many repeatable ids."""
        if tokenizer is None:
            count = max(1, len(self.text) // _CHARACTERS_PER_TOKEN)
            return random.Random(self.digest).choices(range(vocab_size), k=count)
        if self.chat and tokenizer.has_chat_template:
            return tokenizer.encode_chat(self.messages)
        return tokenizer.encode(self.text)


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
    temperature: float
    concurrency: tuple[int, ...]  # rising
    fields: tuple[str, ...] = ()
    """The paths of the fields that were read, such as `request.messages`."""
    files: Mapping[Prompt, int] = field(default_factory=dict, repr=False, compare=False)
    """The number of the file that each prompt comes from."""

    @property
    def prompts(self) -> tuple[Prompt, ...]:
        return self.search + self.held_out
