"""The framing that envd and blockd both speak. docs/formats.md describes it."""

import asyncio
import struct
from collections.abc import Sequence
from typing import TypeAlias

# The version of envd's requests. A snapshot records it, because it holds its own envd.
ENVD_PROTOCOL = 1

OK = 0
ERROR = 1

_HEADER = struct.Struct("<IB")
_NUMBER = struct.Struct("<q")

Field: TypeAlias = "int | str | bytes | Sequence[Field]"


class Malformed(ValueError):
    """A frame that is too long, or lacks a field."""


def pack(*fields: Field) -> bytes:
    """Encode fields. A list is sent with its length, and a tuple as just its members."""
    parts = []
    for field in fields:
        if isinstance(field, int):
            parts.append(_NUMBER.pack(field))
        elif isinstance(field, str | bytes):
            data = field.encode(errors="surrogateescape") if isinstance(field, str) else field
            parts += [_NUMBER.pack(len(data)), data, b"\0"]
        else:
            parts.append(pack(*field) if isinstance(field, tuple) else pack(len(field), *field))
    return b"".join(parts)


def frame(kind: int, payload: bytes = b"") -> bytes:
    """Put a header before a payload."""
    return _HEADER.pack(len(payload), kind) + payload


async def read_frame(reader: asyncio.StreamReader, limit: int) -> tuple[int, bytes]:
    """Read a frame of at most `limit` bytes, and return its kind and its payload."""
    size, kind = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    if size > limit:
        raise Malformed(f"a frame of {size} bytes is over the limit of {limit}")
    return kind, await reader.readexactly(size)


def whole_frame(received: bytearray) -> tuple[int, bytes] | None:
    """Return the kind and the payload of the frame that these bytes begin, if all of it is here."""
    if len(received) < _HEADER.size:
        return None
    size, kind = _HEADER.unpack_from(received)
    end = _HEADER.size + size
    return (kind, bytes(received[_HEADER.size : end])) if len(received) >= end else None


class Fields:
    """A reader of a payload's fields, in order. It is true while something is left."""

    def __init__(self, payload: bytes) -> None:
        self._payload = payload
        self._position = 0

    def __bool__(self) -> bool:
        return self._position < len(self._payload)

    def _take(self, size: int) -> bytes:
        if not 0 <= size <= len(self._payload) - self._position:
            raise Malformed("a field runs past the end of its frame")
        self._position += size
        return self._payload[self._position - size : self._position]

    def number(self) -> int:
        """Read a signed 64-bit number."""
        return int.from_bytes(self._take(_NUMBER.size), "little", signed=True)

    def data(self) -> bytes:
        """Read a byte string."""
        data = self._take(self.number())
        self._take(1)
        return data

    def text(self) -> str:
        """Read a string, with invalid UTF-8 replaced."""
        return self.data().decode(errors="replace")
