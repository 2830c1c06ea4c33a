"""E2B's routes for volumes and their content."""

import errno
import os
import posixpath
import stat
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from pydantic import Field
from starlette.responses import JSONResponse, StreamingResponse

from agentenv.errors import InvalidRequest, TooLarge
from agentenv.runtime.volumes.store import Volume, Volumes
from agentenv.runtime.volumes.tree import Node, Tree, refusal
from agentenv.server.control.serialization import rfc3339
from agentenv.server.credentials import Credentials
from agentenv.server.http.bodies import StrictBody, Text
from agentenv.storage.catalog import owners

MOST_LISTED = 20_000

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
# The first user of an image, who is `user` in `base`.
_OWNER = 1000
_PIECE = 1 << 20

Id = Annotated[int | None, Field(ge=0, lt=2**32)]
Mode = Annotated[int | None, Field(ge=0, le=0o7777)]


class NewVolume(StrictBody):
    name: Text


class Attributes(StrictBody):
    uid: Id = None
    gid: Id = None
    mode: Mode = None

    def of(self, node: Node) -> dict[str, int]:
        given = self.model_dump(exclude_none=True)
        return given | ({"mode": stat.S_IFMT(node.mode) | given["mode"]} if "mode" in given else {})


def _attributes(uid: Id = None, gid: Id = None, mode: Mode = None) -> Attributes:
    return Attributes(uid=uid, gid=gid, mode=mode)


def _path(path: Annotated[str, Query(max_length=4095)]) -> bytes:
    return os.fsencode(posixpath.normpath(f"/{path.lstrip('/')}"))


Wanted = Annotated[Attributes, Depends(_attributes)]
VolumePath = Annotated[bytes, Depends(_path)]


