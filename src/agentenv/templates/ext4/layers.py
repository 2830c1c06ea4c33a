"""Applies an OCI layer to a file system, and writes a file system's whole tree as one.

Every path is looked up inside the image, so none can lead out of it.
"""

import os
import posixpath
import stat
import tarfile
from collections.abc import Iterable, Iterator
from decimal import Decimal

from agentenv.errors import ImageError
from agentenv.templates.ext4 import streams
from agentenv.templates.ext4.reading import BLOCK, ROOT, Inode, Reader
from agentenv.templates.ext4.streams import Stream
from agentenv.templates.ext4.writing import Writer

_XATTR = "SCHILY.xattr."
_KINDS = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}

_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"
_KEPT_XATTRS = ("user.", "trusted.", "security.", "system.posix_acl_")
_DROPPED_XATTRS = ("security.selinux", "trusted.overlay.")
_MAX_LINKS_FOLLOWED = 255
_MAX_FILE_BYTES = (1 << 44) - BLOCK
_TYPES = {kind: letter for letter, kind in _KINDS.items()} | {stat.S_IFREG: tarfile.REGTYPE}
# What envd adds at the first boot, which is no part of the image.
_OWN_FILE, _OWN_XATTR = b"./etc/profile.d/00-aenv.sh", b"trusted.aenv.booted"


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _split(name: str) -> tuple[bytes, bytes]:
    return posixpath.split(_bytes(streams.normal_path(name)))


def _xattrs(member: tarfile.TarInfo) -> dict[bytes, bytes]:
    kept = {}
    for key, value in member.pax_headers.items():
        name = key.removeprefix(_XATTR)
        if name != key and name.startswith(_KEPT_XATTRS) and not name.startswith(_DROPPED_XATTRS):
            kept[_bytes(name)] = _bytes(value)
    return kept


