"""Writes a tree of files into a guest, which E2B's protocol cannot."""

import contextlib
import json
import posixpath
import stat
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import ASGIApp

from agentenv.errors import InvalidRequest
from agentenv.runtime.guest import files
from agentenv.runtime.guest.files import Member
from agentenv.server.envd.call import Call, Route

_LONGEST_HEADER = 64 * 1024
_LATEST_SECONDS = 1 << 33


def _header(line: bytes) -> tuple[Member, int]:
    """With the size of what follows it."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(line):
            case {
                "path": str(path),
                "mode": int(mode),
                "modified": int(modified),
                "target": str(target),
                "size": int(size),
            } if 0 <= mode < 1 << 16 and size >= 0:
                has_content = stat.S_ISREG(mode) and not target
                is_bare = (
                    stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK) and not size
                )
                is_text = b"\0" not in (path + target).encode(errors="surrogateescape")
                if path and is_text and (has_content or is_bare):
                    return Member(path, mode, max(0, min(modified, _LATEST_SECONDS)), target), size
    raise InvalidRequest("each file begins with a line of JSON: path, mode, modified, target, size")


async def _members(call: Call) -> AsyncIterator[Member | bytes]:
    held, left, home = bytearray(), 0, ""

    async def absolute(path: str) -> str:
        nonlocal home
        if path.startswith("/"):
            return path
        home = home or await files.home_of(call.envd, call.user)
        return posixpath.join(home, "." if path == "~" else path.removeprefix("~/"))

    async for piece in call.request.stream():
        held += piece
        while held and (left or b"\n" in held[:_LONGEST_HEADER]):
            taken = bytes(held[: left or held.index(b"\n") + 1])
            del held[: len(taken)]
            if left:
                left -= len(taken)
                yield taken
                continue
            member, left = _header(taken)
            if member.target and stat.S_ISREG(member.mode):
                member = member._replace(target=await absolute(member.target))
            yield member._replace(path=await absolute(member.path))
        if len(held) >= _LONGEST_HEADER:
            break
    if held or left:
        raise InvalidRequest("the tree is cut short, or a line of it is over 64 KiB")


async def write_tree(call: Call) -> ASGIApp:
    await files.unpack(call.envd, call.user, _members(call))
    return Response(status_code=204)


ROUTES = {("POST", "/tree"): Route(write_tree)}
