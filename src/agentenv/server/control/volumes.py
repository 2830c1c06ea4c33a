"""E2B's routes for volumes and their content."""

import errno
import os
import posixpath
import stat
from collections.abc import AsyncIterator
from typing import Annotated, NotRequired

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from pydantic import Field
from starlette.responses import StreamingResponse
from typing_extensions import TypedDict

from agentenv.errors import InvalidRequest, TooLarge
from agentenv.runtime.volumes.store import Volume, Volumes
from agentenv.runtime.volumes.tree import Node, Tree, refusal
from agentenv.server.control.dependencies import Access, ThisNode
from agentenv.server.control.keys import AllKeys
from agentenv.server.control.serialization import raw_body, rfc3339
from agentenv.server.http.bodies import StrictBody, Text
from agentenv.storage.catalog import owners

router = APIRouter(prefix="/volumes")
content_router = APIRouter(prefix="/volumecontent/{volume_id}")

MAX_LISTED = 20_000

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
# The first user of an image, who is `user` in `base`.
_OWNER = 1000
_FILE_MODE = stat.S_IFREG | 0o644
_DIRECTORY_MODE = stat.S_IFDIR | 0o755
_OCTET_STREAM = "application/octet-stream"
_PIECE_BYTES = 1 << 20

Id = Annotated[int | None, Field(ge=0, lt=2**32)]
Mode = Annotated[int | None, Field(ge=0, le=0o7777)]


class NewVolume(StrictBody):
    """A request to create a volume."""

    name: Text


class Attributes(StrictBody):
    """A file's owner, group and mode. Each that is left out stays as it is."""

    uid: Id = None
    gid: Id = None
    mode: Mode = None

    def apply(self, tree: Tree, inode: Node) -> Node:
        """Give an inode those attributes that are set."""
        changes = self.model_dump(exclude_none=True)
        if self.mode is not None:
            changes["mode"] = stat.S_IFMT(inode.mode) | self.mode
        return tree.change(inode, **changes)


class ListedVolume(TypedDict):
    """A volume in a list."""

    volumeID: str
    name: str


class VolumeHandle(ListedVolume):
    """A volume, with what a client needs to reach its content."""

    token: str
    domain: NotRequired[str]


class VolumeEntry(TypedDict):
    """A file, a directory or a link in a volume."""

    name: str
    path: str
    size: int
    type: str
    mode: int
    uid: int
    gid: int
    ctime: str
    atime: str
    mtime: str
    target: NotRequired[str]


async def _attributes(uid: Id = None, gid: Id = None, mode: Mode = None) -> Attributes:
    return Attributes(uid=uid, gid=gid, mode=mode)


async def _path(path: Annotated[str, Query(max_length=4095)]) -> bytes:
    return os.fsencode(posixpath.normpath(f"/{path.lstrip('/')}"))


Wanted = Annotated[Attributes, Depends(_attributes)]
VolumePath = Annotated[bytes, Depends(_path)]


