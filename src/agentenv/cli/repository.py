"""`aenv gc` and `aenv verify`, which need the repository's settings and no server."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from agentenv.cli.terminal import say
from agentenv.config import Settings
from agentenv.config.loading import load_settings
from agentenv.errors import AenvError, NotFound
from agentenv.runtime.scripts import printable
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import Commit
from agentenv.storage.repository.maintenance import (
    GarbageCollection,
    Report,
    VerificationReport,
    verify,
)
from agentenv.storage.repository.store import Repository
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.storage.sync.transfer import manifest_in


async def _open(settings: Settings) -> Repository:
    repository = Repository.of(settings)
    if not await repository.identities(create=False):
        raise NotFound(
            f"there is no repository at {repository.objects}; give the server's settings"
        )
    return repository


def collect(config: Path | None, gone: Sequence[str], *, dry_run: bool) -> None:
    """Delete the repository's garbage and list it. `gone` names nodes that will never return."""
    settings = load_settings(config)

    async def run() -> Report:
        repository = await _open(settings)
        nodes = await repository.keys(documents.NODES)
        for node_id in gone:
            if documents.NODES + node_id not in nodes:
                raise NotFound(f"the repository knows no node {node_id!r}; give its whole ID")
        collection = GarbageCollection(repository, settings.snapshot.forget_nodes_days, gone)
        return Report(await collection.garbage()) if dry_run else await collection.run()

    report = asyncio.run(run())
    for key in sorted(report.deleted):
        print(printable(key))
    size = sum(report.deleted.values()) / 2**20
    verb = "Would delete" if dry_run else "Deleted"
    say(f"{verb} {len(report.deleted)} objects, {size:.1f} MiB.")
    if not report.is_finished:
        raise AenvError("the collection ran out of time; run it again")


def _describe(commit: Commit) -> str:
    manifest_in(commit)
    if "placement" in commit.subject:
        return f"sandbox {commit.subject['id']}"
    return NamedSnapshot(**commit.subject).reference


def check(config: Path | None) -> bool:
    """Verify the repository, print its problems, and return whether there were none."""
    settings = load_settings(config)

    async def run() -> VerificationReport:
        return await verify(await _open(settings), _describe)

    found = asyncio.run(run())
    for problem in sorted(found.problems):
        print(printable(problem))
    counts = f"{found.commits} manifests, {found.layers} layers and {found.chunks} chunks"
    say(f"{counts} are sound. Problems: {len(found.problems)}.")
    return not found.problems
