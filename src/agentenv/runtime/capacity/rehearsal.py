"""Learns what a key's sandboxes do first, and does that ahead of need in guests that nobody has.

A *rehearsal* runs earlier sandboxes' first commands in a guest that has no network and no volumes,
and whose state is then thrown away. It serves twice. It makes an emulator translate the commands'
code. And it shows which files they open, so that a template can be *preloaded*: given an unnamed
child that differs from it only by having those files in its cache.
"""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Sequence, Sized
from dataclasses import replace

from agentenv import wire
from agentenv.errors import GuestError, GuestUnreachable, TooLarge
from agentenv.runtime.booting import running_vm, while_vm_runs
from agentenv.runtime.checkpoint import checkpoint_and_close
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest import commands
from agentenv.runtime.guest.client import Channel, EnvdClient
from agentenv.runtime.guest.commands import CommandSpec
from agentenv.runtime.guest.protocol import Flush, Frame, Request
from agentenv.runtime.microvm import MicroVm
from agentenv.storage.snapshots.manifest import Manifest
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.tasks import cancel

# A snapshot is in demand once a key has started this many sandboxes from it.
IN_DEMAND_AFTER_CREATES = 3

# The newest sandboxes may have run nothing yet, so more are remembered than are rehearsed.
_REMEMBERED_SANDBOXES, _REHEARSED_SANDBOXES = 16, 2
_COMMAND_SECONDS, _REHEARSAL_SECONDS = 5, 10
# On a crowded host, a command that goes on opening new files may need this long.
_LESSON_SECONDS = 40
_WORK_SECONDS = 120
_MAX_PATH_BYTES = 1 << 20
# Preloaded files take at most this share of a guest's memory, in at most this many layers.
_MEMORY_SHARE = 0.125
_MAX_PRELOADS = 4
# Fewer new files than this are not worth another snapshot.
_MIN_NEW_FILES = 4
# The time between two lessons is doubled each time.
_FIRST_REST_SECONDS = 2


class History:
    """One key's recent use of one snapshot."""

    def __init__(self, source: Manifest, *, is_template: bool) -> None:
        self.source = source
        self.is_template = is_template
        # What sandboxes start from: the source, or its preloaded child.
        self.start = source
        self.used_at = time.monotonic()
        self._creates = 0
        self._sandboxes: collections.deque[list[CommandSpec]]
        self._sandboxes = collections.deque(maxlen=_REMEMBERED_SANDBOXES)
        self._ref: SnapshotRef | None = None
        self._rehearsed: set[tuple[str, ...]] = set()
        self._paths: set[str] = set()
        self._room = int(source.size.memory_bytes * _MEMORY_SHARE)
        self._preloads = 0
        self._rest_seconds = _FIRST_REST_SECONDS
        self._rest_until = 0.0

    def follow(self, envd: EnvdClient) -> None:
        """Count a new sandbox, and remember the first commands that it will run."""
        self.used_at = time.monotonic()
        self._creates += 1
        envd.first_commands = []
        self._sandboxes.append(envd.first_commands)

    @property
    def commands(self) -> list[CommandSpec]:
        """Recent sandboxes' first commands, each once, the latest sandbox's first."""
        latest = list(filter(None, reversed(self._sandboxes)))[:_REHEARSED_SANDBOXES]
        specs = (spec for each in latest for spec in each if not spec.terminal)
        return list({tuple(spec.arguments): spec for spec in specs}.values())

    @property
    def has_lesson(self) -> bool:
        """Whether `preload` may find something new."""
        is_due = self._creates >= IN_DEMAND_AFTER_CREATES and time.monotonic() >= self._rest_until
        if not (self.is_template and is_due and self._preloads < _MAX_PRELOADS):
            return False
        return any(tuple(spec.arguments) not in self._rehearsed for spec in self.commands)

    async def preload(self, runtime: RuntimeContext) -> None:
        """Rehearse the commands, and make `start` a snapshot whose cache has their files."""
        specs = self.commands
        self._rehearsed = {tuple(spec.arguments) for spec in specs}
        self._rest_until = time.monotonic() + self._rest_seconds
        self._rest_seconds *= 2
        async with running_vm(runtime, self.start.id, is_isolated=True) as scratch:
            opened = await while_vm_runs(scratch, _files_opened(scratch, specs), _WORK_SECONDS)
        paths = [path for path in opened if path not in self._paths]
        if len(paths) < _MIN_NEW_FILES:
            return
        async with running_vm(runtime, self.start.id, is_isolated=True) as machine:
            taken = await while_vm_runs(machine, _cache(machine, paths, self._room), _WORK_SECONDS)
            child = await checkpoint_and_close(runtime, machine, is_template=True)
        with child:
            # No sandbox may depend on a layer that a crash could lose.
            await runtime.store.wait_until_durable(child.id)
            manifest = await runtime.store.manifest(child.id)
            self.close()
            self.start, self._ref = manifest, child.clone()
        self._paths.update(paths)
        self._room -= taken
        self._preloads += 1

    def close(self) -> None:
        """Let the preloaded snapshot be deleted, once no sandbox needs it."""
        if self._ref:
            self._ref.release()


