"""Images that umoci makes, and the file trees that it unpacks."""

import io
import json
import os
import stat
import struct
import subprocess
import tarfile
import zlib

from harness.fetch import PROGRAMS

KINDS = {
    "directory": tarfile.DIRTYPE,
    "symlink": tarfile.SYMTYPE,
    "link": tarfile.LNKTYPE,
    "char": tarfile.CHRTYPE,
    "block": tarfile.BLKTYPE,
    "fifo": tarfile.FIFOTYPE,
}


def run(*arguments):
    return subprocess.check_output(list(map(str, arguments)))


def entry(name, content=b"", kind=None, xattrs=(), **fields):
    """A link's content is its target."""
    member = tarfile.TarInfo(name)
    member.type, member.mtime = KINDS.get(kind, tarfile.REGTYPE), 1_700_000_000
    member.mode = 0o755 if kind == "directory" else 0o644
    member.pax_headers = {f"SCHILY.xattr.{key}": value for key, value in dict(xattrs).items()}
    if kind in ("symlink", "link"):
        member.linkname, content = content, b""
    member.size = len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    return member, content


def tar_of(*entries):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", errors="surrogateescape") as tar:
        for member, content in entries:
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def busybox_layer():
    applets = set(run(PROGRAMS / "busybox", "--list").decode().split()) - {"busybox"}
    return tar_of(
        entry("bin", kind="directory"),
        entry("bin/busybox", (PROGRAMS / "busybox").read_bytes(), mode=0o755),
        *(entry(f"bin/{name}", "busybox", "symlink") for name in sorted(applets)),
    )


def make_odd_layers(directory):
    """Three layers with all that a layer can hold, under /odd."""

    def text(data):
        return data.decode(errors="surrogateescape")

    capability = text(struct.pack("<5I", 0x2000001, 1 << 13, 0, 0, 0))
    rights = (1, 6, -1), (2, 4, 1234), (4, 4, -1), (16, 4, -1), (32, 4, -1)
    acl = text(struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in rights))
    old = ("opaque/old", "opaque/inner/old", "gone/deep/file", "was-directory/file", "was-file")
    first = tar_of(
        entry("odd", kind="directory", xattrs={"user.old": "1"}),
        *(entry(f"odd/{name}", b"old") for name in old),
        entry("odd/setuid", b"s", mode=0o6755, uid=70000, gid=3_000_000),
        entry("odd/sticky", kind="directory", mode=0o1777),
        entry("odd/ping", b"p", xattrs={"security.capability": capability, "user.big": "x" * 2000}),
        entry("odd/acl", b"a", xattrs={"system.posix_acl_access": acl}),
        entry("odd/twin", bytes(range(256)) * 9000, mtime=4_200_000_000.25),
        *(entry(f"odd/twin-{number}", "odd/twin", "link") for number in range(2)),
        entry("odd/null", kind="char", devmajor=1, devminor=3),
        entry("odd/disk", kind="block", devmajor=259, devminor=70000),
        entry("odd/pipe", kind="fifo"),
        entry(f"odd/{'long' * 60}/{'€' * 85}", b"l"),
        entry(text(b"odd/not-utf8-\xff"), b"n"),
        entry("odd/far", "../" * 300 + "odd/sticky", "symlink"),
        *(entry(f"odd/many/{number}", b"m") for number in range(600)),
    )
    second = tar_of(
        entry("odd", kind="directory", mode=0o750, xattrs={"user.new": "2"}),
        entry("odd/opaque/inner/new", b"new"),
        entry("odd/opaque/.wh..wh..opq"),
        entry("odd/.wh.gone"),
        entry("odd/.wh.twin"),
        entry("odd/twin-1", b"parted"),
        entry("odd/again", "odd/twin-0", "link"),
        entry("odd/was-directory", b"file"),
        entry("odd/was-file", kind="directory"),
        entry("odd/far/through-a-link", b"t"),
    )
    (directory / "odd").mkdir(parents=True)
    with open(directory / "odd" / "sparse", "wb") as sparse:
        for number in range(40):
            os.pwrite(sparse.fileno(), b"data" * 300, number * 300_007)
        sparse.truncate(20 << 20)
    holes = ["--sparse", "--hole-detection=raw", "--format=pax"]
    return first, second, run("tar", *holes, "-C", directory, "-c", "odd/sparse")


class Layout:
    """An OCI layout with one image, whose tag is "it"."""

    def __init__(self, directory):
        self.directory, self.image = directory, f"{directory}:it"
        run("umoci", "init", "--layout", directory)
        run("umoci", "new", "--image", self.image)

    def add(self, layer):
        """An uncompressed tar, or its path."""
        if isinstance(layer, bytes):
            self.directory.with_suffix(".tar").write_bytes(layer)
            layer = self.directory.with_suffix(".tar")
        run("umoci", "raw", "add-layer", "--image", self.image, layer)
        return self

    def configure(self, *options):
        run("umoci", "config", "--image", self.image, *options)
        return self

    @property
    def manifest(self):
        return json.loads(run("skopeo", "inspect", "--raw", f"oci:{self.image}"))


def unpacked(image, bundle):
    run("umoci", "--log=error", "unpack", "--image", image, bundle)
    return bundle / "rootfs"


def tree(root):
    """All that a layer can say of each file. Its source also runs in guests."""
    found, first_names = {}, {}
    for directory, inner, names in os.walk(root):
        inner.sort()
        for path in sorted(os.path.join(directory, name) for name in inner + names):
            status, name = os.lstat(path), os.path.relpath(path, root)
            facts = [status.st_mode, status.st_uid, status.st_gid, status.st_rdev]
            for key in sorted(os.listxattr(path, follow_symlinks=False)):
                facts += [key, os.getxattr(path, key, follow_symlinks=False).hex()]
            if not stat.S_ISDIR(status.st_mode):
                facts += [status.st_mtime_ns, status.st_nlink]
                facts.append(first_names.setdefault(status.st_ino, name))
            if stat.S_ISLNK(status.st_mode):
                facts.append(os.readlink(path))
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    facts += [status.st_size, zlib.crc32(file.read())]
            found[name] = facts
    return found
