"""`aenv gc` and `aenv verify`, which need the repository's settings and no server."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from agentenv.cli.terminal import say
from agentenv.config import Settings
from agentenv.config.loading import load_settings
from agentenv.errors import AenvError, NotFound
from agentenv.repository import documents
from agentenv.repository.collection import Collection, Report
from agentenv.repository.documents import Commit
from agentenv.repository.store import Repository
from agentenv.repository.verification import Findings, verify
from agentenv.sandboxes.scripts import printable
from agentenv.snapshots.exchange import manifest_in
from agentenv.snapshots.names import Tagged


async def _open(settings: Settings) -> Repository:
    repository = Repository.of(settings)
    if not await repository.identities(create=False):
        raise NotFound(
            f"there is no repository at {repository.objects}; give the server's settings"
        )
    return repository


def collect(config: Path | None, gone: Sequence[str], *, dry_run: bool) -> None:
    settings = load_settings(config)

    async def run() -> Report:
        repository = await _open(settings)
        nodes = await repository.keys(documents.NODES)
        for node_id in gone:
            if documents.NODES + node_id not in nodes:
                raise NotFound(f"the repository knows no node {node_id!r}; give its whole ID")
        collection = Collection(repository, settings.snapshot.forget_nodes_days, gone)
        return Report(await collection.garbage()) if dry_run else await collection.run()

    report = asyncio.run(run())
    for key in sorted(report.deleted):
        print(printable(key))
    size = sum(report.deleted.values()) / 2**20
    say(
        f"{'Would delete' if dry_run else 'Deleted'} {len(report.deleted)} objects, {size:.1f} MiB."
    )
    if not report.is_finished:
        raise AenvError("the collection ran out of time; run it again")


def _describe(commit: Commit) -> str:
    manifest_in(commit)
    is_sandbox = "placement" in commit.subject
    return f"sandbox {commit.subject['id']}" if is_sandbox else Tagged(**commit.subject).reference


def check(config: Path | None) -> bool:
    settings = load_settings(config)

    async def run() -> Findings:
        return await verify(await _open(settings), _describe)

    found = asyncio.run(run())
    for problem in sorted(found.problems):
        print(printable(problem))
    counts = f"{found.commits} manifests, {found.layers} layers and {found.chunks} chunks"
    say(f"{counts} are sound. Problems: {len(found.problems)}.")
    return not found.problems
