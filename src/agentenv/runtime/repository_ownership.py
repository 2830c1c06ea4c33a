"""Offers paused sandboxes to every node, and takes one back before it is changed.

A sandbox's history in the repository is a list of turns. To take it, a node writes the next turn
and then lists them. It has won if it sees no rival, and otherwise withdraws its own.
"""

import asyncio
import contextlib
import random
import re
import weakref
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Connection, Row, bindparam, delete, exists, insert, or_, select

from agentenv.background import RetryQueue, Tasks
from agentenv.errors import Conflict, NotFound, NotRunning, RepositoryUnreachable
from agentenv.runtime import records
from agentenv.runtime.ownership import ForkTarget
from agentenv.runtime.records import Sandbox, State, VmBinding
from agentenv.runtime.telemetry import journal
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.schema import endings, now, offers, sandboxes, volumes
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit, NodeDocument, OwnershipRecord
from agentenv.storage.snapshots.records import is_lost
from agentenv.storage.sync.transfer import SnapshotTransfer
from agentenv.tasks import KeyedExecutor, map_bounded

SANDBOX_JSON = TypeAdapter(Sandbox)

_ID = re.compile("[0-9a-f]{20}")
_ATTEMPTS = 6
_BATCH = 1000
_AT_ONCE = 8
_CHECK_SECONDS = 2
_TIDY_SECONDS = 3600


class Offer(StrEnum):
    # It may or may not have arrived.
    SENT = "sent"
    OPEN = "open"
    # It is this node's alone, and earlier turns are still to be deleted.
    TAKEN = "taken"
    HELD = "held"


class _Contested(NotRunning):
    """Another node's claim is the latest turn, and may yet be withdrawn."""


_OURS = Offer.TAKEN, Offer.HELD
_OFFER = select(offers).filter_by(sandbox_id=bindparam("key"))
_IS_KNOWN = select(
    exists().where(sandboxes.c.id == bindparam("key"))
    | exists().where(endings.c.sandbox_id == bindparam("key"))
)


def _offer(db: Connection, sandbox_id: str) -> Row[Any] | None:
    return db.execute(_OFFER, {"key": sandbox_id}).first()


def is_open(db: Connection, sandbox_id: str) -> bool:
    return bool((offer := _offer(db, sandbox_id)) and offer.state == Offer.OPEN)


def _set(db: Connection, sandbox_id: str, state: Offer | None, generation: int = 0) -> None:
    db.execute(delete(offers).filter_by(sandbox_id=sandbox_id))
    if state:
        values = {"sandbox_id": sandbox_id, "state": state, "generation": generation}
        db.execute(insert(offers), values)


def _find(db: Connection, sandbox_id: str) -> Sandbox | None:
    with contextlib.suppress(NotRunning):
        return records.get(db, sandbox_id)
    return None


def _give_up(db: Connection, sandbox_id: str) -> None:
    _set(db, sandbox_id, None)
    if db.execute(delete(sandboxes).filter_by(id=sandbox_id)).rowcount:
        journal.note(db, sandbox_id, "taken by another node")


