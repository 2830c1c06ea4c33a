"""Makes an ordinary user root of a user namespace, where the rest of the server can do its work.

Only a process with one thread can enter one, and NumPy starts threads as it is imported. So the
command is replaced by this module, which enters and then runs the command again.
"""

import contextlib
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from agentenv.host import linux, probes
from agentenv.host.processes import marked_under

_THIS_MODULE = (sys.executable, "-P", "-m", "agentenv.host.user_namespace")
# Each of the kernel's settings that can stand in the way, the value that does, and one that helps.
_SYSCTLS = (
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "16384"),
    ("user.max_net_namespaces", "0", "16384"),
    ("user.max_mnt_namespaces", "0", "16384"),
    ("user.max_pid_namespaces", "0", "16384"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)


@cache
def why_unavailable() -> str | None:
    """Say why this user cannot have a user namespace and what would help, or return None."""
    trial = subprocess.run(_THIS_MODULE, capture_output=True, text=True, errors="replace")
    if not trial.returncode:
        return None
    fixes = [f"{name}={good}" for name, bad, good in _SYSCTLS if probes.sysctl(name) == bad]
    fix = f"an administrator can run: sysctl {' '.join(fixes)}"
    otherwise = "run as root, or in a container that allows them"
    return f"no user namespaces ({trial.stderr.strip()}); {fix if fixes else otherwise}"


def can_enter() -> bool:
    """Tell whether this process needs a user namespace, is not in one yet, and can have one."""
    has_entered = probes.is_rootless() and os.geteuid() == 0
    return not (probes.is_privileged() or has_entered or why_unavailable())


def reexec_inside(runtime: Path) -> None:
    """Replace this process by the same command inside a user namespace.

    If an earlier server has left processes in `runtime`, the namespace is theirs.
    """
    # In there, the password file would give root's.
    os.environ.setdefault("HOME", os.path.expanduser("~"))
    os.execv(sys.executable, [*_THIS_MODULE, str(runtime), sys.executable, *sys.orig_argv[1:]])


def _join(runtime: Path) -> bool:
    for pid, _ in marked_under(runtime):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/ns/user", "rb") as namespace:
            linux.call("setns", namespace.fileno(), linux.CLONE_NEWUSER)
            return True
    return False


def _create() -> None:
    maps = {"uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    linux.call("unshare", linux.CLONE_NEWUSER)
    for name, content in ({"setgroups": "deny"} | maps).items():
        Path("/proc/self", name).write_text(content)


def _main(arguments: list[str]) -> None:
    """Enter a namespace and run the command. With no arguments, only try to create one."""
    if not arguments:
        _create()
        linux.call("unshare", linux.CLONE_NEWNET | linux.CLONE_NEWNS | linux.CLONE_NEWPID)
        return
    if not _join(Path(arguments[0])):
        _create()
    os.execv(arguments[1], arguments[1:])


if __name__ == "__main__":
    try:
        _main(sys.argv[1:])
    except OSError as error:
        sys.exit(error.strerror)
