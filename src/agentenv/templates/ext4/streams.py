"""Tar archives that come from outside: compressed or not, read once, and within limits."""

import contextlib
import hashlib
import io
import queue
import tarfile
import threading
from collections.abc import Iterator
from typing import IO, Any, BinaryIO, Self, cast

import zstandard
from isal import igzip

from agentenv.errors import ImageError

_PIECE = 1 << 20
# No caller reads more at once, so a larger read is of a header that would be held in memory.
_LARGEST_READ = 4 << 20
# tarfile follows a chain of extended headers by recursion.
_DAMAGE = tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError


def _decompressed(file: BinaryIO) -> IO[bytes]:
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], igzip.open(file))  # type: ignore[no-untyped-call]
    # Or a frame that is to be skipped.
    if magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return file


class Stream:
    """Decompresses and hashes on a thread of its own. It seeks only forwards."""

    def __init__(self, file: BinaryIO, limit: int) -> None:
        self._digest = hashlib.sha256()
        self._pieces: queue.Queue[bytes | ImageError] = queue.Queue(4)
        self._piece = io.BytesIO()
        self._position = 0
        self._has_ended = self._is_abandoned = False
        self._thread = threading.Thread(target=self._produce, args=[file, limit], daemon=True)
        self._thread.start()

    def _produce(self, file: BinaryIO, limit: int) -> None:
        size = 0
        try:
            source = _decompressed(file)
            while not self._is_abandoned and (piece := source.read(_PIECE)):
                if (size := size + len(piece)) > limit:
                    problem = f"it unpacks to more than {limit >> 20} MiB, the size of its disk"
                    return self._pieces.put(ImageError(f"{problem} (machine.disk_size_mib)"))
                self._digest.update(piece)
                self._pieces.put(piece)
        except Exception as error:
            return self._pieces.put(ImageError(f"it cannot be decompressed: {error}"))
        return self._pieces.put(b"")

    def close(self) -> None:
        self._is_abandoned = True
        while self._thread.is_alive():
            with contextlib.suppress(queue.Empty):
                self._pieces.get(timeout=0.001)

    def _take(self, size: int) -> bytes:
        data = self._piece.read(size)
        while len(data) < size and not self._has_ended:
            if isinstance(piece := self._pieces.get(), ImageError):
                raise piece
            self._piece, self._has_ended = io.BytesIO(piece), not piece
            data += self._piece.read(size - len(data))
        self._position += len(data)
        return data

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_READ:
            raise ImageError(f"a tar header claims {size} bytes")
        return self._take(size)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ImageError("a tar header points backwards")
        while self._position < position and self._take(min(_PIECE, position - self._position)):
            continue

    def digest(self) -> str:
        """Of all of it, uncompressed."""
        while self._take(_PIECE):
            continue
        return f"sha256:{self._digest.hexdigest()}"


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buffer: Any, encoding: str, errors: str) -> Self:
        """tarfile would take a damaged header for the end of the archive."""
        try:
            return super().frombuf(buffer, encoding, errors)
        except tarfile.HeaderError as error:
            if any(buffer):
                raise ImageError(f"it is no tar archive, or a damaged one: {error}") from None
            raise


def members(stream: Stream) -> Iterator[tarfile.TarInfo]:
    """The caller reads a member's content before it asks for the next."""
    try:
        archive = tarfile.TarFile(
            fileobj=cast(IO[bytes], stream), tarinfo=_Member, encoding="utf-8"
        )
    except tarfile.ReadError as error:
        if stream.tell():
            raise ImageError(f"it is no tar archive: {error}") from None
        return
    except _DAMAGE as error:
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
    except _DAMAGE as error:
        raise ImageError(f"its archive is damaged: {error}") from error


def content(stream: Stream, member: tarfile.TarInfo) -> Iterator[tuple[int, bytes]]:
    """The offset and the data of each piece. A sparse file's holes are left out."""
    end = 0
    segments: Any = [(0, member.size)] if member.sparse is None else member.sparse
    for start, size in segments:
        if size and not end <= start <= member.size - size:
            raise ImageError(f"the map of the sparse file {member.name[:200]!r} is damaged")
        end = start + size if size else end
        for offset in range(start, start + size, _PIECE):
            wanted = min(_PIECE, end - offset)
            if len(data := stream.read(wanted)) < wanted:
                raise ImageError(f"its archive is cut short, in {member.name[:200]!r}")
            yield offset, data
