"""The same disk under runc, with no VM, to show what virtualization and emulation cost."""

import asyncio
import contextlib
import itertools
import json
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Self

from agentenv.errors import HostError
from agentenv.storage.layers.lsmt import raw_from_layer
from agentenv.tasks import gather_all
from agentenv.templates import tools
from agentenv.templates.base import DEFAULTS
from agentenv.templates.dependencies import Dependencies
from agentenv_bench import task
from agentenv_bench.scenarios import QUIET_SECONDS

_HOME, _UID = "/home/user", 1000


async def _output(*arguments: str | Path, is_detached: bool = False) -> str:
    # A detached container would keep a pipe open.
    stream = asyncio.subprocess.DEVNULL if is_detached else asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *arguments, stdin=asyncio.subprocess.DEVNULL, stdout=stream, stderr=stream
    )
    output, errors = await process.communicate()
    if process.returncode:
        raise HostError(f"{arguments[0]} failed with status {process.returncode}: {errors!r}")
    return (output or b"").decode()


class Containers:
    """Containers that share a read-only root, each with a copy of a home, as a `Subject`."""

    def __init__(self, runc: Path, root: Path) -> None:
        self.runc = runc, "--root", root / "state"
        self.root = root
        self.running: set[Container] = set()
        self.numbers = itertools.count()
        self._template = root / "rootfs" / _HOME.lstrip("/")

    @classmethod
    @contextlib.asynccontextmanager
    async def start(cls, runc: Path, root: Path, dependencies: Dependencies) -> AsyncIterator[Self]:
        """Unpack the base image and set the task up, and end every container at the block's end."""
        self = cls(runc, root)
        (root / "rootfs").mkdir(parents=True)
        raw_from_layer(dependencies.base_layer, root / "disk")
        await _output(tools.program("debugfs"), "-R", f'rdump / "{root}/rootfs"', root / "disk")
        (root / "disk").unlink()
        try:
            builder = await self.create()
            await builder.run(task.SET_UP)
            self._template = builder.home
            yield self
        finally:
            await gather_all(*(container.kill() for container in list(self.running)))

    async def create(self) -> "Container":
        """Start a container that has the task."""
        return await Container(self).start_from(self._template)

    async def settle(self) -> None:
        """Leave a quiet moment."""
        await asyncio.sleep(QUIET_SECONDS)


class Container:
    """A container, as a `Worker`. It cannot be saved, so a pause leaves it running."""

    def __init__(self, containers: Containers) -> None:
        self._containers = containers
        self._name = f"aenv-bench-{os.getpid()}-{next(containers.numbers)}"
        self._bundle = containers.root / self._name
        self.home = self._bundle / "home"

    async def start_from(self, home: Path) -> Self:
        """Start with a copy of a home."""
        self._bundle.mkdir()
        await _output("cp", "-a", home, self.home)
        variables = {**DEFAULTS.environment, "HOME": _HOME}
        configuration = {
            "ociVersion": "1.0.2",
            "root": {"path": str(self._containers.root / "rootfs"), "readonly": True},
            "process": {
                "args": ["sleep", "infinity"],
                "cwd": _HOME,
                "env": [f"{name}={value}" for name, value in variables.items()],
                "user": {"uid": _UID, "gid": _UID},
            },
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
                {"destination": _HOME, "source": str(self.home), "options": ["bind"]},
            ],
            "linux": {"namespaces": [{"type": kind} for kind in ("pid", "mount", "network")]},
        }
        (self._bundle / "config.json").write_text(json.dumps(configuration))
        arguments = "run", "--detach", "--bundle", self._bundle, self._name
        await _output(*self._containers.runc, *arguments, is_detached=True)
        self._containers.running.add(self)
        return self

    async def run(self, command: str) -> str:
        """Run a command in a login shell."""
        return await _output(
            *self._containers.runc, "exec", self._name, "bash", "-l", "-c", command
        )

    async def pause(self) -> None:
        """Do nothing."""

    async def make_durable(self) -> None:
        """Do nothing."""

    async def resume(self) -> None:
        """Do nothing."""

    async def fork(self, count: int) -> list[Self]:
        """Start containers that have copies of this one's home, and none of its processes."""
        children = [type(self)(self._containers) for _ in range(count)]
        return await gather_all(*(child.start_from(self.home) for child in children))

    async def kill(self) -> None:
        """End the container."""
        self._containers.running.discard(self)
        await _output(*self._containers.runc, "delete", "--force", self._name)
