"""The files that differ between two snapshots."""

import asyncio
import contextlib
import itertools

from agentenv.runtime.context import RuntimeContext
from agentenv.storage.layers.extents import LENGTH, OFFSET
from agentenv.storage.snapshots.manifest import Role
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.storage.snapshots.views import View
from agentenv.tasks import KeyedExecutor, gather_all
from agentenv.templates.build_vm import clean_disk
from agentenv.templates.ext4.comparing import Difference
from agentenv.templates.oci import workers


class SnapshotDiffs:
    """The service that compares snapshots' disks."""

    def __init__(self, runtime: RuntimeContext) -> None:
        self._runtime = runtime
        self._views = runtime.store.views
        # Each comparison may start two guests.
        self._slots = asyncio.Semaphore(runtime.settings.template.max_builds)
        self._cleanings = KeyedExecutor()

    async def _open(self, named: NamedSnapshot, views: contextlib.ExitStack) -> View:
        async with self._cleanings.lock(named.snapshot_id):
            with await clean_disk(self._runtime, named) as disk:
                view = await self._views.open(disk.id, Role.DISK)
                return views.enter_context(contextlib.closing(view))

    async def between(self, old: NamedSnapshot, new: NamedSnapshot, path: str) -> list[Difference]:
        """List the files under `path` that differ. The caller has references to both snapshots."""
        async with self._slots:
            with contextlib.ExitStack() as views:
                before, after = await gather_all(self._open(old, views), self._open(new, views))
                pairs = zip(before.layers, after.layers, strict=False)
                shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
                unlike = await self._views.flatten(before.layers[shared:] + after.layers[shared:])
                ranges = unlike.extents[:, [OFFSET, LENGTH]].tolist()
                return await workers.compare(before.path, after.path, ranges, path)
