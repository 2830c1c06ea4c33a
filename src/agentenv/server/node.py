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
from agentenv.cluster.draining import Drainer
from agentenv.cluster.ownership import ClusterOwnership
from agentenv.config import Settings
from agentenv.errors import AenvError, HostError
from agentenv.host import durable, linux
from agentenv.host.jail import Jailer
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.capacity.disk import DiskGuard
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.instance import InstanceTable
from agentenv.runtime.repository_ownership import RepositoryOwnership
from agentenv.runtime.service import SandboxService
from agentenv.runtime.telemetry.transcript import Recorder
from agentenv.runtime.vmm.interface import Vm
from agentenv.runtime.volumes.store import Volumes
from agentenv.server.host import Host, LinuxHost
from agentenv.storage.catalog.database import Database
from agentenv.storage.layers.store import LayerStore
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.storage.sync.service import RepositorySync
from agentenv.tasks import cancel_on, gather_all
from agentenv.templates.builds import Builds
from agentenv.templates.copying import Uploads
from agentenv.templates.images import Images
from agentenv.templates.oci.archives import Staging
from agentenv.templates.oci.registry import Registries, RegistrySource
from agentenv.templates.resolver import TemplateResolver
from agentenv.templates.tools import Progress
from agentenv.training.disks import DiskReader
from agentenv.training.grading import Grading
from agentenv.training.groups import Groups
from agentenv.training.run_checkpoints import RunCheckpoints

log = logging.getLogger(__name__)

_TRIM_SECONDS = 10


@dataclass(frozen=True)
class Node:
    """One host's services, as the HTTP routes use them."""

    settings: Settings
    runtime: RuntimeContext
    store: SnapshotStore
    images: Images
    templates: TemplateResolver
    builds: Builds
    sandboxes: SandboxService
    disks: DiskReader
    grading: Grading
    groups: Groups
    run_checkpoints: RunCheckpoints
    disk: DiskGuard
    # Only a cluster's node has these two.
    cluster: ClusterAgent | None
    drainer: Drainer | None
    # When this is set, the node leaves its sandboxes running for the next server as it closes.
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
    """Keep every other server away from this one's directories while the body runs."""
    with contextlib.ExitStack() as stack:
        _claim(stack, settings.home_path, "AENV_HOME_PATH")
        if settings.runtime_path != settings.home_path:
            _claim(stack, settings.runtime_path, "AENV_RUNTIME_PATH")
        yield


def _assemble(
    runtime: RuntimeContext, registries: Registries, jailer: Jailer, api_port: int | None
) -> Node:
    """Build a node's services. With no `api_port`, it serves nothing and joins no cluster."""
    settings = runtime.settings
    staging = Staging(settings.home_path / "staging")
    images = Images(runtime, registries, staging)
    templates = TemplateResolver(runtime, images)
    uploads = Uploads(settings.home_path / "uploads", staging, settings.max_upload_bytes)
    builds = Builds(runtime, images, templates, uploads)

    instances = InstanceTable(runtime)
    admission = Admission(settings.admission, jailer, runtime.load)
    transfer = runtime.repository_sync.transfer
    agent, drainer = None, None
    if settings.database_url and api_port is not None:
        agent = ClusterAgent(runtime, instances, admission, jailer, api_port)
        ownership = ClusterOwnership(agent, transfer, instances.operations)
        sandboxes = SandboxService(runtime, instances, admission, ownership)
        drainer = Drainer(runtime, sandboxes, ownership)
    else:
        alone = RepositoryOwnership(transfer, instances.operations)
        sandboxes = SandboxService(runtime, instances, admission, alone)
    disks = DiskReader(runtime, sandboxes, templates)
    groups = Groups(runtime, sandboxes, agent)
    return Node(
        settings=settings,
        runtime=runtime,
        store=runtime.store,
        images=images,
        templates=templates,
        builds=builds,
        sandboxes=sandboxes,
        disks=disks,
        grading=Grading(runtime, sandboxes, templates, disks),
        groups=groups,
        run_checkpoints=RunCheckpoints(runtime, sandboxes, groups, agent),
        disk=DiskGuard(runtime, instances, agent.database if agent else runtime.store.database),
        cluster=agent,
        drainer=drainer,
        restart=asyncio.Event(),
    )


