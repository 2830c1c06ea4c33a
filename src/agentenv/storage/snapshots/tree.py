"""The tree of the snapshots that users have taken. Each function is part of a transaction.

The catalog has the nearest ancestor that still exists of every snapshot, named or not. The tree
shows only those that were taken from sandboxes, and ends at templates.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from sqlalchemy import Connection, Select, bindparam, exists, select

from agentenv.errors import InvalidRequest, TooLarge
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import sandboxes, snapshots, tags, templates
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.names import NamedSnapshot

MAX_LISTED = 20_000
_PARENT = select(snapshots.c.parent_id).filter_by(id=bindparam("key"))
_TAGS = names.TAGGED.where(tags.c.snapshot_id == bindparam("key")).order_by(tags.c.created_at)
_TAKEN = select(tags.c.snapshot_id).join(templates).where(templates.c.recipe.is_(None))


@dataclass
class Branch:
    # Oldest first.
    tags: list[NamedSnapshot]
    parent: "Branch | None" = None
    template_id: str | None = None
    # Those that are alive, and have no nearer ancestor in the tree.
    sandbox_ids: list[str] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.tags[0].snapshot_id

    def lineage(self) -> Iterator["Branch"]:
        """Itself first."""
        branch: Branch | None = self
        while branch:
            yield branch
            branch = branch.parent


def _line(db: Connection, snapshot_id: str | None) -> Iterator[NamedSnapshot]:
    """A tag of the snapshot and of each ancestor that has one, up to the first template."""
    while snapshot_id:
        if row := db.execute(_TAGS, {"key": snapshot_id}).first():
            yield names.tagged_from(row)
            if row.recipe:
                return
        snapshot_id = db.scalar(_PARENT, {"key": snapshot_id})


def nearest_named(db: Connection, snapshot_id: str | None) -> str | None:
    """Itself or an ancestor. One that the node does not have is named on another."""
    while snapshot_id and not names.has_tag(db, snapshot_id):
        if not (row := db.execute(_PARENT, {"key": snapshot_id}).first()):
            break
        snapshot_id = row.parent_id
    return snapshot_id


def named_ancestor(db: Connection, snapshot_id: str) -> str | None:
    return nearest_named(db, db.scalar(_PARENT, {"key": snapshot_id}))


def template_under(db: Connection, snapshot_id: str | None) -> str | None:
    return next((each.template_id for each in _line(db, snapshot_id) if each.recipe), None)


def _with_descendants(seeds: Select[tuple[str]] | Collection[str]) -> Select[tuple[str]]:
    found = select(snapshots.c.id).where(snapshots.c.id.in_(seeds)).cte(recursive=True)
    is_template = exists().where(
        tags.c.snapshot_id == snapshots.c.id,
        tags.c.template_id == templates.c.id,
        templates.c.recipe.is_not(None),
    )
    children = select(snapshots.c.id).join(found, snapshots.c.parent_id == found.c.id)
    return select(found.union(children.where(~is_template)).c.id)


def _grow(db: Connection, seeds: Select[tuple[str]] | Collection[str]) -> list[Branch]:
    ids, branches = _with_descendants(seeds), dict[str, Branch]()
    own = templates.c.owner == owners.current.get(), templates.c.recipe.is_(None)
    query = names.TAGGED.where(tags.c.snapshot_id.in_(ids), *own).order_by(tags.c.created_at)
    if len(rows := db.execute(query.limit(MAX_LISTED + 1)).all()) > MAX_LISTED:
        raise TooLarge(f"the tree has over {MAX_LISTED} snapshots; ask for one sandbox's")
    for row in rows:
        branches.setdefault(row.snapshot_id, Branch([])).tags.append(names.tagged_from(row))

    children, standing = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    links = select(snapshots.c.id, snapshots.c.parent_id).where(snapshots.c.id.in_(ids))
    parents = dict(db.execute(links).tuples().all())
    for snapshot_id, parent_id in parents.items():
        children[parent_id].append(snapshot_id)
    alive = select(sandboxes.c.id, sandboxes.c.head).where(owners.visible(sandboxes.c.owner))
    for sandbox_id, head in db.execute(alive.where(sandboxes.c.head.in_(ids))):
        standing[head].append(sandbox_id)

    for top in children.keys() - parents.keys():
        template_id = template_under(db, top)
        left: list[tuple[str, Branch | None]] = [(each, None) for each in children[top]]
        while left:
            snapshot_id, nearest = left.pop()
            if branch := branches.get(snapshot_id):
                branch.parent, branch.template_id, nearest = nearest, template_id, branch
            if nearest:
                nearest.sandbox_ids += standing[snapshot_id]
            left += [(child, nearest) for child in children[snapshot_id]]
    return list(branches.values())


def whole(db: Connection) -> list[Branch]:
    """Oldest first, as the others are."""
    return _grow(db, _TAKEN.where(templates.c.owner == owners.current.get()))


def around(db: Connection, snapshot_id: str | None, sandbox_id: str | None = None) -> list[Branch]:
    """The tree that holds the snapshot, and those that hold any which the sandbox has taken."""
    seeds = [snapshot_id]
    if sandbox_id:
        seeds += db.scalars(_TAKEN.where(tags.c.sandbox_id == sandbox_id))
    seen: set[str] = set()
    for seed in seeds:
        for tagged in _line(db, seed):
            if tagged.recipe or tagged.snapshot_id in seen:
                break
            seen.add(tagged.snapshot_id)
    if len(seen) > MAX_LISTED:
        raise TooLarge(f"the tree has over {MAX_LISTED} snapshots")
    return _grow(db, seen)


def prunable(
    branches: list[Branch], top: NamedSnapshot, keep: Collection[NamedSnapshot]
) -> list[NamedSnapshot]:
    """A snapshot and its descendants, but for those to `keep` and their ancestors."""
    if top.recipe is not None:
        raise InvalidRequest(f"'{top.reference}' is a template, and only snapshots are pruned")
    kept, spared = {each.snapshot_id for each in keep}, set[str]()
    children = defaultdict[str | None, list[Branch]](list)
    for branch in branches:
        children[branch.parent.id if branch.parent else None].append(branch)
        for each in branch.lineage() if branch.id in kept else ():
            if each.id in spared:
                break
            spared.add(each.id)
    below = [top.snapshot_id]
    for snapshot_id in below:
        below += [child.id for child in children[snapshot_id]]
    going = set(below) - spared
    return [tag for branch in branches if branch.id in going for tag in branch.tags]


def prune(
    db: Connection, reference: str, keep: Collection[str], *, dry_run: bool
) -> list[NamedSnapshot]:
    top, kept = names.resolve(db, reference), [names.resolve(db, each) for each in keep]
    found = prunable(_grow(db, [top.snapshot_id]), top, kept)
    for tagged in () if dry_run else found:
        names.remove_tags(db, tagged.template_id, [tagged.tag])
    return found
