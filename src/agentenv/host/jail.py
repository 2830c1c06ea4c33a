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
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentenv.errors import HostError, VmmError
from agentenv.host import confinement, probes, seccomp
from agentenv.host.cgroups import Cgroups, Limits, own_memory_group
from agentenv.host.confinement import BindMount
from agentenv.host.namespaces import NetworkNamespace
from agentenv.host.processes import Process
from agentenv.tasks import in_thread


def runtime_of(binary: Path) -> dict[str, BindMount]:
    """A program and the directories of its libraries, under the names that it will look for."""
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
    """It runs in its jail's root, so its arguments name files as `files` and `outputs` do."""

    arguments: Sequence[str]
    files: Mapping[str, BindMount]
    # Empty files that it can write but not replace.
    outputs: Sequence[str] = ()
    pass_fds: Sequence[int] = ()
    stdout: int | None = None
    # One of `files`.
    stdin: str | None = None
    # Beside the jail's own.
    rules: tuple[seccomp.Rule, ...] = ()


@contextlib.contextmanager
def _translating(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(f"cannot {action}: {error}") from error


class Jail:
    """`directory` is on the host, out of the program's sight."""

    process: Process

    def __init__(self, directory: Path, cgroups: Cgroups, first_uid: int) -> None:
        self.directory = directory
        self._cgroups = cgroups
        self._first_uid = first_uid

    async def spawn(self, program: Program, prepare: Callable[[], None]) -> None:
        self.process = await Process.start(
            program.arguments,
            self.directory,
            stdin=Path(program.stdin) if program.stdin else None,
            stdout=program.stdout,
            pass_fds=program.pass_fds,
            prepare=prepare,
        )

    async def start(self, program: Program, network: NetworkNamespace) -> None:
        def confine() -> None:
            network.enter()
            uid = confinement.enter_new_root(
                self.directory, program.files, program.outputs, self._first_uid
            )
            confinement.drop_privileges(uid, instructions)

        # While its library can still be found.
        instructions = seccomp.compiled_filter(seccomp.JAIL + program.rules)
        try:
            await self.spawn(program, confine)
        except HostError as error:
            raise VmmError(f"{error} (in its jail, which has no shell for a script)") from error
        with _translating("put a VMM in its cgroup"):
            await asyncio.to_thread(self._enrol)

    def _enrol(self) -> None:
        self._cgroups.add(self.directory.name, self.process.pid)
        # If the host does run out, one sandbox is lost rather than the server.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self.process.pid}/oom_score_adj").write_text("500")

    async def share(self, files: Mapping[str, BindMount]) -> None:
        with _translating("give a VMM its files"):
            await in_thread(
                lambda: confinement.add_to_root(self.process.pid, files), dedicated_thread=True
            )

    async def limit(self, limits: Limits) -> None:
        with _translating("limit a VMM"):
            await asyncio.to_thread(self._cgroups.limit, self.directory.name, limits)

    def was_killed_for_memory(self) -> bool:
        """Known only where there are cgroups, and only until `destroy`."""
        return self._cgroups.has_had_oom_kill(self.directory.name)

    def path(self, name: str) -> Path:
        """Where the server reaches one of the program's files."""
        return Path(f"/proc/{self.process.pid}/root/{name}")

    async def write(self, name: str, content: bytes) -> None:
        with _translating("give a VMM a file"):
            await asyncio.to_thread(self.path(name).write_bytes, content)

    def withdraw_if_device(self, name: str) -> None:
        """Once the program has opened it. A device's number can later be another sandbox's."""
        # The listing tells, and unlike a look at the file it cannot wait for blockd.
        with (
            contextlib.suppress(FileNotFoundError, ProcessLookupError),
            os.scandir(self.path("")) as entries,
        ):
            if any(each.name == name and not each.is_file() for each in entries):
                self.path(name).unlink()

    async def destroy(self) -> None:
        def remove() -> None:
            self._cgroups.remove(self.directory.name)
            shutil.rmtree(self.directory, ignore_errors=True)

        if hasattr(self, "process"):
            await self.process.kill()
        await asyncio.to_thread(remove)


class Jailer:
    def __init__(self, directory: Path, cgroups: Cgroups, first_uid: int) -> None:
        self._directory = directory
        self._cgroups = cgroups
        self._first_uid = first_uid
        # With none of their own, VMMs stay in the server's, which a batch system may have limited.
        self.memory_cgroup = cgroups.memory_group or own_memory_group()
        self._jails: weakref.WeakSet[Jail] = weakref.WeakSet()

    def _jail(self, directory: Path) -> Jail:
        self._jails.add(jail := Jail(directory, self._cgroups, self._first_uid))
        return jail

    def processes(self) -> list[Process]:
        """Some may have ended."""
        return [jail.process for jail in self._jails if hasattr(jail, "process")]

    async def create(self) -> Jail:
        jail = self._jail(self._directory / secrets.token_hex(8))
        with _translating("make a VMM's directory"):
            await in_thread(
                lambda: jail.directory.mkdir(parents=True), undo=lambda _: jail.directory.rmdir()
            )
        return jail

    async def recover(self) -> list[Jail]:
        """Those whose programs an earlier server left running. The others are removed."""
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
