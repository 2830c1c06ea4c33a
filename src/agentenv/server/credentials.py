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
    """Read a secret from its file, generating it on first use."""
    if not path.exists():
        path.parent.mkdir(0o700, exist_ok=True)
        with durable.creating(path) as partial:
            partial.touch(0o600)
            partial.write_text(f"{prefix}{secrets.token_hex(24)}\n")
    secret = path.read_text(encoding="utf-8-sig").strip()
    if not secret:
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
    """The signature of a URL that opens one file of one sandbox."""

    given: str
    # The file's path, the operation and the user, joined by colons.
    subject: str
    expiry: str | None

    @classmethod
    def of(cls, request: Request) -> Self | None:
        """Read the signature from a request's query, if it has one."""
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
        """Tell whether this access token made the signature."""
        text = ":".join(filter(None, (self.subject, token, self.expiry)))
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=")
        return hmac.compare_digest(self.given.encode(), b"v1_" + digest)


@dataclass(frozen=True)
class Credentials:
    """The operator's key, and the seed that every token is derived from."""

    api_key: str = field(repr=False)
    seed: str = field(repr=False)

    @classmethod
    def load(cls, settings: Settings) -> Self:
        """Take the key and the seed from the settings, or else from the home."""
        directory = settings.home_path / "secrets"
        return cls(
            # Some SDK versions refuse a key of any other form.
            settings.api_key or _stored_secret(directory / "api-key", "e2b_"),
            settings.sandbox.access_token_hash_seed or _stored_secret(directory / "token-seed"),
        )

    @classmethod
    async def of_cluster(cls, settings: Settings, database: SharedDatabase) -> Self:
        """Take the seed that the cluster has agreed on, so that a token is good on every node.

        The first member to join supplies the seed.
        """
        seed = settings.sandbox.access_token_hash_seed
        own = settings.home_path / "secrets" / "token-seed"
        proposal = _stored_secret(own) if not seed and os.access(own, os.R_OK) else seed
        agreed = await database.run(nodes.agree_on, "token seed", proposal or secrets.token_hex(24))
        if seed and seed != agreed:
            raise ConfigError("sandbox.access_token_hash_seed is not the cluster's; leave it out")
        return cls(settings.api_key or "", agreed)

    def access_token(self, sandbox_id: str) -> str:
        """Derive the token for a sandbox's commands and files."""
        return hmac.new(self.seed.encode(), sandbox_id.encode(), "sha256").hexdigest()

    def traffic_token(self, sandbox_id: str) -> str:
        """Derive the token for the ports of a sandbox that is not public."""
        return self.access_token(f"sandbox-traffic-{sandbox_id}")

    def volume_token(self, volume_id: str, key_digest: str | None) -> str:
        """Derive the token for a volume's content from a key's digest, or the operator's key."""
        return self.access_token(f"volume {volume_id} {key_digest or self.api_key}")

    def secrets(self, sandbox_id: str) -> tuple[bytes, ...]:
        """List the operator's key and a sandbox's two tokens."""
        tokens = self.api_key, self.access_token(sandbox_id), self.traffic_token(sandbox_id)
        return tuple(token.encode() for token in tokens)

    def find_sandbox(self, token: str, sandbox_ids: Iterable[str]) -> str | None:
        """Return the one of these sandboxes that has this access token, if any."""
        for sandbox_id in sandbox_ids:
            if hmac.compare_digest(token.encode(), self.access_token(sandbox_id).encode()):
                return sandbox_id
        return None

    def find_signer(self, signature: Signature, sandbox_ids: Iterable[str]) -> str:
        """Return the one of these sandboxes that a signature is good for, or raise."""
        for sandbox_id in sandbox_ids:
            if signature.is_made_with(self.access_token(sandbox_id)):
                if signature.expiry and int(signature.expiry) < time.time():
                    raise Unauthorized("signature is already expired; sign the URL again")
                return sandbox_id
        raise Unauthorized("the signature is wrong, or its sandbox has ended")

    def check_traffic_token(self, sandbox_id: str, given: str | None) -> None:
        """Raise Forbidden unless this is the sandbox's traffic token."""
        _check(given, self.traffic_token(sandbox_id), "E2B-Traffic-Access-Token", Forbidden)

    def check_volume_token(self, volume_id: str, key_digest: str | None, given: str) -> None:
        """Raise Unauthorized unless this is the volume's token for that key, or the operator's."""
        if not hmac.compare_digest(given.encode(), self.volume_token(volume_id, None).encode()):
            _check(given, self.volume_token(volume_id, key_digest), "Authorization")

    def upload_token(self, key: str, expiry: int | None = None) -> str:
        """Derive a token that allows one upload of a build's files until it expires."""
        expiry = int(time.time()) + _UPLOAD_SECONDS if expiry is None else expiry
        return f"{expiry}-{self.access_token(f'upload {key} {expiry}')}"

    def check_upload_token(self, key: str, given: str) -> None:
        """Raise Unauthorized unless this is the upload's token, and has not expired."""
        digits = re.match("[0-9]{1,12}", given)
        expiry = int(digits[0]) if digits else 0
        if not hmac.compare_digest(given.encode(), self.upload_token(key, expiry).encode()):
            raise Unauthorized("the upload's token is wrong")
        if expiry < time.time():
            raise Unauthorized("the upload's URL has expired; ask for a new one")

    def check_api_key(self, given: str | None) -> None:
        """Raise Unauthorized unless this is the operator's key."""
        _check(given, self.api_key, "X-API-Key")

    def check_access_token(self, sandbox_id: str, given: str | None) -> None:
        """Raise Unauthorized unless this is the sandbox's access token."""
        _check(given, self.access_token(sandbox_id), "X-Access-Token")
