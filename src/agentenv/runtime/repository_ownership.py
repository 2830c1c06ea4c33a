"""Publishes paused sandboxes to the repository, and takes one back before it is changed.

A sandbox's history in the repository is a list of numbered ownership records. To take the sandbox,
a node writes the next record and then lists them all. It has won if it sees no rival, and otherwise
it withdraws its own. This election is the arbiter for nodes that have no cluster database.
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

from sqlalchemy import Connection, Row, bindparam, delete, exists, insert, or_, select

from agentenv.background import RetryQueue, Tasks
from agentenv.errors import Conflict, NotFound, NotRunning, RepositoryUnreachable, Unsupported
from agentenv.runtime import records
from agentenv.runtime.records import SANDBOX_JSON, Sandbox, State, VmBinding
from agentenv.runtime.telemetry import journal
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.schema import endings, now, offers, sandboxes, volumes
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit, NodeDocument, OwnershipRecord
from agentenv.storage.snapshots.records import is_lost
from agentenv.storage.sync.transfer import SnapshotTransfer
from agentenv.tasks import KeyedExecutor, log_failure, map_bounded, undone_on_failure

_ID = re.compile("[0-9a-f]{20}")
_ATTEMPTS = 6
_BATCH = 1000
_AT_ONCE = 8
_CHECK_SECONDS = 2
_TIDY_SECONDS = 3600


class Offer(StrEnum):
    """What this node knows of a sandbox's published copy. The table `offers` holds it."""

    # Its record is being written, and may or may not have arrived.
    SENT = "sent"
    # Any node may take it.
    OPEN = "open"
    # It is this node's alone, and earlier records are still to be deleted.
    TAKEN = "taken"
    # It is this node's alone, and only the record that says so is left.
    HELD = "held"


class Contested(NotRunning):
    """The latest record is another node's bid for the sandbox, which may yet be withdrawn."""


_OURS = Offer.TAKEN, Offer.HELD
_OFFER = select(offers).filter_by(sandbox_id=bindparam("key"))
_IS_KNOWN = select(
    exists().where(sandboxes.c.id == bindparam("key"))
    | exists().where(endings.c.sandbox_id == bindparam("key"))
)
_IS_OFFERED = exists().where(offers.c.sandbox_id == sandboxes.c.id, offers.c.state == Offer.OPEN)
_UNOFFERED = (
    select(sandboxes.c.id)
    .where(sandboxes.c.state == State.PAUSED, ~_IS_OFFERED, ~is_lost(sandboxes.c.head))
    .limit(_BATCH)
)
_LONG_UNOFFERED = _UNOFFERED.where(
    ~sandboxes.c.ends_at.between(bindparam("since"), bindparam("now"))
)
_HAS_ENDED = ~exists().where(sandboxes.c.id == offers.c.sandbox_id)
_UNCLEARED = (
    select(offers.c.sandbox_id)
    .where(or_(offers.c.state == Offer.TAKEN, (offers.c.state == Offer.HELD) & _HAS_ENDED))
    .limit(_BATCH)
)


def _offer(db: Connection, sandbox_id: str) -> Row[Any] | None:
    return db.execute(_OFFER, {"key": sandbox_id}).first()


def is_published(db: Connection, sandbox_id: str) -> bool:
    """Tell whether any node may take a sandbox from the repository."""
    offer = _offer(db, sandbox_id)
    return offer is not None and offer.state == Offer.OPEN


def _set_offer(db: Connection, sandbox_id: str, state: Offer | None, generation: int = 0) -> None:
    db.execute(delete(offers).filter_by(sandbox_id=sandbox_id))
    if state:
        values = {"sandbox_id": sandbox_id, "state": state, "generation": generation}
        db.execute(insert(offers), values)


def _find(db: Connection, sandbox_id: str) -> Sandbox | None:
    with contextlib.suppress(NotRunning):
        return records.get(db, sandbox_id)
    return None


