"""Scans of a whole repository, while nodes go on using it: garbage collection, and verification."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from agentenv.errors import AenvError, FormatError, NotFound, prefix_errors
from agentenv.storage.layers.copies import SEGMENT_CHUNKS
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit, Notice, OwnershipRecord, Packed
from agentenv.storage.repository.objects import Entry
from agentenv.storage.repository.packs import Pack
from agentenv.storage.repository.posix import PARTIAL
from agentenv.storage.repository.store import HEEDED_SECONDS, NOTICE_SECONDS, Repository
from agentenv.tasks import map_bounded

_AT_ONCE = 32
_MAX_NOTICE_KEYS = 100_000
_DAY = 24 * 3600

_READS_AT_ONCE = 4


class _References(NamedTuple):
    """The objects that a commit refers to, and when it expires."""

    keys: tuple[str, ...]
    expires_at: int | None


@dataclass
class Report:
    """What a garbage collection has deleted."""

    # The size of each object, by its key.
    deleted: dict[str, int] = field(default_factory=dict)
    # False if it ran out of time.
    is_finished: bool = True


class GarbageCollection:
    """One garbage collection of a repository."""

    def __init__(
        self, repository: Repository, silence_days: float, gone: Iterable[str] = ()
    ) -> None:
        """Prepare to ignore the pins of nodes that are `gone`, or silent for `silence_days`."""
        self._gone = {documents.NODES + node_id for node_id in gone}
        self._repository = repository
        self._silence = silence_days * _DAY
        self._known: dict[tuple[str, str], _References] = {}

    async def _list(self, prefix: str) -> list[Entry]:
        return [entry async for entry in self._repository.objects.list(prefix)]

    async def _references(self, entry: Entry) -> _References:
        if (entry.key, entry.etag) not in self._known:
            with prefix_errors("nothing more is deleted, since this may need any layer"):
                commit = await self._repository.load(entry.key, Commit)
            if not commit:
                return _References((), None)
            keys = documents.TRACES + commit.snapshot_id, *(each.key for each in commit.packed)
            self._known[entry.key, entry.etag] = _References(keys, commit.expires_at)
        return self._known[entry.key, entry.etag]

    async def garbage(self) -> dict[str, int]:
        """Return the size of each object that nothing refers to, by its key.

        The order of the listings matters. A node is written before its pins, and a pin outlasts the
        writing of any commit that needs it.
        """
        now = time.time()
        needed = set[str]()
        pins = await self._list(documents.PINS)
        nodes = await self._list(documents.NODES)
        garbage = [
            entry
            for entry in nodes
            if entry.modified < now - self._silence or entry.key in self._gone
        ]
        living = {entry.key.removeprefix(documents.NODES) for entry in set(nodes) - set(garbage)}
        for entry in pins:
            digest, node_id = documents.pin_of(entry.key)
            if node_id in living:
                needed.add(documents.LAYERS + digest)
            else:
                garbage.append(entry)

        commits = await self._list(documents.TEMPLATES)
        ownership = await self._list(documents.SANDBOXES)
        commits += [entry for entry in ownership if documents.is_commit(entry.key)]
        needs = await map_bounded(self._references, commits, _AT_ONCE)
        for entry, (keys, expires_at) in zip(commits, needs, strict=True):
            if expires_at is not None and expires_at <= now * 10**6:
                garbage.append(entry)
            else:
                needed.update(keys)
        # A `taken` record stays while an older commit does, which would else pass for the latest.
        records = filter(None, (OwnershipRecord.of(entry.key) for entry in commits))
        paused = {record.sandbox_id for record in records}
        for entry in ownership:
            record = OwnershipRecord.of(entry.key)
            is_orphan = record and record.node_id not in living and record.sandbox_id not in paused
            if is_orphan and entry.modified < now - self._silence:
                garbage.append(entry)

        for prefix in (documents.LAYERS, documents.TRACES):
            garbage += [entry for entry in await self._list(prefix) if entry.key not in needed]
        for prefix, seconds in ((PARTIAL, _DAY), (documents.COLLECTIONS, HEEDED_SECONDS)):
            garbage += [each for each in await self._list(prefix) if each.modified < now - seconds]
        return {entry.key: entry.size for entry in garbage}

    async def run(self) -> Report:
        """Delete the garbage, after announcing it to writers in a notice."""
        report = Report()
        garbage = list(await self.garbage())
        for start in range(0, len(garbage), _MAX_NOTICE_KEYS):
            await self._delete(garbage[start : start + _MAX_NOTICE_KEYS], report)
        return report

    async def _delete(self, keys: list[str], report: Report) -> None:
        objects = self._repository.objects
        notice = documents.COLLECTIONS + secrets.token_hex(16)
        # By the wall clock, which also runs while a machine sleeps.
        deadline = time.time() + NOTICE_SECONDS
        unanswered = set[str]()

        async def delete(key: str) -> None:
            if time.time() > deadline:
                report.is_finished = False
                return
            unanswered.add(key)
            await objects.delete(key)
            unanswered.remove(key)
            report.deleted[key] = sizes[key]

        try:
            await self._repository.save(notice, Notice(keys=frozenset(keys)))
            sizes = await self.garbage()
            keys = [key for key in keys if key in sizes]
            # Layers go last, so that no commit is ever left without its layers.
            layers = [key for key in keys if key.startswith(documents.LAYERS)]
            others = [key for key in keys if not key.startswith(documents.LAYERS)]
            await map_bounded(delete, others, _AT_ONCE)
            await map_bounded(delete, layers, _AT_ONCE)
        except (AenvError, asyncio.CancelledError):
            # A delete that has not been answered may yet be carried out.
            await self._repository.save(notice, Notice(keys=frozenset(unanswered)))
            raise
        await objects.delete(notice)


@dataclass
class VerificationReport:
    """How much a verification has checked, and the problems that it found."""

    commits: int = 0
    layers: int = 0
    chunks: int = 0
    problems: list[str] = field(default_factory=list)


async def verify(repository: Repository, describe: Callable[[Commit], str]) -> VerificationReport:
    """Check the repository. `describe` names a commit, or raises FormatError if it is unsound."""
    report = VerificationReport()
    users = defaultdict[Packed, dict[str, str]](dict)

    async def check_commit(key: str) -> None:
        try:
            commit = await repository.load(key, Commit)
            if commit and not commit.has_expired:
                report.commits += 1
                name = describe(commit)
                for packed in commit.packed:
                    users[packed][key] = name
        except FormatError as error:
            report.problems.append(str(error) if key in str(error) else f"{key}: {error}")

    async def check_layer(packed: Packed) -> None:
        pack = Pack(repository.objects, packed)

        async def check_run(start: int) -> None:
            count = len(await pack.read(numbers[start : start + SEGMENT_CHUNKS]))
            report.chunks += count

        try:
            numbers = await pack.stored()
            await map_bounded(check_run, range(0, len(numbers), SEGMENT_CHUNKS), _READS_AT_ONCE)
            report.layers += 1
        except (FormatError, NotFound) as error:
            # Its commits may have been deleted meanwhile, and the layer collected.
            names = []
            for key, name in users[packed].items():
                commit = await repository.load(key, Commit)
                if commit and not commit.has_expired and packed in commit.packed:
                    names.append(name)
            if names:
                report.problems.append(f"{error}; needed by {', '.join(sorted(names))}")

    keys = await repository.keys(documents.TEMPLATES) + await repository.keys(documents.SANDBOXES)
    await map_bounded(check_commit, list(filter(documents.is_commit, keys)), _AT_ONCE)
    await map_bounded(check_layer, list(users), _READS_AT_ONCE)
    return report
