"""Reads the disks of sandboxes and snapshots from outside, in an unprivileged worker.

Nothing is mounted, and no program of the guest's is asked. Its kernel is only told to write out
what it has in memory. One that lies about that loses its own writes, and gains nothing.
"""

import asyncio
import collections
import contextlib
import itertools
import os
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, BinaryIO

from agentenv.config import CPUS
from agentenv.errors import GuestBroken, NotFound, NotRunning, TooLarge
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.fair_commands import wait_fairly
from agentenv.runtime.guest.protocol import Flush, Request
from agentenv.runtime.guest.stall_clock import Stopwatch
from agentenv.runtime.instance import Instance
from agentenv.runtime.records import State
from agentenv.runtime.service import SandboxService
from agentenv.storage.layers.extents import LENGTH, OFFSET
from agentenv.storage.layers.store import as_storage_errors
from agentenv.storage.snapshots.manifest import Manifest, Role
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.tasks import KeyedExecutor, cancel, gather_all
from agentenv.templates.disks import clean_disk
from agentenv.templates.ext4.comparing import Difference
from agentenv.templates.ext4.patches import MAX_PATCH_BYTES
from agentenv.templates.oci.workers import run_worker
from agentenv.templates.resolver import TemplateResolver

_MAX_DIFFERENCES = 200_000
# A guest can leave a file system that takes for ever to read.
_CPU_SECONDS = 300
# How much of its own time a guest gets to write out what it has in memory.
_SYNC_SECONDS = 120
_MAX_INDEXES = 256
_CHUNK_BYTES = 256 * 1024


