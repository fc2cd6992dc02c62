"""Framed binary messages over a connected socket."""

import json
import selectors
import socket
import struct
from dataclasses import dataclass
from typing import Any

from ssd_runtime.errors import EngineError
from ssd_runtime.workers.messages import encode_json

_HEADER = struct.Struct("<BI")  # the kind and the number of parts; each part's length follows


class LinkError(EngineError):
    """The other side has gone or is silent. The link cannot be used again."""


class LinkTimeout(LinkError):
    """The other side was silent for longer than the timeout."""


@dataclass(frozen=True)
class Message:
    kind: int
    parts: list[bytes]

    def json(self) -> Any:
        return json.loads(self.parts[0])


class Link:
    """One end of a connection. A timeout bounds each spell of silence; None waits for ever."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._selector = selectors.PollSelector()
        self._selector.register(connection, selectors.EVENT_READ)

    def send(self, kind: int, *parts: bytes, timeout: float | None = None) -> None:
        lengths = struct.pack(f"<{len(parts)}I", *map(len, parts))
        try:
            self._socket.settimeout(timeout)
            self._socket.sendall(b"".join((_HEADER.pack(kind, len(parts)), lengths, *parts)))
        except OSError as error:
            raise _broken(error, timeout) from error

    def send_json(self, kind: int, value: Any, timeout: float | None = None) -> None:
        self.send(kind, encode_json(value), timeout=timeout)

    def receive(self, timeout: float | None = None) -> Message:
        try:
            self._socket.settimeout(timeout)
            kind, count = _HEADER.unpack(self._read(_HEADER.size))
            lengths = struct.unpack(f"<{count}I", self._read(4 * count))
            body, parts, start = memoryview(self._read(sum(lengths))), [], 0
        except OSError as error:
            raise _broken(error, timeout) from error
        for length in lengths:
            parts.append(bytes(body[start : start + length]))
            start += length
        return Message(kind, parts)

    def readable(self, timeout: float = 0) -> bool:
        """Tells whether a message, or the end of the link, is waiting."""
        return bool(self._selector.select(timeout))

    def close(self) -> None:
        self._selector.close()
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            received = self._socket.recv_into(rest)
            if not received:
                raise ConnectionResetError
            rest = rest[received:]
        return data


def _broken(error: OSError, timeout: float | None) -> LinkError:
    if isinstance(error, TimeoutError) and timeout is not None:
        return LinkTimeout(f"was silent for {timeout:g} s")
    return LinkError("closed its link")
