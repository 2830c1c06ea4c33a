"""Turns a disk into a running guest's snapshot, by booting it once."""

import asyncio
import contextlib
import errno
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from agentenv.config import LEAST_MEMORY_MIB
from agentenv.errors import (
    AenvError,
    BuildError,
    GuestRefusal,
    IncompatibleSnapshot,
    InvalidRequest,
    VmmError,
)
from agentenv.guest import files
from agentenv.guest.protocol import Flush, Request
from agentenv.host import probes
from agentenv.host.tasks import cancel
from agentenv.network.policy import Policy
from agentenv.sandboxes.host import Host
from agentenv.sandboxes.microvm import MicroVm
from agentenv.sandboxes.options import Options
from agentenv.sandboxes.scripts import run_script
from agentenv.sandboxes.starting import start_up
from agentenv.snapshots.holds import Hold
from agentenv.snapshots.manifest import Manifest
from agentenv.snapshots.store import Change, Record
from agentenv.vmm.interface import MachineSize

log = logging.getLogger(__name__)

T = TypeVar("T")

BOOT_SECONDS = 300
# A shell that has run once is in the snapshot's memory, shared by all its sandboxes.
WARM_UP = "sync"
_WAIT_FOR_SYSTEMD = (
    "until [ -S /run/systemd/private ]; do sleep 0.2; done; systemctl is-system-running --wait"
)
_CONSOLE_TAIL = 2000


async def watched(machine: MicroVm, work: Coroutine[Any, Any, T], seconds: float | None) -> T:
    """For a guest that is no sandbox, whose troubles nobody else attends to."""
    working = asyncio.create_task(work)
    trouble = asyncio.create_task(machine.vm.next_trouble())
    try:
        await asyncio.wait([working, trouble], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        what = trouble.result().name.lower().replace("_", " ") if trouble.done() else "no answer"
        console = (await machine.vm.console())[-_CONSOLE_TAIL:] or machine.vm.last_words()
        raise VmmError(f"the guest did not get there ({what}): {console!r}")
    finally:
        await cancel(working, trouble)


async def make_workdir(machine: MicroVm) -> None:
    try:
        await files.make_directory(machine.link, machine.defaults.user, machine.defaults.workdir)
    except GuestRefusal as error:
        if error.code != errno.EEXIST:
            raise


async def _come_up(machine: MicroVm, manifest: Manifest) -> None:
    await machine.link.wait_for_boot()
    if manifest.boot.root_size:
        await machine.link.call(Request.GROW, manifest.boot.root_size)
    for drive in manifest.boot.drives:
        place = drive.offset, drive.size, drive.read_only
        await machine.link.call(Request.MOUNT, place, drive.sub_path, drive.mount_path)


@contextlib.asynccontextmanager
async def running(
    host: Host, snapshot_id: str, *, online: bool = False, origin: str | None = None
) -> AsyncIterator[MicroVm]:
    """Restored, or booted if it is only a disk. One that has been a sandbox is never `online`,
    which would be a way around its policy."""
    manifest = await host.store.manifest(snapshot_id)
    machine = await MicroVm.start(host, manifest, origin)
    try:
        await machine.berth.connect(Options(policy=Policy(internet=online)))
        await machine.vm.proceed()
        if manifest.platform is None:
            await watched(machine, _come_up(machine, manifest), BOOT_SECONDS)
        yield machine
    finally:
        await machine.close(AenvError("its work is over"))


async def _get_ready(
    host: Host, machine: MicroVm, manifest: Manifest, say: Callable[[str], None]
) -> None:
    if manifest.defaults.workdir != "~":
        await make_workdir(machine)
    await run_script(machine, _WAIT_FOR_SYSTEMD if manifest.runs_systemd else WARM_UP)
    if manifest.boot.start_command or manifest.boot.ready_command:
        await start_up(machine, manifest.boot, host.settings.template.ready_timeout_secs, say)


async def boot_and_snapshot(
    host: Host,
    disk_id: str,
    record: Record,
    *,
    is_template: bool,
    online: bool = False,
    say: Callable[[str], None] = log.debug,
) -> Hold:
    """`record` is told of the snapshot only once it is durable, so a name never outlives it."""
    manifest = await host.store.manifest(disk_id)
    async with running(host, disk_id, online=online) as machine:
        try:
            await watched(machine, _get_ready(host, machine, manifest, say), None)
        except BuildError as error:
            # A sandbox whose user has broken its server must still come back.
            if is_template:
                raise
            log.warning("a sandbox was booted again, and %s", error)
        # It leaves the snapshot's sandboxes no writes to repeat.
        await watched(machine, machine.link.call(Request.FLUSH, Flush.SYNC_AND_SCRUB), None)
        over = AenvError("the boot is over")
        snapshot = await machine.pause(lambda *_: None, over, is_template=is_template)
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
    record: Record,
    *,
    is_template: bool,
    online: bool = False,
    change: Change = lambda manifest: manifest,
    say: Callable[[str], None] = log.debug,
) -> Hold:
    """Boots a snapshot's disk, as after a power cut, on this host's best VMM."""
    check_size(host, size)
    saved, here = (await host.store.manifest(source_id)).platform, host.drivers.default.platform
    if saved and saved.architecture != here.architecture:
        raise IncompatibleSnapshot(
            f"the disk's programs are for {saved.architecture}, and guests here are"
            f" {here.architecture}"
        )
    with await host.store.disk_of(
        source_id, size, lambda manifest: change(manifest).with_boot(is_plain=False)
    ) as disk:
        return await boot_and_snapshot(
            host, disk.id, record, is_template=is_template, online=online, say=say
        )
