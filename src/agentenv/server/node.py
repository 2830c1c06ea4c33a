"""Puts a node together from its home, and takes it apart again."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from agentenv.background import Tasks
from agentenv.cluster.agent import ClusterAgent
from agentenv.config import Settings
from agentenv.errors import AenvError, HostError, StorageFull
from agentenv.host import durable, linux
from agentenv.host.jail import Jailer
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.service import SandboxService
from agentenv.runtime.vmm.interface import Vm
from agentenv.runtime.volumes.store import Volumes
from agentenv.server.host import Host, LinuxHost
from agentenv.storage.catalog.database import Database
from agentenv.storage.layers.blockd import Blockd
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.storage.sync.service import RepositorySync
from agentenv.tasks import cancel_on, gather_all
from agentenv.templates.builds import Builds
from agentenv.templates.copying import Uploads
from agentenv.templates.dependencies.tools import Progress
from agentenv.templates.diffs import SnapshotDiffs
from agentenv.templates.images import Images
from agentenv.templates.oci.origins import RegistrySource
from agentenv.templates.oci.registry import Registries
from agentenv.templates.oci.staging import Staging
from agentenv.templates.resolver import TemplateResolver

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2
_TRIM_SECONDS = 10


@dataclass(frozen=True)
class Node:
    settings: Settings
    runtime: RuntimeContext
    store: SnapshotStore
    images: Images
    templates: TemplateResolver
    builds: Builds
    sandboxes: SandboxService
    differences: SnapshotDiffs
    cluster: ClusterAgent | None
    # Set if it is to leave its sandboxes running, for the next server.
    restart: asyncio.Event


def _claim(stack: contextlib.ExitStack, directory: Path, setting: str) -> None:
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        stack.enter_context(durable.locked(directory, wait=False))
    except BlockingIOError:
        raise HostError(
            f"another aenv is using {directory}; stop it, or give this one its own {setting}"
        ) from None
    except OSError as error:
        raise HostError(f"cannot use {directory}: {error.strerror}; set {setting}") from None


@contextlib.contextmanager
def claimed(settings: Settings) -> Iterator[None]:
    """Keeps every other server away from this one's directories."""
    with contextlib.ExitStack() as stack:
        _claim(stack, settings.home_path, "AENV_HOME_PATH")
        if settings.runtime_path != settings.home_path:
            _claim(stack, settings.runtime_path, "AENV_RUNTIME_PATH")
        yield


def _assemble(
    runtime: RuntimeContext, registries: Registries, jailer: Jailer, port: int | None
) -> Node:
    """With no `port`, it serves nothing, and joins no cluster."""
    settings = runtime.settings
    staging = Staging(settings.home_path / "staging")
    images = Images(runtime, registries, staging)
    templates = TemplateResolver(runtime, images)
    uploads = Uploads(settings.home_path / "uploads", staging, settings.max_upload_bytes)
    builds = Builds(runtime, images, templates, uploads)
    sandboxes, agent = SandboxService(runtime, jailer), None
    if settings.database_url and port is not None:
        sandboxes.join(agent := ClusterAgent(runtime, sandboxes, jailer, port))
    parts = images, templates, builds, sandboxes, SnapshotDiffs(runtime)
    return Node(settings, runtime, runtime.store, *parts, agent, asyncio.Event())


async def _recover(store: SnapshotStore, host: Host, sandboxes: SandboxService) -> None:
    """Adopts what an earlier server left running, and removes what no record accounts for."""
    blockd = store.layers.blockd
    vms: dict[str, Vm] = {}
    for jail in await host.jailer.recover():
        try:
            vms[jail.directory.name] = await host.adopt(jail)
        except AenvError as error:
            log.warning("a VMM was not adopted: %s", error)
            await jail.destroy()

    for vm_id in await store.adopt_frozen(vms):
        del vms[vm_id]
    machines = await sandboxes.adopt(vms)
    in_use = store.views.names | {machine.disk_name for machine in machines}
    for name in await blockd.names() - in_use:
        await blockd.remove(name)
    for vm in vms.values():
        await vm.kill()
    await store.start({machine.binding.upper or "" for machine in machines})
    sandboxes.open()


