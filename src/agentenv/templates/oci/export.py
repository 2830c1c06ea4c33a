"""A disk as an ordinary OCI image of one layer."""

import asyncio
import hashlib
import json
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from agentenv.storage.snapshots.manifest import GuestDefaults
from agentenv.templates.oci import spec, workers
from agentenv.templates.oci.archives import read_chunks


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
        runtime = {
            "User": defaults.user,
            "Env": [f"{name}={value}" for name, value in defaults.environment.items()],
            "WorkingDir": "" if defaults.workdir == "~" else defaults.workdir,
        }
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
            yield from [content] if isinstance(content, bytes) else read_chunks(content)
            yield bytes(-member.size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)
