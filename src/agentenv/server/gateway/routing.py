"""Which node a request goes to. Each function is part of a transaction of the cluster's."""

import contextlib
import json
import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Row, select
from starlette.datastructures import QueryParams

from agentenv.cluster import assignments, catalog, nodes, scheduler
from agentenv.cluster.nodes import NodeRecord, NodeState
from agentenv.cluster.scheduler import Requirements
from agentenv.errors import InvalidRequest, NoNode, NotFound
from agentenv.runtime import endings
from agentenv.runtime.endings import EndedSandbox
from agentenv.runtime.records import State
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import endings as endings_table
from agentenv.storage.catalog.schema import nodes as nodes_table
from agentenv.storage.snapshots import names

_SANDBOX = re.compile(r"(?:/v2)?/sandboxes/([^/]+)(/.*)?")
_CREATES = ("/sandboxes", "/v2/sandboxes", "/sandboxes-cold", "/images/pull")
_READS_OF_DISKS = ("/snapshot-diff", "/snapshot-patch", "/snapshot-files")
_TEMPLATE = re.compile(
    r"(?:/v2)?/templates/(?:aliases/)?(.+?)(/tags|/builds|/builds/[^/]+(?:/status|/logs)?|/files/[^/]+)?"
)
_SNAPSHOT = re.compile(r"/snapshots/(.+?)(?:/expiry|/metadata)?")
_GROUP = re.compile(r"/groups/([\w.-]+)(/.*)?", re.ASCII)
# Groups that begin at once must agree on a node. They share this many records of such a choice.
_GROUP_HOMES = 4096
_VOLUME = re.compile(r"/(?:volumes|volumecontent)/([^/]+).*")


@dataclass
class Destination:
    """The node that is to get a request."""

    node: NodeRecord
    # What other nodes must publish first: each one, and the path that describes it there.
    must_publish: list[tuple[NodeRecord, str]] = field(default_factory=list)


@dataclass(frozen=True)
class RoutedRequest:
    """What a gateway reads of a request in order to choose its node."""

    method: str
    path: str
    query: QueryParams
    body: bytes
    idempotency_key: str | None
    # Nodes that have just been unreachable. They are avoided where there is a choice.
    avoided: Collection[str]

    def field(self, name: str) -> Any:
        """Return a field of the JSON body, or None. The node reports a malformed body."""
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            return json.loads(self.body).get(name)
        return None

    def text(self, name: str) -> str:
        """Return a field of the JSON body if it is printable text, or else an empty string."""
        value = self.field(name)
        return value if isinstance(value, str) and value.isprintable() else ""


def _anywhere(db: Connection, request: RoutedRequest, *preferred: str | None) -> Destination:
    found = next(filter(None, (nodes.find(db, node_id) for node_id in preferred)), None)
    return Destination(found or scheduler.any_node(db, request.avoided))


def _awaiting_publication(
    db: Connection, destination: Destination, entry: Row[Any] | None
) -> Destination:
    is_elsewhere = entry and not entry.is_published and entry.node_id != destination.node.id
    holder = nodes.find(db, entry.node_id) if entry and is_elsewhere else None
    if entry and holder:
        named = catalog.tagged_of(entry)
        destination.must_publish.append((holder, f"/snapshots/{named.template_id}{named.suffix}"))
    return destination


def _volume_home(db: Connection, subject: str) -> NodeRecord | None:
    node_id = nodes.home_of(db, subject)
    if not node_id:
        return None
    if node := nodes.find(db, node_id):
        return node
    raise NoNode(f"the volumes are on node {node_id[:12]}, which is away; start it again")


def _running_at(db: Connection, owner: str, group: str) -> NodeRecord | None:
    """Return the node on which a group runs, if any of its members does."""
    rows = assignments.of_group(db, owner, group)
    return nodes.find(db, rows[0].node_id) if rows and rows[0].state == State.RUNNING else None


def _group_home(db: Connection, group: str, needs: Requirements) -> NodeRecord:
    """Return the node for a new member: its group's, or the one that all first members get."""
    owner = owners.current.get()
    if node := _running_at(db, owner, group):
        return node
    subject = f"groups {zlib.crc32(owners.scoped(group).encode()) % _GROUP_HOMES}"
    home_id = nodes.home_of(db, subject)
    home = nodes.find(db, home_id)
    if home and home.state is NodeState.READY and home.room > 0 and home.id not in needs.but:
        return home
    chosen = scheduler.choose(db, needs)
    return nodes.find(db, nodes.set_home(db, subject, chosen.id, instead_of=home_id)) or chosen


