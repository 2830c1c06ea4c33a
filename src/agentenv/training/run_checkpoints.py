"""Checkpoints of whole runs: a snapshot of every sandbox that has some metadata, all or none.

The snapshots are the tags of one hidden template, and are published like any others. A checkpoint
exists from the moment that the repository has its one document. Before it changes anything, the
node that does the work records an *intent*, by which it finishes or undoes that after a crash.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace

from pydantic import BaseModel
from sqlalchemy import Connection, delete, insert, select

from agentenv import logs
from agentenv.background import Tasks
from agentenv.cluster import assignments, nodes
from agentenv.cluster.agent import ClusterAgent
from agentenv.errors import Conflict, NodeError, NotFound, NotRunning, prefix_errors
from agentenv.runtime import endings, records
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending, Fault, Reason
from agentenv.runtime.records import Sandbox, SandboxFilter, SnapshotOptions, State, VmBinding
from agentenv.runtime.service import SandboxService
from agentenv.runtime.telemetry.transcript import Step
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.schema import now, run_intents, templates
from agentenv.storage.repository.documents import Document, run_key
from agentenv.storage.snapshots import names
from agentenv.tasks import KeyedExecutor, logging_failure, map_bounded
from agentenv.training.grading import GRADER_OF
from agentenv.training.groups import EVERYTHING, Groups, find_sandboxes

_AT_ONCE = 8
_RETRY_SECONDS = 10
_MIN_SECONDS = 300
_UNDONE = Ending(Reason.START_FAILURE, Fault.PLATFORM, "it did not start: its run was not restored")


class RunCheckpoint(Document):
    """A run's checkpoint. Each member's snapshot has the member's ID as its tag."""

    name: str
    # It names the hidden template.
    id: str
    metadata: dict[str, str]
    created_at: int
    # The sandboxes as they were, without their variables, which their snapshots have.
    members: list[Sandbox]
    # The nodes of a cluster that took its snapshots.
    node_ids: list[str]


class _Intent(BaseModel):
    """What is to be gone once an operation is over, however it ends."""

    id: str
    owner: str
    name: str
    # The snapshots of this checkpoint, here and on these nodes, unless its document exists.
    checkpoint_id: str | None = None
    node_ids: list[str] = []
    # The new sandboxes until a restore has made all of them, and from then on the old ones.
    sandbox_ids: list[str] = []
    is_restored: bool = False


def replaced_by(name: str) -> Ending:
    """Return the ending of a sandbox whose run has gone back to a checkpoint. It is no reward."""
    message = f"its run was restored from the checkpoint '{name}'; use the new sandboxes"
    return Ending(Reason.KILLED, Fault.PLATFORM, message)


def _forget(db: Connection, intent: _Intent) -> None:
    db.execute(delete(run_intents).filter_by(id=intent.id))


def _save(db: Connection, intent: _Intent) -> None:
    _forget(db, intent)
    db.execute(insert(run_intents), {"id": intent.id, "intent": intent.model_dump()})


def _drop_template(db: Connection, template_id: str) -> None:
    db.execute(delete(templates).filter_by(id=template_id))
    names.note_change(db, template_id, names.EVERY_TAG)


def _note_replacement(db: Connection, old: Sandbox, ending: Ending) -> None:
    """Give an ending to a sandbox that this node has never had, for those who still ask for it."""
    with contextlib.suppress(NotRunning):
        records.get(db, old.id)
        return
    if not endings.find(db, old.id):
        endings.add(db, old.id, old.spec.owner, ending, old.spec.metadata)


def _needs(sandboxes: list[Sandbox]) -> Counter[Quota]:
    needs = Counter({Quota.SANDBOXES: len(sandboxes)})
    for sandbox in sandboxes:
        if sandbox.state is State.RUNNING:
            needs.update(records.quota_needs(sandbox, is_new=False))
    return needs


