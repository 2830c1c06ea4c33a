"""Images in registries, and the overlaybd layers that stay there until they are read."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from sqlalchemy import Connection, Row, insert
from yarl import URL

from agentenv.config import ImageSettings
from agentenv.errors import ImageError, ImageNotFound, RegistryUnreachable
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.schema import remote_layers
from agentenv.storage.layers.blobs import Blob
from agentenv.templates.oci import references, spec
from agentenv.templates.oci.distribution import (
    Consumer,
    Endpoint,
    Sessions,
    location_of,
    read_up_to,
)
from agentenv.templates.oci.logins import DockerConfig, Login
from agentenv.templates.oci.references import DOCKER_HUB, Reference, canonical_host

log = logging.getLogger(__name__)

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20
_ACCEPT = {"Accept": ", ".join((*spec.ACCEPTED, "*/*"))}


class _Download:
    """A blob on its way into a file. After a cut, it goes on from where it was."""

    def __init__(self, blob: spec.Descriptor, path: Path) -> None:
        self._blob, self._path = blob, path
        self._start_over()

    def _start_over(self) -> None:
        self.size = 0
        self._verifier = spec.Verifier(self._blob)

    def headers(self) -> dict[str, str]:
        return {"Range": f"bytes={self.size}-"} if self.size else {}

    def _append(self, piece: bytes) -> None:
        with self._path.open("r+b" if self.size else "wb") as file:
            file.seek(self.size)
            self.size += file.write(self._verifier.add(piece))

    async def consume(self, response: aiohttp.ClientResponse) -> None:
        if not response.headers.get("Content-Range", "").startswith(f"bytes {self.size}-"):
            self._start_over()
        try:
            await asyncio.to_thread(self._append, b"")
            while piece := await read_up_to(response, _CHUNK_BYTES):
                await asyncio.to_thread(self._append, piece)
            self._verifier.finish()
        except ImageError:
            # Another host may have the right bytes.
            self._start_over()
            raise


async def _read_document(response: aiohttp.ClientResponse) -> bytes:
    return await read_up_to(response, spec.MAX_DOCUMENT_BYTES + 1)


@dataclass
class Repository:
    """One image in its registry and that one's mirrors, as a `spec.Source`."""

    reference: Reference
    login: Login | None
    # The mirrors, and then the registry itself.
    _endpoints: list[Endpoint]

    @property
    def is_restricted(self) -> bool:
        """Whether the caller may reach the registry only at public addresses."""
        return self._endpoints[-1].is_restricted

    async def _first_answer(self, ask: Callable[[Endpoint], Awaitable[T]]) -> T:
        """Ask each mirror and then the registry. A mirror that fails is not asked again."""
        *mirrors, origin = self._endpoints
        for mirror in mirrors:
            try:
                return await ask(mirror)
            except (ImageError, ImageNotFound, RegistryUnreachable) as error:
                log.warning(
                    "the mirror %s does not serve %s: %s", mirror.host, self.reference, error
                )
                with contextlib.suppress(ValueError):
                    self._endpoints.remove(mirror)
        return await ask(origin)

    async def _get(self, path: str, consume: Consumer[T], headers: Mapping[str, str]) -> T:
        return await self._first_answer(lambda host: host.request("GET", path, consume, headers))

    async def _top_manifest(self) -> tuple[spec.Manifest, str]:
        async def consume(response: aiohttp.ClientResponse) -> tuple[spec.Manifest, str]:
            document = await _read_document(response)
            digest = spec.digest_of(document)
            if self.reference.is_digest and digest != self.reference.version:
                raise ImageError(f"its manifest is damaged: it has the digest {digest}")
            return spec.parse(spec.Manifest, document, "manifest"), digest

        return await self._get(f"manifests/{self.reference.version}", consume, _ACCEPT)

    async def digest(self) -> str:
        """Return the digest that the name stands for now. Docker Hub counts no pull for this."""

        async def consume(response: aiohttp.ClientResponse) -> str | None:
            return response.headers.get("Docker-Content-Digest")

        path = f"manifests/{self.reference.version}"
        digest = await self._first_answer(lambda host: host.request("HEAD", path, consume, _ACCEPT))
        # The header is optional.
        return digest or (await self._top_manifest())[1]

    async def image(self, architecture: str) -> spec.Image:
        """Read the description of the image for this architecture."""

        def read(blob: spec.Descriptor, is_manifest: bool) -> Awaitable[bytes]:
            path = f"{'manifests' if is_manifest else 'blobs'}/{blob.digest}"
            return self._get(path, _read_document, _ACCEPT)

        top, digest = await self._top_manifest()
        image = await spec.resolve(top, read, architecture)
        return replace(image, name=str(replace(self.reference, version=digest)))

    async def download(self, layer: spec.Descriptor, path: Path) -> None:
        """Download a layer to a file, and check its digest. It goes on while it gets further."""
        download = _Download(layer, path)

        async def fetch(host: Endpoint) -> None:
            furthest = download.size
            while True:
                try:
                    blob = f"blobs/{layer.digest}"
                    return await host.request("GET", blob, download.consume, download.headers)
                except RegistryUnreachable:
                    if download.size <= furthest:
                        raise
                    furthest = download.size

        await self._first_answer(fetch)

    async def read(self, digest: str, offset: int, length: int) -> bytes:
        """Read a range of a blob, which cannot be checked against its digest."""
        wanted = f"{offset}-{offset + length - 1}"

        async def consume(response: aiohttp.ClientResponse) -> bytes:
            if not response.headers.get("Content-Range", "").startswith(f"bytes {wanted}/"):
                raise ImageError(
                    f"the registry does not serve bytes {wanted} of {digest}: it is cut short,"
                    ' or needs image.overlaybd = "whole"'
                )
            data = await read_up_to(response, length)
            if len(data) < length:
                raise aiohttp.ClientPayloadError
            return data

        return await self._get(f"blobs/{digest}", consume, {"Range": f"bytes={wanted}"})

    async def push(self, blobs: dict[str, Path | bytes], manifest: bytes) -> None:
        """Upload the blobs and then the manifest, to the registry itself."""

        async def where(response: aiohttp.ClientResponse) -> URL:
            return location_of(response)

        async def nothing(_: aiohttp.ClientResponse) -> None:
            pass

        origin = self._endpoints[-1]
        for digest, content in blobs.items():
            url = await origin.request("POST", "blobs/uploads/", where)
            url = URL(f"{url}{'&' if url.query else '?'}digest={digest}", encoded=True)
            headers = {"Content-Type": "application/octet-stream"}
            await origin.request("PUT", url, nothing, headers, content)
        path = f"manifests/{self.reference.version}"
        await origin.request("PUT", path, nothing, {"Content-Type": spec.MANIFEST}, manifest)


