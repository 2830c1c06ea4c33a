"""Images in registries, and the overlaybd layers that stay there until they are read."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from sqlalchemy import Connection, Row, insert
from yarl import URL

from agentenv.config import ImageSettings
from agentenv.errors import ImageError, ImageNotFound, RegistryUnreachable
from agentenv.storage.catalog.schema import remote_layers
from agentenv.storage.layers.blobs import Blob
from agentenv.templates.oci import references, spec
from agentenv.templates.oci.distribution import Consumer, Endpoint, Login, location_of, read_up_to
from agentenv.templates.oci.references import DOCKER_HUB, Reference, canonical_host

log = logging.getLogger(__name__)

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20


@dataclass
class Repository:
    """One image in its registry and that one's mirrors, as a `spec.Source`."""

    reference: Reference
    login: Login | None
    # The mirrors, and then the registry itself.
    _endpoints: list[Endpoint]

    async def _get(self, path: str, consume: Consumer[T], headers: Mapping[str, str] = {}) -> T:
        """Try each mirror and then the registry. A mirror that fails is not asked again."""
        *mirrors, origin = self._endpoints
        for mirror in mirrors:
            try:
                return await mirror.request("GET", path, consume, headers)
            except (ImageError, ImageNotFound, RegistryUnreachable) as error:
                log.info("a mirror does not serve %s: %s", self.reference, error)
                with contextlib.suppress(ValueError):
                    self._endpoints.remove(mirror)
        return await origin.request("GET", path, consume, headers)

    async def _document(self, path: str) -> bytes:
        async def consume(response: aiohttp.ClientResponse) -> bytes:
            return await read_up_to(response, spec.MAX_DOCUMENT_BYTES + 1)

        headers = {"Accept": ", ".join((*spec.ACCEPTED, "*/*"))}
        return await self._get(path, consume, headers)

    async def image(self, architecture: str) -> spec.Image:
        """Read the description of the image for this architecture."""

        def read(blob: spec.Descriptor, is_manifest: bool) -> Awaitable[bytes]:
            return self._document(f"{'manifests' if is_manifest else 'blobs'}/{blob.digest}")

        top = await self._document(f"manifests/{self.reference.version}")
        if self.reference.is_digest and spec.digest_of(top) != self.reference.version:
            raise ImageError(f"its manifest is damaged: it has the digest {spec.digest_of(top)}")
        return await spec.resolve(spec.parse(spec.Manifest, top, "manifest"), read, architecture)

    async def download(self, layer: spec.Descriptor, path: Path) -> None:
        """Download a layer to a file, and check its digest."""

        async def consume(response: aiohttp.ClientResponse) -> None:
            verifier = spec.Verifier(layer)
            with await asyncio.to_thread(path.open, "wb") as file:
                while piece := await read_up_to(response, _CHUNK_BYTES):
                    await asyncio.to_thread(lambda data: file.write(verifier.add(data)), piece)
            verifier.finish()

        await self._get(f"blobs/{layer.digest}", consume)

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
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120),
            # A blob's digest is of its bytes as they are stored.
            auto_decompress=False,
            headers={"Accept-Encoding": "identity", "User-Agent": "agentenv"},
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=1 << 20,
        )

    async def close(self) -> None:
        """Close all connections."""
        await self._session.close()

    def candidates(self, name: str) -> list[Reference]:
        """Return the full names that a name may mean, in the order to try."""
        searched = self.settings.resolver.search_registries
        return list(dict.fromkeys(references.parse(name, registry) for registry in searched))

    def open(self, reference: Reference, login: Login | None) -> Repository:
        """Return the repository of an image, if its registry is allowed. Nothing is sent yet."""
        resolver, registry = self.settings.resolver, reference.registry
        allowed = resolver.allowed_registries
        if allowed is not None and registry not in map(canonical_host, allowed):
            raise ImageError(f"the registry {registry} is not in image.resolver.allowed_registries")

        config = self.settings.docker_config_path
        mirrors = [
            Endpoint(self._session, URL(url).authority, [URL(url)], reference.repository, config)
            for name, _, url in (entry.partition("=") for entry in resolver.mirrors)
            if canonical_host(name) == registry
        ]
        try:
            url = URL(f"https://{'registry-1.docker.io' if registry == DOCKER_HUB else registry}")
            is_local = url.host in ("localhost", "127.0.0.1", "::1")
        except ValueError as error:
            raise ImageError(f"{registry!r} is no registry's address: {error}") from None
        is_plain = is_local or registry in resolver.insecure_registries
        origins = [url, URL(f"http://{registry}")] if is_plain else [url]
        own = Endpoint(self._session, registry, origins, reference.repository, config, login)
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
