"""Volumes, and their files' content: one file on the host for each, named by its node's number."""

import asyncio
import contextlib
import errno
import os
import re
import shutil
import stat
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from sqlalchemy import Connection, delete, func, insert, select, update

from agentenv.errors import Conflict, FileError, InvalidRequest, NotFound, TooManyRequests
from agentenv.host import durable
from agentenv.runtime.volumes.tree import Node, Tree, refusal
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.schema import volumes
from agentenv.storage.snapshots.names import new_id

T = TypeVar("T")

_MOST_VOLUMES = 100_000


@dataclass(frozen=True)
class Volume:
    """A volume's ID and name."""

    id: str
    name: str


@contextlib.contextmanager
def _as_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise refusal(errno.ENOSPC if error.errno == errno.ENOSPC else errno.EIO) from error


class Volumes:
    """A node's volumes, each of which may hold `limit` bytes."""

    def __init__(self, directory: Path, database: Database, limit: int) -> None:
        directory.mkdir(0o700, exist_ok=True)
        self.limit = limit
        # While it is set, writes are refused, so that volumes cannot fill the node's disk.
        self.is_disk_short = False
        self._directory = directory
        self._database = database

    async def remove_strays(self) -> None:
        """Remove what a crash has left: nodes without a name, and directories without a volume."""
        known = {volume.id for volume in await self.listed()}
        for volume_id in known:
            await self.run(volume_id, Tree.drop_if_nameless)
        for name in set(os.listdir(self._directory)) - known:
            await asyncio.to_thread(shutil.rmtree, self._directory / name, ignore_errors=True)

    async def listed(self, **wanted: str) -> list[Volume]:
        """List the caller's volumes whose columns have these values."""
        query = select(volumes.c.id, volumes.c.name).filter_by(**wanted).order_by(volumes.c.name)
        query = query.where(owners.visible(volumes.c.owner))
        return await self._database.run(lambda db: [Volume(*row) for row in db.execute(query)])

    async def owner_of(self, volume_id: str) -> str | None:
        """Return a volume's owner, or None if there is no such volume."""
        query = select(volumes.c.owner).filter_by(id=volume_id)
        owner: str | None = await self._database.run(lambda db: db.scalar(query))
        return owner

    async def get(self, **wanted: str) -> Volume:
        """Return the caller's volume with this `id` or `name`, or raise NotFound."""
        whose = {"owner": owners.current.get()} if "name" in wanted else {}
        if found := await self.listed(**wanted, **whose):
            return found[0]
        raise NotFound(f"volume {next(iter(wanted.values()))[:200]!r} not found")

    async def create(self, name: str) -> Volume:
        """Create an empty volume, durably."""
        if not re.fullmatch(r"[\w-]{1,128}", name, re.ASCII):
            raise InvalidRequest("a volume's name is up to 128 letters, digits, '_' and '-'")
        volume = Volume(new_id(), name)
        own = {"name": name, "owner": owners.current.get()}

        def add(db: Connection) -> None:
            if db.execute(select(volumes).filter_by(**own)).first():
                raise Conflict(f"a volume named {name!r} exists; choose another name")
            count = select(func.count()).select_from(volumes).filter_by(owner=own["owner"])
            if db.execute(count).scalar_one() >= _MOST_VOLUMES:
                raise TooManyRequests(f"a key can have {_MOST_VOLUMES} volumes; delete some")
            db.execute(insert(volumes), {"id": volume.id, **own, "root": 0, "used_bytes": 0})
            root = Tree(db, volume.id, self.limit).new_node(stat.S_IFDIR | 0o777, 0, 0)
            db.execute(update(volumes).filter_by(id=volume.id).values(root=root.id))

        await self._database.run(add)
        with _as_file_errors():
            (self._directory / volume.id).mkdir()
            await asyncio.to_thread(durable.sync, self._directory)
        await self._database.sync()
        return volume

    async def delete(self, volume_id: str) -> None:
        """Delete a volume with all its content."""
        await self.get(id=volume_id)
        await self._database.run(lambda db: db.execute(delete(volumes).filter_by(id=volume_id)))
        await self._database.sync()
        await asyncio.to_thread(shutil.rmtree, self._directory / volume_id, ignore_errors=True)

    def path(self, node: Node) -> Path:
        """Return the file with a node's content.

        An empty node may have no file. Past the end of its file, a node reads as zeros.
        """
        return self._directory / node.volume_id / str(node.id)

    async def run(self, volume_id: str, work: Callable[[Tree], T]) -> T:
        """Run `work` on a volume's tree in one transaction, and remove the content it frees."""

        def transaction(db: Connection) -> tuple[T, list[int]]:
            tree = Tree(db, volume_id, self.limit)
            return work(tree), tree.freed

        def remove(numbers: list[int]) -> None:
            for number in numbers:
                (self._directory / volume_id / str(number)).unlink(missing_ok=True)

        result, freed = await self._database.run(transaction)
        if freed:
            # Otherwise a crash could bring back a name whose content has gone.
            await self._database.sync()
            await asyncio.to_thread(remove, freed)
        return result

    @contextlib.asynccontextmanager
    async def drafting(self, volume_id: str, make: Callable[[Tree], Node]) -> AsyncIterator[Node]:
        """Yield a new node, which is removed again unless the body gives it a name."""
        node = await self.run(volume_id, make)
        try:
            yield node
        finally:
            # The volume may have been deleted meanwhile.
            with contextlib.suppress(FileError):
                await self.run(volume_id, lambda tree: tree.drop_if_nameless(node.id))

    async def _with_file(self, node: Node, flags: int, work: Callable[[int], T]) -> T:
        def opened() -> T:
            fd = os.open(self.path(node), flags, 0o600)
            try:
                return work(fd)
            finally:
                os.close(fd)

        if not stat.S_ISREG(node.mode):
            raise refusal(errno.EISDIR if node.is_directory else errno.EINVAL)
        with _as_file_errors():
            return await asyncio.to_thread(opened)

    async def read(self, node: Node, offset: int, length: int) -> bytes:
        """Read a range of a file."""
        length = max(0, min(length, node.size - offset))
        if not length and stat.S_ISREG(node.mode):
            return b""
        data = await self._with_file(node, os.O_RDONLY, lambda fd: os.pread(fd, length, offset))
        return data.ljust(length, b"\0")

    async def write(self, node: Node, offset: int, data: bytes) -> Node:
        """Write to a file, and return its new attributes. It is durable only after `sync`."""

        def grow(tree: Tree) -> Node:
            now = tree.get(node.id)
            size = max(now.size, offset + len(data)) if stat.S_ISREG(now.mode) else 0
            return tree.change(now, size=size, modified_ns=time.time_ns())

        def write(fd: int) -> None:
            if os.pwrite(fd, data, offset) < len(data):
                raise OSError(errno.ENOSPC, "")

        if self.is_disk_short:
            raise refusal(errno.ENOSPC)
        grown = await self.run(node.volume_id, grow)
        await self._with_file(node, os.O_WRONLY | os.O_CREAT, write)
        return grown

    async def truncate(self, node: Node, size: int) -> Node:
        """Set a file's size, and return its new attributes."""

        def resize(tree: Tree) -> Node:
            return tree.change(tree.get(node.id), size=size, modified_ns=time.time_ns())

        kept = min(size, node.size)
        await self._with_file(node, os.O_WRONLY | os.O_CREAT, lambda fd: os.ftruncate(fd, kept))
        return await self.run(node.volume_id, resize)

    async def sync(self, node: Node) -> None:
        """Make a file's content and attributes durable."""
        await self._with_file(node, os.O_WRONLY | os.O_CREAT, os.fsync)
        await asyncio.to_thread(durable.sync, self.path(node).parent)
        await self._database.sync()
