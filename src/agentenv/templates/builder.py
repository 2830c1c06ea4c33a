"""Runs one build: for each stage its base and the steps that are not cached, then a last boot."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from agentenv.errors import prefix_errors
from agentenv.host.programs import ARCHITECTURES
from agentenv.runtime.booting import reboot, while_vm_runs
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.guest import usage
from agentenv.runtime.microvm import MicroVm
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots import build_cache, names
from agentenv.storage.snapshots.manifest import MachineSize, Manifest
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import ManifestChange
from agentenv.templates import build_vm
from agentenv.templates.accounts import ensure_user
from agentenv.templates.copying import Uploads
from agentenv.templates.dependencies.debian import USER
from agentenv.templates.images import Images
from agentenv.templates.oci.logins import Login
from agentenv.templates.records import Line
from agentenv.templates.resolver import TemplateResolver, grown
from agentenv.templates.steps import Scope, Step, StepExecutor

_E2B_BASES = ("e2bdev/base", "e2bdev/base:latest", "docker.io/e2bdev/base:latest")
_MOST_OUTPUT = 4 << 20
_LINE_COST = 50
# Beyond a step's own limit, for a guest that does not enforce it.
_GRACE_SECONDS = 60


@dataclass(frozen=True)
class Stage:
    image: str | None
    template: str | None
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Recipe:
    # The last becomes the template. The others are only copied from.
    stages: tuple[Stage, ...]
    # A Dockerfile's escape character. With one, the steps follow Docker's rules, and not E2B's.
    escape: str | None
    login: Login | None
    # The first that may not come from the cache, counting the base as 0.
    forced_from: int | None
    start_command: str | None
    ready_command: str | None
    size: MachineSize
    free_disk_mib: int


@dataclass
class Log:
    lines: list[Line] = field(default_factory=list)
    # As E2B names it: "base", a number from 1, or "finalize".
    step: str = "base"
    _output: int = 0

    def note(self, text: str, level: str = "info") -> None:
        self.lines.append(Line(now(), level, text))

    def output(self, text: str) -> None:
        before, self._output = self._output, self._output + len(text) + _LINE_COST
        if self._output <= _MOST_OUTPUT:
            self.note(f"  {text}")
        elif before <= _MOST_OUTPUT:
            self.note(f"Output past {_MOST_OUTPUT >> 20} MiB is left out", "warn")


class Builder:
    def __init__(
        self,
        runtime: RuntimeContext,
        sources: tuple[Images, TemplateResolver, Uploads],
        recipe: Recipe,
        log: Log,
    ) -> None:
        self._runtime, self._store = runtime, runtime.store
        self._images, self._templates, self._uploads = sources
        self._recipe, self._log = recipe, log
        self._holds = contextlib.ExitStack()
        self._guest = contextlib.AsyncExitStack()
        # Started for a stage's first step that is not cached.
        self._machine: MicroVm | None = None
        self._disk_id: str
        self._stage_disks: list[str] = []
        self._stage_archives: dict[str, Path] = {}
        # The keys of the steps that have run. Stages that share steps share them even if forced.
        self._fresh: set[str] = set()

    async def build(self) -> SnapshotRef:
        *earlier, last = self._recipe.stages
        with self._holds:
            for number, stage in enumerate(earlier, 1):
                title = f"stage {number} of {len(self._recipe.stages)}"
                self._log.note(title.capitalize())
                with prefix_errors(title):
                    async with self._guest:
                        await self._build_stage(stage, is_source=True)
                self._stage_disks.append(self._disk_id)
                self._machine, self._stage_archives = None, {}
            if earlier:
                self._log.note("The last stage")
            async with self._guest:
                await self._build_stage(last, is_source=False)
                self._log.step = "finalize"
                lacking = await self._lacking_bytes()
            with prefix_errors("the last boot"):
                return await self._finish(lacking)

    async def _build_stage(self, stage: Stage, *, is_source: bool) -> None:
        self._log.step, escape = "base", self._recipe.escape
        await self._begin(stage, is_source=is_source)
        if escape:
            await self._assume_dockers_defaults()
        architecture = ARCHITECTURES[self._runtime.settings.machine.architecture].debian_name
        scope = Scope(escape, architecture) if escape else None
        for number, step in enumerate(stage.steps, 1):
            self._log.step = str(number)
            title = f"step {number} of {len(stage.steps)} ({step})"
            with prefix_errors(title):
                if work := await self._resolved(scope, step) if scope else step:
                    await self._take(number, title, work)
                else:
                    self._log.note(f"S{title[1:]}")

    async def _resolved(self, scope: Scope, step: Step) -> Step | None:
        if step.kind == "COPY_FROM":
            step = replace(step, files_key=self._stage_disks[int(step.argument(0))])
        return await scope.resolve(
            step, (await self._store.manifest(self._disk_id)).defaults.environment
        )

    async def _stage_archive(self, disk_id: str) -> Path:
        if disk_id not in self._stage_archives:
            packing = self._uploads.packed(self._store, disk_id)
            self._stage_archives[disk_id] = await self._guest.enter_async_context(packing)
        return self._stage_archives[disk_id]

    async def _cached(self, number: int, key: str) -> SnapshotRef | None:
        forced = self._recipe.forced_from
        if self._machine or (forced is not None and number >= forced and key not in self._fresh):
            return None
        return await build_cache.find(self._store, key)

    async def _begin(self, stage: Stage, *, is_source: bool) -> None:
        image, template = stage.image, stage.template
        if image in _E2B_BASES:
            image, template = self._runtime.settings.image.resolver.e2b_base_image, names.BASE
        if image:
            self._log.note(f"Pulling {image}")
            # It was given for one image, and other stages' may be in other registries.
            login = None if is_source else self._recipe.login
            disk = await self._images.disk(image, login, self._log.output)
            self._disk_id = self._holds.enter_context(disk).id
            if not self._recipe.escape:
                with prefix_errors(f"image {image}"):
                    await self._take(0, f"adding the account '{USER}'", None)
            return
        tagged, _ = await self._templates.hold(template or names.BASE, self._holds)
        self._log.note(f"Starting from {tagged.reference}")
        self._disk_id = tagged.snapshot_id
        if tagged.recipe is None or is_source:
            disk = await build_vm.clean_disk(self._runtime, tagged)
            self._disk_id = self._holds.enter_context(disk).id
        if self._recipe.escape and not stage.template:
            # The image that `base` stands in for names no user.
            await self._derive("rooted", lambda manifest: manifest.with_user({USER: ""}))

    async def _derive(self, name: str, change: ManifestChange) -> None:
        key = build_cache.key_of(name, self._disk_id)
        result = await build_cache.find(self._store, key) or await self._store.derive(
            self._disk_id, change, lambda db, snapshot_id: build_cache.put(db, key, snapshot_id)
        )
        self._disk_id = self._holds.enter_context(result).id

    async def _assume_dockers_defaults(self) -> None:
        def change(manifest: Manifest) -> Manifest:
            defaults = manifest.with_user({"": "root"}).defaults
            workdir = "/" if defaults.workdir == "~" else defaults.workdir
            return manifest.changed(defaults=defaults.model_copy(update={"workdir": workdir}))

        await self._derive("docker", change)

    async def _guest_on_the_disk(self) -> MicroVm:
        self._machine = self._machine or await self._guest.enter_async_context(
            build_vm.build_vm(self._runtime, self._disk_id, self._recipe.size, online=True)
        )
        return self._machine

    async def _take(self, number: int, title: str, step: Step | None) -> None:
        key = build_cache.key_of("step", self._disk_id, step and step.facts)
        result = await self._cached(number, key)
        self._log.note(f"{title[0].upper()}{title[1:]}{': cached' if result else ''}")
        if not result:
            machine = await self._guest_on_the_disk()
            seconds = self._runtime.settings.template.step_timeout_secs
            if step:
                means = self._uploads, seconds, self._log.output, self._stage_archive
                work = StepExecutor(machine, *means).perform(step)
            else:
                work = ensure_user(machine.envd, USER)
            await while_vm_runs(machine, work, seconds + _GRACE_SECONDS)
            defaults = machine.defaults.model_copy(update={"user": machine.defaults.user or USER})
            machine.defaults = defaults
            with await build_vm.seal(machine) as sealed:
                result = await self._store.derive(
                    sealed.id,
                    lambda manifest: manifest.changed(defaults=defaults),
                    lambda db, snapshot_id: build_cache.put(db, key, snapshot_id),
                )
            self._fresh.add(key)
        self._disk_id = self._holds.enter_context(result).id

    async def _lacking_bytes(self) -> int:
        if not self._recipe.free_disk_mib:
            return 0
        free = (await usage.measure((await self._guest_on_the_disk()).envd)).disk_available
        return max(0, (self._recipe.free_disk_mib << 20) - free)

    async def _finish(self, lacking: int) -> SnapshotRef:
        recipe, base = self._recipe, await self._store.base_manifest()
        commands = {"start_command": recipe.start_command, "ready_command": recipe.ready_command}
        key = build_cache.key_of("boot", self._disk_id, commands, recipe.size, lacking, base.id)
        if found := await self._cached(len(recipe.stages[-1].steps) + 1, key):
            self._log.note("The last boot: cached")
            return found

        def change(manifest: Manifest) -> Manifest:
            # With neither, it starts as the template that it is built on does.
            manifest = manifest.with_boot(**commands) if any(commands.values()) else manifest
            # The file system keeps a part of what it grows by for itself.
            more = lacking + lacking // 16 + (1 << 30) if lacking else 0
            return grown(manifest, (manifest.disk_size + more) >> 20)

        self._log.note("The last boot")
        return await reboot(
            self._runtime,
            self._disk_id,
            recipe.size,
            lambda db, snapshot_id: build_cache.put(db, key, snapshot_id),
            is_template=True,
            online=True,
            change=change,
            say=self._log.output,
        )
