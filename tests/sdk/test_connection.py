"""How `agentenv.sdk` reaches a server and reports its errors, against a mock."""

import asyncio
import http.server
import json
import threading
from types import SimpleNamespace

import e2b
import httpx
import pytest

from agentenv import sdk
from agentenv.sdk import aio


@pytest.fixture
def mock():
    state = SimpleNamespace(status=200, requests=[], may_answer=threading.Event())
    state.may_answer.set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self)
            state.may_answer.wait(120)
            body = json.dumps([] if state.status == 200 else {"message": "why"}).encode()
            self.send_response(state.status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{running.server_port}"
        yield state
        state.may_answer.set()
        running.shutdown()


def sandbox_with(**settings):
    config = e2b.ConnectionConfig(api_key="e2b_1f", **settings)
    return SimpleNamespace(sandbox_id="ab", connection_config=config)


def test_the_sandboxs_own_key_headers_and_proxy_are_used_but_not_its_token(mock):
    headers = {"X-Team": "mine", "X-Access-Token": "secret", "E2b-Sandbox-Id": "ab"}
    assert sdk.tree(sandbox_with(api_url="http://far.test", proxy=mock.url, headers=headers)) == []
    (request,) = mock.requests
    assert request.path == "http://far.test/snapshot-tree?of=ab"
    sent = [request.headers[name] for name in ("X-API-Key", *headers)]
    assert sent == ["e2b_1f", "mine", None, None]


def test_the_sandboxs_own_timeout_is_used(mock):
    mock.may_answer.clear()
    with pytest.raises(httpx.TimeoutException):
        sdk.tree(sandbox_with(api_url=mock.url, request_timeout=0.05))


@pytest.mark.parametrize(
    ("status", "exception"),
    [
        (400, e2b.InvalidArgumentException),
        (401, e2b.AuthenticationException),
        (403, e2b.AuthenticationException),
        (404, e2b.NotFoundException),
        (429, e2b.RateLimitException),
        (500, e2b.SandboxException),
    ],
)
async def test_each_status_raises_e2bs_exception(mock, status, exception):
    mock.status = status
    with pytest.raises(exception, match=f"^{status}: why$"):
        sdk.tree(sandbox_with(api_url=mock.url))
    with pytest.raises(exception, match=f"^{status}: why$"):
        await aio.tree(sandbox_with(api_url=mock.url))


async def test_slow_async_calls_run_at_once_and_can_be_cancelled(mock):
    mock.may_answer.clear()
    sandbox = sandbox_with(api_url=mock.url)
    # More than asyncio's default executor would run.
    first, *others = [asyncio.create_task(aio.diff(sandbox, "a", "b")) for _ in range(40)]
    async with asyncio.timeout(100):
        while len(mock.requests) < 40:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        first.cancel()
        await asyncio.wait([first])
    mock.may_answer.set()
    assert (first.cancelled(), await asyncio.gather(*others)) == (True, [[]] * 39)
