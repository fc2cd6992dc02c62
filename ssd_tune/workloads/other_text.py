"""Tells text that may belong to a prompt from what is expected beside one: ids, times, labels and answers."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

from ssd_tune.workloads import layouts
from ssd_tune.workloads.rows import plain_name

_SENTENCE_WORDS = 4
_SENTENCE_LETTERS = 12  # for scripts that are written without spaces
_PHRASE_WORDS = 3
_SIGN_OF_PROSE = re.compile(r"[.?!]\s*$|[^\x00-\u058f]")  # a sentence's end, or a script that may lack spaces
_ID_OR_NUMBER = re.compile(r"(?=\D*\d)[\w.,:/#%$@-]{1,200}", re.ASCII)
_CALENDAR_WORD = r"(mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*+"
_TIME = re.compile(
    rf"(?=.*(\d:\d\d|\d{{4}}))([\d\s.,:/+\[\]-]|{_CALENDAR_WORD}|[ap]m|[a-z]{{1,3}}t\b|utc|t|z){{5,60}}+",
    re.IGNORECASE,
)


def holds_text(key: str, value: Any) -> bool:
    return any(text_paths(key, value))


def text_paths(key: str, value: Any, among_labels: bool = False) -> Iterator[str]:
    """Yields the paths, at or under this key, of the text that may belong to a prompt."""
    kind = _kind_of(key)
    if kind == "answer":
        return
    among_labels = among_labels or kind == "label"
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from (f"{key}.{path}" for path in text_paths(inner, item, among_labels))
    elif isinstance(value, list):
        if any(_is_text_in_list(item, among_labels) for item in value):
            yield key
    elif isinstance(value, str) and _is_text(value.strip(), among_labels):
        yield key


def is_expected(key: str) -> bool:
    """Tells whether the key is that of an answer, a setting, an id, a time or a label."""
    return _kind_of(key) is not None


def is_answer(key: str) -> bool:
    return _kind_of(key) == "answer"


def is_prose(text: str) -> bool:
    """Tells a phrase from a name, such as a client's, a session's or an e-mail address."""
    return len(text.split(maxsplit=_PHRASE_WORDS)) >= _PHRASE_WORDS or bool(_SIGN_OF_PROSE.search(text))


@lru_cache(maxsize=1024)
def _kind_of(key: str) -> Literal["answer", "label"] | None:
    name = plain_name(key)
    last_word = name.rpartition("_")[2]
    if last_word in layouts.ANSWER_WORDS or name.startswith(layouts.ANSWER_PREFIXES):
        return "answer"
    return "label" if last_word in layouts.LABEL_WORDS else None


def _is_text_in_list(item: Any, among_labels: bool) -> bool:
    if isinstance(item, str) and not among_labels:
        return bool(item.strip())  # a question's choices may be numbers
    return any(text_paths("item", item, among_labels))


def _is_text(text: str, among_labels: bool) -> bool:
    if among_labels:
        is_sentence = text.count(" ") + 1 >= _SENTENCE_WORDS
        if not is_sentence and (text.isascii() or len(text) < _SENTENCE_LETTERS):
            return False
    return bool(text) and not _ID_OR_NUMBER.fullmatch(text) and not _TIME.fullmatch(text[:200])
