"""Grades a rollout in a clean sandbox, which gets only the changes that the client has included."""

import asyncio
import contextlib
import itertools
import stat
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

from agentenv.errors import GuestBroken, GuestError, GuestStopped, ImageError, NotRunning
from agentenv.runtime import fair_commands
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending, Fault, Reason
from agentenv.runtime.fair_commands import NOT_RUN, FairCommand, RunResult
from agentenv.runtime.guest import commands, files
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.commands import CommandSpec
from agentenv.runtime.guest.files import Member
from agentenv.runtime.records import Ingress, Sandbox, SandboxOptions
from agentenv.runtime.service import SandboxService
from agentenv.runtime.telemetry.transcript import Step
from agentenv.storage.snapshots.manifest import DEFAULT_PATH, Manifest
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.tasks import gather_all, logging_failure, shield
from agentenv.templates.ext4.selecting import Carried, Entry
from agentenv.templates.resolver import ShapeRequest, TemplateResolver
from agentenv.training.disks import DiskReader

# The key in a grader's metadata, whose value is its rollout's ID.
GRADER_OF = "agentenv-grader-of"

_GRADED = Ending(Reason.KILLED, Fault.WORKLOAD, "it was a grader, and its work is over")
# A grader lives this much longer than its command may, for the case that its server dies.
_SPARE_SECONDS = 900
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class GradeRequest:
    """What to carry into a clean sandbox of the snapshot `start`, and what to run there."""

    start: str
    command: FairCommand
    include: Sequence[str]
    files: Mapping[str, bytes]


@dataclass(frozen=True)
class Grade:
    """How the command ended, and what the rollout had changed. Without a grader, it never ran."""

    result: RunResult
    changes: Carried = field(default_factory=Carried)
    grader_id: str | None = None


class _Unreadable(Exception):
    """The rollout has left nothing that can be graded. That is a result, and no error."""


async def _contents(entries: Sequence[Entry], spool: BinaryIO) -> AsyncIterator[Member | bytes]:
    for entry in entries:
        yield Member(entry.path, entry.mode, entry.modified, entry.target)
        for at in range(0, entry.size, _CHUNK_BYTES):
            yield await asyncio.to_thread(spool.read, min(_CHUNK_BYTES, entry.size - at))


async def _apply(envd: EnvdClient, changes: Carried, spool: BinaryIO) -> None:
    """Make a rollout's changes in a guest whose programs are still the start's."""
    # envd leaves a directory that exists as it is. This comes first, while chmod is untouched.
    for entry in changes.adjusted:
        for arguments in (["chown", entry.owner], ["chmod", f"{stat.S_IMODE(entry.mode):05o}"]):
            spec = CommandSpec([*arguments, entry.path], {"PATH": DEFAULT_PATH}, "root", "/")
            status, output = await commands.run(envd, spec)
            if status.wait_status:
                raise _Unreadable(f"{entry.path} cannot be changed: {output[-200:]!r}")
    for path in changes.removed:
        await files.remove(envd, "root", path)
    spool.seek(0)
    for owner, entries in itertools.groupby(changes.entries, lambda entry: entry.owner):
        await files.unpack(envd, owner, _contents(list(entries), spool))


async def _own_files(contents: Mapping[str, bytes]) -> AsyncIterator[Member | bytes]:
    for path, content in contents.items():
        mode = 0o755 if content.startswith(b"#!") else 0o644
        yield Member(path, stat.S_IFREG | mode, int(time.time()))
        yield content


