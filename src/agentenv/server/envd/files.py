"""E2B's `/files`: a file's content, streamed each way."""

import contextlib
import logging
import posixpath
import re
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Mapping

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

_OCTET_STREAM = "application/octet-stream"


def _user(call: Call) -> str:
    return call.request.query_params.get("username") or call.defaults.user


async def _range(call: Call, path: str) -> tuple[range, int] | None:
    """Return the range that is asked for and the file's size, or None for the whole file.

    A request for several ranges gets the whole file.
    """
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


async def _gzipped(pieces: AsyncIterator[bytes], first: bytes) -> AsyncGenerator[bytes]:
    compressor = isal_zlib.compressobj(1, wbits=31)
    yield compressor.compress(first)
    async for piece in pieces:
        yield compressor.compress(piece)
    yield compressor.flush()


async def _uncompressed(pieces: AsyncIterator[bytes], first: bytes) -> AsyncGenerator[bytes]:
    yield first
    async for piece in pieces:
        yield piece


async def download(call: Call) -> ASGIApp:
    """Stream a file, or a range of it, out of the guest."""
    path = call.request.query_params.get("path") or call.defaults.workdir
    headers = {"content-type": _OCTET_STREAM, "accept-ranges": "bytes"}
    # A signed URL is in the console's origin, where a guest's file must never run.
    headers["x-content-type-options"] = "nosniff"
    offset_and_length = []
    encode = _uncompressed
    if asked := await _range(call, path):
        part, size = asked
        if not part:
            refusal = plain_response(416, f"the range is outside the file's {size} bytes")
            refusal.headers["content-range"] = f"bytes */{size}"
            return refusal
        headers["content-range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
        offset_and_length = [part.start, len(part)]
    # Clients list it among others by default, and on a fast link it would only slow them.
    elif call.request.headers.get("accept-encoding", "").strip().lower() == "gzip":
        headers["content-encoding"] = "gzip"
        encode = _gzipped
    pieces = files.read(call.envd, _user(call), path, *offset_and_length)
    return await streamed(call, pieces, 206 if asked else 200, headers, encode)


async def streamed(
    call: Call,
    pieces: AsyncGenerator[bytes],
    status: int = 200,
    headers: Mapping[str, str] | None = None,
    encode: Callable[[AsyncIterator[bytes], bytes], AsyncGenerator[bytes]] = _uncompressed,
) -> ASGIApp:
    """Return a response of what a guest sends, which breaks off if the guest fails."""
    # Errors come before the first piece, while there can still be a status.
    first = await anext(pieces, None)
    if first is None:
        return Response(media_type=_OCTET_STREAM)

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        # No length is sent: a file under /proc has none, and any other may grow.
        start = {"status": status, "headers": Headers(headers or {}).raw}
        async with contextlib.aclosing(pieces), contextlib.aclosing(encode(pieces, first)) as body:
            await send({"type": "http.response.start", **start})
            try:
                async for piece in body:
                    if transport_of(scope).is_closing():
                        break
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            except AenvError as error:
                # Breaking the connection is the only way left to say that this is not the file.
                log.warning("a download from sandbox %s failed: %s", call.sandbox.id, error)
                abandon(scope)
                return
        await send({"type": "http.response.body"})

    return respond


async def upload(call: Call) -> ASGIApp:
    """Stream one file, or several as multipart/form-data, into the guest."""
    headers = call.request.headers
    given_path = call.request.query_params.get("path")
    body = decoded(call.request.stream(), headers.get("content-encoding"))
    metadata = {
        name.removeprefix("x-metadata-"): value.encode("latin-1").decode(errors="replace")
        for name, value in headers.items()
        if name.startswith("x-metadata-")
    }
    written: list[dict[str, object]] = []

    async def write(path: str | None, content: AsyncIterable[bytes]) -> None:
        if not path:
            raise InvalidRequest(
                "the file has no path; give one, as in /files?path=/home/user/a.txt"
            )
        entry = await files.write(call.envd, _user(call), path, content, metadata.items())
        call.observer.note("write", path=entry.path[:4096], size=entry.size)
        written.append({"name": posixpath.basename(entry.path), "path": entry.path, "type": "file"})
        if entry.metadata:
            written[-1]["metadata"] = entry.metadata

    kind, options = parse_options_header(headers.get("content-type", _OCTET_STREAM))
    if kind == _OCTET_STREAM.encode():
        await write(given_path, body)
    elif kind == b"multipart/form-data" and 0 < len(options.get(b"boundary", b"")) <= 70:
        parts = Multipart(options[b"boundary"], body)
        while part := await parts.next_part():
            if part.name != "file":
                raise InvalidRequest(f"a part is named {part.name[:100]!r}, and not 'file'")
            if given_path and written:
                raise InvalidRequest("with several files, give each a filename and leave out path")
            await write(given_path or part.path, parts.content())
    else:
        raise InvalidRequest(
            f"Content-Type must be {_OCTET_STREAM}, or multipart/form-data with a boundary"
        )
    return JSONResponse(written)


ROUTES = {("GET", "/files"): Route(download), ("POST", "/files"): Route(upload)}
