"""A VMM driver whose guests are Python objects. It asserts that it is called in a legal order."""

import asyncio
import contextlib
import hashlib
import pickle
import platform
import secrets
import time

from agentenv import failpoints
from agentenv.errors import VmmError
from agentenv.runtime.vmm.interface import StopReason
from agentenv.runtime.vmm.pagemap import Region
from agentenv.storage.layers.extents import ExtentTable, no_extents
from agentenv.storage.snapshots.manifest import Platform
from fakes.blockd import PAGE, Absent, PrivatePages
from fakes.guest import Guest, Halt, retrieve
from fakes.processes import FakeJail, FakeProcess

PANIC = "Kernel panic - not syncing: sysrq triggered crash"


class _DeviceFailure(Exception):
    """I/O has failed below the guest, which must not take that for an error of its own."""


class _Device:
    """A VMM's open file of one of blockd's devices, with private pages over it if it is memory."""

    def __init__(self, blockd, path, private=None):
        self._blockd, self.name, self._private = blockd, path.name, private
        if self.name not in blockd.devices:
            raise VmmError(f"cannot open {path}")

    @contextlib.contextmanager
    def _opened(self):
        try:
            yield self._blockd.device(self.name)
        except OSError as error:
            raise _DeviceFailure from error

    def read(self, offset, length):
        with self._opened() as device:
            if self._private:
                return self._private.read(device, offset, length)
            return device.read(offset, length)

    def write(self, offset, data):
        if self._private:
            self._private.write(offset, data)
            return
        with self._opened() as device:
            device.write(offset, data)


class _VmmProcess(FakeProcess):
    def __init__(self, vm, directory):
        super().__init__(directory)
        self._vm = vm

    def on_signal(self):
        self._vm.on_signal()

    def private_bytes(self):
        if self.exited.is_set():
            return 0
        return self._vm.extra_bytes + PAGE * len(self._vm.pages.offsets)


class FakeVm:
    """One VMM. A test may call `crash`, `panic`, `shut_down` and `halt` from any thread."""

    def __init__(self, host, slot):
        self.id = secrets.token_hex(8)
        directory = host.jails / self.id
        directory.mkdir(parents=True)
        (directory / "mem").touch()
        self.jail = FakeJail(_VmmProcess(self, directory))
        self.slot = slot
        self.pages = PrivatePages(directory / "mem")
        self.memory = self.disk = None
        # None until it has first run.
        self.guest = None
        self.is_running = False
        # A test may add to what the process seems to hold, and to what the guest has printed.
        self.extra_bytes = 0
        self.printed = ""
        self._host, self._blockd = host, host.blockd
        self._size = self._timer = self._stop_reason = None
        # The digest of the guest's state that memory must hold, or nothing if it is to boot.
        self._state = None
        self._has_stopped = asyncio.Event()
        self._ticked_at = self._console_position = 0
        self._has_released_network = False
        host.add_vm(self)

    def attach(self, hardware, *, boots):
        self._blockd = self._host.blockd
        self.memory = _Device(self._blockd, hardware.memory, self.pages)
        self.disk = _Device(self._blockd, hardware.disk)
        self._size, self._state = hardware.size, b"" if boots else None
        self.slot.vm = self

    def crash(self):
        """Kill the process behind the server's back."""
        self.jail.process.crash()

    def panic(self, message=PANIC):
        self.printed += f"{message}\n"
        self.halt(StopReason.GUEST_PANICKED)

    def shut_down(self):
        self.halt(StopReason.GUEST_SHUT_DOWN)

    def halt(self, reason):
        """Stop by itself. Only after STORAGE_FULL can it be resumed."""
        self.jail.process.in_loop(self._halt, reason)

    def _halt(self, reason):
        self.is_running = False
        if self._stop_reason in (None, StopReason.STORAGE_FULL):
            self._stop_reason = reason
        self._has_stopped.set()

    def on_signal(self):
        if self.jail.process.exited.is_set():
            self._halt(StopReason.VMM_EXITED)
            self._host.remove_vm(self)
            # So that a view of its memory fails from now on.
            if self.pages.offsets:
                self.pages.file.truncate(0)
            self.pages.close()
        self._schedule()

    @property
    def is_executing(self):
        return self.is_running and not self.jail.process.is_suspended

    def _schedule(self, seconds=0):
        if self._timer:
            self._timer.cancel()
        self._ticked_at = time.monotonic()
        if self.is_executing and seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(
                seconds, lambda: self._host.spawn(self._tick())
            )

    async def _tick(self):
        has_run = False
        while self.is_executing and not has_run:
            has_run, _ = await self.execute(Guest.run_commands, is_change=False)
        if has_run:
            self._schedule(self.guest.next_timer)
        self.slot.notify()

    async def execute(self, function, *, is_change):
        """Call a function with the running guest. Return whether that happened, and the result."""
        try:
            self.guest = self.guest or self._read_guest()
            now = time.monotonic()
            self.guest.uptime += now - self._ticked_at
            self._ticked_at = now
            result = function(self.guest)
        except Absent as absent:
            try:
                await self._blockd.fetch(absent)
            except OSError:
                self._halt(StopReason.STORAGE_FAILED)
        except _DeviceFailure:
            self._halt(StopReason.STORAGE_FAILED)
        except Halt as halt:
            if halt.args[0] is StopReason.GUEST_PANICKED:
                self.printed += f"{PANIC}\n"
            self._halt(halt.args[0])
        else:
            if is_change:
                self._schedule()
            return True, result
        return False, None

    def _read_guest(self):
        if not self._state:
            return Guest(self.memory, self.disk, self._size)
        saved = retrieve(self.memory)
        if hashlib.sha256(saved).digest() != self._state:
            self._host.faults.append("a guest's memory is not that of its device state")
            raise Halt(StopReason.GUEST_PANICKED)
        return Guest(self.memory, self.disk, self._size, pickle.loads(saved))

    @contextlib.asynccontextmanager
    async def _order(self, name):
        with failpoints.step(f"vmm.{name}"):
            await asyncio.sleep(0)
            if self.jail.process.exited.is_set():
                raise VmmError(f"the fake VMM failed at {name}: {self.exit_summary()}")
            yield

    async def load(self, state, overlay=None):
        async with self._order("load"):
            assert self.memory, "it was not staged"
            assert self._state is None, "it has a guest already"
            if overlay:
                await overlay([Region(0, 0, self._size.memory_bytes)])
            self._state = state

    async def stop(self):
        async with self._order("stop"):
            self.is_running = False

    async def resume(self):
        async with self._order("resume"):
            assert self._state is not None, "it has no guest"
            assert not self._has_released_network, "it has given up its network"
            if self._stop_reason is StopReason.STORAGE_FULL:
                self._stop_reason = None
                self._has_stopped.clear()
            if self._stop_reason:
                raise VmmError(f"the fake VMM cannot go on after {self._stop_reason.name}")
            self.is_running = True
            self._schedule()

    async def save_state(self):
        async with self._order("save_state"):
            assert not self.is_running, "it is not stopped"
            if self._stop_reason not in (None, StopReason.STORAGE_FULL):
                raise VmmError(f"the fake VMM cannot be saved after {self._stop_reason.name}")
            if self.guest:
                self._state = hashlib.sha256(self.guest.save()).digest()
            return self._state

    async def changed_memory(self):
        async with self._order("changed_memory"):
            assert not self.is_running, "it is not stopped"
            # Storage tells a VMM's memory from a layer's file by this prefix.
            return ExtentTable((f"/proc/self/root{self.pages.path}",), self.pages.extents())

    async def release_network(self):
        async with self._order("release_network"):
            assert not self.is_running, "it is not stopped"
            self._has_released_network = True

    async def wait_for_stop(self):
        while not self._stop_reason:
            await self._has_stopped.wait()
        return self._stop_reason

    async def console(self):
        return self.printed

    async def read_console(self):
        news = self.printed[self._console_position :]
        self._console_position += len(news)
        return news

    def exit_summary(self):
        return self.jail.process.exit_summary()

    async def kill(self):
        with failpoints.step("vmm.kill"):
            await self.jail.destroy()