def _for_group(db: Connection, request: RoutedRequest, group: str, action: str) -> Destination:
    rows = assignments.of_group(db, owners.current.get(), group)
    resumes = action in ("/resume", "/rewind")
    destination = for_sandbox(db, rows[0].id, request, resumes=resumes) if rows else None
    if not isinstance(destination, Destination):
        return _anywhere(db, request)
    for row in rows[1:]:
        is_elsewhere = row.node_id != destination.node.id and row.state == State.PAUSED
        holder = nodes.find(db, row.node_id) if is_elsewhere and not row.is_published else None
        if holder:
            destination.must_publish.append((holder, f"/sandboxes/{row.id}"))
    return destination


def _for_resume(
    db: Connection, row: Row[Any], holder: NodeRecord | None, request: RoutedRequest
) -> Destination:
    sandbox = assignments.sandbox_of(row)
    has_volumes, place = sandbox.spec.options.mounts, sandbox.membership
    home = _volume_home(db, f"volumes {row.owner}") if has_volumes else None
    home = home or (_running_at(db, row.owner, place.group) if place else None)
    if home:
        return Destination(home)
    is_booted = request.field("memory") is False or request.path.endswith("/rewind")
    needs = Requirements(
        row.template_id, row.node_id, None if is_booted else row.platform, request.avoided
    )
    # Only its last node has all its layers, and may not even have published them.
    if (
        holder
        and holder.state is NodeState.READY
        and holder.room > 0
        and holder.id not in needs.but
    ):
        return Destination(holder)
    destination = Destination(scheduler.choose(db, needs))
    if holder and holder.id != destination.node.id and not row.is_published:
        destination.must_publish.append((holder, f"/sandboxes/{row.id}"))
    return destination


def for_sandbox(
    db: Connection, sandbox_id: str, request: RoutedRequest, *, resumes: bool
) -> Destination | EndedSandbox:
    """Route a request about a sandbox, or return its ending if no node knows more."""
    row = assignments.find(db, sandbox_id)
    if not row:
        ended = endings.find(db, sandbox_id)
        if not ended:
            return _anywhere(db, request)
        # Its last node has its log too.
        last = db.scalar(select(endings_table.c.node_id).filter_by(sandbox_id=sandbox_id))
        node = None if last in request.avoided else nodes.find(db, last)
        return Destination(node) if node else ended
    holder = nodes.find(db, row.node_id)
    if holder and (row.state == State.RUNNING or row.is_moving):
        return Destination(holder)
    if resumes:
        return _for_resume(db, row, holder, request)
    if holder and not (row.is_published and holder.id in request.avoided):
        return Destination(holder)
    return _anywhere(db, request)


def for_traffic(
    db: Connection, sandbox_id: str, request: RoutedRequest
) -> Destination | EndedSandbox:
    """Route a request to a sandbox's guest, which may resume the sandbox."""
    row = assignments.find(db, sandbox_id)
    holder = nodes.find(db, row.node_id) if row and row.state == State.RUNNING else None
    if holder:
        return Destination(holder)
    wakes = bool(row and assignments.sandbox_of(row).spec.options.wake_seconds)
    return for_sandbox(db, sandbox_id, request, resumes=wakes and request.path != "/health")


def _for_create(db: Connection, request: RoutedRequest) -> Destination:
    key = request.idempotency_key
    earlier = assignments.with_key(db, owners.scoped(key)) if key else None
    holder = nodes.find(db, earlier.node_id) if earlier else None
    if holder:
        return Destination(holder)
    reference = request.text("image") or request.text("templateID") or names.BASE
    entry = catalog.find(db, reference)
    has_volumes = request.field("volumeMounts")
    home = _volume_home(db, f"volumes {owners.current.get()}") if has_volumes else None
    if home:
        return _awaiting_publication(db, Destination(home), entry)
    if entry:
        # A template can be booted again on any node.
        is_booted = entry.recipe or request.field("memory") is False
        needs = Requirements(
            entry.snapshot_id, entry.node_id, None if is_booted else entry.platform, request.avoided
        )
    else:
        is_base = reference in (names.BASE, names.id_for(names.BASE))
        needs = Requirements(
            None if is_base else owners.scoped(reference[:600]), but=request.avoided
        )
    match request.field("group"):
        case {"name": str(group)} if group.isascii() and group.isprintable():
            node = _group_home(db, group, needs)
        case _:
            node = scheduler.choose(db, needs)
    return _awaiting_publication(db, Destination(node), entry)


def _builds_key(reference: str) -> str:
    with contextlib.suppress(InvalidRequest):
        return f"builds {names.id_for(names.split(reference)[0])}"
    return "builds"


