"""Tar archives that come from outside: compressed or not, read once, and within limits."""

import contextlib
import hashlib
import io
import posixpath
import queue
import tarfile
import threading
from collections.abc import Iterator
from typing import IO, Any, BinaryIO, Self, cast

import zstandard
from isal import igzip

from agentenv.errors import ImageError

_CHUNK_BYTES = 1 << 20
# No caller reads more at once, so a larger read is of a header that would be held in memory.
_MAX_READ_BYTES = 4 << 20
# tarfile follows a chain of extended headers by recursion.
_TAR_ERRORS = tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError


def _decompressed(file: BinaryIO) -> IO[bytes]:
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], igzip.open(file))  # type: ignore[no-untyped-call]
    # The second is a skippable frame of zstd.
    if magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return file


class Stream:
    """A file that is decompressed and hashed on a thread of its own, up to `limit` bytes."""

    def __init__(self, file: BinaryIO, limit: int) -> None:
        self._digest = hashlib.sha256()
        self._chunks: queue.Queue[bytes | ImageError] = queue.Queue(4)
        self._chunk = io.BytesIO()
        self._position = 0
        self._has_ended = self._is_abandoned = False
        self._thread = threading.Thread(target=self._produce, args=[file, limit], daemon=True)
        self._thread.start()

    def _produce(self, file: BinaryIO, limit: int) -> None:
        size = 0
        try:
            source = _decompressed(file)
            while not self._is_abandoned:
                chunk = source.read(_CHUNK_BYTES)
                if not chunk:
                    break
                size += len(chunk)
                if size > limit:
                    problem = f"it unpacks to more than {limit >> 20} MiB, the size of its disk"
                    self._chunks.put(ImageError(f"{problem} (machine.disk_size_mib)"))
                    return
                self._digest.update(chunk)
                self._chunks.put(chunk)
        except Exception as error:
            self._chunks.put(ImageError(f"it cannot be decompressed: {error}"))
        else:
            self._chunks.put(b"")

    def close(self) -> None:
        """Stop the thread."""
        self._is_abandoned = True
        while self._thread.is_alive():
            with contextlib.suppress(queue.Empty):
                self._chunks.get(timeout=0.001)

    def _take(self, size: int) -> bytes:
        data = self._chunk.read(size)
        while len(data) < size and not self._has_ended:
            chunk = self._chunks.get()
            if isinstance(chunk, ImageError):
                raise chunk
            self._chunk = io.BytesIO(chunk)
            self._has_ended = not chunk
            data += self._chunk.read(size - len(data))
        self._position += len(data)
        return data

    def read(self, size: int) -> bytes:
        """Read `size` bytes, or fewer at the end."""
        if not 0 <= size <= _MAX_READ_BYTES:
            raise ImageError(f"a tar header claims {size} bytes")
        return self._take(size)

    def tell(self) -> int:
        """Return the position in the uncompressed data."""
        return self._position

    def seek(self, position: int) -> None:
        """Skip forwards to a position."""
        if position < self._position:
            raise ImageError("a tar header points backwards")
        while self._position < position and self._take(
            min(_CHUNK_BYTES, position - self._position)
        ):
            continue

    def digest(self) -> str:
        """Read to the end, and return the digest of all the uncompressed data."""
        while self._take(_CHUNK_BYTES):
            continue
        return f"sha256:{self._digest.hexdigest()}"


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buffer: Any, encoding: str, errors: str) -> Self:
        """Refuse a damaged header, which tarfile would take for the end of the archive."""
        try:
            return super().frombuf(buffer, encoding, errors)
        except tarfile.HeaderError as error:
            if any(buffer):
                raise ImageError(f"it is no tar archive, or a damaged one: {error}") from None
            raise


def normal_path(name: str) -> str:
    """Return a member's name as an absolute path that cannot lead above the root."""
    return posixpath.normpath(f"/{name.lstrip('/')}")


def members(stream: Stream) -> Iterator[tarfile.TarInfo]:
    """Yield an archive's members. Read a member's content before asking for the next."""
    try:
        archive = tarfile.TarFile(
            fileobj=cast(IO[bytes], stream), tarinfo=_Member, encoding="utf-8"
        )
    except tarfile.ReadError as error:
        if stream.tell():
            raise ImageError(f"it is no tar archive: {error}") from None
        return
    except _TAR_ERRORS as error:
        raise ImageError(f"its archive is damaged: {error}") from error
    try:
        while member := archive.next():
            yield member
            archive.members.clear()  # type: ignore[attr-defined]
            stream.seek(archive.offset)
            if stream.tell() < archive.offset:
                # Some programs leave the last member unpadded.
                if stream.tell() >= member.offset_data + member.size:
                    return
                raise ImageError(f"its archive is cut short, in {member.name[:200]!r}")
    except _TAR_ERRORS as error:
        raise ImageError(f"its archive is damaged: {error}") from error


def content(stream: Stream, member: tarfile.TarInfo) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the data of each chunk of a member, without a sparse file's holes."""
    end = 0
    segments: Any = [(0, member.size)] if member.sparse is None else member.sparse
    for start, size in segments:
        if size and not end <= start <= member.size - size:
            raise ImageError(f"the map of the sparse file {member.name[:200]!r} is damaged")
        end = start + size if size else end
        for offset in range(start, start + size, _CHUNK_BYTES):
            wanted = min(_CHUNK_BYTES, end - offset)
            data = stream.read(wanted)
            if len(data) < wanted:
                raise ImageError(f"its archive is cut short, in {member.name[:200]!r}")
            yield offset, data
