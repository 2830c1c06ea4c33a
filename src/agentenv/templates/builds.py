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
from agentenv.storage.snapshots import build_cache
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
    """It serves all the equal builds that are started while it runs."""

    builds: list[Build] = field(default_factory=list)
    log: Log = field(default_factory=Log)


class Builds:
    def __init__(
        self, runtime: RuntimeContext, images: Images, templates: TemplateResolver, uploads: Uploads
    ) -> None:
        self.uploads = uploads
        self._runtime, self._database = runtime, runtime.store.database
        self._sources = images, templates, uploads
        self._jobs: dict[tuple[str, Recipe], _Job] = {}
        self._logs: dict[str, Log] = {}
        self._turns = asyncio.Semaphore(runtime.settings.template.max_builds)
        self._tasks = Tasks()

    async def open(self) -> None:
        await self._database.run(records.abandon)
        self._tasks.start(self._prune_forever(), "pruning")

    async def close(self) -> None:
        await self._tasks.cancel()

    async def start(self, template: str, build_id: str, make: Callable[[Build], Recipe]) -> None:
        recipe = make(await self._database.run(records.get, template, build_id))
        build = await self._database.run(records.begin, template, build_id)
        if (key := (owners.current.get(), recipe)) not in self._jobs:
            self._jobs[key] = _Job()
            self._tasks.start(self._run(recipe, self._jobs[key]), f"build {build.id}")
        self._jobs[key].builds.append(build)
        self._logs[build.id] = self._jobs[key].log

    async def status(self, template: str, build_id: str) -> tuple[Build, list[Line]]:
        # Taken first: it is dropped only once the catalog has all of it.
        live = self._logs.get(build_id)
        build = await self._database.run(records.get, template, build_id)
        return build, live.lines if live else await self._database.run(records.log_of, build_id)

    async def _run(self, recipe: Recipe, job: _Job) -> None:
        try:
            try:
                async with self._turns:
                    with metrics.timing("build"):
                        snapshot = await Builder(
                            self._runtime, self._sources, recipe, job.log
                        ).build()
            finally:
                del self._jobs[owners.current.get(), recipe]
        except Exception as error:
            message = str(error)
            if not isinstance(error, AenvError):
                log.exception("a build failed")
                message = f"internal error ({type(error).__name__}); see the server's log"
            job.log.note(f"The build failed: {message.splitlines()[0]}", "error")
            reason = {"message": message, "step": job.log.step}
            await self._end(job, lambda db, each: records.fail(db, each.id, reason, job.log.lines))
        else:
            with snapshot:
                job.log.note("The template is ready")
                lines = job.log.lines
                await self._end(job, lambda db, each: records.succeed(db, each, snapshot.id, lines))

    async def _end(self, job: _Job, record: Callable[[Connection, Build], None]) -> None:
        """Clients poll until this has been written, so it is not given up."""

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
        """Drops what has been cached, uploaded or left failed, and not used for that long."""
        moment = now() - round(days * _DAY * 10**6)
        await self._database.run(build_cache.prune, moment)
        await self._database.run(records.prune, moment)
        await asyncio.to_thread(self.uploads.prune, moment / 10**6)
        self._runtime.store.schedule_collection()

    async def _prune_forever(self) -> None:
        while True:
            await asyncio.sleep(_PRUNE_SECONDS)
            try:
                await self.prune(self._runtime.settings.template.cache_days)
            except (AenvError, OSError) as error:
                log.warning("cannot prune the cache: %s", error)
