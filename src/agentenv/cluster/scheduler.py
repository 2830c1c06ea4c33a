"""Chooses the node for a sandbox. It reads a few rows, however large the cluster is."""

import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, update

from agentenv.cluster.nodes import MEMBERS, NodeRecord, is_ready, ticket_of
from agentenv.errors import IncompatibleSnapshot, NoNode
from agentenv.storage.catalog.schema import holdings, nodes, now
from agentenv.storage.catalog.shared import upsert

_SAMPLE = 8
# How much more loaded a node that has the data may be, and still be taken.
_WORTH_OF_DATA = 0.5
# What one more sandbox adds to a load, until the node next reports.
_LOAD_OF_ONE = 0.02
_HOLDING_MICROSECONDS = 24 * 3600 * 10**6


@dataclass(frozen=True)
class Requirements:
    """What a sandbox needs or prefers of its node. `but` has the nodes to avoid."""

    # The snapshot or the image whose data it starts from. None if every node has that.
    subject: str | None = None
    # A node that is known to have it.
    holder: str | None = None
    # What its memory needs, unless it can be booted.
    platform: dict[str, Any] | None = None
    but: Collection[str] = ()


def _ring(db: Connection, start: int) -> Iterator[list[NodeRecord]]:
    """Yield the ready nodes a few at a time, once round the ring from `start`."""
    query = MEMBERS.where(is_ready(db)).order_by(nodes.c.ticket).limit(_SAMPLE)
    for first, end in ((start, 1 << 62), (0, start)):
        while rows := db.execute(query.where(nodes.c.ticket.between(first, end - 1))).all():
            yield list(map(NodeRecord.of, rows))
            first = rows[-1].ticket + 1


def _holders(db: Connection, need: Requirements) -> list[NodeRecord]:
    found: list[NodeRecord] = []
    if need.subject:
        query = MEMBERS.join(holdings, holdings.c.node_id == nodes.c.id).where(is_ready(db))
        query = query.where(holdings.c.subject == need.subject).order_by(holdings.c.used_at.desc())
        found += map(NodeRecord.of, db.execute(query.limit(_SAMPLE)))
    if need.holder:
        query = MEMBERS.where(is_ready(db), nodes.c.id == need.holder)
        found += map(NodeRecord.of, db.execute(query))
    return found


def any_node(db: Connection, but: Collection[str] = ()) -> NodeRecord:
    """Return a random ready node, for a request that starts nothing."""
    for members in _ring(db, random.getrandbits(56)):
        if usable := [each for each in members if each.id not in but]:
            return usable[0]
    raise NoNode("the cluster has no node that is ready; start one, or see `aenv node ls`")


def _best(db: Connection, need: Requirements) -> NodeRecord:
    holders = _holders(db, need)
    seen = list(holders)
    others = list[NodeRecord]()

    def fits(member: NodeRecord) -> bool:
        return member.id not in need.but and member.can_restore(need.platform)

    # All who ask for new data at once begin at one place, so that it is pulled or built once.
    is_new = bool(need.subject) and not holders
    for members in _ring(db, ticket_of(need.subject or "") if is_new else random.getrandbits(56)):
        seen += members
        others += filter(fits, members)
        if any(each.room > 0 for each in others):
            break
    favoured = [each for each in others if each.room > 0][:1] if is_new else holders
    candidates = [*filter(fits, favoured), *others]
    if not candidates:
        if any(each.id not in need.but for each in seen):
            raise IncompatibleSnapshot(
                "no node has the VMM and the CPU that the snapshot was taken on."
                " Its disk can still be booted: ask for memory: false"
            )
        raise NoNode("the cluster has no node that is ready; start one, or see `aenv node ls`")

    def cost(member: NodeRecord) -> tuple[bool, float]:
        return member.room <= 0, member.load - (_WORTH_OF_DATA if member in favoured else 0)

    return min(candidates, key=cost)


def choose(db: Connection, need: Requirements, *, must_have_room: bool = False) -> NodeRecord:
    """Choose a node, and count the sandbox against its room. If none has room, the least loaded."""
    take = update(nodes).values(room=nodes.c.room - 1, load=nodes.c.load + _LOAD_OF_ONE)
    while True:
        chosen = _best(db, need)
        if must_have_room and chosen.room <= 0:
            raise NoNode("no other node has room; add a node, or delete some sandboxes")
        # Another gateway may have just taken its last place.
        still_fits = [nodes.c.room > 0] if chosen.room > 0 else []
        if db.execute(take.where(nodes.c.id == chosen.id, *still_fits)).rowcount:
            break
    if need.subject:
        row = {"subject": need.subject, "node_id": chosen.id, "used_at": now()}
        change = upsert(db, holdings).values(row)
        db.execute(change.on_conflict_do_update(index_elements=holdings.primary_key, set_=row))
    return chosen


def forget_old_holdings(db: Connection) -> None:
    """Forget that nodes have data which they have not been asked for in a day."""
    db.execute(delete(holdings).where(holdings.c.used_at < now() - _HOLDING_MICROSECONDS))
