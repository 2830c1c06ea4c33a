"""Hands sandboxes to other nodes, by pause and resume: all of them, or a fork's overflow."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator
from types import SimpleNamespace
from typing import Any, cast

from agentenv.cluster import placement
from agentenv.cluster.client import NodeClient
from agentenv.cluster.nodes import NodeRecord
from agentenv.cluster.outbox import Outbox
from agentenv.cluster.placement import Requirements
from agentenv.errors import AenvError, Conflict, NotRunning, OnAnotherNode
from agentenv.runtime import records
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.ownership import ForkTarget
from agentenv.runtime.records import Sandbox
from agentenv.runtime.repository_ownership import RepositoryOwnership
from agentenv.runtime.service import SandboxService
from agentenv.storage.catalog.schema import now
from agentenv.storage.catalog.shared import SharedDatabase
from agentenv.tasks import KeyedExecutor, map_bounded

_AT_ONCE = 4
_POLL_SECONDS = 0.1
# For requests that a gateway had sent this way just before the sandbox arrived elsewhere.
_AFTERMATH_SECONDS = 1


class Migrator:
    def __init__(
        self,
        node_id: str,
        database: SharedDatabase,
        news: Outbox,
        peers: NodeClient,
        sandboxes: SandboxService,
        runtime: RuntimeContext,
    ) -> None:
        self._node_id, self._database, self._outbox, self._peers = node_id, database, news, peers
        self._sandboxes, self._runtime, self._local = sandboxes, runtime, runtime.store.database
        self._arrivals: dict[str, asyncio.Event] = {}
        self._drains = KeyedExecutor()

    async def close(self) -> None:
        await self._drains.abandon()

    async def redirect_if_migrating(self, sandbox_id: str) -> None:
        """A gateway then asks again where it is."""
        if arrival := self._arrivals.get(sandbox_id):
            await arrival.wait()
            raise OnAnotherNode(f"sandbox {sandbox_id} has been moved")

    @contextlib.asynccontextmanager
    async def _moving(self, sandbox_id: str) -> AsyncIterator[None]:
        arrival = self._arrivals[sandbox_id] = asyncio.Event()
        self._outbox.moving.add(sandbox_id)
        try:
            yield
        finally:
            self._outbox.moving.discard(sandbox_id)
            arrival.set()
            loop = asyncio.get_running_loop()
            loop.call_later(_AFTERMATH_SECONDS, self._arrivals.pop, sandbox_id, None)
            await self._outbox.note(sandbox_id)

    async def _target_for(self, sandbox: Sandbox) -> NodeRecord:
        if sandbox.spec.options.mounts:
            raise Conflict("it has a volume, which is on this node")
        saved = (await self._runtime.store.manifest(sandbox.binding.head)).platform
        need = Requirements(
            sandbox.spec.template_id, None, saved.model_dump() if saved else None, [self._node_id]
        )
        return await self._database.run(placement.choose, need, must_have_room=True)

    async def _call(self, target: NodeRecord, method: str, path: str, body: dict[str, Any]) -> None:
        await self._peers.call(target, method, path, self._peers.trust.key, body)

    async def _hand_over(self, target: NodeRecord, sandbox: Sandbox, seconds: int) -> None:
        """The catalog has it with no retention, since a short one could run out on the way."""
        path, kept = f"/sandboxes/{sandbox.id}", sandbox.spec.options.retention_seconds
        await self._sandboxes.ownership.publish(sandbox.id)
        await self._outbox.flush()
        await self._call(target, "POST", f"{path}/connect", {"timeout": seconds})
        if kept is not None:
            await self._call(
                target, "PUT", f"{path}/paused-retention", {"pausedRetentionSeconds": kept}
            )
        with contextlib.suppress(NotRunning):
            await self._sandboxes.ownership.refresh(sandbox.id)

    async def spill(self, parent: Sandbox, count: int) -> list[ForkTarget]:
        """One for each of these forks that another node has room for."""

        async def send(target: NodeRecord, child: Sandbox, seconds: int) -> None:
            async with self._moving(child.id):
                await self._hand_over(target, child, seconds)

        senders: list[ForkTarget] = []
        with contextlib.suppress(AenvError):
            for _ in range(count):
                bound = functools.partial(send, await self._target_for(parent))
                senders.append(cast(ForkTarget, SimpleNamespace(send=bound)))
        return senders

    async def _move(self, sandbox: Sandbox, grace: float) -> str:
        """Gives the node. If it fails, the sandbox goes on here."""
        sandboxes, target = self._sandboxes, await self._target_for(sandbox)
        async with self._moving(sandbox.id):
            instance = await sandboxes.instance(sandbox.id)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    while True:
                        await asyncio.sleep(_POLL_SECONDS)
                        if not instance.open_requests:
                            break
            sandbox = instance.sandbox
            seconds = max(1, math.ceil((sandbox.ends_at - now()) / 10**6))
            if (kept := sandbox.spec.options.retention_seconds) is not None:
                await sandboxes.reconfigure(sandbox.id, "it is being moved", retention_seconds=None)
            try:
                await sandboxes.pause(sandbox.id)
                await self._hand_over(target, sandbox, seconds)
            except AenvError:
                with contextlib.suppress(AenvError):
                    await sandboxes.connect(sandbox.id, seconds, True, {})
                    await sandboxes.reconfigure(
                        sandbox.id, "it was not moved", retention_seconds=kept
                    )
                raise
        return target.id

    async def drain(self, grace: float) -> tuple[dict[str, str], dict[str, str]]:
        """Where each running sandbox has gone, and why the others have not."""
        moved, stuck = dict[str, str](), dict[str, str]()

        async def move(sandbox: Sandbox) -> None:
            try:
                moved[sandbox.id] = await self._move(sandbox, grace)
            except AenvError as error:
                if self._sandboxes.find_instance(sandbox.id) or not isinstance(error, NotRunning):
                    stuck[sandbox.id] = str(error)

        async def work() -> tuple[dict[str, str], dict[str, str]]:
            # Again, for those that were being started.
            while left := [s for s in await self._local.run(records.running) if s.id not in stuck]:
                await map_bounded(move, left, _AT_ONCE)
            while paused := await cast(
                RepositoryOwnership, self._sandboxes.ownership
            ).unpublished():
                await map_bounded(self._sandboxes.ownership.publish, paused, _AT_ONCE)
            await self._runtime.repository_sync.names.publish_all()
            return moved, stuck

        return await self._drains.single_flight("drain", work)
