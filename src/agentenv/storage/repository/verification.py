"""Checks every commit of a repository, and every chunk that they need."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from agentenv.errors import FormatError, NotFound
from agentenv.storage.layers.copies import SEGMENT_CHUNKS
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit, Packed
from agentenv.storage.repository.packs import Pack
from agentenv.storage.repository.store import Repository
from agentenv.tasks import map_bounded

_COMMITS_AT_ONCE = 32
_AT_ONCE = 4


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
            await map_bounded(check_run, range(0, len(numbers), SEGMENT_CHUNKS), _AT_ONCE)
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
    await map_bounded(check_commit, list(filter(documents.is_commit, keys)), _COMMITS_AT_ONCE)
    await map_bounded(check_layer, list(users), _AT_ONCE)
    return report
