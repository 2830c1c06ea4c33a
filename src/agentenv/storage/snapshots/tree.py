"""The tree of the snapshots that users have taken. Each function is part of a transaction.

The catalog has the nearest ancestor that still exists of every snapshot, named or not. The tree
shows only those that were taken from sandboxes, and ends at templates.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Select, bindparam, exists, select

from agentenv.errors import InvalidRequest, TooLarge
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import sandboxes, snapshots, tags, templates
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.names import NamedSnapshot, TaggedSnapshot

MAX_LISTED = 20_000
_PARENT = select(snapshots.c.parent_id).filter_by(id=bindparam("key"))
_TAGS = names.TAGGED.where(tags.c.snapshot_id == bindparam("key")).order_by(tags.c.created_at)
_USER_SNAPSHOTS = select(tags.c.snapshot_id).join(templates).where(templates.c.recipe.is_(None))


@dataclass
class Branch(TaggedSnapshot):
    """A user's snapshot as a node of the tree."""

    parent: "Branch | None" = None
    template_id: str | None = None
    # The sandboxes that descend from it and have no nearer ancestor in the tree.
    sandbox_ids: list[str] = field(default_factory=list)

    @property
    def id(self) -> str:
        """The snapshot's ID."""
        return self.tags[0].snapshot_id

    def lineage(self) -> Iterator["Branch"]:
        """Yield this branch and then its ancestors."""
        branch: Branch | None = self
        while branch:
            yield branch
            branch = branch.parent


def _named_lineage(db: Connection, snapshot_id: str | None) -> Iterator[NamedSnapshot]:
    """Yield a tag of the snapshot and of each ancestor that has one, up to the first template."""
    while snapshot_id:
        if row := db.execute(_TAGS, {"key": snapshot_id}).first():
            yield names.tagged_from(row)
            if row.recipe:
                return
        snapshot_id = db.scalar(_PARENT, {"key": snapshot_id})


def nearest_named(db: Connection, snapshot_id: str | None) -> str | None:
    """Return the snapshot or its nearest ancestor that has a tag, here or on another node."""
    while snapshot_id and not names.has_tag(db, snapshot_id):
        row = db.execute(_PARENT, {"key": snapshot_id}).first()
        if not row:
            break
        snapshot_id = row.parent_id
    return snapshot_id


def named_ancestor(db: Connection, snapshot_id: str) -> str | None:
    """Return a snapshot's nearest ancestor that has a tag."""
    return nearest_named(db, db.scalar(_PARENT, {"key": snapshot_id}))


def template_under(db: Connection, snapshot_id: str | None) -> str | None:
    """Return the ID of the template that a snapshot descends from, if it is known."""
    return next((each.template_id for each in _named_lineage(db, snapshot_id) if each.recipe), None)


def _with_descendants(seeds: Select[tuple[str]] | Collection[str]) -> Select[tuple[str]]:
    found = select(snapshots.c.id).where(snapshots.c.id.in_(seeds)).cte(recursive=True)
    is_template = exists().where(
        tags.c.snapshot_id == snapshots.c.id,
        tags.c.template_id == templates.c.id,
        templates.c.recipe.is_not(None),
    )
    children = select(snapshots.c.id).join(found, snapshots.c.parent_id == found.c.id)
    return select(found.union(children.where(~is_template)).c.id)


def branches_of(db: Connection, query: Select[Any]) -> dict[str, Branch]:
    """Group the tags that a query gives into a branch for each snapshot, not yet linked."""
    rows = db.execute(query.limit(MAX_LISTED + 1)).all()
    if len(rows) > MAX_LISTED:
        raise TooLarge(f"the tree has over {MAX_LISTED} snapshots; ask for one sandbox's")
    branches: dict[str, Branch] = {}
    for row in rows:
        branches.setdefault(row.snapshot_id, Branch([])).tags.append(names.tagged_from(row))
    return branches


