"""Which node a request goes to. Each function is part of a transaction of the cluster's."""

import contextlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Row, select
from starlette.datastructures import QueryParams

from agentenv.cluster import catalog, nodes, ownership, placement
from agentenv.cluster.nodes import NodeRecord, NodeState
from agentenv.cluster.placement import Requirements
from agentenv.errors import InvalidRequest, NoNode, NotFound
from agentenv.runtime import endings, records
from agentenv.runtime.endings import EndedSandbox
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.cluster_schema import nodes as every_node
from agentenv.storage.catalog.schema import endings as ended_sandboxes
from agentenv.storage.snapshots import names

_SANDBOX = re.compile(r"(?:/v2)?/sandboxes/([^/]+)(/.*)?")
_CREATES = ("/sandboxes", "/v2/sandboxes", "/sandboxes-cold")
_TEMPLATE = re.compile(
    r"(?:/v2)?/templates/(?:aliases/)?(.+?)(/tags|/builds|/builds/[^/]+(?:/status)?|/files/[^/]+)?"
)
_SNAPSHOT = re.compile(r"/snapshots/(.+?)(?:/expiry)?")
_VOLUME = re.compile(r"/(?:volumes|volumecontent)/([^/]+).*")


@dataclass
class Route:
    member: NodeRecord
    # What other nodes must publish first: each one, and the path that describes it there.
    awaited: list[tuple[NodeRecord, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Asked:
    method: str
    path: str
    query: QueryParams
    body: bytes
    idempotency_key: str | None
    # Nodes that have just been unreachable. They are avoided where there is a choice.
    avoided: Collection[str]

    def field(self, name: str) -> Any:
        """Whatever is wrong with the body, the node will say."""
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            return json.loads(self.body).get(name)
        return None

    def text(self, name: str) -> str:
        value = self.field(name)
        return value if isinstance(value, str) and value.isprintable() else ""


def _anywhere(db: Connection, asked: Asked, *preferred: str | None) -> Route:
    found = next(filter(None, (nodes.find(db, each) for each in preferred)), None)
    return Route(found or placement.any_node(db, asked.avoided))


def _needing(db: Connection, route: Route, entry: Row[Any] | None) -> Route:
    is_elsewhere = entry and not entry.is_published and entry.node_id != route.member.id
    if entry and is_elsewhere and (holder := nodes.find(db, entry.node_id)):
        tagged = catalog.tagged_of(entry)
        route.awaited.append((holder, f"/snapshots/{tagged.template_id}{tagged.suffix}"))
    return route


def _with_volumes(db: Connection, subject: str) -> NodeRecord | None:
    if not (node_id := nodes.home_of(db, subject)):
        return None
    if member := nodes.find(db, node_id):
        return member
    raise NoNode(f"the volumes are on node {node_id[:12]}, which is away; start it again")


def _resumed(db: Connection, row: Row[Any], holder: NodeRecord | None, asked: Asked) -> Route:
    if ownership.sandbox_of(row).spec.options.mounts and (
        home := _with_volumes(db, f"volumes {row.owner}")
    ):
        return Route(home)
    is_booted = asked.field("memory") is False or asked.path.endswith("/rewind")
    need = Requirements(
        row.template_id, row.node_id, None if is_booted else row.platform, asked.avoided
    )
    # Only its own node has all of it, and may not even have published it.
    if holder and holder.state is NodeState.READY and holder.room > 0 and holder.id not in need.but:
        return Route(holder)
    route = Route(placement.choose(db, need))
    if holder and holder.id != route.member.id and not row.is_published:
        route.awaited.append((holder, f"/sandboxes/{row.id}"))
    return route


def for_sandbox(
    db: Connection, sandbox_id: str, asked: Asked, *, resumes: bool
) -> Route | EndedSandbox:
    if not (row := ownership.find(db, sandbox_id)):
        if not (ended := endings.find(db, sandbox_id)):
            return _anywhere(db, asked)
        # Its last node has its log too.
        last = db.scalar(select(ended_sandboxes.c.node_id).filter_by(sandbox_id=sandbox_id))
        member = None if last in asked.avoided else nodes.find(db, last)
        return Route(member) if member else ended
    holder = nodes.find(db, row.node_id)
    if holder and (row.state == records.State.RUNNING or row.is_moving):
        return Route(holder)
    if resumes:
        return _resumed(db, row, holder, asked)
    if holder and not (row.is_published and holder.id in asked.avoided):
        return Route(holder)
    return _anywhere(db, asked)


def for_traffic(db: Connection, sandbox_id: str, asked: Asked) -> Route | EndedSandbox:
    row = ownership.find(db, sandbox_id)
    if row and row.state == records.State.RUNNING and (holder := nodes.find(db, row.node_id)):
        return Route(holder)
    wakes = bool(row and ownership.sandbox_of(row).spec.options.wake_seconds)
    return for_sandbox(db, sandbox_id, asked, resumes=wakes and asked.path != "/health")


def _for_create(db: Connection, asked: Asked) -> Route:
    earlier = asked.idempotency_key and ownership.with_key(db, owners.scoped(asked.idempotency_key))
    if earlier and (holder := nodes.find(db, earlier.node_id)):
        return Route(holder)
    reference = asked.text("image") or asked.text("templateID") or names.BASE
    entry = catalog.find(db, reference)
    if asked.field("volumeMounts") and (
        home := _with_volumes(db, f"volumes {owners.current.get()}")
    ):
        return _needing(db, Route(home), entry)
    if entry:
        # A template can be booted again on any node.
        is_booted = entry.recipe or asked.field("memory") is False
        need = Requirements(
            entry.snapshot_id, entry.node_id, None if is_booted else entry.platform, asked.avoided
        )
    else:
        is_base = reference in (names.BASE, names.id_for(names.BASE))
        need = Requirements(None if is_base else owners.scoped(reference[:600]), but=asked.avoided)
    return _needing(db, Route(placement.choose(db, need)), entry)


def _builds_of(reference: str) -> str:
    with contextlib.suppress(InvalidRequest):
        return f"builds {names.id_for(names.split(reference)[0])}"
    return "builds"


def _for_build(db: Connection, asked: Asked) -> Route:
    """All of a template's builds are on one node, where equal ones are run once."""
    subject = _builds_of(asked.text("name") or asked.text("alias"))
    home_id = nodes.home_of(db, subject)
    if (home := nodes.find(db, home_id)) and home.state is NodeState.READY:
        return Route(home)
    chosen = placement.choose(db, Requirements(subject, but=asked.avoided))
    return _anywhere(db, asked, nodes.set_home(db, subject, chosen.id, instead_of=home_id))


def _for_name(db: Connection, asked: Asked, reference: str, *, of_builds: bool = False) -> Route:
    entry = catalog.find(db, reference, any_tag=True)
    holder = entry and entry.node_id
    if entry and entry.is_published and holder in asked.avoided:
        holder = None
    is_taken = entry and entry.recipe is None
    builder = None if is_taken and not of_builds else nodes.home_of(db, _builds_of(reference))
    return _needing(db, _anywhere(db, asked, builder, holder), entry)


def _for_node(db: Connection, prefix: str) -> Route:
    query = nodes.MEMBERS.where(every_node.c.id.startswith(prefix, autoescape=True))
    found = db.execute(query.where(every_node.c.state != NodeState.GONE).limit(2)).all()
    if len(found) != 1:
        raise NotFound(f"node {prefix[:100]!r} not found" + ": several begin so" * bool(found))
    return Route(NodeRecord.of(found[0]))


def for_control(db: Connection, asked: Asked) -> Route | EndedSandbox:
    method, path = asked.method, asked.path
    if method == "POST" and path in _CREATES:
        return _for_create(db, asked)
    if found := _SANDBOX.fullmatch(path):
        resumes = found[2] in ("/connect", "/resume", "/rewind")
        route = for_sandbox(db, found[1], asked, resumes=resumes)
        if isinstance(route, Route) and found[2] == "/rewind":
            _needing(db, route, catalog.find(db, asked.text("snapshotID")))
        return route
    if path == "/v3/templates":
        return _for_build(db, asked)
    if path in ("/templates/tags", "/images/export"):
        return _for_name(
            db,
            asked,
            asked.text("target" if "tags" in path else "snapshotID") or asked.text("name"),
        )
    if found := _TEMPLATE.fullmatch(path):
        route = _for_name(db, asked, found[1], of_builds=bool(found[2]))
        return _needing(db, route, catalog.find(db, asked.text("fromTemplate")))
    if found := _SNAPSHOT.fullmatch(path):
        return _for_name(db, asked, found[1])
    if path == "/snapshot-diff":
        route = _for_name(db, asked, asked.query.get("to", ""))
        return _needing(db, route, catalog.find(db, asked.query.get("from", "")))
    if path == "/volumes":
        subject = f"volumes {owners.current.get()}"
        if method == "POST" and not nodes.home_of(db, subject):
            nodes.set_home(db, subject, placement.choose(db, Requirements(but=asked.avoided)).id)
        return Route(_with_volumes(db, subject) or placement.any_node(db, asked.avoided))
    if (found := _VOLUME.fullmatch(path)) and (home := _with_volumes(db, f"volume {found[1]}")):
        return Route(home)
    if path.startswith("/nodes/") and owners.current.get() == owners.OPERATOR:
        return _for_node(db, path.split("/")[2])
    return _anywhere(db, asked, asked.query.get("node") if path.startswith("/uploads/") else None)
