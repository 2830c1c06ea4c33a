"""E2B's `/files`: a file's content, streamed each way."""

import contextlib
import logging
import posixpath
from collections.abc import AsyncIterable, AsyncIterator

from python_multipart.multipart import parse_options_header
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv.api.call import Call, Handler
from agentenv.api.peer import disconnection, transport_of
from agentenv.api.uploads import Multipart, gunzip
from agentenv.errors import AenvError, InvalidRequest, Unsupported
from agentenv.guest import files

log = logging.getLogger(__name__)

_BYTES = "application/octet-stream"


def _user(call: Call) -> str:
    return call.request.query_params.get("username") or call.defaults.user


async def download(call: Call) -> ASGIApp:
    path = call.request.query_params.get("path") or call.defaults.workdir
    pieces = files.read(call.link, _user(call), path)
    # Errors come before the first piece, while there can still be a status.
    first = await anext(pieces, None)
    if first is None:
        return Response(media_type=_BYTES)

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        """Without a length: a file under /proc has none, and any other may grow."""
        headers = [(b"content-type", _BYTES.encode())]
        transport, piece = transport_of(scope), first
        async with contextlib.aclosing(pieces):
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                while piece and not transport.is_closing():
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    piece = await anext(pieces, b"")
            except AenvError as error:
                # Breaking the connection is the only way left to say that this is not the file.
                log.warning("a download from sandbox %s failed: %s", call.sandbox.id, error)
                transport.abort()
                await disconnection(receive)
                return
        await send({"type": "http.response.body"})

    return respond


def _body(call: Call) -> AsyncIterator[bytes]:
    encoding = call.request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise Unsupported(f"Content-Encoding {encoding[:50]!r}")
    return gunzip(call.request.stream()) if encoding == "gzip" else call.request.stream()


async def upload(call: Call) -> ASGIApp:
    headers, named = call.request.headers, call.request.query_params.get("path")
    if any(name.startswith("x-metadata-") for name in headers):
        raise Unsupported("file metadata")
    written = []

    async def write(path: str | None, content: AsyncIterable[bytes]) -> None:
        if not path:
            raise InvalidRequest("the file has no path")
        path = (await files.write(call.link, _user(call), path, content)).path
        written.append({"name": posixpath.basename(path), "path": path, "type": "file"})

    kind, options = parse_options_header(headers.get("content-type", _BYTES))
    if kind == _BYTES.encode():
        await write(named, _body(call))
    elif kind == b"multipart/form-data" and 0 < len(options.get(b"boundary", b"")) <= 70:
        parts = Multipart(options[b"boundary"], _body(call))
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


ROUTES: dict[tuple[str, str], Handler] = {("GET", "/files"): download, ("POST", "/files"): upload}
