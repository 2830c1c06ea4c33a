"""Moves all of a node's sandboxes to the rest of its cluster, by pausing and resuming them."""

import asyncio
import functools
import time
from dataclasses import dataclass, field

from agentenv.cluster.ownership import ClusterOwnership
from agentenv.errors import AenvError
from agentenv.runtime import records
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.instance import Instance
from agentenv.runtime.service import SandboxService
from agentenv.tasks import KeyedExecutor, logging_failure, map_bounded

_AT_ONCE = 4
_POLL_SECONDS = 0.1


@dataclass
class DrainReport:
    """By sandbox: the node that it has moved to, or the reason why it has not moved."""

    moved: dict[str, str] = field(default_factory=dict)
    stuck: dict[str, str] = field(default_factory=dict)


class Drainer:
    """Drains one node."""

    def __init__(
        self, runtime: RuntimeContext, sandboxes: SandboxService, ownership: ClusterOwnership
    ) -> None:
        self._runtime = runtime
        self._sandboxes = sandboxes
        self._ownership = ownership
        self._drains = KeyedExecutor()

    async def close(self) -> None:
        """Cancel a drain that is under way."""
        await self._drains.abandon()

    async def drain(self, grace: float) -> DrainReport:
        """Move the live sandboxes, and publish all else. Open requests get `grace` seconds."""
        return await self._drains.single_flight("drain", functools.partial(self._drain, grace))

    async def _drain(self, grace: float) -> DrainReport:
        report = DrainReport()

        async def move(sandbox_id: str) -> None:
            try:
                if node_id := await self._move(sandbox_id, grace):
                    report.moved[sandbox_id] = node_id
            except AenvError as error:
                report.stuck[sandbox_id] = str(error)

        # This repeats for the sandboxes that were still being started.
        while left := [each for each in await self._live_ids() if each not in report.stuck]:
            await map_bounded(move, left, _AT_ONCE)
        await self._ownership.publish_all()
        await self._runtime.repository_sync.names.publish_all()
        return report

    async def _live_ids(self) -> list[str]:
        running = await self._runtime.store.database.run(records.running)
        return [each.id for each in running if self._sandboxes.find_instance(each.id)]

    async def _move(self, sandbox_id: str, grace: float) -> str | None:
        """Move a sandbox and return its new node, or None if it is paused or ends first.

        If this raises, the sandbox goes on here.
        """
        instance = self._sandboxes.find_instance(sandbox_id)
        if not instance:
            return None
        node_id = await self._ownership.choose_node(instance.sandbox)
        async with self._ownership.migrating(sandbox_id):
            await _wait_for_requests(instance, grace)
            seconds = await self._sandboxes.pause_for_transit(sandbox_id)
            if seconds is None:
                return None
            try:
                await self._ownership.send(sandbox_id, node_id, seconds)
            except AenvError:
                with logging_failure("resuming a sandbox that did not move"):
                    await self._sandboxes.connect(sandbox_id, seconds, True, {})
                raise
        return node_id


async def _wait_for_requests(instance: Instance, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
        if not instance.open_requests:
            return
