"""Writes changes as a patch that `git apply` takes."""

import base64
import difflib
import hashlib
import io
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from agentenv.templates.ext4.comparing import Change, Comparison, File

MAX_PATCH_BYTES = 16 << 20
# difflib can take for ever. Once the process has used this much, each file is replaced as a whole.
_COMPARING_CPU_SECONDS = 30
_MAX_BINARY_LINE_BYTES = 52
_NO_FILE = "/dev/null"


class _Blob(NamedTuple):
    """A file as git has it."""

    mode: str
    content: bytes

    @property
    def is_link(self) -> bool:
        return self.mode == "120000"


def _is_tracked(file: File | None) -> bool:
    return bool(file and file.kind in ("file", "symlink"))


def _blob_of(file: File | None) -> _Blob | None:
    if not file or not _is_tracked(file):
        return None
    mode = "100755" if file.inode.mode & 0o100 else "100644"
    return _Blob("120000" if file.kind == "symlink" else mode, b"".join(file.content()))


def _object_id(blob: _Blob | None) -> str:
    if not blob:
        return "0" * 40
    return hashlib.sha1(b"blob %d\0%s" % (len(blob.content), blob.content)).hexdigest()


def _quoted(name: bytes) -> str:
    def is_plain(byte: int) -> bool:
        return 0x20 < byte < 0x7F and byte not in b'"\\'

    text = "".join(
        chr(byte) if is_plain(byte) or byte == 0x20 else f"\\{byte:03o}" for byte in name
    )
    return text if all(map(is_plain, name)) else f'"{text}"'


def _lines_of(content: bytes) -> list[str] | None:
    """Split text at its line feeds alone, as git does. Return None for anything but UTF-8."""
    try:
        return None if b"\0" in content else [line.decode() for line in io.BytesIO(content)]
    except UnicodeDecodeError:
        return None


class _TimedLines(list[str]):
    """Lines that raise TimeoutError when they are read after the time for comparing is used up.

    difflib has no timeout, but it reads a line at each step of its search.
    """

    def __getitem__(self, index: Any) -> Any:
        if time.process_time() > _COMPARING_CPU_SECONDS:
            raise TimeoutError
        return super().__getitem__(index)


def _hunks(before: list[str], after: list[str]) -> Iterator[str]:
    try:
        lines = list(difflib.unified_diff(_TimedLines(before), after))[2:]
    except TimeoutError:
        head = f"@@ -{min(1, len(before))},{len(before)} +{min(1, len(after))},{len(after)} @@\n"
        lines = [head, *(f"-{line}" for line in before), *(f"+{line}" for line in after)]
    for line in lines:
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _binary(content: bytes) -> Iterator[str]:
    yield f"GIT binary patch\nliteral {len(content)}\n"
    packed = zlib.compress(content)
    for at in range(0, len(packed), _MAX_BINARY_LINE_BYTES):
        piece = packed[at : at + _MAX_BINARY_LINE_BYTES]
        length = chr(ord("A") + len(piece) - 1 if len(piece) <= 26 else ord("a") + len(piece) - 27)
        yield f"{length}{base64.b85encode(piece, pad=True).decode()}\n"
    yield "\n"


def _section(name: bytes, old: _Blob | None, new: _Blob | None) -> Iterator[str]:
    if old == new:
        return
    if old and new and old.is_link != new.is_link:
        yield from _section(name, old, None)
        yield from _section(name, None, new)
        return
    first, second = _quoted(b"a/" + name), _quoted(b"b/" + name)
    yield f"diff --git {first} {second}\n"
    kept_mode = ""
    if old and new and old.mode == new.mode:
        kept_mode = f" {old.mode}"
    elif old and new:
        yield f"old mode {old.mode}\nnew mode {new.mode}\n"
    elif only := old or new:
        yield f"{'deleted' if old else 'new'} file mode {only.mode}\n"
    before, after = (blob.content if blob else b"" for blob in (old, new))
    if old and new and before == after:
        return
    yield f"index {_object_id(old)}..{_object_id(new)}{kept_mode}\n"
    old_lines, new_lines = _lines_of(before), _lines_of(after)
    if old_lines is None or new_lines is None:
        yield from _binary(after)
    elif before != after:
        yield f"--- {first if old else _NO_FILE}\n+++ {second if new else _NO_FILE}\n"
        yield from _hunks(old_lines, new_lines)


def base_for(comparison: Comparison, path: bytes) -> bytes:
    """Return the directory to apply a patch of `path` in: its git repository, or else itself."""
    place = path
    while place and not comparison.old.find(place + b"/.git"):
        place = place.rpartition(b"/")[0]
    if place:
        return place
    sides = (File.of(files, files.find(path)) for files in (comparison.old, comparison.new))
    return path.rpartition(b"/")[0] if any(map(_is_tracked, sides)) else path


def patch_of(changes: Iterable[Change], base: bytes) -> tuple[str, bool]:
    """Return the patch of the changes under `base`, and whether any is left out for its size.

    As in git, it has only files and links, and nothing of `.git`.
    """
    sections, room, is_cut = [], MAX_PATCH_BYTES, False
    for path, old, new in changes:
        name = path.removeprefix(base + b"/")
        if name == path or b".git" in name.lower().split(b"/"):
            continue
        sizes = [file.inode.size for file in (old, new) if file and _is_tracked(file)]
        if max(sizes, default=0) > room:
            is_cut = True
            continue
        sections.append("".join(_section(name, _blob_of(old), _blob_of(new))))
        room = max(0, room - len(sections[-1]))
    return "".join(sections), is_cut
