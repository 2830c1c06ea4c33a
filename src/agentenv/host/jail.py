"""One confined process: its own uid, namespaces, files and cgroup."""

import asyncio
import contextlib
import os
import re
import secrets
import shutil
import signal
import subprocess
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentenv.errors import HostError, VmmError
from agentenv.host import confinement, probes, seccomp
from agentenv.host.cgroups import Cgroups, Limits, own_memory_group
from agentenv.host.confinement import BindMount
from agentenv.host.linux import NetworkNamespace, os_errors_as
from agentenv.host.processes import Process
from agentenv.tasks import in_thread


def runtime_of(binary: Path) -> dict[str, BindMount]:
    """Return a program and its libraries' directories, under the names that it looks for."""
    variables = probes.loader_variables()
    listing = subprocess.run(["ldd", binary], capture_output=True, text=True, env=variables).stdout
    paths = {binary}
    for library in map(Path, re.findall(r"(/\S+) \(0x", listing)):
        paths |= {library.parent, library.parent.resolve(), library.resolve().parent}
    if len(paths) > 1:
        paths.add(Path("/etc/ld.so.cache"))
    return {os.path.normpath(path): BindMount(path) for path in paths if path.exists()}


@dataclass(frozen=True)
class Program:
    """A command to run in a jail. Its arguments name files as `files` and `outputs` do."""

    arguments: Sequence[str]
    files: Mapping[str, BindMount]
    # Empty files that it can write but not replace.
    outputs: Sequence[str] = ()
    pass_fds: Sequence[int] = ()
    stdout: int | None = None
    # The name of one of `files`.
    stdin: str | None = None
    # Seccomp rules in addition to the jail's own.
    rules: tuple[seccomp.Rule, ...] = ()


class Jail:
    """One confined process. Its `directory` is on the host, out of the program's sight."""

    process: Process

    def __init__(self, directory: Path, cgroups: Cgroups, first_uid: int) -> None:
        self.directory = directory
        self._cgroups = cgroups
        self._first_uid = first_uid

    async def spawn(self, program: Program, prepare: Callable[[], None]) -> None:
        """Start the program from a thread that `prepare` has set up."""
        self.process = await Process.start(
            program.arguments,
            self.directory,
            stdin=Path(program.stdin) if program.stdin else None,
            stdout=program.stdout,
            pass_fds=program.pass_fds,
            prepare=prepare,
        )

    async def start(self, program: Program, network: NetworkNamespace) -> None:
        """Start the program, confined, in a network namespace."""

        def confine() -> None:
            network.enter()
            uid = confinement.enter_new_root(
                self.directory, program.files, program.outputs, self._first_uid
            )
            confinement.drop_privileges(uid, instructions)

        # Compiled out here, because libseccomp cannot be found inside the jail.
        instructions = seccomp.compiled_filter(seccomp.JAIL + program.rules)
        try:
            await self.spawn(program, confine)
        except HostError as error:
            raise VmmError(f"{error} (in its jail, which has no shell for a script)") from error
        with os_errors_as(HostError, "put a VMM in its cgroup"):
            await asyncio.to_thread(self._add_to_cgroup)

    def _add_to_cgroup(self) -> None:
        self._cgroups.add(self.directory.name, self.process.pid)
        # If the host does run out, one sandbox is lost rather than the server.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self.process.pid}/oom_score_adj").write_text("500")

    async def share(self, files: Mapping[str, BindMount]) -> None:
        """Give the running program more files."""
        with os_errors_as(HostError, "give a VMM its files"):
            await in_thread(
                lambda: confinement.add_to_root(self.process.pid, files), dedicated_thread=True
            )

    async def limit(self, limits: Limits) -> None:
        """Set the limits of the program's cgroup."""
        with os_errors_as(HostError, "limit a VMM"):
            await asyncio.to_thread(self._cgroups.limit, self.directory.name, limits)

    def was_killed_for_memory(self) -> bool:
        """Tell whether the host killed it for memory. Only its cgroup knows, until `destroy`."""
        return self._cgroups.has_had_oom_kill(self.directory.name)

    def path(self, name: str) -> Path:
        """Return the path by which the server reaches one of the running program's files."""
        return Path(f"/proc/{self.process.pid}/root/{name}")

    async def write(self, name: str, content: bytes) -> None:
        """Write one of the running program's files."""
        with os_errors_as(HostError, "give a VMM a file"):
            await asyncio.to_thread(self.path(name).write_bytes, content)

    def withdraw_if_device(self, name: str) -> None:
        """Remove a device node that the program has opened. A regular file stays.

        The device's number can later be another sandbox's.
        """
        # A listing gives the file's type, and unlike a stat it never waits for blockd.
        with (
            contextlib.suppress(FileNotFoundError, ProcessLookupError),
            os.scandir(self.path("")) as entries,
        ):
            if any(entry.name == name and not entry.is_file() for entry in entries):
                self.path(name).unlink()

    async def destroy(self) -> None:
        """Kill the program, and remove its cgroup and its directory."""

        def remove() -> None:
            self._cgroups.remove(self.directory.name)
            shutil.rmtree(self.directory, ignore_errors=True)

        if hasattr(self, "process"):
            await self.process.kill()
        await asyncio.to_thread(remove)


class Jailer:
    """The maker of a node's jails, which also finds those of an earlier server."""

    def __init__(self, directory: Path, cgroups: Cgroups, first_uid: int) -> None:
        self._directory = directory
        self._cgroups = cgroups
        self._first_uid = first_uid
        # Without cgroups of their own, VMMs stay in the server's, which may have a limit too.
        self.memory_cgroup = cgroups.memory_group or own_memory_group()
        self._jails: weakref.WeakSet[Jail] = weakref.WeakSet()

    def _jail(self, directory: Path) -> Jail:
        jail = Jail(directory, self._cgroups, self._first_uid)
        self._jails.add(jail)
        return jail

    def processes(self) -> list[Process]:
        """List the jails' processes, of which some may have ended."""
        return [jail.process for jail in self._jails if hasattr(jail, "process")]

    async def create(self) -> Jail:
        """Create an empty jail."""
        jail = self._jail(self._directory / secrets.token_hex(8))
        with os_errors_as(HostError, "make a VMM's directory"):
            await in_thread(
                lambda: jail.directory.mkdir(parents=True), undo=lambda _: jail.directory.rmdir()
            )
        return jail

    async def recover(self) -> list[Jail]:
        """Return the jails whose programs an earlier server left running, and remove the others."""
        jails = {}
        for process in Process.find_under(self._directory):
            jail = jails[process.directory.name] = self._jail(process.directory)
            jail.process = process
            # The earlier server may have suspended it.
            process.signal(signal.SIGCONT)
        known = {path.name for path in self._directory.glob("*")} | self._cgroups.names()
        for name in known - jails.keys():
            await self._jail(self._directory / name).destroy()
        return list(jails.values())
