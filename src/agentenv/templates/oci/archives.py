"""Receives, reads and writes archives: a tar of an OCI layout, or what `docker save` writes."""

import asyncio
import contextlib
import hashlib
import json
import posixpath
import re
import secrets
import shutil
import tarfile
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, Field, RootModel

from agentenv.errors import ImageError, TooLarge
from agentenv.storage.layers.store import as_storage_errors
from agentenv.storage.snapshots.manifest import GuestDefaults
from agentenv.templates.ext4 import streams
from agentenv.templates.oci import spec, workers

_CHUNK_BYTES = 1 << 20
T = TypeVar("T")

_MAX_MEMBERS = 100_000


class Staging:
    """The parent of the temporary directories for work on images. It is emptied at each start."""

    def __init__(self, directory: Path) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(0o700)
        self._directory = directory

    @contextlib.asynccontextmanager
    async def directory(self) -> AsyncIterator[Path]:
        """Yield a new directory, and remove it afterwards. An OSError becomes a StorageError."""
        path = self._directory / secrets.token_hex(8)
        try:
            with as_storage_errors("stage an image"):
                path.mkdir()
                yield path
        finally:
            await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)


async def receive(content: AsyncIterable[bytes], path: Path, limit: int) -> None:
    """Write an upload to a file, or raise TooLarge past `limit` bytes."""
    with await asyncio.to_thread(path.open, "wb") as file:
        held, size = bytearray(), 0
        async for chunk in content:
            size += len(chunk)
            if size > limit:
                raise TooLarge(f"the upload is over {limit >> 20} MiB (machine.disk_size_mib)")
            held += chunk
            if len(held) >= _CHUNK_BYTES:
                await asyncio.to_thread(file.write, held)
                held.clear()
        await asyncio.to_thread(file.write, held)


class _SavedImage(BaseModel):
    """An entry of the manifest.json that `docker save` writes."""

    config: str = Field(alias="Config")
    names: list[str] | None = Field(default=None, alias="RepoTags")
    layers: list[str] | None = Field(default=None, alias="Layers")


def _choose(offered: Sequence[tuple[Sequence[str], T]], wanted: str | None) -> list[T]:
    """Return the images named `wanted`. One name may have several, for several platforms."""
    chosen = [(names, each) for names, each in offered if not wanted or wanted in names]
    if not chosen or (not wanted and len({tuple(names) for names, _ in chosen}) > 1):
        listed = ", ".join(repr(name[:200]) for names, _ in offered[:20] for name in names)
        raise ImageError(
            f"choose one of the archive's images with ref: {listed or 'it names none'}"
        )
    return [each for _, each in chosen]


async def _read_document(path: Path) -> bytes:
    with await asyncio.to_thread(path.open, "rb") as file:
        return await asyncio.to_thread(file.read, spec.MAX_DOCUMENT_BYTES + 1)


