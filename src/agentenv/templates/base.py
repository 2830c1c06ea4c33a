"""Boots the base disk: once on each VMM build as a self-test, and then as the `base` template."""

import contextlib
import hashlib
import logging
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sqlalchemy import Connection

from agentenv.config import MachineSettings, Settings
from agentenv.errors import (
    AenvError,
    GuestError,
    GuestUnreachable,
    HostError,
    NotFound,
    SnapshotLost,
    VmmError,
)
from agentenv.host import durable
from agentenv.runtime.booting import boot_and_snapshot, check_size, running_vm
from agentenv.runtime.checkpoint import checkpoint_and_close
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.scripts import run_script
from agentenv.runtime.vmm.drivers import Drivers, Machine
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.manifest import DEFAULT_PATH, USER, GuestDefaults, MachineSize, Role
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.templates.dependencies import Dependencies
from agentenv.templates.tools import Progress

DEFAULTS = GuestDefaults(user=USER, environment={"PATH": DEFAULT_PATH, "LANG": "C.UTF-8"})
log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_PASSED = "passed"
_COPY_TRUE = "cp /bin/true /dev/shm/program"
# It puts other code in the program's own pages, and waits until freed memory has been given back.
_CHANGE_EVERYTHING = """
dd if=/bin/false of=/dev/shm/program conv=notrunc status=none; /dev/shm/program; echo $?
echo changed >word; sync
head -c 32M /dev/zero >/dev/shm/zeros; rm /dev/shm/zeros; sleep 5
"""


def _size_of(machine: MachineSettings) -> MachineSize:
    return MachineSize(vcpus=machine.vcpu_count, memory_mib=machine.mem_size_mib)


async def _base_disk(
    store: SnapshotStore, dependencies: Dependencies, size: MachineSize
) -> SnapshotRef:
    """Add the base disk and the kernel's modules to the store, as a snapshot without memory."""
    files = {
        Role.DISK: await store.layers.add_file(dependencies.base_layer),
        Role.MODULES: await store.layers.add_file(dependencies.kernel.modules_layer),
    }
    return await store.add_disk(files, size, DEFAULTS)


async def ensure_base(
    runtime: RuntimeContext,
    dependencies: Dependencies,
    machine: MachineSettings,
    progress: Progress,
) -> None:
    """Build `base` if it is missing, or if envd, the kernel, its size or the VMM has changed."""
    store = runtime.store
    size = _size_of(machine)
    check_size(runtime, size)
    recipe = dependencies.fingerprint(runtime.boot_files)
    with contextlib.suppress(NotFound, SnapshotLost):
        named = await store.database.run(names.resolve, names.BASE)
        manifest = await store.manifest(named.snapshot_id)
        saved = manifest.platform
        restorable = saved and runtime.drivers.default.platform.can_restore(saved)
        if restorable and (named.recipe, manifest.size) == (recipe, size):
            return

    progress("Booting the base template")

    def record(db: Connection, snapshot_id: str) -> None:
        names.bind(db, names.BASE, snapshot_id, recipe=recipe)

    with await _base_disk(store, dependencies, size) as disk:
        (await boot_and_snapshot(runtime, disk.id, record, is_template=True)).release()


class SelfTestResults:
    """The stored results: a file for each VMM build, which holds "passed" or the failure."""

    def __init__(self, settings: Settings) -> None:
        self._directory = settings.home_path / "self-tests"
        self._size = _size_of(settings.machine)

    def _path(self, machine: Machine) -> Path:
        binary = machine.binary.stat()
        # Not the clock's rate, which is measured anew at each boot of the host.
        platform = machine.platform.model_copy(update={"clock_khz": 0})
        facts = f"{machine} {platform} {binary.st_size} {binary.st_mtime_ns} {os.uname().release}"
        facts += f" {self._size}"
        return self._directory / hashlib.sha256(facts.encode()).hexdigest()[:16]

    def has_passed(self, machine: Machine) -> bool:
        """Tell whether the machine has passed its test."""
        return self._read(self._path(machine)) == _PASSED

    def failure_of(self, machine: Machine) -> str | None:
        """Return why the machine failed, or None if it has passed or is untested."""
        result = self._read(self._path(machine))
        return None if result == _PASSED else result

    def best_of(self, machines: Sequence[Machine]) -> Machine | None:
        """Return the first machine that has not failed."""
        return next((machine for machine in machines if not self.failure_of(machine)), None)

    def record(self, machine: Machine, failure: str | None) -> None:
        """Store a machine's failure, or with None, that it has passed."""
        self._directory.mkdir(exist_ok=True)
        with durable.creating(self._path(machine)) as partial:
            partial.write_text(failure or _PASSED)
        if failure:
            with self._path(machine).with_suffix(".attempts").open("a") as attempts:
                attempts.write("failed\n")

    def forget_failures(self, *, unless_repeated: bool = False) -> None:
        """Let the machines that have failed be tested again, or only those that failed seldom."""
        for path in self._directory.glob("*"):
            attempts = (self._read(path.with_suffix(".attempts")) or "").split()
            is_kept = unless_repeated and (path.suffix or len(attempts) >= _MAX_ATTEMPTS)
            if not is_kept and self._read(path) != _PASSED:
                path.unlink()

    @staticmethod
    def _read(path: Path) -> str | None:
        return path.read_text() if os.path.exists(path) else None


