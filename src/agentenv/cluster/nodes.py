"""Nodes and their leases. Each function is part of a transaction of the cluster's."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Self

from sqlalchemy import ColumnElement, Connection, Row, Select, select, update

from agentenv.errors import ClusterUnreachable
from agentenv.storage.catalog.cluster_schema import homes, nodes
from agentenv.storage.catalog.schema import facts
from agentenv.storage.catalog.shared import clock, upsert
from agentenv.storage.snapshots.manifest import Platform


class NodeState(StrEnum):
    READY = auto()
    # It is sent nothing new.
    DRAINING = auto()
    # It has left, or its lease ran out. Whatever only it had is lost.
    GONE = auto()


@dataclass(frozen=True)
class NodeRecord:
    id: str
    url: str
    authority: str | None
    state: NodeState
    room: int
    load: float
    platforms: list[dict[str, Any]]

    @classmethod
    def of(cls, row: Row[Any]) -> Self:
        capacity = row.room, row.load, row.platforms
        return cls(row.id, row.url, row.authority, NodeState(row.state), *capacity)

    def __str__(self) -> str:
        return f"node {self.id[:12]}"

    def can_restore(self, saved: dict[str, Any] | None) -> bool:
        return not saved or any(
            Platform(**each).can_restore(Platform(**saved)) for each in self.platforms
        )


MEMBERS: Select[Any] = select(*(column for column in nodes.c if column is not nodes.c.report))


def ticket_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


def is_ready(db: Connection) -> ColumnElement[bool]:
    return (nodes.c.state == NodeState.READY) & (nodes.c.lease_until > clock(db))


def find(db: Connection, node_id: str | None) -> NodeRecord | None:
    """Unless it is gone."""
    query = MEMBERS.where(nodes.c.id == node_id, nodes.c.state != NodeState.GONE)
    return NodeRecord.of(row) if node_id and (row := db.execute(query).first()) else None


def present(db: Connection) -> list[NodeRecord]:
    return list(map(NodeRecord.of, db.execute(MEMBERS.where(nodes.c.state != NodeState.GONE))))


def gone_among(db: Connection, node_ids: Collection[str]) -> list[str]:
    query = select(nodes.c.id).filter_by(state=NodeState.GONE).where(nodes.c.id.in_(node_ids))
    return list(db.scalars(query))


def reports(db: Connection) -> list[dict[str, Any]]:
    query = select(nodes, (nodes.c.lease_until > clock(db)).label("is_heard"))
    rows = db.execute(query.where(nodes.c.state != NodeState.GONE).order_by(nodes.c.id))
    return [
        row.report | {"status": row.state if row.is_heard else "unhealthy", "url": row.url}
        for row in rows
    ]


def enter(db: Connection, node_id: str, seconds: float, values: dict[str, Any]) -> bool:
    """Whether it is there for the first time."""
    is_new = not db.scalar(select(nodes.c.id).filter_by(id=node_id).with_for_update())
    values = values | {"lease_until": clock(db) + round(seconds * 10**6)}
    change = upsert(db, nodes).values(id=node_id, ticket=ticket_of(node_id), **values)
    db.execute(change.on_conflict_do_update(index_elements=["id"], set_=values))
    return is_new


def renew(db: Connection, node_id: str, seconds: float, values: dict[str, Any]) -> bool:
    """False if it has been given up."""
    change = update(nodes).where(nodes.c.id == node_id, nodes.c.state != NodeState.GONE)
    until = clock(db) + round(seconds * 10**6)
    return bool(db.execute(change.values(lease_until=until, **values)).rowcount)


def require_lease(db: Connection, node_id: str) -> None:
    """The fence. Nobody can give the node up until this transaction has ended."""
    query = select(nodes.c.state).filter_by(id=node_id).with_for_update(read=True, key_share=True)
    if db.scalar(query) in (None, NodeState.GONE):
        raise ClusterUnreachable("this node has lost its lease, and is joining again")


def lapsed(db: Connection, node_id: str | None = None) -> list[str]:
    """With an ID, only that one, which cannot renew its lease until the transaction has ended."""
    query = select(nodes.c.id).where(
        nodes.c.state != NodeState.GONE, nodes.c.lease_until < clock(db)
    )
    return list(db.scalars(query.filter_by(id=node_id).with_for_update() if node_id else query))


def agree_on(db: Connection, name: str, proposal: str) -> str:
    """The first to propose has its way."""
    db.execute(upsert(db, facts).values(name=name, value=proposal).on_conflict_do_nothing())
    return str(db.scalar(select(facts.c.value).filter_by(name=name)))


def home_of(db: Connection, subject: str) -> str | None:
    found: str | None = db.scalar(select(homes.c.node_id).filter_by(subject=subject))
    return found


def set_home(db: Connection, subject: str, node_id: str, *, instead_of: str | None = None) -> str:
    """Gives the home, which is another's if that one was quicker."""
    change = upsert(db, homes).values(subject=subject, node_id=node_id)
    replaced = {"set_": {"node_id": node_id}, "where": homes.c.node_id == instead_of}
    db.execute(change.on_conflict_do_update(index_elements=["subject"], **replaced))  # type: ignore[arg-type]
    return home_of(db, subject) or node_id
