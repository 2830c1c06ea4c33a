"""The names that users know snapshots by. Each function is part of a transaction.

As in E2B, a template is a set of tagged snapshots with an ID and perhaps a name. What a user takes
from a sandbox is a template too.
"""

import re
import secrets
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, insert, or_, select, update

from agentenv.catalog.paging import Page, PageRequest, fetch_page
from agentenv.catalog.schema import now, tags, templates
from agentenv.errors import InvalidRequest, NotFound

BASE = "base"
DEFAULT_TAG = "default"
_REFERENCE = re.compile(r"((?:\w[\w.-]{0,127}/)?\w[\w.-]{0,127})(?::(\w[\w.-]{0,127}))?", re.ASCII)
_TAGGED = select(tags, templates.c.name, templates.c.recipe).join(templates)


@dataclass(frozen=True)
class Tagged:
    template_id: str
    name: str | None
    tag: str
    snapshot_id: str
    # None if it was taken from a sandbox.
    recipe: str | None
    created_at: int

    @property
    def reference(self) -> str:
        return f"{self.name or self.template_id}:{self.tag}"


def _tagged(row: Row[Any]) -> Tagged:
    return Tagged(row.template_id, row.name, row.tag, row.snapshot_id, row.recipe, row.created_at)


def new_id() -> str:
    return secrets.token_hex(10)


def _split(reference: str) -> tuple[str, str | None]:
    if not (found := _REFERENCE.fullmatch(reference)):
        raise InvalidRequest(
            f"{reference[:200]!r} is not a valid name: use [namespace/]name[:tag], with letters,"
            " digits, '_', '-' and '.', and at most 128 in each part"
        )
    return found[1], found[2]


def _is(name: str) -> ColumnElement[bool]:
    return or_(templates.c.id == name, templates.c.name == name)


def resolve(db: Connection, reference: str) -> Tagged:
    name, tag = _split(reference)
    tag = tag or DEFAULT_TAG
    row = db.execute(
        _TAGGED.where(_is(name), or_(tags.c.tag == tag, tags.c.snapshot_id == tag))
    ).first()
    if row is None:
        raise NotFound(f"template '{reference}' not found")
    return _tagged(row)


def check_usable(db: Connection, reference: str) -> None:
    """Whether a snapshot of a sandbox may be given this name."""
    name, _ = _split(reference)
    if db.scalar(select(templates.c.recipe).where(_is(name))) is not None:
        raise InvalidRequest(f"'{name}' is a built template; give the snapshot another name")


def bind(
    db: Connection,
    reference: str | None,
    snapshot_id: str,
    *,
    sandbox_id: str | None = None,
    recipe: str | None = None,
) -> Tagged:
    """Points a name, or a new ID, at a snapshot. What the name meant before loses it."""
    name, tag = _split(reference) if reference else (None, None)
    tag = tag or DEFAULT_TAG
    template_id = db.scalar(select(templates.c.id).where(_is(name))) if name else None
    if template_id:
        db.execute(update(templates).where(templates.c.id == template_id).values(recipe=recipe))
        db.execute(delete(tags).where(tags.c.template_id == template_id, tags.c.tag == tag))
    else:
        template_id = new_id()
        db.execute(insert(templates), {"id": template_id, "name": name, "recipe": recipe})
    values = {"snapshot_id": snapshot_id, "sandbox_id": sandbox_id, "created_at": now()}
    db.execute(insert(tags), {"template_id": template_id, "tag": tag, **values})
    return resolve(db, f"{template_id}:{tag}")


def remove(db: Connection, reference: str) -> None:
    """With a tag, removes that one; without, all of the template's."""
    name, tag = _split(reference)
    row = db.execute(select(templates).where(_is(name))).first()
    if row is None:
        raise NotFound(f"template '{reference}' not found")
    if row.recipe is not None:
        raise InvalidRequest(f"'{name}' is built in and cannot be deleted")
    own = tags.c.template_id == row.id
    if tag:
        db.execute(delete(tags).where(own, tags.c.tag == resolve(db, reference).tag))
    if not tag or db.execute(select(tags).where(own)).first() is None:
        db.execute(delete(templates).where(templates.c.id == row.id))


def list_taken(
    db: Connection, sandbox_id: str | None, reference: str | None, request: PageRequest
) -> Page[Tagged]:
    """Those taken from sandboxes."""
    query = _TAGGED.where(templates.c.recipe.is_(None))
    if sandbox_id:
        query = query.where(tags.c.sandbox_id == sandbox_id)
    if reference:
        name, tag = _split(reference)
        query = query.where(_is(name), *([tags.c.tag == tag] if tag else []))
    return fetch_page(db, query, (tags.c.created_at, tags.c.snapshot_id), request, _tagged)
