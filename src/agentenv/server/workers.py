"""The server's side of its workers: it starts them, deals them clients, and hears requests."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from agentenv.background import Tasks
from agentenv.errors import AenvError, HostError
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.history import Stall
from agentenv.server import worker
from agentenv.server.app import App
from agentenv.server.envd.request import SandboxRequest
from agentenv.server.http.bodies import replaying
from agentenv.server.http.server import GRACE_SECONDS
from agentenv.server.monitoring import RequestLog
from agentenv.server.talk import Channel, Say, Talk

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_HOLD_SECONDS = 10


class _Mirror:
    def __init__(self, talk: Talk, envd: EnvdClient) -> None:
        self._talk, self._envd = talk, envd
        self._has_reported = asyncio.Event()

    async def hold(self) -> None:
        if self in self._envd.mirrors:
            self._has_reported.clear()
            self._talk.say(Say.HOLD)
            try:
                await asyncio.wait_for(self._has_reported.wait(), _HOLD_SECONDS)
            except TimeoutError:
                # The worker cuts its link as soon as it hears of this.
                self._talk.close()

    def release(self) -> None:
        self._talk.say(Say.RELEASE)

    def abort(self, error: AenvError) -> None:
        self._talk.say(Say.CUT, error)

    def add_stall(self, stall: Stall) -> None:
        self._talk.say(Say.STALL, stall)

    async def attend(self, visit: SandboxRequest, exchange: RequestLog) -> None:
        """Until the worker is done."""
        envd, fd = self._envd, self._envd.slot.namespace.fd
        self._talk.say(Say.VISIT, (visit, (fd, os.fstat(fd).st_ino), envd.seconds))
        envd.mirrors.add(self)
        try:
            while (heard := await self._talk.hear())[0] is not Say.OVER:
                if heard[0] is Say.COMMAND:
                    envd.note_command(heard[1])
                elif heard[0] is Say.STATUS:
                    exchange.status = heard[1]
                else:
                    for pid, frames in heard[1].items():
                        envd.note_received(pid, frames)
                    self._has_reported.set()
        finally:
            envd.mirrors.discard(self)
            self._has_reported.set()


async def _hear_out(app: App, connection: socket.socket) -> None:
    async def receive() -> Message:
        talk.say(Say.RECEIVE)
        return (await talk.hear())[1] or {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        talk.say(Say.SEND, message)
        await talk.drain()

    with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as stack:
        talk = stack.enter_context(contextlib.closing(await Talk.over(connection)))
        kind, content = await talk.hear()
        if kind is Say.REQUEST:
            scope, body = content
            request = Request(scope, replaying(body, receive))
            exchange, outcome = await app.admit(request, stack)
            if isinstance(outcome, tuple):
                await _Mirror(talk, outcome[1]).attend(outcome[0], exchange)
            else:
                await exchange.answered_by(outcome)(scope, request.receive, send)


class Workers:
    def __init__(self, app: App, certificate: Path | None, key: Path | None) -> None:
        self._app = app
        self._command = [sys.executable, "-P", "-m", worker.__name__, certificate or "", key or ""]
        self._channels: list[Channel] = []
        self._keepers, self._requests, self._dealer = Tasks(), Tasks(), Tasks()
        self._kept: list[asyncio.Task[None]] = []
        self._is_stopping = False

    async def start(self, count: int, listener: socket.socket) -> None:
        verdicts = [asyncio.Future[bool]() for _ in range(count)]
        self._kept = [self._keepers.start(self._keep(each), "a worker") for each in verdicts]
        if not all(await asyncio.gather(*verdicts)):
            raise HostError("a worker process did not start; `workers = 0` does without them")
        self._dealer.start(self._deal(listener), "accepting")

    async def _keep(self, has_started: asyncio.Future[bool]) -> None:
        while not self._is_stopping:
            try:
                ending = f"status {await self._run_one(has_started)}"
            except OSError as error:
                ending = str(error)
            if not has_started.done():
                return has_started.set_result(False)
            if not self._is_stopping:
                log.error("a worker ended (%s), and its connections with it", ending)
                await asyncio.sleep(_RETRY_SECONDS)
        return None

    async def _run_one(self, has_started: asyncio.Future[bool]) -> int:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with contextlib.closing(Channel(ours)) as channel:
            with theirs:
                process = await asyncio.to_thread(
                    subprocess.Popen,
                    self._command,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                )
            try:
                async with contextlib.aclosing(channel.arrivals()) as arrivals:
                    async for word, connection in arrivals:
                        if connection:
                            self._requests.start(_hear_out(self._app, connection), "a request")
                        elif word == worker.READY:
                            self._channels.append(channel)
                            if not has_started.done():
                                has_started.set_result(True)
            finally:
                self._channels = [each for each in self._channels if each is not channel]
                process.kill()
                await asyncio.to_thread(process.wait)
        return process.returncode

    async def _deal(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        turns = itertools.count()
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            with client:
                while True:
                    with contextlib.suppress(OSError, ZeroDivisionError):
                        channel = self._channels[next(turns) % len(self._channels)]
                        await channel.post(worker.SOCKET, client)
                        break
                    await asyncio.sleep(_RETRY_SECONDS / 10)

    async def stop(self) -> None:
        """Requests that are open get a few seconds to end."""
        self._is_stopping = True
        await self._dealer.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * GRACE_SECONDS):
                for channel in self._channels:
                    with contextlib.suppress(OSError):
                        await channel.post(worker.STOP)
                await asyncio.wait(self._kept)
        await self._keepers.cancel()
        await self._requests.cancel()
