"""A guest in which a disk is worked on."""

import contextlib
from collections.abc import AsyncIterator

from agentenv.guest.protocol import Flush, Request
from agentenv.sandboxes.booting import running, watched
from agentenv.sandboxes.host import Host
from agentenv.sandboxes.microvm import MicroVm
from agentenv.snapshots import cache
from agentenv.snapshots.holds import Hold
from agentenv.snapshots.names import Tagged
from agentenv.vmm.interface import MachineSize


@contextlib.asynccontextmanager
async def workshop(
    host: Host, disk_id: str, size: MachineSize, *, online: bool
) -> AsyncIterator[MicroVm]:
    plain = await host.store.disk_of(disk_id, size, lambda disk: disk.with_boot(is_plain=True))
    with plain:
        async with running(host, plain.id, online=online) as machine:
            yield machine


async def seal(machine: MicroVm) -> Hold:
    """Ends the guest's processes, as the end of a step does under Docker."""
    await watched(machine, machine.link.call(Request.FLUSH, Flush.KILL_AND_FREEZE), None)
    with await machine.seal_disk() as disk:
        await machine.link.call(Request.FLUSH, Flush.THAW)
        return disk.again()


async def clean_disk(host: Host, tagged: Tagged) -> Hold:
    """A snapshot's disk, with the writes that were still in its memory or its journal."""
    store, key = host.store, cache.key_of("clean", tagged.snapshot_id)
    if found := await cache.find(store, key):
        return found
    manifest = await store.manifest(tagged.snapshot_id)
    if manifest.platform and tagged.recipe is None:
        opening = running(host, manifest.id)
    else:
        opening = workshop(host, manifest.id, manifest.size, online=False)
    async with opening as machine:
        with await seal(machine) as disk:
            await store.database.run(cache.put, key, disk.id)
            return disk.again()
