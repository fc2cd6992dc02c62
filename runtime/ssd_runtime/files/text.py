"""Reads text as people save it: UTF-8, or UTF-16 or UTF-32 with a BOM, gzipped or not."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from ssd_runtime.errors import InputError

MIB = 2**20
BLOCK_BYTES = 2**16
_GZIP_MAGIC = b"\x1f\x8b"
_OPENING_FENCE = re.compile(r"(\s*)```\w* *(?=\n)")


def decode_text(data: bytes, origin: object) -> str:
    """Returns the text that the bytes hold."""
    return "".join(_decoded(iter([data]), origin))


def read_text(path: Path, max_bytes: int, remedy: str | None = None) -> str:
    """Returns a file's text, with every kind of line ending made a newline."""
    return "".join(text_chunks(path, max_bytes, remedy))


def read_bytes(path: Path, max_bytes: int, remedy: str | None = None) -> bytes:
    """Returns a file's bytes, unzipped. `remedy` replaces the advice for a missing or oversized file."""
    return b"".join(_blocks(path, max_bytes, remedy))


def text_chunks(path: Path, max_bytes: int, remedy: str | None = None) -> Iterator[str]:
    """Yields the text of `read_text` in pieces, so that a large file is never in memory whole.

    The Markdown fence around a file that was pasted from a chat is removed. Lines keep their numbers.
    """
    chunks = _with_newlines(_decoded(_blocks(path, max_bytes, remedy), path), path)
    text = next(chunks).lstrip("\ufeff")
    if opening := _OPENING_FENCE.match(text):
        text += "".join(chunks)
        if (fenced := text.rstrip()).endswith("\n```"):
            text = opening[1] + fenced[opening.end() : -3]
    yield from filter(None, chain([text], chunks))


def _blocks(path: Path, max_bytes: int, remedy: str | None) -> Iterator[bytes]:
    advice = remedy or "Give a part of it."
    too_large = InputError(f"{path} holds more than the limit of {max_bytes / MIB:g} MiB of text. {advice}")
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            size = 0
            while block := stream.read(BLOCK_BYTES):
                size += len(block)
                if size > max_bytes:
                    raise too_large
                yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or compress it again.") from None
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file's permissions.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy or 'Check the path.'}") from None


def _decoded(blocks: Iterator[bytes], origin: object) -> Iterator[str]:
    """Yields the text of each block. Every reader of a user's file decodes here."""
    first, line = next(blocks, b""), 1
    try:
        for text in codecs.iterdecode(chain([first], blocks), json.detect_encoding(first)):
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding).count("\n")
        raise _not_text(origin, line) from None


def _with_newlines(chunks: Iterator[str], path: Path) -> Iterator[str]:
    """Yields the chunks with CRLF and CR made newlines, and refuses binary data."""
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    for text in map(newlines.decode, chunks):
        before, null, _ = text.partition("\0")
        line += before.count("\n")
        if null:
            raise _not_text(path, line)
        yield text
    yield newlines.decode("", final=True)


def _not_text(origin: object, line: int) -> InputError:
    return InputError(
        f"{origin}, line {line}: this cannot be read as text. The file is binary, damaged, or in another "
        "encoding than UTF-8 or UTF-16 with a BOM. Save it as UTF-8."
    )