class ReloadableFakeVm(FakeVm):
    """A VMM that takes one guest after another."""

    guests = 1
    _has_ended = False

    async def end_guest(self):
        async with self._order("end_guest"):
            if self._stop_reason:
                raise VmmError("its guest has ended by itself")
            self.is_running, self._has_ended = False, True
            self.slot.close()

    async def reset(self):
        async with self._order("reset"):
            assert self._has_ended, "its guest has not ended"
            self.guest = self._state = None
            self.printed, self._console_position = "", 0
            return no_extents()

    async def erase(self, ranges):
        async with self._order("erase"):
            for offset, length, _, _ in ranges.tolist():
                self.pages.write(offset, bytes(length))
            return ranges

    async def reload(self, state):
        async with self._order("reload"):
            assert self._state is None, "it was not reset"
            self._state = state

    async def resume(self):
        await super().resume()
        self.guests += self._has_ended
        self._has_ended = False


class FakeDriver:
    """The driver. A test may change its attributes before it opens a node."""

    max_vcpus = 32
    passes_on_io_errors = False
    supports_overlays = True
    receives_before_overlay = False
    reloads = True
    # Whether it starts VMMs before it knows their guests, as Firecracker's does.
    starts_empty = False
    platform = Platform(
        vmm="fake",
        version="1.0.0",
        hardware=1,
        architecture=platform.machine(),
        accelerator="none",
        cpu="fake",
        clock_khz=0,
    )

    def __init__(self, host):
        self._host = host

    async def start_empty(self, slot):
        return FakeVm(self._host, slot) if self.starts_empty else None

    async def _start(self, hardware, *, boots):
        vm = hardware.empty
        try:
            with failpoints.step("vmm.stage"):
                await asyncio.sleep(0)
                kind = ReloadableFakeVm if self.reloads and not boots else FakeVm
                vm = vm or kind(self._host, hardware.slot)
                vm.attach(hardware, boots=boots)
                return vm
        except BaseException:
            if vm:
                await vm.kill()
            raise

    async def boot(self, hardware, files):
        return await self._start(hardware, boots=True)

    async def stage(self, hardware):
        return await self._start(hardware, boots=False)
