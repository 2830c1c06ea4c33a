"""A sandbox's record, and the queries for it. Each function is part of a transaction."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from sqlalchemy import (
    Connection,
    Row,
    Select,
    Table,
    bindparam,
    delete,
    exists,
    func,
    insert,
    or_,
    select,
    update,
)

from agentenv.errors import NotRunning
from agentenv.runtime import endings
from agentenv.runtime.endings import Ending
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.telemetry import journal, transcript
from agentenv.runtime.telemetry.transcript import Step
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.paging import Page, PageRequest, fetch_page
from agentenv.storage.catalog.schema import now, sandbox_metadata, sandboxes, templates
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.manifest import Inheritance
from agentenv.storage.snapshots.names import TaggedSnapshot

# How long a sandbox has to reach another node, before its retention begins.
TRANSIT_SECONDS = 300
# In the index of metadata, this key has the group that a sandbox is in, or was last in.
GROUP_KEY = "/group"

# Building a statement takes longer than running it, and these are in every operation.
_BY_ID = sandboxes.c.id == bindparam("key")
_GET = select(sandboxes).where(_BY_ID)
_SAVE = update(sandboxes).where(_BY_ID)
_ADD = insert(sandboxes)
_EXPIRED = select(sandboxes.c.id).where(sandboxes.c.expires_at <= bindparam("now"))
_DELETE = delete(sandboxes).where(_BY_ID).returning(sandboxes.c.owner, sandboxes.c.metadata)
_COUNT_SPAWN = (
    update(templates)
    .where(templates.c.id == bindparam("key"))
    .values(spawn_count=templates.c.spawn_count + 1, spawned_at=bindparam("time"))
)


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Ingress(_Frozen):
    """Who may reach a sandbox's ports other than envd's, and how."""

    is_public: bool = True
    reaches_loopback: bool = True
    host_mask: str | None = None
    tls_ports: tuple[int, ...] = ()


class Mount(_Frozen):
    """A volume, and where the guest has it."""

    volume_id: str
    name: str
    path: str


class Membership(_Frozen):
    """A sandbox's place in a group, which is all the sandboxes of one key that name it."""

    group: str
    # Both are unique in the group. The number decides the member's address.
    name: str
    number: int
    aliases: tuple[str, ...] = ()
    # Two members reach each other only if they have one of these in common.
    networks: tuple[str, ...] = ("default",)
    # Whether the group reaches nothing outside itself. Those who join it later are closed too.
    is_closed: bool = False
    # Each rewind of the group begins another, and members of different ones are never linked.
    epoch: str = ""

    def reaches(self, other: "Membership") -> bool:
        """Tell whether this member shares a network with another of its group."""
        return not set(self.networks).isdisjoint(other.networks)


class SandboxOptions(_Frozen):
    """The settings of a sandbox beyond its template and its size."""

    policy: Policy = Policy()
    ingress: Ingress = Ingress()
    # Whether envd's port asks for the access token.
    is_secure: bool = True
    # For how many seconds traffic resumes it when it is paused. With 0, traffic does not.
    wake_seconds: int = 0
    # Whether the pause at its timeout keeps its memory.
    pause_keeps_memory: bool = True
    # How long it may be idle before it hibernates. 0 is for ever, and None the server's setting.
    hibernate_seconds: float | None = None
    retention_seconds: int | None = None
    mounts: tuple[Mount, ...] = ()
    extension: dict[str, Any] = Field(default_factory=dict)
    membership: Membership | None = None

    def in_group(self, membership: Membership | None) -> "SandboxOptions":
        """Return these options for a member of a group, or with None, for a sandbox in none."""
        policy = Policy(internet=False) if membership and membership.is_closed else self.policy
        return self.model_copy(update={"membership": membership, "policy": policy})


@dataclass(frozen=True)
class VmBinding:
    """Where a sandbox's state is: in a snapshot, and in a VMM if it has one."""

    # The latest checkpoint. A sandbox without a VMM is exactly this snapshot.
    head: str
    # The snapshot whose memory the VMM maps, or the last VMM did.
    origin: str | None = None
    # While there is a VMM: the disk's writable layer, the VMM's ID, and the disk's name in blockd.
    upper: str | None = None
    vm_id: str | None = None
    disk: str | None = None


class State(StrEnum):
    """A sandbox's state as clients and the catalog's `state` column have it."""

    RUNNING = "running"
    PAUSED = "paused"


