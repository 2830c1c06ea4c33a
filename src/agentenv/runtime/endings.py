"""Why sandboxes end, and whose fault it is."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, NamedTuple, Self

from sqlalchemy import Connection, Row, func, insert, literal_column, or_, select

from agentenv.errors import AenvError, NotRunning, StorageError
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.paging import Page, PageRequest, fetch_page, has_metadata
from agentenv.storage.catalog.schema import endings, now


class Reason(StrEnum):
    """What ended a sandbox."""

    KILLED = auto()
    EXPIRED = auto()
    GUEST_SHUTDOWN = auto()
    GUEST_PANIC = auto()
    OUT_OF_MEMORY = auto()
    VMM_CRASH = auto()
    STORAGE_FAILURE = auto()
    NODE_LOST = auto()
    START_FAILURE = auto()
    # Catalogs 1 and 2 did not store a reason.
    UNKNOWN = auto()


class Fault(StrEnum):
    """Whose fault an ending is."""

    # What ran in the sandbox, or the client that drove it.
    WORKLOAD = auto()
    PLATFORM = auto()


@dataclass(frozen=True)
class Ending:
    """Why a sandbox ended, and whose fault that is."""

    reason: Reason
    fault: Fault | None
    message: str

    @classmethod
    def of_loss(cls, error: AenvError, reason: Reason = Reason.VMM_CRASH) -> Self:
        """Return the ending of a sandbox that the platform has lost through this error."""
        reason = Reason.STORAGE_FAILURE if isinstance(error, StorageError) else reason
        return cls(reason, Fault.PLATFORM, f"it was lost: {error}")

    def __str__(self) -> str:
        """Put the reason and the fault in the text, which is all that the SDKs pass on."""
        return f"{self.message} [reason: {self.reason}, fault: {self.fault or 'unknown'}]"


KILLED = Ending(Reason.KILLED, Fault.WORKLOAD, "it was killed")
TIMED_OUT = Ending(Reason.EXPIRED, Fault.WORKLOAD, "it reached its timeout")
# Its client could neither finish with it nor give it more time.
TIMED_OUT_UNSERVED = Ending(
    Reason.EXPIRED, Fault.PLATFORM, "it reached its timeout while the server was down"
)
TIMED_OUT_FROZEN = Ending(
    Reason.EXPIRED, Fault.PLATFORM, "it reached its timeout while the host kept it frozen"
)
NOT_RETAINED = Ending(Reason.EXPIRED, Fault.WORKLOAD, "it was paused for longer than its retention")
SHUT_DOWN = Ending(Reason.GUEST_SHUTDOWN, Fault.WORKLOAD, "its guest shut down or rebooted")
PANICKED = Ending(Reason.GUEST_PANIC, Fault.WORKLOAD, "its guest's kernel panicked")
MISUSED_DEVICE = Ending(
    Reason.VMM_CRASH, Fault.WORKLOAD, "its guest misused a virtual device, which ended its VMM"
)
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
    """What is kept of a sandbox that has ended."""

    sandbox_id: str
    owner: str
    time: int
    ending: Ending
    metadata: dict[str, str]


@dataclass(frozen=True)
class EndingFilter:
    """Which ended sandboxes a list is to have. Among `faults`, None is an unknown one."""

    id_prefix: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)
    reason: Reason | None = None
    faults: Collection[Fault | None] = ()


class EndingCount(NamedTuple):
    """How many sandboxes ended in one way, in the interval that begins at a Unix time."""

    time: int
    reason: Reason
    fault: Fault | None
    sandboxes: int


def unknown(sandbox_id: str) -> NotRunning:
    """Return the error for a sandbox that never was, or that is another owner's."""
    return NotRunning(sandbox_id, "this server knows no such sandbox")


def _ended(row: Row[Any]) -> EndedSandbox:
    ending = Ending(Reason(row.kind), row.fault and Fault(row.fault), row.reason)
    return EndedSandbox(row.sandbox_id, row.owner, row.ended_at, ending, row.metadata)


def add(
    db: Connection,
    sandbox_id: str,
    owner: str,
    ending: Ending,
    metadata: Mapping[str, str],
    node_id: str | None = None,
) -> None:
    """Record a sandbox's ending."""
    cause = {"kind": ending.reason, "fault": ending.fault, "reason": ending.message}
    values = {"sandbox_id": sandbox_id, "owner": owner, "ended_at": now(), "node_id": node_id}
    db.execute(insert(endings), {**values, **cause, "metadata": metadata})


def find(db: Connection, sandbox_id: str) -> EndedSandbox | None:
    """Return a sandbox's ending, if it has one that the caller may see."""
    query = select(endings).filter_by(sandbox_id=sandbox_id).where(owners.visible(endings.c.owner))
    row = db.execute(query).first()
    return _ended(row) if row else None


def search(db: Connection, wanted: EndingFilter, request: PageRequest) -> Page[EndedSandbox]:
    """Return one page of the ended sandboxes that match a filter."""
    query = select(endings).where(owners.visible(endings.c.owner))
    query = query.where(*has_metadata(db, endings.c.metadata, wanted.metadata))
    if wanted.id_prefix:
        query = query.where(endings.c.sandbox_id.startswith(wanted.id_prefix, autoescape=True))
    if wanted.reason:
        query = query.where(endings.c.kind == wanted.reason)
    if wanted.faults:
        query = query.where(or_(*(endings.c.fault == fault for fault in wanted.faults)))
    return fetch_page(db, query, (endings.c.ended_at, endings.c.sandbox_id), request, _ended)


def count_by_interval(db: Connection, since: int, seconds: int) -> list[EndingCount]:
    """Count the endings that the caller may see, from a Unix time on, in intervals of `seconds`."""
    interval = (endings.c.ended_at // (seconds * 10**6)).label("number")
    query = select(interval, endings.c.kind, endings.c.fault, func.count())
    query = query.where(endings.c.ended_at >= since * 10**6, owners.visible(endings.c.owner))
    rows = db.execute(query.group_by(literal_column("number"), endings.c.kind, endings.c.fault))
    return [
        EndingCount(number * seconds, Reason(reason), Fault(fault) if fault else None, count)
        for number, reason, fault, count in rows
    ]
