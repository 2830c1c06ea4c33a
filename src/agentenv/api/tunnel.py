"""The two raw streams into a guest that E2B's protocol lacks: TCP, and a tree of files."""

import contextlib
import json
import posixpath
import re
import stat
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv.api import peer
from agentenv.api.call import Call, Route
from agentenv.api.errors import gateway_response
from agentenv.errors import AenvError, InvalidRequest
from agentenv.guest import files
from agentenv.guest.files import Member
from agentenv.guest.ports import dialled
from agentenv.guest.protocol import PORT
from agentenv.network.relay import relay

_SWITCHING = b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: tcp\r\n\r\n"
_LONGEST_HEADER = 64 * 1024
_LATEST_SECONDS = 1 << 33


async def tunnel(call: Call) -> ASGIApp:
    """Whoever may run commands can reach any port anyway, so the rules for ingress do not apply."""
    asked = call.request.query_params.get("port", "")
    if not re.fullmatch("[0-9]{1,5}", asked) or not 0 < int(asked) < 65536 or int(asked) == PORT:
        raise InvalidRequest(f"port must be from 1 to 65535, and not envd's {PORT}")
    headers = call.request.headers
    if headers.get("upgrade") != "tcp" or "upgrade" not in headers.get("connection", "").lower():
        raise InvalidRequest("/tunnel needs the headers 'Connection: upgrade' and 'Upgrade: tcp'")

    async def carry(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with dialled(call.link, int(asked)) as guest:
                client = peer.take_over(scope)
                with contextlib.closing(client[1]), contextlib.suppress(OSError, RuntimeError):
                    client[1].write(_SWITCHING)
                    await relay(client, guest)
        except AenvError as error:
            await gateway_response(error, call.visit.sandbox_id, is_rpc=False)(scope, receive, send)

    return carry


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
        home = home or await files.home_of(call.link, call.user)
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
    await files.unpack(call.link, call.user, _members(call))
    return Response(status_code=204)


ROUTES = {("GET", "/tunnel"): Route(tunnel), ("POST", "/tree"): Route(write_tree)}
