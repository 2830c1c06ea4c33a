"""A machine on which nodes come and go, while its VMMs and blockd stay."""

import asyncio
import contextlib
import shutil
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

from agentenv import failpoints
from agentenv.config import setting_names
from agentenv.config.loading import load_settings, variable_for
from agentenv.host.pressure import DiskSpace, MemoryBudget, ThreadStats
from agentenv.runtime.vmm.drivers import Drivers
from agentenv.runtime.vmm.interface import BootFiles
from agentenv.server.node import claimed, open_node
from agentenv.storage.layers import lsmt
from agentenv.tasks import cancel
from agentenv.templates.base import ensure_base
from fakes.blockd import PAGE, BlockdClient, Disk, as_extents
from fakes.network import FakeNetworks
from fakes.processes import FakeJailer, running_loop
from fakes.vmm import FakeDriver

# Whose node a thread works for, so that one host's crash spares the others in the process.
_thread = threading.local()


class Crashed(asyncio.CancelledError):
    """What a crashed node meets at each failpoint. As a cancellation, it is not retried."""


class FakeLoad:
    """The host's load, which is whatever a test says."""

    total_bytes = free_bytes = 1 << 40
    stall_percent = 0
    runnable = 0
    disk_total_bytes = disk_free_bytes = 1 << 40
    # The share of the time in which every VMM waits for a CPU.
    withheld_share = 0

    def __init__(self):
        self._delay, self._read_at = 0, time.monotonic()

    def threads_of(self, pid):
        now = time.monotonic()
        self._delay += self.withheld_share * (now - self._read_at)
        self._read_at = now
        return {pid: ThreadStats(0, self._delay, 0, False, False)}

    def disk_space(self, directory):
        return DiskSpace(self.disk_total_bytes, self.disk_free_bytes)

    def memory_budgets(self):
        return [MemoryBudget(self.total_bytes, self.free_bytes)]

    def memory_stall_percent(self):
        return self.stall_percent

    def runnable_per_cpu(self):
        return self.runnable


def _write_layer(path, size):
    path.write_bytes(bytes(lsmt.HEADER_SIZE) + path.name.encode().ljust(PAGE))
    lsmt.seal(path, lsmt.Index(size, as_extents([(0, PAGE, 0, lsmt.HEADER_SIZE)])))
    return path


class _Dependencies:
    """The files that `base` is made of. Each is made when it is asked for."""

    def __init__(self, directory, settings):
        self._directory, self._disk_size = directory, settings.machine.disk_size_mib << 20

    @property
    def base_layer(self):
        return _write_layer(self._directory / "disk", self._disk_size)

    @property
    def kernel(self):
        return SimpleNamespace(modules_layer=_write_layer(self._directory / "modules", PAGE))

    def fingerprint(self, _):
        return f"fake {self._disk_size}"


class _NodeHost:
    """One node's access to a `FakeHost`: an `agentenv.server.host.Host`."""

    def __init__(self, host, settings):
        self._host, self._settings = host, settings
        self.jailer = FakeJailer(host)
        self.drivers = Drivers([host.driver])
        self.boot_files = BootFiles(Path("kernel"), Path("initramfs"))
        self.blockd = BlockdClient(host, settings)
        self.load = host.load

    async def open_networks(self, volumes):
        return FakeNetworks(self._host)

    async def adopt(self, jail):
        return self._host.vms[jail.directory.name]

    async def prepare(self, runtime, progress):
        directory = self._settings.runtime_path / "base"
        directory.mkdir(exist_ok=True)
        try:
            dependencies = _Dependencies(directory, self._settings)
            await ensure_base(runtime, dependencies, self._settings.machine, progress)
        finally:
            shutil.rmtree(directory)
        return "the fake VMM"

    async def stop(self):
        host = self._host
        if host.vms or host.networks or host.disks:
            left = f"{len(host.vms)} VMs, {len(host.networks)} networks and {len(host.disks)} disks"
            host.faults.append(f"an orderly stop left {left}")
        await self.blockd.stop()

    async def close(self):
        for network in list(self._host.networks):
            await network.close()


