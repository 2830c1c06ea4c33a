"""A Connect stream to a client: its keepalives, its time limit and its last frame."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from agentenv.server.envd.call import END_OF_STREAM, Call, envelope
from agentenv.server.http.connection import transport_of, wait_for_disconnect
from agentenv.server.http.errors import DeadlineExceeded, connect_error
from agentenv.tasks import cancel


class ServerStream:
    """An ASGI response that streams Connect messages. A subclass provides `run`."""

    def __init__(self, call: Call, keepalive: dict[str, Any]) -> None:
        self._call = call
        self._keepalive = keepalive
        self._keepalive_seconds = call.keepalive_seconds
        self._deadline = time.monotonic() + call.timeout_ms / 1000 if call.timeout_ms else None
        self._last_sent = time.monotonic()
        self._is_complete = False
        self._written = 0
        self._receive: Receive
        self._send: Send

    def _timeout(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"the timeout of {self._call.timeout_ms / 1000:g} s has passed")

    async def run(self, scope: Scope) -> None:
        """Send the stream's messages. An error that this raises becomes the last frame."""
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Begin the response, and run the stream."""
        self._receive = receive
        self._send = send
        if transport_of(scope).is_closing():
            return
        headers = [(b"content-type", f"application/connect+{self._call.codec}".encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            await self.run(scope)
        except ClientDisconnect:
            return
        except Exception as error:
            # This also logs an unexpected error, even if the stream has had its end.
            failure = connect_error(error)
            if not self._is_complete:
                await self._write(envelope({"error": failure}, END_OF_STREAM), True)
        if self._call.is_relayed:
            await send({"type": "http.response.body"})

    async def _write(self, data: bytes, is_last: bool) -> None:
        # A gateway's acknowledgements can be read only while the response is unfinished.
        has_more = not is_last or self._call.is_relayed
        await self._send({"type": "http.response.body", "body": data, "more_body": has_more})
        self._written += len(data)
        self._last_sent = time.monotonic()
        self._is_complete = is_last

    async def send(self, message: dict[str, Any] | bytes, *, is_last: bool = False) -> None:
        """Send one message, and after the last one the frame that ends the stream."""
        data = envelope(self._call.encode(message))
        await self._write(data + envelope({}, END_OF_STREAM) if is_last else data, is_last)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._last_sent + self._keepalive_seconds - time.monotonic())
            if time.monotonic() >= self._last_sent + self._keepalive_seconds:
                await self.send(self._keepalive)

    async def run_while_connected(self, *work: Coroutine[Any, Any, None]) -> bool:
        """Run the first coroutine to its end, with the others and keepalives beside it.

        Return False if the client goes first, and raise if its time limit passes.
        """
        coroutines = (*work, wait_for_disconnect(self._receive), self._keep_alive())
        tasks = list(map(asyncio.create_task, coroutines))
        left = None if self._deadline is None else self._deadline - time.monotonic()
        try:
            done, _ = await asyncio.wait(tasks, timeout=left, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(*tasks)
        if not tasks[0].cancelled():
            tasks[0].result()
        elif not done:
            raise self._timeout()
        return not tasks[0].cancelled()
