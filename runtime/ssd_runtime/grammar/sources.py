"""Writes each kind of structured output as one of llguidance's grammars."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ssd_runtime.grammar.schemas import adapted
from ssd_runtime.structured_outputs import StructuredOutputsParams

if TYPE_CHECKING:
    from ssd_runtime.checkpoint.tokenizer import Tokenizer


def lark_text(text: str, tokenizer: Tokenizer) -> str:
    """Returns Lark that matches this text, with the special tokens that it names as those tokens."""
    specials = {name: token for token, name in tokenizer.special_tokens.items() if name in text}
    names = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
    pieces = re.split(f"({names})", text) if specials else [text]
    return " ".join(
        f"<[{specials[each]}]>" if each in specials else lark_literal(each) for each in pieces if each
    )


def lark_json(schema: Mapping[str, Any], whitespace_pattern: str | None = None, indent: bool = True) -> str:
    """Returns Lark for a JSON value under this schema, or raises ValueError."""
    return "%json " + json.dumps(adapted(schema, whitespace_pattern, indent))


def lark_reasoning(opening: str, closing: str, tokenizer: Tokenizer) -> str:
    """Returns Lark for free text between the markers, and then the grammar named `answer`."""
    first, last = lark_text(opening, tokenizer), lark_text(closing, tokenizer)
    # A lazy rule ends at its first match, ahead of any longer one: no answer or thought runs over a marker.
    # No text runs over a special token anyway.
    rules = [f"thought{lark_lazy(last == lark_literal(closing))}: /(?s:.*)/ {last}"]
    if opening:
        rules.append(f"opening{lark_lazy(first == lark_literal(opening))}: {first}")
    start = r"(opening thought /\n{1,2}/?)?" if opening else r"thought /\n{1,2}/?"
    return "\n".join([f"start: {start} @answer", *rules])


def lark_lazy(is_lazy: bool) -> str:
    return "[lazy]" if is_lazy else ""


def lark_choice_or_regex(params: StructuredOutputsParams) -> str | None:
    """Returns Lark for the choices or the regex, or None if the form is another."""
    if params.regex is not None:
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(params.regex, 'd')}/"  # \d is 0 to 9, and not every script's digits
    return " | ".join(map(lark_literal, params.choice)) if params.choice else None


def grammar_of(params: StructuredOutputsParams, reasoning: str | None) -> str:
    """Returns the whole grammar, or raises ValueError. `reasoning` comes from `lark_reasoning`."""
    around = [{"lark_grammar": reasoning}] if reasoning else []
    return json.dumps({"grammars": [*around, _answer(params) | {"name": "answer"}]})


def _answer(params: StructuredOutputsParams) -> dict[str, Any]:
    from llguidance import grammar_from

    if rule := lark_choice_or_regex(params):
        return {"lark_grammar": f"start: {rule}"}
    if params.grammar is not None:
        # GBNF's root stays a rule of single characters, which is 100 times as slow as the terminal inside it.
        text = re.sub(r"(?m)^\s*root\s*::=", "root ::= root-body\nroot-body ::=", params.grammar)
        return {"lark_grammar": grammar_from("grammar", text)}
    schema = {"type": "object"} if params.json is None else json.loads(str(params.json))
    return {"json_schema": adapted(schema, params.whitespace_pattern, not params.disable_any_whitespace)}


def lark_literal(text: str) -> str:
    """Returns Lark for ordinary text, even if it spells a special token."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark refuses a raw DEL