async def rehearse(machine: MicroVm, specs: Sequence[CommandSpec]) -> None:
    """Run commands for a short while each, whatever becomes of them."""
    deadline = time.monotonic() + _REHEARSAL_SECONDS
    for spec in specs:
        milliseconds = round(1000 * min(_COMMAND_SECONDS, deadline - time.monotonic()))
        if milliseconds <= 0:
            return
        await _run(machine, spec, milliseconds)


async def _run(machine: MicroVm, spec: CommandSpec, milliseconds: int) -> None:
    with contextlib.suppress(GuestError, TooLarge):
        brief = replace(spec, timeout_ms=milliseconds, with_input=False, tag="")
        await commands.run(machine.envd, brief)


async def _files_opened(machine: MicroVm, specs: Sequence[CommandSpec]) -> list[str]:
    """Run each command until it ends or stops opening new files, and list what was opened."""
    deadline = time.monotonic() + _LESSON_SECONDS
    async with _recording_opens(machine.envd) as paths:
        for spec in specs:
            milliseconds = round(1000 * (deadline - time.monotonic()))
            if milliseconds <= 0:
                break
            running = asyncio.create_task(_run(machine, spec, milliseconds))
            try:
                await _wait_while_growing(running, paths)
            finally:
                await cancel(running)
    return list(paths)


async def _wait_while_growing(running: asyncio.Task[None], paths: Sized) -> None:
    """Wait for a command to end, but only for as long as it adds to `paths`."""
    while True:
        count = len(paths)
        await asyncio.wait([running], timeout=_COMMAND_SECONDS)
        if running.done():
            running.result()
            return
        if len(paths) == count:
            return


@contextlib.asynccontextmanager
async def _recording_opens(envd: EnvdClient) -> AsyncIterator[dict[str, None]]:
    """Yield the paths that the guest opens, in order. They are complete once the body has ended."""
    paths: dict[str, None] = {}
    async with envd.open(Request.RECORD_OPENS) as channel:
        await channel.answer()
        receiving = asyncio.create_task(_receive_paths(channel, paths))
        try:
            yield paths
            await channel.send(wire.OK)
            await receiving
        finally:
            await cancel(receiving)


async def _receive_paths(channel: Channel, paths: dict[str, None]) -> None:
    size = 0
    while True:
        kind, payload = await channel.receive(seconds=None)
        if kind != Frame.DATA:
            return
        fields = wire.Fields(payload)
        while fields and size < _MAX_PATH_BYTES:
            path = fields.text()
            size += 0 if path in paths else len(path) + 8
            paths[path] = None


async def _cache(machine: MicroVm, paths: list[str], room: int) -> int:
    """Have a guest read files into its cache, and return how many bytes that took."""
    async with machine.envd.open(Request.PRELOAD, room, paths) as channel:
        taken = (await channel.answer()).number()
    if not 0 <= taken <= room:
        raise GuestUnreachable("envd has preloaded more than it was asked to")
    await machine.envd.call(Request.FLUSH, Flush.SYNC_AND_SCRUB)
    return taken
