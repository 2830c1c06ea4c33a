"""The disk of the `base` template."""

from pathlib import Path

from agentenv.templates.dependencies import owners, tools

USER = "user"
# Raise it when a change here should reach homes that already have the disk.
REVISION = 1

PACKAGES = (
    "bash ca-certificates curl git gzip iproute2 netbase procps python-is-python3 python3"
    " python3-pip python3-venv sudo tar"
)
_LEFT_OUT = ("/usr/share/man/*", "/usr/share/locale/*", "/usr/share/doc/*")
# envd writes the three files that name the machine; mmdebstrap would leave the host's.
_CUSTOMIZE = f"""
set -e
chroot "$1" useradd --create-home --shell /bin/bash --groups sudo {USER}
echo '{USER} ALL=(ALL:ALL) NOPASSWD: ALL' > "$1/etc/sudoers.d/{USER}"
chmod 440 "$1/etc/sudoers.d/{USER}"
rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED
rm -f "$1/etc/hosts" "$1/etc/hostname" "$1/etc/resolv.conf"
"""


def build_base_disk(
    target: Path, size_mib: int, source: tools.Source, progress: tools.Progress
) -> None:
    """Install a minimal Debian, and write it as `disk.layer` in the new directory `target`."""
    options = [
        "--variant=minbase",
        f"--include={PACKAGES}",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT),
        "--dpkgopt=path-include=/usr/share/doc/*/copyright",
        f"--customize-hook={_CUSTOMIZE}",
    ]

    def build(root: Path) -> None:
        edits = []
        if tools.can_give_owners():
            tools.bootstrap(root, options, source, progress)
        else:
            edits = owners.bootstrap(root, options, source, progress)
        # It holds the options of this one run.
        (root / "etc/apt/apt.conf.d/99mmdebstrap").unlink(missing_ok=True)
        progress("  making the file system")
        tools.layer_from_directory(root, target / "disk.layer", size_mib, ["-i", "16384"], edits)

    target.mkdir()
    tools.with_tree(target, build)
