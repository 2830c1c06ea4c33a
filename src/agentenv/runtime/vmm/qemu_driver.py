"""The QEMU driver, and the reloading by which an emulator keeps its translated code.

The emulator finds translated code by the guest's physical address, and drops it when it sees that
memory being written. It does not see a write through /proc, nor the host taking a freed page back.
So a reload zeroes each such page through QEMU's `qtest` socket before the page gets its content.
"""

import asyncio
import contextlib
import os
import re
import socket
import struct
from collections.abc import Iterator

import numpy as np

from agentenv.config import MOST_VCPUS, MachineSettings
from agentenv.errors import VmmError
from agentenv.host.confinement import SCRATCH, SCRATCH_BYTES, BindMount
from agentenv.host.jail import Jail, Jailer
from agentenv.host.linux import os_errors_as
from agentenv.runtime.network.slot import CARDS, NetworkSlot
from agentenv.runtime.vmm import hardware as parts
from agentenv.runtime.vmm.interface import BootFiles, Hardware
from agentenv.runtime.vmm.qemu import QemuVm
from agentenv.runtime.vmm.qemu_machine import QemuMachine, without_announcements
from agentenv.storage.layers.extents import LENGTH, OFFSET, Extents, make_extents, union
from agentenv.tasks import gather_all, undone_on_failure

# QEMU logs here each range that the balloon gives back, with its address in the process.
_DISCARD_LOG = f"{SCRATCH}/discards"
_DISCARD = re.compile(rb"ram_block_discard\w* ram@(0x\w+) \+ (0x\w+):")
# A longer log may have filled its directory, and lost lines.
_MAX_LOG_BYTES = SCRATCH_BYTES // 2
# QEMU makes a buffer of the size of each erasure.
_MAX_ERASURE_BYTES = 1 << 20
_DONE = b"OK\n"
_CLUSTER_BITS = 14
_CLUSTER = 1 << _CLUSTER_BITS
# The guest's physical addresses skip this range, where its devices are.
_HOLE = range(3 << 30, 4 << 30)


