"""Proves a checkpoint and a restore on each VMM build, once, and picks the best that passes."""

import hashlib
import logging
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from agentenv.errors import GuestError, GuestUnreachable, HostError, VmmError
from agentenv.host import durable
from agentenv.runtime.booting import boot_and_snapshot, running_vm
from agentenv.runtime.checkpoint import checkpoint_and_close
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.scripts import run_script
from agentenv.runtime.vmm.drivers import Drivers, Machine
from agentenv.storage.snapshots.manifest import MachineSize
from agentenv.templates.base import base_disk
from agentenv.templates.dependencies.cache import Dependencies
from agentenv.templates.dependencies.tools import Progress

log = logging.getLogger(__name__)

_SIZE = MachineSize(vcpus=1, memory_mib=256)
_PASSED = "passed"


class SelfTestResults:
    """The stored results: a file for each VMM build, which holds "passed" or the failure."""

    def __init__(self, home: Path) -> None:
        self._directory = home / "self-tests"

    def _path(self, machine: Machine) -> Path:
        binary = machine.binary.stat()
        # Not the clock's rate, which is measured anew at each boot of the host.
        platform = machine.platform.model_copy(update={"clock_khz": 0})
        facts = f"{machine} {platform} {binary.st_size} {binary.st_mtime_ns} {os.uname().release}"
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

    def forget_failures(self) -> None:
        """Let the machines that have failed be tested again."""
        for path in self._directory.glob("*"):
            if self._read(path) != _PASSED:
                path.unlink()

    @staticmethod
    def _read(path: Path) -> str | None:
        return path.read_text() if os.path.exists(path) else None


async def _round_trip(runtime: RuntimeContext, dependencies: Dependencies) -> None:
    """Boot a guest, checkpoint and restore it, and check its memory and its disk."""
    word = secrets.token_hex(16)
    with (
        await base_disk(runtime.store, dependencies, _SIZE) as disk,
        await boot_and_snapshot(runtime, disk.id, is_template=True) as booted,
    ):
        async with running_vm(runtime, booted.id) as machine:
            await run_script(machine, f"echo {word} | tee /dev/shm/word >word; sync")
            snapshot = await checkpoint_and_close(runtime, machine)
        with snapshot:
            # It is restored over the first snapshot's memory, where the VMM allows that.
            async with running_vm(runtime, snapshot.id, origin=booted.id) as machine:
                found = await run_script(machine, "cat /dev/shm/word; dd if=word iflag=direct")
    if found.count(word.encode()) != 2:
        raise VmmError(f"the guest's memory or disk changed across a checkpoint: {found[:200]!r}")


async def choose_driver(
    runtime: RuntimeContext,
    candidates: Sequence[Machine],
    dependencies: Dependencies,
    progress: Progress,
) -> Machine:
    """Return the first candidate that passes, testing those that have no result yet.

    The candidates are the first of the runtime's drivers, from which those that fail are dropped.
    """
    results = SelfTestResults(dependencies.settings.home_path)
    for machine in candidates:
        if not results.has_passed(machine) and not results.failure_of(machine):
            progress(f"Testing {machine}")
            try:
                alone = replace(runtime, drivers=Drivers([runtime.drivers.default]))
                await _round_trip(alone, dependencies)
            except (VmmError, GuestUnreachable, GuestError) as error:
                results.record(machine, str(error))
            else:
                results.record(machine, None)
        if results.has_passed(machine):
            return machine
        log.warning("%s failed its self-test: %s", machine, results.failure_of(machine))
        runtime.drivers.drop_default()
    raise HostError("no VMM passed its self-test; fix the cause, and run `aenv setup` to try again")
