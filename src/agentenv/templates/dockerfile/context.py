"""Packs what one COPY or ADD takes. Each source has a numbered place in the archive."""

import contextlib
import fnmatch
import hashlib
import http.client
import json
import lzma
import os
import posixpath
import re
import tarfile
import tempfile
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from e2b_dockerfile_utils import PatternMatcher

from agentenv.errors import BuildError
from agentenv.templates.dockerfile.stages import Files, is_url

_WILDCARD = re.compile(r"[*?\[]")
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_URL_SECONDS = 60
_CHUNK_BYTES = 256 * 1024
_DAMAGE = tarfile.TarError, EOFError, zlib.error, lzma.LZMAError

# Given a title and a total, it opens a display of progress, and yields what advances that.
Progress = Callable[[str, int | None], contextlib.AbstractContextManager[Callable[[int], None]]]


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise BuildError(f"{path} is not UTF-8 text; save it as that") from None


class Context:
    """The directory that COPY and ADD read, less what .dockerignore excludes."""

    def __init__(self, root: Path, dockerfile: Path) -> None:
        self._root = root.resolve()
        lists = dockerfile.with_name(f"{dockerfile.name}.dockerignore"), root / ".dockerignore"
        found = next(filter(Path.is_file, lists), None)
        try:
            self._ignored = PatternMatcher(read_text(found).splitlines() if found else [])
        except ValueError as error:
            raise BuildError(f"{found}: {error}") from None

    def tree(self, path: Path) -> list[Path]:
        """List a path and all below it that is not ignored, parents first."""
        name = path.relative_to(self._root).as_posix()
        is_ignored = name != "." and self._ignored.matches(name)
        is_directory = path.is_dir() and not path.is_symlink()
        if path.is_socket() or (is_ignored and not self._ignored.may_match_under(name)):
            return []
        children = sorted(path.iterdir()) if is_directory else []
        below = [found for child in children for found in self.tree(child)]
        return [path, *below] if below or not is_ignored else []

    def _resolve(self, path: Path) -> Path:
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._root):
            raise BuildError(f"{path} is a link out of the context; copy it in, or use --context")
        return real

    def matches(self, source: str) -> Iterator[tuple[str, list[Path]]]:
        """Yield the name and tree of each match. As in Docker, nothing is above the root."""
        found = [self._root]
        for part in filter(None, posixpath.normpath(f"/{source}").split("/")):
            pattern = part.replace("[^", "[!")
            found = [
                parent / name
                for parent in filter(Path.is_dir, map(self._resolve, found))
                for name in (sorted(os.listdir(parent)) if _WILDCARD.search(part) else [part])
                if fnmatch.fnmatchcase(name, pattern) and os.path.lexists(parent / name)
            ]
        is_found = False
        for path in found:
            if path.is_symlink() and not self.tree(path):
                continue
            real = self._resolve(path)
            if tree := real.exists() and self.tree(real):
                is_found = True
                yield path.name, tree
        if not is_found and not _WILDCARD.search(source):
            why = "is excluded by .dockerignore" if found else f"is not in {self._root}"
            raise BuildError(f"{source!r} {why}")


def _file_name(url: str) -> str:
    name = posixpath.basename(unquote(urlsplit(url).path).rstrip("/"))
    return "__unnamed__" if name in ("", ".", "..") else name


class _HashingReader:
    def __init__(self, file: IO[bytes], digest: "hashlib._Hash") -> None:
        self._file = file
        self._digest = digest

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._digest.update(data)
        return data


