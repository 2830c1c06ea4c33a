"""What a confined process has, and what it would find if its guest took it over."""

import contextlib
import json
import os
import stat
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from agentenv.host.cgroups import find_hierarchies

# It joins the process's namespaces as its user, so it needs nothing from in there.
_VISITOR = """
import ctypes, json, os, sys
pid, uid = map(int, sys.argv[1:])
for fd in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("pid", "net", "mnt")]:
    assert ctypes.CDLL(None).setns(fd, 0) == 0
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
os.setgroups([]); os.setgid(uid); os.setuid(uid)
files = {}
for directory, _, names in os.walk("/"):
    for path in (os.path.join(directory, name) for name in names):
        files[path] = tuple(os.lstat(path))[:3]
try:
    os.kill(-1, 0)
    others = True
except ProcessLookupError:
    others = False
print(json.dumps([files, others]))
"""
_LIMITS = {
    "cpu": ("cpu.cfs_quota_us", "cpu.max"),
    "memory": ("memory.limit_in_bytes", "memory.max"),
    "pids": ("pids.max", "pids.max"),
}


@dataclass
class Inside:
    uid: int
    status: dict
    namespaces: dict
    environment: bytes
    # Those that are set.
    limits: dict
    # The device and inode of every file that it can find, by path.
    files: dict
    can_signal_others: bool


def _limits(pid):
    lines = [line.split(":") for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()]
    places = {name: path for _, names, path in lines for name in names.split(",")}
    found = {}
    for name, hierarchy in find_hierarchies().items():
        group = hierarchy.top / places[name if hierarchy.version == 1 else ""].lstrip("/")
        with contextlib.suppress(ValueError):
            value = int((group / _LIMITS[name][hierarchy.version - 1]).read_text().split()[0])
            if 0 < value < 1 << 60:
                found[name] = value
    return found


def look_from_inside(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = {name: value.strip() for name, value in (line.split(":", 1) for line in lines)}
    (uid,) = set(map(int, status["Uid"].split()))
    visit = subprocess.check_output([sys.executable, "-c", _VISITOR, str(pid), str(uid)])
    files, others = json.loads(visit)
    return Inside(
        uid,
        status,
        {kind: os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("mnt", "pid", "net")},
        Path(f"/proc/{pid}/environ").read_bytes() + Path(f"/proc/{pid}/cmdline").read_bytes(),
        _limits(pid),
        {path: (dev, ino) for path, (mode, ino, dev) in files.items() if not stat.S_ISLNK(mode)},
        others,
    )