class FakeHost:
    """A machine with one home. All its nodes must run in one event loop, one at a time."""

    def __init__(self, home):
        self.home = Path(home)
        self.jails = self.home / "run" / "vms"
        self.driver = FakeDriver(self)
        self.load = FakeLoad()
        # The live VMMs by their IDs. It is replaced and never changed, so any thread may read it.
        self.vms = {}
        # The networks that the node holds open.
        self.networks = set()
        # The last `FakeBlockd` that was started.
        self.blockd = None
        # Misuses that no caller could be told of. `close` fails if there are any.
        self.faults = []
        self._tasks = set()
        self._node = self._loop = None
        self.has_crashed = False

    @property
    def devices(self):
        """The names of blockd's devices. Unused views stay there for a while, as a cache."""
        return set(self.blockd.devices) if self.blockd else set()

    @property
    def disks(self):
        """The names of blockd's writable devices."""
        devices = dict(self.blockd.devices) if self.blockd else {}
        return {name for name, device in devices.items() if isinstance(device, Disk)}

    def add_vm(self, vm):
        self.vms = self.vms | {vm.id: vm}

    def remove_vm(self, vm):
        others = self.vms.copy()
        others.pop(vm.id, None)
        self.vms = others

    def spawn(self, coroutine):
        """Start a task that belongs to the host, and so survives a node's crash."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task):
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            self.faults.append(f"a task of the fake host failed: {task.exception()!r}")
            task.print_stack()

    def settings(self, **values):
        """Return the settings. A key is a variable's name, or that in lower case with no AENV_."""
        known = set(map(variable_for, setting_names()))
        variables = {"AENV_HOME_PATH": str(self.home)}
        for key, value in values.items():
            name = key if key.isupper() else variable_for(key.replace("__", "_"))
            assert key.isupper() or name in known, f"there is no setting {key}"
            variables[name] = str(value)
        return load_settings(environ=variables)

    @contextlib.asynccontextmanager
    async def open_node(self, *, api_port=0, joins=True, **values):
        """Open a node with these `settings`.

        On the way out it pauses all sandboxes, unless `node.restart` is set or it has crashed.
        """
        settings = self.settings(**values)
        self._loop, self.has_crashed = asyncio.get_running_loop(), False
        earlier_tasks = asyncio.all_tasks()
        opening = open_node(
            settings,
            lambda _: None,
            asyncio.Event(),
            api_port,
            joins=joins,
            host=_NodeHost(self, settings),
        )
        with claimed(settings), failpoints.handled_by(self._stop_if_crashed):
            try:
                async with opening as self._node:
                    await self._node.store.database.run(lambda _: self.claim_thread())
                    yield self._node
            except asyncio.CancelledError:
                if not self.has_crashed or asyncio.current_task().cancelling():
                    raise
            finally:
                self._node = None
                while self.has_crashed:
                    left = asyncio.all_tasks() - earlier_tasks - self._tasks
                    left.discard(asyncio.current_task())
                    if not left:
                        break
                    await cancel(*left)

    def crash(self):
        """Stop the open node from taking any further step, as SIGKILL would. Then leave its block.

        A failpoint's handler may call this, and then raise `Crashed`. It also stops any other node
        in the same event loop, and leaving the block cancels the tasks begun since it was entered.
        """
        self.has_crashed = True
        if self._node:
            # Nothing waits for this event, so any thread may set it.
            self._node.restart.set()

    def claim_thread(self):
        """Mark the calling thread as one that works for this host's nodes alone."""
        _thread.host = self

    def _stop_if_crashed(self, _name):
        if self.has_crashed:
            loop = running_loop()
            if loop is self._loop or (not loop and getattr(_thread, "host", self) is self):
                raise Crashed

    async def power_off(self):
        """End every process. No node may be open."""
        for process in filter(None, [*(vm.jail.process for vm in self.vms.values()), self.blockd]):
            process.signal(signal.SIGKILL)
        await cancel(*self._tasks)

    async def close(self):
        """Power off, and fail if the fakes have been misused."""
        await self.power_off()
        assert not self.faults
