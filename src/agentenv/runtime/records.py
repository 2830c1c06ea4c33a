"""Sandboxes in the catalog. Each function is part of a transaction."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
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

from agentenv.errors import NotRunning, TooLarge
from agentenv.runtime import endings
from agentenv.runtime.endings import Ending
from agentenv.runtime.network.policy import Policy
from agentenv.runtime.telemetry import journal
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.paging import Page, PageRequest, fetch_page
from agentenv.storage.catalog.schema import now, sandbox_metadata, sandboxes, templates

_LARGEST_METADATA = 1 << 20

# Building a statement takes longer than running it, and these are in every operation.
_BY_ID = sandboxes.c.id == bindparam("key")
_GET, _SAVE, _ADD = (
    select(sandboxes).where(_BY_ID),
    update(sandboxes).where(_BY_ID),
    insert(sandboxes),
)
_DELETE = delete(sandboxes).where(_BY_ID).returning(sandboxes.c.owner)
_COUNT_SPAWN = (
    update(templates)
    .where(templates.c.id == bindparam("key"))
    .values(spawn_count=templates.c.spawn_count + 1, spawned_at=bindparam("time"))
)


@dataclass(frozen=True)
class VmBinding:
    """The catalog's columns of the same names explain them."""

    head: str
    origin: str | None = None
    upper: str | None = None
    vm_id: str | None = None
    disk: str | None = None


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Ingress(_Frozen):
    """For its ports, envd's aside."""

    is_public: bool = True
    reaches_loopback: bool = True
    host_mask: str | None = None
    tls_ports: tuple[int, ...] = ()


class Mount(_Frozen):
    volume_id: str
    name: str
    path: str


class SandboxOptions(_Frozen):
    policy: Policy = Policy()
    ingress: Ingress = Ingress()
    # Whether envd's port asks for the access token.
    is_secure: bool = True
    # For how long traffic wakes it, or 0 if it does not.
    wake_seconds: int = 0
    # At its timeout.
    pause_keeps_memory: bool = True
    # How long it may be idle before it hibernates. 0 for ever, and None as the server has it.
    hibernate_seconds: float | None = None
    retention_seconds: int | None = None
    mounts: tuple[Mount, ...] = ()
    extension: dict[str, Any] = Field(default_factory=dict)


class State(StrEnum):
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

    def with_metadata(self, more: Mapping[str, str]) -> "SandboxSpec":
        metadata = {**self.metadata, **more}
        if sum(map(len, (*metadata, *metadata.values()))) > _LARGEST_METADATA:
            raise TooLarge(
                f"with its parent's, the metadata is over {_LARGEST_METADATA} characters"
            )
        return replace(self, metadata=metadata)


@dataclass(frozen=True)
class Sandbox:
    __pydantic_config__ = ConfigDict(serialize_by_alias=True)

    id: str
    spec: SandboxSpec
    state: State
    started_at: int
    ends_at: int
    # Repositories and the cluster's database store it under the name "placement".
    binding: Annotated[VmBinding, Field(alias="placement")]
    idempotency_key: str | None = None
    received: dict[int, int] = field(default_factory=dict)
    resumed_at: int = 0
    hibernated_at: int | None = None
    hibernated_for: int = 0

    @property
    def environment(self) -> dict[str, str]:
        identity = {"E2B_SANDBOX_ID": self.id, "E2B_TEMPLATE_ID": self.spec.template_id}
        return {"E2B_SANDBOX": "true", **identity, **self.spec.environment}

    @property
    def expires_at(self) -> int | None:
        """`ends_at` is when a paused one was paused."""
        kept = self.spec.options.retention_seconds
        return None if kept is None or self.state is State.RUNNING else self.ends_at + kept * 10**6

    @property
    def is_restoring(self) -> bool:
        """A snapshot has taken its VMM over, and it hibernates only until it has a fresh one."""
        return self.hibernated_at is not None and self.binding.origin is None

    def awake(self) -> "Sandbox":
        slept = now() - self.hibernated_at if self.hibernated_at and not self.is_restoring else 0
        return replace(self, hibernated_at=None, hibernated_for=self.hibernated_for + slept)

    def with_options(self, **changes: object) -> "Sandbox":
        options = self.spec.options.model_copy(update=changes)
        return replace(self, spec=replace(self.spec, options=options))


@dataclass(frozen=True)
class SandboxFilter:
    states: Collection[State] = tuple(State)
    metadata: Mapping[str, str] = field(default_factory=dict)
    template: str | None = None
    started_after: int | None = None
    id_prefix: str = ""


def deadline(seconds: int) -> int:
    return now() + seconds * 10**6


def _sandbox(row: Row[Any]) -> Sandbox:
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


