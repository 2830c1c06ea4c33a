"""Images in registries."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import aiohttp
from yarl import URL

from agentenv.config import ImageSettings
from agentenv.errors import ImageError, ImageNotFound, RegistryUnreachable
from agentenv.templates.oci import logins, references, spec
from agentenv.templates.oci.distribution import Endpoint, location_of, new_session, read_up_to
from agentenv.templates.oci.logins import Login
from agentenv.templates.oci.references import DOCKER_HUB, Reference, canonical_host

log = logging.getLogger(__name__)

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20


class Repository:
    """One image in its registry and that one's mirrors, as a `spec.Source`."""

    def __init__(
        self, reference: Reference, login: Login | None, endpoints: list[Endpoint]
    ) -> None:
        self.reference, self.login = reference, login
        self._endpoints = endpoints

    async def _try_mirrors(self, work: Callable[[Endpoint], Awaitable[T]]) -> T:
        """Try each mirror and then the registry. A mirror that fails is not asked again."""
        *mirrors, origin = self._endpoints
        for mirror in mirrors:
            try:
                return await work(mirror)
            except (ImageError, ImageNotFound, RegistryUnreachable) as error:
                log.info("a mirror does not serve %s: %s", self.reference, error)
                with contextlib.suppress(ValueError):
                    self._endpoints.remove(mirror)
        return await work(origin)

    async def _document(self, path: str) -> bytes:
        async def consume(response: aiohttp.ClientResponse) -> bytes:
            return await read_up_to(response, spec.MAX_DOCUMENT_BYTES + 1)

        headers = {"Accept": ", ".join((*spec.ACCEPTED, "*/*"))}
        return await self._try_mirrors(lambda host: host.request("GET", path, consume, headers))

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

        await self._try_mirrors(lambda host: host.request("GET", f"blobs/{layer.digest}", consume))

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

        path, headers = f"blobs/{digest}", {"Range": f"bytes={wanted}"}
        return await self._try_mirrors(lambda host: host.request("GET", path, consume, headers))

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
        self._session = new_session()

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

        def endpoint(origins: list[URL], host: str, given: Login | None) -> Endpoint:
            async def find_login() -> Login | None:
                path = self.settings.docker_config_path
                return given or await logins.from_docker_config(path, host)

            return Endpoint(self._session, origins, reference.repository, find_login)

        mirrors = [
            endpoint([URL(url)], URL(url).authority, None)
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
        return Repository(reference, login, [*mirrors, endpoint(origins, registry, login)])