def _as_qcow2(state: bytes, name: str) -> bytes:
    """Return a qcow2 image of an empty disk, whose one snapshot has this name and this state."""
    counts_table, counts, active_l1, snapshots, l1, l2, data = range(
        _CLUSTER, 8 * _CLUSTER, _CLUSTER
    )
    places = range(data, data + len(state), _CLUSTER)
    if len(places) > _CLUSTER // 8:
        raise VmmError("the VMM's state is too large to reload")
    header = struct.pack(">4sI12xIQ4x", b"QFI\xfb", 2, _CLUSTER_BITS, 0)
    header += struct.pack(">IQQIIQ", 1, active_l1, counts_table, 1, 1, snapshots)
    snapshot = struct.pack(">QIHH16xI4x", l1, 1, 1, len(name), len(state)) + b"1" + name.encode()
    clusters = (
        header,
        struct.pack(">Q", counts),
        struct.pack(">H", 1) * (data // _CLUSTER + len(places)),
        b"",
        snapshot,
        struct.pack(">Q", l2),
        struct.pack(f">{len(places)}Q", *places),
    )
    return b"".join(each.ljust(_CLUSTER, b"\0") for each in clusters) + state


def _erasures(ranges: Extents) -> Iterator[bytes]:
    """Yield the qtest commands that zero these ranges of a guest's memory."""
    for offset, length in ranges[:, [OFFSET, LENGTH]].tolist():
        end = offset + length
        while offset < end:
            # No piece crosses the hole, which begins at a multiple of their size.
            size = min(end - offset, _MAX_ERASURE_BYTES - offset % _MAX_ERASURE_BYTES)
            address = offset if offset < _HOLE.start else offset + len(_HOLE)
            yield b"memset %d %d 0\n" % (address, size)
            offset += size


class ReloadableQemuVm(QemuVm):
    """An emulator that takes one guest after another. It implements `ReloadableVm`."""

    def __init__(self, jail: Jail) -> None:
        super().__init__(jail)
        self._qtest: socket.socket | None = None
        self._log_position = 0
        self._are_links_up = True

    def _extend_launch(self, stack: contextlib.ExitStack) -> tuple[list[str], list[int]]:
        self._qtest, theirs = socket.socketpair()
        self._qtest.setblocking(False)
        fd = stack.enter_context(theirs).fileno()
        arguments = ["-chardev", f"socket,id=memory,fd={fd}"]
        arguments += ["-object", "qtest,id=qtest,chardev=memory,log=none"]
        return [*arguments, "-trace", "ram_block_discard*", "-D", _DISCARD_LOG], [fd]

    async def _set_links(self, *, are_up: bool) -> None:
        await gather_all(*(self.execute("set_link", name=card.tap, up=are_up) for card in CARDS))
        self._are_links_up = are_up

    async def end_guest(self) -> None:
        """Stop the guest for good, and drop all packets that are on their way to it."""
        await self._set_links(are_up=False)
        # QEMU holds one packet for a stopped guest, and drops it only as a running one stops.
        await self.execute("cont")
        await self.execute("stop")
        if not self._monitor.stops.empty():
            raise VmmError("its guest has ended by itself")

    async def reset(self) -> Extents:
        """Reset the devices, and list the memory that the guest has given back to the host."""
        await self.execute("set-action", reboot="reset")
        await self.execute("system_reset")
        async with self._as_vmm_errors("system_reset"):
            await self._next_event(self._monitor.resets)
        await self.execute("set-action", reboot="shutdown")
        await self.read_console()
        self._console = parts.ConsoleTail()
        return self._take_discards()

    def _take_discards(self) -> Extents:
        with (
            os_errors_as(VmmError, "read QEMU's log"),
            open(self.jail.path(_DISCARD_LOG), "r+b", buffering=0) as file,
        ):
            text = os.pread(file.fileno(), _MAX_LOG_BYTES, self._log_position)
            # QEMU goes on writing at its own position, past a hole.
            file.truncate(0)
        self._log_position += len(text)
        if len(text) == _MAX_LOG_BYTES:
            raise VmmError("its guest has given back memory too often to keep track")
        found = [(int(at, 16), int(length, 16)) for at, length in _DISCARD.findall(text)]
        addresses, lengths = np.array(found, np.int64).reshape(-1, 2).T
        return union(make_extents(addresses - self._regions[0].address, lengths, 0, 0))

    async def erase(self, ranges: Extents) -> Extents:
        """Zero ranges of memory, and forget the code there. Return them with their addresses."""
        assert self._qtest
        lines = list(_erasures(ranges))
        async with self._as_vmm_errors("memset"):
            sending = asyncio.get_running_loop().sock_sendall(self._qtest, b"".join(lines))
            await gather_all(sending, self._expect(_DONE * len(lines)))
        offsets = ranges[:, OFFSET]
        return make_extents(offsets, ranges[:, LENGTH], 0, self._regions[0].address + offsets)

    async def _expect(self, answers: bytes) -> None:
        assert self._qtest
        while answers:
            received = await asyncio.get_running_loop().sock_recv(self._qtest, len(answers))
            if not received or not answers.startswith(received):
                raise VmmError(f"QEMU did not erase its memory: {received[:200]!r}")
            answers = answers[len(received) :]

    async def reload(self, state: bytes) -> None:
        """Load a snapshot's device state."""
        # QEMU takes one migration in its life, and `xen-load-devices-state` makes 11.1 abort.
        name = parts.STATE
        await self.jail.write(name, _as_qcow2(without_announcements(state), name))
        file = {"driver": "file", "filename": name, "locking": "off"}
        await self.execute("blockdev-add", driver="qcow2", file=file, **{"node-name": name})
        await self.execute(
            "snapshot-load", tag=name, vmstate=name, devices=[name], **{"job-id": name}
        )
        async with self._as_vmm_errors("snapshot-load"):
            await self._next_event(self._monitor.jobs)
        (job,) = await self.execute("query-jobs")
        if "error" in job:
            raise VmmError(f"QEMU failed at snapshot-load: {job['error']}")
        await self.execute("job-dismiss", id=name)
        await self.execute("blockdev-del", **{"node-name": name})

    async def resume(self) -> None:
        """Run the vCPUs. Until now, a reloaded guest's packets have been dropped."""
        if not self._are_links_up:
            await self._set_links(are_up=True)
        await super().resume()

    async def kill(self) -> None:
        """End the process and remove its jail."""
        if self._qtest:
            self._qtest.close()
        await super().kill()


class QemuDriver:
    """The `Driver` that starts QEMU VMs."""

    max_vcpus = MOST_VCPUS
    passes_on_io_errors = False
    supports_overlays = True
    receives_before_overlay = False

    def __init__(self, machine: QemuMachine, jailer: Jailer, settings: MachineSettings) -> None:
        self.machine = machine
        self.platform = machine.platform
        self.reloads = machine.keeps_translations
        self._jailer = jailer
        self._limit = settings.disk_rate_limit

    async def start_empty(self, slot: NetworkSlot) -> None:
        """Return None, because QEMU needs its guest's size and files from the start."""

    async def boot(self, hardware: Hardware, files: BootFiles) -> QemuVm:
        """Prepare a VM that boots the kernel when it is resumed."""
        arguments = self.machine.boot_arguments(files.arguments)
        return await self._launch(QemuVm, hardware, arguments, parts.boot_files(files))

    async def stage(self, hardware: Hardware) -> QemuVm:
        """Prepare a VM that waits for a snapshot's device state."""
        kind = ReloadableQemuVm if self.reloads else QemuVm
        vm = await self._launch(kind, hardware, ["-incoming", "defer"], {})
        async with undone_on_failure(vm.kill):
            await vm.stage()
        return vm

    async def _launch(
        self,
        kind: type[QemuVm],
        hardware: Hardware,
        arguments: list[str],
        files: dict[str, BindMount],
    ) -> QemuVm:
        """Start a VM in a new jail, with its files and limits."""
        is_direct = await asyncio.to_thread(hardware.disk.is_block_device)
        common = self.machine.arguments(hardware.size, self._limit, direct=is_direct)
        files = files | self.machine.runtime | parts.storage(hardware)
        jail = await self._jailer.create()
        vm = await kind.launch(common + arguments, files, jail, hardware.slot)
        async with undone_on_failure(vm.kill):
            await vm.jail.limit(parts.limits(hardware.size))
        return vm