def _describe(path: bytes, node: Node) -> dict[str, Any]:
    text, modified = path.decode(errors="replace"), rfc3339(node.modified_ns // 1000)
    return {
        "name": posixpath.basename(text) or "/",
        "path": text,
        "size": node.size,
        "type": _KINDS[stat.S_IFMT(node.mode)],
        "mode": stat.S_IMODE(node.mode),
        "uid": node.uid,
        "gid": node.gid,
        "ctime": rfc3339(node.changed_ns // 1000),
        "atime": modified,
        "mtime": modified,
        **({"target": node.target.decode(errors="replace")} if node.target else {}),
    }


def _new(tree: Tree, mode: int, wanted: Attributes) -> Node:
    node = tree.new_node(mode, _OWNER, _OWNER)
    return tree.change(node, **wanted.of(node))


def _make_directories(tree: Tree, path: bytes, wanted: Attributes) -> Node:
    at, walked = tree.root(), b""
    for name in filter(None, path.split(b"/")):
        walked += b"/" + name
        if not tree.find(at, name):
            tree.link(at, name, _new(tree, stat.S_IFDIR | 0o755, wanted))
        at = tree.walk(walked)
    if not at.is_directory:
        raise refusal(errno.ENOTDIR)
    return at


def _listing(tree: Tree, path: bytes, depth: int) -> list[tuple[bytes, Node]]:
    found, left = [], [(path.rstrip(b"/"), tree.walk(path), depth)]
    while left:
        place, directory, deeper = left.pop()
        for _, name, number in tree.listing(directory, 0, MOST_LISTED + 1):
            found.append((place + b"/" + name, node := tree.get(number)))
            left += [(found[-1][0], node, deeper - 1)] if node.is_directory and deeper > 1 else []
        if len(found) > MOST_LISTED:
            raise TooLarge(f"the listing has over {MOST_LISTED} entries; lower the depth")
    return sorted(found, key=lambda each: each[0])


def _remove(tree: Tree, path: bytes) -> None:
    above, name = posixpath.split(path)
    if not name:
        raise InvalidRequest("a volume's root cannot be removed")
    left = [(tree.walk(above), name)]
    while left:
        node = tree.child(*left[-1])
        if children := tree.listing(node, 0, 1000) if node.is_directory else ():
            left += [(node, child) for _, child, _ in children]
        else:
            tree.unlink(*left.pop())


def volume_routes(
    volumes: Volumes, credentials: Credentials, domain: Callable[[], str | None]
) -> APIRouter:
    router = APIRouter()

    def access(volume: Volume) -> dict[str, str | None]:
        token, home = credentials.volume_token(volume.id), {"domain": domain()} if domain() else {}
        return {"volumeID": volume.id, "name": volume.name, "token": token, **home}

    @router.post("/volumes")
    async def create_volume(body: NewVolume) -> Response:
        return JSONResponse(access(await volumes.create(body.name)), 201)

    @router.get("/volumes")
    async def list_volumes() -> Response:
        own = await volumes.listed(owner=owners.current.get())
        return JSONResponse([{"volumeID": each.id, "name": each.name} for each in own])

    @router.get("/volumes/{volume_id}")
    async def describe_volume(volume_id: str) -> Response:
        return JSONResponse(access(await volumes.get(id=volume_id)))

    @router.delete("/volumes/{volume_id}")
    async def delete_volume(volume_id: str) -> Response:
        await volumes.delete(volume_id)
        return Response(status_code=204)

    return router


def content_routes(volumes: Volumes, credentials: Credentials) -> APIRouter:
    async def authorize(volume_id: str, authorization: Annotated[str, Header()] = "") -> None:
        credentials.check_volume_token(volume_id, authorization.partition(" ")[2])
        await volumes.get(id=volume_id)

    router = APIRouter(prefix="/volumecontent/{volume_id}", dependencies=[Depends(authorize)])

    @router.get("/path")
    async def describe_path(volume_id: str, path: VolumePath) -> Response:
        node = await volumes.run(volume_id, lambda tree: tree.walk(path, follow=False))
        return JSONResponse(_describe(path, node))

    @router.patch("/path")
    async def change_path(volume_id: str, path: VolumePath, body: Attributes) -> Response:
        def change(tree: Tree) -> Node:
            node = tree.walk(path)
            return tree.change(node, **body.of(node))

        return JSONResponse(_describe(path, await volumes.run(volume_id, change)))

    @router.delete("/path")
    async def remove_path(volume_id: str, path: VolumePath) -> Response:
        await volumes.run(volume_id, lambda tree: _remove(tree, path))
        return Response(status_code=204)

    @router.get("/dir")
    async def list_directory(volume_id: str, path: VolumePath, depth: int = 1) -> Response:
        found = await volumes.run(volume_id, lambda tree: _listing(tree, path, depth))
        return JSONResponse([_describe(*each) for each in found])

    @router.post("/dir")
    async def make_directory(
        volume_id: str, path: VolumePath, wanted: Wanted, force: bool = False
    ) -> Response:
        def make(tree: Tree) -> Node:
            if force:
                return _make_directories(tree, path, wanted)
            above, name = posixpath.split(path)
            return tree.link(tree.walk(above), name, _new(tree, stat.S_IFDIR | 0o755, wanted))

        return JSONResponse(_describe(path, await volumes.run(volume_id, make)), 201)

    @router.get("/file")
    async def read_file(volume_id: str, path: VolumePath) -> Response:
        node = await volumes.run(volume_id, lambda tree: tree.walk(path))
        first = await volumes.read(node, 0, _PIECE)

        async def pieces() -> AsyncIterator[bytes]:
            yield first
            for offset in range(_PIECE, node.size, _PIECE):
                yield await volumes.read(node, offset, _PIECE)

        headers = {"Content-Length": str(node.size), "Content-Type": "application/octet-stream"}
        return StreamingResponse(pieces(), headers=headers)

    @router.put("/file")
    async def write_file(
        volume_id: str, path: VolumePath, wanted: Wanted, request: Request, force: bool = False
    ) -> Response:
        """The file appears whole or not at all."""
        above, name = posixpath.split(path)

        def place(tree: Tree) -> Node:
            owners = wanted.model_copy(update={"mode": None})
            directory = _make_directories(tree, above, owners) if force else tree.walk(above)
            if found := tree.find(directory, name or b"."):
                if found.is_directory or not force:
                    raise refusal(errno.EISDIR if found.is_directory else errno.EEXIST)
                tree.unlink(directory, name)
            return tree.link(directory, name, tree.get(draft.id))

        async with volumes.drafting(
            volume_id, lambda t: _new(t, stat.S_IFREG | 0o644, wanted)
        ) as draft:
            offset, held = 0, bytearray()
            async for piece in request.stream():
                held += piece
                if len(held) >= _PIECE or not piece:
                    await volumes.write(draft, offset, bytes(held))
                    offset, held = offset + len(held), bytearray()
            await volumes.sync(draft)
            node = await volumes.run(volume_id, place)
        await volumes.sync(node)
        return JSONResponse(_describe(path, node), 201)

    return router
