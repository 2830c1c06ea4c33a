"""uvicorn, as the server and its workers both run it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from agentenv.server.http.connection import HttpProtocol

BACKLOG = 4096
GRACE_SECONDS = 5

# Clients keep idle connections for minutes while a model thinks. If the server closed one first, a
# request could be sent into the closing connection, and a command cannot safely be sent again.
_IDLE_SECONDS = 24 * 3600


class HttpServer(uvicorn.Server):
    @classmethod
    def of(cls, app: ASGIApp, certificate: Path | None, key: Path | None) -> Self:
        config = uvicorn.Config(
            app,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        config.load()
        return cls(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the caller's: uvicorn would raise them again before sandboxes are paused."""
        yield
