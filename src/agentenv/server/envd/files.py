"""E2B's `/files`: a file's content, streamed each way."""

import contextlib
import logging
import posixpath
import re
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator

from isal import isal_zlib
from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv.errors import AenvError, InvalidRequest
from agentenv.runtime.guest import files
from agentenv.server.envd.call import Call, Route
from agentenv.server.envd.uploads import Multipart, decoded
from agentenv.server.http.connection import abandon, transport_of
from agentenv.server.http.errors import plain_response

log = logging.getLogger(__name__)

_BYTES = "application/octet-stream"


def _user(call: Call) -> str:
    return call.request.query_params.get("username") or call.visit.user


async def _range(call: Call, path: str) -> tuple[range, int] | None:
    """The bytes that are asked for, and the file's size. Several ranges get the whole file."""
    found = re.fullmatch(
        r"bytes=([0-9]{0,18})-([0-9]{0,18})", call.request.headers.get("range", "")
    )
    if not found or not any(found.groups()) or "if-range" in call.request.headers:
        return None
    entry = await files.stat(call.envd, _user(call), path)
    if entry.link_target:
        entry = await files.stat(call.envd, _user(call), entry.link_target)
    if not found[1]:
        return range(max(0, entry.size - int(found[2])), entry.size), entry.size
    return range(int(found[1]), min(entry.size, int(found[2] or entry.size) + 1)), entry.size


async def _compressed(pieces: AsyncIterator[bytes], first: bytes) -> AsyncGenerator[bytes]:
    compressor = isal_zlib.compressobj(1, wbits=31)
    yield compressor.compress(first)
    async for piece in pieces:
        yield compressor.compress(piece)
    yield compressor.flush()


async def _again(pieces: AsyncIterator[bytes], first: bytes) -> AsyncGenerator[bytes]:
    yield first
    async for piece in pieces:
        yield piece


async def download(call: Call) -> ASGIApp:
    path = call.request.query_params.get("path") or call.visit.workdir
    headers, limits, rest = {"content-type": _BYTES, "accept-ranges": "bytes"}, [], _again
    if asked := await _range(call, path):
        part, size = asked
        if not part:
            refusal = plain_response(416, f"the range is outside the file's {size} bytes")
            refusal.headers["content-range"] = f"bytes */{size}"
            return refusal
        headers["content-range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
        limits = [part.start, len(part)]
    # Clients list it among others by default, and on a fast link it would only slow them.
    elif call.request.headers.get("accept-encoding", "").strip().lower() == "gzip":
        headers["content-encoding"], rest = "gzip", _compressed
    pieces = files.read(call.envd, _user(call), path, *limits)
    # Errors come before the first piece, while there can still be a status.
    first = await anext(pieces, None)
    if first is None:
        return Response(media_type=_BYTES)

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        """Without a length: a file under /proc has none, and any other may grow."""
        start = {"status": 206 if asked else 200, "headers": Headers(headers).raw}
        async with contextlib.aclosing(pieces), contextlib.aclosing(rest(pieces, first)) as body:
            await send({"type": "http.response.start", **start})
            try:
                async for piece in body:
                    if transport_of(scope).is_closing():
                        break
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            except AenvError as error:
                # Breaking the connection is the only way left to say that this is not the file.
                log.warning("a download from sandbox %s failed: %s", call.visit.sandbox_id, error)
                return abandon(scope)
        return await send({"type": "http.response.body"})

    return respond


async def upload(call: Call) -> ASGIApp:
    headers, named = call.request.headers, call.request.query_params.get("path")
    body = decoded(call.request.stream(), headers.get("content-encoding"))
    metadata = {
        key: value.encode("latin-1").decode(errors="replace")
        for name, value in headers.items()
        if (key := name.removeprefix("x-metadata-")) != name
    }
    written: list[dict[str, object]] = []

    async def write(path: str | None, content: AsyncIterable[bytes]) -> None:
        if not path:
            raise InvalidRequest("the file has no path")
        entry = await files.write(call.envd, _user(call), path, content, metadata.items())
        names = {"name": posixpath.basename(entry.path), "path": entry.path, "type": "file"}
        written.append({**names, **({"metadata": entry.metadata} if entry.metadata else {})})

    kind, options = parse_options_header(headers.get("content-type", _BYTES))
    if kind == _BYTES.encode():
        await write(named, body)
    elif kind == b"multipart/form-data" and 0 < len(options.get(b"boundary", b"")) <= 70:
        parts = Multipart(options[b"boundary"], body)
        while part := await parts.next_part():
            if part.name != "file":
                raise InvalidRequest(f"a part is named {part.name[:100]!r}, and not 'file'")
            if named and written:
                raise InvalidRequest("with several files, give each a filename and leave out path")
            await write(named or part.filename, parts.content())
    else:
        raise InvalidRequest(
            f"Content-Type must be {_BYTES}, or multipart/form-data with a boundary"
        )
    return JSONResponse(written)


ROUTES = {("GET", "/files"): Route(download), ("POST", "/files"): Route(upload)}
