"""ONC RPC over TCP (RFC 5531), and its encoding, XDR."""

import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from agentenv.runtime.network.relay import Streams

_LAST_FRAGMENT = 1 << 31
_MAX_CALL_BYTES = 2 << 20
_REPLY, _UNIX = 1, 1
_SUCCESS, _NO_SUCH_PROCEDURE, _GARBAGE = 0, 3, 4


def words(*values: int) -> bytes:
    """Encode unsigned 32-bit numbers."""
    return struct.pack(f">{len(values)}I", *values)


def longs(*values: int) -> bytes:
    """Encode unsigned 64-bit numbers."""
    return struct.pack(f">{len(values)}Q", *values)


def opaque(data: bytes) -> bytes:
    """Encode a byte string with its length."""
    return b"".join((words(len(data)), data, bytes(-len(data) % 4)))


class Arguments:
    """A reader of XDR values, in order."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def take(self, size: int) -> bytes:
        """Read bytes, and skip their padding."""
        start, self._at = self._at, self._at + size + -size % 4
        if self._at > len(self._data):
            raise struct.error("an argument runs past the end of its call")
        return self._data[start : start + size]

    def word(self) -> int:
        """Read an unsigned 32-bit number."""
        return int.from_bytes(self.take(4))

    def long(self) -> int:
        """Read an unsigned 64-bit number."""
        return int.from_bytes(self.take(8))

    def opaque(self) -> bytes:
        """Read a byte string with its length."""
        return self.take(self.word())


@dataclass(frozen=True)
class Call:
    """One remote procedure call."""

    program: int
    procedure: int
    # The caller's identity, as the guest claims it.
    uid: int
    gid: int
    groups: tuple[int, ...]
    arguments: Arguments


def _parse(arguments: Arguments) -> Call:
    _kind, _rpc_version, program, _version, procedure, flavor = (arguments.word() for _ in range(6))
    credentials = Arguments(arguments.opaque())
    _verifier_flavor, _verifier = arguments.word(), arguments.opaque()
    if flavor != _UNIX:
        return Call(program, procedure, 0, 0, (), arguments)
    _stamp, _host = credentials.word(), credentials.opaque()
    uid, gid = credentials.word(), credentials.word()
    groups = tuple(credentials.word() for _ in range(credentials.word()))
    return Call(program, procedure, uid, gid, groups, arguments)


async def serve(streams: Streams, answer: Callable[[Call], Awaitable[bytes | None]]) -> None:
    """Answer calls one at a time. `answer` returns None for a procedure that it lacks."""
    reader, writer = streams
    record = b""
    while True:
        is_last, size = divmod(int.from_bytes(await reader.readexactly(4)), _LAST_FRAGMENT)
        if len(record) + size > _MAX_CALL_BYTES:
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
