"""The initramfs: envd, and the modules that it needs to reach its disks."""

import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from agentenv.host.programs import native_program


def _member(number: int, name: str, mode: int, content: bytes = b"") -> bytes:
    """One file in cpio's "newc" format."""
    fields = (number, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
    header = b"070701" + b"".join(b"%08X" % field for field in fields) + name.encode() + b"\0"
    return header + bytes(-len(header) % 4) + content + bytes(-len(content) % 4)


def archive(programs: Mapping[str, bytes], modules: Sequence[Path]) -> bytes:
    members = [
        *((name, stat.S_IFREG | 0o755, content) for name, content in programs.items()),
        ("modules", stat.S_IFDIR | 0o755, b""),
        *((f"modules/{path.name}", stat.S_IFREG | 0o644, path.read_bytes()) for path in modules),
        ("TRAILER!!!", 0, b""),
    ]
    return b"".join(_member(number, *member) for number, member in enumerate(members, 1))


def make_initramfs(architecture: str, modules: Sequence[Path]) -> bytes:
    return archive({"init": native_program("envd", architecture).read_bytes()}, modules)
