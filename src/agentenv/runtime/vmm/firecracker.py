"""The Firecracker driver, for stock builds."""

import asyncio
import contextlib
import fcntl
import io
import json
import os
import re
from pathlib import Path
from typing import Self

import aiohttp

from agentenv.config import MachineSettings
from agentenv.errors import VmmError
from agentenv.host.confinement import SCRATCH, BindMount
from agentenv.host.durable import allocated_ranges
from agentenv.host.jail import Jail, Jailer, Program
from agentenv.host.linux import os_errors_as
from agentenv.runtime.network.slot import NetworkSlot, replace_taps_of
from agentenv.runtime.vmm import firecracker_machine as requests
from agentenv.runtime.vmm import hardware as parts
from agentenv.runtime.vmm.firecracker_machine import FirecrackerMachine, Request
from agentenv.runtime.vmm.interface import (
    ANSWER_SECONDS,
    BootFiles,
    Hardware,
    Overlay,
    StopReason,
    read_state,
)
from agentenv.runtime.vmm.pagemap import Region, changed_pages, mapped_regions, without
from agentenv.storage.layers.extents import ExtentTable, make_extents
from agentenv.tasks import gather_all, undone_on_failure

# No other VMM's command line has this word.
API_OPTION = "--api-sock"

# Files that Firecracker sees.
_SOCKET = f"{SCRATCH}/api"
_DIFF = "diff"
_LOG = "vmm-log"
# Files in the jail's directory on the host.
_CONSOLE = "console"
_REGIONS = "regions"

_FIRST_DESCRIPTORS = 255
_POLL_SECONDS = 0.002
_MAX_RESPONSE_BYTES = 16 * 1024
_LOG_TAIL_BYTES = 4096
_MAX_SUMMARY_CHARACTERS = 1000

# What Firecracker logs when the guest asks for a reset, and when it forces one.
_CLEAN_EXIT = "] Firecracker exiting successfully. exit_code=0\n"
_TRIPLE_FAULT = "] Unexpected exit reason on vcpu run: Shutdown\n"
# It panics on purpose when a guest offers more requests than a device's queue holds.
_BROKEN_QUEUE = re.compile(
    r"Firecracker panicked at .*\n.*(InvalidAvailIdx|available virtio descriptors \d+ is greater)"
)


class _ConsolePipe:
    """The guest's console: a named pipe, which outlives the server and takes no disk space."""

    def __init__(self, path: Path) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path)
        # For writing too, so that the pipe never ends, and its writer never gets SIGPIPE.
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._tail = parts.ConsoleTail()
        asyncio.get_running_loop().add_reader(self.fd, self._read)

    def _read(self) -> None:
        # The pipe may be empty, or closed.
        with contextlib.suppress(OSError):
            self._tail.add(os.read(self.fd, parts.CONSOLE_SIZE))

    def tail(self) -> parts.ConsoleTail:
        """Return the end of the output, with what is still in the pipe."""
        self._read()
        return self._tail

    def close(self) -> None:
        """Stop reading. A second call does nothing."""
        if self.fd >= 0:
            asyncio.get_running_loop().remove_reader(self.fd)
            os.close(self.fd)
            self.fd = -1


