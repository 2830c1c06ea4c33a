"""The routes that copy files to and from a container, as tar archives. Both stream."""

import base64
import contextlib
import json
import lzma
import posixpath
import stat
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Self

from agentenv.cli.docker import lifecycle
from agentenv.cli.docker.engine import Engine, handles
from agentenv.cli.docker.http import DockerError, Request, as_file, refused
from agentenv.cli.docker.state import timestamp
from agentenv.cli.guest import Guest
from agentenv.client import CHUNK_BYTES, ApiError, Json, route

_MAX_HEADER_BYTES = 64 * 1024
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
# The bits that Go's file modes have for these kinds, and for these bits.
_GO_KINDS = {stat.S_IFDIR: 1 << 31, stat.S_IFLNK: 1 << 27, stat.S_IFIFO: 1 << 25}
_GO_KINDS |= {stat.S_IFSOCK: 1 << 24, stat.S_IFBLK: 1 << 26, stat.S_IFCHR: 1 << 26 | 1 << 21}
_GO_BITS = {stat.S_ISUID: 1 << 23, stat.S_ISGID: 1 << 22, stat.S_ISVTX: 1 << 20}


class _StrictMember(tarfile.TarInfo):
    """A member whose damage is an error. tarfile would take it for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if str(error) in ("end of file header", "empty header"):
                raise
            raise tarfile.ReadError(str(error)) from None


@contextlib.contextmanager
def reading_tar(request: Request) -> Iterator[tarfile.TarFile]:
    """Yield the request's body as an archive to read in order, and refuse a damaged one."""
    try:
        body = as_file(request.chunks())
        with tarfile.open(fileobj=body, mode="r|*", tarinfo=_StrictMember) as archive:
            yield archive
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, ValueError) as error:
        raise DockerError(400, f"Error processing tar file: {error}") from None


def members_of(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield an archive's members, without keeping a list of them."""
    while member := archive.next():
        yield member
        archive.members.clear()  # type: ignore[attr-defined]


@contextlib.contextmanager
def _tree(guest: Guest, path: str, *, only_top: bool = False) -> Iterator[IO[bytes]]:
    """Yield the files at a path: each is a line of JSON, and then its content."""
    query = route("/tree", path=path, onlyTop="true" if only_top else None)
    with guest.stream("GET", query) as response:
        yield as_file(response.chunks())


def _headers(tree: IO[bytes]) -> Iterator[Json]:
    while line := tree.readline(_MAX_HEADER_BYTES):
        yield json.loads(line)


def _content(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        piece = file.read(min(size, CHUNK_BYTES))
        if not piece:
            raise DockerError(500, "the file's content broke off")
        size -= len(piece)
        yield piece


def _top(guest: Guest, path: str) -> Json:
    """Describe the file at a path, or return None if there is none."""
    try:
        with _tree(guest, path, only_top=True) as tree:
            return json.loads(tree.read())
    except ApiError as error:
        if error.code != 404:
            raise
        return None


def _write_tree(guest: Guest, pieces: Iterator[bytes]) -> None:
    def batches() -> Iterator[bytes]:
        # Each piece that is sent costs a system call, and most files are small.
        file = as_file(pieces)
        while batch := file.read(CHUNK_BYTES):
            yield batch

    with guest.stream("POST", "/tree", batches()) as response:
        response.json()


def copy_if_empty(guest: Guest, source: str, volume: str) -> None:
    """Fill an empty volume with what the image has at its place, with that directory's owner."""

    def pieces(tree: IO[bytes]) -> Iterator[bytes]:
        for header in _headers(tree):
            if stat.S_IFMT(header["mode"]) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                yield json.dumps(header | {"path": volume + header["path"]}).encode() + b"\n"
                yield from _content(tree, header["size"])

    if not guest.call("filesystem.Filesystem/ListDir", path=volume).get("entries"):
        if _top(guest, f"{source}/."):
            with _tree(guest, f"{source}/.") as tree:
                _write_tree(guest, pieces(tree))
        else:
            root = {"path": volume, "mode": stat.S_IFDIR | 0o755, "modified": 0, "owner": [0, 0]}
            _write_tree(
                guest, iter([json.dumps(root | {"target": "", "size": 0}).encode() + b"\n"])
            )


def _path(request: Request) -> str:
    if not request.text("path"):
        raise DockerError(400, "bad parameter: path cannot be empty")
    return posixpath.join("/", request.text("path"))


def _name_of(path: str) -> str:
    return posixpath.basename(path.rstrip("/")) or "/"


def _existing(guest: Guest, path: str, container: str) -> Json:
    if top := _top(guest, path):
        return top
    raise DockerError(404, f"Could not find the file {path} in container {container}")


def _stat_header(guest: Guest, path: str, container: str) -> dict[str, str]:
    top = _existing(guest, path, container)
    mode = top["mode"] & 0o777 | _GO_KINDS.get(stat.S_IFMT(top["mode"]), 0)
    mode |= sum(go_bit for bit, go_bit in _GO_BITS.items() if top["mode"] & bit)
    target = guest.stat(path)["symlinkTarget"] if top["target"] else ""
    if target == posixpath.normpath(path):
        # It dangles.
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), top["target"]))
    described = {"name": _name_of(path), "size": top["size"], "mode": mode, "linkTarget": target}
    described["mtime"] = timestamp(max(0, min(top["modified"], 1 << 33)) * 10**9)
    return {
        "X-Docker-Container-Path-Stat": base64.b64encode(json.dumps(described).encode()).decode()
    }


