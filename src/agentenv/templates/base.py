"""The `base` template."""

import contextlib

from sqlalchemy import Connection

from agentenv.config import MachineSettings
from agentenv.errors import NotFound, SnapshotLost
from agentenv.images import debian
from agentenv.images.dependencies import Dependencies
from agentenv.images.tools import Progress
from agentenv.sandboxes.booting import boot_and_snapshot, check_size
from agentenv.sandboxes.host import Host
from agentenv.snapshots import names
from agentenv.snapshots.holds import Hold
from agentenv.snapshots.manifest import DEFAULT_PATH, GuestDefaults, Role
from agentenv.snapshots.store import SnapshotStore
from agentenv.vmm.interface import MachineSize

DEFAULTS = GuestDefaults(
    user=debian.USER,
    environment={
        "PATH": DEFAULT_PATH,
        "LANG": "C.UTF-8",
    },
)


async def base_disk(store: SnapshotStore, dependencies: Dependencies, size: MachineSize) -> Hold:
    files = {
        Role.DISK: await store.layers.add_file(dependencies.base_layer),
        Role.MODULES: await store.layers.add_file(dependencies.kernel.modules_layer),
    }
    return await store.add_disk(files, size, DEFAULTS)


async def ensure_base(
    host: Host, dependencies: Dependencies, machine: MachineSettings, progress: Progress
) -> None:
    """Builds it if it is missing, or if envd, the kernel, its size or the VMM has changed."""
    store = host.store
    size = MachineSize(vcpus=machine.vcpu_count, memory_mib=machine.mem_size_mib)
    check_size(host, size)
    recipe = dependencies.fingerprint(host.boot_files)
    with contextlib.suppress(NotFound, SnapshotLost):
        tagged = await store.database.run(names.resolve, names.BASE)
        manifest = await store.manifest(tagged.snapshot_id)
        saved = manifest.platform
        restorable = saved and host.drivers.default.platform.can_restore(saved)
        if restorable and (tagged.recipe, manifest.size) == (recipe, size):
            return

    progress("Booting the base template")

    def record(db: Connection, snapshot_id: str) -> None:
        names.bind(db, names.BASE, snapshot_id, recipe=recipe)

    with await base_disk(store, dependencies, size) as disk:
        (await boot_and_snapshot(host, disk.id, record, is_template=True)).release()
