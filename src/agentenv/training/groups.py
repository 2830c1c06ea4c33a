"""Groups: sandboxes that share a private network, and are saved and restored at one instant.

A group has no record of its own. It is the sandboxes of one key whose `Membership` names it, and it
is gone with the last of them. Its snapshot is a template that has a tag for each member.
"""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from agentenv.cluster import assignments
from agentenv.cluster.agent import ClusterAgent
from agentenv.errors import AenvError, Conflict, InvalidRequest, NotFound, NotRunning, prefix_errors
from agentenv.runtime import records
from agentenv.runtime.checkpoint import Then, checkpoint, pause
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending, Fault, Reason
from agentenv.runtime.forks import Child
from agentenv.runtime.instance import RUNNING, Instance
from agentenv.runtime.network import mesh
from agentenv.runtime.records import (
    Membership,
    Sandbox,
    SandboxFilter,
    SandboxOptions,
    SandboxSpec,
    SnapshotOptions,
    State,
    VmBinding,
)
from agentenv.runtime.service import SandboxService
from agentenv.runtime.telemetry.transcript import Step
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.paging import PageRequest
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.manifest import Manifest
from agentenv.storage.snapshots.names import NamedSnapshot, TaggedSnapshot
from agentenv.tasks import KeyedExecutor, gather_all, logging_failure, undone_on_failure

T = TypeVar("T")
P = ParamSpec("P")

MAX_NAME_LENGTH = 128
EVERYTHING = PageRequest(1 << 30, ascending=True)
# In the metadata of each member's snapshot: its `Membership`, and how many members there were.
_MEMBER, _SIZE = "aenv.member", "aenv.members"
_NOT_STARTED = Ending(Reason.START_FAILURE, Fault.PLATFORM, "it did not start: its group did not")
_NOT_IN_SNAPSHOT = Ending(
    Reason.KILLED, Fault.WORKLOAD, "its group was rewound to a snapshot from before it joined"
)


def place_of(sandbox: Sandbox) -> Membership:
    """Return the membership of a sandbox that is known to be in a group."""
    assert sandbox.membership
    return sandbox.membership


async def find_sandboxes(
    runtime: RuntimeContext, cluster: ClusterAgent | None, wanted: SandboxFilter
) -> list[Sandbox]:
    """List the current owner's own sandboxes that match, on all nodes, oldest first."""
    if cluster:
        await cluster.outbox.flush()
        page = await cluster.database.run(assignments.search, wanted, EVERYTHING)
    else:
        page = await runtime.store.database.run(records.search, wanted, EVERYTHING)
    # The operator sees other keys' sandboxes too.
    return [each for each in page.items if each.spec.owner == owners.current.get()]


@dataclass(frozen=True)
class _SavedMember:
    """One member of a group's snapshot."""

    named: NamedSnapshot
    head: Manifest
    membership: Membership

    def spec(self, membership: Membership) -> SandboxSpec:
        """Return what a new sandbox is to be that starts from it."""
        inherited = self.head.inheritance
        assert inherited
        options = SandboxOptions.model_validate(inherited.model_dump(exclude={"environment"}))
        metadata = self.named.metadata
        return SandboxSpec(
            template_id=self.named.template_id,
            alias=self.named.name,
            metadata={key: metadata[key] for key in metadata.keys() - {_MEMBER, _SIZE}},
            environment=inherited.environment,
            on_timeout="kill",
            vcpus=self.head.size.vcpus,
            memory_mib=self.head.size.memory_mib,
            disk_mib=self.head.root_size >> 20,
            options=options.in_group(membership),
            owner=owners.current.get(),
        )


def _new_name(group: str) -> str:
    return f"{group[: MAX_NAME_LENGTH - 9]}-{secrets.token_hex(4)}"