class Grading:
    """The service that grades rollouts."""

    def __init__(
        self,
        runtime: RuntimeContext,
        sandboxes: SandboxService,
        templates: TemplateResolver,
        disks: DiskReader,
    ) -> None:
        self._runtime = runtime
        self._sandboxes = sandboxes
        self._templates = templates
        self._disks = disks

    async def remove_strays(self) -> None:
        """End the graders that an earlier server has left, for which nobody waits any more."""
        for instance in self._sandboxes.instances.live():
            if GRADER_OF in instance.sandbox.spec.metadata:
                await self._end(instance.id)

    async def grade(self, sandbox_id: str, request: GradeRequest) -> Grade:
        """Grade a live or a paused sandbox. Whatever its workload has done, there is a result."""
        try:
            rollout = await self._sandboxes.get(sandbox_id)
            grade = await self._grade(rollout, request)
        except _Unreadable as error:
            grade = Grade(RunResult(NOT_RUN, error=f"its changes cannot be graded: {error}"))
        except NotRunning as error:
            return Grade(await fair_commands.result_after_end(self._sandboxes, sandbox_id, error))
        facts: dict[str, Any] = {"exitCode": grade.result.exit_code}
        facts |= {"graderID": grade.grader_id} if grade.grader_id else {}
        facts |= {"message": grade.result.error} if grade.result.error else {}
        self._runtime.recorder.add(sandbox_id, rollout.spec.owner, Step("graded", facts))
        return grade

    async def _grade(self, rollout: Sandbox, request: GradeRequest) -> Grade:
        async with contextlib.AsyncExitStack() as stack:
            named, start = await stack.enter_async_context(self._start_of(rollout, request.start))
            spool = stack.enter_context(self._disks.scratch_file())
            # It starts while the changes are read, and is ended even if this task is cancelled.
            starting = asyncio.create_task(self._start_grader(rollout, named, start, request))
            stack.push_async_callback(lambda: shield(asyncio.create_task(self._clean_up(starting))))
            changes, paths = await self._read_changes(rollout, named, start, request, spool)
            grader_id = (await asyncio.shield(starting)).id

            instance = await self._sandboxes.instance(grader_id)
            envd, command = instance.machine.envd, request.command
            with instance.serving_request():
                await self._sandboxes.wake(instance)
                if paths:
                    # These come first, so that a failure to write them is not the rollout's.
                    contents = _own_files(dict(zip(paths, request.files.values(), strict=True)))
                    await files.unpack(envd, command.user or start.defaults.user, contents)
                try:
                    await _apply(envd, changes, spool)
                except GuestError as error:
                    raise _Unreadable(error) from error
            await self._sandboxes.set_timeout(grader_id, round(command.seconds) + _SPARE_SECONDS)
            result = await fair_commands.run(self._sandboxes, grader_id, command)
            return Grade(result, changes, grader_id)

    @contextlib.asynccontextmanager
    async def _start_of(
        self, rollout: Sandbox, reference: str
    ) -> AsyncIterator[tuple[NamedSnapshot, Manifest]]:
        """Yield the snapshot to grade in. A template is taken in the rollout's size."""
        with contextlib.ExitStack() as refs:
            named, manifest = await self._templates.hold(reference, refs)
        spec, shape = rollout.spec, ShapeRequest()
        if named.recipe:
            is_grown = spec.disk_mib > manifest.root_size >> 20
            shape = ShapeRequest(spec.vcpus, spec.memory_mib, spec.disk_mib if is_grown else None)
        async with self._templates.resolve(reference, shape) as resolved:
            yield resolved

    async def _start_grader(
        self, rollout: Sandbox, named: NamedSnapshot, start: Manifest, request: GradeRequest
    ) -> Sandbox:
        """Start a sandbox with the rollout's variables and network policy, but no volume."""
        inherited = start.inheritance.environment if start.inheritance and not named.recipe else {}
        spec = replace(
            rollout.spec.with_more({GRADER_OF: rollout.id}, {}),
            template_id=named.template_id,
            alias=named.name,
            environment=inherited | rollout.spec.environment,
            on_timeout="kill",
            vcpus=start.size.vcpus,
            memory_mib=start.size.memory_mib,
            disk_mib=start.root_size >> 20,
            options=SandboxOptions(
                policy=rollout.spec.options.policy,
                ingress=Ingress(is_public=False),
                retention_seconds=_SPARE_SECONDS,
                extension=rollout.spec.options.extension,
            ),
        )
        seconds = round(request.command.seconds) + 4 * _SPARE_SECONDS
        return await self._sandboxes.create(named, start.id, spec, seconds)

    async def _read_changes(
        self,
        rollout: Sandbox,
        named: NamedSnapshot,
        start: Manifest,
        request: GradeRequest,
        spool: BinaryIO,
    ) -> tuple[Carried, list[str]]:
        """Return what to carry over, and the real paths of the client's own files."""
        with contextlib.ExitStack() as stack:
            job = {"kind": "carry", "include": request.include, "files": list(request.files)}
            job["directory"] = request.command.directory or start.defaults.workdir
            job["user"] = request.command.user or start.defaults.user
            disks: dict[str, str] = {}
            fds = {"output": spool.fileno()}

            async def read_start() -> None:
                # One that has been booted again is synced, as a template is.
                is_template = bool(named.recipe) or start.id != named.snapshot_id
                disk = await self._disks.of_snapshot(start, is_template=is_template)
                disks["old"] = stack.enter_context(disk).id
                fds["index"] = stack.enter_context(await self._disks.index(disk.id)).fileno()

            async def read_rollout() -> None:
                try:
                    disks["new"] = stack.enter_context(await self._disks.of_sandbox(rollout.id)).id
                except (GuestError, GuestBroken, GuestStopped) as error:
                    raise _Unreadable(error) from error

            await gather_all(read_start(), read_rollout())
            try:
                answer = await self._disks.compare(disks["old"], disks["new"], job, **fds)
            except ImageError as error:
                raise _Unreadable(error) from error
        changes = Carried(**answer["carried"])
        changes.adjusted = [Entry(*each) for each in changes.adjusted]
        changes.entries = [Entry(*each) for each in changes.entries]
        return changes, answer["files"]

    async def _clean_up(self, starting: asyncio.Task[Sandbox]) -> None:
        await asyncio.wait([starting])
        if not starting.exception():
            await self._end(starting.result().id)

    async def _end(self, grader_id: str) -> None:
        # It may have ended itself. Whatever else goes wrong, its timeout ends it.
        with logging_failure("ending a grader"), contextlib.suppress(NotRunning):
            await self._sandboxes.kill(grader_id, _GRADED)
