"""Finds the snapshot to start from, at the size that was asked for."""

import contextlib
from collections.abc import AsyncIterator

from sqlalchemy import Connection, insert, select

from agentenv.catalog.schema import variants
from agentenv.errors import InvalidRequest, NotFound
from agentenv.sandboxes.booting import reboot
from agentenv.sandboxes.microvm import Host
from agentenv.sandboxes.operations import Operations
from agentenv.snapshots import names
from agentenv.snapshots.manifest import Manifest
from agentenv.vmm.interface import MachineSize


class Templates:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._store = host.store
        self._builds = Operations()

    @contextlib.asynccontextmanager
    async def resolved(
        self, reference: str, vcpus: int | None, memory_mib: int | None, *, memory: bool
    ) -> AsyncIterator[tuple[names.Tagged, Manifest]]:
        """The snapshot stays for as long as the body runs. Without `memory`, its disk is booted."""
        with contextlib.ExitStack() as holds:
            tagged, manifest = await self._hold(reference, holds)
            size = MachineSize(
                vcpus=manifest.size.vcpus if vcpus is None else vcpus,
                memory_mib=manifest.size.memory_mib if memory_mib is None else memory_mib,
            )
            if size != manifest.size or not memory:
                if tagged.recipe is None and memory:
                    raise InvalidRequest(
                        f"snapshot '{reference}' is a running guest with cpuCount"
                        f" {manifest.size.vcpus} and memoryMB {manifest.size.memory_mib},"
                        " and cannot start at another size but with memory: false"
                    )
                manifest = await self._store.manifest(await self._variant(manifest.id, size))
            yield tagged, manifest

    async def _hold(
        self, reference: str, holds: contextlib.ExitStack
    ) -> tuple[names.Tagged, Manifest]:
        while True:
            tagged = await self._store.database.run(names.resolve, reference)
            holds.enter_context(self._store.holds.take(tagged.snapshot_id))
            # If it went before the hold, the name has moved on or gone too.
            with contextlib.suppress(NotFound):
                return tagged, await self._store.manifest(tagged.snapshot_id)

    async def _variant(self, source_id: str, size: MachineSize) -> str:
        """Boots the template's disk at that size, once. The result lasts as long as its source."""
        key = f"{size.vcpus} vCPUs, {size.memory_mib} MiB, {self._host.drivers.default.platform}"

        def find(db: Connection) -> str | None:
            wanted = variants.c.source_id == source_id, variants.c.key == key
            found: str | None = db.scalar(select(variants.c.snapshot_id).where(*wanted))
            return found

        def record(db: Connection, snapshot_id: str) -> None:
            values = {"source_id": source_id, "key": key, "snapshot_id": snapshot_id}
            db.execute(insert(variants), values)

        async def work() -> str:
            if found := await self._store.database.run(find):
                return found
            with await reboot(self._host, source_id, size, record, is_template=True) as snapshot:
                return snapshot.id

        return await self._builds.run(f"{source_id} {key}", work)

    async def close(self) -> None:
        await self._builds.close()
