"""The files of one VMM: views of snapshots, and a writable disk over one of them."""

import contextlib
from pathlib import Path

from agentenv.errors import StorageError
from agentenv.runtime.records import VmBinding
from agentenv.storage.layers.store import Layer, new_layer_id
from agentenv.storage.snapshots.manifest import Role
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.storage.snapshots.views import View
from agentenv.tasks import gather_all


class Backing:
    def __init__(self, store: SnapshotStore) -> None:
        self.views: dict[Role, View] = {}
        # None once a snapshot has taken it over.
        self.upper: str | None = None
        self.disk_name = f"{new_layer_id()}.upper"
        self.disk_path: Path
        self._store, self._layers, self._blockd = store, store.layers, store.layers.blockd

    @property
    def layers(self) -> list[str]:
        return [layer for view in self.views.values() for layer in view.layers]

    async def create(self, snapshot_id: str, *, patient: bool) -> None:
        self.upper = new_layer_id()
        # At once, since each may have to be fetched.
        await gather_all(self._layers.create(self.upper), self.switch(snapshot_id, *Role))
        await self.attach_disk(snapshot_id, 0)
        self.disk_path = await self._blockd.expose(self.disk_name, patient=patient)

    async def adopt(self, binding: VmBinding) -> None:
        """It finishes a checkpoint that an earlier server had committed."""
        self.upper, self.disk_name = binding.upper, binding.disk or ""
        await self.switch(binding.origin or binding.head, Role.MEMORY, Role.MODULES)
        self.disk_path = await self._blockd.exposed_at(self.disk_name)
        changes = await self._blockd.changes(self.disk_name, self.disk_path)
        await self.attach_disk(binding.head, changes.revision)

    async def switch(self, snapshot_id: str, *roles: Role) -> None:
        async def switch(role: Role) -> None:
            view = await self._store.views.open(snapshot_id, role)
            if role in self.views:
                self.views[role].close()
            self.views[role] = view

        await gather_all(*map(switch, roles))

    async def attach_disk(self, snapshot_id: str, revision: int) -> None:
        assert self.upper
        await self.switch(snapshot_id, Role.DISK)
        view, upper = self.views[Role.DISK].name, self._layers.path(self.upper)
        await self._blockd.put_disk(self.disk_name, view, upper, revision)

    async def replace_disk(self, snapshot_id: str) -> None:
        """For a disk that no guest has used."""
        await self.attach_disk(snapshot_id, 0)
        await self._blockd.forget_cached(self.disk_name, self.disk_path)

    async def seal(self, disk_size: int) -> tuple[Layer | None, int]:
        """The upper layer, unless it is empty, and the disk's revision in it."""
        assert self.upper
        changes = await self._blockd.changes(self.disk_name, self.disk_path)
        if not len(changes.extents):
            return None, changes.revision
        return await self._layers.seal_upper(self.upper, disk_size, changes), changes.revision

    async def detach(self) -> None:
        """If blockd has died, its devices have gone with it."""
        with contextlib.suppress(StorageError):
            await self._blockd.remove(self.disk_name)

    async def release(self) -> None:
        for view in self.views.values():
            view.close()
        upper, self.upper = self.upper, None
        await self._layers.remove(filter(None, [upper]))
