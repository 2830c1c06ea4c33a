"""Runs builds in the background, and commits each whole or not at all."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from sqlalchemy import Connection

from agentenv import metrics
from agentenv.background import Tasks
from agentenv.errors import AenvError
from agentenv.runtime.context import RuntimeContext
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import now
from agentenv.storage.layers.store import as_storage_errors
from agentenv.storage.snapshots import build_cache
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.templates import records
from agentenv.templates.builder import Builder, Log, Recipe
from agentenv.templates.copying import Uploads
from agentenv.templates.images import Images
from agentenv.templates.records import Build, Line
from agentenv.templates.resolver import TemplateResolver

log = logging.getLogger(__name__)

_PRUNE_SECONDS = 600
_RETRY_SECONDS = 2
_DAY = 24 * 3600


@dataclass
class _Job:
    """One run of a recipe, which serves all the equal builds that are started meanwhile."""

    builds: list[Build] = field(default_factory=list)
    log: Log = field(default_factory=Log)


class Builds:
    """A node's builds, of which `template.max_builds` run at once."""

    def __init__(
        self, runtime: RuntimeContext, images: Images, templates: TemplateResolver, uploads: Uploads
    ) -> None:
        self.uploads = uploads
        self._runtime = runtime
        self._database = runtime.store.database
        self._sources = images, templates, uploads
        self._jobs: dict[tuple[str, Recipe], _Job] = {}
        self._logs: dict[str, Log] = {}
        self._slots = asyncio.Semaphore(runtime.settings.template.max_builds)
        self._tasks = Tasks()

    async def open(self) -> None:
        """Fail the builds that an earlier server was running, and start pruning the cache."""
        await self._database.run(records.abandon)
        self._tasks.every(_PRUNE_SECONDS, self._prune_expired, "pruning the build cache")

    async def close(self) -> None:
        """Cancel the builds under way, which the next server reports as failed."""
        await self._tasks.cancel()

    async def start(self, template: str, build_id: str, make: Callable[[Build], Recipe]) -> None:
        """Start a waiting build with the recipe that `make` returns, or join an equal one."""
        recipe = make(await self._database.run(records.get, template, build_id))
        build = await self._database.run(records.begin, template, build_id)
        key = owners.current.get(), recipe
        if key not in self._jobs:
            self._jobs[key] = _Job()
            self._tasks.start(self._run(recipe, self._jobs[key]), f"build {build.id}")
        self._jobs[key].builds.append(build)
        self._logs[build.id] = self._jobs[key].log

    async def status(self, template: str, build_id: str) -> tuple[Build, list[Line]]:
        """Return a build and its log so far."""
        # Taken first: it is dropped only once the catalog has all of it.
        live = self._logs.get(build_id)
        build = await self._database.run(records.get, template, build_id)
        return build, live.lines if live else await self._database.run(records.log_of, build_id)

    async def _build(self, recipe: Recipe, job: _Job) -> SnapshotRef:
        try:
            async with self._slots:
                with metrics.timing("build"):
                    return await Builder(self._runtime, self._sources, recipe, job.log).build()
        finally:
            # From here on, an equal build starts a job of its own.
            del self._jobs[owners.current.get(), recipe]

    async def _run(self, recipe: Recipe, job: _Job) -> None:
        try:
            snapshot = await self._build(recipe, job)
        except Exception as error:
            message = str(error)
            if not isinstance(error, AenvError):
                log.exception("a build failed")
                message = f"internal error ({type(error).__name__}); see the server's log"
            job.log.note(f"The build failed: {message.splitlines()[0]}", "error")
            reason = {"message": message, "step": job.log.step}
            await self._end(
                job, lambda db, build: records.fail(db, build.id, reason, job.log.lines)
            )
        else:
            with snapshot:
                job.log.note("The template is ready")
                lines = job.log.lines
                await self._end(
                    job, lambda db, build: records.succeed(db, build, snapshot.id, lines)
                )

    async def _end(self, job: _Job, record: Callable[[Connection, Build], None]) -> None:
        """Record how a job's builds ended. Clients poll for this, so it is tried until it works."""

        def commit(db: Connection) -> None:
            for build in job.builds:
                record(db, build)

        while True:
            try:
                await self._database.run(commit)
                await self._database.sync()
                break
            except AenvError as error:
                log.warning("cannot record the end of a build: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
        for build in job.builds:
            del self._logs[build.id]
        self._runtime.store.schedule_collection()

    async def prune(self, days: float) -> None:
        """Remove the cached steps, uploads and failed builds that are unused for so many days."""
        moment = now() - round(days * _DAY * 10**6)
        await self._database.run(build_cache.prune, moment)
        await self._database.run(records.prune, moment)
        with as_storage_errors("prune the uploads"):
            await asyncio.to_thread(self.uploads.prune, moment / 10**6)
        self._runtime.store.schedule_collection()

    async def _prune_expired(self) -> None:
        await self.prune(self._runtime.settings.template.cache_days)
