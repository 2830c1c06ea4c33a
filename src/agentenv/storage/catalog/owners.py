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
    RUNNING = "runningSandboxes"
    SANDBOXES = "sandboxes"
    VCPUS = "vcpus"
    MEMORY = "memoryMB"
    SNAPSHOTS = "snapshots"
    TEMPLATES = "templates"


class Allowance(NamedTuple):
    limits: Mapping[Quota, int]
    # What the owner has used on other nodes.
    elsewhere: Mapping[Quota, int]


# In a cluster, whose database has the keys.
allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def may_see(owner: str) -> bool:
    return current.get() in (OPERATOR, owner)


def visible(column: ColumnElement[str]) -> ColumnElement[bool]:
    """The operator can reach anything by its ID."""
    return true() if current.get() == OPERATOR else column == current.get()


def scoped(name: str) -> str:
    """What the name is among all owners' names."""
    return name if current.get() == OPERATOR else f"{current.get()} {name}"


def _use(quota: Quota, owner: str, but_sandbox: str) -> Select[Any]:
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
    return {quota: db.scalar(_use(quota, owner, "")) or 0 for quota in Quota}


def check(
    owner: str, limits: Mapping[Quota, int], more: Mapping[Quota, int], used: Callable[[Quota], int]
) -> None:
    for quota, amount in more.items():
        if (limit := limits.get(quota)) is not None and (taken := used(quota)) + amount > limit:
            raise OverQuota(
                f"the key '{owner}' has used {taken} of its quota of {limit} {quota}, and this"
                f" needs {amount} more; free some, or ask the operator to raise it"
            )


def require_room(
    db: Connection, owner: str, more: Mapping[Quota, int], *, but_sandbox: str = ""
) -> None:
    """In the transaction that adds `more`, before it does."""
    if owner == OPERATOR:
        return
    own = select(api_keys.c.quotas).filter_by(name=owner)
    limits, elsewhere = allowance.get() or Allowance(db.scalar(own) or {}, {})

    def used(quota: Quota) -> int:
        return (db.scalar(_use(quota, owner, but_sandbox)) or 0) + elsewhere.get(quota, 0)

    check(owner, limits, more, used)
