"""An ext4 file system, by inode number."""

import contextlib
import ctypes
import struct
from collections.abc import Iterator
from ctypes import CFUNCTYPE, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

from agentenv.templates.ext4.inodes import MAX_INLINE_LINK_BYTES, Inode
from agentenv.templates.ext4.library import Device, Library

_OnEntry = CFUNCTYPE(c_int, c_uint, c_int, c_void_p, c_int, c_int, c_void_p, c_void_p)
_OnXattr = CFUNCTYPE(c_int, c_char_p, c_void_p, c_size_t, c_void_p)
_CHUNK_BYTES = 1 << 20


class Reader:
    """A file system that is open for reading."""

    def __init__(self, device: Device, *, writable: bool = False) -> None:
        self._library = Library(device, writable=writable)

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
        return {name: number for name, number in found.items() if name not in (b".", b"..")}

    def content(self, number: int, size: int) -> Iterator[bytes]:
        """Yield a file's content in chunks."""
        file, got, buffer = (
            c_void_p(),
            c_uint(),
            ctypes.create_string_buffer(min(size, _CHUNK_BYTES)),
        )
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