def _for_build(db: Connection, request: RoutedRequest) -> Destination:
    """Route a build. All of a template's builds go to one node, where equal ones run once."""
    subject = _builds_key(request.text("name") or request.text("alias"))
    home_id = nodes.home_of(db, subject)
    home = nodes.find(db, home_id)
    if home and home.state is NodeState.READY:
        return Destination(home)
    chosen = scheduler.choose(db, Requirements(subject, but=request.avoided))
    return _anywhere(db, request, nodes.set_home(db, subject, chosen.id, instead_of=home_id))


def _for_name(
    db: Connection, request: RoutedRequest, reference: str, *, of_builds: bool = False
) -> Destination:
    entry = catalog.find(db, reference, any_tag=True)
    holder = entry and entry.node_id
    if entry and entry.is_published and holder in request.avoided:
        holder = None
    is_snapshot = entry and entry.recipe is None
    builder = None if is_snapshot and not of_builds else nodes.home_of(db, _builds_key(reference))
    return _awaiting_publication(db, _anywhere(db, request, builder, holder), entry)


def _for_disks(db: Connection, request: RoutedRequest) -> Destination | EndedSandbox:
    """Route a request that reads one disk or two. A sandbox's node is preferred."""
    subjects = [request.query[side] for side in ("to", "from") if side in request.query] or [""]
    sandbox_id = next((each for each in subjects if assignments.find(db, each)), None)
    if sandbox_id:
        destination = for_sandbox(db, sandbox_id, request, resumes=False)
    else:
        destination = _for_name(db, request, subjects.pop(0))
    for subject in subjects:
        if isinstance(destination, Destination):
            _awaiting_publication(db, destination, catalog.find(db, subject))
    return destination


def _for_node(db: Connection, prefix: str) -> Destination:
    query = nodes.MEMBERS.where(nodes_table.c.id.startswith(prefix, autoescape=True))
    found = db.execute(query.where(nodes_table.c.state != NodeState.GONE).limit(2)).all()
    if len(found) != 1:
        hint = ": several begin so" if found else ""
        raise NotFound(f"node {prefix[:100]!r} not found{hint}")
    return Destination(NodeRecord.of(found[0]))


def for_control(db: Connection, request: RoutedRequest) -> Destination | EndedSandbox:
    """Route a request to the control plane."""
    method, path = request.method, request.path
    if method == "POST" and path in _CREATES:
        return _for_create(db, request)
    if found := _SANDBOX.fullmatch(path):
        resumes = found[2] in ("/connect", "/resume", "/rewind")
        destination = for_sandbox(db, found[1], request, resumes=resumes)
        if isinstance(destination, Destination) and found[2] in ("/rewind", "/grade"):
            reference = request.text("snapshotID" if found[2] == "/rewind" else "start")
            _awaiting_publication(db, destination, catalog.find(db, reference))
        return destination
    if found := _GROUP.fullmatch(path):
        return _for_group(db, request, found[1], found[2] or "")
    if method == "POST" and path == "/groups":
        entry = catalog.find(db, request.text("snapshotID"), any_tag=True)
        needs = Requirements(
            entry and entry.snapshot_id, None, entry and entry.platform, request.avoided
        )
        return Destination(_group_home(db, request.text("name"), needs))
    if path == "/v3/templates":
        return _for_build(db, request)
    if method == "POST" and path == "/images/tag":
        return _for_name(db, request, request.text("source"))
    if path in ("/templates/tags", "/images/export"):
        reference = request.text("target" if "tags" in path else "snapshotID")
        return _for_name(db, request, reference or request.text("name"))
    if found := _TEMPLATE.fullmatch(path):
        destination = _for_name(db, request, found[1], of_builds=bool(found[2]))
        return _awaiting_publication(
            db, destination, catalog.find(db, request.text("fromTemplate"))
        )
    if found := _SNAPSHOT.fullmatch(path):
        return _for_name(db, request, found[1])
    if path in _READS_OF_DISKS:
        return _for_disks(db, request)
    if path == "/volumes":
        subject = f"volumes {owners.current.get()}"
        if method == "POST" and not nodes.home_of(db, subject):
            nodes.set_home(db, subject, scheduler.choose(db, Requirements(but=request.avoided)).id)
        return Destination(_volume_home(db, subject) or scheduler.any_node(db, request.avoided))
    if found := _VOLUME.fullmatch(path):
        home = _volume_home(db, f"volume {found[1]}")
        return Destination(home) if home else _anywhere(db, request)
    if path.startswith("/nodes/") and owners.current.get() == owners.OPERATOR:
        return _for_node(db, path.split("/")[2])
    return _anywhere(
        db, request, request.query.get("node") if path.startswith("/uploads/") else None
    )