class DiskReader:
    """The service that compares and copies from disks that no guest is trusted about."""

    def __init__(
        self, runtime: RuntimeContext, sandboxes: SandboxService, templates: TemplateResolver
    ) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._sandboxes = sandboxes
        self._templates = templates
        self._guests = asyncio.Semaphore(2 * runtime.settings.template.max_builds)
        self._workers = asyncio.Semaphore(2 * CPUS)
        self._once = KeyedExecutor()
        # By their disks' snapshots, with the latest used last.
        self._indexes: collections.OrderedDict[str, BinaryIO] = collections.OrderedDict()

    def close(self) -> None:
        """Delete the indexes."""
        while self._indexes:
            self._indexes.popitem()[1].close()

    def scratch_file(self) -> BinaryIO:
        """Return a file on the home's disk that has no name, and so goes when it is closed."""
        with as_storage_errors("make a temporary file"):
            return tempfile.TemporaryFile(dir=self._runtime.settings.home_path)

    async def of_snapshot(self, manifest: Manifest, *, is_template: bool) -> SnapshotRef:
        """Return a snapshot whose disk has all that this one's guest has written."""
        if is_template or not manifest.platform:
            return self._store.refs.take(manifest.id)
        async with self._once.lock(f"clean {manifest.id}"), self._guests:
            return await clean_disk(self._runtime, manifest.id, is_template=False)

    async def of_sandbox(self, sandbox_id: str) -> SnapshotRef:
        """Return a snapshot whose disk has all that a live or paused sandbox has written."""
        instance = self._sandboxes.find_instance(sandbox_id)
        if instance:
            await self._sync(instance)
        async with self._sandboxes.checkpointed(sandbox_id) as sandbox:
            head = self._store.refs.take(sandbox.binding.head)
        with head:
            if instance and sandbox.state is State.RUNNING:
                return head.clone()
            return await self.of_snapshot(await self._store.manifest(head.id), is_template=False)

    async def _sync(self, instance: Instance) -> None:
        envd = instance.machine.envd
        with instance.serving_request(), envd.stalls.owing_cpu():
            await self._sandboxes.wake(instance)
            stopwatch = Stopwatch(envd.stalls)
            syncing = asyncio.create_task(envd.call(Request.FLUSH, Flush.SYNC))
            try:
                if not await wait_fairly(
                    self._sandboxes, instance, stopwatch, syncing, _SYNC_SECONDS
                ):
                    raise GuestBroken(f"the guest did not write out its files in {_SYNC_SECONDS} s")
                syncing.result()
            finally:
                await cancel(syncing)

    async def hold(self, subject: str, refs: contextlib.ExitStack) -> str:
        """Return the ID of the disk of a sandbox, snapshot or template, and keep it in `refs`."""
        try:
            await self._sandboxes.get(subject)
        except NotRunning as no_sandbox:
            with contextlib.suppress(NotRunning):
                if await self._sandboxes.ending_of(subject):
                    raise NotFound(str(no_sandbox)) from None
            named, manifest = await self._templates.hold(subject, refs)
            disk = await self.of_snapshot(manifest, is_template=named.recipe is not None)
        else:
            disk = await self.of_sandbox(subject)
        return refs.enter_context(disk).id

    @contextlib.asynccontextmanager
    async def _opened(self, disk_id: str) -> AsyncIterator[tuple[int, tuple[str, ...]]]:
        """Yield a descriptor of a disk, and its layers."""
        with contextlib.closing(await self._store.views.open(disk_id, Role.DISK)) as view:
            with as_storage_errors("open a disk"):
                file = await asyncio.to_thread(view.path.open, "rb", 0)
            with file:
                yield file.fileno(), view.layers

    async def _work(self, job: dict[str, Any], **fds: int) -> dict[str, Any]:
        async with self._workers:
            return await run_worker({**job, **fds, "cpu_seconds": _CPU_SECONDS}, list(fds.values()))

    async def index(self, disk_id: str) -> BinaryIO:
        """Return a disk's index for the caller to close, building it the first time."""
        async with self._once.lock(f"index {disk_id}"):
            if disk_id not in self._indexes:
                with contextlib.ExitStack() as undo:
                    file = undo.enter_context(self.scratch_file())
                    async with self._opened(disk_id) as (disk, _):
                        await self._work({"kind": "index"}, input=disk, output=file.fileno())
                    undo.pop_all()
                self._indexes[disk_id] = file
            self._indexes.move_to_end(disk_id)
            if len(self._indexes) > _MAX_INDEXES:
                self._indexes.popitem(last=False)[1].close()
            return os.fdopen(os.dup(self._indexes[disk_id].fileno()), "rb")

    async def compare(self, old: str, new: str, job: dict[str, Any], **fds: int) -> dict[str, Any]:
        """Have the worker do a job on two disks, and tell it where they can differ."""
        async with self._opened(old) as (before, below), self._opened(new) as (after, above):
            pairs = zip(below, above, strict=False)
            shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            unlike = await self._store.views.flatten(below[shared:] + above[shared:])
            ranges = unlike.extents[:, [OFFSET, LENGTH]].tolist()
            return await self._work({**job, "unlike": ranges}, old=before, new=after, **fds)

    async def _between(self, old: str, new: str, job: dict[str, Any]) -> dict[str, Any]:
        with contextlib.ExitStack() as refs:
            before, after = await gather_all(self.hold(old, refs), self.hold(new, refs))
            # For a part of a disk, an index would take longer to build than it saves.
            if job["path"] != "/" and before not in self._indexes:
                return await self.compare(before, after, job)
            with await self.index(before) as index:
                return await self.compare(before, after, job, index=index.fileno())

    async def differences(self, old: str, new: str, path: str) -> list[Difference]:
        """List the files under `path` that differ between two sandboxes or snapshots."""
        job = {"kind": "compare", "path": path, "limit": _MAX_DIFFERENCES + 1}
        found = (await self._between(old, new, job))["differences"]
        if len(found) > _MAX_DIFFERENCES:
            raise TooLarge(f"over {_MAX_DIFFERENCES} files differ; give a narrower path")
        return [Difference(*each) for each in found]

    async def patch(self, old: str, new: str, path: str) -> tuple[str, str]:
        """Return the same differences as a patch, and the directory in which it applies."""
        answer = await self._between(old, new, {"kind": "patch", "path": path})
        if answer["is_cut"]:
            raise TooLarge(f"the patch is over {MAX_PATCH_BYTES >> 20} MiB; give a narrower path")
        return answer["patch"], answer["base"]

    async def archive(self, subject: str, path: str, user: str | None) -> AsyncGenerator[bytes]:
        """Yield a tar archive of a file or a directory. A relative path is in the user's home."""
        async with contextlib.AsyncExitStack() as stack:
            disk_id = await self.hold(subject, stack.enter_context(contextlib.ExitStack()))
            user = user or (await self._store.manifest(disk_id)).defaults.user
            disk, _ = await stack.enter_async_context(self._opened(disk_id))
            source, sink = (
                stack.enter_context(os.fdopen(*end, 0))
                for end in zip(os.pipe(), ("rb", "wb"), strict=True)
            )
            reader = asyncio.StreamReader()
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(reader), source
            )
            stack.callback(transport.close)
            # It takes no worker's slot, since its client decides how long it lasts.
            fds = {"input": disk, "output": sink.fileno()}
            job = {"kind": "archive", "path": path, "user": user, **fds}
            packing = asyncio.create_task(run_worker(job, list(fds.values())))
            packing.add_done_callback(lambda _: sink.close())
            stack.push_async_callback(cancel, packing)
            while chunk := await reader.read(_CHUNK_BYTES):
                yield chunk
            if not (await packing)["is_found"]:
                raise NotFound(f"{subject[:200]} has no {path[:200]}")
