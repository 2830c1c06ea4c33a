"""Reads an ext4 file system by inode number, with libext2fs on top of a Python object."""

import contextlib
import ctypes
import os
import stat
import struct
from collections.abc import Callable, Iterator, Sequence
from ctypes import (
    CFUNCTYPE,
    byref,
    c_char_p,
    c_int,
    c_int32,
    c_long,
    c_size_t,
    c_uint,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol

from agentenv.errors import HostError, ImageError

BLOCK = 4096
ROOT = 2
IS_INDEXED, HAS_EXTENTS = 0x1000, 0x80000
EXTENTS_IN_INODE = 4
MAX_INLINE_LINK_BYTES = 59

_EXTENTS_MAGIC = 0xF30A

# Its first block in the file, its first block on the disk, and how many.
Extent = tuple[int, int, int]
DIRECTORY_IS_FULL = 2133571366

_CHANNEL_MAGIC, _MANAGER_MAGIC, _SHORT_READ = 2133571333, 2133571335, 2133571364
_NO_BLOCKS, _NO_INODES = 2133571400, 2133571401
_WRITABLE, _WIDE_BITMAPS = 0x1, 0x20000
_Transfer = CFUNCTYPE(c_long, c_void_p, c_uint64, c_int, c_void_p)
_Simple = CFUNCTYPE(c_long, c_void_p, c_int)
_Open = CFUNCTYPE(c_long, c_char_p, c_int, ctypes.POINTER(c_void_p))

# The arguments after the file system: p is a pointer, i is 32 bits, and q is 64.
_SIGNATURES = {
    "block_alloc_stats_range": "qii",
    "bmap2": "ippiqpp",
    "close": "",
    "dir_iterate2": "iippp",
    "expand_dir": "i",
    "extent_open2": "ipp",
    "file_open": "iip",
    "free_ext_attr": "ip",
    "inode_alloc_stats2": "iii",
    "inode_table_loc": "i",
    "link": "ipii",
    "new_inode": "iipp",
    "new_range": "iqqppp",
    "punch": "ippqq",
    "read_bitmaps": "",
    "read_inode_full": "ipi",
    "unlink": "ipii",
    "write_inode_full": "ipi",
    "xattrs_open": "ip",
    # These take a handle instead.
    "extent_fix_parents": "",
    "extent_free": "",
    "extent_get": "ip",
    "extent_insert": "ip",
    "file_close": "",
    "file_read": "pip",
    "xattr_remove": "p",
    "xattr_set": "ppq",
    "xattrs_close": "",
    "xattrs_iterate": "pp",
    "xattrs_read": "",
}
_WITHOUT_RESULT = ("block_alloc_stats_range", "inode_alloc_stats2", "extent_free")
_OnEntry = CFUNCTYPE(c_int, c_uint, c_int, c_void_p, c_int, c_int, c_void_p, c_void_p)
_OnXattr = CFUNCTYPE(c_int, c_char_p, c_void_p, c_size_t, c_void_p)
_CHUNK_BYTES = 1 << 20
_SUPERBLOCK_OFFSET = 1024
_MAX_LINKS_FOLLOWED = 40
_MAX_SMALL_FILE_BYTES = 16 << 20


class Inode(ctypes.Structure):
    """An inode of 256 bytes, as it lies on the disk of a little-endian host."""

    _fields_ = (
        *(("mode", c_uint16), ("uid_low", c_uint16), ("size_low", c_uint32)),
        *((name, c_int32) for name in ("atime", "ctime", "mtime", "dtime")),
        *(("gid_low", c_uint16), ("links", c_uint16), ("sectors", c_uint32), ("flags", c_uint32)),
        *(("version", c_uint32), ("body", c_uint8 * 60), ("generation", c_uint32)),
        *((name, c_uint32) for name in ("xattr_block", "size_high", "fragment")),
        *((name, c_uint16) for name in ("sectors_high", "xattr_high", "uid_high", "gid_high")),
        *(("checksum", c_uint32), ("extra_size", c_uint16), ("checksum_high", c_uint16)),
        *((name, c_uint32) for name in ("ctime_extra", "mtime_extra", "atime_extra")),
        *(("unused", c_uint32 * 4), ("xattrs", c_uint8 * 96)),
    )

    @classmethod
    def new(cls, mode: int) -> "Inode":
        """Return an empty inode with this mode."""
        return cls(mode=mode, extra_size=32)

    @property
    def size(self) -> int:
        """The file's size in bytes."""
        return int(self.size_high << 32 | self.size_low)

    def set_size(self, size: int) -> None:
        """Set the file's size in bytes."""
        self.size_high, self.size_low = divmod(size, 1 << 32)

    @property
    def owner(self) -> tuple[int, int]:
        """The uid and the gid."""
        return self.uid_high << 16 | self.uid_low, self.gid_high << 16 | self.gid_low

    def set_owner(self, uid: int, gid: int) -> None:
        """Set the uid and the gid."""
        self.uid_high, self.uid_low = divmod(uid, 1 << 16)
        self.gid_high, self.gid_low = divmod(gid, 1 << 16)

    @property
    def modified_ns(self) -> int:
        """The time of the last modification, in nanoseconds."""
        seconds = self.mtime + ((self.mtime_extra & 3) << 32)
        return int(seconds * 10**9 + (self.mtime_extra >> 2))

    def set_times(self, nanoseconds: int) -> None:
        """Set the times of access, change and modification to one value."""
        seconds, rest = divmod(nanoseconds, 10**9)
        self.atime = self.ctime = self.mtime = seconds
        extra = rest << 2 | (seconds - self.mtime) >> 32 & 3
        self.atime_extra = self.ctime_extra = self.mtime_extra = extra

    def set_body(self, body: bytes) -> None:
        """Fill the 60 bytes that hold extents, a short link's target or a device's number."""
        ctypes.memmove(self.body, body.ljust(60, b"\0"), 60)

    def set_extents(self, extents: Sequence[Extent]) -> None:
        """Map the file by extents that all fit in the inode."""
        body = struct.pack("<4H4x", _EXTENTS_MAGIC, len(extents), EXTENTS_IN_INODE, 0)
        for logical, physical, count in extents:
            body += struct.pack("<IHHI", logical, count, *divmod(physical, 1 << 32))
        self.set_body(body)
        self.flags |= HAS_EXTENTS

    @property
    def device(self) -> int:
        """A device node's number."""
        old, new = struct.unpack_from("<II", self.body)
        if old:
            return os.makedev(old >> 8 & 0xFF, old & 0xFF)
        return os.makedev(new >> 8 & 0xFFF, new & 0xFF | new >> 12 & 0xFFF00)

    def set_device(self, major: int, minor: int) -> None:
        """Set a device node's number."""
        number = minor & 0xFF | (major & 0xFFF) << 8 | (minor & 0xFFF00) << 12
        self.set_body(struct.pack("<II", 0, number))


class Device(Protocol):
    """The disk under a file system."""

    def read(self, offset: int, length: int) -> bytes:
        """Read a range of bytes."""

    def write(self, offset: int, data: bytes) -> None:
        """Write a range of bytes."""


class Geometry(NamedTuple):
    """What a superblock says of where things are."""

    inodes: int
    block_bytes: int
    inodes_per_group: int
    inode_bytes: int
    # It is 0 if there is no journal.
    journal_inode: int


class LibraryError(ImageError):
    """An error code of libext2fs."""

    def __init__(self, code: int) -> None:
        self.code = code
        if code in (_NO_BLOCKS, _NO_INODES):
            super().__init__("the image does not fit its disk; raise machine.disk_size_mib")
        else:
            super().__init__(load_library().error_message(c_long(code)).decode())


@cache
def load_library() -> ctypes.CDLL:
    """Load libext2fs and declare its functions, or raise HostError."""
    try:
        library = ctypes.CDLL("libext2fs.so.2")
    except OSError:
        raise HostError("libext2fs is missing; run: apt-get install e2fsprogs") from None
    library.initialize_ext2_error_table()
    library.error_message.restype = c_char_p
    library.ext2fs_open2.restype = c_long
    kinds = {"p": c_void_p, "i": c_uint, "q": c_uint64}
    for name, signature in _SIGNATURES.items():
        function = getattr(library, f"ext2fs_{name}")
        function.argtypes = [c_void_p, *(kinds[letter] for letter in signature)]
        function.restype = None if name in _WITHOUT_RESULT else c_long
    return library


class _Manager(ctypes.Structure):
    _fields_ = (
        ("magic", c_long),
        ("name", c_char_p),
        ("open", _Open),
        ("close", _Simple),
        ("set_block_size", _Simple),
        ("read", _Transfer),
        ("write", _Transfer),
        ("flush", _Simple),
        ("optional", c_void_p * 32),
    )


class _Channel(ctypes.Structure):
    _fields_ = (
        ("magic", c_long),
        ("manager", c_void_p),
        ("name", c_char_p),
        ("block_size", c_int),
        ("error_handlers", c_void_p * 2),
        ("references", c_int),
        ("optional", c_long * 32),
    )


class Library:
    """One open file system."""

    def __init__(self, device: Device, *, writable: bool) -> None:
        self._library = load_library()
        # An exception cannot pass through C, so it waits here.
        self._failure: BaseException | None = None

        def read(offset: int, length: int, buffer: int) -> None:
            ctypes.memmove(buffer, device.read(offset, length).ljust(length, b"\0"), length)

        def write(offset: int, length: int, buffer: int) -> None:
            device.write(offset, ctypes.string_at(buffer, length))

        def open_channel(_name: bytes, _flags: int, result: Any) -> int:
            result[0] = ctypes.addressof(self._channel)
            return 0

        def set_block_size(_: int, size: int) -> int:
            self._channel.block_size = size
            return 0

        nothing = _Simple(lambda *_: 0)
        self._manager = _Manager(
            *(_MANAGER_MAGIC, b"python", _Open(open_channel), nothing, _Simple(set_block_size)),
            *(self._transfer(read), self._transfer(write), nothing),
        )
        self._channel = _Channel(_CHANNEL_MAGIC, ctypes.addressof(self._manager), b"disk", 1024)
        self._channel.references = 1
        self.handle = c_void_p()
        flags = _WIDE_BITMAPS | (_WRITABLE if writable else 0)
        manager, result = ctypes.byref(self._manager), ctypes.byref(self.handle)
        self._check(self._library.ext2fs_open2(b"disk", None, flags, 0, 0, manager, result))

    def _transfer(self, move: Callable[[int, int, int], None]) -> Any:
        def transfer(_: int, block: int, count: int, buffer: int) -> int:
            size = self._channel.block_size
            try:
                # A negative count is of bytes.
                move(block * size, count * size if count > 0 else -count, buffer)
            except BaseException as error:
                self._failure = error
                return _SHORT_READ
            return 0

        return _Transfer(transfer)

    def _check(self, code: int | None) -> None:
        if self._failure:
            raise self._failure
        if code:
            raise LibraryError(code)

    def call(self, name: str, *arguments: object) -> None:
        """Call `ext2fs_NAME` on the file system, and raise if it fails."""
        self.call_on(self.handle, name, *arguments)

    def inode_table(self, group: int) -> int:
        """Return the first block of a group's table of inodes."""
        return int(self._library.ext2fs_inode_table_loc(self.handle, group))

    def call_on(self, handle: object, name: str, *arguments: object) -> None:
        """Call `ext2fs_NAME` on another handle, such as a file's, and raise if it fails."""
        self._check(getattr(self._library, f"ext2fs_{name}")(handle, *arguments))


class Reader:
    """A file system that is open for reading."""

    def __init__(self, device: Device, *, writable: bool = False) -> None:
        self.device = device
        self._library = Library(device, writable=writable)

    @cached_property
    def geometry(self) -> Geometry:
        """The sizes in the superblock."""
        superblock = self.device.read(_SUPERBLOCK_OFFSET, 256)
        inodes, shift, per_group, size, journal = struct.unpack_from(
            "<I20xI12xI44xH134xI", superblock
        )
        return Geometry(inodes, 1024 << shift, per_group, size, journal)

    def inode_tables(self) -> list[int]:
        """Return the first block of each group's table of inodes."""
        groups = self.geometry.inodes // self.geometry.inodes_per_group
        return [self._library.inode_table(group) for group in range(groups)]

    def physical_block(self, number: int, block: int) -> int:
        """Return where on the disk a block of a file is, or 0 for a hole."""
        found = c_uint64()
        self._library.call("bmap2", number, None, None, 0, block, None, byref(found))
        return found.value

    def find(self, path: bytes) -> int | None:
        """Return the inode number of an absolute path. No link in it is followed."""
        number: int | None = ROOT
        for name in filter(None, path.split(b"/")):
            if number is None or not stat.S_ISDIR(self.inode(number).mode):
                return None
            number = self.entries(number).get(name)
        return number

    def real_path(self, path: bytes) -> bytes:
        """Follow the links in an absolute path, which need not exist. The root is empty."""
        resolved, left, followed = b"", path.split(b"/")[::-1], 0
        while left:
            name = left.pop()
            if name in (b"", b".", b".."):
                resolved = resolved.rpartition(b"/")[0] if name == b".." else resolved
                continue
            number = self.find(resolved + b"/" + name)
            if not number or not stat.S_ISLNK(self.inode(number).mode):
                resolved += b"/" + name
                continue
            followed += 1
            if followed > _MAX_LINKS_FOLLOWED:
                raise ImageError(f"{os.fsdecode(path)!r} leads through too many links")
            target = self.link_target(number, self.inode(number))
            resolved = b"" if target.startswith(b"/") else resolved
            left += target.split(b"/")[::-1]
        return resolved

    def absolute(self, path: bytes, user: bytes) -> bytes:
        """Return a path as the guest would take it: a relative one is in the user's home."""
        if path.startswith(b"/"):
            return path
        home, number = b"/", self.find(self.real_path(b"/etc/passwd"))
        if number and self.inode(number).size <= _MAX_SMALL_FILE_BYTES:
            accounts = b"".join(self.content(number, self.inode(number).size)).splitlines()
            for fields in (line.split(b":") for line in reversed(accounts)):
                if len(fields) > 5 and user.partition(b":")[0] in (fields[0], fields[2]):
                    home = fields[5]
        return home + b"/" + (path[1:] if path == b"~" or path.startswith(b"~/") else path)

    def inode(self, number: int) -> Inode:
        """Read an inode."""
        inode = Inode()
        self._library.call("read_inode_full", number, byref(inode), ctypes.sizeof(inode))
        return inode

    def entries(self, directory: int) -> dict[bytes, int]:
        """Return the inode number of each name in a directory, without "." and ".."."""
        found = {}

        def on_entry(_directory: int, _kind: int, entry: int, *_: object) -> int:
            number, _size, length = struct.unpack("<IHB", ctypes.string_at(entry, 7))
            found[ctypes.string_at(entry + 8, length)] = number
            return 0

        self._library.call("dir_iterate2", directory, 0, None, _OnEntry(on_entry), None)
        # Root in a guest can write any name to its disk.
        if any(not name or b"/" in name or b"\0" in name for name in found):
            raise ImageError("the file system is damaged: a directory has an impossible name in it")
        return {name: number for name, number in found.items() if name not in (b".", b"..")}

    def content(self, number: int, size: int) -> Iterator[bytes]:
        """Yield a file's content in chunks."""
        file, got = c_void_p(), c_uint()
        buffer = ctypes.create_string_buffer(min(size, _CHUNK_BYTES))
        self._library.call("file_open", number, 0, byref(file))
        try:
            while True:
                self._library.call_on(file, "file_read", buffer, len(buffer), byref(got))
                if not got.value:
                    return
                yield ctypes.string_at(buffer, got.value)
        finally:
            self._library.call_on(file, "file_close")

    def link_target(self, number: int, inode: Inode) -> bytes:
        """Return a symbolic link's target."""
        if inode.size <= MAX_INLINE_LINK_BYTES:
            return bytes(inode.body)[: inode.size]
        if inode.size > BLOCK:
            raise ImageError("the file system is damaged: a link is longer than a block")
        return b"".join(self.content(number, inode.size))

    @contextlib.contextmanager
    def _xattrs_of(self, number: int) -> Iterator[c_void_p]:
        handle = c_void_p()
        self._library.call("xattrs_open", number, byref(handle))
        try:
            self._library.call_on(handle, "xattrs_read")
            yield handle
        finally:
            self._library.call_on(byref(handle), "xattrs_close")

    def xattrs(self, number: int, inode: Inode) -> dict[bytes, bytes]:
        """Return a file's extended attributes, in the form that system calls give them."""
        found: dict[bytes, bytes] = {}

        def on_xattr(name: bytes, value: int, size: int, _: object) -> int:
            stored = ctypes.string_at(value, size) if size else b""
            found[name] = _acl_from_disk(stored) if name.startswith(b"system.posix_acl") else stored
            return 0

        if inode.xattr_block or any(inode.xattrs[:4]):
            with self._xattrs_of(number) as handle:
                self._library.call_on(handle, "xattrs_iterate", _OnXattr(on_xattr), None)
        return found


def _acl_from_disk(stored: bytes) -> bytes:
    """Expand an ACL: ext4 keeps an ID only in the entries that name a user or a group."""
    acl, at = struct.pack("<I", 2), 4
    while at < len(stored):
        size = 8 if stored[at] in (2, 8) else 4
        acl += stored[at : at + size].ljust(8, b"\xff")
        at += size
    return acl
