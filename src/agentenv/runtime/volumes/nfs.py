"""Serves one sandbox's volumes over NFS 3 (RFC 1813), on ONC RPC over TCP (RFC 5531).

NFS 3 keeps no state, so a mount lives through a pause, a fork and a restart of the server.
"""

import errno
import stat
import struct
import time
import zlib
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from agentenv.errors import FileError
from agentenv.host import probes
from agentenv.runtime.network.relay import Streams
from agentenv.runtime.network.rules import VOLUMES_PORT
from agentenv.runtime.network.slot import WORKLOAD
from agentenv.runtime.volumes.store import Volumes
from agentenv.runtime.volumes.tree import MAX_NAME_BYTES, Node, Tree, refusal

_LAST_FRAGMENT = 1 << 31
_MAX_CALL_BYTES = 2 << 20
_REPLY, _UNIX = 1, 1
_SUCCESS, _NO_SUCH_PROCEDURE, _GARBAGE = 0, 3, 4

MOUNT_OPTIONS = (
    f"vers=3,proto=tcp,addr={WORKLOAD.host_address},port={VOLUMES_PORT},mountproto=tcp,"
    f"mountaddr={WORKLOAD.host_address},mountport={VOLUMES_PORT},sec=sys,nolock,noacl,nordirplus,"
    "hard,timeo=100,actimeo=1,lookupcache=positive"
)

_NFS, _MOUNT = 100003, 100005
_MAX_TRANSFER_BYTES = 1 << 20
_MAX_FILE_BYTES = 1 << 43
_TYPES = {stat.S_IFREG: 1, stat.S_IFDIR: 2, stat.S_IFLNK: 5}
# NFS's other statuses have the same numbers as Linux's errors.
_STATUSES = {errno.ENAMETOOLONG: 63, errno.ENOTEMPTY: 66, errno.EDQUOT: 69, errno.ESTALE: 70}
_UNSUPPORTED = 10004
# By procedure: how many optional attributes follow a failure's status.
_ABSENT = (0, 0, 2, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 4, 3, 1, 1, 1, 1, 1, 2)
_UNCHECKED, _EXCLUSIVE = 0, 2
_UNSTABLE, _FILE_SYNC = 0, 2
_BILLION = 10**9
# What each of a mode's read, write and execute bits grants in a reply to ACCESS.
_ACCESS_RIGHTS = {0o4: 0x01, 0o2: 0x1C, 0o1: 0x22}

_Procedure = IntEnum(
    "_Procedure",
    "NULL GETATTR SETATTR LOOKUP ACCESS READLINK READ WRITE CREATE MKDIR SYMLINK MKNOD REMOVE RMDIR"
    " RENAME LINK READDIR READDIRPLUS FSSTAT FSINFO PATHCONF COMMIT",
    start=0,
)
_CREATED_KINDS: dict[int, int] = {
    _Procedure.CREATE: stat.S_IFREG,
    _Procedure.MKDIR: stat.S_IFDIR,
    _Procedure.SYMLINK: stat.S_IFLNK,
}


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


def _parse_call(arguments: Arguments) -> Call:
    _kind, _rpc_version, program, _version, procedure, flavor = (arguments.word() for _ in range(6))
    credentials = Arguments(arguments.opaque())
    _verifier_flavor, _verifier = arguments.word(), arguments.opaque()
    if flavor != _UNIX:
        return Call(program, procedure, 0, 0, (), arguments)
    _stamp, _host = credentials.word(), credentials.opaque()
    uid, gid = credentials.word(), credentials.word()
    groups = tuple(credentials.word() for _ in range(credentials.word()))
    return Call(program, procedure, uid, gid, groups, arguments)


def _handle(node: Node) -> bytes:
    return opaque(longs(node.id) + node.volume_id.encode())


def _attributes(node: Node) -> bytes:
    size = len(node.target) or node.size
    times = [*divmod(node.modified_ns, _BILLION)] * 2 + [*divmod(node.changed_ns, _BILLION)]
    kind = _TYPES[stat.S_IFMT(node.mode)]
    links = max(1, node.links)
    identity = longs(size, size, 0, zlib.crc32(node.volume_id.encode()), node.id)
    return (
        words(kind, stat.S_IMODE(node.mode), links, node.uid, node.gid) + identity + words(*times)
    )


def _post_op_attributes(node: Node) -> bytes:
    return words(1) + _attributes(node)


def _wcc_data(node: Node) -> bytes:
    """Encode a changed node's attributes, without those from before the change."""
    return words(0) + _post_op_attributes(node)


def _parse_attributes(arguments: Arguments) -> dict[str, Any]:
    values = {name: arguments.word() for name in ("mode", "uid", "gid") if arguments.word()}
    if arguments.word():
        values["size"] = arguments.long()
    for name in ("accessed_ns", "modified_ns"):
        if how := arguments.word():
            given = arguments.word() * _BILLION + arguments.word() % _BILLION if how == 2 else None
            values[name] = time.time_ns() if given is None else given
    values.pop("accessed_ns", None)
    return values


