"""The command that reproduces a search, with no password in it."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any
from urllib.parse import unquote

_PASSWORDS = (re.compile(r"(?<=://)[^:/]*:(.*)@", re.DOTALL), re.compile(r"(?i)password=([^&]*)"))


def hide_password(text: str, url: str) -> str:
    """Returns `text` without the password of `url`, or any part of one that holds an unescaped @."""
    found = [match[1] for pattern in _PASSWORDS for match in pattern.finditer(url)]
    parts = {part for each in found for part in (each, *each.split("@"))}
    secrets = parts | {unquote(part) for part in parts}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def without_password(command: str) -> str:
    def masked(match: re.Match[str]) -> str:
        return match.string[match.start() : match.start(1)] + "***" + match.string[match.end(1) : match.end()]

    def clean(word: str) -> str:
        if word.lstrip("+").startswith("storage="):
            for pattern in _PASSWORDS:
                word = pattern.sub(masked, word)
        return word

    return shlex.join(map(clean, shlex.split(command)))


def command_for(settings: Mapping[str, Any]) -> str:
    return shlex.join(["ssd-tune", "search", *_words(settings, "")])


def _words(settings: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in settings.items():
        if is_dataclass(value):
            yield from _words(getattr(value, "given", vars(value)), f"{prefix}{name}.")
        elif isinstance(value, Mapping | list | tuple | bool | None):
            text = json.dumps(value, default=str, ensure_ascii=False, separators=(",", ": "))
            yield f"{prefix}{name}={text}"
        else:
            yield f"{prefix}{name}={value}"
