"""The names that users know snapshots by. Each function is part of a transaction.

As in E2B, a template is a set of tagged snapshots with an ID and perhaps a name. What a user takes
from a sandbox is a template too. A snapshot that is given a name gets two tags: its *handle*, which
is its own ID and never moves, and the tag that the user asked for, which the next one takes over.
"""

import functools
import hashlib
import operator
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from sqlalchemy import (
    BindParameter,
    ColumnElement,
    Connection,
    Row,
    Select,
    Table,
    bindparam,
    delete,
    exists,
    func,
    insert,
    or_,
    select,
    update,
)

from agentenv.errors import InvalidRequest, NotFound, TooLarge
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.paging import Page, PageRequest, fetch_page, has_metadata
from agentenv.storage.catalog.schema import builds, name_changes, now, tags, templates

BASE = "base"
DEFAULT_TAG = "default"
# In `name_changes`, for a template that has been deleted.
EVERY_TAG = ""
# The recipes of templates: how each was made.
BUILD, IMAGE, UPLOAD = "build", "image", "upload"

# The snapshots in this namespace belong to runs' checkpoints, and are in no list and no tree.
RUN_CHECKPOINTS = "aenv-checkpoint/"

_MAX_METADATA_CHARACTERS = 1 << 20
_MAX_REFERENCE_LENGTH = 600
_WORD = r"\w[\w.-]{0,127}"
_ID = re.compile("[0-9a-f]{20}")
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_OWN_NAME = re.compile(rf"(?:{_WORD}/)?{_WORD}(?::{_WORD})?", re.ASCII)
# An image's full name is a template's too, with its digest as a tag.
_REFERENCE = re.compile(
    rf"((?:[\w.:\[\]-]+/)?(?:\w[\w.-]*/)*\w[\w.-]*)(?::({_WORD})|@(sha256:\w+))?", re.ASCII
)
TAGGED = select(tags, templates.c.name, templates.c.recipe, templates.c.owner).join(templates)


@dataclass(frozen=True)
class NamedSnapshot:
    """A snapshot under one tag of a template."""

    template_id: str
    name: str | None
    tag: str
    snapshot_id: str
    build_id: str
    # None if it was taken from a sandbox.
    recipe: str | None
    created_at: int
    sandbox_id: str | None = None
    expires_at: int | None = None
    owner: str = owners.OPERATOR
    metadata: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def suffix(self) -> str:
        """The tag as it follows a name: `:tag`, or `@digest`."""
        return f"{'@' if ':' in self.tag else ':'}{self.tag}"

    @property
    def reference(self) -> str:
        """The full `name:tag` by which a client asks for it."""
        return (self.name or self.template_id) + self.suffix

    @property
    def is_handle(self) -> bool:
        """Whether this is the tag of a user's snapshot that never moves."""
        return self.recipe is None and self.tag == self.build_id


@dataclass
class TaggedSnapshot:
    """A user's snapshot with all its tags, oldest first."""

    tags: list[NamedSnapshot]

    @property
    def handle(self) -> NamedSnapshot:
        """The tag by which clients should know it. One without a name has only its first."""
        return next((named for named in self.tags if named.is_handle), self.tags[0])

    @property
    def names(self) -> list[str]:
        """The names that lead to it at present."""
        return [named.reference for named in self.tags if named.name and not named.is_handle]


_FIELDS_OF = operator.attrgetter(*(each.name for each in fields(NamedSnapshot)))


@dataclass(frozen=True)
class SnapshotFilter:
    """Which of a user's snapshots a list is to have."""

    sandbox_id: str | None = None
    reference: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)


def merged_metadata(metadata: Mapping[str, str], more: Mapping[str, str]) -> dict[str, str]:
    """Return metadata with more on top of it, or raise TooLarge."""
    merged = {**metadata, **more}
    if sum(map(len, (*merged, *merged.values()))) > _MAX_METADATA_CHARACTERS:
        raise TooLarge(
            f"with what it inherits, the metadata is over {_MAX_METADATA_CHARACTERS} characters;"
            " use fewer or shorter labels"
        )
    return merged


def is_users_snapshot(table: Table) -> ColumnElement[bool]:
    """Return the SQL condition for the snapshots that users see, in `templates` or `entries`."""
    is_unnamed = table.c.name.is_(None)
    is_hidden = func.substr(table.c.name, 1, len(RUN_CHECKPOINTS)) == RUN_CHECKPOINTS
    return table.c.recipe.is_(None) & (is_unnamed | ~is_hidden)


