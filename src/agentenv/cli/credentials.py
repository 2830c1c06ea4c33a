"""Finds the server's URL and the API key: in E2B's variables, or in AgentENV's file."""

import json
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from agentenv.client import Client, Credentials
from agentenv.errors import ConfigError


def credentials_path() -> Path:
    """Return the file in which `aenv auth` saves credentials."""
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support/aenv/credentials"
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "aenv/credentials")


def checked(url: str, key: str, source: str) -> Credentials:
    """Return credentials with a valid URL and key, or raise an error that names their source."""
    url = url.strip().rstrip("/")
    key = key.strip()
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not (is_url and url.isascii() and url.isprintable() and " " not in url):
        raise ConfigError(f"{source}: {url!r} is not a URL such as http://localhost:8000")
    if not (key and key.isascii() and key.isprintable()):
        raise ConfigError(f"{source}: the API key is empty, or is not plain ASCII")
    return Credentials(url, key, source)


def _saved() -> Credentials | None:
    import tomllib

    path = credentials_path()
    try:
        fields = tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid TOML ({error}); run `aenv auth`") from None
    url, key = fields.get("url"), fields.get("api_key")
    if not (isinstance(url, str) and isinstance(key, str)):
        raise ConfigError(f"{path} needs url and api_key; run `aenv auth`")
    return checked(url, key, str(path))


def load() -> Credentials:
    """Find the credentials. A key never goes to another source's URL: either could be E2B's own."""
    url, key = os.environ.get("E2B_API_URL", "").strip(), os.environ.get("E2B_API_KEY")
    if url and key:
        return checked(url, key, "E2B_API_URL and E2B_API_KEY")
    saved = _saved()
    if saved and url.rstrip("/") in ("", saved.url):
        return saved
    if saved:
        raise ConfigError(
            "E2B_API_URL is not the URL from `aenv auth`; unset it, or set E2B_API_KEY"
        )
    raise ConfigError("run `aenv auth`, or set E2B_API_URL and E2B_API_KEY as `aenv serve` prints")


def open_client() -> Client:
    """Return a client of the server that the user has chosen."""
    return Client(load())


def save(credentials: Credentials) -> None:
    """Replace the saved credentials, in a file that only this user can read."""
    import tempfile

    path = credentials_path().resolve()
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        partial = Path(directory, path.name)
        partial.touch(0o600)
        url, key = json.dumps(credentials.url), json.dumps(credentials.key)
        partial.write_text(f"url = {url}\napi_key = {key}\n")
        partial.replace(path)
