"""A node with many paused sandboxes. They are copies of one: each has its own rows and its own
snapshot, and is published by the server, but all have the same layers."""

import asyncio
import contextlib
import random
import sqlite3
import uuid
from dataclasses import replace
from pathlib import Path

from sqlalchemy import Connection

from agentenv.runtime import records
from agentenv.runtime.repository_ownership import Offer
from agentenv.storage.catalog.database import Database
from agentenv.storage.snapshots import records as snapshots
from agentenv.storage.snapshots.names import new_id
from agentenv_bench.samples import Samples
from agentenv_bench.served import Served

FEW, MANY = 1000, 10_000


def _multiply(db: Connection, count: int) -> list[str]:
    ids = records.ids(db)
    first = records.get(db, ids[0])
    manifest = snapshots.manifest_of(db, first.binding.head)
    state = snapshots.device_state_of(db, manifest.id)
    for number in range(len(ids), count):
        snapshots.add_snapshot(db, head := manifest.changed(id=str(uuid.uuid4())), state)
        binding, started_at = replace(first.binding, head=head.id), first.started_at + number
        records.add(db, replace(first, id=new_id(), started_at=started_at, binding=binding))
    return records.ids(db)


async def multiply(catalog: Path, count: int) -> list[str]:
    """While no server runs. Returns all their IDs."""
    async with Database.open(catalog) as database:
        return await database.run(_multiply, count)


def _published(catalog: Path) -> int:
    with contextlib.closing(sqlite3.connect(catalog)) as db:
        query = "select count(*) from offers where state = ?"
        return int(db.execute(query, [Offer.OPEN]).fetchone()[0])


async def ask(
    served: Served, samples: Samples, catalog: Path, ids: list[str], rounds: int, label: str
) -> None:
    while await asyncio.to_thread(_published, catalog) < len(ids):
        await asyncio.sleep(1)
    await served.prime()
    for _ in range(rounds):
        await served.settle()
        with samples.timing(f"create, {label} paused"):
            guest = await served.create()
        await guest.kill()
        with samples.timing(f"list, {label} paused"):
            await served.call("GET", "/v2/sandboxes?state=paused")
        with samples.timing(f"info, {label} paused"):
            await served.call("GET", f"/sandboxes/{random.choice(ids)}")