class RunCheckpoints:
    """The service that takes, restores and deletes the checkpoints of the current owner's runs."""

    def __init__(
        self,
        runtime: RuntimeContext,
        sandboxes: SandboxService,
        groups: Groups,
        cluster: ClusterAgent | None,
    ) -> None:
        self._runtime = runtime
        self._database = runtime.store.database
        self._sync = runtime.repository_sync
        self._repository = runtime.repository_sync.repository
        self._sandboxes = sandboxes
        self._groups = groups
        self._cluster = cluster
        # An owner's operations run one at a time, and outlast their clients.
        self._operations = KeyedExecutor()
        self._tasks = Tasks()

    async def open(self) -> None:
        """Finish or undo what an earlier server has left, now and for as long as that fails."""
        with logging_failure("finishing the work on runs' checkpoints"):
            await self._settle_all()
        self._tasks.every(
            _RETRY_SECONDS, self._settle_all, "finishing the work on runs' checkpoints"
        )

    async def close(self) -> None:
        """Stop all work. The next server finishes or undoes it."""
        await self._tasks.cancel()
        await self._operations.abandon()

    # Looking them up.

    async def _find(self, name: str) -> RunCheckpoint | None:
        await self._sync.member.ready()
        return await self._repository.load(run_key(owners.current.get(), name), RunCheckpoint)

    async def get(self, name: str) -> RunCheckpoint:
        """Return a checkpoint, or raise NotFound."""
        if found := await self._find(name):
            return found
        raise NotFound(f"there is no checkpoint {name[:200]!r}; `aenv checkpoint ls` lists them")

    async def listed(self, metadata: Mapping[str, str]) -> list[RunCheckpoint]:
        """List the checkpoints that were taken by all of this metadata, oldest first."""
        await self._sync.member.ready()
        keys = await self._repository.keys(run_key(owners.current.get(), None))
        found = await map_bounded(
            lambda key: self._repository.load(key, RunCheckpoint), keys, _AT_ONCE
        )
        matching = [each for each in found if each and metadata.items() <= each.metadata.items()]
        return sorted(matching, key=lambda each: each.created_at)

    async def _matching(self, metadata: Mapping[str, str]) -> list[Sandbox]:
        return await find_sandboxes(self._runtime, self._cluster, SandboxFilter(metadata=metadata))

    async def _holder_of(self, sandbox_id: str) -> nodes.NodeRecord | None:
        """Return the node that has a sandbox, if that is another than this one."""

        def find(db: Connection) -> nodes.NodeRecord | None:
            row = assignments.find(db, sandbox_id)
            return nodes.find(db, row.node_id) if row else None

        holder = await self._cluster.database.run(find) if self._cluster else None
        return holder if holder and self._cluster and holder.id != self._cluster.id else None

    # Intents.

    @contextlib.asynccontextmanager
    async def _intending(self, intent: _Intent) -> AsyncIterator[None]:
        """Record an intent, and settle it after the body. If that fails, it is retried later."""
        await self._record(intent)
        try:
            yield
        except Exception:
            with logging_failure("undoing the work on a run's checkpoint"):
                await self._settle_own()
            raise
        await self._settle_own()

    async def _record(self, intent: _Intent) -> None:
        await self._database.run(_save, intent)
        await self._database.sync()

    async def _intents(self) -> list[_Intent]:
        stored = await self._database.run(lambda db: db.scalars(select(run_intents.c.intent)).all())
        return [_Intent.model_validate(each) for each in stored]

    async def _settle_all(self) -> None:
        async def settle(owner: str) -> None:
            owners.current.set(owner)
            await self._settle_own()

        for owner in {intent.owner for intent in await self._intents()}:
            await self._operations.run(owner, functools.partial(settle, owner))

    async def _settle_own(self) -> None:
        for intent in await self._intents():
            if intent.owner == owners.current.get():
                await self._settle(intent)
                await self._database.run(_forget, intent)

    async def _settle(self, intent: _Intent) -> None:
        async def end(sandbox_id: str) -> None:
            holder = await self._holder_of(sandbox_id) if intent.is_restored else None
            if holder:
                await self._tell(holder, f"/run-checkpoints/{intent.name}/replaced/{sandbox_id}")
                return
            with contextlib.suppress(NotRunning):
                ending = replaced_by(intent.name) if intent.is_restored else _UNDONE
                await self._sandboxes.kill(sandbox_id, ending)

        await map_bounded(end, intent.sandbox_ids, _AT_ONCE)
        if not intent.checkpoint_id:
            return
        stored = await self._find(intent.name)
        if not stored or stored.id != intent.checkpoint_id:
            template_id = names.id_for(names.RUN_CHECKPOINTS + intent.checkpoint_id)
            for node_id in intent.node_ids:
                if not self._cluster or node_id == self._cluster.id:
                    continue
                if node := await self._cluster.database.run(nodes.find, node_id):
                    await self._tell(node, f"/templates/{template_id}")
            await self._database.run(_drop_template, template_id)
            self._runtime.store.schedule_collection()
            await self._sync.names.backlog.finish(template_id)

    async def _tell(self, node: nodes.NodeRecord, path: str) -> None:
        """Have another node delete something, unless it is gone."""
        assert self._cluster
        try:
            await self._cluster.peers.call(node, "DELETE", path, self._cluster.peers.trust.key)
        except NodeError as error:
            if error.status != 404:
                raise

    # The three operations.

    async def take(self, name: str, metadata: dict[str, str], api_key: str) -> RunCheckpoint:
        """Snapshot every sandbox that has this metadata, and return once all is published."""
        owner = owners.current.get()
        return await self._operations.run(owner, lambda: self._take(name, metadata, api_key))

    async def _take(self, name: str, metadata: dict[str, str], api_key: str) -> RunCheckpoint:
        await self._settle_own()
        taken = Conflict(f"the checkpoint '{name}' exists; delete it, or choose another name")
        if await self._find(name):
            raise taken
        found = [
            each for each in await self._matching(metadata) if GRADER_OF not in each.spec.metadata
        ]
        holders = await map_bounded(lambda each: self._holder_of(each.id), found, _AT_ONCE)
        own_id, node_ids = names.new_id(), sorted({each.id for each in holders if each})
        node_ids += [self._cluster.id] if self._cluster else []

        # A group is snapshotted at one instant, when the turn of one of its members comes.
        leaders = {each.membership.group: each for each in found if each.membership}

        async def snapshot(place: int) -> Sandbox | None:
            sandbox, template = found[place], names.RUN_CHECKPOINTS + own_id
            try:
                if not sandbox.membership or leaders[sandbox.membership.group] is sandbox:
                    await self._snapshot(sandbox, holders[place], template, api_key)
            except (NotRunning, NodeError):
                # One that has ended meanwhile is no part of the run any more.
                still_there = {each.id for each in await self._matching(metadata)}
                if sandbox.membership or sandbox.id in still_there:
                    raise
                return None
            return replace(sandbox, spec=replace(sandbox.spec, environment={}))

        owner = owners.current.get()
        intent = _Intent(id=own_id, owner=owner, name=name, checkpoint_id=own_id, node_ids=node_ids)
        async with self._intending(intent):
            with prefix_errors("no checkpoint was taken"):
                members = await map_bounded(snapshot, range(len(found)), _AT_ONCE)
                await self._publish_snapshots(metadata)
            if await self._find(name):
                raise taken
            checkpoint = RunCheckpoint(
                name=name,
                id=own_id,
                metadata=metadata,
                created_at=now(),
                members=[each for each in members if each],
                node_ids=node_ids,
            )
            await self._repository.save(run_key(owner, name), checkpoint)
        return checkpoint

    async def _snapshot(
        self, sandbox: Sandbox, holder: nodes.NodeRecord | None, template: str, api_key: str
    ) -> None:
        """Publish a snapshot of a sandbox, or of all its group, as a tag of the template."""
        group = sandbox.membership and sandbox.membership.group
        name = template if group else f"{template}:{sandbox.id}"
        if holder and self._cluster:
            subject = f"/groups/{group}" if group else f"/sandboxes/{sandbox.id}"
            body = {
                "name": name,
                "expiresInSeconds": None,
                **({"shareVolumes": True} if group else {}),
            }
            path = f"{subject}/snapshots{'' if group else '?wait=published'}"
            await self._cluster.peers.call(holder, "POST", path, api_key, body)
        elif group:
            await self._groups.snapshot(group, SnapshotOptions(name), shares_volumes=True)
        else:
            await self._sandboxes.snapshot(sandbox.id, SnapshotOptions(name), "published")

    async def _publish_snapshots(self, metadata: dict[str, str]) -> None:
        """Publish the run's own snapshots too, since a restored trainer goes on using them."""
        only = names.SnapshotFilter(metadata=metadata)
        page = await self._database.run(names.list_user_snapshots, only, EVERYTHING)
        await map_bounded(
            lambda each: self._sync.wait(each.handle, "published"), page.items, _AT_ONCE
        )

    async def delete(self, name: str) -> None:
        """Delete a checkpoint with its snapshots. Sandboxes that were restored from it stay."""
        await self._operations.run(owners.current.get(), lambda: self._delete(name))

    async def _delete(self, name: str) -> None:
        stored, owner = await self.get(name), owners.current.get()
        intent = _Intent(
            id=stored.id, owner=owner, name=name, checkpoint_id=stored.id, node_ids=stored.node_ids
        )
        async with self._intending(intent):
            await self._repository.objects.delete(run_key(owner, name))

    async def restore(self, name: str, seconds: int | None) -> dict[str, Sandbox]:
        """Replace a run's sandboxes by new ones from a checkpoint. Return those, by the old IDs.

        All are first added as paused, which takes no memory and is easily undone. One that then
        cannot be resumed stays paused.
        """
        return await self._operations.run(
            owners.current.get(), lambda: self._restore(name, seconds)
        )

    async def _restore(self, name: str, seconds: int | None) -> dict[str, Sandbox]:
        await self._settle_own()
        stored = await self.get(name)
        old, epoch = await self._matching(stored.metadata), names.new_id()
        with contextlib.ExitStack() as refs, prefix_errors("nothing was restored"):
            prepared = await map_bounded(
                lambda member: self._successor(stored, member, epoch, refs),
                stored.members,
                _AT_ONCE,
            )
            new = [sandbox for sandbox, _ in prepared]
            # The old sandboxes are about to go, so only the difference counts.
            needs = dict(_needs(stored.members) - _needs(old))
            if not self._cluster:
                await self._database.run(owners.require_room, owners.current.get(), needs)
            intent = _Intent(
                id=names.new_id(),
                owner=owners.current.get(),
                name=name,
                sandbox_ids=[sandbox.id for sandbox in new],
            )
            await self._record(intent)
            try:
                for sandbox, step in prepared:
                    await self._sandboxes.add_paused(sandbox, f"restored from {name}", step, needs)
                    needs = {}
                ids = list(dict.fromkeys(each.id for each in (*old, *stored.members)))
                await self._record(
                    intent.model_copy(update={"sandbox_ids": ids, "is_restored": True})
                )
            except Exception:
                with logging_failure("undoing a run's restore"):
                    await self._settle_own()
                raise
        await self._settle_own()
        for member in stored.members:
            await self._database.run(_note_replacement, member, replaced_by(name))

        async def resume(place: int) -> Sandbox:
            member, left = stored.members[place], stored.members[place].ends_at - stored.created_at
            if member.state is State.PAUSED:
                return new[place]
            return await self._resume(new[place], seconds or max(_MIN_SECONDS, left // 10**6))

        places = [member.membership for member in stored.members if member.membership]
        with self._sandboxes.links.expecting(owners.current.get(), places):
            resumed = await map_bounded(resume, range(len(new)), _AT_ONCE)
        return {member.id: each for member, each in zip(stored.members, resumed, strict=True)}

    async def _successor(
        self, stored: RunCheckpoint, member: Sandbox, epoch: str, refs: contextlib.ExitStack
    ) -> tuple[Sandbox, Step]:
        """Return the paused sandbox that is to take a member's place, or raise if it cannot run."""
        reference = f"{names.RUN_CHECKPOINTS}{stored.id}:{member.id}"
        named = await self._sync.names.resolve(reference)
        refs.enter_context(self._runtime.store.refs.take(named.snapshot_id))
        head = await self._runtime.store.manifest(named.snapshot_id)
        if not self._cluster:
            self._runtime.driver_for(head.platform)
            for mount in member.spec.options.mounts:
                await self._runtime.volumes.get(id=mount.volume_id)
        assert head.inheritance
        spec = replace(member.spec, environment=head.inheritance.environment)
        if member.membership:
            # Members of its group that are no part of the run stay in their own present.
            place = member.membership.model_copy(update={"epoch": epoch})
            spec = replace(spec, options=spec.options.in_group(place))
        sandbox = Sandbox(
            names.new_id(), spec, State.PAUSED, member.started_at, now(), VmBinding(head.id)
        )
        facts = {"checkpoint": stored.name, "parentID": member.id}
        step = Step("restored", {**facts, "source": [member.id, named.created_at]})
        return sandbox.in_transit(), step

    async def _resume(self, sandbox: Sandbox, seconds: int) -> Sandbox:
        logs.sandbox_id.set(sandbox.id)
        ownership = self._sandboxes.ownership
        # In a cluster, only a gateway knows the node that has its volumes.
        if self._cluster and sandbox.spec.options.mounts:
            return sandbox
        with logging_failure("resuming a restored sandbox"):
            for node_id in await ownership.nodes_for_forks(sandbox, 0 if sandbox.membership else 1):
                await ownership.send(sandbox.id, node_id, seconds)
                return replace(sandbox, state=State.RUNNING, ends_at=records.deadline(seconds))
            return (await self._sandboxes.connect(sandbox.id, seconds, True, {}))[0]
        return sandbox
