"""Reads text as people save it: UTF-8, UTF-16 or UTF-32, with or without a BOM, gzipped or not."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from ssd_runtime.errors import InputError

MIB = 2**20
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_bytes: int) -> str:
    """The file's text, with every kind of line ending made a newline."""
    data = _read_bytes(path, max_bytes)
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path}, line {line}: this is not valid {encoding.upper()} text. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: this is binary data, not text. Save the file as UTF-8 text.")
    return _without_fence(text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def _without_fence(text: str) -> str:
    """A file pasted from a chat may keep the Markdown fence around it. Its lines keep their numbers."""
    opening = re.match(r"(\s*)```\w* *(?=\n)", text)
    if opening and (fenced := text.rstrip()).endswith("\n```"):
        return opening[1] + fenced[opening.end() : -3]
    return text


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    too_large = InputError(
        f"{path} holds more than the limit of {max_bytes / MIB:g} MiB of text. Give a part of it."
    )
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            data = bytearray()
            while chunk := stream.read(MIB):
                data += chunk
                if len(data) > max_bytes:
                    raise too_large
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return bytes(data)


def _encoding(data: bytes) -> str:
    for bom, encoding in _BOMS:
        if data.startswith(bom):
            return encoding
    # UTF-16 with no BOM shows as a zero in every other byte, as long as the text starts with Latin letters.
    even, odd = data[0:256:2], data[1:256:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2 and 0 not in letters:
            return encoding
    return "utf-8"