class FirecrackerVm:
    """A Firecracker process, driven through its HTTP API. It implements `Vm`."""

    def __init__(self, jail: Jail) -> None:
        self.jail = jail
        self._console = _ConsolePipe(jail.directory / _CONSOLE)
        self._log: io.FileIO | None = None
        self._session: aiohttp.ClientSession | None = None
        # Where the memory file was mapped at first. Empty if the VM takes diff snapshots.
        self._regions: list[Region] = []
        self._takes_diffs = False
        self._after_load: list[Request] = []
        self._on_resume = [requests.RESUME]

    @classmethod
    async def launch(cls, machine: FirecrackerMachine, jail: Jail, slot: NetworkSlot) -> Self:
        """Start a process that has no guest yet."""
        self = cls(jail)
        arguments = [str(machine.binary), API_OPTION, _SOCKET]
        # By default it logs to the console, where a guest could forge its lines. A clean exit is
        # logged only at this level. Firecracker limits the rate of lines that a guest can cause.
        arguments += ["--log-path", _LOG, "--level", "Info", "--show-level"]
        outputs = parts.STATE, _DIFF, _LOG
        async with undone_on_failure(self.kill):
            # A table of descriptors that grew during a load would cost tens of milliseconds.
            high = fcntl.fcntl(self._console.fd, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTORS)
            try:
                program = Program(
                    arguments, machine.runtime, outputs, [high], high, rules=requests.RULES
                )
                await jail.start(program, slot.namespace)
            finally:
                os.close(high)
            await self._wait_for_api()
            self._open_log()
        return self

    @classmethod
    async def adopt(cls, jail: Jail) -> Self:
        """Take over a process that an earlier server started."""
        self = cls(jail)
        self._open_log()
        # A process that had no guest yet has no such file, and no record names it.
        with contextlib.suppress(FileNotFoundError, ValueError):
            saved = await asyncio.to_thread((jail.directory / _REGIONS).read_text)
            self._regions = [Region(*region) for region in json.loads(saved)]
        return self

    async def _wait_for_api(self) -> None:
        deadline = asyncio.get_running_loop().time() + ANSWER_SECONDS
        while not self.jail.process.exited.is_set():
            with contextlib.suppress(OSError):
                _, writer = await asyncio.open_unix_connection(self.jail.path(_SOCKET))
                writer.close()
                return
            if asyncio.get_running_loop().time() > deadline:
                break
            await asyncio.sleep(_POLL_SECONDS)
        raise VmmError(f"Firecracker did not start: {self.exit_summary()}")

    async def _try_request(self, request: Request) -> str | None:
        """Send a request, and return Firecracker's error text, or None on success."""
        self._session = self._session or aiohttp.ClientSession(
            "http://firecracker",
            connector=aiohttp.UnixConnector(str(self.jail.path(_SOCKET))),
            timeout=aiohttp.ClientTimeout(ANSWER_SECONDS),
        )
        try:
            async with self._session.request(
                request.method, request.path, json=request.body, allow_redirects=False
            ) as response:
                if response.status == 204:
                    return None
                return (await response.content.read(_MAX_RESPONSE_BYTES)).decode(errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            ended = await self.jail.process.ends_soon()
            cause = self.exit_summary() if ended else str(error) or "it did not answer"
            raise VmmError(f"Firecracker failed at {request.path}: {cause}") from error

    async def send(self, *batch: Request) -> None:
        """Send the requests in order, and raise VmmError at the first that fails."""
        for request in batch:
            fault = await self._try_request(request)
            if fault is not None:
                raise VmmError(f"Firecracker refused {request.path}: {fault}")

    async def boot(self, configuration: list[Request], after_start: list[Request]) -> None:
        """Configure a guest, which boots at the first `resume`."""
        await self.send(*configuration)
        await self._save_regions([])
        self._on_resume = [requests.START, *after_start]

    def stage(self, after_load: list[Request], *, takes_diffs: bool) -> None:
        """Note how to load a snapshot. Firecracker can do none of that ahead."""
        self._after_load = after_load
        self._takes_diffs = takes_diffs

    async def load(self, state: bytes, overlay: Overlay | None = None) -> None:
        """Load the device state, and then let `overlay` write over the mapped memory."""
        await self.jail.write(parts.STATE, state)
        load = requests.load_request(track_dirty_pages=self._takes_diffs)
        await self.send(load, *self._after_load)
        regions = []
        if not self._takes_diffs:
            # Before it runs: its balloon cuts holes in the mapping.
            regions = await asyncio.to_thread(mapped_regions, self.jail.process.pid, parts.MEMORY)
            if not regions:
                raise VmmError("Firecracker has not mapped the memory file")
        if overlay:
            await overlay(without(regions, requests.OWN_MEMORY))
        await self._save_regions(regions)

    async def _save_regions(self, regions: list[Region]) -> None:
        """Keep the regions, also in a file for a server that adopts this VM."""
        self._regions = regions
        with os_errors_as(VmmError, "note where Firecracker's memory is"):
            await asyncio.to_thread(
                (self.jail.directory / _REGIONS).write_text, json.dumps(regions)
            )

    async def stop(self) -> None:
        """Stop the vCPUs."""
        await self.send(requests.PAUSE)

    async def resume(self) -> None:
        """Run the vCPUs."""
        batch, self._on_resume = self._on_resume, [requests.RESUME]
        await self.send(*batch)
        self.jail.withdraw_if_device(parts.DISK)

    async def save_state(self) -> bytes:
        """Return the device state of the stopped VM."""
        if not self._regions:
            # Each diff goes into the same file, which thus has every change since the start.
            await self.send(requests.save_request("Diff", _DIFF))
            return await read_state(self.jail.path(parts.STATE))
        # Firecracker has no way to save without memory. But it completes the state file before it
        # opens the memory file, and here that is a directory. The self-test proves the order.
        fault = await self._try_request(requests.save_request("Full", SCRATCH))
        if not fault or "memory backing file" not in fault or "os error 21" not in fault:
            raise VmmError(f"Firecracker did not save its state alone: {fault}")
        return await read_state(self.jail.path(parts.STATE))

    async def changed_memory(self) -> ExtentTable:
        """List the changed pages, from the process's page map or the diff file."""
        if not self._regions:
            return await asyncio.to_thread(self._read_diff)
        pid = self.jail.process.pid
        return await asyncio.to_thread(changed_pages, pid, parts.MEMORY, self._regions)

    def _read_diff(self) -> ExtentTable:
        with (
            os_errors_as(VmmError, "read Firecracker's diff"),
            open(self.jail.path(_DIFF), "rb", buffering=0) as diff,
        ):
            ranges = list(allocated_ranges(diff.fileno()))
        starts = [start for start, _ in ranges]
        lengths = [end - start for start, end in ranges]
        return ExtentTable((str(self.jail.path(_DIFF)),), make_extents(starts, lengths, 0, starts))

    async def release_network(self) -> None:
        """Replace the slot's taps, because Firecracker cannot close one."""
        await replace_taps_of(self.jail.process.pid)

    async def wait_for_stop(self) -> StopReason:
        """Wait for the process to end, which it also does when its guest reboots or panics."""
        await self.jail.process.exited.wait()
        if _BROKEN_QUEUE.search(self._log_tail()):
            return StopReason.GUEST_MISUSED_DEVICE
        if not self._guest_ended_itself():
            return StopReason.VMM_EXITED
        return parts.how_guest_ended(await self.console())

    def _guest_ended_itself(self) -> bool:
        """Decide from what only the VMM can have written: its exit status and its log."""
        status = self.jail.process.status
        if status is not None and status <= 0:
            return status == 0
        # An adopted process is not our child, so its status is unknown.
        log = self._log_tail()
        return log.endswith(_CLEAN_EXIT) or _TRIPLE_FAULT in log

    async def console(self) -> str:
        """Return the end of what the guest has printed."""
        return self._console.tail().text()

    async def read_console(self) -> str:
        """Return what the guest has printed since the last call."""
        return self._console.tail().take_unread()

    def exit_summary(self) -> str:
        """Say how the process ended, with the last warnings and errors that it logged."""
        # The first line may be cut.
        problems = [line for line in self._log_tail().splitlines()[1:] if ":INFO] " not in line]
        logged = "\n".join(problems)[-_MAX_SUMMARY_CHARACTERS:]
        summary = self.jail.process.exit_summary()
        return f"{summary} {logged!r}" if logged else summary

    def _open_log(self) -> None:
        """Open the log now: the jail's files vanish with the process, unless they are open."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            self._log = io.FileIO(self.jail.path(_LOG))

    def _log_tail(self) -> str:
        if not self._log or self._log.closed:
            return ""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return self._log.read(_LOG_TAIL_BYTES).decode(errors="replace")

    async def kill(self) -> None:
        """End the process and remove its jail."""
        self._console.close()
        if self._log:
            self._log.close()
        await self.jail.destroy()
        if self._session:
            await self._session.close()


class FirecrackerDriver:
    """The `Driver` that starts Firecracker VMs."""

    max_vcpus = requests.MAX_VCPUS
    passes_on_io_errors = True
    receives_before_overlay = True
    reloads = False

    def __init__(
        self, machine: FirecrackerMachine, jailer: Jailer, settings: MachineSettings
    ) -> None:
        self.machine = machine
        self.platform = machine.platform
        self.supports_overlays = machine.supports_overlays
        self._jailer = jailer
        self._limit = requests.limit_request(settings.disk_rate_limit)

    async def start_empty(self, slot: NetworkSlot) -> FirecrackerVm:
        """Start a process in a new jail, ahead of its guest."""
        return await FirecrackerVm.launch(self.machine, await self._jailer.create(), slot)

    async def boot(self, hardware: Hardware, files: BootFiles) -> FirecrackerVm:
        """Prepare a VM that boots the kernel when it is resumed."""
        vm = await self._launch(hardware, parts.boot_files(files))
        async with undone_on_failure(vm.kill):
            # Its memory is anonymous, so only a diff can find what it holds.
            setup = requests.boot_requests(
                hardware.size,
                files.arguments,
                track_dirty_pages=True,
                io_uring=self.machine.uses_io_uring,
            )
            if template := self.machine.cpu_template:
                setup.append(template.request)
            await vm.boot(setup, [self._limit])
        return vm

    async def stage(self, hardware: Hardware) -> FirecrackerVm:
        """Prepare a VM that waits for a snapshot's device state."""
        vm = await self._launch(hardware, {})
        vm.stage([self._limit], takes_diffs=self.machine.route == "diff")
        return vm

    async def _launch(self, hardware: Hardware, files: dict[str, BindMount]) -> FirecrackerVm:
        """Give a VM its files and limits, and start it first unless it was started ahead."""
        vm = hardware.empty or await self.start_empty(hardware.slot)
        assert isinstance(vm, FirecrackerVm)
        async with undone_on_failure(vm.kill):
            await gather_all(
                vm.jail.limit(parts.limits(hardware.size)),
                vm.jail.share(parts.storage(hardware) | files),
            )
        return vm
