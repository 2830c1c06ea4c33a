"""Guests that are no sandboxes: those that boot a disk into a snapshot, and those of builds."""

import asyncio
import contextlib
import errno
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from agentenv.config import MIN_MEMORY_MIB
from agentenv.errors import (
    AenvError,
    BuildError,
    GuestError,
    GuestStopped,
    IncompatibleSnapshot,
    InvalidRequest,
    VmmError,
)
from agentenv.host import probes
from agentenv.runtime.checkpoint import checkpoint_and_close
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest import files
from agentenv.runtime.guest.protocol import Flush, Request
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.records import SandboxOptions
from agentenv.runtime.scripts import run_script, run_start_command
from agentenv.runtime.vmm.interface import StopReason
from agentenv.storage.snapshots.manifest import MachineSize, Manifest
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import ManifestChange, Record
from agentenv.tasks import cancel

log = logging.getLogger(__name__)

T = TypeVar("T")

BOOT_SECONDS = 300
# A shell that has run once is in the snapshot's memory, shared by all its sandboxes.
WARM_UP = "sync"
_WAIT_FOR_SYSTEMD = (
    "until [ -S /run/systemd/private ]; do sleep 0.2; done; systemctl is-system-running --wait"
)
_CONSOLE_TAIL = 2000
_GUESTS_OWN_STOPS = (
    StopReason.GUEST_SHUT_DOWN,
    StopReason.GUEST_PANICKED,
    StopReason.GUEST_MISUSED_DEVICE,
)


async def while_vm_runs(machine: MicroVm, work: Coroutine[Any, Any, T], seconds: float | None) -> T:
    """Run `work`, but raise if the guest stops or `seconds` pass. No supervisor watches it."""
    working = asyncio.create_task(work)
    stop = asyncio.create_task(machine.vm.wait_for_stop())
    try:
        await asyncio.wait([working, stop], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        what = stop.result().name.lower().replace("_", " ") if stop.done() else "no answer"
        console = (await machine.vm.console())[-_CONSOLE_TAIL:] or machine.vm.exit_summary()
        kind = GuestStopped if stop.done() and stop.result() in _GUESTS_OWN_STOPS else VmmError
        raise kind(f"the guest did not finish its work ({what}): {console!r}")
    finally:
        await cancel(working, stop)


async def make_workdir(machine: MicroVm) -> None:
    """Create the guest's default working directory, unless it exists."""
    try:
        await files.make_directory(machine.envd, machine.defaults.user, machine.defaults.workdir)
    except GuestError as error:
        if error.code != errno.EEXIST:
            raise


async def _finish_boot(machine: MicroVm, manifest: Manifest) -> None:
    await machine.envd.wait_for_boot()
    if manifest.boot.root_size:
        await machine.envd.call(Request.GROW, manifest.boot.root_size)
    for drive in manifest.boot.drives:
        place = drive.offset, drive.size, drive.read_only
        await machine.envd.call(Request.MOUNT, place, drive.sub_path, drive.mount_path)


@contextlib.asynccontextmanager
async def running_vm(
    runtime: RuntimeContext,
    snapshot_id: str,
    *,
    online: bool = False,
    is_isolated: bool = False,
    origin: str | None = None,
) -> AsyncIterator[MicroVm]:
    """Yield a running guest of a snapshot: restored, or booted if it is only a disk.

    A snapshot that has been a sandbox is never run `online`, which would be a way around its
    network policy. One that `is_isolated` has no link at all, and no DNS.
    """
    manifest = await runtime.store.manifest(snapshot_id)
    machine = await MicroVm.start(runtime, manifest, origin)
    try:
        if not is_isolated:
            await machine.network.apply(SandboxOptions(policy=Policy(internet=online)))
        await machine.resume()
        if manifest.platform is None:
            await while_vm_runs(machine, _finish_boot(machine, manifest), BOOT_SECONDS)
        yield machine
    finally:
        await machine.close(AenvError("its work is over"))


async def _prepare_for_snapshot(
    runtime: RuntimeContext, machine: MicroVm, manifest: Manifest, say: Callable[[str], None]
) -> None:
    if manifest.defaults.requires_workdir(manifest.defaults.user):
        await make_workdir(machine)
    await run_script(machine, _WAIT_FOR_SYSTEMD if manifest.runs_systemd else WARM_UP)
    if manifest.boot.start_command or manifest.boot.ready_command:
        await run_start_command(
            machine, manifest.boot, runtime.settings.template.ready_timeout_secs, say
        )


async def boot_and_snapshot(
    runtime: RuntimeContext,
    disk_id: str,
    record: Record | None = None,
    *,
    is_template: bool,
    online: bool = False,
    say: Callable[[str], None] = log.debug,
) -> SnapshotRef:
    """Boot a disk, run its start command, and return a durable snapshot of the guest.

    `record` is run in a transaction only once the snapshot is durable, so that a name never
    outlives its data.
    """
    manifest = await runtime.store.manifest(disk_id)
    async with running_vm(runtime, disk_id, online=online) as machine:
        try:
            await while_vm_runs(
                machine, _prepare_for_snapshot(runtime, machine, manifest, say), None
            )
        except BuildError as error:
            # A sandbox whose user has broken its server must still come back.
            if is_template:
                raise
            log.warning("a sandbox was booted again, and %s", error)
        # It leaves the snapshot's sandboxes no writes to repeat.
        await while_vm_runs(machine, machine.envd.call(Request.FLUSH, Flush.SYNC_AND_SCRUB), None)
        snapshot = await checkpoint_and_close(runtime, machine, is_template=is_template)
    try:
        await runtime.store.wait_until_durable(snapshot.id)
        if record:
            await runtime.store.database.run(record, snapshot.id)
    except BaseException:
        snapshot.release()
        raise
    return snapshot


def check_size(runtime: RuntimeContext, size: MachineSize) -> None:
    """Raise unless this host can run a guest of this size."""
    max_vcpus = runtime.drivers.default.max_vcpus
    if not 1 <= size.vcpus <= max_vcpus:
        raise InvalidRequest(f"cpuCount must be from 1 to {max_vcpus}, not {size.vcpus}")
    if not MIN_MEMORY_MIB <= size.memory_mib <= probes.memory_mib():
        raise InvalidRequest(
            f"memoryMB must be from {MIN_MEMORY_MIB} to this host's {probes.memory_mib()},"
            f" not {size.memory_mib}"
        )


async def reboot(
    runtime: RuntimeContext,
    source_id: str,
    size: MachineSize,
    record: Record | None = None,
    *,
    is_template: bool,
    online: bool = False,
    change: ManifestChange = lambda manifest: manifest,
    say: Callable[[str], None] = log.debug,
) -> SnapshotRef:
    """Boot a snapshot's disk, as after a power cut, on this host's best VMM."""
    check_size(runtime, size)
    saved, here = (
        (await runtime.store.manifest(source_id)).platform,
        runtime.drivers.default.platform,
    )
    if saved and saved.architecture != here.architecture:
        raise IncompatibleSnapshot(
            f"the disk's programs are for {saved.architecture}, and guests here are"
            f" {here.architecture}"
        )
    with await runtime.store.disk_of(
        source_id, size, lambda manifest: change(manifest).with_boot(is_plain=False)
    ) as disk:
        return await boot_and_snapshot(
            runtime, disk.id, record, is_template=is_template, online=online, say=say
        )