@dataclass(frozen=True)
class SandboxSpec:
    """What a sandbox was asked to be. Its forks inherit it."""

    template_id: str
    alias: str | None
    metadata: dict[str, str]
    environment: dict[str, str]
    on_timeout: Literal["kill", "pause"]
    vcpus: int
    memory_mib: int
    disk_mib: int
    options: SandboxOptions
    owner: str = owners.OPERATOR

    @property
    def inheritance(self) -> Inheritance:
        """What a sandbox that is made from this one's snapshot begins with."""
        return Inheritance(
            environment=self.environment,
            policy=self.options.policy.model_dump(mode="json"),
            ingress=self.options.ingress.model_dump(mode="json"),
        )

    def with_more(
        self, metadata: Mapping[str, str], environment: Mapping[str, str]
    ) -> "SandboxSpec":
        """Return this spec as a fork gets it: with more metadata and variables, in no group."""
        return replace(
            self,
            metadata=names.merged_metadata(self.metadata, metadata),
            environment={**self.environment, **environment},
            options=self.options.in_group(None),
        )


@dataclass(frozen=True)
class SnapshotOptions:
    """How a user's snapshot is taken and known. Without `memory`, only the disk is kept."""

    name: str | None = None
    memory: bool = True
    expires_at: int | None = None
    # The snapshot has this on top of its sandbox's.
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sandbox:
    """A sandbox's row of the catalog. Times are Unix microseconds."""

    __pydantic_config__ = ConfigDict(serialize_by_alias=True)

    id: str
    spec: SandboxSpec
    state: State
    started_at: int
    # The deadline of a running sandbox, or when a paused one was paused.
    ends_at: int
    # Repositories and the cluster's database store it under the name "placement".
    binding: Annotated[VmBinding, Field(alias="placement")]
    idempotency_key: str | None = None
    # While there is no VMM: how many frames of each command's output have reached a client.
    received: dict[int, int] = field(default_factory=dict)
    resumed_at: int = 0
    # Since when the sandbox hibernates, and for how long it had hibernated before that.
    hibernated_at: int | None = None
    hibernated_for: int = 0

    @property
    def environment(self) -> dict[str, str]:
        """The variables that every command in this sandbox gets."""
        identity = {"E2B_SANDBOX_ID": self.id, "E2B_TEMPLATE_ID": self.spec.template_id}
        return {"E2B_SANDBOX": "true", **identity, **self.spec.environment}

    @property
    def membership(self) -> Membership | None:
        """The sandbox's place in its group, if it is in one."""
        return self.spec.options.membership

    @property
    def index(self) -> list[dict[str, str]]:
        """The rows by which a filter finds it: one for each item of metadata, and its group's."""
        group = {GROUP_KEY: self.membership.group} if self.membership else {}
        pairs = (self.spec.metadata | group).items()
        return [{"sandbox_id": self.id, "key": key, "value": value} for key, value in pairs]

    @property
    def expires_at(self) -> int | None:
        """When a paused sandbox is deleted, if it has a retention."""
        retention = self.spec.options.retention_seconds
        if retention is None or self.state is State.RUNNING:
            return None
        return self.ends_at + retention * 10**6

    @property
    def is_restoring(self) -> bool:
        """Whether it has no VMM only because a snapshot has taken that over.

        The catalog has no column for this. It is stored as a hibernation that has no origin.
        """
        return self.hibernated_at is not None and self.binding.origin is None

    def awake(self) -> "Sandbox":
        """Return this record with its present hibernation ended, and added to the total."""
        slept = now() - self.hibernated_at if self.hibernated_at and not self.is_restoring else 0
        return replace(self, hibernated_at=None, hibernated_for=self.hibernated_for + slept)

    def as_running(self, binding: VmBinding) -> "Sandbox":
        """Return this record as it is once the VMM in `binding` runs the guest."""
        return replace(self.awake(), state=State.RUNNING, binding=binding, received={})

    def as_paused(self, binding: VmBinding, received: dict[int, int]) -> "Sandbox":
        """Return this record as it is once the sandbox is paused."""
        paused = replace(self.awake(), state=State.PAUSED, ends_at=now())
        return replace(paused, binding=binding, received=received)

    def in_transit(self) -> "Sandbox":
        """Return a paused record whose retention cannot run out on the way to another node."""
        return replace(self, ends_at=deadline(TRANSIT_SECONDS))

    def as_hibernated(self, binding: VmBinding, received: dict[int, int]) -> "Sandbox":
        """Return this record as it is once the sandbox hibernates. `binding` keeps its origin."""
        return replace(self, hibernated_at=now(), binding=binding, received=received)

    def as_restoring(self, head: str, received: dict[int, int]) -> "Sandbox":
        """Return this record as it is while the sandbox waits for a fresh VMM."""
        return self.as_hibernated(VmBinding(head), received)

    def with_options(self, **changes: object) -> "Sandbox":
        """Return this record with some of its options changed."""
        options = self.spec.options.model_copy(update=changes)
        return replace(self, spec=replace(self.spec, options=options))


