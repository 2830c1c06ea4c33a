"""The `base` template."""

import contextlib

from sqlalchemy import Connection

from agentenv.config import MachineSettings
from agentenv.errors import NotFound, SnapshotLost
from agentenv.runtime.booting import boot_and_snapshot, check_size
from agentenv.runtime.context import RuntimeContext
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.manifest import DEFAULT_PATH, GuestDefaults, MachineSize, Role
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.templates.dependencies import debian
from agentenv.templates.dependencies.cache import Dependencies
from agentenv.templates.dependencies.tools import Progress

DEFAULTS = GuestDefaults(
    user=debian.USER,
    environment={
        "PATH": DEFAULT_PATH,
        "LANG": "C.UTF-8",
    },
)


async def base_disk(
    store: SnapshotStore, dependencies: Dependencies, size: MachineSize
) -> SnapshotRef:
    """Add the base disk and the kernel's modules to the store, as a snapshot without memory."""
    files = {
        Role.DISK: await store.layers.add_file(dependencies.base_layer),
        Role.MODULES: await store.layers.add_file(dependencies.kernel.modules_layer),
    }
    return await store.add_disk(files, size, DEFAULTS)


async def ensure_base(
    runtime: RuntimeContext,
    dependencies: Dependencies,
    machine: MachineSettings,
    progress: Progress,
) -> None:
    """Build `base` if it is missing, or if envd, the kernel, its size or the VMM has changed."""
    store = runtime.store
    size = MachineSize(vcpus=machine.vcpu_count, memory_mib=machine.mem_size_mib)
    check_size(runtime, size)
    recipe = dependencies.fingerprint(runtime.boot_files)
    with contextlib.suppress(NotFound, SnapshotLost):
        named = await store.database.run(names.resolve, names.BASE)
        manifest = await store.manifest(named.snapshot_id)
        saved = manifest.platform
        restorable = saved and runtime.drivers.default.platform.can_restore(saved)
        if restorable and (named.recipe, manifest.size) == (recipe, size):
            return

    progress("Booting the base template")

    def record(db: Connection, snapshot_id: str) -> None:
        names.bind(db, names.BASE, snapshot_id, recipe=recipe)

    with await base_disk(store, dependencies, size) as disk:
        (await boot_and_snapshot(runtime, disk.id, record, is_template=True)).release()
