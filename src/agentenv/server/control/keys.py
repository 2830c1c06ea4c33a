"""The API keys that the operator hands out, each with its quotas."""

import hashlib
import re
import secrets
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import APIRouter, Depends, Request
from pydantic import Field
from sqlalchemy import Connection, Delete, Row, Update, bindparam, delete, insert, select, update
from typing_extensions import TypedDict

from agentenv.cluster import assignments, catalog
from agentenv.config.validation import explained
from agentenv.errors import Conflict, NotFound
from agentenv.server.control.dependencies import OPERATOR_ONLY
from agentenv.server.control.serialization import rfc3339
from agentenv.server.http.bodies import StrictBody
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.database import Database
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.schema import api_keys, now
from agentenv.storage.catalog.shared import SharedDatabase

router = APIRouter(prefix="/api-keys", dependencies=OPERATOR_ONLY)

_KEY = re.compile(rb"e2b_[0-9a-f]{48}")
_BY_DIGEST = select(api_keys.c.name, api_keys.c.scope).filter_by(digest=bindparam("digest"))

# What a key is for: things of its own, or only reading /metrics.
Scope = Literal["sandboxes", "metrics"]
Limit = Annotated[int | None, Field(ge=0, le=10**12)]


class Quotas(StrictBody):
    """The most that a key may have of each thing. Null is no limit."""

    running_sandboxes: Limit = None
    sandboxes: Limit = None
    vcpus: Limit = None
    memory_mb: Annotated[Limit, Field(alias="memoryMB")] = None
    snapshots: Limit = None
    templates: Limit = None
    # It holds on each node of a cluster.
    storage_mb: Annotated[Limit, Field(alias="storageMB")] = None


class NewKey(StrictBody):
    """A request for a new API key."""

    name: Annotated[
        str,
        Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$"),
        explained(
            "must be 1 to 64 letters, digits and any of _.@- that begin with a letter or a digit,"
            " as in team-a"
        ),
    ]
    scope: Scope = "sandboxes"
    quotas: Quotas = Quotas()


class Holder(NamedTuple):
    """Whose a valid key is, and what it is for."""

    name: str
    scope: Scope


class KeyInfo(TypedDict):
    """An API key, with its limit and its use of each quota."""

    id: str
    name: str
    scope: Scope
    quotas: dict[Quota, int | None]
    usage: dict[Quota, int]
    createdAt: str


class CreatedKey(KeyInfo):
    """A new API key. This is the only time that the key itself is shown."""

    key: str


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


class Keys:
    """The API keys of a node or of a cluster. The catalog holds only their digests."""

    def __init__(self, database: Database | SharedDatabase) -> None:
        self._database = database

    def _describe(self, db: Connection, row: Row[Any]) -> KeyInfo:
        if isinstance(self._database, Database):
            usage = owners.usage(db, row.name)
        else:
            usage = assignments.usage(db, row.name) | catalog.usage(db, row.name)
        return {
            "id": row.digest[:12],
            "name": row.name,
            "scope": row.scope,
            "quotas": {quota: row.quotas.get(quota) for quota in Quota},
            "usage": {quota: usage[quota] for quota in Quota if quota in usage},
            "createdAt": rfc3339(row.created_at),
        }

    async def find(self, key: str) -> Holder | None:
        """Return the holder of a key, or None if it is no valid key."""

        def find(db: Connection) -> Holder | None:
            row = db.execute(_BY_DIGEST, {"digest": _digest(key.encode())}).first()
            return Holder(*row) if row else None

        return await self._database.run(find) if _KEY.fullmatch(key.encode()) else None

    async def digest_of(self, name: str) -> str | None:
        """Return the digest of the key that has this name at present, if one has."""
        query = select(api_keys.c.digest).filter_by(name=name)
        digest: str | None = await self._database.run(lambda db: db.scalar(query))
        return digest

    async def found_in(self, text: bytes) -> list[bytes]:
        """List the valid keys that occur anywhere in a text."""
        return [key for key in _KEY.findall(text) if await self.find(key.decode())]

    async def create(self, name: str, scope: Scope, quotas: Quotas) -> CreatedKey:
        """Generate a key, and store its digest durably."""
        key = f"e2b_{secrets.token_hex(24)}"
        values = {
            "name": name,
            "scope": scope,
            "digest": _digest(key.encode()),
            "created_at": now(),
        }

        def add(db: Connection) -> KeyInfo:
            query = select(api_keys).filter_by(name=name)
            if db.execute(query).first():
                raise Conflict(f"a key named {name!r} exists; delete it first to replace it")
            db.execute(insert(api_keys), {**values, "quotas": quotas.model_dump(by_alias=True)})
            return self._describe(db, db.execute(query).one())

        described = await self._database.run(add)
        await self._database.sync()
        return {**described, "key": key}

    async def listed(self) -> list[KeyInfo]:
        """Describe every key, with its usage."""
        query = select(api_keys).order_by(api_keys.c.name)
        return await self._database.run(
            lambda db: [self._describe(db, row) for row in db.execute(query).all()]
        )

    async def set_quotas(self, name: str, quotas: Quotas) -> None:
        """Replace a key's quotas."""
        values = quotas.model_dump(by_alias=True)
        await self._change(name, update(api_keys).filter_by(name=name).values(quotas=values))

    async def delete(self, name: str) -> None:
        """Delete a key, and nothing that it owns."""
        await self._change(name, delete(api_keys).filter_by(name=name))

    async def _change(self, name: str, statement: Update | Delete) -> None:
        if not await self._database.run(lambda db: db.execute(statement).rowcount):
            raise NotFound(f"there is no key named {name[:100]!r}; `aenv key ls` lists them")
        await self._database.sync()


async def _keys(request: Request) -> Keys:
    keys: Keys = request.app.state.keys
    return keys


AllKeys = Annotated[Keys, Depends(_keys)]


@router.post("", status_code=201)
async def create_key(keys: AllKeys, body: NewKey) -> CreatedKey:
    """Create an API key."""
    return await keys.create(body.name, body.scope, body.quotas)


@router.get("")
async def list_keys(keys: AllKeys) -> list[KeyInfo]:
    """List the API keys."""
    return await keys.listed()


@router.put("/{name}/quotas", status_code=204)
async def set_quotas(keys: AllKeys, name: str, body: Quotas) -> None:
    """Replace all of a key's quotas."""
    await keys.set_quotas(name, body)


@router.delete("/{name}", status_code=204)
async def delete_key(keys: AllKeys, name: str) -> None:
    """Revoke a key. What it owns stays, for a later key of the same name."""
    await keys.delete(name)
