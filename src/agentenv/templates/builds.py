"""Runs builds in the background, and commits each whole or not at all.

A build prepares each stage's base, runs the steps that are not cached, and ends with a last boot.
"""

import asyncio
import contextlib
import json
import logging
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from sqlalchemy import Connection

from agentenv import metrics
from agentenv.background import Tasks
from agentenv.errors import INTERNAL_ERROR, AenvError, BuildError, NotAService, prefix_errors
from agentenv.host import probes
from agentenv.host.probes import ARCHITECTURES
from agentenv.runtime.booting import reboot, while_vm_runs
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest import usage
from agentenv.runtime.microvm import MicroVm
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import now
from agentenv.storage.layers.store import as_storage_errors
from agentenv.storage.snapshots import build_cache, names
from agentenv.storage.snapshots.manifest import USER, MachineSize, Manifest
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import ManifestChange
from agentenv.templates import disks, records
from agentenv.templates.copying import Uploads
from agentenv.templates.images import SCRATCH, Images
from agentenv.templates.oci.logins import Login
from agentenv.templates.records import Build, Line
from agentenv.templates.resolver import TemplateResolver, grown
from agentenv.templates.step_executor import Sources, StepExecutor, ensure_user
from agentenv.templates.steps import SETTINGS, Scope, Step, configured

_E2B_BASES = ("e2bdev/base", "e2bdev/base:latest", "docker.io/e2bdev/base:latest")
_BUILD_MEMORY_MIB = 4096
# With no terminal these end at once, so an image whose command is one of them starts nothing.
_INTERACTIVE = re.compile(r"(.*/)?((a|ba|da|z)?sh|python[\d.]*|node|irb|jshell|R|julia)")
_MAX_OUTPUT_BYTES = 4 << 20
# What a line counts for, besides its text.
_LINE_COST = 50
# Allowed beyond a step's own limit, for a guest that does not enforce it.
_GRACE_SECONDS = 60
log = logging.getLogger(__name__)

_PRUNE_SECONDS = 600
_RETRY_SECONDS = 2
_DAY = 24 * 3600


@dataclass(frozen=True)
class Stage:
    """An image or a template, and the steps to apply to it."""

    image: str | None
    template: str | None
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Recipe:
    """All that decides a build's result. Builds with equal recipes run once."""

    # The last becomes the template. The others are only copied from.
    stages: tuple[Stage, ...]
    # A Dockerfile's escape character. With one, the steps follow Docker's rules, and not E2B's.
    escape: str | None
    login: Login | None
    # The first step that may not come from the cache, counting the base as 0.
    forced_from: int | None
    # In a Dockerfile's build, None means the image's own command, and "" means none.
    start_command: str | None
    ready_command: str | None
    size: MachineSize
    free_disk_mib: int
    # What RUN --mount=type=secret can ask for, by ID. No cache key or log has them.
    secrets: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)
    # Whether FROM asks the registry now, and leaves the caller's own templates aside.
    must_pull: bool = False
    # What LABEL, EXPOSE and the like have said, in JSON.
    description: str = "{}"


@dataclass
class Log:
    """A build's log, and the step that it has reached."""

    lines: list[Line] = field(default_factory=list)
    # As E2B names it: "base", a number from 1, or "finalize".
    step: str = "base"
    _output: int = 0

    def note(self, text: str, level: str = "info") -> None:
        """Add a line of the server's own."""
        self.lines.append(Line(now(), level, text))

    def output(self, text: str) -> None:
        """Add a line of a command's output, unless the log has too much of that."""
        before = self._output
        self._output += len(text) + _LINE_COST
        if self._output <= _MAX_OUTPUT_BYTES:
            self.note(f"  {text}")
        elif before <= _MAX_OUTPUT_BYTES:
            self.note(f"Output past {_MAX_OUTPUT_BYTES >> 20} MiB is left out", "warn")


def _capitalized(text: str) -> str:
    """Raise the first letter. Unlike `str.capitalize`, it leaves the others as they are."""
    return text[0].upper() + text[1:]


