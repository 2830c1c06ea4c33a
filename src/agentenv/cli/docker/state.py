"""What `aenv docker` keeps on the client's disk: records, events, locks and containers' logs.

Several processes may use one directory at once, and each sees all containers.
"""

import contextlib
import fcntl
import json
import os
import sqlite3
import struct
import threading
import time
import weakref
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Literal, NamedTuple

from agentenv.cli.docker.http import STDERR
from agentenv.client import Json
from agentenv.errors import FormatError

Kind = Literal["container", "exec", "network", "volume", "image"]

# How soon one process notices what another has done.
POLL_SECONDS = 0.1
NEVER = "0001-01-01T00:00:00Z"

_VERSION = 1
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS records (
        kind, id, name, parent, document, PRIMARY KEY (kind, id), UNIQUE (kind, name)
    );
    CREATE INDEX IF NOT EXISTS children ON records (parent);
    CREATE TABLE IF NOT EXISTS events (
        number INTEGER PRIMARY KEY AUTOINCREMENT, time, actor, document
    );
    CREATE INDEX IF NOT EXISTS events_of ON events (actor, number);
    CREATE INDEX IF NOT EXISTS events_at ON events (time);
    PRAGMA user_version = {_VERSION};
"""
_KEPT_EVENT_SECONDS = 3600
_ENTRY = struct.Struct(">B3xIq")
_SEGMENT_BYTES = 64 << 20
_KEPT_SEGMENTS = 16


def timestamp(nanoseconds: int | None = None) -> str:
    """Return a time, or the present, as Docker writes it."""
    seconds, rest = divmod(time.time_ns() if nanoseconds is None else nanoseconds, 10**9)
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{rest:09}Z"


def unix_time(text: str) -> float:
    """Return the Unix time of a timestamp."""
    return datetime.fromisoformat(text).timestamp()


class NameTaken(Exception):
    """Another record of the same kind has the name."""


class Store:
    """A directory of records, each of which is a JSON object with an "Id"."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        (directory / "containers").mkdir(0o700, parents=True, exist_ok=True)
        # Containers' variables and output are in it.
        directory.chmod(0o700)
        self._mutex = threading.RLock()
        self._bells: weakref.WeakValueDictionary[str, threading.Event]
        self._bells = weakref.WeakValueDictionary()
        with self.locked("setup"):
            self._db = sqlite3.connect(
                directory / "state.db", timeout=600, isolation_level=None, check_same_thread=False
            )
            if self._query("PRAGMA user_version")[0][0] > _VERSION:
                raise FormatError(f"{directory} comes from a later release; upgrade")
            self._db.executescript(f"PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL;{_SCHEMA}")

    def _query(self, statement: str, *values: object) -> list[Json]:
        with self._mutex:
            return self._db.execute(statement, values).fetchall()

    # Records.

    def get(self, kind: Kind, key: str) -> Json:
        """Return the record that has this ID, or None."""
        rows = self._query("SELECT document FROM records WHERE kind = ? AND id = ?", kind, key)
        return json.loads(rows[0][0]) if rows else None

    def search(self, kind: Kind, typed: str) -> list[Json]:
        """Return the record that has this name, or else those whose IDs begin so."""
        select = "SELECT document FROM records WHERE kind = ? AND"
        rows = self._query(f"{select} name = ?", kind, typed) or self._query(
            f"{select} id BETWEEN ? AND ? LIMIT 2", kind, typed or "~", f"{typed}g"
        )
        return [json.loads(document) for (document,) in rows]

    def all(self, kind: Kind) -> list[Json]:
        """Return all records of a kind."""
        rows = self._query("SELECT document FROM records WHERE kind = ?", kind)
        return [json.loads(document) for (document,) in rows]

    def put(self, kind: Kind, record: Json, parent: str | None = None) -> None:
        """Add or replace a record. Its "Name" must be unique. `parent` is an exec's container."""
        values = kind, record["Id"], record.get("Name"), parent, json.dumps(record)
        replacing = "DO UPDATE SET name = excluded.name, document = excluded.document"
        try:
            self._query(
                f"INSERT INTO records VALUES (?, ?, ?, ?, ?) ON CONFLICT (kind, id) {replacing}",
                *values,
            )
        except sqlite3.IntegrityError:
            raise NameTaken from None

    def delete(self, kind: Kind, key: str) -> None:
        """Delete a record."""
        self._query("DELETE FROM records WHERE kind = ? AND id = ?", kind, key)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the body's changes together, with no other thread or process in between."""
        with self._mutex, self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextlib.contextmanager
    def changing(self, kind: Kind, key: str) -> Iterator[Json]:
        """Yield a record, or None if it is gone, and save what the body makes of it."""
        with self.transaction():
            record = self.get(kind, key)
            yield record
            if record:
                self.put(kind, record)

    # Events.

    def announce(self, kind: Kind, action: str, actor: str, attributes: dict[str, str]) -> None:
        """Record an event, as `docker events` shows it."""
        now = time.time_ns()
        event = {"Type": kind, "Action": action, "Actor": {"ID": actor, "Attributes": attributes}}
        event |= {"status": action, "id": actor, "scope": "local"}
        document = json.dumps({**event, "time": now // 10**9, "timeNano": now})
        self._query("INSERT INTO events VALUES (NULL, ?, ?, ?)", now / 10**9, actor, document)
        self.ring(actor)

    def last_event(self) -> int:
        """Return the number of the latest event."""
        return int(self._query("SELECT max(number) FROM events")[0][0] or 0)

    def events(self, after: int, actor: str | None = None) -> list[tuple[int, Json]]:
        """Return the events that follow a number, with their own numbers."""
        condition, values = ("actor = ? AND", [actor]) if actor else ("", [])
        statement = f"SELECT number, document FROM events WHERE {condition} number > ? ORDER BY 1"
        rows = self._query(statement, *values, after)
        return [(number, json.loads(document)) for number, document in rows]

    def forget_the_past(self) -> None:
        """Delete old events, and the execs of the containers that those say were removed."""
        old = time.time() - _KEPT_EVENT_SECONDS
        gone = 'SELECT actor FROM events WHERE time < ? AND document LIKE \'%"Action": "destroy"%\''
        self._query(f"DELETE FROM records WHERE parent IN ({gone})", old)
        self._query("DELETE FROM events WHERE time < ?", old)

    def bell(self, actor: str) -> threading.Event:
        """Return what is set at this process's next event or output of a container."""
        with self._mutex:
            return self._bells.setdefault(actor, threading.Event())

    def ring(self, actor: str) -> None:
        """Wake the threads that wait for a container."""
        with self._mutex:
            if bell := self._bells.pop(actor, None):
                bell.set()

    # Files.

    def directory_of(self, container_id: str) -> Path:
        """Return the directory that has a container's locks and its log."""
        return self.directory / "containers" / container_id

    def lock(self, name: str, mode: int = fcntl.LOCK_EX) -> IO[bytes] | None:
        """Take a lock, which lasts until its file is closed or this process ends.

        Return None if its directory is gone, or if it is taken and `mode` says not to wait.
        """
        with (
            contextlib.ExitStack() as undo,
            contextlib.suppress(BlockingIOError, FileNotFoundError),
        ):
            file = undo.enter_context(open(self.directory / name, "ab", buffering=0))
            fcntl.flock(file, mode)
            undo.pop_all()
            return file
        return None

    def locked(
        self, name: str, mode: int = fcntl.LOCK_EX
    ) -> contextlib.AbstractContextManager[object]:
        """Hold a lock for a block, if it can be had."""
        return self.lock(name, mode) or contextlib.nullcontext()


class Entry(NamedTuple):
    """A piece of a container's output."""

    stream: int
    data: bytes
    nanoseconds: int


def _segments(directory: Path) -> list[int]:
    return sorted(int(path.suffix[1:]) for path in directory.glob("log.*")) or [0]


class LogWriter:
    """The one writer of a container's log. The log keeps its last gibibyte, in numbered files."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # A writer that was killed may have left half an entry, so no other goes on in its file.
        self._open(_segments(directory)[-1] + 1)

    def _open(self, number: int) -> None:
        self._number = number
        self._file = open(self._directory / f"log.{number}", "ab")  # noqa: SIM115
        paths = [self._directory / f"log.{each}" for each in _segments(self._directory)]
        while sum(path.stat().st_size for path in paths) > _KEPT_SEGMENTS * _SEGMENT_BYTES:
            paths.pop(0).unlink()

    def add(self, stream: int, data: bytes) -> None:
        """Append a piece of output."""
        self._file.write(_ENTRY.pack(stream, len(data), time.time_ns()) + data)
        self._file.flush()
        if self._file.tell() >= _SEGMENT_BYTES:
            self._file.close()
            self._open(self._number + 1)

    def close(self) -> None:
        """Close the log."""
        self._file.close()


class LogReader:
    """A place in a container's log, from which new entries can be read again and again."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._number, self._offset = 1, 0

    def entries(self, *, with_data: bool = True) -> Iterator[Entry]:
        """Yield the entries that have been written since the last call."""
        # The files are listed first, so each but the last is whole by the time that it is read.
        for number in _segments(self._directory):
            if number > self._number:
                if not (self._directory / f"log.{number - 1}").exists():
                    yield Entry(STDERR, b"[aenv docker has dropped earlier output]\n", 0)
                self._number, self._offset = number, 0
            if number == self._number:
                with contextlib.suppress(FileNotFoundError):
                    yield from self._read(with_data)

    def _read(self, with_data: bool) -> Iterator[Entry]:
        with open(self._directory / f"log.{self._number}", "rb") as file:
            size = os.fstat(file.fileno()).st_size
            while self._offset + _ENTRY.size <= size:
                file.seek(self._offset)
                stream, length, nanoseconds = _ENTRY.unpack(file.read(_ENTRY.size))
                if self._offset + _ENTRY.size + length > size:
                    return
                self._offset += _ENTRY.size + length
                yield Entry(stream, file.read(length) if with_data else b"", nanoseconds)
