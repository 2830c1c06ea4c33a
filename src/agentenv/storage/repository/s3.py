"""The `oss` backend: a bucket of any S3 service."""

import asyncio
import configparser
import contextlib
import json
import os
import re
import shlex
import subprocess
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

import obstore
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from agentenv.config import OssSettings
from agentenv.errors import ConfigError, NotFound, RepositoryAccessDenied, RepositoryUnreachable
from agentenv.storage.repository.objects import Entry

_PART = 8 << 20
_MAX_PARTS = 9000
_PROCESS_SECONDS = 60
_RETRIES_WHEN_DENIED = 2
# Few retries, since each caller that can afford to wait tries again itself.
_RETRY: Any = {
    "max_retries": 4,
    "retry_timeout": timedelta(seconds=10),
    "backoff": {
        "init_backoff": timedelta(seconds=0.05),
        "max_backoff": timedelta(seconds=1),
        "base": 2,
    },
}
_CLIENT: Any = {
    "connect_timeout": timedelta(seconds=5),
    "read_timeout": timedelta(seconds=30),
    "timeout": timedelta(seconds=300),
}


def _profile() -> dict[str, str]:
    """Read the current profile from the AWS command line's two files."""
    name = os.environ.get("AWS_PROFILE", "default")
    found = dict[str, str]()
    for variable, usual, section in (
        ("AWS_CONFIG_FILE", "config", name if name == "default" else f"profile {name}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials", name),
    ):
        parser = configparser.RawConfigParser(strict=False)
        path = os.path.expanduser(os.environ.get(variable, f"~/.aws/{usual}"))
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError) as error:
            raise ConfigError(f"cannot read {path}: {type(error).__name__}") from None
        found |= parser.items(section) if parser.has_section(section) else ()
    return found


def _run_process(command: str) -> dict[str, Any]:
    try:
        ran = subprocess.run(
            shlex.split(command), stdout=subprocess.PIPE, timeout=_PROCESS_SECONDS, check=True
        )
        output = json.loads(ran.stdout)
        expiry = output.get("Expiration")
        return {
            "access_key_id": output["AccessKeyId"],
            "secret_access_key": output["SecretAccessKey"],
            "token": output.get("SessionToken"),
            "expires_at": datetime.fromisoformat(expiry) if expiry else None,
        }
    except (OSError, subprocess.SubprocessError, ValueError, KeyError, AttributeError) as error:
        raise RepositoryAccessDenied(f"credential_process failed: {error!r}") from None


def _credentials(settings: OssSettings, profile: dict[str, str]) -> dict[str, Any]:
    """Return obstore's options for credentials. With none, it searches the environment itself."""
    keys = settings.access_key_id, settings.access_key_secret, settings.security_token
    command = settings.credential_process
    if not (keys[0] or command or "AWS_ACCESS_KEY_ID" in os.environ):
        command = profile.get("credential_process")
        keys = (
            profile.get("aws_access_key_id"),
            profile.get("aws_secret_access_key"),
            profile.get("aws_session_token"),
        )

    async def provide() -> dict[str, Any]:
        if command and not keys[0]:
            return await asyncio.to_thread(_run_process, command)
        names = "access_key_id", "secret_access_key", "token", "expires_at"
        return dict(zip(names, (*keys, None), strict=True))

    if keys[0] and not keys[2] and not {"AWS_SESSION_TOKEN", "AWS_TOKEN"} & os.environ.keys():
        return {"access_key_id": keys[0], "secret_access_key": keys[1]}
    return {"credential_provider": provide} if keys[0] or command else {}


def _summary(error: Exception) -> str:
    text = str(error).partition("\n\nDebug source")[0]
    message = re.findall(r"<(?:Code|Message)>([^<]*)", text)
    return ascii(": ".join(message) or " ".join(text.split())[:400])[1:-1]


