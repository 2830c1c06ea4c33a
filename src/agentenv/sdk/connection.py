"""Reaches a server with the settings of one of E2B's sandboxes, or with E2B's own defaults."""

import contextlib
import functools
import ssl
from collections.abc import Iterator
from typing import Any

import e2b
import httpx

from agentenv.client import Api, ApiError, Json, error_message

AnySandbox = e2b.Sandbox | e2b.AsyncSandbox

_EXCEPTIONS: dict[int | str, type[Exception]] = {
    400: e2b.InvalidArgumentException,
    401: e2b.AuthenticationException,
    403: e2b.AuthenticationException,
    404: e2b.NotFoundException,
    429: e2b.RateLimitException,
}


@functools.cache
def _tls_context() -> ssl.SSLContext:
    # Making one takes longer than a rewind does.
    return httpx.create_ssl_context()


class _SandboxApi(Api):
    """The API, reached with a sandbox's own URL, key, headers, proxy and timeout."""

    def __init__(self, http: httpx.Client, config: e2b.ConnectionConfig) -> None:
        self._http = http
        self._config = config

    def send(
        self, method: str, path: str, content: bytes | None = None, *, seconds: float = 0
    ) -> tuple[Json, str | None]:
        config = self._config
        headers = {"X-API-Key": config.api_key or "", "Content-Type": "application/json"}
        for name, value in config.headers.items():
            if not name.lower().startswith(("e2b-sandbox-", "x-access-token")):
                headers[name] = value
        url = config.api_url.rstrip("/") + path
        timeout = config.request_timeout and max(seconds, config.request_timeout)
        answer = self._http.request(method, url, content=content, headers=headers, timeout=timeout)
        if not answer.is_success:
            raise ApiError(answer.status_code, error_message(answer.content) or answer.text[:500])
        return answer.json() if answer.content else None, answer.headers.get("X-Next-Token")


@contextlib.contextmanager
def api_of(sandbox: AnySandbox | None, **connection: Any) -> Iterator[Api]:
    """Connect to a sandbox's server, and raise its errors as E2B's exceptions.

    Without a sandbox, `connection` and the `E2B_` variables name the server, as for `create`.
    """
    config = sandbox.connection_config if sandbox else e2b.ConnectionConfig(**connection)
    try:
        with httpx.Client(verify=_tls_context(), proxy=config.proxy) as http:
            yield _SandboxApi(http, config)
    except ApiError as error:
        raise _EXCEPTIONS.get(error.code, e2b.SandboxException)(f"{error.code}: {error}") from None