def _describe(path: bytes, inode: Node) -> VolumeEntry:
    text = path.decode(errors="replace")
    entry: VolumeEntry = {
        "name": posixpath.basename(text) or "/",
        "path": text,
        "size": inode.size,
        "type": _KINDS[stat.S_IFMT(inode.mode)],
        "mode": stat.S_IMODE(inode.mode),
        "uid": inode.uid,
        "gid": inode.gid,
        "ctime": rfc3339(inode.changed_ns // 1000),
        "atime": rfc3339(inode.modified_ns // 1000),
        "mtime": rfc3339(inode.modified_ns // 1000),
    }
    if inode.target:
        entry["target"] = inode.target.decode(errors="replace")
    return entry


def _new_inode(tree: Tree, mode: int, wanted: Attributes) -> Node:
    return wanted.apply(tree, tree.new_node(mode, _OWNER, _OWNER))


def _make_directories(tree: Tree, path: bytes, wanted: Attributes) -> Node:
    directory = tree.root()
    walked = b""
    for name in filter(None, path.split(b"/")):
        walked += b"/" + name
        if not tree.find(directory, name):
            tree.link(directory, name, _new_inode(tree, _DIRECTORY_MODE, wanted))
        directory = tree.walk(walked)
    if not directory.is_directory:
        raise refusal(errno.ENOTDIR)
    return directory


def _listing(tree: Tree, path: bytes, depth: int) -> list[tuple[bytes, Node]]:
    found = []
    pending = [(path.rstrip(b"/"), tree.walk(path), depth)]
    while pending:
        prefix, directory, levels = pending.pop()
        for _, name, number in tree.listing(directory, 0, MAX_LISTED + 1):
            child_path, child = prefix + b"/" + name, tree.get(number)
            found.append((child_path, child))
            if child.is_directory and levels > 1:
                pending.append((child_path, child, levels - 1))
        if len(found) > MAX_LISTED:
            raise TooLarge(f"the listing has over {MAX_LISTED} entries; lower the depth")
    return sorted(found, key=lambda pair: pair[0])


def _remove(tree: Tree, path: bytes) -> None:
    parent, name = posixpath.split(path)
    if not name:
        raise InvalidRequest(
            "a volume's root cannot be removed; remove what is in it, or delete the volume"
        )
    pending = [(tree.walk(parent), name)]
    while pending:
        inode = tree.child(*pending[-1])
        children = tree.listing(inode, 0, 1000) if inode.is_directory else ()
        if children:
            pending += [(inode, child) for _, child, _ in children]
        else:
            tree.unlink(*pending.pop())


async def _handle(volume: Volume, node: ThisNode, access: Access, keys: AllKeys) -> VolumeHandle:
    caller = owners.current.get()
    # A key that has just been deleted must not get the operator's token.
    digest = (await keys.digest_of(caller) or "deleted") if caller else None
    token = access.credentials.volume_token(volume.id, digest)
    handle: VolumeHandle = {"volumeID": volume.id, "name": volume.name, "token": token}
    if node.settings.sandbox_proxy.domains:
        handle["domain"] = access.domain
    return handle


@router.post("", status_code=201)
async def create_volume(
    node: ThisNode, access: Access, keys: AllKeys, body: NewVolume
) -> VolumeHandle:
    """Create an empty volume."""
    return await _handle(await node.runtime.volumes.create(body.name), node, access, keys)


@router.get("")
async def list_volumes(node: ThisNode) -> list[ListedVolume]:
    """List the key's own volumes."""
    own = await node.runtime.volumes.listed(owner=owners.current.get())
    return [{"volumeID": volume.id, "name": volume.name} for volume in own]


@router.get("/{volume_id}")
async def describe_volume(
    node: ThisNode, access: Access, keys: AllKeys, volume_id: str
) -> VolumeHandle:
    """Describe a volume, with the token for its content."""
    return await _handle(await node.runtime.volumes.get(id=volume_id), node, access, keys)


@router.delete("/{volume_id}", status_code=204)
async def delete_volume(node: ThisNode, volume_id: str) -> None:
    """Delete a volume and its content."""
    await node.runtime.volumes.delete(volume_id)


async def _authorized(
    node: ThisNode,
    access: Access,
    keys: AllKeys,
    volume_id: str,
    authorization: Annotated[str, Header()] = "",
) -> Volumes:
    """Check the volume's token, which stands in for an API key, and return the store."""
    owner = await node.runtime.volumes.owner_of(volume_id)
    digest = await keys.digest_of(owner) if owner else None
    access.credentials.check_volume_token(volume_id, digest, authorization.partition(" ")[2])
    await node.runtime.volumes.get(id=volume_id)
    return node.runtime.volumes


Store = Annotated[Volumes, Depends(_authorized)]


@content_router.get("/path")
async def describe_path(volumes: Store, volume_id: str, path: VolumePath) -> VolumeEntry:
    """Describe a path, without following a link at its end."""
    inode = await volumes.run(volume_id, lambda tree: tree.walk(path, follow=False))
    return _describe(path, inode)


@content_router.patch("/path")
async def change_path(
    volumes: Store, volume_id: str, path: VolumePath, body: Attributes
) -> VolumeEntry:
    """Change a path's owner or mode."""
    inode = await volumes.run(volume_id, lambda tree: body.apply(tree, tree.walk(path)))
    return _describe(path, inode)


@content_router.delete("/path", status_code=204)
async def remove_path(volumes: Store, volume_id: str, path: VolumePath) -> None:
    """Remove a path and all that is under it."""
    await volumes.run(volume_id, lambda tree: _remove(tree, path))


@content_router.get("/dir")
async def list_directory(
    volumes: Store, volume_id: str, path: VolumePath, depth: int = 1
) -> list[VolumeEntry]:
    """List a directory down to a depth."""
    found = await volumes.run(volume_id, lambda tree: _listing(tree, path, depth))
    return [_describe(entry_path, inode) for entry_path, inode in found]


@content_router.post("/dir", status_code=201)
async def make_directory(
    volumes: Store, volume_id: str, path: VolumePath, wanted: Wanted, force: bool = False
) -> VolumeEntry:
    """Make a directory. With `force`, make its parents too, and accept one that exists."""

    def make(tree: Tree) -> Node:
        if force:
            return _make_directories(tree, path, wanted)
        parent, name = posixpath.split(path)
        return tree.link(tree.walk(parent), name, _new_inode(tree, _DIRECTORY_MODE, wanted))

    return _describe(path, await volumes.run(volume_id, make))


@content_router.get("/file", response_class=Response, responses={200: raw_body(_OCTET_STREAM)})
async def read_file(volumes: Store, volume_id: str, path: VolumePath) -> Response:
    """Stream a file's content."""
    inode = await volumes.run(volume_id, lambda tree: tree.walk(path))
    # Errors come before the first piece, while there can still be a status.
    first = await volumes.read(inode, 0, _PIECE_BYTES)

    async def pieces() -> AsyncIterator[bytes]:
        yield first
        for offset in range(_PIECE_BYTES, inode.size, _PIECE_BYTES):
            yield await volumes.read(inode, offset, _PIECE_BYTES)

    headers = {"Content-Length": str(inode.size), "Content-Type": _OCTET_STREAM}
    return StreamingResponse(pieces(), headers=headers)


@content_router.put("/file", status_code=201)
async def write_file(
    volumes: Store,
    volume_id: str,
    path: VolumePath,
    wanted: Wanted,
    request: Request,
    force: bool = False,
) -> VolumeEntry:
    """Write a file, which appears whole or not at all. `force` makes parents and replaces."""
    parent, name = posixpath.split(path)

    def link_draft(tree: Tree) -> Node:
        ownership = wanted.model_copy(update={"mode": None})
        directory = _make_directories(tree, parent, ownership) if force else tree.walk(parent)
        if found := tree.find(directory, name or b"."):
            if found.is_directory or not force:
                raise refusal(errno.EISDIR if found.is_directory else errno.EEXIST)
            tree.unlink(directory, name)
        return tree.link(directory, name, tree.get(draft.id))

    drafting = volumes.drafting(volume_id, lambda tree: _new_inode(tree, _FILE_MODE, wanted))
    async with drafting as draft:
        offset = 0
        buffer = bytearray()
        async for piece in request.stream():
            buffer += piece
            # The last piece is empty.
            if len(buffer) >= _PIECE_BYTES or not piece:
                await volumes.write(draft, offset, bytes(buffer))
                offset += len(buffer)
                buffer.clear()
        await volumes.sync(draft)
        inode = await volumes.run(volume_id, link_draft)
    await volumes.sync(inode)
    return _describe(path, inode)
