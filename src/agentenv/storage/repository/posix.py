"""The `posix_fs` backend: a directory, which may be on a shared file system."""

import asyncio
import contextlib
import errno
import functools
import itertools
import os
import secrets
import shutil
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, TypeVar

from agentenv import failpoints
from agentenv.errors import NotFound, RepositoryUnreachable
from agentenv.host import durable
from agentenv.storage.repository.documents import COLLECTIONS
from agentenv.storage.repository.objects import Entry

T = TypeVar("T")

PARTIAL = "partial/"

_PAGE = 1000
_ATTEMPTS = 100
_SMALL_BYTES = 1024
# Twice the reserve that guests cannot use, so that publishing never freezes them.
_MIN_FREE_BYTES = 4 << 30
# Not the shared threads: a file server that hangs would take them all.
_threads = ThreadPoolExecutor(32, "repository")


class Directory:
    """An `ObjectStore` that keeps each object in a file."""

    def __init__(self, root: Path, ballast: durable.Ballast | None = None) -> None:
        self._root = root
        self._ballast = ballast

    def __str__(self) -> str:
        return str(self._root)

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(_threads.submit(work))
        except OSError as error:
            raise RepositoryUnreachable(f"the repository {self} failed: {error}") from error

    def _check_is_mounted(self) -> None:
        """Raise if the file system is unmounted, which must not pass for an empty repository."""
        (self._root / PARTIAL).stat()

    async def read(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        """Read a range of an object's file."""

        def read_file() -> bytes:
            try:
                with open(self._root / key, "rb") as file:
                    file.seek(start if start >= 0 else max(0, file.seek(0, os.SEEK_END) + start))
                    return file.read(length)
            except FileNotFoundError:
                self._check_is_mounted()
                raise NotFound(f"the repository has no {key}") from None

        return await self._run(read_file)

    async def exists(self, key: str) -> bool:
        """Return whether an object's file exists."""
        with contextlib.suppress(NotFound):
            await self.read(key, 0, 0)
            return True
        return False

    async def open(self, *, create: bool) -> bool:
        """Return whether the repository exists, after creating it if asked to."""

        def open_root() -> bool:
            if create:
                self._root.mkdir(0o700, parents=True, exist_ok=True)
                (self._root / PARTIAL).mkdir(exist_ok=True)
                durable.sync(self._root.parent)
            return (self._root / PARTIAL).exists()

        return await self._run(open_root)

    @contextlib.contextmanager
    def _draft(self) -> Iterator[BinaryIO]:
        path = self._root / PARTIAL / secrets.token_hex(16)
        try:
            with open(path, "xb") as file:
                yield file
        finally:
            path.unlink(missing_ok=True)

    def _commit(self, draft: BinaryIO, key: str) -> None:
        draft.flush()
        durable.sync_gently(Path(draft.name))
        for left in reversed(range(_ATTEMPTS)):
            try:
                (self._root / key).parent.mkdir(parents=True, exist_ok=True)
                os.replace(draft.name, self._root / key)
                break
            except (FileNotFoundError, FileExistsError):
                # A `delete` may have taken the directory while it was empty.
                if not left:
                    raise
        for directory in Path(key).parents:
            with contextlib.suppress(FileNotFoundError):
                durable.sync(self._root / directory)

    async def write(self, key: str, content: bytes) -> None:
        """Write a file under `partial/`, sync it, and rename it into place."""

        # Deleting takes a write too: a small record, or a collection's notice.
        may_free_room = len(content) < _SMALL_BYTES or key.startswith(COLLECTIONS)
        ballast = self._ballast if may_free_room else None

        def write_file() -> None:
            while True:
                try:
                    with self._draft() as draft:
                        draft.write(content)
                        return self._commit(draft, key)
                except OSError as error:
                    is_full = error.errno == errno.ENOSPC
                    if not (is_full and ballast and ballast.release_some(self._root)):
                        raise

        with failpoints.step(f"repository.write.{key.partition('/')[0]}"):
            await self._run(write_file)

    async def upload(self, key: str, pieces: AsyncIterator[bytes], max_bytes: int) -> None:
        """Write a large file as `write` does, unless that would nearly fill the disk."""
        # It may be the disk that guests write to.
        with failpoints.step(f"repository.upload.{key.partition('/')[0]}"):
            disk = await self._run(lambda: shutil.disk_usage(self._root))
            if disk.free < max_bytes + min(_MIN_FREE_BYTES, disk.total // 6):
                raise RepositoryUnreachable(f"the repository {self} has too little room for {key}")
            stack = contextlib.ExitStack()
            try:
                draft = await self._run(lambda: stack.enter_context(self._draft()))
                async for piece in pieces:
                    await self._run(functools.partial(draft.write, piece))
                await self._run(lambda: self._commit(draft, key))
            finally:
                await self._run(stack.close)

    async def delete(self, key: str) -> None:
        """Delete an object's file, and the directories that this leaves empty."""

        def delete_file() -> None:
            self._check_is_mounted()
            (self._root / key).unlink(missing_ok=True)
            for directory in Path(key).parents:
                try:
                    if len(directory.parts) < 2:
                        durable.sync(self._root / directory)
                        break
                    (self._root / directory).rmdir()
                except FileNotFoundError:
                    continue
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
                    with contextlib.suppress(FileNotFoundError):
                        durable.sync(self._root / directory)
                    break

        with failpoints.step(f"repository.delete.{key.partition('/')[0]}"):
            await self._run(delete_file)

    def _walk(self, prefix: str, after: str) -> Iterator[Entry]:
        try:
            with os.scandir(self._root / prefix) as files:
                keys = sorted(prefix + file.name + ("/" if file.is_dir() else "") for file in files)
        except FileNotFoundError:
            self._check_is_mounted()
            return
        for key in keys:
            if key.endswith("/"):
                if key > after or after.startswith(key):
                    yield from self._walk(key, after)
            elif key > after:
                with contextlib.suppress(FileNotFoundError):
                    status = (self._root / key).stat()
                    etag = f"{status.st_ino}-{status.st_mtime_ns}"
                    yield Entry(key, status.st_size, status.st_mtime, etag)

    async def list(self, prefix: str, after: str = "") -> AsyncGenerator[Entry, None]:
        """Yield the files under a prefix whose keys come after `after`, in order."""
        entries = self._walk(prefix, after)
        page = None
        while page is None or len(page) == _PAGE:
            page = await self._run(lambda: tuple(itertools.islice(entries, _PAGE)))
            for entry in page:
                yield entry
