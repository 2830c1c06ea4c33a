"""A cgroup for each VMM, inside one for the node: v2, or v1 where that has the controllers."""

import contextlib
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agentenv.errors import HostError
from agentenv.host import probes
from agentenv.host.linux import os_errors_as

log = logging.getLogger(__name__)

CONTROLLERS = ("cpu", "memory", "pids")

_PERIOD_US = 100_000
_ENABLE_CONTROLLERS = " ".join(f"+{name}" for name in CONTROLLERS)
# In v2, a cgroup whose children have limits cannot hold processes. They move here.
_LEAF = "aenv-server"


@dataclass(frozen=True)
class Limits:
    """The most that one cgroup may use."""

    cpus: int
    memory_bytes: int
    tasks: int


@dataclass(frozen=True)
class Hierarchy:
    """A mounted tree of cgroups."""

    version: int
    top: Path
    # This process's cgroup.
    own: Path


def _hierarchies() -> Iterator[tuple[list[str], Hierarchy]]:
    """List the hierarchies that hold this process, each with the controllers that we need."""
    places: dict[str, Path] = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        places |= dict.fromkeys(names.split(","), Path(path))
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        root, top = map(Path, mount.split()[3:5])
        kind, *_, options = source.split()
        if kind not in ("cgroup", "cgroup2") or not os.access(top, os.R_OK):
            continue
        is_v2 = kind == "cgroup2"
        names = (top / "cgroup.controllers").read_text() if is_v2 else options.replace(",", " ")
        offered = [name for name in names.split() if name in CONTROLLERS]
        if not offered:
            continue
        place = places["" if is_v2 else offered[0]]
        if place.is_relative_to(root):
            yield offered, Hierarchy(2 if is_v2 else 1, top, top / place.relative_to(root))


def _usable(offered: list[str], hierarchy: Hierarchy) -> list[str]:
    """Return the controllers that this process may use.

    Root has the whole hierarchy. Anybody else has at most the cgroup that was delegated.
    """
    start = hierarchy.own if probes.is_rootless() else hierarchy.top
    if not os.access(start, os.W_OK):
        return []
    if hierarchy.version == 1:
        return offered
    return [name for name in offered if name in (start / "cgroup.controllers").read_text().split()]


def own_memory_group() -> Path | None:
    """Return this process's memory cgroup, if it has one."""
    return next((each.own for names, each in _hierarchies() if "memory" in names), None)


def find_hierarchies() -> dict[str, Hierarchy]:
    """Return each controller's hierarchy, or nothing unless this process may use all three."""
    found = {name: each for names, each in _hierarchies() for name in _usable(names, each)}
    is_complete = len(found) == len(CONTROLLERS) and len({h.version for h in found.values()}) == 1
    return found if is_complete else {}


def _vacate(cgroup: Path, top: Path) -> None:
    """Move a cgroup's processes into a leaf, if the cgroup is ours.

    It is ours if this process is alone in it, or if it is a container's whole hierarchy.
    """
    members = (cgroup / "cgroup.procs").read_text().split()
    # The host's own root has no type, and may hold processes.
    if (cgroup / "cgroup.type").exists() and (cgroup == top or members == [str(os.getpid())]):
        (cgroup / _LEAF).mkdir(exist_ok=True)
        for member in members:
            with contextlib.suppress(ProcessLookupError):
                (cgroup / _LEAF / "cgroup.procs").write_text(member)


def _spare_siblings(cgroup: Path) -> None:
    """Have the OOM killer take one VMM. Kubernetes tells it to take a container's all."""
    with contextlib.suppress(OSError):
        (cgroup / "memory.oom.group").write_text("0")


def _parent_in(hierarchy: Hierarchy) -> Path:
    """Choose a parent as near to the server's cgroup as can be, so that its limits still hold."""
    own = hierarchy.own
    if hierarchy.version == 1:
        return own
    start = own.parent if own.name == _LEAF else own
    for cgroup in (start, *start.parents):
        if cgroup.is_relative_to(hierarchy.top):
            with contextlib.suppress(OSError):
                if cgroup == own:
                    _vacate(cgroup, hierarchy.top)
                (cgroup / "cgroup.subtree_control").write_text(_ENABLE_CONTROLLERS)
                if cgroup == start:
                    _spare_siblings(cgroup)
                return cgroup
    raise HostError(f"no cgroup from {own} up can have limits; under systemd, set Delegate=yes")


