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
from agentenv.storage.catalog.schema import api_keys, sandboxes, tags, templates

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


def _usage_query(quota: Quota, owner: str, but_sandbox: str) -> Select[Any]:
    if quota in (Quota.SNAPSHOTS, Quota.TEMPLATES):
        owned = select(func.count()).select_from(templates).filter_by(owner=owner)
        if quota is Quota.TEMPLATES:
            return owned.where(templates.c.recipe.is_not(None))
        return owned.where(templates.c.recipe.is_(None)).join(tags)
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
            raise OverQuota(
                f"the key '{owner}' has used {taken} of its quota of {limit} {quota}, and this"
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
