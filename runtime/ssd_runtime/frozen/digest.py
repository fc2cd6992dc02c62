"""Computes digests of a document's values, whatever its layout.

They cover the JSON as it stands in the file, not the parsed config, so a field that a later release adds
cannot change an old file's digest. They catch accidents and edits; they are no signature.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

_UNCOVERED = ("digest", "section_digests", "created")  # some JSON tools rewrite dates in local time
_SECTION_DIGITS = 8


def digest_of(document: Mapping[str, Any]) -> str:
    return f"sha256:{_hash(_values(document))}"


def section_digests(document: Mapping[str, Any]) -> dict[str, str]:
    """Returns a short digest of each section. These serve only to name what was edited."""
    return {key: _hash(value)[:_SECTION_DIGITS] for key, value in _values(document).items()}


def edited_sections(document: Mapping[str, Any]) -> list[str]:
    """Returns the names of the sections whose values are not those that were frozen."""
    if document.get("digest") == digest_of(document):
        return []
    stored, actual = document.get("section_digests"), section_digests(document)
    if not isinstance(stored, dict):
        return ["section_digests"]
    return [key for key in actual | stored if stored.get(key) != actual.get(key)] or ["digest"]


def _values(document: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in document.items() if key not in _UNCOVERED}


def _hash(value: Any) -> str:
    text = json.dumps(_canonical(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _canonical(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
