"""A VMM that pays for no confinement and no syncing."""

import os
from pathlib import Path

from agentenv.host import linux, seccomp
from agentenv.host.cgroups import Cgroups
from agentenv.host.confinement import SCRATCH
from agentenv.host.jail import Jail, Program
from agentenv.host.linux import NetworkNamespace

# Firecracker has no setting to skip them, so they are made to succeed at once.
_NO_SYNC = (seccomp.Rule("fsync", 0), seccomp.Rule("fdatasync", 0))


class Unconfined(Jail):
    """A jail that confines nothing. The program runs in `directory`, among the caller's files."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, Cgroups(0, {}, directory), 0)

    async def start(self, program: Program, network: NetworkNamespace) -> None:
        """Start the program in the network's namespace."""

        def prepare() -> None:
            network.enter()
            linux.call("unshare", linux.CLONE_FS)
            os.chdir(self.directory)
            os.mkdir(SCRATCH)
            seccomp.restrict_this_thread(seccomp.compiled_filter(_NO_SYNC + program.rules))

        await self.spawn(program, prepare)

    def path(self, name: str) -> Path:
        """Return where this process finds a file of the program's."""
        return Path(f"/proc/{self.process.pid}/cwd/{name}")
