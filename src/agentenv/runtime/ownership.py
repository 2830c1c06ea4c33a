"""What a node's sandboxes need of its cluster, if it has one."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Protocol

from agentenv.runtime.records import Sandbox
from agentenv.storage.catalog.owners import Quota

# Has a paused sandbox resumed on another node, for so many seconds.
Sender = Callable[[Sandbox, int], Awaitable[None]]


class Claims(Protocol):
    def require_lease(self) -> None:
        """Without one, a VMM would be stopped as it starts."""

    def claimed(
        self, sandbox: Sandbox, more: dict[Quota, int]
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """It is this node's alone, and uses `more` of its quotas. The body commits that here."""

    async def spill(self, parent: Sandbox, count: int) -> list[Sender]:
        """One for each of these forks that is to run elsewhere."""


class Alone:
    def require_lease(self) -> None:
        return None

    def claimed(
        self, sandbox: Sandbox, more: dict[Quota, int]
    ) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def spill(self, parent: Sandbox, count: int) -> list[Sender]:
        return []
