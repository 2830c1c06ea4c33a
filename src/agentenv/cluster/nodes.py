"""Nodes and their leases. Each function is part of a transaction of the cluster's."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Self

from sqlalchemy import ColumnElement, Connection, Row, Select, select, update

from agentenv.errors import ClusterUnreachable
from agentenv.storage.catalog.schema import facts, homes, nodes
from agentenv.storage.catalog.shared import clock, upsert
from agentenv.storage.snapshots.manifest import Platform


class NodeState(StrEnum):
    """A node's standing in the cluster."""

    READY = auto()
    # It is sent nothing new.
    DRAINING = auto()
    # It has left, or its lease ran out. Whatever only it had is lost.
    GONE = auto()


@dataclass(frozen=True)
class NodeRecord:
    """A node's row, without its report."""

    id: str
    url: str
    authority: str | None
    state: NodeState
    room: int
    load: float
    platforms: list[dict[str, Any]]

    @classmethod
    def of(cls, row: Row[Any]) -> Self:
        """Convert a row of `nodes`."""
        capacity = row.room, row.load, row.platforms
        return cls(row.id, row.url, row.authority, NodeState(row.state), *capacity)

    def __str__(self) -> str:
        return f"node {self.id[:12]}"

    def can_restore(self, saved: dict[str, Any] | None) -> bool:
        """Return whether the node can run memory that was saved on this platform, if any."""
        return not saved or any(
            Platform(**each).can_restore(Platform(**saved)) for each in self.platforms
        )


MEMBERS: Select[Any] = select(*(column for column in nodes.c if column is not nodes.c.report))


def ticket_of(text: str) -> int:
    """Return the place on placement's ring of a node, or of a snapshot or an image."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


def is_ready(db: Connection) -> ColumnElement[bool]:
    """Return the SQL condition that a node has its lease and takes new sandboxes."""
    return (nodes.c.state == NodeState.READY) & (nodes.c.lease_until > clock(db))


def find(db: Connection, node_id: str | None) -> NodeRecord | None:
    """Return a node, unless it is gone."""
    query = MEMBERS.where(nodes.c.id == node_id, nodes.c.state != NodeState.GONE)
    row = db.execute(query).first() if node_id else None
    return NodeRecord.of(row) if row else None


def present(db: Connection) -> list[NodeRecord]:
    """Return all nodes that are not gone."""
    return list(map(NodeRecord.of, db.execute(MEMBERS.where(nodes.c.state != NodeState.GONE))))


def known_among(db: Connection, node_ids: Collection[str]) -> list[str]:
    """Return those of some nodes that have ever joined the cluster."""
    return list(db.scalars(select(nodes.c.id).where(nodes.c.id.in_(node_ids))))


def gone_among(db: Connection, node_ids: Collection[str]) -> list[str]:
    """Return those of the nodes that are gone."""
    query = select(nodes.c.id).filter_by(state=NodeState.GONE).where(nodes.c.id.in_(node_ids))
    return list(db.scalars(query))


def reports(db: Connection) -> list[dict[str, Any]]:
    """Return what `/nodes` says of each node that is not gone."""
    query = select(nodes, (nodes.c.lease_until > clock(db)).label("is_heard"))
    rows = db.execute(query.where(nodes.c.state != NodeState.GONE).order_by(nodes.c.id))
    return [
        row.report | {"status": row.state if row.is_heard else "unhealthy", "url": row.url}
        for row in rows
    ]


def enter(db: Connection, node_id: str, seconds: float, values: dict[str, Any]) -> bool:
    """Add a node or bring it back, with a new lease. Return whether it is new to the cluster."""
    is_new = not db.scalar(select(nodes.c.id).filter_by(id=node_id).with_for_update())
    values = values | {"lease_until": clock(db) + round(seconds * 10**6)}
    change = upsert(db, nodes).values(id=node_id, ticket=ticket_of(node_id), **values)
    db.execute(change.on_conflict_do_update(index_elements=["id"], set_=values))
    return is_new


def renew(db: Connection, node_id: str, seconds: float, values: dict[str, Any]) -> bool:
    """Extend a node's lease and update its row. Return False if it has been given up."""
    change = update(nodes).where(nodes.c.id == node_id, nodes.c.state != NodeState.GONE)
    until = clock(db) + round(seconds * 10**6)
    return bool(db.execute(change.values(lease_until=until, **values)).rowcount)


def require_lease(db: Connection, node_id: str) -> None:
    """Raise if the node has been given up. Nobody can give it up until this transaction ends."""
    query = select(nodes.c.state).filter_by(id=node_id).with_for_update(read=True, key_share=True)
    if db.scalar(query) in (None, NodeState.GONE):
        raise ClusterUnreachable(
            "this node has lost its lease, and is joining again; try again shortly"
        )


def lapsed(db: Connection, node_id: str | None = None) -> list[str]:
    """Return the nodes whose leases have run out. With an ID, check only that one, and lock it."""
    query = select(nodes.c.id).where(
        nodes.c.state != NodeState.GONE, nodes.c.lease_until < clock(db)
    )
    return list(db.scalars(query.filter_by(id=node_id).with_for_update() if node_id else query))


def agree_on(db: Connection, name: str, proposal: str) -> str:
    """Return the cluster's value of a fact, which is the first that any node has proposed."""
    db.execute(upsert(db, facts).values(name=name, value=proposal).on_conflict_do_nothing())
    return str(db.scalar(select(facts.c.value).filter_by(name=name)))


def home_of(db: Connection, subject: str) -> str | None:
    """Return the node that has a template's builds, an owner's volumes, or one volume."""
    found: str | None = db.scalar(select(homes.c.node_id).filter_by(subject=subject))
    return found


def set_home(db: Connection, subject: str, node_id: str, *, instead_of: str | None = None) -> str:
    """Make a node the home of `subject` unless another was quicker, and return the home."""
    change = upsert(db, homes).values(subject=subject, node_id=node_id)
    replaced = {"set_": {"node_id": node_id}, "where": homes.c.node_id == instead_of}
    db.execute(change.on_conflict_do_update(index_elements=["subject"], **replaced))  # type: ignore[arg-type]
    return home_of(db, subject) or node_id