def _changeable(sandbox: Sandbox) -> dict[str, Any]:
    received = list(sandbox.received.items())
    values = {"state": sandbox.state, "ends_at": sandbox.ends_at, "received": received}
    times = {"resumed_at": sandbox.resumed_at, "expires_at": sandbox.expires_at}
    times |= {"hibernated_at": sandbox.hibernated_at, "hibernated_for": sandbox.hibernated_for}
    spec = vars(sandbox.spec) | {"options": sandbox.spec.options.model_dump(mode="json")}
    return values | times | spec | vars(sandbox.binding)


def add(db: Connection, sandbox: Sandbox) -> None:
    values = {"started_at": sandbox.started_at, "idempotency_key": sandbox.idempotency_key}
    values |= {"id": sandbox.id} | _changeable(sandbox)
    db.execute(_ADD, values)
    db.execute(_COUNT_SPAWN, {"key": sandbox.spec.template_id, "time": sandbox.started_at})
    pairs = sandbox.spec.metadata.items()
    if rows := [{"sandbox_id": sandbox.id, "key": key, "value": value} for key, value in pairs]:
        db.execute(insert(sandbox_metadata), rows)


def save(db: Connection, sandbox: Sandbox, *events: str) -> None:
    db.execute(_SAVE, {"key": sandbox.id, **_changeable(sandbox)})
    journal.note(db, sandbox.id, *events)


def move_paused(sandbox: Sandbox, db: Connection, snapshot_id: str) -> None:
    """To a snapshot that has none of its processes."""
    save(db, replace(sandbox, binding=VmBinding(snapshot_id), received={}))


def needs_of(sandbox: Sandbox) -> dict[Quota, int]:
    """For it to run."""
    more = {
        Quota.RUNNING: 1,
        Quota.VCPUS: sandbox.spec.vcpus,
        Quota.MEMORY: sandbox.spec.memory_mib,
    }
    return more | ({} if sandbox.resumed_at else {Quota.SANDBOXES: 1})


def require_quota(db: Connection, sandbox: Sandbox) -> None:
    owners.require_room(db, sandbox.spec.owner, needs_of(sandbox), but_sandbox=sandbox.id)


def end(db: Connection, sandbox_id: str, ending: Ending) -> None:
    owner = db.scalar(_DELETE, {"key": sandbox_id}) or owners.OPERATOR
    journal.note(db, sandbox_id, f"ended: {ending.message}")
    endings.add(db, sandbox_id, owner, ending)


def get(db: Connection, sandbox_id: str) -> Sandbox:
    if (row := db.execute(_GET, {"key": sandbox_id}).first()) and owners.may_see(row.owner):
        return _sandbox(row)
    if ended := endings.find(db, sandbox_id):
        raise NotRunning(sandbox_id, str(ended.ending))
    raise endings.unknown(sandbox_id)


def with_key(db: Connection, idempotency_key: str) -> Sandbox | None:
    query = select(sandboxes).where(sandboxes.c.idempotency_key == idempotency_key)
    row = db.execute(query).first()
    return _sandbox(row) if row else None


def running(db: Connection) -> list[Sandbox]:
    query = select(sandboxes).where(sandboxes.c.state == State.RUNNING)
    return [_sandbox(row) for row in db.execute(query)]


def expired(db: Connection) -> list[str]:
    return list(db.scalars(select(sandboxes.c.id).where(sandboxes.c.expires_at <= now())))


def ids(db: Connection) -> list[str]:
    return list(db.scalars(select(sandboxes.c.id)))


def totals(db: Connection, state: State) -> tuple[int, int, int]:
    """How many there are, their vCPUs, and their MiB of memory."""
    sums = (func.coalesce(func.sum(sandboxes.c[name]), 0) for name in ("vcpus", "memory_mib"))
    count, vcpus, memory = db.execute(select(func.count(), *sums).filter_by(state=state)).one()
    return count, vcpus, memory


def matching(wanted: SandboxFilter, table: Table, pairs: Table) -> Select[Any]:
    """A cluster's tables have the same columns for this."""
    columns = table.c
    query = select(table).where(owners.visible(columns.owner))
    if wanted.id_prefix:
        # IDs are hexadecimal, so this holds in any collation.
        query = query.where(columns.id.between(wanted.id_prefix, f"{wanted.id_prefix}g"))
        query = query.where(columns.id.startswith(wanted.id_prefix, autoescape=True))
    if set(wanted.states) != set(State):
        query = query.where(columns.state.in_(wanted.states))
    for key, value in wanted.metadata.items():
        pair = pairs.c
        query = query.where(
            exists().where(pair.sandbox_id == columns.id, pair.key == key, pair.value == value)
        )
    if name := wanted.template:
        query = query.where(or_(columns.template_id == name, columns.alias == name))
    if wanted.started_after is not None:
        query = query.where(columns.started_at >= wanted.started_after)
    return query


def search(db: Connection, wanted: SandboxFilter, request: PageRequest) -> Page[Sandbox]:
    query = matching(wanted, sandboxes, sandbox_metadata)
    return fetch_page(db, query, (sandboxes.c.started_at, sandboxes.c.id), request, _sandbox)
