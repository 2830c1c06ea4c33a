"""The API key, and the tokens that open single sandboxes."""

import base64
import hashlib
import hmac
import os
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from starlette.requests import Request

from agentenv.cluster import nodes
from agentenv.config import Settings
from agentenv.errors import AenvError, ConfigError, Forbidden, Unauthorized
from agentenv.host import durable
from agentenv.storage.catalog.shared import SharedDatabase

_UPLOAD_SECONDS = 2 * 3600


def _stored_secret(path: Path, prefix: str = "") -> str:
    if not path.exists():
        path.parent.mkdir(0o700, exist_ok=True)
        with durable.creating(path) as partial:
            partial.touch(0o600)
            partial.write_text(f"{prefix}{secrets.token_hex(24)}\n")
    if not (secret := path.read_text(encoding="utf-8-sig").strip()):
        raise ConfigError(f"{path} is empty; delete it to have a new one made")
    return secret


def _check(
    given: str | None, expected: str, header: str, refusal: type[AenvError] = Unauthorized
) -> None:
    if not given:
        raise refusal(f"the {header} header is missing")
    if not hmac.compare_digest(given.encode(), expected.encode()):
        raise refusal(f"the {header} header is wrong")


@dataclass(frozen=True)
class Signature:
    """Of a URL for one file."""

    given: str
    # Its path, its operation and its user.
    subject: str
    expiry: str | None

    @classmethod
    def of(cls, request: Request) -> Self | None:
        query = request.query_params
        if "signature" not in query:
            return None
        expiry = query.get("signature_expiration")
        if expiry is not None and not re.fullmatch("-?[0-9]{1,18}", expiry):
            raise Unauthorized("signature_expiration must be a number of seconds")
        operation = "read" if request.method == "GET" else "write"
        subject = f"{query.get('path', '')}:{operation}:{query.get('username', '')}"
        return cls(query["signature"].replace(" ", "+"), subject, expiry)

    def is_made_with(self, token: str) -> bool:
        text = ":".join(filter(None, (self.subject, token, self.expiry)))
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=")
        return hmac.compare_digest(self.given.encode(), b"v1_" + digest)


@dataclass(frozen=True)
class Credentials:
    api_key: str = field(repr=False)
    seed: str = field(repr=False)

    @classmethod
    def load(cls, settings: Settings) -> Self:
        directory = settings.home_path / "secrets"
        return cls(
            # Some SDK versions refuse a key of any other form.
            settings.api_key or _stored_secret(directory / "api-key", "e2b_"),
            settings.sandbox.access_token_hash_seed or _stored_secret(directory / "token-seed"),
        )

    @classmethod
    async def of_cluster(cls, settings: Settings, database: SharedDatabase) -> Self:
        """A token is good on every node. The first to join brings the seed."""
        seed, own = (
            settings.sandbox.access_token_hash_seed,
            settings.home_path / "secrets" / "token-seed",
        )
        proposal = seed or (
            _stored_secret(own) if os.access(own, os.R_OK) else secrets.token_hex(24)
        )
        agreed = await database.run(nodes.agree_on, "token seed", proposal)
        if seed and seed != agreed:
            raise ConfigError("sandbox.access_token_hash_seed is not the cluster's; leave it out")
        return cls(settings.api_key or "", agreed)

    def access_token(self, sandbox_id: str) -> str:
        return hmac.new(self.seed.encode(), sandbox_id.encode(), "sha256").hexdigest()

    def traffic_token(self, sandbox_id: str) -> str:
        return self.access_token(f"sandbox-traffic-{sandbox_id}")

    def volume_token(self, volume_id: str) -> str:
        return self.access_token(f"volume {volume_id}")

    def secrets(self, sandbox_id: str) -> tuple[bytes, ...]:
        tokens = self.api_key, self.access_token(sandbox_id), self.traffic_token(sandbox_id)
        return tuple(token.encode() for token in tokens)

    def owner(self, token: str, sandbox_ids: Iterable[str]) -> str | None:
        for sandbox_id in sandbox_ids:
            if hmac.compare_digest(token.encode(), self.access_token(sandbox_id).encode()):
                return sandbox_id
        return None

    def signer(self, signature: Signature, sandbox_ids: Iterable[str]) -> str:
        """Which of them it is good for."""
        for sandbox_id in sandbox_ids:
            if signature.is_made_with(self.access_token(sandbox_id)):
                if signature.expiry and int(signature.expiry) < time.time():
                    raise Unauthorized("signature is already expired")
                return sandbox_id
        raise Unauthorized("the signature is wrong, or its sandbox has ended")

    def check_traffic_token(self, sandbox_id: str, given: str | None) -> None:
        _check(given, self.traffic_token(sandbox_id), "E2B-Traffic-Access-Token", Forbidden)

    def check_volume_token(self, volume_id: str, given: str | None) -> None:
        _check(given, self.volume_token(volume_id), "Authorization")

    def upload_token(self, key: str, expiry: int | None = None) -> str:
        expiry = int(time.time()) + _UPLOAD_SECONDS if expiry is None else expiry
        return f"{expiry}-{self.access_token(f'upload {key} {expiry}')}"

    def check_upload_token(self, key: str, given: str) -> None:
        expiry = int(found[0]) if (found := re.match("[0-9]{1,12}", given)) else 0
        if not hmac.compare_digest(given.encode(), self.upload_token(key, expiry).encode()):
            raise Unauthorized("the upload's token is wrong")
        if expiry < time.time():
            raise Unauthorized("the upload's URL has expired")

    def check_api_key(self, given: str | None) -> None:
        _check(given, self.api_key, "X-API-Key")

    def check_access_token(self, sandbox_id: str, given: str | None) -> None:
        _check(given, self.access_token(sandbox_id), "X-Access-Token")
