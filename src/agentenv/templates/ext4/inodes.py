"""ext4's inode, as it lies on the disk of a little-endian host."""

import ctypes
import os
import struct
from collections.abc import Sequence
from ctypes import c_int32, c_uint8, c_uint16, c_uint32

BLOCK = 4096
ROOT = 2
IS_INDEXED, HAS_EXTENTS = 0x1000, 0x80000
EXTENTS_IN_INODE = 4
MAX_INLINE_LINK_BYTES = 59

_EXTENTS_MAGIC = 0xF30A

# Its first block in the file, its first block on the disk, and how many.
Extent = tuple[int, int, int]


class Inode(ctypes.Structure):
    """An inode of 256 bytes."""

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
