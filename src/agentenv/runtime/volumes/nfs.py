"""Serves one sandbox's volumes over NFS 3 (RFC 1813), which keeps no state, so that a mount lives
through a pause, a fork and a restart of the server."""

import errno
import stat
import time
import zlib
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from agentenv.errors import FileError
from agentenv.host import probes
from agentenv.runtime.network.relay import Streams
from agentenv.runtime.network.rules import VOLUMES_PORT
from agentenv.runtime.network.slot import WORKLOAD
from agentenv.runtime.volumes import rpc
from agentenv.runtime.volumes.rpc import Arguments, Call, longs, opaque, words
from agentenv.runtime.volumes.store import Volumes
from agentenv.runtime.volumes.tree import LONGEST_NAME, Node, Tree, refusal

MOUNT_OPTIONS = (
    f"vers=3,proto=tcp,addr={WORKLOAD.host_address},port={VOLUMES_PORT},mountproto=tcp,"
    f"mountaddr={WORKLOAD.host_address},mountport={VOLUMES_PORT},sec=sys,nolock,noacl,nordirplus,"
    "hard,timeo=100,actimeo=1,lookupcache=positive"
)

_NFS, _MOUNT = 100003, 100005
_TRANSFER = 1 << 20
_LARGEST_FILE = 1 << 43
_TYPES = {stat.S_IFREG: 1, stat.S_IFDIR: 2, stat.S_IFLNK: 5}
# The others are Linux's own numbers.
_STATUSES = {errno.ENAMETOOLONG: 63, errno.ENOTEMPTY: 66, errno.EDQUOT: 69, errno.ESTALE: 70}
_UNSUPPORTED = 10004
# By procedure: how many optional attributes follow a failure's status.
_ABSENT = (0, 0, 2, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 4, 3, 1, 1, 1, 1, 1, 2)
_UNCHECKED, _EXCLUSIVE = 0, 2
_UNSTABLE, _FILE_SYNC = 0, 2
_BILLION = 10**9


def _handle(node: Node) -> bytes:
    return opaque(longs(node.id) + node.volume_id.encode())


def _attributes(node: Node) -> bytes:
    size = len(node.target) or node.size
    times = [*divmod(node.modified_ns, _BILLION)] * 2 + [*divmod(node.changed_ns, _BILLION)]
    kind, links = _TYPES[stat.S_IFMT(node.mode)], max(1, node.links)
    identity = longs(size, size, 0, zlib.crc32(node.volume_id.encode()), node.id)
    return (
        words(kind, stat.S_IMODE(node.mode), links, node.uid, node.gid) + identity + words(*times)
    )


def _after(node: Node) -> bytes:
    return words(1) + _attributes(node)


def _changed(node: Node) -> bytes:
    return words(0) + _after(node)


def _wanted(arguments: Arguments) -> dict[str, Any]:
    values = {name: arguments.word() for name in ("mode", "uid", "gid") if arguments.word()}
    values |= {"size": arguments.long()} if arguments.word() else {}
    for name in ("accessed_ns", "modified_ns"):
        if how := arguments.word():
            given = arguments.word() * _BILLION + arguments.word() % _BILLION if how == 2 else None
            values[name] = time.time_ns() if given is None else given
    values.pop("accessed_ns", None)
    return values


