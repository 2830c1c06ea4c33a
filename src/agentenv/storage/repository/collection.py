"""Deletes from the repository what nothing refers to, while nodes go on using it."""

import asyncio
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from agentenv.errors import AenvError, prefix_errors
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit, Notice, OwnershipRecord
from agentenv.storage.repository.objects import Entry
from agentenv.storage.repository.posix import PARTIAL
from agentenv.storage.repository.store import HEEDED_SECONDS, NOTICE_SECONDS, Repository
from agentenv.tasks import map_bounded

_AT_ONCE = 32
_LARGEST_NOTICE = 100_000
_DAY = 24 * 3600


class _Needs(NamedTuple):
    keys: tuple[str, ...]
    expires_at: int | None


@dataclass
class Report:
    # The size of each object, by its key.
    deleted: dict[str, int] = field(default_factory=dict)
    # False if it ran out of time.
    is_finished: bool = True


class GarbageCollection:
    def __init__(
        self, repository: Repository, silence_days: float, gone: Iterable[str] = ()
    ) -> None:
        """A node no longer keeps anything if it has been silent for so long, or is `gone`."""
        self._gone = {documents.NODES + node_id for node_id in gone}
        self._repository, self._silence = repository, silence_days * _DAY
        self._known: dict[tuple[str, str], _Needs] = {}

    async def _list(self, prefix: str) -> list[Entry]:
        return [entry async for entry in self._repository.objects.list(prefix)]

    async def _needs(self, entry: Entry) -> _Needs:
        if (entry.key, entry.etag) not in self._known:
            with prefix_errors("nothing more is deleted, since this may need any layer"):
                commit = await self._repository.load(entry.key, Commit)
            if not commit:
                return _Needs((), None)
            keys = documents.TRACES + commit.snapshot_id, *(each.key for each in commit.packed)
            self._known[entry.key, entry.etag] = _Needs(keys, commit.expires_at)
        return self._known[entry.key, entry.etag]

    async def garbage(self) -> dict[str, int]:
        """The order matters. A node is written before its pins, and a pin outlasts the writing of
        any commit that needs it."""
        now, needed = time.time(), set[str]()
        pins, nodes = await self._list(documents.PINS), await self._list(documents.NODES)
        doomed = [
            entry
            for entry in nodes
            if entry.modified < now - self._silence or entry.key in self._gone
        ]
        living = {entry.key.removeprefix(documents.NODES) for entry in set(nodes) - set(doomed)}
        for entry in pins:
            digest, node_id = documents.pin_of(entry.key)
            if node_id in living:
                needed.add(documents.LAYERS + digest)
            else:
                doomed.append(entry)

        commits, turns = (
            await self._list(documents.TEMPLATES),
            await self._list(documents.SANDBOXES),
        )
        commits += [entry for entry in turns if documents.is_commit(entry.key)]
        needs = await map_bounded(self._needs, commits, _AT_ONCE)
        for entry, (keys, expires_at) in zip(commits, needs, strict=True):
            if expires_at is not None and expires_at <= now * 10**6:
                doomed.append(entry)
            else:
                needed.update(keys)
        # Without its mark, what a sandbox was before it was taken would pass for its present.
        offered = {turn.sandbox_id for entry in commits if (turn := OwnershipRecord.of(entry.key))}
        for entry in turns:
            turn = OwnershipRecord.of(entry.key)
            if turn and turn.node_id not in living and turn.sandbox_id not in offered:
                doomed += [entry] * (entry.modified < now - self._silence)

        for prefix in (documents.LAYERS, documents.TRACES):
            doomed += [entry for entry in await self._list(prefix) if entry.key not in needed]
        for prefix, seconds in ((PARTIAL, _DAY), (documents.COLLECTIONS, HEEDED_SECONDS)):
            doomed += [each for each in await self._list(prefix) if each.modified < now - seconds]
        return {entry.key: entry.size for entry in doomed}

    async def run(self) -> Report:
        report, doomed = Report(), list(await self.garbage())
        for start in range(0, len(doomed), _LARGEST_NOTICE):
            await self._delete(doomed[start : start + _LARGEST_NOTICE], report)
        return report

    async def _delete(self, keys: list[str], report: Report) -> None:
        objects, notice = self._repository.objects, documents.COLLECTIONS + secrets.token_hex(16)
        # By the wall clock, which also runs while a machine sleeps.
        deadline, unanswered = time.time() + NOTICE_SECONDS, set[str]()

        async def delete(key: str) -> None:
            if time.time() > deadline:
                report.is_finished = False
                return
            unanswered.add(key)
            await objects.delete(key)
            unanswered.remove(key)
            report.deleted[key] = still[key]

        try:
            await self._repository.save(notice, Notice(keys=frozenset(keys)))
            still = await self.garbage()
            keys = [key for key in keys if key in still]
            # So that no commit is ever left without its layers.
            for wave in (False, True):
                chosen = [key for key in keys if key.startswith(documents.LAYERS) == wave]
                await map_bounded(delete, chosen, _AT_ONCE)
        except (AenvError, asyncio.CancelledError):
            # A delete that has not been answered may yet be carried out.
            await self._repository.save(notice, Notice(keys=frozenset(unanswered)))
            raise
        await objects.delete(notice)