class RepositoryOwnership:
    def __init__(self, exchange: SnapshotTransfer, operations: KeyedExecutor) -> None:
        self._transfer, self._operations = exchange, operations
        self._store, self._database = exchange.store, exchange.store.database
        self._repository, self._member = exchange.repository, exchange.member
        self.backlog = RetryQueue("publishing sandbox", self._due, self._publish)
        self.clearing = RetryQueue("clearing up after sandbox", self._uncleared, self._clear_up)
        self._tasks = Tasks()
        # Taken inside an operation, or outside any.
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def start(self) -> None:
        self._tasks.supervise(self.backlog.run, "publishing paused sandboxes")
        self._tasks.supervise(self.clearing.run, "deleting old ownership records")
        self._tasks.every(_TIDY_SECONDS, self.tidy, "forgetting sandboxes of other nodes")

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def publish(self, sandbox_id: str) -> None:
        await self.backlog.finish(sandbox_id)

    def require_lease(self) -> None:
        return None

    def claim(self, sandbox: Sandbox, needs: dict[Quota, int]) -> AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def targets_for_forks(self, parent: Sandbox, count: int) -> list[ForkTarget]:
        return []

    def _lock(self, sandbox_id: str) -> asyncio.Lock:
        return self._locks.setdefault(sandbox_id, asyncio.Lock())

    async def publish_all(self) -> None:
        """For when operations are over."""
        self._operations = KeyedExecutor()
        await map_bounded(self._clear_up, await self._uncleared(), _AT_ONCE)
        while due := await self._due(is_urgent=True):
            await map_bounded(self._publish, due, _AT_ONCE)

    async def _due(self, *, is_urgent: bool = False) -> list[str]:
        delay = 0 if is_urgent else self._store.settings.publish_delay_secs * 10**6
        is_offered = exists().where(
            offers.c.sandbox_id == sandboxes.c.id, offers.c.state == Offer.OPEN
        )
        query = select(sandboxes.c.id).filter_by(state=State.PAUSED).limit(_BATCH)
        query = query.where(
            sandboxes.c.ends_at <= now() - delay, ~is_offered, ~is_lost(sandboxes.c.head)
        )
        return await self._database.run(lambda db: list(db.scalars(query)))

    async def _uncleared(self) -> list[str]:
        has_ended = ~exists().where(sandboxes.c.id == offers.c.sandbox_id)
        wanted = or_(offers.c.state == Offer.TAKEN, (offers.c.state == Offer.HELD) & has_ended)
        query = select(offers.c.sandbox_id).where(wanted).limit(_BATCH)
        return await self._database.run(lambda db: list(db.scalars(query)))

    async def is_published(self, sandbox_id: str) -> bool:
        return await self._database.run(is_open, sandbox_id)

    async def unpublished(self) -> list[str]:
        """Some of them."""
        return await self._due(is_urgent=True)

    async def _turns(self, sandbox_id: str) -> list[OwnershipRecord]:
        await self._member.ready()
        keys = await self._repository.keys(f"{documents.SANDBOXES}{sandbox_id}/")
        return [turn for key in keys if (turn := OwnershipRecord.of(key))]

    async def _delete_turns(self, sandbox_id: str, before: int) -> None:
        """The oldest first, so that none is ever uncovered."""
        for turn in await self._turns(sandbox_id):
            if turn.generation < before:
                await self._repository.objects.delete(turn.key)

    async def _publish(self, sandbox_id: str) -> None:
        while not await self.is_published(sandbox_id):
            sandbox = await self._database.run(_find, sandbox_id)
            if not sandbox or sandbox.state is not State.PAUSED:
                return
            await self._clear_up(sandbox_id)
            with contextlib.suppress(NotFound):
                # First with no hold, so that a kill frees its layers and ends their uploads.
                await self._transfer.export(head := sandbox.binding.head)
                with self._store.refs.take(head):
                    commit = await self._transfer.export(head)
                    await self._operations.run(sandbox_id, partial(self._send, sandbox_id, commit))

    async def _clear_up(self, sandbox_id: str) -> None:
        offer = await self._database.run(_offer, sandbox_id)
        has_ended = not await self._database.run(_find, sandbox_id)
        if not offer or offer.state not in (_OURS if has_ended else [Offer.TAKEN]):
            return
        # Or a crash could bring back a catalog that waits for a turn that has gone.
        await self._database.sync()
        await self._delete_turns(sandbox_id, offer.generation + has_ended)

        def note(db: Connection) -> None:
            if _offer(db, sandbox_id) == offer:
                _set(db, sandbox_id, None if has_ended else Offer.HELD, offer.generation)

        await self._database.run(note)

    async def _send(self, sandbox_id: str, commit: Commit) -> None:
        async with self._lock(sandbox_id):
            sandbox = await self._database.run(_find, sandbox_id)
            offer = await self._database.run(_offer, sandbox_id)
            if not sandbox or sandbox.state is not State.PAUSED:
                return
            if sandbox.binding.head != commit.snapshot_id or (offer and offer.state == Offer.OPEN):
                return
            generation = offer.generation + (offer.state != Offer.SENT) if offer else 1
            await self._database.run(_set, sandbox_id, Offer.SENT, generation)
            await self._database.sync()
            # Its key and its origin mean something only here.
            sandbox = replace(sandbox, idempotency_key=None, binding=VmBinding(commit.snapshot_id))
            subject = SANDBOX_JSON.dump_python(sandbox, mode="json")
            commit = commit.model_copy(
                update={"subject": subject, "expires_at": sandbox.expires_at}
            )
            turn = OwnershipRecord(sandbox_id, generation, "paused", self._member.node_id)
            await self._repository.save(turn.key, commit)
            await self._database.run(_set, sandbox_id, Offer.OPEN, generation)

    async def _catch_up(self, sandbox_id: str, turns: list[OwnershipRecord]) -> int:
        """Makes the catalog agree with the latest turns, and gives the generation of the offer."""
        offer = await self._database.run(_offer, sandbox_id)
        # Its own claim, left by a crash, gave this node nothing.
        turns = [
            each for each in turns if (each.kind, each.node_id) != ("taken", self._member.node_id)
        ]
        last = turns[-1] if turns else None
        if (
            offer
            and offer.state == Offer.SENT
            and (not last or last.generation <= offer.generation)
        ):
            return int(offer.generation)
        if last and last.kind == "paused":
            if offer and offer.generation == last.generation:
                return last.generation
            commit = await self._repository.load(last.key, Commit)
            if commit and not commit.has_expired:
                await self._take_in(commit, last)
                return last.generation
        why = "it has ended on another node" if offer else "this server knows no such sandbox"
        if last and last.kind == "taken":
            member = await self._repository.load(documents.NODES + last.node_id, NodeDocument)
            why = f"node {last.node_id[:12]} ({member.host if member else 'gone'}) has taken it"
            if any(each.kind == "paused" for each in turns):
                raise _Contested(sandbox_id, why)
        await self._database.run(_give_up, sandbox_id)
        self._store.schedule_collection()
        raise NotRunning(sandbox_id, why)

    async def _take_in(self, commit: Commit, turn: OwnershipRecord) -> None:
        sandbox = SANDBOX_JSON.validate_python(commit.subject)

        def record(db: Connection, _: str) -> None:
            for mount in sandbox.spec.options.mounts:
                if not db.scalar(select(exists().where(volumes.c.id == mount.volume_id))):
                    raise Conflict(
                        f"sandbox {sandbox.id} has the volume {mount.name}, and so resumes only on"
                        f" node {turn.node_id[:12]}"
                    )
            db.execute(delete(sandboxes).filter_by(id=sandbox.id))
            db.execute(delete(endings).filter_by(sandbox_id=sandbox.id))
            records.add(db, sandbox)
            journal.note(db, sandbox.id, f"found paused, as node {turn.node_id[:12]} left it")
            _set(db, sandbox.id, Offer.OPEN, turn.generation)

        (await self._transfer.adopt(commit, record)).release()

    async def _is_shared(self, sandbox_id: str) -> bool:
        """Whether the repository has the last word on it."""

        def look(db: Connection) -> bool:
            if offer := _offer(db, sandbox_id):
                return offer.state not in _OURS
            return not db.scalar(_IS_KNOWN, {"key": sandbox_id})

        return bool(_ID.fullmatch(sandbox_id)) and await self._database.run(look)

    async def refresh(self, sandbox_id: str) -> None:
        """Before it is read. While the repository is away, what the catalog has will do."""
        if await self._is_shared(sandbox_id):
            is_known = await self._database.run(_find, sandbox_id)
            with contextlib.suppress(*[TimeoutError, RepositoryUnreachable] * bool(is_known)):
                async with asyncio.timeout(_CHECK_SECONDS if is_known else None) as limit:
                    async with self._lock(sandbox_id):
                        if await self._is_shared(sandbox_id):
                            turns = await self._turns(sandbox_id)
                            limit.reschedule(None)
                            await self._catch_up(sandbox_id, turns)

    async def acquire(self, sandbox_id: str) -> None:
        """Inside an operation, before it is changed. Afterwards no other node can resume it."""
        refusal: Exception = Conflict(f"other nodes are taking sandbox {sandbox_id}; try again")
        async with self._lock(sandbox_id):
            for attempt in range(_ATTEMPTS):
                if not await self._is_shared(sandbox_id):
                    return
                offer = await self._database.run(_offer, sandbox_id)
                try:
                    if offer and not attempt:
                        generation = offer.generation
                    else:
                        generation = await self._catch_up(sandbox_id, await self._turns(sandbox_id))
                    if await self._claim(sandbox_id, generation):
                        return
                except _Contested as error:
                    refusal = error
                await asyncio.sleep(random.uniform(0, 0.05 * 2**attempt))
        raise refusal

    async def _claim(self, sandbox_id: str, generation: int) -> bool:
        mine = OwnershipRecord(sandbox_id, generation + 1, "taken", self._member.node_id)
        await self._member.ready()
        await self._repository.objects.write(mine.key, b"")
        turns, offer = await self._turns(sandbox_id), await self._database.run(_offer, sandbox_id)
        is_there = any(each[1:3] == (generation, "paused") for each in turns)
        has_rival = any(each.generation > generation and each != mine for each in turns)
        if has_rival or not offer or not (is_there or offer.state == Offer.SENT):
            await self._repository.objects.delete(mine.key)
            return False
        await self._database.run(_set, sandbox_id, Offer.TAKEN, mine.generation)
        return True

    async def tidy(self) -> None:
        """Lets go of those that other nodes have taken."""

        async def check(sandbox_id: str) -> None:
            with contextlib.suppress(NotFound, Conflict):
                await self.refresh(sandbox_id)

        query = select(offers.c.sandbox_id).filter_by(state=Offer.OPEN)
        await map_bounded(
            check, await self._database.run(lambda db: db.scalars(query).all()), _AT_ONCE
        )