class Archive:
    """An uploaded archive, as a `spec.Source`.

    Its members are stored under numbers, so no name in it ever becomes a path.
    """

    def __init__(self, archive: Path, wanted: str | None, limit: int) -> None:
        """Unpack the members into files beside the archive. It blocks."""
        self._wanted = wanted
        self._files: dict[str, Path] = {}
        # The layers of `docker save`, by the only digest that they have: that of the plain tar.
        self._saved_layers: dict[str, Path] = {}
        links = {}
        with open(archive, "rb") as file, contextlib.closing(streams.Stream(file, limit)) as stream:
            for number, member in enumerate(streams.members(stream)):
                name = streams.normal_path(member.name)
                if number > _MAX_MEMBERS or member.issparse():
                    raise ImageError("it has too many members, or a sparse one")
                if member.isreg():
                    self._files[name] = archive.with_name(str(number))
                    with open(self._files[name], "wb") as copy:
                        copy.writelines(data for _, data in streams.content(stream, member))
                elif member.issym() or member.islnk():
                    directory = posixpath.dirname(name) if member.issym() else ""
                    links[name] = streams.normal_path(posixpath.join(directory, member.linkname))
        self._files |= {name: self._files[to] for name, to in links.items() if to in self._files}

    def _file(self, name: str) -> Path:
        if streams.normal_path(name) not in self._files:
            raise ImageError(f"the archive lacks {name[:200]!r}")
        return self._files[streams.normal_path(name)]

    def _blob(self, blob: spec.Descriptor) -> Path:
        return self._file(f"blobs/{blob.digest.replace(':', '/')}")

    async def image(self, architecture: str) -> spec.Image:
        """Read the description of the image for this architecture."""
        if "/index.json" not in self._files and "/manifest.json" not in self._files:
            raise ImageError(
                "the archive has neither index.json nor manifest.json at its top; send a tar of an"
                " OCI layout, or what `docker save` writes"
            )
        if "/index.json" not in self._files:
            return await self._saved_image(architecture)
        index = spec.parse(spec.Manifest, await _read_document(self._file("index.json")), "index")
        offered = [
            (
                list(filter(None, map(each.annotation, (spec.NAME, "io.containerd.image.name")))),
                each,
            )
            for each in index.manifests or ()
        ]
        top = spec.Manifest(manifests=_choose(offered, self._wanted))
        return await spec.resolve(
            top, lambda blob, _: _read_document(self._blob(blob)), architecture
        )

    async def _saved_image(self, architecture: str) -> spec.Image:
        document = await _read_document(self._file("manifest.json"))
        listed = spec.parse(RootModel[list[_SavedImage]], document, "manifest").root
        saved = _choose([(each.names or (), each) for each in listed], self._wanted)[0]
        document = await _read_document(self._file(saved.config))
        named = re.search("[0-9a-f]{64}", saved.config)
        if named and spec.digest_of(document) != f"sha256:{named[0]}":
            raise ImageError(f"its configuration is damaged: its digest is not {named[0]}")
        config = spec.parse(spec.Config, document, "configuration")
        files = [self._file(name) for name in saved.layers or ()]
        pairs = list(zip(config.rootfs.diff_ids or (), files, strict=False))
        if len(pairs) < len(files):
            raise ImageError("its manifest has more layers than its configuration")
        self._saved_layers = dict(pairs)
        layers = [
            spec.Descriptor(digest=digest, size=file.stat().st_size) for digest, file in pairs
        ]
        return spec.checked(config, layers, architecture)

    async def download(self, layer: spec.Descriptor, path: Path) -> None:
        """Check a layer, and link it at `path`."""

        def verify_and_link() -> None:
            if layer.digest not in self._saved_layers:
                verifier = spec.Verifier(layer)
                for piece in _read_chunks(self._blob(layer)):
                    verifier.add(piece)
                verifier.finish()
            path.hardlink_to(self._saved_layers.get(layer.digest) or self._blob(layer))

        await asyncio.to_thread(verify_and_link)


def _read_chunks(path: Path) -> Iterator[bytes]:
    """Yield a file's content in chunks. It blocks."""
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def _describe(kind: str, content: Path | bytes) -> dict[str, Any]:
    if isinstance(content, bytes):
        return {"mediaType": kind, "digest": spec.digest_of(content), "size": len(content)}
    with open(content, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"mediaType": kind, "digest": f"sha256:{digest}", "size": content.stat().st_size}


def _json(document: object) -> bytes:
    return json.dumps(document).encode()


@dataclass(frozen=True)
class Export:
    """An image that is ready to be pushed or archived."""

    # The configuration, then the layer, by digest.
    blobs: dict[str, Path | bytes]
    manifest: bytes

    @classmethod
    async def of(
        cls, disk: Path, defaults: GuestDefaults, architecture: str, directory: Path
    ) -> Self:
        """Pack a disk into a layer in `directory`, and describe it."""
        runtime = spec.runtime_of(defaults)
        rootfs = {"type": "layers", "diff_ids": [await workers.pack(disk, directory / "layer")]}
        config = _json(
            {"os": "linux", "architecture": architecture, "config": runtime, "rootfs": rootfs}
        )
        layer = await asyncio.to_thread(_describe, spec.GZIP_LAYER, directory / "layer")
        parts = {"config": _describe(spec.CONFIG, config), "layers": [layer]}
        manifest = _json({"schemaVersion": 2, "mediaType": spec.MANIFEST, **parts})
        return cls({spec.digest_of(config): config, layer["digest"]: directory / "layer"}, manifest)

    def archive(self) -> Iterator[bytes]:
        """Yield a tar of an OCI layout that `docker load` reads too. It blocks."""
        blobs = self.blobs | {spec.digest_of(self.manifest): self.manifest}
        members = {f"blobs/{digest.replace(':', '/')}": blob for digest, blob in blobs.items()}
        config, layer, _ = members
        entry = _describe(spec.MANIFEST, self.manifest) | {"annotations": {spec.NAME: "latest"}}
        members["oci-layout"] = _json({"imageLayoutVersion": "1.0.0"})
        members["index.json"] = _json({"schemaVersion": 2, "manifests": [entry]})
        members["manifest.json"] = _json([{"Config": config, "RepoTags": [], "Layers": [layer]}])
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content) if isinstance(content, bytes) else content.stat().st_size
            yield member.tobuf()
            yield from [content] if isinstance(content, bytes) else _read_chunks(content)
            yield bytes(-member.size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)
