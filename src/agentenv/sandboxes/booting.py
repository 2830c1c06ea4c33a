"""Turns a disk into a running guest's snapshot, by booting it once."""

import asyncio
from collections.abc import Callable

from sqlalchemy import Connection

from agentenv.config import LEAST_MEMORY_MIB
from agentenv.errors import (
    AenvError,
    GuestUnreachable,
    IncompatibleSnapshot,
    InvalidRequest,
    VmmError,
)
from agentenv.guest import commands
from agentenv.host import probes
from agentenv.host.tasks import cancel
from agentenv.sandboxes.microvm import Host, MicroVm
from agentenv.snapshots.holds import Hold
from agentenv.snapshots.names import new_id
from agentenv.vmm.interface import MachineSize

BOOT_SECONDS = 300
# A shell that has run once is in the snapshot's memory, shared by all its sandboxes. The sync
# leaves them no writes to repeat.
WARM_UP = "sync"
_CONSOLE_TAIL = 2000


async def run_script(machine: MicroVm, script: str) -> bytes:
    """Both of its streams, whatever its status."""
    defaults = machine.defaults
    launch = commands.Launch(["/bin/bash", "-l", "-c", script], defaults.environment, defaults.user)
    try:
        async with asyncio.timeout(BOOT_SECONDS):
            return (await commands.run(machine.link, launch))[1]
    except TimeoutError:
        raise GuestUnreachable("the guest did not finish a short command") from None


async def _come_up(machine: MicroVm) -> None:
    await machine.link.wait_for_boot()
    await run_script(machine, WARM_UP)


async def _wait_until_up(machine: MicroVm) -> None:
    up = asyncio.create_task(_come_up(machine))
    trouble = asyncio.create_task(machine.vm.next_trouble())
    try:
        await asyncio.wait([up, trouble], timeout=BOOT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if up.done():
            return up.result()
        what = trouble.result().name.lower().replace("_", " ") if trouble.done() else "no answer"
        console = (await machine.vm.console())[-_CONSOLE_TAIL:] or machine.vm.last_words()
        raise VmmError(f"the guest did not boot ({what}): {console!r}")
    finally:
        await cancel(up, trouble)


async def boot_and_snapshot(
    host: Host, disk_id: str, record: Callable[[Connection, str], object], *, is_template: bool
) -> Hold:
    """`record` is told of the snapshot only once it is durable, so a name never outlives it."""
    over = AenvError("the boot is over")
    machine = await MicroVm.start(host, f"build-{new_id()}", disk_id, {})
    try:
        await machine.vm.proceed()
        await _wait_until_up(machine)
        snapshot = await machine.pause(lambda *_: None, over, is_template=is_template)
    finally:
        await machine.close(over)
    try:
        await host.store.wait_until_durable(snapshot.id)
        await host.store.database.run(record, snapshot.id)
    except BaseException:
        snapshot.release()
        raise
    return snapshot


def check_size(host: Host, size: MachineSize) -> None:
    most = host.drivers.default.most_vcpus
    if not 1 <= size.vcpus <= most:
        raise InvalidRequest(f"cpuCount must be from 1 to {most}, not {size.vcpus}")
    if not LEAST_MEMORY_MIB <= size.memory_mib <= probes.memory_mib():
        raise InvalidRequest(
            f"memoryMB must be from {LEAST_MEMORY_MIB} to this host's {probes.memory_mib()},"
            f" not {size.memory_mib}"
        )


async def reboot(
    host: Host,
    source_id: str,
    size: MachineSize,
    record: Callable[[Connection, str], object],
    *,
    is_template: bool,
) -> Hold:
    """Boots a snapshot's disk, as after a power cut, on this host's best VMM."""
    check_size(host, size)
    saved, here = (await host.store.manifest(source_id)).platform, host.drivers.default.platform
    if saved and saved.architecture != here.architecture:
        raise IncompatibleSnapshot(
            f"the disk's programs are for {saved.architecture}, and guests here are"
            f" {here.architecture}"
        )
    with await host.store.disk_of(source_id, size) as disk:
        return await boot_and_snapshot(host, disk.id, record, is_template=is_template)