class _Packer:
    """An archive and its hash. As in Docker, times are copied but do not count as a change."""

    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive = archive
        self.digest = hashlib.sha256()
        self.count = 0

    def _put(self, member: tarfile.TarInfo, content: IO[bytes] | None = None) -> None:
        if member.isdev():
            raise BuildError(
                f"{member.name.partition('/')[2]!r} is a device or a pipe; leave it out"
            )
        member.uname = member.gname = ""
        facts = member.name, member.type.decode(), member.mode, member.uid, member.gid
        self.digest.update(json.dumps([*facts, member.linkname, member.size]).encode())
        hashing: Any = content and _HashingReader(content, self.digest)
        self._archive.addfile(member, hashing)

    def _next_place(self, name: str) -> str:
        self.count += 1
        return f"{self.count}/{name}"

    def add_tree(self, name: str, tree: list[Path]) -> None:
        # The server copies a directory's content, so its name must not count as a change.
        place = self._next_place("content" if tree[0].is_dir() else name)
        for path in tree:
            inside = posixpath.normpath(f"{place}/{path.relative_to(tree[0])}")
            member = self._archive.gettarinfo(path, inside)
            member.uid = member.gid = 0
            member.mode &= 0o7777
            with path.open("rb") if member.isreg() else contextlib.nullcontext() as file:
                self._put(member, file)

    def add_archive(self, path: Path) -> bool:
        """Add the members of a tar file, or return False if the file is not one."""
        with path.open("rb") as file:
            if file.read(len(_ZSTANDARD)) == _ZSTANDARD and ".t" in path.name:
                raise BuildError(f"ADD cannot unpack zstd; compress {path.name} with gzip or xz")
        with contextlib.ExitStack() as stack:
            try:
                inner = stack.enter_context(tarfile.open(path))
                if not inner.next():
                    return False
            except _DAMAGE:
                return False
            top = tarfile.TarInfo(self._next_place("content"))
            top.type, top.mode = tarfile.DIRTYPE, 0o755
            self._put(top)
            try:
                for member in inner:
                    self._add_member(inner, member, top.name)
            except (*_DAMAGE, OSError) as error:
                raise BuildError(f"cannot unpack {path.name}: {error}") from None
        return True

    def _add_member(self, inner: tarfile.TarFile, member: tarfile.TarInfo, top: str) -> None:
        def inside(name: str) -> str:
            return top + posixpath.normpath(f"/{name.lstrip('/')}")

        copy = tarfile.TarInfo(inside(member.name))
        if copy.name == f"{top}/":
            return
        copy.type = tarfile.REGTYPE if member.isreg() else member.type
        copy.size = member.size if member.isreg() else 0
        copy.linkname = inside(member.linkname) if member.islnk() else member.linkname
        copy.mode, copy.mtime = member.mode, member.mtime
        copy.uid, copy.gid = member.uid, member.gid
        self._put(copy, inner.extractfile(member) if member.isreg() else None)

    def add_url(self, url: str, checksum: str | None, progress: Progress) -> None:
        with tempfile.TemporaryFile() as file:
            try:
                name = _file_name(url)
                with (
                    urllib.request.urlopen(url, timeout=_URL_SECONDS) as response,
                    progress(f"Fetching {name}", response.length) as advance,
                ):
                    while chunk := response.read(_CHUNK_BYTES):
                        advance(file.write(chunk))
                    if response.length:
                        raise EOFError("it is cut short")
            except (OSError, ValueError, EOFError, http.client.HTTPException) as error:
                raise BuildError(f"cannot fetch {url}: {error}") from None
            member = tarfile.TarInfo(self._next_place(name))
            member.mode, member.size = 0o600, file.tell()
            file.seek(0)
            digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
            if checksum not in (None, digest):
                raise BuildError(f"{url} has the checksum {digest}, and not {checksum}")
            file.seek(0)
            self._put(member, file)


def pack(context: Context, files: Files, target: Path, progress: Progress) -> str | None:
    """Write a step's archive and return its key, or None if it has only unmatched wildcards."""
    with tarfile.open(target, "w") as archive:
        packer = _Packer(archive)
        for source in files.sources:
            if is_url(source):
                packer.add_url(source, files.checksum, progress)
                continue
            for name, tree in context.matches(source):
                if not (files.is_add and tree[0].is_file() and packer.add_archive(tree[0])):
                    packer.add_tree(name, tree)
    return packer.digest.hexdigest() if packer.count else None
