"""Credentials for registries: a request's own, or the server's from Docker's configuration."""

import asyncio
import base64
import json
import os
import pwd
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from agentenv.errors import ConfigError, ImageError
from agentenv.templates.oci.references import DOCKER_HUB, canonical_host

# As a user name, it says that the secret is an OAuth refresh token.
TOKEN = "<token>"
# As a user name, it says that the secret holds AWS keys. The passwords that they give soon expire.
_AWS = "<aws>"
_HELPER_SECONDS = 60


@dataclass(frozen=True)
class Login:
    """Credentials for a registry."""

    username: str
    secret: str = field(repr=False)

    @classmethod
    def for_aws(cls, key_id: str, secret_key: str, region: str) -> Self:
        """Return a login that `current` turns into one for ECR."""
        return cls(_AWS, json.dumps([key_id, secret_key, region]))

    @property
    def header(self) -> str:
        """The value of an Authorization header."""
        return "Basic " + base64.b64encode(f"{self.username}:{self.secret}".encode()).decode()

    async def current(self, registry: str) -> "Login":
        """Return the name and the password to send to a registry now."""
        if self.username != _AWS:
            return self
        match _parsed(self.secret):
            case [str(key_id), str(secret_key), str(region)] if key_id and secret_key:
                variables = {"AWS_ACCESS_KEY_ID": key_id, "AWS_SECRET_ACCESS_KEY": secret_key}
                variables |= {"AWS_REGION": region, "AWS_SESSION_TOKEN": ""}
                variables["AWS_ECR_DISABLE_CACHE"] = "true"
                if login := await _from_helper("ecr-login", registry, variables):
                    return login
        raise ImageError(f"the AWS keys give no login for {registry}; check them, and the region")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


async def _from_helper(
    name: str, registry: str, variables: Mapping[str, str], uid: int | None = None
) -> Login | None:
    """Ask the program `docker-credential-NAME` for a registry's credentials, perhaps as a user."""
    program = f"docker-credential-{name}"
    address = "https://index.docker.io/v1/" if registry == DOCKER_HUB else registry

    def run() -> subprocess.CompletedProcess[bytes]:
        account = None if uid is None else pwd.getpwuid(uid)
        return subprocess.run(
            [program, "get"],
            input=address.encode(),
            capture_output=True,
            timeout=_HELPER_SECONDS,
            env={**os.environ, **variables, **({"HOME": account.pw_dir} if account else {})},
            user=uid,
            group=account.pw_gid if account else None,
            extra_groups=[] if account else None,
        )

    try:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError("that is no program's name")
        done = await asyncio.to_thread(run)
        if done.returncode and b"credentials not found" in done.stdout:
            return None
        if done.returncode:
            raise ValueError(repr((done.stdout + done.stderr)[-300:].decode(errors="replace")))
        answer = json.loads(done.stdout)
        return Login(answer["Username"], answer["Secret"]) if answer["Secret"] else None
    except (OSError, subprocess.TimeoutExpired, ValueError, KeyError, TypeError) as error:
        raise ImageError(f"the server's credential helper {program} failed: {error}") from None


def _host_of(key: str) -> str:
    return canonical_host(urlsplit(key if "//" in key else f"//{key}").netloc)


@dataclass(frozen=True)
class DockerConfig:
    """The server's own logins: Docker's config.json, and the helpers that it names."""

    # The file that the settings name, which must exist.
    named: Path | None

    @property
    def path(self) -> Path:
        """The file that is read."""
        usual = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
        return self.named or usual

    def _helper_uid(self) -> int | None:
        """Under sudo, return the user who logged in. Only that user's helper has the secrets."""
        uid = self.path.stat().st_uid
        return uid if os.geteuid() == 0 and str(uid) == os.environ.get("SUDO_UID") else None

    async def login_for(self, registry: str) -> Login | None:
        """Find a registry's credentials. A helper's failure raises ImageError."""
        try:
            config = json.loads(await asyncio.to_thread(self.path.read_bytes))
            helpers = {_host_of(key): it for key, it in (config.get("credHelpers") or {}).items()}
            helper = helpers.get(registry, config.get("credsStore"))
            login = await _from_helper(helper, registry, {}, self._helper_uid()) if helper else None
            if login:
                return login
            entries = {_host_of(key): entry for key, entry in (config.get("auths") or {}).items()}
            entry = entries.get(registry, {})
            if entry.get("identitytoken"):
                return Login(TOKEN, entry["identitytoken"])
            if entry.get("auth"):
                return Login(*base64.b64decode(entry["auth"], validate=True).decode().split(":", 1))
            return Login(entry["username"], entry["password"]) if entry.get("username") else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            if isinstance(error, FileNotFoundError) and not self.named:
                return None
            cause = error.strerror if isinstance(error, OSError) else "it is malformed"
            raise ConfigError(f"cannot read Docker's {self.path}: {cause}") from None
