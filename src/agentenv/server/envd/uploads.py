"""Takes upload bodies apart as they arrive."""

import collections
import re
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser

from agentenv.errors import InvalidRequest, TooLarge, Unsupported

_PIECE_BYTES = 256 * 1024
_MAX_PART_HEADER_BYTES = 32 * 1024
_OPTION = re.compile(rb';\s*([\w*]+)\s*=\s*(?:"((?:[^"]|"(?!\s*(?:;|$)))*)"|([^;\s]*))')
# Clients write a quote or a control character in these ways, but leave "%" itself as it is. Some
# also escape a backslash, and some do not.
_AMBIGUOUS = re.compile(r'%(22|[01][0-9A-F])|\\[\\"]')


async def gunzip(compressed: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    """Decompress a gzip stream, in pieces of bounded size."""
    member = zlib.decompressobj(wbits=31)
    try:
        async for data in compressed:
            while data:
                if member.eof:
                    member = zlib.decompressobj(wbits=31)
                yield member.decompress(data, _PIECE_BYTES)
                data = member.unused_data if member.eof else member.unconsumed_tail
        yield member.flush()
    except zlib.error as error:
        raise InvalidRequest(f"the body is not valid gzip: {error}") from None
    if not member.eof:
        raise InvalidRequest("the body's gzip stream is cut short")


def decoded(content: AsyncIterator[bytes], encoding: str | None) -> AsyncIterator[bytes]:
    """Undo a Content-Encoding, which may be gzip or none."""
    encoding = (encoding or "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise Unsupported(f"the encoding {encoding[:50]!r}")
    return gunzip(content) if encoding == "gzip" else content


async def once(data: bytes) -> AsyncIterator[bytes]:
    """Present bytes as a stream of one piece."""
    yield data


@dataclass(frozen=True)
class Part:
    """The names of one part of a multipart body."""

    name: str
    # E2B's clients put a whole path here.
    filename: str

    @property
    def path(self) -> str:
        """The file's name. It raises if the name may stand for another."""
        if found := _AMBIGUOUS.search(self.filename):
            raise InvalidRequest(
                f"the name {self.filename[:200]!r} has {found[0]}, which in an upload of several"
                " files may stand for a quote, a backslash or a control character; write this file"
                " by itself, or with use_octet_stream"
            )
        return self.filename


class Multipart:
    """A streaming reader of multipart/form-data. Alternate `next_part` and `content`."""

    def __init__(self, boundary: bytes, body: AsyncIterator[bytes]) -> None:
        self._body = body
        # A part, its content, then None.
        self._events: collections.deque[Part | bytes | None] = collections.deque()
        self._headers = b""
        self._is_complete = False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_begin": lambda: self._add_to_headers(b"\n", 0, 1),
                "on_header_field": self._add_to_headers,
                "on_header_value": self._add_to_headers,
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": lambda data, start, end: self._events.append(data[start:end]),
                "on_part_end": lambda: self._events.append(None),
                "on_end": self._on_end,
            },
        )

    def _add_to_headers(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _MAX_PART_HEADER_BYTES:
            raise TooLarge(f"a part's headers are over the limit of {_MAX_PART_HEADER_BYTES} bytes")

    def _on_headers_finished(self) -> None:
        wanted = b"content-disposition"
        options: dict[bytes, bytes] = {}
        for header in self._headers.split(b"\n"):
            if header.lower().startswith(wanted):
                # python-multipart's own parser would cut a name that looks like a path of Windows.
                found = _OPTION.findall(header[len(wanted) :])
                options = {name.lower(): quoted or bare for name, quoted, bare in found}
        self._headers = b""
        name, filename = options.get(b"name", b""), options.get(b"filename", b"")
        self._events.append(Part(name.decode(), filename.decode()))

    def _on_end(self) -> None:
        self._is_complete = True

    async def _next_event(self) -> Part | bytes | None:
        while not self._events and not self._is_complete:
            data = await anext(self._body, None)
            if data is None:
                raise InvalidRequest("the multipart body is cut short")
            try:
                self._parser.write(data)
            except (FormParserError, UnicodeError) as error:
                raise InvalidRequest(f"the multipart body is malformed: {error}") from None
        return self._events.popleft() if self._events else None

    async def next_part(self) -> Part | None:
        """Begin the next part, or return None after the last."""
        event = await self._next_event()
        return event if isinstance(event, Part) else None

    async def content(self) -> AsyncGenerator[bytes]:
        """Yield the current part's content, which must be read to its end."""
        event = await self._next_event()
        while isinstance(event, bytes):
            yield event
            event = await self._next_event()