def _in_blocks(pieces: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    """Join chunks that share a block, and leave out those that are all zeros."""
    start, held = 0, b""
    for offset, data in pieces:
        first = offset - offset % BLOCK
        if first >= start + len(held):
            whole, lead = held, b""
        else:
            whole, lead = held[: first - start], held[first - start :]
        if whole != bytes(len(whole)):
            yield start, whole
        start, held = first, lead.ljust(offset - first, b"\0") + data
    if held != bytes(len(held)):
        yield start, held


class _Layer:
    """The state of one layer while it is applied."""

    def __init__(self, files: Writer) -> None:
        self._files = files
        # The directory and name of what this layer has written. Its own whiteouts spare those.
        self._own: set[tuple[int, bytes]] = set()
        self._last_directory: tuple[bytes, int] | None = None

    def _directory(self, path: bytes, *, make: bool) -> int | None:
        """Look up a directory, following symbolic links as the guest will."""
        if make and self._last_directory and self._last_directory[0] == path:
            return self._last_directory[1]
        trail = [ROOT]
        left = path.split(b"/")[::-1]
        followed = 0
        while left:
            name = left.pop()
            if name == b".." and len(trail) > 1:
                trail.pop()
            if name in (b"", b".", b".."):
                continue
            number = self._files.entries(trail[-1]).get(name)
            if number is None and make:
                number = self._files.create(trail[-1], name, Inode.new(stat.S_IFDIR | 0o755))
            if number is None:
                return None
            inode = self._files.inode(number)
            if stat.S_ISLNK(inode.mode):
                followed += 1
                if followed > _MAX_LINKS_FOLLOWED:
                    raise ImageError("its path has a loop of symbolic links")
                target = self._files.link_target(number, inode)
                left += target.split(b"/")[::-1]
                if target.startswith(b"/"):
                    trail = [ROOT]
            elif stat.S_ISDIR(inode.mode):
                if make:
                    self._own.add((trail[-1], name))
                trail.append(number)
            elif make:
                raise ImageError("its path goes through a file")
            else:
                return None
        if make:
            self._last_directory = path, trail[-1]
        return trail[-1]

    def _remove(self, parent: int, name: bytes) -> None:
        self._last_directory = None
        self._files.remove(parent, name)

    def _hide(self, directory: int, names: Iterable[bytes]) -> None:
        """Apply a whiteout, which removes only what lower layers have written."""
        pending = [(directory, name) for name in names]
        while pending:
            parent, name = pending.pop()
            number = self._files.entries(parent).get(name)
            if number and (parent, name) not in self._own:
                self._remove(parent, name)
            elif number and stat.S_ISDIR(self._files.inode(number).mode):
                pending += [(number, child) for child in self._files.entries(number)]

    def add(self, member: tarfile.TarInfo, stream: Stream) -> None:
        """Apply one member of the archive."""
        if "\0" in member.name + member.linkname:
            raise ImageError("a path holds a NUL")
        path, name = _split(member.name)
        if name.startswith(_WHITEOUT):
            if directory := self._directory(path, make=name == _OPAQUE):
                everything = self._files.entries(directory)
                self._hide(directory, everything if name == _OPAQUE else [name[len(_WHITEOUT) :]])
            return
        parent = self._directory(path, make=True)
        assert parent
        self._own.add((parent, name))
        number = self._files.entries(parent).get(name) if name else ROOT
        inode = self._files.inode(number) if number and member.isdir() else None
        if number and inode and stat.S_ISDIR(inode.mode):
            self._describe(inode, member)
            self._files.save(number, inode)
            self._files.set_xattrs(number, inode, _xattrs(member))
        elif not name:
            raise ImageError("the root must be a directory")
        elif member.islnk():
            self._link(parent, name, member.linkname)
        else:
            if number:
                self._remove(parent, name)
            self._create(parent, name, member, stream)

    def _link(self, parent: int, name: bytes, target: str) -> None:
        path, old_name = _split(target)
        directory = self._directory(path, make=False)
        number = self._files.entries(directory).get(old_name) if directory else None
        if number and number == self._files.entries(parent).get(name):
            return
        if name in self._files.entries(parent):
            self._remove(parent, name)
        inode = self._files.inode(number) if number else None
        if not number or not inode or not inode.links or stat.S_ISDIR(inode.mode):
            raise ImageError(f"it is a hard link to {target[:200]!r}, which is no file")
        self._files.link(parent, name, number, inode)

    @staticmethod
    def _describe(inode: Inode, member: tarfile.TarInfo) -> None:
        if not (0 <= member.uid < 1 << 32 and 0 <= member.gid < 1 << 32):
            raise ImageError("its owner is out of range")
        inode.mode = stat.S_IFMT(inode.mode) | (0o777 if member.issym() else member.mode & 0o7777)
        inode.set_owner(member.uid, member.gid)
        # A float would lose the last digits.
        exact = member.pax_headers.get("mtime")
        inode.set_times(int((Decimal(exact) if exact else member.mtime) * 10**9))

    def _create(self, parent: int, name: bytes, member: tarfile.TarInfo, stream: Stream) -> None:
        if not member.isreg() and member.type not in _KINDS:
            raise ImageError(f"its type {member.type!r} is unknown")
        inode = Inode.new(_KINDS.get(member.type, stat.S_IFREG))
        self._describe(inode, member)
        if member.ischr() or member.isblk():
            inode.set_device(member.devmajor, member.devminor)
        if member.isreg():
            if not 0 <= member.size <= _MAX_FILE_BYTES:
                raise ImageError("it is larger than ext4 allows")
            inode.set_size(member.size)
        number = self._files.create(parent, name, inode, _bytes(member.linkname))
        if member.isreg() and member.size:
            self._files.fill(number, inode, _in_blocks(streams.content(stream, member)))
        if xattrs := _xattrs(member):
            self._files.set_xattrs(number, inode, xattrs)


def unpack(stream: Stream, files: Writer) -> None:
    """Apply a layer's archive to a file system."""
    layer = _Layer(files)
    for member in streams.members(stream):
        try:
            layer.add(member, stream)
        except (ImageError, ArithmeticError, ValueError) as error:
            raise ImageError(f"at {member.name[:200]!r}: {error}") from error


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _describe(files: Reader, path: bytes, number: int, inode: Inode) -> tarfile.TarInfo:
    member = tarfile.TarInfo(_text(path))
    member.type, member.mode = _TYPES[stat.S_IFMT(inode.mode)], stat.S_IMODE(inode.mode)
    member.uid, member.gid = inode.owner
    member.mtime, rest = divmod(inode.modified_ns, 10**9)
    xattrs = files.xattrs(number, inode).items()
    headers = {_XATTR + _text(name): _text(value) for name, value in xattrs if name != _OWN_XATTR}
    member.pax_headers = headers | ({"mtime": f"{member.mtime}.{rest:09}"} if rest else {})
    if member.isreg():
        member.size = inode.size
    elif member.issym():
        member.linkname = _text(files.link_target(number, inode))
    elif member.ischr() or member.isblk():
        member.devmajor, member.devminor = os.major(inode.device), os.minor(inode.device)
    return member


def pack(files: Reader, top: int = ROOT, *, is_layer: bool = True) -> Iterator[bytes]:
    """Yield a tar archive of the inode `top`, as ".", without sockets or what envd has added."""
    # The first path of each directory, and of each file that has several.
    seen: dict[int, str] = {}
    left = [(b".", top)]
    while left:
        path, number = left.pop()
        inode = files.inode(number)
        if stat.S_ISSOCK(inode.mode) or path == _OWN_FILE:
            continue
        member = _describe(files, path, number, inode)
        if is_layer and os.path.basename(path).startswith(b".wh."):
            raise ImageError(f"{member.name!r} would be read as a deletion; rename it")
        if member.isdir():
            if number in seen:
                raise ImageError(f"the file system is damaged: {member.name!r} holds itself")
            children = sorted(files.entries(number).items(), reverse=True)
            left += [(path + b"/" + name, child) for name, child in children]
        elif number in seen:
            member.type, member.linkname, member.size = tarfile.LNKTYPE, seen[number], 0
        if inode.links > 1 or member.isdir():
            seen.setdefault(number, member.name)
        yield member.tobuf(tarfile.PAX_FORMAT, "utf-8")
        if member.size:
            yield from files.content(number, member.size)
            yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