async def _surviving_vms(host: Host) -> dict[str, Vm]:
    """Connect to the VMMs that an earlier server left running, and return them by their IDs."""
    vms = {}
    for jail in await host.jailer.recover():
        try:
            vms[jail.directory.name] = await host.adopt(jail)
        except AenvError as error:
            log.warning("a VMM was not adopted: %s", error)
            await jail.destroy()
    return vms


async def _trim_heap() -> None:
    await asyncio.to_thread(linux.trim_heap)


async def _publish_remaining(node: Node) -> None:
    try:
        await gather_all(
            node.sandboxes.ownership.publish_all(), node.runtime.repository_sync.names.publish_all()
        )
    except AenvError as error:
        log.error("some snapshots are durable on this node, but were not published: %s", error)


async def _shut_down(node: Node, host: Host) -> None:
    """Pause every sandbox and end every process, unless one holds what could not be stored."""
    await gather_all(node.builds.close(), node.templates.close(), node.images.close())
    await node.run_checkpoints.close()
    await node.groups.close()
    node.disks.close()
    await node.runtime.repository_sync.stop()
    if node.restart.is_set():
        await node.sandboxes.close()
        if node.cluster:
            await node.cluster.leave(comes_back=True)
        return
    try:
        await node.sandboxes.pause_all()
        await node.store.shut_down()
    except AenvError as error:
        raise HostError(
            f"{error}. What could not be stored is still in memory, and its processes are left"
            " running; fix the cause and start the server again"
        ) from error
    if node.settings.snapshot.wait_for == "published" or node.cluster:
        await _publish_remaining(node)
    if node.cluster:
        await node.cluster.leave(comes_back=False)
    await host.stop()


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
    """Start a node, and on the way out pause every sandbox durably.

    The caller has `claimed` the home and fetched the dependencies. Setting `stop` gives up a build
    of the base template. A home that never `joins` its repository has no node's key, and so can be
    copied to many machines.
    """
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
        repository_sync = RepositorySync(
            store, settings, functools.partial(RegistrySource, registries)
        )
        stack.push_async_callback(repository_sync.close)
        stack.push_async_callback(store.close)
        # This comes first, so that a wrong setting leaves no process behind.
        if joins:
            await cancel_on(stop, repository_sync.open())
        if not was_running:
            await blockd.start()
        await store.open(repository_sync.source_for, after_a_stop=not was_running)
        volumes = Volumes(
            settings.home_path / "volumes", database, settings.volume.max_size_mib << 20
        )
        await volumes.remove_strays()
        networks = await host.open_networks(volumes)
        runtime = RuntimeContext(
            store,
            repository_sync,
            host.drivers,
            host.boot_files,
            settings,
            networks,
            volumes,
            host.load,
            Recorder(database, settings.transcript),
        )
        node = _assemble(runtime, registries, host.jailer, api_port if joins else None)
        stack.push_async_callback(node.sandboxes.close)
        if node.cluster and node.drainer:
            stack.push_async_callback(node.cluster.close)
            stack.push_async_callback(node.drainer.close)
            try:
                await node.sandboxes.admission.measure()
                await cancel_on(stop, node.cluster.join())
            except AenvError:
                if not was_running:
                    await host.stop()
                raise

        await node.sandboxes.open(await _surviving_vms(host))
        stack.push_async_callback(_shut_down, node, host)
        stack.push_async_callback(node.disk.close)
        await node.disk.start()
        tasks = Tasks()
        stack.push_async_callback(tasks.cancel)
        tasks.every(_TRIM_SECONDS, _trim_heap, "giving freed memory back to the host")
        chosen = await cancel_on(stop, host.prepare(runtime, progress))
        await node.builds.open()
        if joins:
            repository_sync.start()
            node.sandboxes.pools.open()
            await node.grading.remove_strays()
            await cancel_on(stop, node.run_checkpoints.open())
        progress(f"Sandboxes run on {chosen}")
        yield node
