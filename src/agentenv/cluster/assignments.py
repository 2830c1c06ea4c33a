"""Which node owns which sandbox. Each function is part of a transaction of the cluster's."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, Row, delete, exists, func, insert, or_, select, update

from agentenv.cluster import nodes
from agentenv.errors import Conflict, NotRunning, OnAnotherNode
from agentenv.runtime import endings, records
from agentenv.runtime.endings import Ending
from agentenv.runtime.records import SANDBOX_JSON, Sandbox, SandboxFilter, State
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.paging import Page, PageRequest, fetch_page
from agentenv.storage.catalog.schema import api_keys, placement_metadata, placements
from agentenv.storage.catalog.schema import endings as ended_sandboxes
from agentenv.storage.catalog.shared import upsert

# Any node may claim such a sandbox.
_IS_FREE = (placements.c.state == State.PAUSED) & placements.c.is_published


@dataclass(frozen=True)
class SandboxStatus:
    """A sandbox as its node reports it. `placements` has a column for each other field."""

    sandbox: Sandbox
    is_published: bool = False
    is_moving: bool = False
    ancestor: str | None = None
    platform: dict[str, Any] | None = None


def sandbox_of(row: Row[Any]) -> Sandbox:
    """Return the sandbox in a row of `placements`. It has no environment variables."""
    return SANDBOX_JSON.validate_python(row.record)


def values_of(node_id: str, status: SandboxStatus) -> dict[str, Any]:
    """Return the columns of `placements` that change."""
    sandbox = status.sandbox
    spec = status.sandbox.spec
    # Its variables may be secrets, and no list shows them.
    public = replace(sandbox, spec=replace(spec, environment={}))
    record = SANDBOX_JSON.dump_python(public, mode="json")
    values = {name: getattr(spec, name) for name in ("owner", "template_id", "alias", "vcpus")}
    values |= {name: getattr(sandbox, name) for name in ("state", "started_at", "expires_at")}
    values |= {name: value for name, value in vars(status).items() if name != "sandbox"}
    return values | {"node_id": node_id, "memory_mib": spec.memory_mib, "record": record}


def _add(db: Connection, node_id: str, status: SandboxStatus) -> bool:
    """Add a sandbox's row unless it exists or the sandbox has ended, and return whether it did."""
    sandbox = status.sandbox
    if db.scalar(select(exists().where(ended_sandboxes.c.sandbox_id == sandbox.id))):
        return False
    values = {"id": sandbox.id, "idempotency_key": sandbox.idempotency_key}
    change = upsert(db, placements).values(values | values_of(node_id, status))
    if not db.scalar(change.on_conflict_do_nothing().returning(placements.c.id)):
        return False
    if rows := sandbox.index:
        db.execute(insert(placement_metadata), rows)
    return True


def put(db: Connection, node_id: str, status: SandboxStatus) -> bool:
    """Record a sandbox as this node's, or return False if it is another's. It needs the lease."""
    # A node that has only read it from the repository takes nothing by that.
    or_if_free = [] if status.is_published else [_IS_FREE]
    change = update(placements).filter_by(id=status.sandbox.id)
    change = change.where(or_(placements.c.node_id == node_id, *or_if_free))
    was_there = db.execute(change.values(values_of(node_id, status))).rowcount
    if was_there:
        records.index_group(db, placement_metadata, status.sandbox)
    return bool(was_there) or _add(db, node_id, status)


def usage(db: Connection, owner: str, but_sandbox: str = "") -> dict[Quota, int]:
    """Return how much of its quotas on sandboxes an owner uses in the cluster."""
    columns = placements.c
    sums = func.count(), func.sum(columns.vcpus), func.sum(columns.memory_mib)
    query = select(columns.state, *sums)
    query = query.where(columns.owner == owner, columns.id != but_sandbox).group_by(columns.state)
    totals = {state: list(map(int, values)) for state, *values in db.execute(query)}
    count, vcpus, memory = totals.get(State.RUNNING, (0, 0, 0))
    running = {Quota.RUNNING: count, Quota.VCPUS: vcpus, Quota.MEMORY: memory}
    return running | {Quota.SANDBOXES: sum(values[0] for values in totals.values())}


