"""Reads text as people save it: UTF-8, UTF-16 or UTF-32, with or without a BOM, gzipped or not."""

import gzip
import json
import re
import zlib
from pathlib import Path

from ssd_runtime.errors import InputError

MIB = 2**20
_GZIP_MAGIC = b"\x1f\x8b"


def decode_text(data: bytes, origin: object) -> str:
    """Returns the text that the bytes hold. Every reader of a user's file decodes here."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise InputError(
            f"{origin}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8."
        ) from None


def read_text(path: Path, max_bytes: int, remedy: str | None = None) -> str:
    """Returns a file's text, with every kind of line ending made a newline."""
    text = decode_text(read_bytes(path, max_bytes, remedy), path)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: this is binary data, not text. Save the file as UTF-8 text.")
    return _without_fence(text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def read_bytes(path: Path, max_bytes: int, remedy: str | None = None) -> bytes:
    """Returns a file's bytes, unzipped. `remedy` replaces the advice for a missing or oversized file."""
    advice = remedy or "Give a part of it."
    too_large = InputError(f"{path} holds more than the limit of {max_bytes / MIB:g} MiB of text. {advice}")
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            data = bytearray()
            while chunk := stream.read(MIB):
                data += chunk
                if len(data) > max_bytes:
                    raise too_large
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or compress it again.") from None
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file's permissions.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy or 'Check the path.'}") from None
    return bytes(data)


def _without_fence(text: str) -> str:
    """Removes the Markdown fence around a file that was pasted from a chat. Lines keep their numbers."""
    opening = re.match(r"(\s*)```\w* *(?=\n)", text)
    if opening and (fenced := text.rstrip()).endswith("\n```"):
        return opening[1] + fenced[opening.end() : -3]
    return text