def tagged_from(row: Row[Any]) -> NamedSnapshot:
    """Convert a row that has a column for each field of `NamedSnapshot`."""
    return NamedSnapshot(*_FIELDS_OF(row))


def new_id() -> str:
    """Return a random ID for a template or a sandbox."""
    return secrets.token_hex(10)


def id_for(name: str) -> str:
    """Return the ID of the current owner's template of this name. It is the same on every node."""
    if _ID.fullmatch(name):
        return name
    return hashlib.sha256((name if name == BASE else owners.scoped(name)).encode()).hexdigest()[:20]


def _invalid(reference: str) -> InvalidRequest:
    return InvalidRequest(
        f"{reference[:200]!r} is not a valid name: use [namespace/]name[:tag], with letters,"
        " digits, '_', '-' and '.', and at most 128 in each part"
    )


def _immovable(reference: str) -> InvalidRequest:
    return InvalidRequest(f"'{reference}' is a snapshot's ID, which never moves; choose a name")


def split(reference: str) -> tuple[str, str | None]:
    """Split a reference into its name and its tag or digest, if it has one."""
    found = _REFERENCE.fullmatch(reference) if len(reference) <= _MAX_REFERENCE_LENGTH else None
    if not found:
        raise _invalid(reference)
    return found[1], found[2] or found[3]


def check_tags(wanted: Iterable[str]) -> None:
    """Raise InvalidRequest unless each tag is well-formed."""
    for tag in wanted:
        if not re.fullmatch(_WORD, tag, re.ASCII):
            raise InvalidRequest(f"{tag[:200]!r} is not a valid tag")


def listed() -> ColumnElement[bool]:
    """Return the SQL condition for the templates whose names the current owner can use."""
    return or_(templates.c.owner == owners.current.get(), templates.c.name == BASE)


def _is_called(name: str | BindParameter[str]) -> ColumnElement[bool]:
    by_id = (templates.c.id == name) & or_(owners.visible(templates.c.owner), listed())
    return or_(by_id, (templates.c.name == name) & listed())


def template(db: Connection, reference: str) -> Row[Any]:
    """Return a template's row, even if all its builds are unfinished or have failed."""
    if row := db.execute(select(templates).where(_is_called(split(reference)[0]))).first():
        return row
    raise NotFound(f"template '{reference}' not found")


def tags_of(db: Connection, template_id: str) -> list[NamedSnapshot]:
    """Return a template's tags, newest first."""
    query = TAGGED.where(templates.c.id == template_id).order_by(tags.c.created_at.desc())
    return list(map(tagged_from, db.execute(query)))


def with_tags(db: Connection, named: NamedSnapshot) -> TaggedSnapshot:
    """Return a snapshot with all the tags that its template has for it."""
    same = tags.c.template_id == named.template_id, tags.c.snapshot_id == named.snapshot_id
    rows = db.execute(TAGGED.where(*same).order_by(tags.c.created_at))
    return TaggedSnapshot(list(map(tagged_from, rows)) or [named])


def has_tag(db: Connection, snapshot_id: str) -> bool:
    """Return whether any tag refers to a snapshot."""
    return db.execute(select(tags.c.tag).filter_by(snapshot_id=snapshot_id)).first() is not None


def build_ids(db: Connection) -> list[str]:
    """Return the IDs of all builds that have a tag."""
    return list(db.scalars(select(tags.c.build_id).distinct()))


@functools.lru_cache
def _resolution(_current_owner: str) -> Select[Any]:
    """Build the query of `resolve`, which is cached because that takes longer than running it."""
    tag: BindParameter[str] = bindparam("tag")
    return TAGGED.where(
        _is_called(bindparam("name")), or_(tags.c.tag == tag, tags.c.build_id == tag)
    ).order_by(tags.c.tag != tag)


def resolve(db: Connection, reference: str) -> NamedSnapshot:
    """Return the snapshot that a name with a tag or a build's ID refers to, or raise NotFound."""
    name, tag = split(reference)
    tag = tag or DEFAULT_TAG
    if row := db.execute(_resolution(owners.current.get()), {"name": name, "tag": tag}).first():
        return tagged_from(row)
    row = template(db, reference)
    build = db.execute(select(builds).filter_by(template_id=row.id, id=tag)).first()
    if build and build.snapshot_id:
        ids = build.snapshot_id, build.id
        return NamedSnapshot(
            row.id, row.name, tag, *ids, row.recipe, build.updated_at, owner=row.owner
        )
    if build and build.reason:
        raise NotFound(f"template '{reference}' not found: its build failed")
    # Harbor waits for a build for as long as it reads "does not exist".
    raise NotFound(f"template '{reference}' not found: that tag does not exist, or not yet")


