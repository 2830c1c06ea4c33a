"""ONC RPC over TCP (RFC 5531), and its encoding, XDR."""

import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from agentenv.runtime.network.relay import Streams

_LAST_FRAGMENT = 1 << 31
_LARGEST_CALL = 2 << 20
_REPLY, _UNIX = 1, 1
_SUCCESS, _NO_SUCH_PROCEDURE, _GARBAGE = 0, 3, 4


def words(*values: int) -> bytes:
    return struct.pack(f">{len(values)}I", *values)


def longs(*values: int) -> bytes:
    return struct.pack(f">{len(values)}Q", *values)


def opaque(data: bytes) -> bytes:
    return b"".join((words(len(data)), data, bytes(-len(data) % 4)))


class Arguments:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size + -size % 4
        if self._at > len(self._data):
            raise struct.error("an argument runs past the end of its call")
        return self._data[start : start + size]

    def word(self) -> int:
        return int.from_bytes(self.take(4))

    def long(self) -> int:
        return int.from_bytes(self.take(8))

    def opaque(self) -> bytes:
        return self.take(self.word())


@dataclass(frozen=True)
class Call:
    program: int
    procedure: int
    # As the guest claims.
    uid: int
    gid: int
    groups: tuple[int, ...]
    arguments: Arguments


def _parse(arguments: Arguments) -> Call:
    _kind, _rpc_version, program, _version, procedure, flavor = (arguments.word() for _ in range(6))
    credentials, _, _ = Arguments(arguments.opaque()), arguments.word(), arguments.opaque()
    if flavor != _UNIX:
        return Call(program, procedure, 0, 0, (), arguments)
    _stamp, _host = credentials.word(), credentials.opaque()
    uid, gid = credentials.word(), credentials.word()
    groups = tuple(credentials.word() for _ in range(credentials.word()))
    return Call(program, procedure, uid, gid, groups, arguments)


async def serve(streams: Streams, answer: Callable[[Call], Awaitable[bytes | None]]) -> None:
    """One call at a time. `answer` gives None for a procedure that it does not have."""
    reader, writer = streams
    record = b""
    while True:
        is_last, size = divmod(int.from_bytes(await reader.readexactly(4)), _LAST_FRAGMENT)
        if len(record) + size > _LARGEST_CALL:
            return
        record += await reader.readexactly(size)
        if not is_last:
            continue
        try:
            result = await answer(_parse(Arguments(record[4:])))
            status = _NO_SUCH_PROCEDURE if result is None else _SUCCESS
        except (struct.error, OverflowError):
            result, status = None, _GARBAGE
        reply = record[:4] + words(_REPLY, 0, 0, 0, status) + (result or b"")
        writer.write(words(_LAST_FRAGMENT | len(reply)) + reply)
        await writer.drain()
        record = b""