def _refuse_volumes(members: Sequence[Sandbox]) -> None:
    for member in members:
        for mount in member.spec.options.mounts:
            raise Conflict(
                f"{place_of(member).name} has the volume '{mount.name}', which no snapshot holds,"
                " so every fork would write to the same files; keep that data on the sandbox's"
                " own disk, or say shareVolumes if that is what you want"
            )


def _operation(
    method: Callable[Concatenate["Groups", str, P], Awaitable[T]],
) -> Callable[Concatenate["Groups", str, P], Coroutine[Any, Any, T]]:
    """Make a method hold the lock of the group that it names, and outlast a cancelled caller."""

    @functools.wraps(method)
    async def run(self: "Groups", group: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._operations.run(
            owners.scoped(group), lambda: method(self, group, *args, **kwargs)
        )

    return run


class Groups:
    """The service for the current owner's groups. A group's operations run one at a time."""

    def __init__(
        self, runtime: RuntimeContext, sandboxes: SandboxService, cluster: ClusterAgent | None
    ) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._sandboxes = sandboxes
        self._cluster = cluster
        self._operations = KeyedExecutor()

    async def close(self) -> None:
        """Finish the operations under way."""
        await self._operations.close()

    # Looking them up.

    async def find(self, group: str) -> list[Sandbox]:
        """List a group's members in the order of their numbers, or with "", every group's."""
        found = await find_sandboxes(self._runtime, self._cluster, SandboxFilter(group=group))
        members = [each for each in found if each.membership]
        return sorted(members, key=lambda each: place_of(each).number)

    async def members(self, group: str) -> list[Sandbox]:
        """List a group's members, or raise NotFound."""
        if members := await self.find(group):
            return members
        raise NotFound(f"there is no group {group[:200]!r}; `aenv group ls` lists them")

    # Joining them.

    async def _admit(self, wanted: Membership, is_same: Callable[[Sandbox], bool]) -> Membership:
        """Complete a new member's place. `is_same` recognizes one that has a place already."""
        members = await self.find(wanted.group)
        others = [place_of(each) for each in members if not is_same(each)]
        if wanted.name.lower() in (other.name.lower() for other in others):
            raise Conflict(
                f"the group '{wanted.group}' has a member '{wanted.name}' already;"
                " choose another name"
            )
        if wanted.is_closed and not all(other.is_closed for other in others):
            raise Conflict(f"the group '{wanted.group}' is open; close it before this one joins")
        earlier = [place_of(each) for each in members if is_same(each)]
        free = set(mesh.NUMBERS) - {other.number for other in others}
        if not free:
            raise Conflict(f"a group has at most {mesh.MAX_MEMBERS} members")
        places = earlier + others
        return wanted.model_copy(
            update={
                "number": earlier[0].number if earlier else min(free),
                "is_closed": wanted.is_closed or any(each.is_closed for each in places),
                "epoch": places[0].epoch if places else "",
            }
        )

    @_operation
    async def add(
        self,
        _group: str,
        wanted: Membership,
        idempotency_key: str | None,
        create: Callable[[Membership], Awaitable[Sandbox]],
    ) -> Sandbox:
        """Have `create` start a new member, in the place that this finds for it."""
        key = owners.scoped(idempotency_key) if idempotency_key else ""
        return await create(await self._admit(wanted, lambda each: each.idempotency_key == key))

    @_operation
    async def join(self, group: str, sandbox_id: str, wanted: Membership) -> None:
        """Add a sandbox to a group, or change its names and networks there."""
        sandbox = await self._sandboxes.get(sandbox_id)
        if sandbox.spec.owner != owners.current.get():
            raise Conflict("only a sandbox's own key can add it to a group")
        if sandbox.membership and sandbox.membership.group != group:
            raise Conflict(f"it is in the group '{sandbox.membership.group}'; take it out first")
        self._require_here(await self.find(group))
        await self._place(sandbox, await self._admit(wanted, lambda each: each.id == sandbox_id))

    async def _place(self, sandbox: Sandbox, membership: Membership) -> None:
        changes: dict[str, object] = {"membership": membership}
        if membership.is_closed:
            changes["policy"] = sandbox.spec.options.in_group(membership).policy
        await self._sandboxes.reconfigure(sandbox.id, "its place in its group changed", **changes)

    def _require_here(self, members: Sequence[Sandbox]) -> None:
        for member in members if self._cluster else ():
            if member.state is State.RUNNING and not self._sandboxes.find_instance(member.id):
                raise Conflict(
                    f"the group '{place_of(member).group}' runs on another node; use a gateway,"
                    " and name the group when you create a sandbox"
                )

    # What is done to each member by itself.

    async def _for_each(self, group: str, work: Callable[[Sandbox], Awaitable[object]]) -> None:
        async def unless_ended(member: Sandbox) -> None:
            with contextlib.suppress(NotRunning), prefix_errors(place_of(member).name):
                await work(member)

        members = await self.members(group)
        self._require_here(members)
        with self._sandboxes.links.expecting(owners.current.get(), list(map(place_of, members))):
            await gather_all(*map(unless_ended, members))

    @_operation
    async def resume(self, group: str, seconds: int) -> None:
        """Resume the paused members, and give each member at least so many seconds."""
        await self._for_each(
            group, lambda each: self._sandboxes.connect(each.id, seconds, True, {})
        )

    @_operation
    async def shut(self, group: str) -> None:
        """Close a group to the outside, for good."""

        async def shut(member: Sandbox) -> None:
            await self._place(member, place_of(member).model_copy(update={"is_closed": True}))

        await self._for_each(group, shut)

    @_operation
    async def kill(self, group: str) -> None:
        """End every member."""
        await self._for_each(group, lambda member: self._sandboxes.kill(member.id))

    # What is done at one instant.

    @contextlib.asynccontextmanager
    async def _saved(
        self, members: Sequence[Sandbox], save: Callable[[Instance], Awaitable[object]]
    ) -> AsyncIterator[list[Sandbox]]:
        """Stop all guests, and only then `save` each. Yield the records, under their locks.

        No guest goes on before all have stopped, so none has heard what another has not yet said.
        A member without a VMM has stood still since its own last checkpoint.
        """

        async def resume_the_stopped() -> None:
            for instance in live:
                if instance.state is RUNNING and instance.machine.is_stopped:
                    await instance.machine.resume()

        sandboxes = self._sandboxes
        self._require_here(members)
        async with contextlib.AsyncExitStack() as locks:
            for sandbox_id in sorted(member.id for member in members):
                await locks.enter_async_context(sandboxes.instances.operations.lock(sandbox_id))
            live = list(filter(None, (sandboxes.find_instance(each.id) for each in members)))
            async with undone_on_failure(resume_the_stopped):
                await gather_all(*(each.machine.stop() for each in live if each.state is RUNNING))
                await gather_all(*map(save, live))
            saved = [await sandboxes.get(member.id) for member in members]
            if any(not each.membership for each in saved):
                raise Conflict("a member has just left the group; try again")
            yield saved

    async def _checkpoint(self, instance: Instance) -> None:
        if instance.state is RUNNING:
            await checkpoint(self._runtime, instance, Then.CONTINUE)

    @_operation
    async def pause(self, group: str) -> None:
        """Pause all members at one instant, and wait until that is as safe as the settings say."""
        save = functools.partial(pause, self._runtime, kept=self._sandboxes.pools.kept)
        async with self._saved(await self.members(group), save) as paused:
            heads = {each.id: each.binding.head for each in paused}
        goal = self._store.settings.wait_for
        await gather_all(*(self._sandboxes.wait_for_pause(*each, goal) for each in heads.items()))

    @_operation
    async def snapshot(
        self, group: str, options: SnapshotOptions, *, shares_volumes: bool
    ) -> list[TaggedSnapshot]:
        """Snapshot all members at one instant, as the tags of one new template."""
        members, name = await self.members(group), options.name or _new_name(group)
        if not shares_volumes:
            _refuse_volumes(members)
        # A run's checkpoint has all its sandboxes in one template, under their IDs.
        is_for_run = name.startswith(names.RUN_CHECKPOINTS)
        await self._runtime.repository_sync.names.refresh_template(name, most=1)

        def name_all(db: Connection) -> list[TaggedSnapshot]:
            with contextlib.suppress(NotFound):
                if not is_for_run and names.template(db, name):
                    raise Conflict(f"'{name}' exists; delete it, or choose another name")
            named = []
            for sandbox, head in zip(saved, heads, strict=True):
                place = place_of(sandbox)
                reference = f"{name}:{sandbox.id if is_for_run else place.name}"
                facts = {_MEMBER: place.model_dump_json(), _SIZE: str(len(saved))}
                own = replace(options, name=reference, metadata={**options.metadata, **facts})
                names.check_usable(db, reference)
                named.append(records.name_snapshot(db, sandbox, head.id, own))
            return named

        with contextlib.ExitStack() as refs:
            async with self._saved(members, self._checkpoint) as saved:
                heads = [
                    refs.enter_context(await self._sandboxes.unnamed_head(each)) for each in saved
                ]
                taken = await self._store.database.run(name_all)
        wait = self._runtime.repository_sync.wait
        await gather_all(
            *(wait(each.handle, "published" if is_for_run else None) for each in taken)
        )
        return taken

    @_operation
    async def fork(
        self, group: str, children: Sequence[Child], seconds: int, *, shares_volumes: bool
    ) -> list[list[Sandbox] | AenvError]:
        """Start copies of a group as it is at one instant. Each copy starts whole or not at all."""
        members = await self.members(group)
        if not shares_volumes:
            _refuse_volumes(members)
        with contextlib.ExitStack() as refs:
            async with self._saved(members, self._checkpoint) as parents:
                for binding in (parent.binding for parent in parents):
                    refs.enter_context(self._store.refs.take(binding.head))
                    refs.enter_context(self._store.refs.take(binding.origin or binding.head))
                time = now()
            count = len(children) * sum(parent.state is State.RUNNING for parent in parents)
            siblings = asyncio.Barrier(max(1, count))

            async def copy(child: Child, parent: Sandbox, place: Membership) -> Sandbox:
                spec = parent.spec.with_more(child.metadata, child.environment)
                spec = replace(spec, options=spec.options.in_group(place))
                binding = VmBinding(parent.binding.head, parent.binding.origin)
                event = f"forked from {parent.id}"
                step = Step("forked", {"parentID": parent.id, "source": [parent.id, time]})
                if parent.state is State.RUNNING:
                    return await self._sandboxes.start_new(
                        spec, binding, event, seconds=seconds, siblings=siblings, step=step
                    )
                paused = Sandbox(names.new_id(), spec, State.PAUSED, now(), now(), binding)
                await self._sandboxes.add_paused(paused, event, step, {Quota.SANDBOXES: 1})
                return paused

            async def fork(child: Child) -> list[Sandbox] | AenvError:
                name = {"group": _new_name(group)}
                places = [place_of(parent).model_copy(update=name) for parent in parents]
                try:
                    pairs = zip(parents, places, strict=True)
                    return await self._start_whole(places, [copy(child, *pair) for pair in pairs])
                except AenvError as error:
                    return error

            # Metadata that is too large must fail before any copy waits for its siblings.
            for child in children:
                for parent in parents:
                    parent.spec.with_more(child.metadata, child.environment)
            return await gather_all(*map(fork, children))

    async def _start_whole(
        self, places: Sequence[Membership], starts: Sequence[Awaitable[Sandbox]]
    ) -> list[Sandbox]:
        """Await the starts of a new group's members. If one fails, end the others."""
        tasks = list(map(asyncio.ensure_future, starts))

        async def end_the_started() -> None:
            for task in tasks:
                if task.done() and not task.cancelled() and not task.exception():
                    with logging_failure("ending a member of a group that did not start"):
                        await self._sandboxes.kill(task.result().id, _NOT_STARTED)

        with self._sandboxes.links.expecting(owners.current.get(), places):
            async with undone_on_failure(end_the_started):
                return await gather_all(*tasks)

    async def _load(self, name: str, refs: contextlib.ExitStack) -> list[_SavedMember]:
        """Return the members of a group's snapshot, which `refs` then keeps."""
        if names.split(name)[1]:
            raise InvalidRequest(f"'{name}' is one member's snapshot; leave out the tag")
        await self._runtime.repository_sync.names.refresh_template(name)
        run = self._store.database.run
        tags = await run(lambda db: names.tags_of(db, names.template(db, name).id))
        # Each has two tags on the node that took it, and one on others.
        found = list({each.snapshot_id: each for each in tags if _MEMBER in each.metadata}.values())
        if not found:
            raise InvalidRequest(
                f"'{name}' is no snapshot of a group; take one with `aenv group snapshot`"
            )
        if {named.metadata.get(_SIZE) for named in found} != {str(len(found))}:
            raise Conflict(f"some of the members' snapshots in '{name}' have been deleted")
        saved = []
        for named in found:
            refs.enter_context(self._store.refs.take(named.snapshot_id))
            head = await self._store.manifest(named.snapshot_id)
            self._runtime.driver_for(head.platform)  # It raises if no VMM here can restore it.
            try:
                membership = Membership.model_validate_json(named.metadata[_MEMBER])
            except ValueError:
                raise Conflict(f"the label {_MEMBER} of '{name}' has been overwritten") from None
            saved.append(_SavedMember(named, head, membership))
        return saved

    async def _create(self, saved: _SavedMember, place: Membership, seconds: int) -> Sandbox:
        return await self._sandboxes.create(saved.named, saved.head.id, saved.spec(place), seconds)

    @_operation
    async def start(self, group: str, snapshot: str, seconds: int) -> None:
        """Start a new group from a group's snapshot, whole or not at all."""
        if await self.find(group):
            raise Conflict(f"the group '{group}' exists; rewind it, or choose another name")
        with contextlib.ExitStack() as refs:
            saved = await self._load(snapshot, refs)
            places = [each.membership.model_copy(update={"group": group}) for each in saved]
            pairs = zip(saved, places, strict=True)
            await self._start_whole(places, [self._create(*pair, seconds) for pair in pairs])

    @_operation
    async def rewind(self, group: str, snapshot: str, seconds: int | None) -> None:
        """Make a group what a snapshot has. Members keep their IDs, and ended ones start anew.

        If a member fails, it is not linked to those that are rewound, and the rewind can be
        repeated.
        """
        members = await self.members(group)
        self._require_here(members)
        present: Mapping[str, Sandbox] = {place_of(each).name: each for each in members}
        is_closed = any(place_of(each).is_closed for each in members)
        left = max(each.ends_at - now() for each in members) // 10**6

        async def restore(saved: _SavedMember, place: Membership) -> None:
            with prefix_errors(f"the group is only partly rewound, so try again: {place.name}"):
                if member := present.get(place.name):
                    await self._sandboxes.rewind(member.id, saved.head, saved.named, seconds, place)
                else:
                    await self._create(saved, place, seconds or max(left, records.TRANSIT_SECONDS))

        with contextlib.ExitStack() as refs:
            saved = await self._load(snapshot, refs)
            changes = {"group": group, "epoch": secrets.token_hex(8), "is_closed": is_closed}
            places = [each.membership.model_copy(update=changes) for each in saved]
            for name in present.keys() - {place.name for place in places}:
                with contextlib.suppress(NotRunning):
                    await self._sandboxes.kill(present[name].id, _NOT_IN_SNAPSHOT)
            with self._sandboxes.links.expecting(owners.current.get(), places):
                await gather_all(*map(restore, saved, places))
