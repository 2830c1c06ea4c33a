"""Turns images' names into disks, and follows the tags that move in their registries."""

import asyncio
import contextlib
import logging
import math
import time
from typing import NamedTuple

from agentenv.config import Settings
from agentenv.errors import ImageError, ImageNotFound, RegistryUnreachable, prefix_errors
from agentenv.host.probes import ARCHITECTURES
from agentenv.storage.catalog import owners
from agentenv.storage.snapshots import build_cache
from agentenv.storage.snapshots.manifest import Manifest
from agentenv.storage.snapshots.refs import SnapshotRef
from agentenv.storage.snapshots.store import SnapshotStore
from agentenv.tasks import KeyedExecutor
from agentenv.templates.disks import derive_cached
from agentenv.templates.oci import spec
from agentenv.templates.oci.archives import Staging
from agentenv.templates.oci.converter import Converter
from agentenv.templates.oci.logins import Login
from agentenv.templates.oci.references import Reference
from agentenv.templates.oci.registry import Registries
from agentenv.templates.tools import Progress

log = logging.getLogger(__name__)

# How long a registry gets to say whether a tag has moved, where an image is at hand anyway.
_CHECK_SECONDS = 5
_LOOKUP_SECONDS = 60


class _FoundImage(NamedTuple):
    reference: Reference
    source: spec.Source
    image: spec.Image


class _Check(NamedTuple):
    """When a tag was last checked, and the image that was to be used from then on."""

    time: float
    image: str | None


