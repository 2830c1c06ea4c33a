"""The `base` template."""

import contextlib

from agentenv.config import MachineSettings
from agentenv.errors import NotFound, SnapshotLost
from agentenv.images import debian
from agentenv.images.dependencies import Dependencies
from agentenv.images.tools import Progress
from agentenv.sandboxes.microvm import Host
from agentenv.snapshots import names
from agentenv.snapshots.manifest import GuestDefaults, Role
from agentenv.templates.booting import boot_and_snapshot
from agentenv.templates.sizes import check_size
from agentenv.vmm.interface import MachineSize

NAME = "base"
DEFAULTS = GuestDefaults(
    user=debian.USER,
    environment={
        "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "LANG": "C.UTF-8",
    },
)


async def ensure_base(
    host: Host, dependencies: Dependencies, machine: MachineSettings, progress: Progress
) -> None:
    """Builds it if it is missing, or if envd, the kernel, its size or the VMM has changed."""
    store = host.store
    size = MachineSize(vcpus=machine.vcpu_count, memory_mib=machine.mem_size_mib)
    check_size(size)
    recipe = dependencies.fingerprint(host.boot_files)
    with contextlib.suppress(NotFound, SnapshotLost):
        tagged = await store.database.run(names.resolve, NAME)
        manifest = await store.manifest(tagged.snapshot_id)
        restorable = manifest.platform and host.driver.platform.can_restore(manifest.platform)
        if restorable and (tagged.recipe, manifest.size) == (recipe, size):
            return

    progress("Booting the base template")
    files = {
        Role.DISK: await store.layers.add_file(dependencies.base_layer),
        Role.MODULES: await store.layers.add_file(dependencies.kernel.modules_layer),
    }
    with await store.add_disk(files, size, DEFAULTS) as disk:
        snapshot = await boot_and_snapshot(
            host, disk.id, lambda db, snapshot_id: names.bind(db, NAME, snapshot_id, recipe=recipe)
        )
    snapshot.release()
