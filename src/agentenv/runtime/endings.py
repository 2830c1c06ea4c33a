"""Why sandboxes end, and whose fault it is."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Self

from sqlalchemy import Connection, Row, insert, select

from agentenv.errors import AenvError, NotRunning, StorageError
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.paging import Page, PageRequest, fetch_page
from agentenv.storage.catalog.schema import endings, now


class Reason(StrEnum):
    KILLED = auto()
    EXPIRED = auto()
    GUEST_SHUTDOWN = auto()
    GUEST_PANIC = auto()
    OUT_OF_MEMORY = auto()
    VMM_CRASH = auto()
    STORAGE_FAILURE = auto()
    NODE_LOST = auto()
    START_FAILURE = auto()
    # Only of one that ended before reasons were kept.
    UNKNOWN = auto()


class Fault(StrEnum):
    # What ran in the sandbox, or the client that drove it.
    WORKLOAD = auto()
    PLATFORM = auto()


@dataclass(frozen=True)
class Ending:
    reason: Reason
    fault: Fault | None
    message: str

    @classmethod
    def of_loss(cls, error: AenvError, reason: Reason = Reason.VMM_CRASH) -> Self:
        reason = Reason.STORAGE_FAILURE if isinstance(error, StorageError) else reason
        return cls(reason, Fault.PLATFORM, f"it was lost: {error}")

    def __str__(self) -> str:
        """The SDKs pass on only an error's text."""
        return f"{self.message} [reason: {self.reason}, fault: {self.fault or 'unknown'}]"


KILLED = Ending(Reason.KILLED, Fault.WORKLOAD, "it was killed")
TIMED_OUT = Ending(Reason.EXPIRED, Fault.WORKLOAD, "it reached its timeout")
# Its client could neither finish with it nor give it more time.
TIMED_OUT_UNSERVED = Ending(
    Reason.EXPIRED, Fault.PLATFORM, "it reached its timeout while the server was down"
)
NOT_RETAINED = Ending(Reason.EXPIRED, Fault.WORKLOAD, "it was paused for longer than its retention")
SHUT_DOWN = Ending(Reason.GUEST_SHUTDOWN, Fault.WORKLOAD, "its guest shut down or rebooted")
PANICKED = Ending(Reason.GUEST_PANIC, Fault.WORKLOAD, "its guest's kernel panicked")
GUEST_OUT_OF_MEMORY = Ending(
    Reason.OUT_OF_MEMORY, Fault.WORKLOAD, "its guest's kernel panicked for lack of memory"
)
HOST_OUT_OF_MEMORY = Ending(
    Reason.OUT_OF_MEMORY, Fault.PLATFORM, "it was lost: the host killed its VMM for lack of memory"
)
NODE_LOST = Ending(Reason.NODE_LOST, Fault.PLATFORM, "it was lost with its node")
STORAGE_FAILED = Ending(
    Reason.STORAGE_FAILURE, Fault.PLATFORM, "it was lost: the server's storage failed"
)


@dataclass(frozen=True)
class EndedSandbox:
    sandbox_id: str
    owner: str
    time: int
    ending: Ending


def unknown(sandbox_id: str) -> NotRunning:
    return NotRunning(sandbox_id, "this server knows no such sandbox")


def _ended(row: Row[Any]) -> EndedSandbox:
    ending = Ending(Reason(row.kind), row.fault and Fault(row.fault), row.reason)
    return EndedSandbox(row.sandbox_id, row.owner, row.ended_at, ending)


def add(
    db: Connection, sandbox_id: str, owner: str, ending: Ending, node_id: str | None = None
) -> None:
    cause = {"kind": ending.reason, "fault": ending.fault, "reason": ending.message}
    values = {"sandbox_id": sandbox_id, "owner": owner, "ended_at": now(), "node_id": node_id}
    db.execute(insert(endings), values | cause)


def find(db: Connection, sandbox_id: str) -> EndedSandbox | None:
    query = select(endings).filter_by(sandbox_id=sandbox_id).where(owners.visible(endings.c.owner))
    return _ended(row) if (row := db.execute(query).first()) else None


def search(db: Connection, prefix: str, request: PageRequest) -> Page[EndedSandbox]:
    query = select(endings).where(owners.visible(endings.c.owner))
    if prefix:
        query = query.where(endings.c.sandbox_id.startswith(prefix, autoescape=True))
    return fetch_page(db, query, (endings.c.ended_at, endings.c.sandbox_id), request, _ended)
