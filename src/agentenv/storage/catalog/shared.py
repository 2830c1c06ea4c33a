"""A cluster's database: PostgreSQL, or SQLite for nodes on one host."""

import asyncio
import contextvars
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Engine,
    Table,
    cast,
    create_engine,
    event,
    extract,
    func,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DataError, DBAPIError, InterfaceError, OperationalError

from agentenv.errors import ClusterUnreachable, ConfigError, InvalidRequest, StorageError
from agentenv.storage.catalog.database import migrate

log = logging.getLogger(__name__)

T = TypeVar("T")
P = ParamSpec("P")

_CONNECTIONS = 4
# Enough for a restart of the database, and less than the SDKs wait.
_MAX_OUTAGE_SECONDS = 20
_RETRY_SECONDS = 0.2
_MIGRATION_LOCK = 0x61656E76
# Without these, a connection across a partition hangs for a quarter of an hour, with its locks.
_POSTGRESQL_OPTIONS = {
    "connect_timeout": 3,
    "tcp_user_timeout": 3000,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "application_name": "aenv",
}
_READ_ONLY = "25006"
# For each transaction, since a pooler may give it any session.
_LIMIT = "SET LOCAL idle_in_transaction_session_timeout = '10s'"


def clock(db: Connection) -> ColumnElement[int]:
    """Return the database's time in Unix microseconds. Leases use it, not the nodes' clocks."""
    if db.dialect.name == "sqlite":
        return cast((func.julianday("now") - 2440587.5) * 86400e6, BigInteger)
    return cast(extract("epoch", func.statement_timestamp()) * 10**6, BigInteger)


def upsert(db: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """Return an INSERT that supports ON CONFLICT in this database's dialect."""
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)


def _postgresql_options(url: str) -> dict[str, Any]:
    """Parse a URL as libpq does, which allows several hosts and a socket's directory."""
    try:
        return conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        # Its message may quote the password.
        raise ConfigError("database_url is not a URL that PostgreSQL's clients accept") from None


def _shown(url: str) -> str:
    """Return a database's name for messages, without its password."""
    if url.startswith("sqlite:"):
        return url
    options = _postgresql_options(url)
    port = f":{options['port']}" if "port" in options else ""
    return f"postgresql://{options.get('host', '')}{port}/{options.get('dbname', '')}"


def first_host(url: str) -> str | None:
    """Return the first host of a PostgreSQL URL, unless that is a Unix socket."""
    host = str(_postgresql_options(url).get("host", "")).partition(",")[0]
    return host if host and host[0] not in "/@" else None


def _engine(url: str) -> Engine:
    size = {"pool_size": _CONNECTIONS + 1, "hide_parameters": True}
    if not url.startswith("sqlite:"):
        given = _postgresql_options(url)
        # Behind PgBouncer, the next transaction would not find a prepared statement.
        options = {**_POSTGRESQL_OPTIONS, "prepare_threshold": None}
        if "," in given.get("host", ""):
            options["target_session_attrs"] = "read-write"
        engine = create_engine("postgresql+psycopg://", connect_args=options | given, **size)
        event.listen(engine, "begin", lambda db: db.exec_driver_sql(_LIMIT))
        return engine
    engine = create_engine(url, **size)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA foreign_keys=ON")

    # SQLite has no locks on rows.
    event.listen(engine, "begin", lambda db: db.exec_driver_sql("BEGIN IMMEDIATE"))
    return engine


class SharedDatabase:
    """A cluster's database. Transactions must be idempotent: even a committed one may be rerun."""

    def __init__(self, url: str) -> None:
        self.engine = _engine(url)
        self._name = _shown(url)
        self._threads = ThreadPoolExecutor(_CONNECTIONS, "cluster")
        # A lease never waits behind other work.
        self._lease_thread = ThreadPoolExecutor(1, "lease")

    def __str__(self) -> str:
        return self._name

    async def open(self) -> None:
        """Migrate the database, waiting for it without limit: it may be starting just now too."""

        def migrate_alone(db: Connection) -> None:
            if db.dialect.name != "sqlite":
                db.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            migrate(db, self._name)

        has_warned = False
        while True:
            try:
                await self.attempt(migrate_alone)
                return
            except ClusterUnreachable as error:
                if any(words in str(error) for words in ("authentication failed", "not exist")):
                    raise ConfigError(f"{error}; correct AENV_DATABASE_URL") from None
                if not has_warned:
                    log.warning("waiting: %s", error)
                has_warned = True
            await asyncio.sleep(1)

    def close(self) -> None:
        """Close the connections, and drop the transactions that have not begun."""
        for threads in (self._threads, self._lease_thread):
            threads.shutdown(wait=False, cancel_futures=True)
        self.engine.dispose()

    async def attempt(self, work: Callable[[Connection], T], *, is_urgent: bool = False) -> T:
        """Run `work` as one transaction, with no retry. An urgent one never queues."""

        def transaction() -> T:
            with self.engine.begin() as db:
                return work(db)

        threads = self._lease_thread if is_urgent else self._threads
        context = contextvars.copy_context()
        try:
            return await asyncio.get_running_loop().run_in_executor(
                threads, context.run, transaction
            )
        except DBAPIError as error:
            cause = " ".join(str(error.orig).split())[:300]
            if isinstance(error, DataError):
                raise InvalidRequest(f"the cluster's database cannot hold that: {cause}") from None
            if getattr(error.orig, "sqlstate", None) == _READ_ONLY:
                # After a failover, the connections that are open may lead to a standby for ever.
                self.engine.dispose()
                raise ClusterUnreachable(f"the database {self} is read-only: {cause}") from None
            if isinstance(error, OperationalError | InterfaceError) or error.connection_invalidated:
                raise ClusterUnreachable(f"the database {self} cannot be used: {cause}") from None
            raise StorageError(f"the database {self} failed: {cause}") from error

    async def run(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` as one transaction, retrying for as long as the database takes to restart."""
        deadline = time.monotonic() + _MAX_OUTAGE_SECONDS
        while True:
            try:
                return await self.attempt(lambda db: work(db, *args, **kwargs))
            except ClusterUnreachable:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def sync(self) -> None:
        """Do nothing, since a commit is durable already."""
