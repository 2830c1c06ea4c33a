"""The memory and the disks that one VMM has open."""

from pathlib import Path

from agentenv.errors import StorageError
from agentenv.runtime.records import VmBinding
from agentenv.storage.layers.store import Layer, new_layer_id
from agentenv.storage.snapshots.manifest import Role
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.storage.snapshots.views import View
from agentenv.tasks import gather_all


class VmFiles:
    """The files of one VMM: read-only views of snapshots, and a writable disk over one of them."""

    def __init__(self, store: SnapshotStore) -> None:
        self.views: dict[Role, View] = {}
        # The layer that takes the disk's writes. It is None once a snapshot has taken it over.
        self.upper: str | None = None
        self.disk_name = f"{new_layer_id()}.upper"
        self.disk_path: Path
        self._store = store
        self._layers = store.layers
        self._blockd = store.layers.blockd

    @property
    def layer_ids(self) -> list[str]:
        """The layers that the views read."""
        return [layer_id for view in self.views.values() for layer_id in view.layers]

    async def create(self, snapshot_id: str, *, hold_failed_io: bool) -> None:
        """Open a snapshot's views, and put an empty disk over them."""
        self.upper = new_layer_id()
        await gather_all(self._layers.create(self.upper), self._open_views(snapshot_id, *Role))
        await self.attach_disk(snapshot_id, 0)
        self.disk_path = await self._blockd.expose(self.disk_name, patient=hold_failed_io)

    async def adopt(self, binding: VmBinding) -> None:
        """Take over a running VMM's files, finishing a checkpoint that was already committed."""
        self.upper, self.disk_name = binding.upper, binding.disk or ""
        await self._open_views(binding.origin or binding.head, Role.MEMORY, Role.MODULES)
        self.disk_path = await self._blockd.exposed_at(self.disk_name)
        changes = await self._blockd.changes(self.disk_name, self.disk_path)
        await self.attach_disk(binding.head, changes.revision)

    async def _open_views(self, snapshot_id: str, *roles: Role) -> None:
        async def open_view(role: Role) -> None:
            view = await self._store.views.open(snapshot_id, role)
            if role in self.views:
                self.views[role].close()
            self.views[role] = view

        # All at once, since each may have to be fetched.
        await gather_all(*map(open_view, roles))

    async def attach_disk(self, snapshot_id: str, revision: int) -> None:
        """Put the disk over a snapshot that has all of its writes up to `revision`."""
        assert self.upper
        await self._open_views(snapshot_id, Role.DISK)
        view, upper = self.views[Role.DISK].name, self._layers.path(self.upper)
        await self._blockd.put_disk(self.disk_name, view, upper, revision)

    async def replace_disk(self, snapshot_id: str) -> None:
        """Give a disk that no guest has used the content of another snapshot."""
        await self.attach_disk(snapshot_id, 0)
        await self._blockd.forget_cached(self.disk_name, self.disk_path)

    async def restart_disk(self, snapshot_id: str) -> None:
        """Make a stopped guest's disk a snapshot's, and delete the writes that no snapshot has."""
        changes = await self._blockd.changes(self.disk_name, self.disk_path)
        old_upper, self.upper = self.upper, new_layer_id()
        try:
            await self._layers.create(self.upper)
            await self.attach_disk(snapshot_id, changes.revision)
            await self._blockd.forget_cached(self.disk_name, self.disk_path)
        finally:
            if old_upper:
                await self._layers.remove([old_upper])

    async def seal_disk(self, disk_size: int) -> tuple[Layer | None, int]:
        """Return the disk's writes as a layer, or None if there are none, and its revision."""
        assert self.upper
        changes = await self._blockd.changes(self.disk_name, self.disk_path)
        if not len(changes.extents):
            return None, changes.revision
        return await self._layers.seal_upper(self.upper, disk_size, changes), changes.revision

    async def detach_disk(self) -> None:
        """Remove the disk from blockd."""
        try:
            await self._blockd.remove(self.disk_name)
        except StorageError:
            # If blockd has died, its devices have gone with it.
            if not await self._blockd.process.ends_soon():
                raise

    async def release(self) -> None:
        """Close the views, and delete the writes that no snapshot has."""
        for view in self.views.values():
            view.close()
        if self.upper:
            await self._layers.remove([self.upper])
            self.upper = None
