"""What a server and its helpers hold of the host."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from agentenv.host.processes import marked_under


@dataclass(frozen=True)
class Holdings:
    processes: int
    # Of all of those together.
    descriptors: int
    mounts: int
    namespaces: int
    cgroups: int
    memory_mib: float
    # The home and the repository, less the catalog.
    files: int
    disk_mib: float
    # It keeps each sandbox's log for a week.
    catalog_mib: float


def _family(server: int, runtime: Path) -> set[int]:
    found = {server, *(pid for pid, _ in marked_under(runtime))}
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if (
                int(Path("/proc", entry, "stat").read_text().rpartition(") ")[2].split()[1])
                == server
            ):
                found.add(int(entry))
    return found


def _links(directory: Path) -> list[str]:
    found = []
    for path in directory.iterdir():
        with contextlib.suppress(OSError):
            found.append(os.readlink(path))
    return found


def measure(server: int, home: Path, runtime: Path) -> Holdings:
    """Blocks. It raises OSError if something ends meanwhile."""
    family = [Path(f"/proc/{pid}") for pid in _family(server, runtime)]
    open_files = [link for each in family for link in _links(each / "fd")]
    joined = [link for each in family for link in _links(each / "ns")]
    mounts = {line for each in family for line in (each / "mountinfo").read_text().splitlines()}
    statuses = "".join((each / "status").read_text() for each in family)
    sizes = {path: path.lstat().st_blocks * 512 for path in home.rglob("*") if not path.is_dir()}
    catalog = sum(sizes.pop(path, 0) for path in home.glob("catalog.db*"))
    record = runtime / "cgroups"
    tops = set(json.loads(record.read_text())[1].values()) if record.exists() else set()
    return Holdings(
        processes=len(family),
        descriptors=len(open_files),
        mounts=len(mounts),
        namespaces=len(
            {each for each in (*open_files, *joined) if re.match("(net|mnt|pid):", each)}
        ),
        cgroups=sum(len(list(Path(top).glob("*/"))) for top in tops),
        memory_mib=round(sum(map(int, re.findall(r"RssAnon:\s*(\d+)", statuses))) / 1024, 1),
        files=len(sizes),
        disk_mib=round(sum(sizes.values()) / 2**20, 1),
        catalog_mib=round(catalog / 2**20, 1),
    )
