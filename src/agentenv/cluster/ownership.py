"""Which node owns which sandbox. Each function is part of a transaction of the cluster's."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, Row, delete, exists, func, insert, or_, select, update

from agentenv.cluster import nodes
from agentenv.errors import NotRunning, OnAnotherNode
from agentenv.runtime import endings, records
from agentenv.runtime.endings import Ending
from agentenv.runtime.records import Sandbox, SandboxFilter, State
from agentenv.runtime.repository_ownership import SANDBOX_JSON
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.cluster_schema import placement_metadata, placements
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.paging import Page, PageRequest, fetch_page
from agentenv.storage.catalog.schema import api_keys
from agentenv.storage.catalog.schema import endings as ended_sandboxes
from agentenv.storage.catalog.shared import upsert

_IS_FREE = (placements.c.state == State.PAUSED) & placements.c.is_published


@dataclass(frozen=True)
class SandboxStatus:
    """A sandbox, as its node has it."""

    sandbox: Sandbox
    is_published: bool = False
    is_moving: bool = False
    ancestor: str | None = None
    platform: dict[str, Any] | None = None


def sandbox_of(row: Row[Any]) -> Sandbox:
    return SANDBOX_JSON.validate_python(row.record)


def values_of(node_id: str, standing: SandboxStatus) -> dict[str, Any]:
    sandbox, spec = standing.sandbox, standing.sandbox.spec
    # Its variables may be secrets, and no list shows them.
    record = SANDBOX_JSON.dump_python(
        replace(sandbox, spec=replace(spec, environment={})), mode="json"
    )
    values = {name: getattr(spec, name) for name in ("owner", "template_id", "alias", "vcpus")}
    values |= {name: getattr(sandbox, name) for name in ("state", "started_at", "expires_at")}
    values |= {name: value for name, value in vars(standing).items() if name != "sandbox"}
    return values | {"node_id": node_id, "memory_mib": spec.memory_mib, "record": record}


def _add(db: Connection, node_id: str, standing: SandboxStatus) -> bool:
    """Unless it is there, or has ended."""
    sandbox = standing.sandbox
    if db.scalar(select(exists().where(ended_sandboxes.c.sandbox_id == sandbox.id))):
        return False
    values = {"id": sandbox.id, "idempotency_key": sandbox.idempotency_key}
    change = upsert(db, placements).values(values | values_of(node_id, standing))
    if not db.scalar(change.on_conflict_do_nothing().returning(placements.c.id)):
        return False
    pairs = sandbox.spec.metadata.items()
    if rows := [{"sandbox_id": sandbox.id, "key": key, "value": value} for key, value in pairs]:
        db.execute(insert(placement_metadata), rows)
    return True


def put(db: Connection, node_id: str, standing: SandboxStatus) -> bool:
    """False if it is another node's. The node has made sure of its lease."""
    # A node that has only read it from the repository takes nothing by that.
    is_taken = [] if standing.is_published else [_IS_FREE]
    change = update(placements).filter_by(id=standing.sandbox.id)
    change = change.where(or_(placements.c.node_id == node_id, *is_taken))
    was_there = db.execute(change.values(values_of(node_id, standing))).rowcount
    return bool(was_there) or _add(db, node_id, standing)


def usage(db: Connection, owner: str, but_sandbox: str = "") -> dict[Quota, int]:
    columns = placements.c
    query = select(
        columns.state, func.count(), func.sum(columns.vcpus), func.sum(columns.memory_mib)
    )
    query = query.where(columns.owner == owner, columns.id != but_sandbox).group_by(columns.state)
    totals = {state: list(map(int, sums)) for state, *sums in db.execute(query)}
    running = zip(
        (Quota.RUNNING, Quota.VCPUS, Quota.MEMORY), totals.get(State.RUNNING, [0] * 3), strict=True
    )
    return {**dict(running), Quota.SANDBOXES: sum(each[0] for each in totals.values())}


def claim(db: Connection, node_id: str, standing: SandboxStatus, more: dict[Quota, int]) -> None:
    """Before a node runs it. Afterwards no other can, unless this one publishes it again."""
    sandbox = standing.sandbox
    nodes.require_lease(db, node_id)
    if owner := sandbox.spec.owner:
        # The lock makes an owner's starts count each other.
        limits = db.scalar(select(api_keys.c.quotas).filter_by(name=owner).with_for_update())
        used = functools.cache(lambda: usage(db, owner, sandbox.id))
        owners.check(owner, limits or {}, more, lambda quota: used()[quota])
    if not put(db, node_id, standing):
        if ended := endings.find(db, sandbox.id):
            raise NotRunning(sandbox.id, str(ended.ending))
        raise OnAnotherNode(
            f"sandbox {sandbox.id}, or one with its Idempotency-Key, is on another node"
        )


def end(db: Connection, node_id: str | None, sandbox_id: str, ending: Ending) -> None:
    """Unless it is another node's. With no node, whoever's it is."""
    change = delete(placements).filter_by(id=sandbox_id).returning(placements.c.owner)
    if node_id:
        change = change.where(or_(placements.c.node_id == node_id, _IS_FREE))
    if (owner := db.scalar(change)) is not None:
        endings.add(db, sandbox_id, owner, ending, node_id)


def release(db: Connection, node_id: str, sandbox_id: str) -> None:
    """For one that the node neither has nor has ended: another has taken it, or it never began."""
    own = placements.c.id == sandbox_id, placements.c.node_id == node_id
    db.execute(update(placements).where(*own, _IS_FREE).values(node_id=None, is_moving=False))
    db.execute(delete(placements).where(*own))


def find(db: Connection, sandbox_id: str) -> Row[Any] | None:
    query = select(placements).filter_by(id=sandbox_id).where(owners.visible(placements.c.owner))
    return db.execute(query).first()


def with_key(db: Connection, idempotency_key: str) -> Row[Any] | None:
    return db.execute(select(placements).filter_by(idempotency_key=idempotency_key)).first()


def ids(db: Connection, node_id: str | None = None) -> list[str]:
    query = select(placements.c.id)
    return list(db.scalars(query.filter_by(node_id=node_id) if node_id else query))


def search(db: Connection, wanted: SandboxFilter, request: PageRequest) -> Page[Sandbox]:
    query = records.matching(wanted, placements, placement_metadata)
    return fetch_page(db, query, (placements.c.started_at, placements.c.id), request, sandbox_of)
