"""Whose things are whose, and how many each may have.

An owner is the name of an API key, and the operator is the empty name. Whatever is done for a
request, in any task or transaction, is done as its key's owner, so no lookup can forget to ask.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, func, select, true

from agentenv.errors import OverQuota
from agentenv.storage.catalog.schema import (
    api_keys,
    builds,
    layers,
    sandboxes,
    snapshot_layers,
    tags,
    templates,
    variants,
    volumes,
)

OPERATOR = ""

current: ContextVar[str] = ContextVar("owner", default=OPERATOR)


class Quota(StrEnum):
    """A limit on what one API key may have. The values are the API's names."""

    RUNNING = "runningSandboxes"
    SANDBOXES = "sandboxes"
    VCPUS = "vcpus"
    MEMORY = "memoryMB"
    SNAPSHOTS = "snapshots"
    TEMPLATES = "templates"
    STORAGE = "storageMB"


_CONCURRENCY = Quota.RUNNING, Quota.SANDBOXES, Quota.VCPUS, Quota.MEMORY
_CONCURRENCY_REACHED = "you have reached the maximum number of concurrent E2B sandboxes: "


class Allowance(NamedTuple):
    """An owner's quotas in a cluster, and how much of them other nodes have used."""

    limits: Mapping[Quota, int]
    # What the owner has used on other nodes.
    elsewhere: Mapping[Quota, int]


# Set in a cluster, where the keys and their quotas are in the cluster's database.
allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def may_see(owner: str) -> bool:
    """Return whether the current owner may see something that belongs to `owner`."""
    return current.get() in (OPERATOR, owner)


def visible(column: ColumnElement[str]) -> ColumnElement[bool]:
    """Return `may_see` as a SQL condition on a column of owners."""
    return true() if current.get() == OPERATOR else column == current.get()


def scoped(name: str) -> str:
    """Qualify a name with the current owner, so that it is unique among all owners' names."""
    return name if current.get() == OPERATOR else f"{current.get()} {name}"


def stored_bytes(owner: str) -> ColumnElement[int]:
    """Return the SQL for the bytes of an owner's volumes and layers, without those of `base`."""
    owned = select(templates.c.id).filter_by(owner=owner)
    tagged = select(tags.c.snapshot_id).where(tags.c.template_id.in_(owned))
    held = tagged.union(
        select(builds.c.snapshot_id).where(builds.c.template_id.in_(owned)),
        select(variants.c.snapshot_id).where(variants.c.source_id.in_(tagged)),
        select(sandboxes.c.head).filter_by(owner=owner),
    )
    base = select(tags.c.snapshot_id).join(templates).where(templates.c.name == "base")
    used = select(snapshot_layers.c.layer_id)
    in_layers = select(func.coalesce(func.sum(layers.c.stored_bytes), 0)).where(
        layers.c.id.in_(used.where(snapshot_layers.c.snapshot_id.in_(held))),
        layers.c.id.not_in(used.where(snapshot_layers.c.snapshot_id.in_(base))),
    )
    in_volumes = select(func.coalesce(func.sum(volumes.c.used_bytes), 0)).filter_by(owner=owner)
    return in_layers.scalar_subquery() + in_volumes.scalar_subquery()


def _usage_query(quota: Quota, owner: str, but_sandbox: str) -> Select[Any]:
    owned = select(func.count()).select_from(templates).filter_by(owner=owner)
    if quota is Quota.TEMPLATES:
        return owned.where(templates.c.recipe.is_not(None))
    if quota is Quota.SNAPSHOTS:
        snapshots = owned.where(templates.c.recipe.is_(None)).join(tags)
        return snapshots.with_only_columns(func.count(tags.c.snapshot_id.distinct()))
    if quota is Quota.STORAGE:
        return select(stored_bytes(owner) // (1 << 20))
    sums = {Quota.VCPUS: sandboxes.c.vcpus, Quota.MEMORY: sandboxes.c.memory_mib}
    query = select(func.sum(sums[quota]) if quota in sums else func.count())
    query = query.where(sandboxes.c.owner == owner, sandboxes.c.id != but_sandbox)
    return query if quota is Quota.SANDBOXES else query.where(sandboxes.c.state == "running")


def usage(db: Connection, owner: str) -> dict[Quota, int]:
    """Return how much of each quota an owner uses on this node."""
    return {quota: db.scalar(_usage_query(quota, owner, "")) or 0 for quota in Quota}


def check(
    owner: str, limits: Mapping[Quota, int], more: Mapping[Quota, int], used: Callable[[Quota], int]
) -> None:
    """Raise OverQuota if adding `more` to what is `used` would pass one of the `limits`."""
    for quota, amount in more.items():
        limit = limits.get(quota)
        if limit is None:
            continue
        taken = used(quota)
        if taken + amount > limit:
            # Harbor and others wait and try again when they read E2B's words for this.
            why = _CONCURRENCY_REACHED if quota in _CONCURRENCY and amount <= limit else ""
            raise OverQuota(
                f"{why}the key '{owner}' has used {taken} of its quota of {limit} {quota}, and this"
                f" needs {amount} more; free some, or ask the operator to raise it"
            )


def require_room(
    db: Connection, owner: str, more: Mapping[Quota, int], *, but_sandbox: str = ""
) -> None:
    """Raise OverQuota unless `more` fits. Call it in the transaction that adds `more`, first."""
    if owner == OPERATOR:
        return
    own = select(api_keys.c.quotas).filter_by(name=owner)
    limits, elsewhere = allowance.get() or Allowance(db.scalar(own) or {}, {})

    def used(quota: Quota) -> int:
        return (db.scalar(_usage_query(quota, owner, but_sandbox)) or 0) + elsewhere.get(quota, 0)

    check(owner, limits, more, used)
