"""Makes the node's cgroups below the unit that is named. The server then finds their record."""

import os
import subprocess
import sys
from pathlib import Path

from agentenv.config.loading import load_settings
from agentenv.errors import AenvError
from agentenv.host.cgroups import Cgroups


def enter(unit: str) -> None:
    """Move this process into a systemd unit's cgroup."""
    asked = ["systemctl", "show", "--property=ControlGroup", "--value", unit]
    top = Path(f"/sys/fs/cgroup{subprocess.check_output(asked, text=True).strip()}")
    # Version 1 has no rule against restarting the server's own unit.
    if (top / "cgroup.controllers").exists():
        # A cgroup whose children have limits cannot hold processes.
        leaf = top / "keeper"
        leaf.mkdir(exist_ok=True)
        for pid in (*(top / "cgroup.procs").read_text().split(), str(os.getpid())):
            (leaf / "cgroup.procs").write_text(pid)


def main(unit: str) -> None:
    """Make the node's directories, and its cgroups below `unit`."""
    settings = load_settings()
    for directory in (settings.home_path, settings.runtime_path):
        directory.mkdir(0o700, parents=True, exist_ok=True)
    enter(unit)
    Cgroups.open(settings.runtime_path / "cgroups")


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except (AenvError, OSError) as error:
        sys.exit(f"aenv: {error}")
