"""Puts a node together from its home, and takes it apart again."""

import asyncio
import contextlib
import logging
import resource
import shutil
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from agentenv.catalog.database import Database
from agentenv.config import Settings
from agentenv.errors import AenvError, HostError
from agentenv.host import durable
from agentenv.host.processes import Process
from agentenv.host.tasks import Tasks, unless
from agentenv.images.dependencies import Dependencies
from agentenv.images.tools import Progress
from agentenv.layers.blockd import Blockd
from agentenv.layers.store import LayerStore
from agentenv.sandboxes.lifecycle import Sandboxes
from agentenv.sandboxes.microvm import Host
from agentenv.snapshots.store import SnapshotStore
from agentenv.templates.base import ensure_base
from agentenv.templates.sizes import Templates
from agentenv.vmm.interface import Vm
from agentenv.vmm.qemu import QemuDriver
from agentenv.vmm.qemu_machine import QemuMachine

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


@dataclass(frozen=True)
class Node:
    settings: Settings
    store: SnapshotStore
    templates: Templates
    sandboxes: Sandboxes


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


async def _recover(host: Host, sandboxes: Sandboxes) -> None:
    """Adopts what an earlier server left running, and removes what no record accounts for."""
    store, blockd = host.store, host.store.layers.blockd
    vms: dict[str, Vm] = {}
    for process in Process.find_under(host.vms_directory):
        try:
            vms[process.directory.name] = await host.driver.adopt(process)
        except AenvError as error:
            log.warning("a VMM was not adopted: %s", error)
            await process.kill()
    for directory in host.vms_directory.glob("*"):
        if directory.name not in vms:
            shutil.rmtree(directory)

    await store.adopt_frozen(vms)
    machines = await sandboxes.adopt(vms)
    for vm in vms.values():
        await vm.kill()
    in_use = store.views.names | {machine.disk_name for machine in machines}
    for name in await blockd.names() - in_use:
        await blockd.remove(name)
    await store.start({machine.placement.upper or "" for machine in machines})
    sandboxes.open()


async def _keep_blockd_alive(store: SnapshotStore, sandboxes: Sandboxes) -> None:
    blockd = store.layers.blockd
    while True:
        await blockd.process.exited.wait()
        log.error("blockd ended: %s", blockd.process.last_words())
        try:
            await sandboxes.lose_all()
            await store.views.restart_blockd()
        except AenvError as error:
            log.error("cannot start blockd again: %s", error)
            await asyncio.sleep(_RETRY_SECONDS)


async def _wind_down(node: Node) -> None:
    """Leaves no process behind, unless one holds something that could not be stored."""
    await node.templates.close()
    try:
        await node.sandboxes.pause_all()
        await node.store.wind_down()
    except AenvError as error:
        raise HostError(
            f"{error}. What could not be stored is still in memory, and its processes are left"
            " running; fix the cause and start the server again"
        ) from error
    await node.store.layers.blockd.stop()


@contextlib.asynccontextmanager
async def open_node(
    settings: Settings, progress: Progress, stop: asyncio.Event
) -> AsyncIterator[Node]:
    """The caller has `claimed` the home and fetched the dependencies. On the way out, every
    sandbox is paused durably. `stop` gives up a build of the base template."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    driver = QemuDriver(QemuMachine.probe(settings.qemu))
    dependencies = Dependencies(settings)
    boot_files = dependencies.write_boot_files()

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(boot_files.initramfs.unlink)
        database = await stack.enter_async_context(Database.open(settings.home_path / "catalog.db"))
        blockd = Blockd(settings.runtime_path / "blockd")
        await blockd.adopt_or_start()
        layers = LayerStore(settings.home_path / "layers", blockd)
        store = SnapshotStore(database, layers, settings.snapshot)
        stack.push_async_callback(store.close)
        vms = settings.runtime_path / "vms"
        host = Host(store, driver, boot_files, vms, settings.envd.init_timeout_secs)
        node = Node(settings, store, Templates(host), Sandboxes(host))
        stack.push_async_callback(node.sandboxes.close)

        await _recover(host, node.sandboxes)
        stack.push_async_callback(_wind_down, node)
        tasks = Tasks()
        stack.push_async_callback(tasks.cancel)
        tasks.start(_keep_blockd_alive(store, node.sandboxes), "blockd's keeper")
        await unless(stop, ensure_base(host, dependencies, settings.machine, progress))
        yield node