def _forget(db: Connection, sandbox_id: str) -> None:
    _set_offer(db, sandbox_id, None)
    if db.execute(delete(sandboxes).filter_by(id=sandbox_id)).rowcount:
        journal.note(db, sandbox_id, "taken by another node")


def _add_published(db: Connection, sandbox: Sandbox, record: OwnershipRecord) -> None:
    for mount in sandbox.spec.options.mounts:
        if not db.scalar(select(exists().where(volumes.c.id == mount.volume_id))):
            raise Conflict(
                f"sandbox {sandbox.id} has the volume {mount.name}, and so resumes only on"
                f" node {record.node_id[:12]}"
            )
    db.execute(delete(sandboxes).filter_by(id=sandbox.id))
    db.execute(delete(endings).filter_by(sandbox_id=sandbox.id))
    records.add(db, sandbox)
    journal.note(db, sandbox.id, f"found paused, as node {record.node_id[:12]} left it")
    _set_offer(db, sandbox.id, Offer.OPEN, record.generation)


class RepositoryOwnership:
    """The `Ownership` of a node that is in no cluster. Its methods are described there."""

    def __init__(self, transfer: SnapshotTransfer, operations: KeyedExecutor) -> None:
        self._transfer = transfer
        self._operations = operations
        self._store = transfer.store
        self._database = transfer.store.database
        self._repository = transfer.repository
        self._member = transfer.member
        self._publishing = RetryQueue("publishing sandbox", self._due, self._publish)
        self._clearing = RetryQueue("clearing up after sandbox", self._uncleared, self._clear_up)
        self._tasks = Tasks()
        # These guard the offers. Whoever also needs a sandbox's own lock takes that one first.
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def start(self) -> None:
        """Begin to publish paused sandboxes in the background."""
        self._tasks.supervise(self._publishing.run, "publishing paused sandboxes")
        self._tasks.supervise(self._clearing.run, "deleting old ownership records")
        self._tasks.every(_TIDY_SECONDS, self.tidy, "forgetting sandboxes of other nodes")

    async def stop(self) -> None:
        """Stop the background work."""
        await self._tasks.cancel()

    def require_lease(self) -> None:
        """Do nothing: only a cluster has leases."""

    def claim(self, sandbox: Sandbox, needs: dict[Quota, int]) -> AbstractAsyncContextManager[None]:
        """Do nothing: the catalog's own transaction checks the quotas."""
        return contextlib.nullcontext()

    async def nodes_for_forks(self, parent: Sandbox, count: int) -> list[str]:
        """Return no nodes: all forks run here."""
        return []

    async def send(self, sandbox_id: str, node_id: str, seconds: int) -> None:
        """Refuse: only a cluster's nodes can reach each other."""
        raise Unsupported("moving a sandbox without a cluster")

    def _lock(self, sandbox_id: str) -> asyncio.Lock:
        return self._locks.setdefault(sandbox_id, asyncio.Lock())

    async def _history(self, sandbox_id: str) -> list[OwnershipRecord]:
        await self._member.ready()
        return await self._repository.ownership_records(sandbox_id)

    # Publishing.

    async def is_published(self, sandbox_id: str) -> bool:
        """Tell whether other nodes could resume a paused sandbox."""
        return await self._database.run(is_published, sandbox_id)

    async def publish(self, sandbox_id: str) -> None:
        """Make a paused sandbox available to other nodes now, or raise."""
        await self._publishing.finish(sandbox_id)

    async def publish_all(self) -> None:
        """Publish every paused sandbox now, or raise."""
        await map_bounded(self._clear_up, await self._uncleared(), _AT_ONCE)
        while due := await self._due(is_urgent=True):
            await map_bounded(self.publish, due, _AT_ONCE)

    async def _due(self, *, is_urgent: bool = False) -> list[str]:
        # Most pauses are short. A sandbox in transit has a time of pause in the future.
        delay = self._store.settings.publish_delay_secs * 10**6
        query = _UNOFFERED if is_urgent else _LONG_UNOFFERED
        recently = {"since": now() - delay, "now": now()}
        return await self._database.run(lambda db: list(db.scalars(query, recently)))

    async def _publish(self, sandbox_id: str) -> None:
        while not await self.is_published(sandbox_id):
            sandbox = await self._database.run(_find, sandbox_id)
            if not sandbox or sandbox.state is not State.PAUSED:
                return
            await self._clear_up(sandbox_id)
            head = sandbox.binding.head
            # The snapshot is gone if the sandbox has been killed, or resumed and paused again.
            with contextlib.suppress(NotFound):
                # At first it is not referenced, so that a kill frees its layers and ends uploads.
                await self._transfer.export(head)
                with self._store.refs.take(head):
                    commit = await self._transfer.export(head)
                    # Unlike `run`, this works also while the node is stopping.
                    async with self._operations.lock(sandbox_id), self._lock(sandbox_id):
                        await self._write_offer(sandbox_id, commit)

    async def _write_offer(self, sandbox_id: str, commit: Commit) -> None:
        sandbox = await self._database.run(_find, sandbox_id)
        offer = await self._database.run(_offer, sandbox_id)
        if not sandbox or sandbox.state is not State.PAUSED:
            return
        if sandbox.binding.head != commit.snapshot_id or (offer and offer.state == Offer.OPEN):
            return
        generation = offer.generation if offer else 0
        if not offer or offer.state != Offer.SENT:
            generation += 1
        await self._database.run(_set_offer, sandbox_id, Offer.SENT, generation)
        await self._database.sync()
        # Its idempotency key and its origin mean something only here.
        sandbox = replace(sandbox, idempotency_key=None, binding=VmBinding(commit.snapshot_id))
        subject = SANDBOX_JSON.dump_python(sandbox, mode="json")
        commit = commit.model_copy(update={"subject": subject, "expires_at": sandbox.expires_at})
        record = OwnershipRecord(sandbox_id, generation, "paused", self._member.node_id)
        await self._repository.save(record.key, commit)
        await self._database.run(_set_offer, sandbox_id, Offer.OPEN, generation)

    # Deleting the records that no longer count.

    async def _uncleared(self) -> list[str]:
        return await self._database.run(lambda db: list(db.scalars(_UNCLEARED)))

    async def _clear_up(self, sandbox_id: str) -> None:
        """Delete the records before this node's own, and that one too once the sandbox ends."""
        offer = await self._database.run(_offer, sandbox_id)
        has_ended = not await self._database.run(_find, sandbox_id)
        if not offer or offer.state not in (_OURS if has_ended else [Offer.TAKEN]):
            return
        # Otherwise a crash could bring back a catalog that waits for a record that has gone.
        await self._database.sync()
        first_kept = offer.generation + 1 if has_ended else offer.generation
        # The oldest goes first, so that an old record never becomes the latest.
        for record in await self._history(sandbox_id):
            if record.generation < first_kept:
                await self._repository.objects.delete(record.key)

        def note(db: Connection) -> None:
            if _offer(db, sandbox_id) == offer:
                _set_offer(db, sandbox_id, None if has_ended else Offer.HELD, offer.generation)

        await self._database.run(note)

    # Reading and taking what is published.

    async def _may_be_elsewhere(self, sandbox_id: str) -> bool:
        """Tell whether the repository may know more of a sandbox than the catalog does."""

        def look(db: Connection) -> bool:
            if offer := _offer(db, sandbox_id):
                return offer.state not in _OURS
            return not db.scalar(_IS_KNOWN, {"key": sandbox_id})

        return bool(_ID.fullmatch(sandbox_id)) and await self._database.run(look)

    async def refresh(self, sandbox_id: str) -> None:
        """Bring the catalog up to date. While the repository is away, what it has will do."""
        if not await self._may_be_elsewhere(sandbox_id):
            return
        is_known = await self._database.run(_find, sandbox_id)
        try:
            async with asyncio.timeout(_CHECK_SECONDS if is_known else None) as limit:
                async with self._lock(sandbox_id):
                    if await self._may_be_elsewhere(sandbox_id):
                        history = await self._history(sandbox_id)
                        limit.reschedule(None)
                        await self._catch_up(sandbox_id, history)
        except (TimeoutError, RepositoryUnreachable) as error:
            if not is_known:
                raise
            log_failure("asking the repository about a paused sandbox", error)

    async def _catch_up(self, sandbox_id: str, history: list[OwnershipRecord]) -> int:
        """Make the catalog agree with the latest record, and return the offer's generation."""
        offer = await self._database.run(_offer, sandbox_id)
        # A bid of its own, left by a crash, gave this node nothing.
        own_bid = "taken", self._member.node_id
        history = [each for each in history if (each.kind, each.node_id) != own_bid]
        last = history[-1] if history else None
        is_being_sent = offer and offer.state == Offer.SENT
        if offer and is_being_sent and (not last or last.generation <= offer.generation):
            return int(offer.generation)
        if last and last.kind == "paused":
            if offer and offer.generation == last.generation:
                return last.generation
            commit = await self._repository.load(last.key, Commit)
            if commit and not commit.has_expired:
                sandbox = SANDBOX_JSON.validate_python(commit.subject)
                add = partial(_add_published, sandbox=sandbox, record=last)
                (await self._transfer.adopt(commit, lambda db, _: add(db))).release()
                return last.generation
        why = "it has ended on another node" if offer else "this server knows no such sandbox"
        if last and last.kind == "taken":
            member = await self._repository.load(documents.NODES + last.node_id, NodeDocument)
            why = f"node {last.node_id[:12]} ({member.host if member else 'gone'}) has taken it"
            if any(each.kind == "paused" for each in history):
                raise Contested(sandbox_id, why)
        await self._database.run(_forget, sandbox_id)
        self._store.schedule_collection()
        raise NotRunning(sandbox_id, why)

    async def acquire(self, sandbox_id: str) -> None:
        """Make a sandbox this node's alone, by winning the election for it."""
        refusal: Exception = Conflict(f"other nodes are taking sandbox {sandbox_id}; try again")
        async with self._lock(sandbox_id):
            for attempt in range(_ATTEMPTS):
                if not await self._may_be_elsewhere(sandbox_id):
                    return
                offer = await self._database.run(_offer, sandbox_id)
                try:
                    if offer and not attempt:
                        generation = offer.generation
                    else:
                        history = await self._history(sandbox_id)
                        generation = await self._catch_up(sandbox_id, history)
                    if await self._bid(sandbox_id, generation):
                        return
                except Contested as error:
                    refusal = error
                await asyncio.sleep(random.uniform(0, 0.05 * 2**attempt))
        raise refusal

    async def _bid(self, sandbox_id: str, generation: int) -> bool:
        """Write the record that follows an offer, and return whether it has no rival."""
        mine = OwnershipRecord(sandbox_id, generation + 1, "taken", self._member.node_id)
        await self._member.ready()
        async with undone_on_failure(partial(self._repository.objects.delete, mine.key)):
            await self._repository.objects.write(mine.key, b"")
            history = await self._history(sandbox_id)
        offer = await self._database.run(_offer, sandbox_id)
        is_offered = any((each.generation, each.kind) == (generation, "paused") for each in history)
        has_rival = any(each.generation > generation and each != mine for each in history)
        if has_rival or not offer or not (is_offered or offer.state == Offer.SENT):
            await self._repository.objects.delete(mine.key)
            return False
        await self._database.run(_set_offer, sandbox_id, Offer.TAKEN, mine.generation)
        return True

    async def tidy(self) -> None:
        """Forget the paused sandboxes that other nodes have taken."""
        query = select(offers.c.sandbox_id).filter_by(state=Offer.OPEN)
        published = await self._database.run(lambda db: db.scalars(query).all())
        await map_bounded(self._forget_if_taken, published, _AT_ONCE)

    async def _forget_if_taken(self, sandbox_id: str) -> None:
        # These errors say that it has been forgotten, or that only another node can have it.
        with contextlib.suppress(NotFound, Conflict):
            await self.refresh(sandbox_id)
