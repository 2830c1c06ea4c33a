"""libext2fs, reading and writing through a Python object."""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char_p, c_int, c_long, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any, Protocol

from agentenv.errors import HostError, ImageError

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
    "close": "",
    "dir_iterate2": "iippp",
    "expand_dir": "i",
    "extent_open2": "ipp",
    "file_open": "iip",
    "free_ext_attr": "ip",
    "inode_alloc_stats2": "iii",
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


class Device(Protocol):
    """The disk under a file system."""

    def read(self, offset: int, length: int) -> bytes:
        """Read a range of bytes."""

    def write(self, offset: int, data: bytes) -> None:
        """Write a range of bytes."""


class LibraryError(ImageError):
    """An error code of libext2fs."""

    def __init__(self, code: int) -> None:
        self.code = code
        if code in (_NO_BLOCKS, _NO_INODES):
            super().__init__("the image does not fit its disk; raise machine.disk_size_mib")
        else:
            super().__init__(load().error_message(c_long(code)).decode())


@cache
def load() -> ctypes.CDLL:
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
        self._library = load()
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

    def call_on(self, handle: object, name: str, *arguments: object) -> None:
        """Call `ext2fs_NAME` on another handle, such as a file's, and raise if it fails."""
        self._check(getattr(self._library, f"ext2fs_{name}")(handle, *arguments))