SANDBOX_JSON = TypeAdapter(Sandbox)


@dataclass(frozen=True)
class SandboxFilter:
    """Which sandboxes a list is to have."""

    states: Collection[State] = tuple(State)
    metadata: Mapping[str, str] = field(default_factory=dict)
    template: str | None = None
    started_after: int | None = None
    id_prefix: str = ""
    # A group's name, or "" for any group. Sandboxes that have left it may match too.
    group: str | None = None


def deadline(seconds: int) -> int:
    """Return the time that is so many seconds from now."""
    return now() + seconds * 10**6


def _from_row(row: Row[Any]) -> Sandbox:
    values = {each.name: getattr(row, each.name) for each in fields(SandboxSpec)}
    values["options"] = SandboxOptions.model_validate(row.options)
    return Sandbox(
        id=row.id,
        spec=SandboxSpec(**values),
        resumed_at=row.resumed_at,
        state=State(row.state),
        started_at=row.started_at,
        ends_at=row.ends_at,
        binding=VmBinding(row.head, row.origin, row.upper, row.vm_id, row.disk),
        hibernated_at=row.hibernated_at,
        hibernated_for=row.hibernated_for,
        idempotency_key=row.idempotency_key,
        received=dict(row.received),
    )


def _mutable_columns(sandbox: Sandbox) -> dict[str, Any]:
    return {
        **vars(sandbox.spec),
        **vars(sandbox.binding),
        "options": sandbox.spec.options.model_dump(mode="json"),
        "state": sandbox.state,
        "ends_at": sandbox.ends_at,
        "received": list(sandbox.received.items()),
        "resumed_at": sandbox.resumed_at,
        "expires_at": sandbox.expires_at,
        "hibernated_at": sandbox.hibernated_at,
        "hibernated_for": sandbox.hibernated_for,
    }


def add(db: Connection, sandbox: Sandbox) -> None:
    """Add a new sandbox, and count it as a use of its template."""
    values = {"started_at": sandbox.started_at, "idempotency_key": sandbox.idempotency_key}
    db.execute(_ADD, {"id": sandbox.id, **values, **_mutable_columns(sandbox)})
    db.execute(_COUNT_SPAWN, {"key": sandbox.spec.template_id, "time": sandbox.started_at})
    if rows := sandbox.index:
        db.execute(insert(sandbox_metadata), rows)


def save(db: Connection, sandbox: Sandbox) -> None:
    """Overwrite a sandbox's row."""
    db.execute(_SAVE, {"key": sandbox.id, **_mutable_columns(sandbox)})
    index_group(db, sandbox_metadata, sandbox)


def index_group(db: Connection, pairs: Table, sandbox: Sandbox) -> None:
    """Note a sandbox's group in a node's or a cluster's index, since it may have just joined."""
    if sandbox.membership:
        place = {"sandbox_id": sandbox.id, "key": GROUP_KEY}
        db.execute(delete(pairs).filter_by(**place))
        db.execute(insert(pairs), place | {"value": sandbox.membership.group})


def name_snapshot(
    db: Connection, sandbox: Sandbox, snapshot_id: str, options: SnapshotOptions
) -> TaggedSnapshot:
    """Make a snapshot of a sandbox known to its user, under a handle and perhaps a name."""
    named = names.bind(
        db,
        options.name,
        snapshot_id,
        sandbox_id=sandbox.id,
        expires_at=options.expires_at,
        metadata=names.merged_metadata(sandbox.spec.metadata, options.metadata),
    )
    snapshot = names.with_tags(db, named)
    handle = snapshot.handle
    journal.note(db, sandbox.id, f"snapshot {handle.reference} taken")
    step = Step("snapshot", {"snapshotID": handle.reference}, handle.created_at)
    transcript.add(db, sandbox.id, sandbox.spec.owner, step)
    return snapshot


def quota_needs(sandbox: Sandbox, *, is_new: bool) -> dict[Quota, int]:
    """Return how much of its owner's quotas a sandbox takes when it starts to run."""
    spec = sandbox.spec
    needs = {Quota.RUNNING: 1, Quota.VCPUS: spec.vcpus, Quota.MEMORY: spec.memory_mib}
    if is_new:
        needs[Quota.SANDBOXES] = 1
    return needs


