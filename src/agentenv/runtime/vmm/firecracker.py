"""The Firecracker driver, for stock builds."""

import asyncio
import contextlib
import json
from typing import Self

import aiohttp

from agentenv.config import MachineSettings
from agentenv.errors import VmmError
from agentenv.host.confinement import SCRATCH, BindMount
from agentenv.host.durable import allocated_ranges
from agentenv.host.jail import Jail, Jailer, Program
from agentenv.runtime.network.slot import NetworkSlot, replace_taps_of
from agentenv.runtime.vmm import firecracker_machine as requests
from agentenv.runtime.vmm import hardware as parts
from agentenv.runtime.vmm.console import Console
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

CONSOLE = "console"

_SOCKET = f"{SCRATCH}/api"
_DIFF = "diff"
# Where its memory was mapped at first. Empty if it takes diff snapshots.
_REGIONS = "regions"
_POLL_SECONDS = 0.002
_LARGEST_ANSWER = 16 * 1024
_LAST_WORDS = 1000


class FirecrackerVm:
    def __init__(self, jail: Jail) -> None:
        self.jail = jail
        self._console = Console(jail.directory / CONSOLE)
        self._session: aiohttp.ClientSession | None = None
        self._regions: list[Region] = []
        self._to_proceed = [requests.RESUME]
        self._takes_diffs = False
        self._once_loaded: list[Request] = []

    @classmethod
    async def launch(cls, machine: FirecrackerMachine, jail: Jail, slot: NetworkSlot) -> Self:
        """A process that has no guest yet."""
        self = cls(jail)
        arguments = [str(machine.binary), "--api-sock", _SOCKET, "--level", "Warn"]
        program = Program(arguments, machine.runtime, (parts.STATE, _DIFF), (), self._console.fd)
        async with undone_on_failure(self.kill):
            await jail.start(program, slot.namespace)
            await self._wait_for_api()
        return self

    @classmethod
    async def adopt(cls, jail: Jail) -> Self:
        self = cls(jail)
        # One that had no guest yet has no such file, and no record names it.
        with contextlib.suppress(FileNotFoundError, ValueError):
            saved = await asyncio.to_thread((jail.directory / _REGIONS).read_text)
            self._regions = [Region(*each) for each in json.loads(saved)]
        return self

    async def _wait_for_api(self) -> None:
        deadline = asyncio.get_running_loop().time() + ANSWER_SECONDS
        while not self.jail.process.exited.is_set():
            with contextlib.suppress(OSError):
                _, writer = await asyncio.open_unix_connection(self.jail.path(_SOCKET))
                return writer.close()
            if asyncio.get_running_loop().time() > deadline:
                break
            await asyncio.sleep(_POLL_SECONDS)
        raise VmmError(f"Firecracker did not start: {self.exit_summary()}")

    def exit_summary(self) -> str:
        return f"{self.jail.process.exit_summary()} {self._console.tail().text()[-_LAST_WORDS:]!r}"

    async def _refusal_of(self, request: Request) -> str | None:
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
                return (await response.content.read(_LARGEST_ANSWER)).decode(errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            ended = await self.jail.process.ends_soon()
            cause = self.exit_summary() if ended else repr(error)
            raise VmmError(f"Firecracker failed at {request.path}: {cause}") from error

    async def send(self, *each: Request) -> None:
        for request in each:
            if (refusal := await self._refusal_of(request)) is not None:
                raise VmmError(f"Firecracker refused {request.path}: {refusal}")

    async def boot(self, configuration: list[Request], once_started: list[Request]) -> None:
        await self.send(*configuration)
        await self._remember([])
        self._to_proceed = [requests.START, *once_started]

    def stage(self, once_loaded: list[Request], *, takes_diffs: bool) -> None:
        self._once_loaded, self._takes_diffs = once_loaded, takes_diffs

    async def load(self, state: bytes, overlay: Overlay | None = None) -> None:
        await self.jail.write(parts.STATE, state)
        load = requests.load_request(track_dirty_pages=self._takes_diffs)
        await self.send(load, *self._once_loaded)
        regions = []
        if not self._takes_diffs:
            # Before it runs: its balloon cuts holes in the mapping.
            regions = await asyncio.to_thread(mapped_regions, self.jail.process.pid, parts.MEMORY)
            if not regions:
                raise VmmError("Firecracker has not mapped the memory file")
        if overlay:
            await overlay(without(regions, requests.OWN_MEMORY))
        await self._remember(regions)

    async def _remember(self, regions: list[Region]) -> None:
        self._regions = regions
        try:
            await asyncio.to_thread(
                (self.jail.directory / _REGIONS).write_text, json.dumps(regions)
            )
        except OSError as error:
            raise VmmError(f"cannot note where Firecracker's memory is: {error}") from error

    async def stop(self) -> None:
        await self.send(requests.PAUSE)

    async def resume(self) -> None:
        sent, self._to_proceed = self._to_proceed, [requests.RESUME]
        await self.send(*sent)
        self.jail.withdraw_if_device(parts.DISK)

    async def save_state(self) -> bytes:
        if not self._regions:
            # Each diff goes into the same file, which thus has every change since the start.
            await self.send(requests.save_request("Diff", _DIFF))
            return await read_state(self.jail.path(parts.STATE))
        # Firecracker has no way to save without memory. But it completes the state file before it
        # opens the memory file, and here that is a directory. The self-test proves the order.
        refusal = await self._refusal_of(requests.save_request("Full", SCRATCH))
        if not refusal or "memory backing file" not in refusal or "os error 21" not in refusal:
            raise VmmError(f"Firecracker did not save its state alone: {refusal}")
        return await read_state(self.jail.path(parts.STATE))

    def _diff(self) -> ExtentTable:
        try:
            with open(self.jail.path(_DIFF), "rb", buffering=0) as diff:
                ranges = list(allocated_ranges(diff.fileno()))
        except OSError as error:
            raise VmmError(f"cannot read Firecracker's diff: {error}") from error
        starts, lengths = [start for start, _ in ranges], [end - start for start, end in ranges]
        return ExtentTable((str(self.jail.path(_DIFF)),), make_extents(starts, lengths, 0, starts))

    async def changed_memory(self) -> ExtentTable:
        if not self._regions:
            return await asyncio.to_thread(self._diff)
        pid = self.jail.process.pid
        return await asyncio.to_thread(changed_pages, pid, parts.MEMORY, self._regions)

    async def release_network(self) -> None:
        # It cannot let go of a tap.
        await replace_taps_of(self.jail.process.pid)

    async def wait_for_stop(self) -> StopReason:
        await self.jail.process.exited.wait()
        console = self._console.tail().text()
        if "Kernel panic" in console:
            return StopReason.GUEST_PANICKED
        return (
            StopReason.GUEST_SHUT_DOWN if self.jail.process.status == 0 else StopReason.VMM_EXITED
        )

    async def console(self) -> str:
        return self._console.tail().text()

    async def read_console(self) -> str:
        return self._console.tail().news()

    async def kill(self) -> None:
        self._console.close()
        await self.jail.destroy()
        if self._session:
            await self._session.close()


class FirecrackerDriver:
    max_vcpus = requests.MOST_VCPUS
    passes_on_io_errors = True

    def __init__(
        self, machine: FirecrackerMachine, jailer: Jailer, settings: MachineSettings
    ) -> None:
        self.machine = machine
        self.platform = machine.platform
        self.supports_overlays = machine.supports_overlays
        self._jailer = jailer
        self._limit = requests.limit_request(settings.disk_rate_limit)

    async def start_empty(self, slot: NetworkSlot) -> FirecrackerVm:
        return await FirecrackerVm.launch(self.machine, await self._jailer.create(), slot)

    async def _fitted(self, hardware: Hardware, files: dict[str, BindMount]) -> FirecrackerVm:
        vm = hardware.empty or await self.start_empty(hardware.slot)
        assert isinstance(vm, FirecrackerVm)
        async with undone_on_failure(vm.kill):
            await gather_all(
                vm.jail.limit(parts.limits(hardware.size)),
                vm.jail.share(parts.storage(hardware) | files),
            )
        return vm

    async def boot(self, hardware: Hardware, files: BootFiles) -> FirecrackerVm:
        vm = await self._fitted(hardware, parts.boot_files(files))
        async with undone_on_failure(vm.kill):
            # Its memory is anonymous, so only a diff can find what it holds.
            asked = requests.boot_requests(hardware.size, files.arguments, track_dirty_pages=True)
            if template := self.machine.cpu_template:
                asked.append(template.request)
            await vm.boot(asked, [self._limit])
        return vm

    async def stage(self, hardware: Hardware) -> FirecrackerVm:
        vm = await self._fitted(hardware, {})
        vm.stage([self._limit], takes_diffs=self.machine.route == "diff")
        return vm