class Exports:
    """The guest's kernel checks its own users' rights. Its root may do anything in a volume."""

    def __init__(self, volumes: Volumes, allowed: Collection[str]) -> None:
        self._volumes, self._allowed = volumes, allowed
        # It changes when writes that were not committed may have been lost.
        self._verifier = probes.boot_id().encode()[:8]
        self._procedures: dict[int, Callable[[Call, Node], Awaitable[bytes]]] = {
            **dict.fromkeys((1, 4, 5, 19, 20), self._describe),
            **dict.fromkeys((8, 9, 10), self._create),
            **dict.fromkeys((12, 13), self._remove),
            2: self._set,
            3: self._look_up,
            6: self._read,
            7: self._write,
            14: self._rename,
            15: self._link,
            16: self._list,
            18: self._measure,
            21: self._commit,
        }

    async def serve(self, streams: Streams) -> None:
        await rpc.serve(streams, self._answer)

    async def _answer(self, call: Call) -> bytes | None:
        if call.procedure == 0:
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
            if procedure := self._procedures.get(call.procedure):
                return words(0) + await procedure(call, await self._node(call))
        except FileError as error:
            status = _STATUSES.get(error.code, error.code)
        return words(status, *[0] * _ABSENT[call.procedure])

    async def _node(self, call: Call, beside: Node | None = None) -> Node:
        handle = call.arguments.opaque()
        volume_id, number = handle[8:].decode(errors="replace"), int.from_bytes(handle[1:8])
        if volume_id not in self._allowed:
            raise refusal(errno.ESTALE)
        if beside and beside.volume_id != volume_id:
            raise refusal(errno.EXDEV)
        return await self._volumes.run(volume_id, lambda tree: tree.get(number))

    async def _change(self, directory: Node, work: Callable[[Tree, Node], object]) -> bytes:
        def transaction(tree: Tree) -> bytes:
            work(tree, tree.get(directory.id))
            return _changed(tree.get(directory.id))

        return await self._volumes.run(directory.volume_id, transaction)

    async def _describe(self, call: Call, node: Node) -> bytes:
        if call.procedure == 1:
            return _attributes(node)
        if call.procedure == 4:
            shift = 6 if call.uid == node.uid else 3 * (node.gid in (call.gid, *call.groups))
            bits = node.mode >> shift if call.uid else 6 | bool(node.mode & 0o40111)
            granted = 0x01 * bool(bits & 4) | 0x1C * bool(bits & 2) | 0x22 * bool(bits & 1)
            return _after(node) + words(call.arguments.word() & granted)
        if call.procedure == 5:
            return _after(node) + opaque(node.target)
        if call.procedure == 19:
            sizes = words(_TRANSFER, _TRANSFER, 4096, _TRANSFER, _TRANSFER, 4096, 32768)
            return _after(node) + sizes + longs(_LARGEST_FILE) + words(0, 1, 0x1B)
        return _after(node) + words(65000, LONGEST_NAME, 1, 1, 0, 1)

    async def _apply(self, node: Node, values: dict[str, Any]) -> Node:
        if "size" in values:
            await self._volumes.truncate(node, min(values.pop("size"), _LARGEST_FILE))
        if "mode" in values:
            values["mode"] = stat.S_IFMT(node.mode) | stat.S_IMODE(values["mode"] & 0xFFFF)
        return await self._volumes.run(
            node.volume_id, lambda tree: tree.change(tree.get(node.id), **values)
        )

    async def _set(self, call: Call, node: Node) -> bytes:
        return _changed(await self._apply(node, _wanted(call.arguments)))

    async def _look_up(self, call: Call, directory: Node) -> bytes:
        name = call.arguments.opaque()
        node = await self._volumes.run(
            directory.volume_id, lambda tree: tree.child(directory, name)
        )
        return _handle(node) + _after(node) + _after(directory)

    async def _read(self, call: Call, node: Node) -> bytes:
        offset, length = call.arguments.long(), min(call.arguments.word(), _TRANSFER)
        data = await self._volumes.read(node, offset, length)
        return _after(node) + words(len(data), offset + len(data) >= node.size) + opaque(data)

    async def _write(self, call: Call, node: Node) -> bytes:
        offset, _, is_stable = call.arguments.long(), call.arguments.word(), call.arguments.word()
        node = await self._volumes.write(node, offset, data := call.arguments.opaque())
        if is_stable:
            await self._volumes.sync(node)
        how = _FILE_SYNC if is_stable else _UNSTABLE
        return _changed(node) + words(len(data), how) + self._verifier

    async def _commit(self, _: Call, node: Node) -> bytes:
        await self._volumes.sync(node)
        return _changed(node) + self._verifier

    async def _create(self, call: Call, directory: Node) -> bytes:
        kind = {8: stat.S_IFREG, 9: stat.S_IFDIR, 10: stat.S_IFLNK}[call.procedure]
        name = call.arguments.opaque()
        how = call.arguments.word() if kind == stat.S_IFREG else None
        values = {} if how == _EXCLUSIVE else _wanted(call.arguments)
        if len(target := call.arguments.opaque() if kind == stat.S_IFLNK else b"") > 4095:
            raise refusal(errno.ENAMETOOLONG)

        def create(tree: Tree) -> Node:
            if how == _UNCHECKED and (found := tree.find(tree.get(directory.id), name)):
                return found
            mode = kind | stat.S_IMODE(values.get("mode", 0o600) & 0xFFFF)
            return tree.link(directory, name, tree.new_node(mode, call.uid, call.gid, target))

        node = await self._volumes.run(directory.volume_id, create)
        values.pop("mode", None)
        node = await self._apply(node, values) if values else node
        return words(1) + _handle(node) + _after(node) + await self._change(directory, lambda *_: 0)

    async def _remove(self, call: Call, directory: Node) -> bytes:
        name = call.arguments.opaque()
        return await self._change(directory, lambda tree, now: tree.unlink(now, name))

    async def _rename(self, call: Call, source: Node) -> bytes:
        old, destination = call.arguments.opaque(), await self._node(call, source)
        new = call.arguments.opaque()
        return words(0, 0) + await self._change(
            destination, lambda tree, now: tree.rename(source, old, now, new)
        )

    async def _link(self, call: Call, node: Node) -> bytes:
        directory, name = await self._node(call, node), call.arguments.opaque()
        if node.is_directory:
            raise refusal(errno.EPERM)
        return words(0) + await self._change(
            directory, lambda tree, now: tree.link(now, name, tree.get(node.id))
        )

    async def _list(self, call: Call, directory: Node) -> bytes:
        cookie, _, room = call.arguments.long(), call.arguments.long(), call.arguments.word()
        count = max(1, (min(room, _TRANSFER) - 256) // (LONGEST_NAME + 25))
        found = await self._volumes.run(
            directory.volume_id, lambda tree: tree.listing(directory, cookie - 2, count)
        )
        dots = [(-1, b".", directory.id), (0, b"..", directory.parent)][cookie:]
        listed = [
            words(1) + longs(node) + opaque(name) + longs(at + 2) for at, name, node in dots + found
        ]
        return _after(directory) + longs(0) + b"".join(listed) + words(0, len(found) < count)

    async def _measure(self, _: Call, node: Node) -> bytes:
        size = self._volumes.limit
        free = max(0, size - await self._volumes.run(node.volume_id, Tree.used_bytes))
        return _after(node) + longs(size, free, free, size >> 12, free >> 12, free >> 12) + words(0)
