"""What each step of a build does to a guest and to its defaults."""

import contextlib
import errno
import itertools
import posixpath
import re
import stat
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from agentenv.errors import BuildError, GuestError
from agentenv.runtime.booting import make_workdir
from agentenv.runtime.guest import commands, files
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.files import Member
from agentenv.runtime.guest.protocol import Request
from agentenv.runtime.microvm import MicroVm
from agentenv.runtime.scripts import OutputLog, shell_command
from agentenv.storage.snapshots.manifest import USER
from agentenv.templates import copying
from agentenv.templates.steps import COPIES, Step, expand, shell_of

# Where the files of a step's mounts wait. Secrets are in memory, so that no layer has them.
_MOUNTED_FILES, _MOUNTED_SECRETS = "/.aenv-mounts", "/dev/.aenv-secrets"
# E2B expands a step's words in a shell of root's.
_ROOT_VARIABLES = {"HOME": "/root", "USER": "root", "LOGNAME": "root"}
_FIRST_UID = 1000
_ROOT_ENTRIES = {"passwd": b"root:x:0:0:root:/root:/bin/sh\n", "group": b"root:x:0:\n"}


@dataclass(frozen=True)
class Sources:
    """Where a build's steps take files from."""

    uploads: copying.Uploads
    # The files of a stage, by its disk's ID.
    stage_archive: Callable[[str], Awaitable[Path]]
    secrets: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True)
class StepExecutor:
    """The runner of steps in a build's guest."""

    machine: MicroVm
    sources: Sources
    seconds: float
    say: Callable[[str], None]

    async def _word(self, step: Step, number: int) -> str:
        word, variables = step.argument(number), _ROOT_VARIABLES | self.machine.defaults.environment
        return word if step.is_literal else await expand(word, variables)

    async def perform(self, step: Step) -> None:
        """Apply a step to the guest's disk, or to its defaults."""
        if step.is_literal and step.kind in ("RUN", "EXEC"):
            await self._execute(step)
        elif step.kind == "RUN":
            await self._run(
                await shell_command(self.machine, step.argument(0), step.argument(1), self.seconds)
            )
        elif step.kind in COPIES:
            await self._copy(step)
        elif step.kind in ("ENV", "ARG"):
            names = range(0, len(step.arguments), 2)
            new = {step.arguments[at]: await self._word(step, at + 1) for at in names}
            self._set(environment=self.machine.defaults.environment | new)
        elif step.kind == "WORKDIR":
            path = await self._absolute(await self._word(step, 0))
            self._set(workdir=posixpath.normpath(path))
            await make_workdir(self.machine)
        elif step.kind == "USER":
            user = await self._word(step, 0)
            if not step.is_literal:
                await ensure_user(self.machine.envd, user)
            await files.stat(self.machine.envd, user, "/")  # It refuses an unknown user or group.
            self._set(user=user)

    async def _execute(self, step: Step) -> None:
        """Run a Dockerfile's RUN, with its mounts. After a failure the guest is thrown away."""
        envd, defaults = self.machine.envd, self.machine.defaults
        spec = await shell_command(self.machine, "", seconds=self.seconds)
        arguments = step.arguments if step.kind == "EXEC" else shell_of(defaults) + step.arguments
        variables = {**dict(step.variables), **spec.environment}
        if defaults.workdir != "~":
            await make_workdir(self.machine)
        mounted: list[tuple[str, list[str]]] = []
        for number, mount in enumerate(step.mounts):
            source = await self._mount_source(mount, number, variables)
            if source is not None:
                target = posixpath.normpath(await self._absolute(mount.argument(1)))
                mounted.append((target, await _make_mount_point(envd, source, target)))
                is_writable = not source or mount.argument(2) == "rw"
                await envd.call(Request.BIND, source, target, not is_writable)
        await self._run(replace(spec, arguments=arguments, environment=variables))
        for target, made in reversed(mounted):
            await envd.call(Request.UNBIND, target, made)
        for directory in (_MOUNTED_FILES, _MOUNTED_SECRETS) if mounted else ():
            await files.remove(envd, "root", directory)

    async def _mount_source(
        self, mount: Step, number: int, variables: dict[str, str]
    ) -> str | None:
        """Put a mount's files in the guest, and return their path: "" for a tmpfs, None for none.

        A secret that is wanted as a variable is added to `variables`.
        """
        if mount.kind == "MOUNT_TMPFS":
            return ""
        if mount.kind != "MOUNT_SECRET":
            path = f"{_MOUNTED_FILES}/{number}"
            await self._copy_files(
                mount, copying.CopyOptions(path, None, None), mount.arguments[3:]
            )
            return path
        secret_id, target, owner, mode, variable, is_required = mount.arguments
        secret = self.sources.secrets.get(secret_id)
        if secret is None and is_required:
            raise BuildError(f"it needs the secret {secret_id[:100]!r}; give it with --secret")
        if secret is not None and variable:
            variables[variable] = secret.decode(errors="replace")
        if secret is None or not target:
            return None
        member = Member(f"{_MOUNTED_SECRETS}/{number}", stat.S_IFREG | int(mode or "400", 8), 0)
        await files.put(self.machine.envd, owner, member, secret)
        return member.path

    async def _copy(self, step: Step) -> None:
        owner = await self._word(step, 2)
        if not step.is_literal:
            owner = owner or self.machine.defaults.user
        elif owner.isdecimal():
            owner = f"{owner}:{owner}"
        mode = int(step.argument(3), 8) if step.argument(3) else None
        destination = await self._absolute(await self._word(step, 1))
        how = copying.CopyOptions(destination, owner or None, mode)
        if step.kind == "WRITE":
            await self._write(step.argument(0), step.argument(4), how)
        else:
            await self._copy_files(step, how, step.arguments[4:])

    async def _copy_files(self, step: Step, how: copying.CopyOptions, paths: Sequence[str]) -> None:
        """Copy a step's upload, or these paths of the stage that it names."""
        envd, uploads = self.machine.envd, self.sources.uploads
        if step.kind in ("COPY_FROM", "MOUNT_FROM"):
            stage = await self.sources.stage_archive(step.files_key or "")
            await copying.copy(envd, stage, uploads.limit, how, paths)
        elif archive := uploads.find(step.files_key or ""):
            await copying.copy(envd, archive, uploads.limit, how)
        else:
            raise BuildError("its files have not been uploaded")

    async def _write(self, name: str, text: str, how: copying.CopyOptions) -> None:
        envd = self.machine.envd
        path = how.destination
        path = posixpath.join(path, name) if await copying.is_directory(envd, path) else path
        mode = stat.S_IFREG | (0o644 if how.mode is None else how.mode)
        member = files.Member(path, mode, int(time.time()))
        await files.put(envd, how.owner or "0:0", member, text.encode())

    def _set(self, **changes: object) -> None:
        self.machine.defaults = self.machine.defaults.model_copy(update=changes)

    async def _absolute(self, path: str) -> str:
        defaults = self.machine.defaults
        path = path if path.startswith("~") else posixpath.join(defaults.workdir, path)
        if path.partition("/")[0] == "~":
            return await files.home_of(self.machine.envd, defaults.user) + path[1:]
        return posixpath.join("/", path)

    async def _run(self, spec: commands.CommandSpec) -> None:
        # An image may name a directory that it lacks, and envd would then run this in "/".
        if self.machine.defaults.workdir != "~":
            await make_workdir(self.machine)
        output_log = OutputLog(self.say)
        async with commands.start(self.machine.envd, spec) as stream:
            status = await output_log.follow(stream)
            if status.wait_status:
                raise BuildError(output_log.explain(f"it failed with {status}"))


