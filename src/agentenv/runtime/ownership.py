"""What a node's sandboxes need of whoever decides which node has each of them."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from agentenv.runtime.records import Sandbox
from agentenv.storage.catalog.owners import Quota


class Ownership(Protocol):
    """The arbiter of which node has a sandbox. A live sandbox is always its own node's."""

    def start(self) -> None:
        """Begin to publish paused sandboxes in the background."""

    async def stop(self) -> None:
        """Stop the background work. What is left is taken up by the next server."""

    async def refresh(self, sandbox_id: str) -> None:
        """Bring the catalog up to date about a sandbox that is not live here, before it is read."""

    async def acquire(self, sandbox_id: str) -> None:
        """Make a sandbox this node's alone, before it is changed. The caller holds its lock."""

    def require_lease(self) -> None:
        """Raise unless this node may start guests."""

    def claim(self, sandbox: Sandbox, needs: dict[Quota, int]) -> AbstractAsyncContextManager[None]:
        """Reserve a sandbox and its quotas for this node, while the body commits it here.

        Leaving the context raises nothing of its own, since the commit cannot be undone.
        """

    async def publish(self, sandbox_id: str) -> None:
        """Make a paused sandbox available to other nodes now, or raise."""

    async def publish_all(self) -> None:
        """Publish every paused sandbox now, or raise."""

    async def is_published(self, sandbox_id: str) -> bool:
        """Tell whether other nodes could resume a paused sandbox."""

    async def tidy(self) -> None:
        """Forget the paused sandboxes that other nodes have taken."""

    async def nodes_for_forks(self, parent: Sandbox, count: int) -> list[str]:
        """Return a node's ID for each of `count` forks that is to run on another node."""

    async def send(self, sandbox_id: str, node_id: str, seconds: int) -> None:
        """Have another node resume a sandbox that is paused here. Raise unless it runs there."""