@dataclass
class _Job:
    """One run of a recipe, which serves all the equal builds that are started meanwhile."""

    _runtime: RuntimeContext
    _images: Images
    _templates: TemplateResolver
    _uploads: Uploads
    recipe: Recipe
    builds: list[Build] = field(default_factory=list)
    log: Log = field(default_factory=Log)
    _refs: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _guest: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    # Started for a stage's first step that is not cached.
    _machine: MicroVm | None = None
    _disk_id: str = ""
    _stage_disks: list[str] = field(default_factory=list)
    _stage_archives: dict[str, Path] = field(default_factory=dict)
    # The keys of the steps that have run. Stages that share steps share them even if forced.
    _fresh: set[str] = field(default_factory=set)

    async def build(self) -> SnapshotRef:
        """Build each stage, boot the last one's disk, and return that snapshot."""
        *earlier, last = self.recipe.stages
        with self._refs:
            for number, stage in enumerate(earlier, 1):
                title = f"stage {number} of {len(self.recipe.stages)}"
                self.log.note(title.capitalize())
                with prefix_errors(title):
                    async with self._guest:
                        await self._build_stage(stage, is_source=True)
                self._stage_disks.append(self._disk_id)
                self._machine = None
                self._stage_archives = {}
            if earlier:
                self.log.note("The last stage")
            async with self._guest:
                await self._build_stage(last, is_source=False)
                self.log.step = "finalize"
                missing_bytes = await self._missing_free_bytes()
            with prefix_errors("the last boot"):
                return await self._finish(missing_bytes)

    async def _build_stage(self, stage: Stage, *, is_source: bool) -> None:
        self.log.step = "base"
        escape = self.recipe.escape
        await self._prepare_base(stage, is_source=is_source)
        if image := (await self._runtime.store.manifest(self._disk_id)).image:
            self.log.note(f"The image is {image}")
        if stage.steps or not is_source:
            await self._check_triggers(stage)
        if escape:
            await self._assume_dockers_defaults()
        architecture = ARCHITECTURES[self._runtime.settings.machine.architecture].debian_name
        scope = Scope(escape, architecture) if escape else None
        for number, step in enumerate(stage.steps, 1):
            self.log.step = str(number)
            title = f"step {number} of {len(stage.steps)} ({step})"
            with prefix_errors(title):
                resolved = await self._resolved(scope, step) if scope else step
                if resolved and resolved.kind not in SETTINGS:
                    await self._apply_step(number, title, resolved)
                    continue
                self.log.note(_capitalized(title))
                if resolved:
                    await self._configure(resolved)

    async def _resolved(self, scope: Scope, step: Step) -> Step | None:
        if step.kind in ("COPY_FROM", "MOUNT_FROM"):
            step = replace(step, files_key=self._stage_disks[int(step.argument(0))])
        return await scope.resolve(
            step, (await self._runtime.store.manifest(self._disk_id)).defaults.environment
        )

    async def _stage_archive(self, disk_id: str) -> Path:
        if disk_id not in self._stage_archives:
            packing = self._uploads.packed(self._runtime.store, disk_id)
            self._stage_archives[disk_id] = await self._guest.enter_async_context(packing)
        return self._stage_archives[disk_id]

    async def _cached(self, number: int, key: str) -> SnapshotRef | None:
        """Return a step's cached result, unless it is forced or an earlier step has had to run."""
        forced = self.recipe.forced_from
        if self._machine or (forced is not None and number >= forced and key not in self._fresh):
            return None
        return await build_cache.find(self._runtime.store, key)

    async def _prepare_base(self, stage: Stage, *, is_source: bool) -> None:
        """Make the stage's image or template the current disk."""
        image, template = stage.image, stage.template
        if image in _E2B_BASES:
            image, template = self._runtime.settings.image.resolver.e2b_base_image, names.BASE
        elif image == names.BASE:
            image, template = None, names.BASE
        if image:
            # The login was given for one image, and other stages' may be in other registries.
            await self._start_from_image(image, None if is_source else self.recipe.login)
            if not self.recipe.escape:
                with prefix_errors(f"image {image}"):
                    await self._apply_step(0, f"adding the account '{USER}'", None)
            return
        named, _ = await self._templates.hold(template or names.BASE, self._refs)
        self.log.note(f"Starting from {named.reference}")
        self._disk_id = named.snapshot_id
        if named.recipe is None or is_source:
            disk = await disks.clean_disk(
                self._runtime, named.snapshot_id, is_template=bool(named.recipe)
            )
            self._disk_id = self._refs.enter_context(disk).id
        if self.recipe.escape and not stage.template:
            # The image that `base` stands in for names no user.
            await self._derive("rooted", lambda manifest: manifest.with_user({USER: ""}))

    async def _start_from_image(self, image: str, login: Login | None) -> None:
        """Take the caller's own template of this name, as Docker looks in its store, or pull it."""
        built = None if self.recipe.must_pull else await self._templates.built(image)
        if built:
            named, _ = await self._templates.hold(built.reference, self._refs)
            self.log.note(f"Starting from {named.reference}")
            self._disk_id = named.snapshot_id
            # Without what its start command wrote.
            await self._derive("unbooted", Manifest.as_before_boot)
            return
        if image != SCRATCH:
            self.log.note(f"Pulling {image}")
        must_pull = self.recipe.must_pull or self.recipe.forced_from == 0
        disk = await self._images.disk(image, login, self.log.output, must_pull=must_pull)
        self._disk_id = self._refs.enter_context(disk).id

    async def _check_triggers(self, stage: Stage) -> None:
        """Refuse to drop a base image's ONBUILD instructions without a word."""
        triggers = (await self._runtime.store.manifest(self._disk_id)).defaults.triggers
        if triggers and not self.recipe.escape:
            self.log.note("The image's ONBUILD instructions run only in `aenv build`", "warn")
        elif triggers and not any(step.clears_triggers for step in stage.steps):
            raise BuildError(
                "the image has ONBUILD instructions, which could not be read before the build"
                " began; build again"
            )

    async def _configure(self, step: Step) -> None:
        """Apply a step that changes only what the image says of itself, and so needs no guest."""
        await self._derive(
            str(step.facts), lambda disk: disk.changed(defaults=configured(disk.defaults, step))
        )
        if self._machine:
            self._machine.defaults = configured(self._machine.defaults, step)

    async def _derive(self, name: str, change: ManifestChange) -> None:
        key = build_cache.key_of(name, self._disk_id)
        result = await disks.derive_cached(self._runtime.store, key, self._disk_id, change)
        self._disk_id = self._refs.enter_context(result).id

    async def _assume_dockers_defaults(self) -> None:
        def change(manifest: Manifest) -> Manifest:
            defaults = manifest.with_user({"": "root"}).defaults
            workdir = "/" if defaults.workdir == "~" else defaults.workdir
            return manifest.changed(defaults=defaults.model_copy(update={"workdir": workdir}))

        await self._derive("docker", change)

    async def _running_guest(self) -> MicroVm:
        if not self._machine:
            # Under Docker a step has the host's memory, whatever size its containers will have.
            usual_mib = min(_BUILD_MEMORY_MIB, probes.memory_mib() // 4)
            memory_mib = self._runtime.settings.template.build_memory_mib or usual_mib
            wanted = self.recipe.size
            size = MachineSize(vcpus=wanted.vcpus, memory_mib=max(wanted.memory_mib, memory_mib))
            opening = disks.build_vm(self._runtime, self._disk_id, size, online=True)
            self._machine = await self._guest.enter_async_context(opening)
        return self._machine

    async def _apply_step(self, number: int, title: str, step: Step | None) -> None:
        """Move on to the disk after a step, cached or new. No step means adding E2B's user."""
        key = build_cache.key_of("step", self._disk_id, step and step.facts)
        result = await self._cached(number, key)
        self.log.note(_capitalized(f"{title}: cached" if result else title))
        if not result:
            machine = await self._running_guest()
            seconds = self._runtime.settings.template.step_timeout_secs
            if step:
                sources = Sources(self._uploads, self._stage_archive, dict(self.recipe.secrets))
                work = StepExecutor(machine, sources, seconds, self.log.output).perform(step)
            else:
                work = ensure_user(machine.envd, USER)
            await while_vm_runs(machine, work, seconds + _GRACE_SECONDS)
            defaults = machine.defaults.model_copy(update={"user": machine.defaults.user or USER})
            machine.defaults = defaults
            with await disks.seal(self._runtime, machine) as sealed:
                result = await self._runtime.store.derive(
                    sealed.id,
                    lambda manifest: manifest.changed(defaults=defaults),
                    lambda db, snapshot_id: build_cache.put(db, key, snapshot_id),
                )
            self._fresh.add(key)
        self._disk_id = self._refs.enter_context(result).id

    async def _missing_free_bytes(self) -> int:
        if not self.recipe.free_disk_mib:
            return 0
        free = (await usage.measure((await self._running_guest()).envd)).disk_available
        return max(0, (self.recipe.free_disk_mib << 20) - free)

    def _with_commands(self, manifest: Manifest) -> Manifest:
        """Return the manifest with the start command and the ready command that it is to have."""
        recipe, boot = self.recipe, manifest.boot
        start, ready = recipe.start_command, recipe.ready_command
        has_own = any(step.kind in ("CMD", "ENTRYPOINT") for step in recipe.stages[-1].steps)
        inherits = bool(boot.start_command) and not boot.starts_as_image and not has_own
        if start is None and recipe.escape and not inherits:
            words = manifest.defaults.entrypoint + manifest.defaults.command
            own = shlex.join(words)
            start = None if _INTERACTIVE.fullmatch(own) else own or None
            return manifest.with_boot(
                start_command=start,
                ready_command=ready or (None if has_own else boot.ready_command),
                starts_as_image=bool(start),
            )
        if start or ready or (recipe.escape and start == ""):
            return manifest.with_boot(
                start_command=start or None, ready_command=ready, starts_as_image=False
            )
        # With neither command, it starts as the template that it is built on does.
        return manifest

    async def _finish(self, missing_bytes: int) -> SnapshotRef:
        """Grow the disk, boot it with its start command, and return the snapshot."""
        recipe = self.recipe
        base = await self._runtime.store.base_manifest()
        commands = {"start_command": recipe.start_command, "ready_command": recipe.ready_command}
        facts = commands, recipe.size, missing_bytes, base.id, recipe.escape, recipe.description
        key = build_cache.key_of("boot", self._disk_id, *facts)
        if found := await self._cached(len(recipe.stages[-1].steps) + 1, key):
            self.log.note("The last boot: cached")
            return found
        # The file system keeps a part of what it grows by for itself.
        more = missing_bytes + missing_bytes // 16 + (1 << 30) if missing_bytes else 0

        async def boot(with_commands: ManifestChange) -> SnapshotRef:
            def change(manifest: Manifest) -> Manifest:
                grown_mib = (manifest.disk_size + more) >> 20
                defaults = manifest.defaults.described(json.loads(recipe.description))
                manifest = grown(with_commands(manifest), grown_mib)
                return manifest.changed(inheritance=None, defaults=defaults)

            return await reboot(
                self._runtime,
                self._disk_id,
                recipe.size,
                lambda db, snapshot_id: build_cache.put(db, key, snapshot_id),
                is_template=True,
                online=True,
                change=change,
                say=self.log.output,
            )

        self.log.note("The last boot")
        try:
            return await boot(self._with_commands)
        except NotAService as ending:
            # Docker would not have run it at all, so nothing that it wrote may stay.
            self.log.note(f"{_capitalized(str(ending))}. Booting again without it", "warn")
        return await boot(lambda disk: disk.with_boot(start_command=None, starts_as_image=False))


class Builds:
    """A node's builds, of which `template.max_builds` run at once."""

    def __init__(
        self, runtime: RuntimeContext, images: Images, templates: TemplateResolver, uploads: Uploads
    ) -> None:
        self.uploads = uploads
        self._runtime = runtime
        self._database = runtime.store.database
        self._images = images
        self._templates = templates
        self._jobs: dict[tuple[str, Recipe], _Job] = {}
        self._logs: dict[str, Log] = {}
        self._slots = asyncio.Semaphore(runtime.settings.template.max_builds)
        self._tasks = Tasks()

    async def open(self) -> None:
        """Fail the builds that an earlier server was running, and start pruning the cache."""
        await self._database.run(records.abandon)
        days = self._runtime.settings.template.cache_days
        self._tasks.every(_PRUNE_SECONDS, lambda: self.prune(days), "pruning the build cache")

    async def close(self) -> None:
        """Cancel the builds under way, which the next server reports as failed."""
        await self._tasks.cancel()

    async def start(self, template: str, build_id: str, make: Callable[[Build], Recipe]) -> None:
        """Start a waiting build with the recipe that `make` returns, or join an equal one."""
        recipe = make(await self._database.run(records.get, template, build_id))
        build = await self._database.run(records.begin, template, build_id)
        key = owners.current.get(), recipe
        if key not in self._jobs:
            self._jobs[key] = _Job(
                self._runtime, self._images, self._templates, self.uploads, recipe
            )
            self._tasks.start(self._run(self._jobs[key]), f"build {build.id}")
        self._jobs[key].builds.append(build)
        self._logs[build.id] = self._jobs[key].log

    async def triggers_of(self, image: str, *, must_pull: bool) -> tuple[str, ...]:
        """Return the ONBUILD instructions of the image or the template that FROM would find."""
        if image in (*_E2B_BASES, names.BASE, SCRATCH):
            return ()
        built = None if must_pull else await self._templates.built(image)
        if built:
            return (await self._runtime.store.manifest(built.snapshot_id)).defaults.triggers
        return await self._images.triggers(image, must_pull=must_pull)

    async def status(self, template: str, build_id: str) -> tuple[Build, list[Line]]:
        """Return a build and its log so far."""
        # Taken first: it is dropped only once the catalog has all of it.
        live = self._logs.get(build_id)
        build = await self._database.run(records.get, template, build_id)
        return build, live.lines if live else await self._database.run(records.log_of, build_id)

    async def _build(self, job: _Job) -> SnapshotRef:
        try:
            async with self._slots:
                with metrics.timing("build"):
                    return await job.build()
        finally:
            # From here on, an equal build starts a job of its own.
            del self._jobs[owners.current.get(), job.recipe]

    async def _run(self, job: _Job) -> None:
        try:
            snapshot = await self._build(job)
        except Exception as error:
            message = str(error)
            if not isinstance(error, AenvError):
                log.exception("a build failed")
                message = INTERNAL_ERROR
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
