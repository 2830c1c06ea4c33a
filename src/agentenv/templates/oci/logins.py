"""Credentials for registries: given with a request, or in Docker's config.json and its helpers."""

import asyncio
import base64
import json
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from agentenv.errors import ConfigError, ImageError
from agentenv.templates.oci.references import DOCKER_HUB, canonical_host

# As a user name, it says that the secret is an OAuth refresh token.
TOKEN = "<token>"

_HELPER_SECONDS = 60


@dataclass(frozen=True)
class Login:
    """Credentials for a registry."""

    username: str
    secret: str = field(repr=False)

    @property
    def header(self) -> str:
        """The value of an Authorization header."""
        return "Basic " + base64.b64encode(f"{self.username}:{self.secret}".encode()).decode()


async def from_helper(name: str, registry: str, variables: Mapping[str, str]) -> Login | None:
    """Ask the program `docker-credential-NAME` for a registry's credentials."""
    program = f"docker-credential-{name}"
    address = "https://index.docker.io/v1/" if registry == DOCKER_HUB else registry
    try:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError("that is no program's name")
        done = await asyncio.to_thread(
            subprocess.run,
            [program, "get"],
            input=address.encode(),
            capture_output=True,
            timeout=_HELPER_SECONDS,
            env={**os.environ, **variables},
        )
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


async def from_docker_config(path: Path | None, registry: str) -> Login | None:
    """Find a registry's credentials in Docker's config.json, or with a helper that it names."""
    usual = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    try:
        config = json.loads(await asyncio.to_thread((path or usual).read_bytes))
        helpers = {_host_of(key): name for key, name in (config.get("credHelpers") or {}).items()}
        helper = helpers.get(registry, config.get("credsStore"))
        login = await from_helper(helper, registry, {}) if helper else None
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
        if isinstance(error, FileNotFoundError) and not path:
            return None
        cause = error.strerror if isinstance(error, OSError) else "it is malformed"
        raise ConfigError(f"cannot read Docker's {path or usual}: {cause}") from None
