"""An index of all nodes' tags, for lists and routing. Each function is part of a transaction."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, exists, func, or_, select, update

from agentenv.errors import InvalidRequest
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.paging import Page, PageRequest, fetch_page
from agentenv.storage.catalog.schema import ancestry, entries, now, placements
from agentenv.storage.catalog.shared import upsert
from agentenv.storage.snapshots import names
from agentenv.storage.snapshots.names import NamedSnapshot, TaggedSnapshot
from agentenv.storage.snapshots.tree import Branch, branches_of

_IS_SNAPSHOT = entries.c.recipe.is_(None)
_IS_LISTED = names.is_users_snapshot(entries)


@dataclass(frozen=True)
class Entry:
    """A tag, as reported by the node that set it."""

    named: NamedSnapshot
    is_published: bool
    platform: dict[str, Any] | None
    # Its nearest named ancestor.
    parent_id: str | None
    # The template that its line began with, as far as the node knows.
    origin_id: str | None
    summary: dict[str, Any] | None


def _own() -> ColumnElement[bool]:
    is_fresh = or_(entries.c.expires_at.is_(None), entries.c.expires_at > now())
    return (entries.c.owner == owners.current.get()) & is_fresh


def tagged_of(row: Row[Any]) -> NamedSnapshot:
    """Convert a row of `entries`."""
    return names.tagged_from(row)


def _add_ancestry(db: Connection, entry: Entry) -> None:
    own = entry.named.snapshot_id
    parent = db.execute(select(ancestry).filter_by(snapshot_id=entry.parent_id)).first()
    values = {"parent_id": None, "root_id": own, "template_id": entry.origin_id}
    if parent:
        values = {**parent._asdict(), "parent_id": entry.parent_id}
    db.execute(upsert(db, ancestry).values(values | {"snapshot_id": own}).on_conflict_do_nothing())


def put(db: Connection, node_id: str, entry: Entry, *, is_change: bool) -> None:
    """Record a changed tag or, without `is_change`, only whether the tag has been published."""
    named = entry.named
    of_template = entries.c.template_id == named.template_id
    if not is_change:
        same = of_template, entries.c.tag == named.tag, entries.c.snapshot_id == named.snapshot_id
        db.execute(update(entries).where(*same).values(is_published=entry.is_published))
        return
    if entry.summary:
        db.execute(update(entries).where(of_template).values(summary=None))
    values = vars(named) | {"node_id": node_id, "is_published": entry.is_published}
    values |= {"platform": entry.platform, "summary": entry.summary}
    change = upsert(db, entries).values(values)
    db.execute(change.on_conflict_do_update(index_elements=entries.primary_key, set_=values))
    if named.recipe is None:
        _add_ancestry(db, entry)


def remove(db: Connection, template_id: str, tag: str) -> None:
    """Remove a tag, or every tag. Another tag of the template inherits its summary."""
    of_template = entries.c.template_id == template_id
    which = [] if tag == names.EVERY_TAG else [entries.c.tag == tag]
    summaries = db.scalars(
        delete(entries).where(of_template, *which).returning(entries.c.summary)
    ).all()
    for summary in filter(None, summaries):
        heir = select(func.min(entries.c.tag)).where(of_template).scalar_subquery()
        db.execute(
            update(entries).where(of_template, entries.c.tag == heir).values(summary=summary)
        )


def find(db: Connection, reference: str, *, any_tag: bool = False) -> Row[Any] | None:
    """Return a reference's row. With `any_tag`, fall back on the template's latest tag."""
    try:
        name, tag = names.split(reference)
    except InvalidRequest:
        return None
    query = select(entries).filter_by(template_id=names.id_for(name))
    query = query.where(owners.visible(entries.c.owner))
    is_it = or_(entries.c.tag == (tag or names.DEFAULT_TAG), entries.c.build_id == tag)
    query = query.order_by(entries.c.tag != (tag or names.DEFAULT_TAG))
    if any_tag:
        return db.execute(query.order_by(is_it.desc(), entries.c.created_at.desc())).first()
    return db.execute(query.where(is_it)).first()


def usage(db: Connection, owner: str) -> dict[Quota, int]:
    """Return how many snapshots and templates an owner has in the cluster."""
    owned = select(func.count()).select_from(entries).filter_by(owner=owner)
    snapshots = owned.with_only_columns(func.count(entries.c.snapshot_id.distinct()))
    return {
        Quota.SNAPSHOTS: db.scalar(snapshots.where(_IS_SNAPSHOT)) or 0,
        Quota.TEMPLATES: db.scalar(owned.where(entries.c.summary.is_not(None))) or 0,
    }


def list_user_snapshots(
    db: Connection, only: names.SnapshotFilter, request: PageRequest
) -> Page[TaggedSnapshot]:
    """Return a page of the snapshots that were taken from sandboxes."""
    query = select(entries).where(_IS_LISTED, _own())
    if only.reference:
        query = query.filter_by(template_id=names.id_for(names.split(only.reference)[0]))
    return names.page_of_snapshots(db, entries, query, only, request)


def list_templates(db: Connection, request: PageRequest) -> Page[dict[str, Any]]:
    """Return a page of the templates' summaries."""
    query = select(entries).where(entries.c.summary.is_not(None), _own())
    order = entries.c.created_at, entries.c.template_id
    return fetch_page(db, query, order, request, lambda row: dict(row.summary))


def tree(
    db: Connection, snapshot_ids: Collection[str | None] | None, sandbox_id: str | None = None
) -> list[Branch]:
    """Return the trees that hold these snapshots or the sandbox's, or with None, all trees."""
    seeds = select(entries.c.snapshot_id).where(_IS_SNAPSHOT, _own())
    wanted: ColumnElement[bool] = ancestry.c.snapshot_id.in_(seeds)
    if snapshot_ids is not None:
        wanted = ancestry.c.snapshot_id.in_(seeds.filter_by(sandbox_id=sandbox_id or ""))
        wanted |= ancestry.c.snapshot_id.in_(list(filter(None, snapshot_ids)))
    roots = select(ancestry.c.root_id).where(wanted).correlate(None)
    family = select(ancestry).where(ancestry.c.root_id.in_(roots))
    ids = family.with_only_columns(ancestry.c.snapshot_id)
    query = select(entries).where(entries.c.snapshot_id.in_(ids), _IS_LISTED, _own())
    branches = branches_of(db, query.order_by(entries.c.created_at))
    links = {row.snapshot_id: row for row in db.execute(family)}

    def nearest(snapshot_id: str | None) -> Branch | None:
        while snapshot_id in links and snapshot_id not in branches:
            snapshot_id = links[snapshot_id].parent_id
        return branches.get(snapshot_id or "")

    for key, branch in branches.items():
        branch.parent = nearest(links[key].parent_id)
        branch.template_id = links[key].template_id
    alive = select(placements.c.id, placements.c.ancestor).where(placements.c.ancestor.in_(ids))
    for key, ancestor in db.execute(alive.where(owners.visible(placements.c.owner))):
        if ancestor_branch := nearest(ancestor):
            ancestor_branch.sandbox_ids.append(key)
    return list(branches.values())


def delete_stale(db: Connection) -> None:
    """Delete expired tags, and the ancestry of trees that have no snapshot left."""
    db.execute(delete(entries).where(entries.c.expires_at <= now()))
    kin = ancestry.alias()
    is_alive = exists().where(
        kin.c.root_id == ancestry.c.root_id, entries.c.snapshot_id == kin.c.snapshot_id
    )
    db.execute(delete(ancestry).where(~is_alive))
