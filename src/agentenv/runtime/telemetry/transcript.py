"""Transcripts: the steps of each sandbox's life, kept in the catalog of the node that saw them.

A step that changes a sandbox's state is written in the transaction that changes it. Others, such
as commands, are gathered by the `Recorder` and written together, so no client waits for them.
"""

import asyncio
import collections
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from sqlalchemy import Connection, bindparam, delete, func, insert, select

from agentenv.background import Tasks
from agentenv.config import TranscriptSettings
from agentenv.errors import AenvError
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.schema import endings, now, sandboxes, steps
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.tasks import log_failure

# A "finish" is stored apart from its command, and a "gap" is never stored.
Kind = Literal[
    "created", "forked", "restored", "rewound", "snapshot", "paused", "resumed", "graded", "ended",
    "command", "finish", "write", "remove", "move", "connection", "gap",
]  # fmt: skip

RETENTION_MICROSECONDS = 7 * 24 * 3600 * 10**6
_BEGINNINGS = "created", "forked", "restored"
_OUTPUT = "stdout", "stderr"
# What a row and its index take beside its facts.
_ROW_BYTES = 100
_MAX_READ = 100_000
_MAX_PENDING = 20_000
_FLUSH_SECONDS = 1
_PRUNE_SECONDS = 3600

_END = select(func.coalesce(func.max(steps.c.id), 0)).scalar_subquery()
_ADD = insert(steps).values(id=_END + bindparam("size"))
_TRIM = delete(steps).where(steps.c.id < _END - bindparam("limit"))


@dataclass(frozen=True)
class Step:
    """One thing that happened to a sandbox. `facts` has the API's names."""

    kind: Kind
    facts: dict[str, Any] = field(default_factory=dict)
    time: int = field(default_factory=now)

    @classmethod
    def from_snapshot(cls, kind: Kind, named: NamedSnapshot) -> Self:
        """Return the step by which a sandbox takes a snapshot's state, and so also its past."""
        is_named = named.name and named.recipe is None
        handle = replace(named, tag=named.build_id) if is_named else named
        source = [named.sandbox_id, named.created_at] if named.sandbox_id else None
        return cls(kind, {"snapshotID": handle.reference, "source": source})

    @property
    def source(self) -> tuple[str, int] | None:
        """The sandbox whose state this step takes over, and the time of that state."""
        source = self.facts.get("source")
        return (source[0], source[1]) if source else None


class OwnedStep(NamedTuple):
    """A step, with its sandbox and that sandbox's owner."""

    sandbox_id: str
    owner: str
    step: Step


def add_all(db: Connection, new_steps: Iterable[OwnedStep]) -> None:
    """Append steps, as part of a transaction."""
    rows = []
    for sandbox_id, owner, step in new_steps:
        facts = json.dumps(step.facts)
        values = {"sandbox_id": sandbox_id, "owner": owner, "time": step.time, "kind": step.kind}
        rows.append({**values, "facts": facts, "size": _ROW_BYTES + len(facts)})
    if rows:
        db.execute(_ADD, rows)


def add(db: Connection, sandbox_id: str, owner: str, step: Step) -> None:
    """Append one step, as part of a transaction."""
    add_all(db, [OwnedStep(sandbox_id, owner, step)])


def read(
    db: Connection, sandbox_id: str, kinds: Sequence[Kind] = (), limit: int = _MAX_READ
) -> list[Step]:
    """Return a sandbox's latest steps on this node. Only its own key gets the commands' output."""
    query = select(steps).filter_by(sandbox_id=sandbox_id).where(owners.visible(steps.c.owner))
    if kinds:
        query = query.where(steps.c.kind.in_(kinds))
    found = []
    for row in db.execute(query.order_by(steps.c.id.desc()).limit(limit)):
        facts = json.loads(row.facts)
        if row.owner != owners.current.get():
            facts = {name: value for name, value in facts.items() if name not in _OUTPUT}
        found.append(Step(row.kind, facts, row.time))
    return found[::-1]


def _forget_departed(db: Connection) -> None:
    """Delete the old steps of sandboxes that have left for other nodes, and so never end here."""
    is_known = steps.c.sandbox_id.in_(select(sandboxes.c.id).union(select(endings.c.sandbox_id)))
    db.execute(delete(steps).where(steps.c.time < now() - RETENTION_MICROSECONDS, ~is_known))