class Pulls:
    """A node's pulled images. A create and a build both get theirs here, and so get the same."""

    def __init__(
        self, store: SnapshotStore, settings: Settings, registries: Registries, staging: Staging
    ) -> None:
        self.architecture = ARCHITECTURES[settings.machine.architecture].debian_name
        self._store = store
        self._registries = registries
        self._settings = settings
        on_demand = settings.image.overlaybd == "on_demand"
        self._converter = Converter(
            store, staging, settings.machine.disk_size_mib, on_demand=on_demand
        )
        self._locks = KeyedExecutor()
        self._checks: dict[str, _Check] = {}
        # What `triggers` has just read, for the build that follows. Registries count each read.
        self._looked_up: dict[str, _FoundImage] = {}

    async def convert(
        self, image: spec.Image, source: spec.Source | None, progress: Progress
    ) -> SnapshotRef:
        """Convert an image to a disk that has the image's user, directory and variables."""
        defaults = image.config.defaults()
        with await self._converter.convert(image, source, progress) as layers:
            key = build_cache.key_of("image", layers.id, defaults.model_dump(), image.name)
            return await derive_cached(
                self._store,
                key,
                layers.id,
                lambda manifest: manifest.changed(defaults=defaults, image=image.name),
            )

    def _key_of(self, reference: Reference, login: Login | None) -> str:
        """Return the key under which the build cache has the disk that a name last stood for."""
        shape = self._settings.machine.disk_size_mib, self._settings.image.overlaybd
        secrets = login and (login.username, login.secret)
        return build_cache.key_of("tag", str(reference), secrets, self.architecture, shape)

    def is_current(self, reference: Reference, image: str | None) -> bool:
        """Tell, without asking the registry, whether `image` will still do for this name."""
        return reference.is_digest or self._is_checked(self._key_of(reference, None), image)

    def _is_checked(self, key: str, image: str | None) -> bool:
        check = self._checks.get(key, _Check(-math.inf, None))
        is_recent = time.monotonic() < check.time + self._settings.image.tag_check_secs
        return is_recent and check.image == image

    def _keep(self, key: str, reference: Reference, image: str | None, cause: object) -> None:
        log.warning("%s stays %s: %s", reference, image or "as it is", cause)
        self._checks[key] = _Check(time.monotonic(), image)

    def keep(self, reference: Reference, image: str | None, cause: object) -> None:
        """Go on with `image` until the next check, since no newer one can be had."""
        self._keep(self._key_of(reference, None), reference, image, cause)

    async def has_moved(self, reference: Reference, login: Login | None, image: str | None) -> bool:
        """Tell whether a name stands for another image by now. If nobody can say, it does not."""
        key = self._key_of(reference, login)
        if reference.is_digest or self._is_checked(key, image):
            return False
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                digest = await self._registries.open(reference, login).digest()
        except (RegistryUnreachable, ImageNotFound, ImageError, TimeoutError) as error:
            self._keep(key, reference, image, str(error) or "its registry is slow")
            return False
        if image and image.endswith(f"@{digest}"):
            self._checks[key] = _Check(time.monotonic(), image)
            return False
        return True

    async def _last_pulled(
        self, name: str, login: Login | None, refs: contextlib.ExitStack
    ) -> tuple[Reference, Manifest] | None:
        for reference in self._registries.candidates(name):
            if disk := await build_cache.find(self._store, self._key_of(reference, login)):
                # It raises if the operator has closed the registry since.
                self._registries.open(reference, login)
                return reference, await self._store.manifest(refs.enter_context(disk).id)
        return None

    async def _look_up(self, name: str, login: Login | None) -> _FoundImage:
        """Read an image's description from the first of the search registries that has it."""

        async def read(reference: Reference) -> _FoundImage:
            with prefix_errors(f"image {reference}"):
                source = self._registries.open(reference, login)
                return _FoundImage(reference, source, await source.image(self.architecture))

        *others, last = self._registries.candidates(name)
        for reference in others:
            with contextlib.suppress(ImageNotFound):
                return await read(reference)
        return await read(last)

    def forget_checks(self, name: str, login: Login | None = None) -> None:
        """Have the next use of a name ask its registry."""
        for reference in self._registries.candidates(name):
            self._checks.pop(self._key_of(reference, login), None)

    async def triggers(self, name: str) -> tuple[str, ...]:
        """Return an image's ONBUILD instructions, without pulling its layers."""
        subject = owners.scoped(name)
        with contextlib.ExitStack() as refs:
            last = await self._last_pulled(name, None, refs)
        if last and not await self.has_moved(last[0], None, last[1].image):
            return last[1].defaults.triggers
        async with self._locks.lock(f"look up {subject}"):
            if subject not in self._looked_up:
                try:
                    self._looked_up[subject] = await self._look_up(name, None)
                except RegistryUnreachable:
                    if last:
                        return last[1].defaults.triggers
                    raise
                loop = asyncio.get_running_loop()
                loop.call_later(_LOOKUP_SECONDS, self._looked_up.pop, subject, None)
            return self._looked_up[subject].image.config.defaults().triggers

    async def _pull(
        self, name: str, login: Login | None, progress: Progress
    ) -> tuple[Reference, SnapshotRef]:
        found = None if login else self._looked_up.pop(owners.scoped(name), None)
        reference, source, image = found or await self._look_up(name, login)
        key = self._key_of(reference, login)
        with (
            prefix_errors(f"image {reference}"),
            await self.convert(image, source, progress) as disk,
        ):
            await self._store.database.run(build_cache.put, key, disk.id)
            self._checks[key] = _Check(time.monotonic(), image.name)
            return reference, disk.clone()

    async def disk(
        self, name: str, login: Login | None, progress: Progress
    ) -> tuple[Reference, SnapshotRef]:
        """Return an image's full name and its disk, which is pulled only if it is new or has moved.

        While the registry is away or refuses more pulls, the disk of the last pull is returned.
        """
        async with self._locks.lock(self._key_of(self._registries.candidates(name)[0], login)):
            with contextlib.ExitStack() as refs:
                last = await self._last_pulled(name, login, refs)
                if not last:
                    return await self._pull(name, login, progress)
                reference, manifest = last
                if await self.has_moved(reference, login, manifest.image):
                    try:
                        return await self._pull(name, login, progress)
                    except RegistryUnreachable as error:
                        progress(f"Its newer image cannot be pulled: {error}")
                        self._keep(self._key_of(reference, login), reference, manifest.image, error)
                return reference, self._store.refs.take(manifest.id)