def require_quota(db: Connection, sandbox: Sandbox, *, is_new: bool) -> None:
    """Raise unless the owner's quotas have room for the sandbox to run."""
    needs = quota_needs(sandbox, is_new=is_new)
    if is_new:
        # Bytes are counted on each node, and so are not among what a cluster grants.
        needs[Quota.STORAGE] = 1
    owners.require_room(db, sandbox.spec.owner, needs, but_sandbox=sandbox.id)


def end(db: Connection, sandbox_id: str, ending: Ending, spec: SandboxSpec | None = None) -> None:
    """Replace a sandbox's row by its ending. `spec` is for one that never had a row."""
    known = db.execute(_DELETE, {"key": sandbox_id}).first() or spec
    owner, metadata = (known.owner, known.metadata) if known else (owners.OPERATOR, {})
    journal.note(db, sandbox_id, f"ended: {ending.message}")
    transcript.add(db, sandbox_id, owner, Step("ended", dict(vars(ending))))
    endings.add(db, sandbox_id, owner, ending, metadata)


def get(db: Connection, sandbox_id: str) -> Sandbox:
    """Return a sandbox's record, or raise NotRunning with the reason why there is none."""
    row = db.execute(_GET, {"key": sandbox_id}).first()
    if row and owners.may_see(row.owner):
        return _from_row(row)
    if ended := endings.find(db, sandbox_id):
        raise NotRunning(sandbox_id, str(ended.ending))
    raise endings.unknown(sandbox_id)


def with_key(db: Connection, idempotency_key: str) -> Sandbox | None:
    """Return the sandbox that was created with this Idempotency-Key, if it still exists."""
    query = select(sandboxes).where(sandboxes.c.idempotency_key == idempotency_key)
    row = db.execute(query).first()
    return _from_row(row) if row else None


def running(db: Connection) -> list[Sandbox]:
    """List the sandboxes that clients see as running."""
    query = select(sandboxes).where(sandboxes.c.state == State.RUNNING)
    return [_from_row(row) for row in db.execute(query)]


def expired(db: Connection) -> list[str]:
    """List the IDs of the paused sandboxes whose retention has run out."""
    return list(db.scalars(_EXPIRED, {"now": now()}))


def ids(db: Connection) -> list[str]:
    """List the IDs of all sandboxes."""
    return list(db.scalars(select(sandboxes.c.id)))


def totals(db: Connection, state: State) -> tuple[int, int, int]:
    """Return the number of sandboxes in a state, their vCPUs, and their MiB of memory."""
    sums = (func.coalesce(func.sum(sandboxes.c[name]), 0) for name in ("vcpus", "memory_mib"))
    count, vcpus, memory = db.execute(select(func.count(), *sums).filter_by(state=state)).one()
    return count, vcpus, memory


def matching(wanted: SandboxFilter, table: Table, pairs: Table) -> Select[Any]:
    """Build the query for a filter, on a node's tables or on a cluster's, which are alike."""
    columns = table.c
    query = select(table).where(owners.visible(columns.owner))
    if wanted.id_prefix:
        # IDs are hexadecimal, so this holds in any collation.
        query = query.where(columns.id.between(wanted.id_prefix, f"{wanted.id_prefix}g"))
        query = query.where(columns.id.startswith(wanted.id_prefix, autoescape=True))
    if set(wanted.states) != set(State):
        query = query.where(columns.state.in_(wanted.states))
    pair = pairs.c
    for key, value in wanted.metadata.items():
        query = query.where(
            exists().where(pair.sandbox_id == columns.id, pair.key == key, pair.value == value)
        )
    if wanted.group is not None:
        named = [pair.value == wanted.group] if wanted.group else []
        query = query.where(
            columns.id.in_(select(pair.sandbox_id).where(pair.key == GROUP_KEY, *named))
        )
    if name := wanted.template:
        query = query.where(or_(columns.template_id == name, columns.alias == name))
    if wanted.started_after is not None:
        query = query.where(columns.started_at >= wanted.started_after)
    return query


def search(db: Connection, wanted: SandboxFilter, request: PageRequest) -> Page[Sandbox]:
    """Return one page of the sandboxes that match a filter."""
    query = matching(wanted, sandboxes, sandbox_metadata)
    return fetch_page(db, query, (sandboxes.c.started_at, sandboxes.c.id), request, _from_row)