def claim(db: Connection, node_id: str, status: SandboxStatus, more: dict[Quota, int]) -> None:
    """Make a sandbox this node's alone, within its quotas, until the node publishes it again."""
    sandbox = status.sandbox
    nodes.require_lease(db, node_id)
    if owner := sandbox.spec.owner:
        # The lock makes an owner's starts count each other.
        limits = db.scalar(select(api_keys.c.quotas).filter_by(name=owner).with_for_update())
        used = functools.cache(lambda: usage(db, owner, sandbox.id))
        owners.check(owner, limits or {}, more, lambda quota: used()[quota])
    if sandbox.membership and sandbox.state is State.RUNNING:
        group = sandbox.membership.group
        for row in of_group(db, sandbox.spec.owner, group):
            if row.state == State.RUNNING and row.node_id != node_id:
                raise Conflict(f"the group '{group}' runs on another node; use a gateway")
    if not put(db, node_id, status):
        if ended := endings.find(db, sandbox.id):
            raise NotRunning(sandbox.id, str(ended.ending))
        raise OnAnotherNode(
            f"sandbox {sandbox.id}, or one with its Idempotency-Key, is on another node"
        )


def is_available(db: Connection, node_id: str, sandbox_id: str) -> bool:
    """Tell whether the cluster has a sandbox that this node may claim. Raise if another has it."""
    may_claim = or_(placements.c.node_id.is_not_distinct_from(node_id), _IS_FREE)
    found = db.execute(select(may_claim).where(placements.c.id == sandbox_id)).first()
    if found and not found[0]:
        raise OnAnotherNode(f"sandbox {sandbox_id} is on another node")
    return found is not None


def end(db: Connection, node_id: str | None, sandbox_id: str, ending: Ending) -> None:
    """Record a sandbox's end, unless it is another node's. With no node, end it regardless."""
    change = delete(placements).filter_by(id=sandbox_id).returning(placements)
    if node_id:
        change = change.where(or_(placements.c.node_id == node_id, _IS_FREE))
    if row := db.execute(change).first():
        endings.add(db, sandbox_id, row.owner, ending, sandbox_of(row).spec.metadata, node_id)


def release(db: Connection, node_id: str, sandbox_id: str) -> None:
    """Disown a sandbox that the node neither has nor has ended: it was taken, or never began."""
    own = placements.c.id == sandbox_id, placements.c.node_id == node_id
    db.execute(update(placements).where(*own, _IS_FREE).values(node_id=None, is_moving=False))
    db.execute(delete(placements).where(*own))


def find(db: Connection, sandbox_id: str) -> Row[Any] | None:
    """Return a sandbox's row, if the current owner may see it."""
    query = select(placements).filter_by(id=sandbox_id).where(owners.visible(placements.c.owner))
    return db.execute(query).first()


def of_group(db: Connection, owner: str, group: str) -> list[Row[Any]]:
    """Return the rows of a group's members, with the running ones first."""
    query = records.matching(SandboxFilter(group=group), placements, placement_metadata)
    rows = db.execute(query.where(placements.c.owner == owner).order_by(placements.c.id))
    members = [row for row in rows if sandbox_of(row).membership]
    return sorted(members, key=lambda row: row.state != State.RUNNING)


def with_key(db: Connection, idempotency_key: str) -> Row[Any] | None:
    """Return the row of the sandbox that was created with an Idempotency-Key."""
    return db.execute(select(placements).filter_by(idempotency_key=idempotency_key)).first()


def ids(db: Connection, node_id: str | None = None) -> list[str]:
    """Return the IDs of one node's sandboxes, or of all."""
    query = select(placements.c.id)
    return list(db.scalars(query.filter_by(node_id=node_id) if node_id else query))


def search(db: Connection, wanted: SandboxFilter, request: PageRequest) -> Page[Sandbox]:
    """Return a page of the sandboxes that match a filter."""
    query = records.matching(wanted, placements, placement_metadata)
    return fetch_page(db, query, (placements.c.started_at, placements.c.id), request, sandbox_of)