async def _keep_blockd_alive(store: SnapshotStore, sandboxes: SandboxService) -> None:
    blockd = store.layers.blockd
    while True:
        await blockd.process.exited.wait()
        log.error("blockd ended: %s", blockd.process.exit_summary())
        try:
            await gather_all(*map(sandboxes.lose, sandboxes.instances_with_vmm()))
            await sandboxes.pools.empty()
            await store.views.restart_blockd()
        except AenvError as error:
            log.error("cannot start blockd again: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)


async def _watch_stalled_disks(blockd: Blockd, sandboxes: SandboxService) -> None:
    """For VMMs that cannot tell of failed I/O themselves."""
    while True:
        await asyncio.sleep(_RETRY_SECONDS)
        with contextlib.suppress(AenvError):
            stalled = await blockd.stalled()
            for running in sandboxes.instances_with_vmm(stalled):
                cause = stalled[running.machine.disk_name]
                if isinstance(cause, StorageFull):
                    log.warning("sandbox %s waits: the server's disk is full", running.sandbox.id)
                else:
                    log.warning("sandbox %s ended: %s", running.sandbox.id, cause)
                    await sandboxes.lose(running)


async def _give_memory_back() -> None:
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        await asyncio.to_thread(linux.trim_heap)


async def _publish_what_is_left(node: Node) -> None:
    try:
        await gather_all(
            node.sandboxes.ownership.publish_all(), node.runtime.repository_sync.names.publish_all()
        )
    except AenvError as error:
        log.error("some of it is durable here, and not published: %s", error)


async def _wind_down(node: Node, host: Host) -> None:
    """Leaves no process behind, unless one holds something that could not be stored."""
    await gather_all(node.builds.close(), node.templates.close(), node.images.close())
    await node.runtime.repository_sync.stop()
    if node.restart.is_set():
        await node.sandboxes.close()
        return await node.cluster.leave(comes_back=True) if node.cluster else None
    try:
        await node.sandboxes.pause_all()
        await node.store.shut_down()
    except AenvError as error:
        raise HostError(
            f"{error}. What could not be stored is still in memory, and its processes are left"
            " running; fix the cause and start the server again"
        ) from error
    if node.settings.snapshot.wait_for == "published" or node.cluster:
        await _publish_what_is_left(node)
    if node.cluster:
        await node.cluster.leave(comes_back=False)
    return await host.stop()


@contextlib.asynccontextmanager
async def open_node(
    settings: Settings,
    progress: Progress,
    stop: asyncio.Event,
    api_port: int,
    *,
    joins: bool,
    host: Host | None = None,
) -> AsyncIterator[Node]:
    """The caller has `claimed` the home and fetched the dependencies. On the way out, every
    sandbox is paused durably. `stop` gives up a build of the base template. A home that never
    `joins` its repository has no node's key, and so can be copied to many machines."""
    host = host or LinuxHost(settings, api_port)
    blockd = host.blockd
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(host.close)
        database = await stack.enter_async_context(Database.open(settings.home_path / "catalog.db"))
        was_running = await blockd.adopt()
        layers = LayerStore(settings.home_path / "layers", blockd)
        store = SnapshotStore(database, layers, settings.snapshot)
        registries = Registries(settings.image)
        stack.push_async_callback(registries.close)
        sharing = RepositorySync(store, settings, functools.partial(RegistrySource, registries))
        stack.push_async_callback(sharing.close)
        stack.push_async_callback(store.close)
        # Before anything is started that would be left behind by a wrong setting.
        if joins:
            await cancel_on(stop, sharing.open())
        if not was_running:
            await blockd.start()
        await store.open(after_a_stop=not was_running)
        volumes = Volumes(
            settings.home_path / "volumes", database, settings.volume.max_size_mib << 20
        )
        await volumes.remove_strays()
        networks = await host.open_networks(volumes)
        runtime = RuntimeContext(
            store, sharing, host.drivers, host.boot_files, settings, networks, volumes, host.load
        )
        node = _assemble(runtime, registries, host.jailer, api_port if joins else None)
        stack.push_async_callback(node.sandboxes.close)
        if node.cluster:
            stack.push_async_callback(node.cluster.close)
            try:
                await node.sandboxes.admission.measure()
                await cancel_on(stop, node.cluster.join())
            except AenvError:
                if not was_running:
                    await host.stop()
                raise

        await _recover(store, host, node.sandboxes)
        stack.push_async_callback(_wind_down, node, host)
        tasks = Tasks()
        stack.push_async_callback(tasks.cancel)
        tasks.start(_keep_blockd_alive(store, node.sandboxes), "blockd's watcher")
        tasks.start(_watch_stalled_disks(blockd, node.sandboxes), "the disks' watcher")
        tasks.start(_give_memory_back(), "trimming the heap")
        chosen = await cancel_on(stop, host.prepare(runtime, progress))
        await node.builds.open()
        if joins:
            sharing.start()
            node.sandboxes.pools.open()
        progress(f"Sandboxes run on {chosen}")
        yield node
