"""The keys that the operator hands out, each with its quotas."""

import hashlib
import re
import secrets
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response
from pydantic import Field
from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update
from starlette.responses import JSONResponse

from agentenv.cluster import catalog, ownership
from agentenv.errors import Conflict, Forbidden, NotFound
from agentenv.server.control.serialization import rfc3339
from agentenv.server.http.bodies import StrictBody
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.schema import api_keys, now
from agentenv.storage.catalog.shared import SharedDatabase

_KEY = re.compile(rb"e2b_[0-9a-f]{48}")
_OWNER = select(api_keys.c.name).filter_by(digest=bindparam("digest"))

Limit = Annotated[int | None, Field(ge=0, le=10**12)]


class Quotas(StrictBody):
    running_sandboxes: Limit = None
    sandboxes: Limit = None
    vcpus: Limit = None
    memory_mb: Annotated[Limit, Field(alias="memoryMB")] = None
    snapshots: Limit = None
    templates: Limit = None


class NewKey(StrictBody):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$")]
    quotas: Quotas = Quotas()


async def require_operator() -> None:
    if owners.current.get() != owners.OPERATOR:
        raise Forbidden("only the operator's key, which `aenv serve` prints, may do this")


FOR_THE_OPERATOR = [Depends(require_operator)]


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


class Keys:
    """The catalog has only their digests."""

    def __init__(self, database: Database | SharedDatabase) -> None:
        self._database = database

    def _describe(self, db: Connection, row: Row[Any]) -> dict[str, Any]:
        if isinstance(self._database, Database):
            usage = owners.usage(db, row.name)
        else:
            usage = ownership.usage(db, row.name) | catalog.usage(db, row.name)
        return {
            "id": row.digest[:12],
            "name": row.name,
            "quotas": {quota: row.quotas.get(quota) for quota in Quota},
            "usage": {quota: usage[quota] for quota in Quota},
            "createdAt": rfc3339(row.created_at),
        }

    async def owner_of(self, key: str) -> str | None:
        def find(db: Connection) -> str | None:
            owner: str | None = db.scalar(_OWNER, {"digest": _digest(key.encode())})
            return owner

        return await self._database.run(find) if _KEY.fullmatch(key.encode()) else None

    async def found_in(self, text: bytes) -> list[bytes]:
        return [key for key in _KEY.findall(text) if await self.owner_of(key.decode())]

    async def create(self, name: str, quotas: Quotas) -> dict[str, Any]:
        key = f"e2b_{secrets.token_hex(24)}"
        values = {"name": name, "digest": _digest(key.encode()), "created_at": now()}

        def add(db: Connection) -> dict[str, Any]:
            if db.execute(query := select(api_keys).filter_by(name=name)).first():
                raise Conflict(f"a key named {name!r} exists; delete it first to replace it")
            db.execute(insert(api_keys), {**values, "quotas": quotas.model_dump(by_alias=True)})
            return self._describe(db, db.execute(query).one())

        described = await self._database.run(add)
        await self._database.sync()
        return described | {"key": key}

    async def listed(self) -> list[dict[str, Any]]:
        query = select(api_keys).order_by(api_keys.c.name)
        return await self._database.run(
            lambda db: [self._describe(db, row) for row in db.execute(query).all()]
        )

    async def set_quotas(self, name: str, quotas: Quotas) -> None:
        change = (
            update(api_keys).filter_by(name=name).values(quotas=quotas.model_dump(by_alias=True))
        )
        self._require(name, await self._database.run(lambda db: db.execute(change).rowcount))
        await self._database.sync()

    async def delete(self, name: str) -> None:
        """What it owns stays, for a later key of the same name."""
        change = delete(api_keys).filter_by(name=name)
        self._require(name, await self._database.run(lambda db: db.execute(change).rowcount))
        await self._database.sync()

    @staticmethod
    def _require(name: str, rows: int) -> None:
        if not rows:
            raise NotFound(f"there is no key named {name[:100]!r}")


def key_routes(keys: Keys) -> APIRouter:
    router = APIRouter(prefix="/api-keys", dependencies=FOR_THE_OPERATOR)

    @router.post("")
    async def create_key(body: NewKey) -> Response:
        return JSONResponse(await keys.create(body.name, body.quotas), 201)

    @router.get("")
    async def list_keys() -> Response:
        return JSONResponse(await keys.listed())

    @router.put("/{name}/quotas", status_code=204)
    async def set_quotas(name: str, body: Quotas) -> None:
        await keys.set_quotas(name, body)

    @router.delete("/{name}", status_code=204)
    async def delete_key(name: str) -> None:
        await keys.delete(name)

    return router
