"""The form that a request's output must have."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ssd_runtime.errors import InputError

MAX_GRAMMAR_CHARACTERS = 256 << 10
VLLM_BACKEND_KEYS = frozenset({"disable_fallback", "_backend", "_backend_was_auto"})
"""They say which library vLLM uses, and change no answer."""
_FIELD = "structured_outputs"
_KINDS = ("json", "json_object", "regex", "choice", "grammar")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give one of the first five. All but `reasoning` have vLLM's names and meanings."""

    json: str | Mapping[str, Any] | None = None
    """A JSON schema. It is kept as text, so a later change to the mapping changes nothing."""
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In llguidance's Lark syntax, or in GBNF."""
    whitespace_pattern: str | None = None
    """What may stand between JSON's tokens. By default one space follows each comma and colon."""
    disable_any_whitespace: bool = False
    """Keeps to that default even in an object that may open with any key, which may otherwise be indented."""
    reasoning: tuple[str, str] | None = None
    """The markers around free text that may come first. An empty first one says that the prompt opened it."""

    def __post_init__(self) -> None:
        given = [kind for kind in _KINDS if getattr(self, kind) not in (None, False)]
        if len(given) != 1:
            has = " and ".join(given) or "none"
            raise InputError(f"{_FIELD} takes one of {', '.join(_KINDS)}, but has {has}.", _FIELD)
        if isinstance(self.json, Mapping):
            object.__setattr__(self, "json", _schema_text(self.json))
        for name in ("json", "regex", "grammar", "whitespace_pattern"):
            if not isinstance(getattr(self, name), str | None):
                wanted = "a JSON schema" if name == "json" else "a string"
                raise InputError(f"{_FIELD}.{name} must be {wanted}.", _FIELD)
        for name in ("json_object", "disable_any_whitespace"):
            if getattr(self, name) not in (None, True, False):
                raise InputError(f"{_FIELD}.{name} must be True or False.", _FIELD)
        for name in ("choice", "reasoning"):
            if (texts := getattr(self, name)) is not None:
                if not (isinstance(texts, list | tuple) and texts and all(isinstance(t, str) for t in texts)):
                    raise InputError(f"{_FIELD}.{name} must be a list of one or more strings.", _FIELD)
                object.__setattr__(self, name, tuple(texts))
        if self.reasoning is not None and (len(self.reasoning) != 2 or not self.reasoning[1]):
            raise InputError(
                f'{_FIELD}.reasoning must be two markers, as in ("<think>", "</think>").', _FIELD
            )
        texts = [self.json, self.regex, self.grammar, self.whitespace_pattern, *(self.choice or ())]
        if (size := sum(len(text) + 1 for text in texts if text is not None)) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(
                f"The schema or grammar is too large: {size:,} characters, and the limit is "
                f"{MAX_GRAMMAR_CHARACTERS:,}. Shorten it.",
                _FIELD,
            )


def _schema_text(schema: Mapping[str, Any]) -> str:
    try:
        return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The schema is not JSON: {error}.", _FIELD) from None
