"""Adds users to an image, which need have no program for that."""

import contextlib
import itertools
import re

from agentenv.errors import BuildError, GuestError
from agentenv.runtime.guest import files
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.files import Member
from agentenv.templates.dependencies.debian import USER

_FIRST_UID = 1000
_ROOT_ENTRIES = {"passwd": b"root:x:0:0:root:/root:/bin/sh\n", "group": b"root:x:0:\n"}


async def _append(envd: EnvdClient, name: str, content: bytes | None, line: str) -> None:
    """Add a line to a file in /etc, whose present `content` is None if it is missing."""
    path, owner, mode = f"/etc/{name}", "root", 0o100644
    if content is not None:
        entry = await files.stat(envd, "root", path)
        owner, mode = f"{entry.owner}:{entry.group}", entry.target_mode
    lines = (content or _ROOT_ENTRIES.get(name, b"")).splitlines()
    await files.put(envd, owner, Member(path, mode, 0), b"\n".join([*lines, line.encode(), b""]))


async def ensure_user(envd: EnvdClient, user: str) -> None:
    """Add an account with a home, unless it exists.

    E2B's own user also gets sudo without a password, for wherever sudo is or will be.
    """
    name = user.partition(":")[0]
    if name.isdecimal() or name == "root":
        return
    if not re.fullmatch(r"[A-Za-z_][\w.-]{0,31}", name, re.ASCII):
        raise BuildError(f"{user[:100]!r} is not a user's name")
    found = {
        each: await files.read_small(envd, f"/etc/{each}") for each in (*_ROOT_ENTRIES, "shadow")
    }
    users, groups = (
        dict(re.findall(rb"^([^:\n]+):[^:\n]*:(\d+)", found[each] or b"", re.MULTILINE))
        for each in _ROOT_ENTRIES
    )
    if name.encode() not in users:
        taken = set(map(int, (*users.values(), *groups.values())))
        uid = next(each for each in itertools.count(_FIRST_UID) if each not in taken)
        gid = int(groups.get(name.encode(), uid))
        shell = "/bin/sh"
        with contextlib.suppress(GuestError):
            shell = (await files.stat(envd, "root", "/bin/bash")).path
        await _append(
            envd, "passwd", found["passwd"], f"{name}:x:{uid}:{gid}::/home/{name}:{shell}"
        )
        if name.encode() not in groups:
            await _append(envd, "group", found["group"], f"{name}:x:{gid}:")
        if found["shadow"] is not None:
            await _append(envd, "shadow", found["shadow"], f"{name}:!:::::::")
        await files.put(envd, "root", Member("/home", 0o40755, 0))
        await files.put(envd, name, Member(f"/home/{name}", 0o40755, 0))
    if name == USER:
        rule = f"{name} ALL=(ALL:ALL) NOPASSWD: ALL\n".encode()
        await files.put(envd, "root", Member(f"/etc/sudoers.d/{name}", 0o100440, 0), rule)
