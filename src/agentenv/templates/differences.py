"""The files that differ between two snapshots."""

import asyncio
import contextlib
import itertools

from agentenv.ext4.comparing import Difference
from agentenv.host.tasks import gather_all
from agentenv.images import workers
from agentenv.layers.extents import LENGTH, OFFSET
from agentenv.sandboxes.host import Host
from agentenv.sandboxes.operations import Operations
from agentenv.snapshots.manifest import Role
from agentenv.snapshots.names import Tagged
from agentenv.snapshots.views import View
from agentenv.templates.workshop import clean_disk


class Differences:
    def __init__(self, host: Host) -> None:
        self._host, self._views = host, host.store.views
        # Each may start two guests.
        self._turns = asyncio.Semaphore(host.settings.template.max_builds)
        self._cleanings = Operations()

    async def _open(self, tagged: Tagged, views: contextlib.ExitStack) -> View:
        async with self._cleanings.lock(tagged.snapshot_id):
            with await clean_disk(self._host, tagged) as disk:
                view = await self._views.open(disk.id, Role.DISK)
                return views.enter_context(contextlib.closing(view))

    async def between(self, old: Tagged, new: Tagged, path: str) -> list[Difference]:
        """The caller holds both."""
        async with self._turns:
            with contextlib.ExitStack() as views:
                before, after = await gather_all(self._open(old, views), self._open(new, views))
                pairs = zip(before.layers, after.layers, strict=False)
                shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
                unlike = await self._views.flatten(before.layers[shared:] + after.layers[shared:])
                ranges = unlike.extents[:, [OFFSET, LENGTH]].tolist()
                return await workers.compare(before.path, after.path, ranges, path)
