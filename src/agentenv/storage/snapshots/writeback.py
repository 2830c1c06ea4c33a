"""Makes new layers durable in the background: drains frozen ones to files, and syncs files."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from agentenv.background import Cleanup, Tasks
from agentenv.config import CPUS
from agentenv.errors import AenvError, StorageError
from agentenv.host.processes import Process
from agentenv.storage.catalog.database import Database
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.snapshots import records
from agentenv.storage.snapshots.records import LayerState
from agentenv.storage.snapshots.views import StoppedVm, View, Views
from agentenv.tasks import cancel

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 2
_AT_ONCE = max(2, CPUS // 2)


@dataclass
class FrozenVm:
    """A stopped VMM that is a layer's only copy."""

    vm: StoppedVm
    memory_bytes: int
    # Pages that equal this view's need not be stored.
    baseline: View | None
    # Whether somebody else will go on using the VMM, or kill it, once it is no layer any more.
    is_borrowed: bool = False
    is_a_layer: bool = True


@dataclass
class _Job:
    frozen: FrozenVm | None
    task: asyncio.Task[None] | None = None
    # The outcome of the attempt that is under way, or is next.
    outcome: asyncio.Future[AenvError | None] = field(default_factory=asyncio.Future)


class Writeback:
    """The jobs that make layers durable, one for each layer."""

    def __init__(self, database: Database, layers: LayerStore, views: Views) -> None:
        self._database = database
        self._layers = layers
        self._views = views
        self._jobs: dict[str, _Job] = {}
        self._tasks = Tasks()
        self._cleanup = Cleanup()
        # Or a burst of pauses would fill the threads that every operation needs.
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def expect(self, layer_id: str, frozen: FrozenVm | None) -> None:
        """Register a layer, so that it can be waited for. A VMM that is not borrowed is killed."""
        self._jobs[layer_id] = _Job(frozen)

    def begin(self, layer_id: str) -> None:
        """Start the job of a layer that is expected."""
        if job := self._jobs.get(layer_id):
            job.task = self._tasks.start(
                self._write_back(layer_id, job), f"writing back layer {layer_id}"
            )

    @property
    def pending(self) -> list[str]:
        """The IDs of the layers that are not durable yet."""
        return list(self._jobs)

    @property
    def processes(self) -> list[Process]:
        """The stopped VMMs that hold frozen layers, and that will end once those are written."""
        frozen = [job.frozen for job in self._jobs.values() if job.frozen]
        return [each.vm.jail.process for each in frozen if not each.is_borrowed]

    async def wait(self, layer_ids: Iterable[str]) -> None:
        """Wait for the layers' jobs. If an attempt fails this raises, and attempts go on."""
        for layer_id in layer_ids:
            job = self._jobs.get(layer_id)
            error = await asyncio.shield(job.outcome) if job else None
            if error:
                kind = type(error) if isinstance(error, StorageError) else StorageError
                raise kind(f"the snapshot is usable but not yet durable: {error}")

    async def abandon(self, layer_ids: Iterable[str]) -> None:
        """Cancel the jobs of layers that nothing needs any more, and kill their VMMs."""
        for layer_id in layer_ids:
            if job := self._jobs.get(layer_id):
                if job.task:
                    await cancel(job.task)
                await self._finish(layer_id, job)

    async def close(self) -> None:
        """Cancel all jobs. Frozen VMMs stay, for the next server to drain."""
        await self._tasks.cancel()
        await self._cleanup.finish()

    async def _finish(self, layer_id: str, job: _Job) -> None:
        self._views.frozen.pop(layer_id, None)
        if job.frozen:
            job.frozen.is_a_layer = False
            if not job.frozen.is_borrowed:
                await self._cleanup.insist(job.frozen.vm.kill, "killing a VMM that was a layer")
            if job.frozen.baseline:
                job.frozen.baseline.close()
        if self._jobs.pop(layer_id, None):
            job.outcome.set_result(None)

    async def _write_back(self, layer_id: str, job: _Job) -> None:
        seconds = _FIRST_RETRY_SECONDS
        while True:
            try:
                async with self._slots:
                    if job.frozen:
                        await self._drain(layer_id, job.frozen)
                    else:
                        await self._sync(layer_id)
                await self._database.sync()
                break
            except AenvError as error:
                log.warning("layer %s is not durable yet: %s", layer_id, error)
                job.outcome.set_result(error)
                job.outcome = asyncio.Future()
                await asyncio.sleep(seconds)
                seconds = min(2 * seconds, _MAX_RETRY_SECONDS)
        await self._finish(layer_id, job)

    async def _sync(self, layer_id: str) -> None:
        state = LayerState.DURABLE
        try:
            await self._layers.sync(layer_id)
        except StorageError as error:
            # The kernel drops what it failed to write, so a second sync would succeed on nothing.
            log.error("layer %s is lost: %s", layer_id, error)
            state = LayerState.LOST
        await self._database.run(records.set_layer_state, layer_id, state)

    async def _drain(self, layer_id: str, frozen: FrozenVm) -> None:
        if pages := self._views.frozen.get(layer_id):
            baseline = frozen.baseline.name if frozen.baseline else None
            if baseline not in self._views.names:  # blockd has been restarted.
                baseline = None
            try:
                table = await pages.table()
                layer = await self._layers.pack(
                    layer_id, frozen.memory_bytes, table, baseline=baseline, background=True
                )
            except AenvError:
                if not await frozen.vm.jail.process.ends_soon():
                    raise
                log.error("layer %s is lost: its VMM was killed", layer_id)
                await self._database.run(records.set_layer_state, layer_id, LayerState.LOST)
                return
            await self._layers.sync(layer_id)
            await self._database.run(
                records.set_layer_state,
                layer_id,
                LayerState.DURABLE,
                stored_bytes=layer.stored_bytes,
            )
        await self._views.repoint(layer_id)
