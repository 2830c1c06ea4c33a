"""overlaybd layers that stay in their registries."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

from sqlalchemy import Connection, Row, insert

from agentenv.storage.catalog.schema import remote_layers
from agentenv.storage.layers.blobs import Blob
from agentenv.templates.oci import spec
from agentenv.templates.oci.logins import Login
from agentenv.templates.oci.references import Reference
from agentenv.templates.oci.registry import Registries, Repository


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