class Recorder:
    """Gathers a node's steps, and writes them once a second."""

    def __init__(self, database: Database, settings: TranscriptSettings) -> None:
        self.settings = settings
        self._database = database
        self._pending: collections.deque[OwnedStep] = collections.deque(maxlen=_MAX_PENDING)
        self._flushing = asyncio.Lock()
        self._tasks = Tasks()

    def start(self) -> None:
        """Begin to write steps in the background."""
        self._tasks.every(_FLUSH_SECONDS, self.flush, "writing transcripts")
        self._tasks.every(
            _PRUNE_SECONDS, lambda: self._database.run(_forget_departed), "pruning transcripts"
        )

    async def close(self) -> None:
        """Write what is left, and stop."""
        async with self._flushing:
            await self._tasks.cancel()
        await self.flush()

    def add(self, sandbox_id: str, owner: str, step: Step) -> None:
        """Note a step, which is written soon."""
        self._pending.append(OwnedStep(sandbox_id, owner, step))

    async def flush(self) -> None:
        """Write all steps that have been noted. After a failure they wait for the next time."""
        async with self._flushing:
            batch, self._pending = self._pending, collections.deque(maxlen=_MAX_PENDING)
            if batch:
                # A reader that hangs up must not lose the batch.
                await asyncio.shield(self._write(batch))

    async def _write(self, batch: collections.deque[OwnedStep]) -> None:
        def write(db: Connection) -> None:
            add_all(db, batch)
            db.execute(_TRIM, {"limit": self.settings.max_size_mib << 20})

        try:
            await self._database.run(write)
        except AenvError as error:
            log_failure("writing transcripts", error)
            batch.extend(self._pending)
            self._pending = batch

    async def read(
        self, sandbox_id: str, kinds: Sequence[Kind] = (), limit: int = _MAX_READ
    ) -> list[Step]:
        """Return a sandbox's latest steps on this node, with those that were noted just now."""
        await self.flush()
        return await self._database.run(read, sandbox_id, kinds, limit)


def with_finishes(stored: Iterable[Step]) -> list[Step]:
    """Put steps in order, and merge each command's finish into it. It gains the fact `ended`."""
    merged: list[Step] = []
    # A pid can be used again, and is then the latest command's.
    unfinished: dict[int, Step] = {}
    for step in sorted(stored, key=lambda step: step.time):
        if step.kind != "finish":
            merged.append(replace(step, facts=dict(step.facts)))
            if step.kind == "command":
                unfinished[step.facts["pid"]] = merged[-1]
        elif command := unfinished.get(step.facts["pid"]):
            command.facts.update(step.facts)
            # Without a status, only its client has gone.
            if "status" in step.facts:
                command.facts["ended"] = step.time
                del unfinished[step.facts["pid"]]
    return merged


async def assemble(
    read_steps: Callable[[str], Awaitable[list[Step]]],
    sandbox_id: str,
    *,
    until: int | None,
    only_branch: bool,
) -> list[tuple[str, Step]]:
    """Return a sandbox's steps up to a time, after those of the sandboxes that it comes from.

    Each is given with its sandbox's ID. With `only_branch`, all that a rewind has undone is left
    out, and the past of the snapshot that it went to stands there instead.
    """
    parts: list[list[tuple[str, Step]]] = []
    known: dict[str, list[Step]] = {}
    visited: set[tuple[str, int]] = set()
    source: tuple[str, int] | None = sandbox_id, until or 1 << 62
    while source and source not in visited:
        visited.add(source)
        owner_id, end = source
        if owner_id not in known:
            known[owner_id] = with_finishes(await read_steps(owner_id))
        own = [step for step in known[owner_id] if step.time <= end]
        rewinds = [at for at, step in enumerate(own) if step.kind == "rewound"]
        if only_branch and rewinds:
            own = own[rewinds[-1] :]
        elif not own or own[0].kind not in _BEGINNINGS:
            own.insert(0, Step("gap", time=own[0].time if own else min(end, now())))
        parts.append([(owner_id, step) for step in own])
        source = own[0].source
    return [each for part in reversed(parts) for each in part]