class Bucket:
    """An `ObjectStore` in an S3 bucket."""

    def __init__(self, settings: OssSettings) -> None:
        profile = _profile()
        prefix = settings.prefix.strip("/")
        self._name = f"s3://{settings.bucket}/{prefix}".rstrip("/")
        # Not every service takes obstore's bulk delete.
        options: dict[str, Any] = _credentials(settings, profile) | {"disable_bulk_delete": True}
        endpoint = settings.endpoint or os.environ.get("AWS_ENDPOINT_URL", "")
        url = urlsplit(endpoint)
        is_hosted = not endpoint or (url.hostname or "").endswith(".aliyuncs.com")
        if settings.addressing_style != "auto":
            is_hosted = settings.addressing_style == "virtual"
        if endpoint:
            host = f"{settings.bucket}.{url.netloc}" if is_hosted else url.netloc
            options["endpoint"] = url._replace(netloc=host).geturl().rstrip("/")
        if region := settings.region or os.environ.get("AWS_REGION") or profile.get("region"):
            options["region"] = region
        try:
            self._store = S3Store(
                settings.bucket,
                prefix=prefix or None,
                virtual_hosted_style_request=is_hosted,
                client_options=_CLIENT | {"allow_http": url.scheme == "http"},
                retry_config=_RETRY,
                **options,
            )
        except (BaseError, ValueError) as error:
            raise ConfigError(f"backend.oss: {_summary(error)}") from None

    def __str__(self) -> str:
        return self._name

    @contextlib.contextmanager
    def _translating(self, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            message = _summary(error)
            if isinstance(error, FileNotFoundError) and key and "NoSuchBucket" not in message:
                raise NotFound(f"the repository has no {key}") from None
            is_denied = isinstance(error, PermissionDeniedError | UnauthenticatedError)
            if is_denied or re.search("40[0134] |credential_process", str(error)):
                raise RepositoryAccessDenied(f"the repository {self} refuses: {message}") from None
            raise RepositoryUnreachable(f"the repository {self} failed: {message}") from None

    async def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Get a range of an object."""
        options: Any = {"range": (start, start + length)} if length else {}
        if start and not length:
            options = {"range": {"suffix": -start} if start < 0 else {"offset": start}}
        try:
            with self._translating(key):
                found = await obstore.get_async(self._store, key, options=options)
                return bytes(await found.bytes_async())
        except RepositoryUnreachable as error:
            if "InvalidRange" not in str(error):
                raise
        return b""

    async def exists(self, key: str) -> bool:
        """Return whether an object exists, by a HEAD request."""
        with contextlib.suppress(NotFound), self._translating(key):
            await obstore.head_async(self._store, key)
            return True
        return False

    async def write(self, key: str, content: bytes) -> None:
        """Put an object in one request."""

        async def put() -> None:
            with self._translating():
                await obstore.put_async(self._store, key, content, use_multipart=False)

        # MinIO can deny a write while it removes the directory that a deleted neighbour has left.
        for _ in range(_RETRIES_WHEN_DENIED):
            with contextlib.suppress(RepositoryAccessDenied):
                await put()
                return
        await put()

    async def upload(self, key: str, pieces: AsyncIterator[bytes], max_bytes: int) -> None:
        """Put an object, in several parts if it is large."""
        if max_bytes <= _PART:
            await self.write(key, b"".join([piece async for piece in pieces]))
            return
        part = max(_PART, max_bytes // _MAX_PARTS)
        with self._translating():
            await obstore.put_async(self._store, key, pieces, chunk_size=part, max_concurrency=4)

    async def delete(self, key: str) -> None:
        """Delete an object, if it exists."""
        with contextlib.suppress(NotFound), self._translating(key):
            await obstore.delete_async(self._store, key)

    async def list(self, prefix: str, after: str = "") -> AsyncGenerator[Entry, None]:
        """Yield the objects under a prefix whose keys come after `after`, in order."""
        with self._translating():
            async for page in obstore.list(self._store, prefix, offset=after or None):
                for item in page:
                    modified = item["last_modified"].timestamp()
                    yield Entry(item["path"], item["size"], modified, item["e_tag"] or "")
