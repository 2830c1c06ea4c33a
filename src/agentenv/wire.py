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
    """A frame is too long, or lacks a field."""


def pack(*fields: Field) -> bytes:
    """A list is sent with its length, a tuple as just its members."""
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
    return _HEADER.pack(len(payload), kind) + payload


async def read_frame(reader: asyncio.StreamReader, limit: int) -> tuple[int, bytes]:
    size, kind = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    if size > limit:
        raise Malformed(f"a frame of {size} bytes is over the limit of {limit}")
    return kind, await reader.readexactly(size)


class Fields:
    """Takes a payload apart, in order. True while something is left."""

    def __init__(self, payload: bytes) -> None:
        self._payload = payload
        self._taken = 0

    def __bool__(self) -> bool:
        return self._taken < len(self._payload)

    def _take(self, size: int) -> bytes:
        if not 0 <= size <= len(self._payload) - self._taken:
            raise Malformed("a field runs past the end of its frame")
        self._taken += size
        return self._payload[self._taken - size : self._taken]

    def number(self) -> int:
        return int.from_bytes(self._take(_NUMBER.size), "little", signed=True)

    def data(self) -> bytes:
        data = self._take(self.number())
        self._take(1)
        return data

    def text(self) -> str:
        return self.data().decode(errors="replace")