async def _round_trip(runtime: RuntimeContext, dependencies: Dependencies) -> None:
    """Boot a guest, checkpoint and restore it, and check its memory and its disk."""
    word, size = secrets.token_hex(16), _size_of(dependencies.settings.machine)
    check_size(runtime, size)
    with (
        await _base_disk(runtime.store, dependencies, size) as disk,
        await boot_and_snapshot(runtime, disk.id, is_template=True) as booted,
    ):
        async with running_vm(runtime, booted.id) as machine:
            await run_script(machine, f"echo {word} | tee /dev/shm/word >word; {_COPY_TRUE}; sync")
            snapshot = await checkpoint_and_close(runtime, machine)
        with snapshot:
            # It is restored over the first snapshot's memory, where the VMM allows that.
            async with running_vm(runtime, snapshot.id, origin=booted.id) as machine:
                found = await run_script(machine, "cat /dev/shm/word; dd if=word iflag=direct")
            if runtime.drivers.default.reloads and not runtime.store.layers.blockd.is_outdated:
                await _check_reload(runtime, snapshot.id)
    if found.count(word.encode()) != 2:
        raise VmmError(f"the guest's memory or disk changed across a checkpoint: {found[:200]!r}")


async def _check_reload(runtime: RuntimeContext, snapshot_id: str) -> None:
    """Raise unless a reloaded VMM equals a fresh restore, and runs none of its last guest's code.

    The snapshot's /dev/shm/program is `true`.
    """
    store, head = runtime.store, await runtime.store.manifest(snapshot_id)
    async with contextlib.AsyncExitStack() as stack:
        used = await stack.enter_async_context(running_vm(runtime, snapshot_id))
        before = await run_script(used, _CHANGE_EVERYTHING)
        machine = await used.pass_on(AenvError("its test is over"))
        stack.push_async_callback(machine.abandon)
        await machine.end_guest()
        if not await machine.reload(head):
            raise VmmError("the VMM does not report the memory that its guest gives back")

        fresh = await MicroVm.start(runtime, head, None)
        stack.push_async_callback(fresh.abandon)
        if await machine.vm.save_state() != await fresh.vm.save_state():
            raise VmmError("a reloaded VMM's devices differ from a fresh one's")
        memory, private = machine.files.views[Role.MEMORY].name, await machine.vm.changed_memory()
        if len(await store.layers.blockd.unwanted_pages(memory, memory, private)):
            raise VmmError("a reloaded VMM's memory differs from its snapshot's")
        await machine.resume()
        after = await run_script(machine, "/dev/shm/program; echo $?; dd if=word iflag=direct")
    if not before.startswith(b"1\n") or not after.startswith(b"0\n") or b"changed" in after:
        raise VmmError(f"a reloaded VMM kept its last guest's code or disk: {after[:200]!r}")


async def choose_driver(
    runtime: RuntimeContext,
    candidates: Sequence[Machine],
    dependencies: Dependencies,
    progress: Progress,
) -> Machine:
    """Return the first candidate that passes, testing those that have no result yet.

    The candidates are the first of the runtime's drivers, from which those that fail are dropped.
    """
    results = SelfTestResults(dependencies.settings)
    for machine in candidates:
        if not results.has_passed(machine) and not results.failure_of(machine):
            progress(f"Testing {machine}")
            try:
                alone = replace(runtime, drivers=Drivers([runtime.drivers.default]))
                await _round_trip(alone, dependencies)
            except (VmmError, GuestUnreachable, GuestError) as error:
                results.record(machine, str(error))
            else:
                if runtime.store.layers.blockd.is_outdated:
                    # Reloading was left out of the test, so the next server must repeat it.
                    return machine
                results.record(machine, None)
        if results.has_passed(machine):
            return machine
        log.warning("%s failed its self-test: %s", machine, results.failure_of(machine))
        runtime.drivers.drop_default()
    raise HostError("no VMM passed its self-test; fix the cause, and run `aenv setup` to try again")
