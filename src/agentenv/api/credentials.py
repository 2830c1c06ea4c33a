"""The API key, and the tokens that open single sandboxes."""

import hmac
import re
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from agentenv.config import Settings
from agentenv.errors import ConfigError, Unauthorized
from agentenv.host import durable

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


def _check(given: str | None, expected: str, header: str) -> None:
    if not given:
        raise Unauthorized(f"the {header} header is missing")
    if not hmac.compare_digest(given.encode(), expected.encode()):
        raise Unauthorized(f"the {header} header is wrong")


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

    def access_token(self, sandbox_id: str) -> str:
        return hmac.new(self.seed.encode(), sandbox_id.encode(), "sha256").hexdigest()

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