async def _make_mount_point(envd: EnvdClient, source: str, target: str) -> list[str]:
    """Make a file or a directory to mount `source` on, and list what was made, deepest first."""
    missing = []
    for path in (target, *map(str, Path(target).parents)):
        try:
            await files.stat(envd, "root", path)
            break
        except GuestError as error:
            if error.code != errno.ENOENT:
                raise
            missing.append(path)
    if missing:
        is_directory = not source or await copying.is_directory(envd, source)
        mode = stat.S_IFDIR | 0o755 if is_directory else stat.S_IFREG | 0o644
        await files.put(envd, "root", Member(target, mode, 0))
    return missing


async def _append_to_etc(envd: EnvdClient, name: str, content: bytes | None, line: str) -> None:
    """Add a line to a file in /etc, whose present `content` is None if it is missing."""
    path, owner, mode = f"/etc/{name}", "root", 0o100644
    if content is not None:
        entry = await files.stat(envd, "root", path)
        owner, mode = f"{entry.owner}:{entry.group}", entry.target_mode
    lines = (content or _ROOT_ENTRIES.get(name, b"")).splitlines()
    await files.put(envd, owner, Member(path, mode, 0), b"\n".join([*lines, line.encode(), b""]))


async def ensure_user(envd: EnvdClient, user: str) -> None:
    """Add an account with a home, unless it exists. The image needs no program for that.

    E2B's own user also gets sudo without a password, for wherever sudo is or will be.
    """
    name = user.partition(":")[0]
    if name.isdecimal() or name == "root":
        return
    if not re.fullmatch(r"[A-Za-z_][\w.-]{0,31}", name, re.ASCII):
        raise BuildError(f"{user[:100]!r} is not a user's name")
    found = {
        each: await files.read_small(envd, f"/etc/{each}") for each in (*_ROOT_ENTRIES, "shadow")
    }
    users, groups = (
        dict(re.findall(rb"^([^:\n]+):[^:\n]*:(\d+)", found[each] or b"", re.MULTILINE))
        for each in _ROOT_ENTRIES
    )
    if name.encode() not in users:
        taken = set(map(int, (*users.values(), *groups.values())))
        uid = next(each for each in itertools.count(_FIRST_UID) if each not in taken)
        gid = int(groups.get(name.encode(), uid))
        shell = "/bin/sh"
        with contextlib.suppress(GuestError):
            shell = (await files.stat(envd, "root", "/bin/bash")).path
        await _append_to_etc(
            envd, "passwd", found["passwd"], f"{name}:x:{uid}:{gid}::/home/{name}:{shell}"
        )
        if name.encode() not in groups:
            await _append_to_etc(envd, "group", found["group"], f"{name}:x:{gid}:")
        if found["shadow"] is not None:
            await _append_to_etc(envd, "shadow", found["shadow"], f"{name}:!:::::::")
        await files.put(envd, "root", Member("/home", 0o40755, 0))
        await files.put(envd, name, Member(f"/home/{name}", 0o40755, 0))
    if name == USER:
        rule = f"{name} ALL=(ALL:ALL) NOPASSWD: ALL\n".encode()
        await files.put(envd, "root", Member(f"/etc/sudoers.d/{name}", 0o100440, 0), rule)
