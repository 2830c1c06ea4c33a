"""Ownership in a cluster, where the database decides which node has each sandbox."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from agentenv.cluster import assignments, nodes, scheduler
from agentenv.cluster.agent import ClusterAgent
from agentenv.cluster.outbox import status_of
from agentenv.cluster.scheduler import Requirements
from agentenv.errors import (
    AenvError,
    ClusterUnreachable,
    Conflict,
    NoNode,
    NotRunning,
    OnAnotherNode,
)
from agentenv.runtime import records
from agentenv.runtime.records import Sandbox, State
from agentenv.runtime.repository_ownership import Contested, RepositoryOwnership
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.repository.documents import OwnershipRecord
from agentenv.storage.sync.transfer import SnapshotTransfer
from agentenv.tasks import KeyedExecutor, log_failure, logging_failure

_POLL_SECONDS = 0.1
# For requests that a gateway had sent this way just before the sandbox arrived elsewhere.
_AFTERMATH_SECONDS = 1


class ClusterOwnership(RepositoryOwnership):
    """The `Ownership` of a cluster's node.

    The repository still carries paused sandboxes between nodes, but it decides nothing among them:
    only the node that the database has chosen writes the record that takes a sandbox.
    """

    def __init__(
        self, agent: ClusterAgent, transfer: SnapshotTransfer, operations: KeyedExecutor
    ) -> None:
        super().__init__(transfer, operations)
        self._agent = agent
        self._shared = agent.database
        self._outbox = agent.outbox

    def require_lease(self) -> None:
        """Raise unless this node may start guests."""
        if not self._agent.lease.is_held:
            raise ClusterUnreachable("this node has no lease, and starts nothing")

    @contextlib.asynccontextmanager
    async def claim(self, sandbox: Sandbox, needs: dict[Quota, int]) -> AsyncIterator[None]:
        """Reserve a sandbox in the database. Afterwards the outbox reports how the body fared."""
        self.require_lease()
        async with self._outbox.withheld(sandbox.id):
            status = replace(await self._database.run(status_of, sandbox), is_published=False)
            await self._shared.run(assignments.claim, self._agent.id, status, needs)
            yield

    async def acquire(self, sandbox_id: str) -> None:
        """Make a sandbox this node's alone, by claiming it in the database."""
        async with self._lock(sandbox_id):
            if not await self._may_be_elsewhere(sandbox_id):
                return
            history = await self._history(sandbox_id)
            try:
                await self._catch_up(sandbox_id, history)
            except Contested:
                if not await self._shared.run(assignments.is_available, self._agent.id, sandbox_id):
                    raise
                await self._catch_up(sandbox_id, await self._without_members_bids(history))
        async with self.claim(await self._database.run(records.get, sandbox_id), {}):
            # The claim shows that no other member has the sandbox, so their bids have failed.
            for bid in set(history) - set(await self._without_members_bids(history)):
                await self._repository.objects.delete(bid.key)
            await super().acquire(sandbox_id)

    async def _without_members_bids(self, history: list[OwnershipRecord]) -> list[OwnershipRecord]:
        """Drop the records by which the cluster's nodes have tried to take the latest offer."""
        offered = max((each.generation for each in history if each.kind == "paused"), default=0)
        bidders = {each.node_id for each in history if each.generation > offered}
        members = await self._shared.run(nodes.known_among, bidders) if bidders else []
        return [e for e in history if e.generation <= offered or e.node_id not in members]

    async def choose_node(self, sandbox: Sandbox) -> str:
        """Return another node that has room for a sandbox and can restore it, or raise."""
        if sandbox.spec.options.mounts:
            raise Conflict("it has a volume, which is on this node")
        if sandbox.membership:
            group = sandbox.membership.group
            raise Conflict(f"it moves only with its group: pause and resume the group '{group}'")
        platform = (await self._store.manifest(sandbox.binding.head)).platform
        saved = platform.model_dump() if platform else None
        needs = Requirements(sandbox.spec.template_id, None, saved, [self._agent.id])
        return (await self._shared.run(scheduler.choose, needs, must_have_room=True)).id

    async def nodes_for_forks(self, parent: Sandbox, count: int) -> list[str]:
        """Return another node for each fork that has no room here, as far as others have any."""
        node_ids = []
        try:
            for _ in range(count - self._agent.room):
                node_ids.append(await self.choose_node(parent))
        except AenvError as error:
            log_failure("finding other nodes for forks", error)
        return node_ids

    @contextlib.asynccontextmanager
    async def migrating(self, sandbox_id: str) -> AsyncIterator[None]:
        """Have gateways' requests for a sandbox wait here until the body has moved it."""
        if sandbox_id in self._outbox.moving:
            yield
            return
        arrival = self._agent.arrivals[sandbox_id] = asyncio.Event()
        self._outbox.moving.add(sandbox_id)
        try:
            yield
        finally:
            self._outbox.moving.discard(sandbox_id)
            arrival.set()
            loop = asyncio.get_running_loop()
            loop.call_later(_AFTERMATH_SECONDS, self._agent.arrivals.pop, sandbox_id, None)
            self._outbox.note_later(sandbox_id)

    async def send(self, sandbox_id: str, node_id: str, seconds: int) -> None:
        """Have another node resume a sandbox that is paused here. Raise unless it runs there."""
        async with self.migrating(sandbox_id):
            await self.publish(sandbox_id)
            await self._outbox.flush()
            target = await self._shared.run(nodes.find, node_id)
            if not target:
                raise NoNode(f"node {node_id[:12]} has gone")
            peers, path = self._agent.peers, f"/sandboxes/{sandbox_id}/connect"
            try:
                await peers.call(target, "POST", path, peers.trust.key, {"timeout": seconds})
            except AenvError:
                if not await self._has_arrived_anyway(sandbox_id):
                    raise
            with logging_failure("forgetting a sandbox that has moved"):
                await self._forget_if_taken(sandbox_id)

    async def _has_arrived_anyway(self, sandbox_id: str) -> bool:
        """After a failed request, take a sandbox back, unless it runs on the other node.

        Only the answer may have been lost, and that node may still be restoring the sandbox. If
        its restore fails, it publishes the sandbox again.
        """
        deadline = time.monotonic() + records.TRANSIT_SECONDS
        while time.monotonic() < deadline:
            try:
                async with self._operations.lock(sandbox_id):
                    await self.acquire(sandbox_id)
                return False
            except (OnAnotherNode, NotRunning):
                row = await self._shared.run(assignments.find, sandbox_id)
            if not row or row.state == State.RUNNING:
                return bool(row)
            await asyncio.sleep(_POLL_SECONDS)
        return False
