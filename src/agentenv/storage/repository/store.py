"""Checked documents on a backend, and a writer's half of the agreement with collections.

A collection posts a notice of what it will delete, and then looks again for what refers to those. A
writer makes its reference, and then looks for notices. So one of the two always sees the other.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Collection
from typing import Self, TypeVar

from agentenv.config import Settings
from agentenv.errors import ChecksumMismatch, NotFound, RepositoryUnreachable
from agentenv.host.durable import Ballast
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import CHECKSUM_SIZE, Document, Notice, OwnershipRecord
from agentenv.storage.repository.objects import ObjectStore
from agentenv.storage.repository.posix import Directory

D = TypeVar("D", bound=Document)

# A collection deletes for this long after its notice. Writers heed it for three times as long,
# which allows for clocks that differ and requests that linger.
NOTICE_SECONDS = 600
HEEDED_SECONDS = 3 * NOTICE_SECONDS

_ATTEMPTS = 4
_WAIT_SECONDS = 30
_POLL_SECONDS = 0.5


class Repository:
    """The documents in an object store."""

    def __init__(self, objects: ObjectStore) -> None:
        self.objects = objects

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Return the repository that the settings describe."""
        if settings.snapshot.repository_backend == "posix_fs":
            ballast = Ballast(settings.home_path)
            return cls(Directory(settings.snapshot_store / "repository", ballast))
        from agentenv.storage.repository.s3 import Bucket

        return cls(Bucket(settings.backend.oss))

    async def identities(self, *, create: bool) -> list[str]:
        """Return the repository's IDs. It has several if nodes created it at the same time."""
        if isinstance(self.objects, Directory) and not await self.objects.open(create=create):
            return []
        keys = await self.keys(documents.IDENTITY)
        if create and not keys:
            await self.save(documents.IDENTITY + secrets.token_hex(16), Document())
            keys = await self.keys(documents.IDENTITY)
        for key in keys:
            await self.load(key, Document)
        return [key.removeprefix(documents.IDENTITY) for key in keys]

    async def keys(self, prefix: str) -> list[str]:
        """Return all keys under a prefix, in order."""
        return [entry.key async for entry in self.objects.list(prefix)]

    async def ownership_records(self, sandbox_id: str) -> list[OwnershipRecord]:
        """Return a sandbox's history, with the latest record last."""
        keys = await self.keys(f"{documents.SANDBOXES}{sandbox_id}/")
        return list(filter(None, map(OwnershipRecord.of, keys)))

    async def load(self, key: str, kind: type[D]) -> D | None:
        """Return the document under `key`, or None if there is none."""
        found = await self.load_edition(key, kind)
        return found[0] if found else None

    async def load_edition(self, key: str, kind: type[D]) -> tuple[D, str] | None:
        """Return a document and its edition, or None. A damaged one is read again."""
        attempts = _ATTEMPTS
        while True:
            try:
                content = await self.objects.read(key)
                return kind.decode(key, content), content[:CHECKSUM_SIZE].hex()
            except NotFound:
                return None
            except ChecksumMismatch:
                attempts -= 1
                if not attempts:
                    raise

    async def edition(self, key: str) -> str | None:
        """Return a document's edition without reading the rest, or None if there is none."""
        with contextlib.suppress(NotFound):
            return (await self.objects.read(key, 0, CHECKSUM_SIZE)).hex()
        return None

    async def save(self, key: str, document: Document) -> str:
        """Write a document, and return its edition."""
        content = document.encode(key)
        await self.objects.write(key, content)
        return content[:CHECKSUM_SIZE].hex()

    async def replace(self, key: str, document: Document) -> str:
        """Save a document under a key that a collection may be deleting as expired."""
        while True:
            edition = await self.save(key, document)
            await self.wait_for_collections([key])
            if await self.objects.exists(key):
                return edition

    async def wait_for_collections(self, keys: Collection[str] | None) -> None:
        """Wait until no collection means to delete one of `keys`, or with None, anything.

        Objects that exist afterwards stay for as long as the caller's reference to them does.
        """
        deadline = time.monotonic() + _WAIT_SECONDS
        for entry in [each async for each in self.objects.list(documents.COLLECTIONS)]:
            if entry.modified < time.time() - HEEDED_SECONDS:
                continue
            notice = await self.load(entry.key, Notice)
            if not notice or not notice.keys or (keys is not None and notice.keys.isdisjoint(keys)):
                continue
            while await self.objects.exists(entry.key):
                if time.monotonic() > deadline:
                    raise RepositoryUnreachable(
                        f"a collection of the repository is in the way ({entry.key}); try again"
                    )
                await asyncio.sleep(_POLL_SECONDS)
