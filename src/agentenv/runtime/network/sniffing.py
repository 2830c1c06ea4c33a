"""Reads the name of the host that a connection asks for."""

import asyncio
import contextlib
import re
from urllib.parse import urlsplit

from agentenv.runtime.network.policy import canonical

_TIMEOUT_SECONDS = 10
_HANDSHAKE, _SERVER_NAME = 22, 0
_MAX_HELLO_BYTES = 1 << 16


def _skip(hello: bytes, at: int, width: int) -> int:
    return at + width + int.from_bytes(hello[at : at + width])


def _server_name(hello: bytes) -> str | None:
    # Past the session's ID, the ciphers, the compressions, and the extensions' length.
    at = _skip(hello, _skip(hello, _skip(hello, 38, 1), 2), 1) + 2
    while at + 4 <= len(hello):
        if int.from_bytes(hello[at : at + 2]) == _SERVER_NAME:
            return canonical(hello[at + 9 : _skip(hello, at + 7, 2)].decode("latin-1"))
        at = _skip(hello, at + 2, 2)
    return None


async def tls(reader: asyncio.StreamReader) -> tuple[str | None, bytes]:
    """Read a TLS hello, and return the server's name and the bytes that were read."""
    consumed = hello = b""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            # A hello may come in several records.
            while len(hello) < max(4, _skip(hello, 1, 3)) and len(consumed) < _MAX_HELLO_BYTES:
                header = await reader.readexactly(5)
                consumed += header
                if header[0] != _HANDSHAKE:
                    return None, consumed
                record = await reader.readexactly(int.from_bytes(header[3:]))
                consumed += record
                hello += record
    except TimeoutError:
        return None, consumed
    return _server_name(hello), consumed


def _split_authority(authority: str, usual_port: int) -> tuple[str | None, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{authority}")
        if parts.hostname and re.fullmatch(r"[\w.:-]+", authority):
            return canonical(parts.hostname), parts.port or usual_port
    return None, usual_port


async def http(reader: asyncio.StreamReader) -> tuple[str | None, int, bytes]:
    """Read an HTTP request's head, and return the host's name, its port, and the head.

    The head is changed to ask for the connection's end, because a second request could name another
    host.
    """
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            head = await reader.readuntil(b"\r\n\r\n")
    except (TimeoutError, asyncio.LimitOverrunError):
        return None, 80, b""
    first, *lines = head.decode("latin-1").split("\r\n")[:-2]
    hosts = [line[5:].strip() for line in lines if line.lower().startswith("host:")]
    if target := re.match(r"CONNECT (\S+) |\S+ \w+://([^/?#\s]*)", first):
        hosts = [target[1] or target[2]]
    if len(hosts) != 1 or re.search(rb"[^\r]\n", head):
        return None, 80, head
    dropped = ("connection:", "proxy-connection:", "proxy-authorization:")
    lines = [line for line in lines if not line.lower().startswith(dropped)]
    if not first.startswith("CONNECT "):
        upgrades = any(line.lower().startswith("upgrade:") for line in lines)
        lines.append(f"Connection: {'upgrade, close' if upgrades else 'close'}")
    return *_split_authority(hosts[0], 80), "\r\n".join([first, *lines, "", ""]).encode("latin-1")
