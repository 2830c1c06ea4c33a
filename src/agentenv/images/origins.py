"""overlaybd layers that stay in their registries."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

from sqlalchemy import Connection, Row, insert

from agentenv.catalog.schema import remote_layers
from agentenv.images import oci
from agentenv.images.logins import Login
from agentenv.images.references import Reference
from agentenv.images.registry import Registries, Repository
from agentenv.layers.blobs import Blob


def note_origin(db: Connection, layer_id: str, origin: Repository, blob: oci.Descriptor) -> None:
    values = {"reference": astuple(origin.reference), "digest": blob.digest, "size": blob.size}
    login = astuple(origin.login) if origin.login else None
    db.execute(insert(remote_layers), {"layer_id": layer_id, "login": login, **values})


class RegistrySource:
    def __init__(self, registries: Registries, row: Row[Any]) -> None:
        """From `remote_layers`. The registry hears nothing until a chunk is wanted."""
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
        return await (await self._open()).size()

    async def fetch(self, numbers: Sequence[int]) -> Mapping[int, bytes]:
        return await (await self._open()).fetch(numbers)