class Cgroups:
    """The node's cgroup and the VMMs' in it. Its methods block, and without cgroups do nothing."""

    def __init__(self, version: int, groups: dict[str, Path], record: Path) -> None:
        self._version = version
        self._groups = groups
        self._record = record

    @classmethod
    def open(cls, record: Path) -> Self:
        """Find or create the node's cgroup.

        The file `record` lets a later server find it, whichever cgroup that server is started in.
        """
        hierarchies = find_hierarchies()
        # From outside what was delegated, only root can move a process into it.
        can_reach = hierarchies or not probes.is_rootless()
        with contextlib.suppress(FileNotFoundError, ValueError):
            version, paths = json.loads(record.read_text())
            if can_reach and paths and all(map(os.path.isdir, paths.values())):
                return cls(version, {name: Path(path) for name, path in paths.items()}, record)
        # Two containers that share the host's cgroups can have their homes at the same path.
        directory = record.parent.stat()
        identity = b"%s %d %d" % (bytes(record), directory.st_dev, directory.st_ino)
        name = f"aenv-{hashlib.sha256(identity).hexdigest()[:12]}"
        try:
            parents = {each: _parent_in(each) for each in set(hierarchies.values())}
        except HostError as error:
            if not probes.is_rootless():
                raise
            log.warning("VMMs have no limits: %s", error)
            hierarchies, parents = {}, {}
        groups = {controller: parents[each] / name for controller, each in hierarchies.items()}
        version = max((each.version for each in parents), default=0)
        record.write_text(json.dumps([version, groups], default=str))
        with os_errors_as(HostError, "make a cgroup"):
            for group in set(groups.values()):
                group.mkdir(exist_ok=True)
                if version == 2:
                    (group / "cgroup.subtree_control").write_text(_ENABLE_CONTROLLERS)
        return cls(version, groups, record)

    @property
    def memory_group(self) -> Path | None:
        """The node's memory cgroup, if there is one."""
        return self._groups.get("memory")

    def add(self, name: str, pid: int) -> None:
        """Create a cgroup and move a process into it."""
        for group in set(self._groups.values()):
            (group / name).mkdir()
            # One that has already ended is reported by whoever talks to it.
            with contextlib.suppress(ProcessLookupError):
                (group / name / "cgroup.procs").write_text(str(pid))

    def limit(self, name: str, limits: Limits) -> None:
        """Set a cgroup's limits."""
        if not self._groups:
            return
        quota = limits.cpus * _PERIOD_US
        files: dict[str, object] = {"pids.max": limits.tasks}
        if self._version == 2:
            files |= {"cpu.max": f"{quota} {_PERIOD_US}", "memory.max": limits.memory_bytes}
        else:
            files |= {"cpu.cfs_quota_us": quota, "memory.limit_in_bytes": limits.memory_bytes}
        for file, value in files.items():
            try:
                (self._groups[file.partition(".")[0]] / name / file).write_text(str(value))
            except OSError:
                # v1 refuses a quota above the parent's, which then is the limit.
                if file != "cpu.cfs_quota_us":
                    raise

    def has_had_oom_kill(self, name: str) -> bool:
        """Tell whether a process in the cgroup was killed for memory, under whichever limit."""
        file = "memory.events" if self._version == 2 else "memory.oom_control"
        with contextlib.suppress(KeyError, OSError):
            counts = (self._groups["memory"] / name / file).read_text()
            return bool(re.search(r"^oom_kill [1-9]", counts, re.MULTILINE))
        return False

    def names(self) -> set[str]:
        """List the cgroups that exist."""
        return {path.name for group in self._groups.values() for path in group.glob("*/")}

    def remove(self, name: str) -> None:
        """Remove a cgroup, unless it is gone or still has a process."""
        for group in set(self._groups.values()):
            with contextlib.suppress(OSError):
                (group / name).rmdir()

    def close(self) -> None:
        """Remove all cgroups, the node's too. Call it only when no VMM is left."""
        for name in (*self.names(), ""):
            self.remove(name)
        self._record.unlink(missing_ok=True)
