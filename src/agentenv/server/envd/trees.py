"""Writes a tree of files into a guest and reads one from it, which E2B's protocol cannot."""

import contextlib
import json
import posixpath
import stat
from collections.abc import AsyncGenerator, AsyncIterator

from starlette.responses import Response
from starlette.types import ASGIApp

from agentenv.errors import InvalidRequest
from agentenv.runtime.guest import files
from agentenv.runtime.guest.files import Member
from agentenv.server.envd.call import Call, Route
from agentenv.server.envd.files import streamed

_MAX_HEADER_BYTES = 64 * 1024
_MAX_TIMESTAMP = 1 << 33
_KINDS = stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO


def _owner_in(header: dict[str, object]) -> tuple[int, int] | None:
    match header.get("owner"):
        case None:
            return None
        case [int(uid), int(gid)] if min(uid, gid) >= 0 and max(uid, gid) < 2**32 - 1:
            return uid, gid
    raise InvalidRequest("a file's owner is a list of its uid and its gid")


def _parse_header(line: bytes) -> tuple[Member, int]:
    """Parse the line that begins a file, and return the file with its content's size."""
    with contextlib.suppress(ValueError, RecursionError):
        match header := json.loads(line):
            case {
                "path": str(path),
                "mode": int(mode),
                "modified": int(modified),
                "target": str(target),
                "size": int(size),
            } if 0 <= mode < 1 << 16 and size >= 0:
                has_content = stat.S_ISREG(mode) and not target
                is_bare = stat.S_IFMT(mode) in _KINDS and not size
                is_text = b"\0" not in (path + target).encode(errors="surrogateescape")
                if path and is_text and (has_content or is_bare):
                    seconds = max(0, min(modified, _MAX_TIMESTAMP))
                    return Member(path, mode, seconds, target, _owner_in(header)), size
    raise InvalidRequest("each file begins with a line of JSON: path, mode, modified, target, size")


async def _members(call: Call) -> AsyncIterator[Member | bytes]:
    """Yield each file of the request's body, followed by the pieces of its content."""
    buffer = bytearray()
    home = ""
    # The bytes of the current file that are yet to come.
    left = 0

    async def absolute(path: str) -> str:
        nonlocal home
        if path.startswith("/"):
            return path
        home = home or await files.home_of(call.envd, call.user)
        return posixpath.join(home, "." if path == "~" else path.removeprefix("~/"))

    async for piece in call.request.stream():
        buffer += piece
        while buffer and (left or b"\n" in buffer[:_MAX_HEADER_BYTES]):
            taken = bytes(buffer[: left or buffer.index(b"\n") + 1])
            del buffer[: len(taken)]
            if left:
                left -= len(taken)
                yield taken
                continue
            member, left = _parse_header(taken)
            if member.target and stat.S_ISREG(member.mode):
                member = member._replace(target=await absolute(member.target))
            yield member._replace(path=await absolute(member.path))
        if len(buffer) >= _MAX_HEADER_BYTES:
            break
    if buffer or left:
        raise InvalidRequest("the tree is cut short, or a line of it is over 64 KiB")


async def write_tree(call: Call) -> ASGIApp:
    """Write the files, directories and links of the request's body into the guest."""
    tops: list[str] = []
    size = 0

    async def counted() -> AsyncIterator[Member | bytes]:
        nonlocal size
        async for piece in _members(call):
            if isinstance(piece, bytes):
                size += len(piece)
            elif not tops:
                tops.append(piece.path[:4096])
            yield piece

    await files.unpack(call.envd, call.user, counted())
    for top in tops:
        call.observer.note("write", path=top, size=size)
    return Response(status_code=204)


async def read_tree(call: Call) -> ASGIApp:
    """Stream the files at and under an absolute path, in the form that `write_tree` takes."""
    query = call.request.query_params
    if not query.get("path", "").startswith("/"):
        raise InvalidRequest("path must be absolute, as in /home/user")
    tree = files.pack(call.envd, query["path"], only_top=query.get("onlyTop") == "true")

    async def pieces() -> AsyncGenerator[bytes]:
        async with contextlib.aclosing(tree):
            async for piece in tree:
                if isinstance(piece, bytes):
                    yield piece
                else:
                    yield json.dumps({**piece[0]._asdict(), "size": piece[1]}).encode() + b"\n"

    return await streamed(call, pieces())


ROUTES = {("POST", "/tree"): Route(write_tree), ("GET", "/tree"): Route(read_tree)}