def resolve_in(db: Connection, template_id: str, tag: str) -> NamedSnapshot:
    """Resolve a tag of the template with this ID."""
    return resolve(db, f"{template_id}{'@' if ':' in tag else ':'}{tag}")


def check_usable(db: Connection, reference: str, recipe: str | None = None) -> None:
    """Raise unless a build, or with no `recipe` a sandbox's snapshot, may be given this name."""
    if not _OWN_NAME.fullmatch(reference):
        raise _invalid(reference)
    name, tag = split(reference)
    row = db.execute(select(templates).where(_is_called(name))).first()
    if not recipe and ((row and row.name is None) or UUID.fullmatch(tag or "")):
        raise _immovable(reference)
    if not row and _ID.fullmatch(name) and owners.current.get() != owners.OPERATOR:
        raise InvalidRequest(f"'{name}' has the form of an ID; choose another name")
    if row and row.recipe != recipe:
        kind = "built in" if row.name == BASE else "a built template"
        kind = "a snapshot" if row.recipe is None else kind
        raise InvalidRequest(f"'{name}' is {kind}; choose another name")


def ensure_template(db: Connection, name: str | None, recipe: str | None) -> str:
    """Return the ID of the template of this name, creating the template if there is none."""
    template_id: str | None = (
        db.scalar(select(templates.c.id).where(_is_called(name))) if name else None
    )
    if template_id:
        db.execute(update(templates).where(templates.c.id == template_id).values(recipe=recipe))
        return template_id
    owner = owners.current.get()
    owners.require_room(db, owner, {Quota.TEMPLATES: 1} if recipe else {})
    values = {"id": id_for(name) if name else new_id(), "name": name, "recipe": recipe}
    db.execute(insert(templates), {**values, "owner": owner, "created_at": now(), "spawn_count": 0})
    return str(values["id"])


def note_change(db: Connection, template_id: str, tag: str) -> None:
    """Queue a tag for publishing. `base` is never published: each node has its own."""
    if template_id != id_for(BASE):
        db.execute(insert(name_changes), {"template_id": template_id, "tag": tag, "time": now()})


def publish_all_again(db: Connection) -> None:
    """Queue every tag and finished build for publishing."""
    db.execute(update(tags).values(edition=None, borrowed_at=None))
    ready = select(builds.c.template_id, builds.c.id).where(builds.c.snapshot_id.is_not(None))
    for template_id, tag in db.execute(ready.union(select(tags.c.template_id, tags.c.tag))).all():
        note_change(db, template_id, tag)


def put_tag(db: Connection, named: NamedSnapshot, **more: object) -> None:
    """Write a tag's row, with `more` columns, in place of any earlier one."""
    db.execute(delete(tags).filter_by(template_id=named.template_id, tag=named.tag))
    values = {name: value for name, value in vars(named).items() if name in tags.c}
    db.execute(insert(tags), values | more)


