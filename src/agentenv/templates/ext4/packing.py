"""Writes a file system's whole tree as an OCI layer."""

import os
import stat
import tarfile
from collections.abc import Iterator

from agentenv.errors import ImageError
from agentenv.templates.ext4.inodes import ROOT, Inode
from agentenv.templates.ext4.reading import Reader
from agentenv.templates.ext4.unpacking import KINDS, XATTR

_TYPES = {kind: letter for letter, kind in KINDS.items()} | {stat.S_IFREG: tarfile.REGTYPE}
# What envd adds at the first boot, which is no part of the image.
_OWN_FILE, _OWN_XATTR = b"./etc/profile.d/00-aenv.sh", b"trusted.aenv.booted"


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _describe(files: Reader, path: bytes, number: int, inode: Inode) -> tarfile.TarInfo:
    member = tarfile.TarInfo(_text(path))
    member.type, member.mode = _TYPES[stat.S_IFMT(inode.mode)], stat.S_IMODE(inode.mode)
    member.uid, member.gid = inode.owner
    member.mtime, rest = divmod(inode.modified_ns, 10**9)
    xattrs = files.xattrs(number, inode).items()
    headers = {XATTR + _text(name): _text(value) for name, value in xattrs if name != _OWN_XATTR}
    member.pax_headers = headers | ({"mtime": f"{member.mtime}.{rest:09}"} if rest else {})
    if member.isreg():
        member.size = inode.size
    elif member.issym():
        member.linkname = _text(files.link_target(number, inode))
    elif member.ischr() or member.isblk():
        member.devmajor, member.devminor = os.major(inode.device), os.minor(inode.device)
    return member


def pack(files: Reader) -> Iterator[bytes]:
    """Yield a tar archive of all files, without sockets and without what envd has added."""
    # The first path of each directory, and of each file that has several.
    seen: dict[int, str] = {}
    left = [(b".", ROOT)]
    while left:
        path, number = left.pop()
        inode = files.inode(number)
        if stat.S_ISSOCK(inode.mode) or path == _OWN_FILE:
            continue
        member = _describe(files, path, number, inode)
        if os.path.basename(path).startswith(b".wh."):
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
