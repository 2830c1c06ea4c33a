"""A node's catalog: SQLite, on a thread of its own, one transaction at a time."""

import asyncio
import contextlib
import contextvars
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar, cast

import alembic.command
import alembic.config
import alembic.util
from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.exc import DatabaseError

from agentenv import failpoints
from agentenv.errors import FormatError, StorageError, StorageFull
from agentenv.host import durable

T = TypeVar("T")
P = ParamSpec("P")

_PRAGMAS = (
    "journal_mode=WAL",
    "synchronous=NORMAL",
    # The commit that moves the log into the database waits for the disk, so that is made rare.
    "wal_autocheckpoint=16384",
)


def _connect(path: Path) -> Connection:
    engine = create_engine(URL.create("sqlite", database=str(path)))

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # Left to itself, the sqlite3 module runs migrations outside any transaction.
        connection.isolation_level = None
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.connection.cursor().execute("BEGIN")

    try:
        return engine.connect()
    except DatabaseError as error:
        raise FormatError(f"cannot open {path}: {error.orig}") from error


def migrate(connection: Connection, path: Path | str) -> None:
    """Bring a database's tables up to this release. `path` names it in errors."""
    config = alembic.config.Config(attributes={"connection": connection})
    config.set_main_option("script_location", "agentenv.storage.catalog:migrations")
    try:
        alembic.command.upgrade(config, "head")
    except alembic.util.CommandError as error:
        raise FormatError(f"{path} comes from a later release; upgrade ({error})") from error


def _enforce_references(connection: Connection) -> None:
    """Turn foreign keys on. Before the migrations, rebuilding a table would cascade deletes."""
    connection.connection.cursor().execute("PRAGMA foreign_keys=ON")


def _is_full(error: DatabaseError) -> bool:
    return getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL


class Database:
    """The catalog. A commit survives the server's crash at once, and the host's after `sync`."""

    def __init__(self, path: Path, thread: ThreadPoolExecutor, connection: Connection) -> None:
        self.ballast = durable.Ballast(path.parent)
        self._path = path
        self._thread = thread
        self._connection = connection

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, path: Path) -> AsyncIterator[Self]:
        """Open the catalog at `path`, creating or migrating it as needed."""
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1, "catalog") as thread:
            connection = await loop.run_in_executor(thread, _connect, path)
            try:
                database = cls(path, thread, connection)
                await database.run(migrate, path)
                await loop.run_in_executor(thread, _enforce_references, connection)
                await asyncio.to_thread(durable.sync, path.parent)
                yield database
            finally:
                await loop.run_in_executor(thread, connection.close)
                await loop.run_in_executor(thread, connection.engine.dispose)

    async def run(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` as one transaction, and return its result."""

        def transaction() -> T:
            sqlite = cast(sqlite3.Connection, self._connection.connection.driver_connection)
            changes = sqlite.total_changes
            with self._connection.begin():
                result = work(self._connection, *args, **kwargs)
                has_written = sqlite.total_changes != changes
                if has_written:
                    failpoints.reach("catalog.commit")
            if has_written:
                failpoints.reach("catalog.commit" + failpoints.DONE)
            return result

        def despite_a_full_disk() -> T:
            # Only the catalog can record a deletion, so it must be able to write.
            while True:
                try:
                    return transaction()
                except DatabaseError as error:
                    if not _is_full(error) or not self._make_room():
                        raise

        # The context carries the owner on whose behalf the transaction runs.
        context = contextvars.copy_context()
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._thread, context.run, despite_a_full_disk
            )
        except DatabaseError as error:
            if _is_full(error):
                raise StorageFull("the server's disk is full: cannot write the catalog") from error
            raise StorageError(f"the catalog failed: {error.orig}") from error

    def _make_room(self) -> bool:
        """Give up some ballast, and empty the log so that it is reused instead of growing."""
        if not self.ballast.release_some(self._path):
            return False
        with contextlib.suppress(sqlite3.OperationalError):
            self._connection.connection.cursor().execute("PRAGMA wal_checkpoint(PASSIVE)")
        return True

    async def sync(self) -> None:
        """Make all commits durable, on another thread so that no transaction waits for the disk."""
        failpoints.reach("catalog.sync")
        try:
            await asyncio.to_thread(durable.sync, self._path.with_name(f"{self._path.name}-wal"))
        except OSError as error:
            raise StorageError.from_errno(error.errno, f"cannot sync: {error}") from error