@handles("HEAD", "/containers/{}/archive")
def describe(engine: Engine, request: Request, name: str) -> None:
    """Describe a file of a container, in a header."""
    container = engine.container(name)
    with lifecycle.with_files(engine, container):
        request.respond(200, None, _stat_header(engine.guest(container), _path(request), name))


def _member(header: Json, top: str) -> tarfile.TarInfo:
    member = tarfile.TarInfo((top + header["path"]).lstrip("/") or ".")
    member.type, member.mode = _TYPES[stat.S_IFMT(header["mode"])], stat.S_IMODE(header["mode"])
    member.size, member.mtime, member.linkname = (
        header["size"],
        header["modified"],
        header["target"],
    )
    member.uid, member.gid = header["owner"]
    return member


@handles("GET", "/containers/{}/archive")
def download(engine: Engine, request: Request, name: str) -> None:
    """Stream a container's file or directory as an archive, without devices and sockets."""
    container, path = engine.container(name), _path(request)
    guest = engine.guest(container)
    with lifecycle.with_files(engine, container):
        described = _stat_header(guest, path, name)
        with _tree(guest, path) as tree, request.streaming("application/x-tar", described) as write:
            for header in _headers(tree):
                if stat.S_IFMT(header["mode"]) in _TYPES:
                    write(_member(header, _name_of(path)).tobuf(errors="surrogateescape"))
                    for piece in _content(tree, header["size"]):
                        write(piece)
                    write(bytes(-header["size"] % tarfile.BLOCKSIZE))
            write(bytes(2 * tarfile.BLOCKSIZE))


def _place(directory: str, name: str) -> str:
    inner = posixpath.normpath(name.lstrip("/") or ".")
    if inner == ".." or inner.startswith("../"):
        raise DockerError(400, f'Error processing tar file: "{name}" is outside of "{directory}"')
    return posixpath.join(directory, inner)


def _as_tree(archive: tarfile.TarFile, directory: str, owner: list[int] | None) -> Iterator[bytes]:
    kinds = {kind: mode for mode, kind in _TYPES.items()}
    for member in members_of(archive):
        path = _place(directory, member.name)
        if member.ischr() or member.isblk():
            raise refused(f"the device {member.name} in an archive", "make it with mknod")
        # The directory that is copied into keeps its owner and its mode.
        if path == posixpath.join(directory, "."):
            continue
        header = {
            "path": path,
            "mode": kinds.get(member.type, stat.S_IFREG) | member.mode & 0o7777,
            "modified": int(member.mtime),
            "target": _place(directory, member.linkname) if member.islnk() else member.linkname,
            "size": member.size if member.isreg() else 0,
            "owner": owner or [member.uid, member.gid],
        }
        yield json.dumps(header).encode() + b"\n"
        if content := member.isreg() and archive.extractfile(member):
            yield from _content(content, member.size)


def _ids_of_user(guest: Guest, user: str) -> list[int]:
    """Return the uid and the gid of a container's user, by having a file made for it."""
    marker = f"/dev/.owner-{user.encode().hex()[:200]}"
    with guest.stream("POST", route("/files", path=marker, username=user), b"") as response:
        response.json()
    owner: list[int] = _top(guest, marker)["owner"]
    guest.call("filesystem.Filesystem/Remove", path=marker)
    return owner


@handles("PUT", "/containers/{}/archive")
def upload(engine: Engine, request: Request, name: str) -> None:
    """Unpack an archive into a directory of a container, with its files' owners and modes."""
    container, directory = engine.container(name), _path(request)
    guest, user = engine.guest(container), container["Config"]["User"]
    with lifecycle.with_files(engine, container):
        top = _existing(guest, directory, name)
        if top["target"]:
            top = _existing(guest, f"{directory}/.", name)
        if not stat.S_ISDIR(top["mode"]):
            raise DockerError(400, "extraction point is not a directory")
        owner = _ids_of_user(guest, user) if request.flag("copyUIDGID") and user else None
        with reading_tar(request) as archive:
            _write_tree(guest, _as_tree(archive, directory, owner))