def set_tag(
    db: Connection,
    template_id: str,
    tag: str,
    snapshot_id: str,
    build_id: str,
    sandbox_id: str | None = None,
    expires_at: int | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Point a tag at a snapshot, within the owner's quota, and queue it for publishing."""
    if db.scalar(select(templates.c.recipe).filter_by(id=template_id)) is None:
        if UUID.fullmatch(tag) and tag != build_id:
            raise _immovable(tag)
        is_new = not has_tag(db, snapshot_id)
        needs = {Quota.SNAPSHOTS: 1, Quota.STORAGE: 1} if is_new else {}
        owners.require_room(db, owners.current.get(), needs)
    ids = snapshot_id, build_id
    named = NamedSnapshot(template_id, None, tag, *ids, None, now(), sandbox_id, expires_at)
    put_tag(db, replace(named, metadata=dict(metadata or {})))
    note_change(db, template_id, tag)


def _change_tags(db: Connection, named: NamedSnapshot, **changes: Any) -> None:
    for each in with_tags(db, named).tags:
        put_tag(db, replace(each, **changes))
        note_change(db, each.template_id, each.tag)


def set_expiry(db: Connection, reference: str, expires_at: int | None) -> None:
    """Set when a user's snapshot expires. None means never."""
    named = resolve(db, reference)
    if named.recipe is not None:
        raise InvalidRequest(f"'{reference}' is a template, and only snapshots expire")
    _change_tags(db, named, expires_at=expires_at)


def add_metadata(db: Connection, reference: str, more: Mapping[str, str]) -> None:
    """Add to the metadata of a user's snapshot."""
    named = resolve(db, reference)
    if named.recipe is not None:
        raise InvalidRequest(f"'{reference}' is a template, and only snapshots have metadata")
    _change_tags(db, named, metadata=merged_metadata(named.metadata, more))


def bind(
    db: Connection,
    reference: str | None,
    snapshot_id: str,
    *,
    sandbox_id: str | None = None,
    recipe: str | None = None,
    expires_at: int | None = None,
    metadata: Mapping[str, str] | None = None,
) -> NamedSnapshot:
    """Point a name, or else a new ID, at a snapshot."""
    name, tag = split(reference) if reference else (None, None)
    template_id = ensure_template(db, name, recipe)
    tag = tag or DEFAULT_TAG
    for each in (snapshot_id, tag) if name and not recipe else (tag,):
        set_tag(db, template_id, each, snapshot_id, snapshot_id, sandbox_id, expires_at, metadata)
    return tagged_from(
        db.execute(TAGGED.where(templates.c.id == template_id, tags.c.tag == tag)).one()
    )


def changeable(db: Connection, reference: str) -> str:
    """Return the ID of a template that may be tagged or deleted, which `base` may not."""
    row = template(db, reference)
    if row.name == BASE:
        raise InvalidRequest(f"'{BASE}' is built in and cannot be deleted or tagged")
    return str(row.id)


def remove_tags(db: Connection, template_id: str, removed: Iterable[str]) -> None:
    """Remove tags, and the template too if that leaves it empty.

    A user's snapshot goes as a whole with its handle, or with the last of its names.
    """
    for tag in removed:
        row = db.execute(TAGGED.where(tags.c.template_id == template_id, tags.c.tag == tag)).first()
        if not row:
            continue
        named, going = tagged_from(row), {tag}
        if named.name and named.recipe is None:
            snapshot = with_tags(db, named)
            if named.is_handle or len(snapshot.names) == 1:
                # Only another node may have the handle.
                going = {named.build_id, *(each.tag for each in snapshot.tags)}
        for each in going:
            db.execute(delete(tags).filter_by(template_id=template_id, tag=each))
            note_change(db, template_id, each)
    delete_if_empty(db, template_id)


def delete_if_empty(db: Connection, template_id: str) -> None:
    """Delete a template that has neither tags nor builds."""
    has_builds = db.execute(select(builds.c.id).filter_by(template_id=template_id)).first()
    if not has_builds and not tags_of(db, template_id):
        db.execute(delete(templates).filter_by(id=template_id))


def remove(db: Connection, reference: str) -> None:
    """Remove the reference's tag, or the whole template if the reference has no tag."""
    template_id = changeable(db, reference)
    if split(reference)[1]:
        remove_tags(db, template_id, [resolve(db, reference).tag])
    else:
        db.execute(delete(templates).filter_by(id=template_id))
        note_change(db, template_id, EVERY_TAG)


def page_of_snapshots(
    db: Connection, table: Table, query: Select[Any], only: SnapshotFilter, request: PageRequest
) -> Page[TaggedSnapshot]:
    """Return a page of the snapshots whose tags `query` selects, and that pass a filter.

    `table` has the tags: a node's, or a cluster's. The caller has applied the filter's name.
    """
    own, other = table.c, table.alias().c
    if only.sandbox_id:
        query = query.where(own.sandbox_id == only.sandbox_id)
    tag = split(only.reference)[1] if only.reference else None
    is_sibling = (other.template_id == own.template_id) & (other.snapshot_id == own.snapshot_id)
    has_handle = exists().where(is_sibling, other.tag == own.build_id, other.tag != own.tag)
    wanted = query.where(~has_handle, *has_metadata(db, own.metadata, only.metadata))
    if tag:
        wanted = wanted.where(exists().where(is_sibling, other.tag == tag))
    page = fetch_page(db, wanted, (own.created_at, own.snapshot_id), request, tagged_from)
    handles = {
        named.snapshot_id: TaggedSnapshot([named]) for named in page.items if named.is_handle
    }
    if handles:
        for row in db.execute(query.where(own.snapshot_id.in_(handles), own.tag != own.build_id)):
            handles[row.snapshot_id].tags.append(tagged_from(row))
    items = [handles.get(named.snapshot_id) or TaggedSnapshot([named]) for named in page.items]
    return Page(items, page.cursor)


def list_user_snapshots(
    db: Connection, only: SnapshotFilter, request: PageRequest
) -> Page[TaggedSnapshot]:
    """Return a page of the snapshots that were taken from sandboxes."""
    query = TAGGED.where(is_users_snapshot(templates), listed())
    if only.reference:
        query = query.where(_is_called(split(only.reference)[0]))
    return page_of_snapshots(db, tags, query, only, request)