def _build_tree(db: Connection, seeds: Select[tuple[str]] | Collection[str]) -> list[Branch]:
    ids = _with_descendants(seeds)
    own = templates.c.owner == owners.current.get(), names.is_users_snapshot(templates)
    query = names.TAGGED.where(tags.c.snapshot_id.in_(ids), *own).order_by(tags.c.created_at)
    branches = branches_of(db, query)

    children = defaultdict[str, list[str]](list)
    sandboxes_at = defaultdict[str, list[str]](list)
    links = select(snapshots.c.id, snapshots.c.parent_id).where(snapshots.c.id.in_(ids))
    parents = dict(db.execute(links).all())
    for snapshot_id, parent_id in parents.items():
        children[parent_id].append(snapshot_id)
    alive = select(sandboxes.c.id, sandboxes.c.head).where(owners.visible(sandboxes.c.owner))
    for sandbox_id, head in db.execute(alive.where(sandboxes.c.head.in_(ids))):
        sandboxes_at[head].append(sandbox_id)

    for top in children.keys() - parents.keys():
        template_id = template_under(db, top)
        left: list[tuple[str, Branch | None]] = [(each, None) for each in children[top]]
        while left:
            snapshot_id, nearest = left.pop()
            if branch := branches.get(snapshot_id):
                branch.parent = nearest
                branch.template_id = template_id
                nearest = branch
            if nearest:
                nearest.sandbox_ids += sandboxes_at[snapshot_id]
            left += [(child, nearest) for child in children[snapshot_id]]
    return list(branches.values())


def whole(db: Connection) -> list[Branch]:
    """Return all of the current owner's branches, oldest first."""
    return _build_tree(db, _USER_SNAPSHOTS.where(templates.c.owner == owners.current.get()))


def around(db: Connection, snapshot_id: str | None, sandbox_id: str | None = None) -> list[Branch]:
    """Return the tree that holds the snapshot, and the trees of the snapshots of the sandbox."""
    seeds = [snapshot_id]
    if sandbox_id:
        seeds += db.scalars(_USER_SNAPSHOTS.where(tags.c.sandbox_id == sandbox_id))
    seen: set[str] = set()
    for seed in seeds:
        for named in _named_lineage(db, seed):
            if named.recipe or named.snapshot_id in seen:
                break
            seen.add(named.snapshot_id)
    if len(seen) > MAX_LISTED:
        raise TooLarge(
            f"the tree has over {MAX_LISTED} snapshots; begin at a snapshot further down"
        )
    return _build_tree(db, seen)


def prunable(
    branches: list[Branch], top: NamedSnapshot, keep: Collection[NamedSnapshot]
) -> list[NamedSnapshot]:
    """Return the tags of `top` and its descendants, except those to `keep` and their ancestors."""
    if top.recipe is not None:
        raise InvalidRequest(f"'{top.reference}' is a template, and only snapshots are pruned")
    kept = {each.snapshot_id for each in keep}
    spared = set[str]()
    children = defaultdict[str | None, list[Branch]](list)
    for branch in branches:
        children[branch.parent.id if branch.parent else None].append(branch)
        if branch.id in kept:
            for ancestor in branch.lineage():
                if ancestor.id in spared:
                    break
                spared.add(ancestor.id)
    below = [top.snapshot_id]
    for snapshot_id in below:
        below += [child.id for child in children[snapshot_id]]
    going = set(below) - spared
    return [tag for branch in branches if branch.id in going for tag in branch.tags]


def handles_among(pruned: Collection[NamedSnapshot]) -> list[str]:
    """Return the references of these tags, without the names of snapshots that have a handle."""
    with_handle = {named.snapshot_id for named in pruned if named.is_handle}
    return [
        named.reference
        for named in pruned
        if named.is_handle or named.snapshot_id not in with_handle
    ]


def prune(
    db: Connection, reference: str, keep: Collection[str], *, dry_run: bool
) -> list[NamedSnapshot]:
    """Remove the tags that are `prunable` below a reference, and return them."""
    top = names.resolve(db, reference)
    kept = [names.resolve(db, each) for each in keep]
    found = prunable(_build_tree(db, [top.snapshot_id]), top, kept)
    if not dry_run:
        for named in found:
            names.remove_tags(db, named.template_id, [named.tag])
    return found