class Exports:
    """The NFS server of the volumes that one sandbox may mount.

    The guest's kernel checks its own users' rights. Its root may do anything in a volume.
    """

    def __init__(self, volumes: Volumes, allowed: Collection[str]) -> None:
        self._volumes = volumes
        self._allowed = allowed
        # It changes when writes that were not committed may have been lost.
        self._verifier = probes.boot_id().encode()[:8]
        self._handlers: dict[int, Callable[[Call, Node], Awaitable[bytes]]] = {
            _Procedure.GETATTR: self._get_attributes,
            _Procedure.SETATTR: self._set_attributes,
            _Procedure.LOOKUP: self._look_up,
            _Procedure.ACCESS: self._access,
            _Procedure.READLINK: self._read_link,
            _Procedure.READ: self._read,
            _Procedure.WRITE: self._write,
            **dict.fromkeys(_CREATED_KINDS, self._create),
            _Procedure.REMOVE: self._remove,
            _Procedure.RMDIR: self._remove,
            _Procedure.RENAME: self._rename,
            _Procedure.LINK: self._link,
            _Procedure.READDIR: self._list,
            _Procedure.FSSTAT: self._measure,
            _Procedure.FSINFO: self._describe_transfers,
            _Procedure.PATHCONF: self._describe_names,
            _Procedure.COMMIT: self._commit,
        }

    async def serve(self, streams: Streams) -> None:
        """Answer the calls on one connection, one at a time."""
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
                result = await self._answer(_parse_call(Arguments(record[4:])))
                status = _NO_SUCH_PROCEDURE if result is None else _SUCCESS
            except (struct.error, OverflowError):
                result, status = None, _GARBAGE
            reply = record[:4] + words(_REPLY, 0, 0, 0, status) + (result or b"")
            writer.write(words(_LAST_FRAGMENT | len(reply)) + reply)
            await writer.drain()
            record = b""

    async def _answer(self, call: Call) -> bytes | None:
        """Return a call's encoded result, or None if there is no such procedure."""
        if call.procedure == _Procedure.NULL:
            return b""
        if (call.program, call.procedure) == (_MOUNT, 1):
            volume_id = call.arguments.opaque().decode(errors="replace").strip("/")
            if volume_id not in self._allowed or not await self._volumes.listed(id=volume_id):
                return words(errno.ENOENT)
            return words(0) + _handle(await self._volumes.run(volume_id, Tree.root)) + words(1, 1)
        if call.program != _NFS or call.procedure >= len(_ABSENT):
            return None
        status = _UNSUPPORTED
        try:
            if handler := self._handlers.get(call.procedure):
                return words(0) + await handler(call, await self._node(call))
        except FileError as error:
            status = _STATUSES.get(error.code, error.code)
        return words(status, *[0] * _ABSENT[call.procedure])

    async def _node(self, call: Call, beside: Node | None = None) -> Node:
        """Read a file handle, whose node must be in the same volume as `beside`."""
        handle = call.arguments.opaque()
        volume_id, number = handle[8:].decode(errors="replace"), int.from_bytes(handle[1:8])
        if volume_id not in self._allowed:
            raise refusal(errno.ESTALE)
        if beside and beside.volume_id != volume_id:
            raise refusal(errno.EXDEV)
        return await self._volumes.run(volume_id, lambda tree: tree.get(number))

    async def _change(self, directory: Node, work: Callable[[Tree, Node], object]) -> bytes:
        """Change a directory in one transaction, and encode its new attributes."""

        def transaction(tree: Tree) -> bytes:
            work(tree, tree.get(directory.id))
            return _wcc_data(tree.get(directory.id))

        return await self._volumes.run(directory.volume_id, transaction)

    async def _get_attributes(self, _: Call, node: Node) -> bytes:
        return _attributes(node)

    async def _access(self, call: Call, node: Node) -> bytes:
        if call.uid == 0:
            # Root may search any directory, and run a file that anybody may run.
            bits = 0o7 if node.mode & (stat.S_IFDIR | 0o111) else 0o6
        elif call.uid == node.uid:
            bits = node.mode >> 6
        elif node.gid in (call.gid, *call.groups):
            bits = node.mode >> 3
        else:
            bits = node.mode
        granted = sum(rights for bit, rights in _ACCESS_RIGHTS.items() if bits & bit)
        return _post_op_attributes(node) + words(call.arguments.word() & granted)

    async def _read_link(self, _: Call, node: Node) -> bytes:
        return _post_op_attributes(node) + opaque(node.target)

    async def _describe_transfers(self, _: Call, node: Node) -> bytes:
        # For reads and for writes: the largest size, the best size, and the best multiple.
        sizes = words(_MAX_TRANSFER_BYTES, _MAX_TRANSFER_BYTES, 4096) * 2 + words(32768)
        return _post_op_attributes(node) + sizes + longs(_MAX_FILE_BYTES) + words(0, 1, 0x1B)

    async def _describe_names(self, _: Call, node: Node) -> bytes:
        return _post_op_attributes(node) + words(65000, MAX_NAME_BYTES, 1, 1, 0, 1)

    async def _apply(self, node: Node, values: dict[str, Any]) -> Node:
        if "size" in values:
            await self._volumes.truncate(node, min(values.pop("size"), _MAX_FILE_BYTES))
        if "mode" in values:
            values["mode"] = stat.S_IFMT(node.mode) | stat.S_IMODE(values["mode"] & 0xFFFF)
        return await self._volumes.run(
            node.volume_id, lambda tree: tree.change(tree.get(node.id), **values)
        )

    async def _set_attributes(self, call: Call, node: Node) -> bytes:
        return _wcc_data(await self._apply(node, _parse_attributes(call.arguments)))

    async def _look_up(self, call: Call, directory: Node) -> bytes:
        name = call.arguments.opaque()
        node = await self._volumes.run(
            directory.volume_id, lambda tree: tree.child(directory, name)
        )
        return _handle(node) + _post_op_attributes(node) + _post_op_attributes(directory)

    async def _read(self, call: Call, node: Node) -> bytes:
        offset, length = call.arguments.long(), min(call.arguments.word(), _MAX_TRANSFER_BYTES)
        data = await self._volumes.read(node, offset, length)
        return (
            _post_op_attributes(node)
            + words(len(data), offset + len(data) >= node.size)
            + opaque(data)
        )

    async def _write(self, call: Call, node: Node) -> bytes:
        offset, _, is_stable = call.arguments.long(), call.arguments.word(), call.arguments.word()
        data = call.arguments.opaque()
        node = await self._volumes.write(node, offset, data)
        if is_stable:
            await self._volumes.sync(node)
        how = _FILE_SYNC if is_stable else _UNSTABLE
        return _wcc_data(node) + words(len(data), how) + self._verifier

    async def _commit(self, _: Call, node: Node) -> bytes:
        await self._volumes.sync(node)
        return _wcc_data(node) + self._verifier

    async def _create(self, call: Call, directory: Node) -> bytes:
        kind = _CREATED_KINDS[call.procedure]
        name = call.arguments.opaque()
        how = call.arguments.word() if kind == stat.S_IFREG else None
        values = {} if how == _EXCLUSIVE else _parse_attributes(call.arguments)
        target = call.arguments.opaque() if kind == stat.S_IFLNK else b""
        if len(target) > 4095:
            raise refusal(errno.ENAMETOOLONG)

        def create(tree: Tree) -> Node:
            found = tree.find(tree.get(directory.id), name) if how == _UNCHECKED else None
            if found:
                return found
            mode = kind | stat.S_IMODE(values.get("mode", 0o600) & 0xFFFF)
            return tree.link(directory, name, tree.new_node(mode, call.uid, call.gid, target))

        node = await self._volumes.run(directory.volume_id, create)
        values.pop("mode", None)
        node = await self._apply(node, values) if values else node
        return (
            words(1)
            + _handle(node)
            + _post_op_attributes(node)
            + await self._change(directory, lambda *_: 0)
        )

    async def _remove(self, call: Call, directory: Node) -> bytes:
        name = call.arguments.opaque()
        return await self._change(directory, lambda tree, fresh: tree.unlink(fresh, name))

    async def _rename(self, call: Call, source: Node) -> bytes:
        old, destination = call.arguments.opaque(), await self._node(call, source)
        new = call.arguments.opaque()
        return words(0, 0) + await self._change(
            destination, lambda tree, fresh: tree.rename(source, old, fresh, new)
        )

    async def _link(self, call: Call, node: Node) -> bytes:
        directory, name = await self._node(call, node), call.arguments.opaque()
        if node.is_directory:
            raise refusal(errno.EPERM)
        return words(0) + await self._change(
            directory, lambda tree, fresh: tree.link(fresh, name, tree.get(node.id))
        )

    async def _list(self, call: Call, directory: Node) -> bytes:
        cookie, _, room = call.arguments.long(), call.arguments.long(), call.arguments.word()
        count = max(1, (min(room, _MAX_TRANSFER_BYTES) - 256) // (MAX_NAME_BYTES + 25))
        found = await self._volumes.run(
            directory.volume_id, lambda tree: tree.listing(directory, cookie - 2, count)
        )
        dots = [(-1, b".", directory.id), (0, b"..", directory.parent)][cookie:]
        listed = [
            words(1) + longs(node) + opaque(name) + longs(at + 2) for at, name, node in dots + found
        ]
        return (
            _post_op_attributes(directory)
            + longs(0)
            + b"".join(listed)
            + words(0, len(found) < count)
        )

    async def _measure(self, _: Call, node: Node) -> bytes:
        size = self._volumes.limit
        free = max(0, size - await self._volumes.run(node.volume_id, Tree.used_bytes))
        return (
            _post_op_attributes(node)
            + longs(size, free, free, size >> 12, free >> 12, free >> 12)
            + words(0)
        )