class Registries:
    """The client of all registries, which applies the settings for mirrors and access."""

    def __init__(self, settings: ImageSettings) -> None:
        self.settings = settings
        self._sessions = Sessions()

    async def close(self) -> None:
        """Close all connections."""
        await self._sessions.close()

    def candidates(self, name: str) -> list[Reference]:
        """Return the full names that a name may mean, in the order to try."""
        searched = self.settings.resolver.search_registries
        return list(dict.fromkeys(references.parse(name, registry) for registry in searched))

    def open(self, reference: Reference, login: Login | None) -> Repository:
        """Return the repository of an image, if its registry is allowed. Nothing is sent yet."""
        resolver, registry = self.settings.resolver, reference.registry
        allowed = resolver.allowed_registries
        if allowed is not None and registry not in map(canonical_host, allowed):
            raise ImageError(
                f"the registry {registry} is not in image.resolver.allowed_registries;"
                " ask the operator to add it"
            )

        def logins_for(host: str) -> DockerConfig | None:
            is_shared = host in map(canonical_host, resolver.shared_registries)
            may_use = is_shared or owners.current.get() == owners.OPERATOR
            return DockerConfig(self.settings.docker_config_path) if may_use else None

        def mirror_at(url: URL) -> Endpoint:
            # A path is a project of the mirror's, unless it says itself where the API begins.
            api = url if "v2" in url.parts else url.with_path(f"/v2{url.path}")
            logins = logins_for(url.authority)
            return Endpoint(self._sessions, url.authority, [api], reference.repository, logins)

        mirrors = [
            mirror_at(URL(url))
            for name, _, url in (entry.partition("=") for entry in resolver.mirrors)
            if canonical_host(name) == registry
        ]
        try:
            url = URL(f"https://{'registry-1.docker.io' if registry == DOCKER_HUB else registry}")
            is_local = url.host in ("localhost", "127.0.0.1", "::1")
        except ValueError as error:
            raise ImageError(f"{registry!r} is no registry's address: {error}") from None
        is_plain = is_local or registry in resolver.insecure_registries
        origins = [url / "v2", URL(f"http://{registry}/v2")] if is_plain else [url / "v2"]
        logins = logins_for(registry)
        own = Endpoint(
            self._sessions, registry, origins, reference.repository, logins, login, not logins
        )
        return Repository(reference, login, [*mirrors, own])


def record_origin(db: Connection, layer_id: str, origin: Repository, blob: spec.Descriptor) -> None:
    """Record in the catalog which blob of which registry holds a layer's content."""
    values = {"reference": astuple(origin.reference), "digest": blob.digest, "size": blob.size}
    login = astuple(origin.login) if origin.login else None
    db.execute(insert(remote_layers), {"layer_id": layer_id, "login": login, **values})


class RegistrySource:
    """The source of a layer's chunks in a registry, which is not contacted until it is needed."""

    def __init__(self, registries: Registries, row: Row[Any]) -> None:
        """Take a row of `remote_layers`."""
        self._registries, self._row = registries, row
        self._blob: Blob | None = None

    async def _open(self) -> Blob:
        if not self._blob:
            row = self._row
            login = Login(*row.login) if row.login else None
            origin = self._registries.open(Reference(*row.reference), login)
            self._blob = await Blob.open(functools.partial(origin.read, row.digest), row.size)
        return self._blob

    async def size(self) -> int:
        """Return the size of the uncompressed layer."""
        return await (await self._open()).size()

    async def fetch(self, numbers: Sequence[int]) -> Mapping[int, bytes]:
        """Download these chunks."""
        return await (await self._open()).fetch(numbers)
