"""The `oss` backend: a bucket of any S3 service."""

import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from datetime import timedelta
from typing import Any

import obstore
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from agentenv.config.storage import OssSettings
from agentenv.errors import ConfigError, NotFound, RepositoryAccessDenied, RepositoryUnreachable
from agentenv.storage.repository.aws import BucketAccess
from agentenv.storage.repository.objects import Entry

_PART = 8 << 20
_MAX_PARTS = 9000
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


def _summary(error: Exception) -> str:
    text = str(error).partition("\n\nDebug source")[0]
    message = re.findall(r"<(?:Code|Message)>([^<]*)", text)
    return ascii(": ".join(message) or " ".join(text.split())[:400])[1:-1]


class Bucket:
    """An `ObjectStore` in an S3 bucket."""

    def __init__(self, settings: OssSettings) -> None:
        self._settings = settings
        self._name = f"s3://{settings.bucket}/{settings.prefix.strip('/')}".rstrip("/")
        self._access = BucketAccess(settings)
        self._opened: S3Store | None = None

    async def _store(self) -> S3Store:
        """Return the client, which is made at its first use, when the bucket's region is known."""
        if not self._opened:
            options = await self._access.options()
            # Not every service takes it.
            options["disable_bulk_delete"] = True
            try:
                self._opened = self._opened or S3Store(
                    self._settings.bucket,
                    prefix=self._settings.prefix.strip("/") or None,
                    client_options=_CLIENT | {"allow_http": self._access.is_plain_http},
                    retry_config=_RETRY,
                    **options,
                )
            except (BaseError, ValueError) as error:
                raise ConfigError(f"backend.oss: {_summary(error)}") from None
        return self._opened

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
            if re.search(r"\b301 |redirect without LOCATION", str(error)):
                raise RepositoryAccessDenied(
                    f"the repository {self} is in another region; correct backend.oss.region, or"
                    " leave it out"
                ) from None
            is_denied = isinstance(error, PermissionDeniedError | UnauthenticatedError)
            if is_denied or re.search("40[0134] |no credentials from", str(error)):
                raise RepositoryAccessDenied(f"the repository {self} refuses: {message}") from None
            raise RepositoryUnreachable(f"the repository {self} failed: {message}") from None

    async def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Get a range of an object."""
        options: Any = {"range": (start, start + length)} if length else {}
        if start and not length:
            options = {"range": {"suffix": -start} if start < 0 else {"offset": start}}
        try:
            with self._translating(key):
                found = await obstore.get_async(await self._store(), key, options=options)
                return bytes(await found.bytes_async())
        except RepositoryUnreachable as error:
            if "InvalidRange" not in str(error):
                raise
        return b""

    async def exists(self, key: str) -> bool:
        """Return whether an object exists, by a HEAD request."""
        with contextlib.suppress(NotFound), self._translating(key):
            await obstore.head_async(await self._store(), key)
            return True
        return False

    async def write(self, key: str, content: bytes) -> None:
        """Put an object in one request."""

        async def put() -> None:
            with self._translating():
                await obstore.put_async(await self._store(), key, content, use_multipart=False)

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
            await obstore.put_async(
                await self._store(), key, pieces, chunk_size=part, max_concurrency=4
            )

    async def delete(self, key: str) -> None:
        """Delete an object, if it exists."""
        with contextlib.suppress(NotFound), self._translating(key):
            await obstore.delete_async(await self._store(), key)

    async def list(self, prefix: str, after: str = "") -> AsyncGenerator[Entry, None]:
        """Yield the objects under a prefix whose keys come after `after`, in order."""
        with self._translating():
            async for page in obstore.list(await self._store(), prefix, offset=after or None):
                for item in page:
                    modified = item["last_modified"].timestamp()
                    yield Entry(item["path"], item["size"], modified, item["e_tag"] or "")
