"""The lab: an emulated host whose emulated CPU can itself run KVM. `scripts/lab` starts it.

It boots as a sandbox does, and then takes this host's files as its root, under a layer that takes
its writes and goes with it. It has no way out to the network.
"""

import asyncio
import contextlib
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from agentenv_bench.unconfined import Unconfined

from agentenv.cli.serving import stop_on_signals
from agentenv.cli.terminal import progress
from agentenv.config import DiskRateLimit, NetworkRateLimit
from agentenv.errors import AenvError, VmmError
from agentenv.host import linux
from agentenv.host.processes import listen_at
from agentenv.logs import configure_logging
from agentenv.runtime.guest import commands
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.protocol import Frame, Request
from agentenv.runtime.network.slot import NetworkSlot
from agentenv.runtime.vmm import hardware
from agentenv.runtime.vmm.qemu import QemuVm
from agentenv.runtime.vmm.qemu_machine import QemuMachine
from agentenv.storage.layers.lsmt import raw_from_layer
from agentenv.storage.snapshots.manifest import MachineSize
from agentenv.tasks import cancel, cancel_on
from agentenv.templates import tools
from harness.fetch import ROOT, dependencies

# With a second CPU, QEMU 7.2 now and then misses a change to the kernel's code, or gives the lab an
# interrupt just as a guest leaves, and the lab panics.
SIZE = MachineSize(vcpus=1, memory_mib=int(os.environ.get("AENV_LAB_MEMORY_MIB", 8192)))
SECONDS = float(os.environ.get("AENV_LAB_SECONDS", 4 * 3600))
# A file for /lab, which is made if it is missing. The lab ends as if its power were cut.
KEPT_DISK = os.environ.get("AENV_LAB_DISK")
CPU = "EPYC,+svm,+npt"
# What the lab exits with when it fails itself, as `timeout` and `docker run` do.
BROKEN = 125
NUDGE_SECONDS = 1

# Run by another process than the first, envd is modprobe.
ENTER = """
set -e
for module in kvm_amd ublk_drv tun; do
    /proc/1/exe $module || [ -d /sys/module/$module ] || echo "lab: cannot load $module" >&2
done
mkdir /host /changes /work /merged
mount -t virtiofs host /host
mount -t overlay -o lowerdir=/host,upperdir=/changes,workdir=/work lab /merged
for kernels in proc sys dev lib/modules; do
    mkdir -p /merged/$kernels
    mount --rbind /$kernels /merged/$kernels
done
mkdir /merged/lab /merged/old
mount /dev/vdc /merged/lab
pivot_root /merged /merged/old
cd "$LAB_DIRECTORY"
PATH=$LAB_PATH exec "$@"
"""


def serve_host_files(socket):
    def make_read_only():
        linux.call("unshare", linux.CLONE_NEWNS)
        mount_setattr, recursive, read_only, private = 442, 0x8000, 1, 1 << 18
        change = struct.pack("4Q", read_only, 0, private, 0)
        linux.call("syscall", mount_setattr, -1, b"/", recursive, change, len(change))

    with listen_at(socket) as listener:
        return subprocess.Popen(
            [
                shutil.which("virtiofsd", path="/usr/libexec:/usr/lib/qemu"),
                f"--fd={listener.fileno()}",
                *("-o", "source=/,cache=always,sandbox=chroot"),
            ],
            pass_fds=[listener.fileno()],
            preexec_fn=make_read_only,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def prepare_files(directory, fetched):
    boot = replace(
        fetched, settings=fetched.settings.model_copy(update={"runtime_path": directory})
    )
    (directory / hardware.KERNEL).symlink_to(boot.write_boot_files().kernel)
    raw_from_layer(fetched.base_layer, directory / hardware.DISK)
    raw_from_layer(fetched.kernel.modules_layer, directory / hardware.MODULES)
    tree = directory / "tree"
    (tree / "tmp").mkdir(parents=True)
    for needed in (fetched.kernel.directory, fetched.base_layer.parent):
        shutil.copytree(needed, tree / "home" / "deps" / needed.name, copy_function=os.link)
    options = ["-q", "-t", "ext4", "-E", "lazy_journal_init=1", "-i", "1048576", "-d", tree]
    if not (disk := Path(KEPT_DISK or directory / "lab")).exists():
        tools.run("mke2fs", [*options, disk, "64G"])
    if KEPT_DISK:
        (directory / "lab").symlink_to(disk.resolve())


def qemu_arguments(settings):
    machine = QemuMachine.probe(settings, "tcg")
    arguments = machine.arguments(SIZE, DiskRateLimit(), direct=False, maps_memory=False)
    replaced = {
        "-cpu": CPU + ",-avx2" * machine.has_faulty_gathers,
        "-accel": "tcg,tb-size=1024",
        # virtiofsd reads and writes it.
        "-object": f"memory-backend-memfd,share=on,id=ram,size={SIZE.memory_mib}M",
    }
    for option, value in replaced.items():
        arguments[arguments.index(option) + 1] = value
    return [
        *arguments,
        *("-drive", "file=lab,format=raw,if=none,id=lab,discard=unmap"),
        *("-device", "virtio-blk-device,drive=lab"),
        *("-chardev", "socket,id=files,path=files"),
        *("-device", "vhost-user-fs-device,chardev=files,tag=host"),
        *machine.boot_arguments(),
    ]


async def nudge(link):
    """As a guest enters or leaves, QEMU can lose the lab's timer interrupt, and the lab would
    sleep until another came."""
    while True:
        await asyncio.sleep(NUDGE_SECONDS)
        with contextlib.suppress(AenvError):
            await link.call(Request.MEASURE)


async def relay(link, command):
    await link.wait_for_boot()
    nudging = asyncio.create_task(nudge(link))
    try:
        return await follow(link, command)
    finally:
        await cancel(nudging)


async def follow(link, command):
    passed = {name: value for name, value in os.environ.items() if name.startswith("AENV_")}
    environment = passed | {
        "PATH": "/usr/sbin:/usr/bin",
        "LANG": "C.UTF-8",
        "TMPDIR": "/lab/tmp",
        "AENV_HOME_PATH": "/lab/home",
        "AENV_DEPS_PATH": "/lab/home/deps",
        "LAB_DIRECTORY": os.getcwd(),
        "LAB_PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    arguments = ["unshare", "--mount", "sh", "-c", ENTER, "lab", *command]
    async with commands.start(link, commands.CommandSpec(arguments, environment, "root")) as stream:
        while isinstance(event := await stream.next(), commands.Output):
            target = sys.stderr if event.stream is Frame.STDERR else sys.stdout
            target.buffer.write(event.data)
            target.flush()
            stream.acknowledge(stream.position)
    status = os.waitstatus_to_exitcode(event.wait_status)
    return status if status >= 0 else 128 - status


async def run(directory, settings, command):
    async with contextlib.AsyncExitStack() as stack:
        slot = stack.enter_context(contextlib.closing(await NetworkSlot.create(NetworkRateLimit())))
        vm = await QemuVm.launch(qemu_arguments(settings), {}, Unconfined(directory), slot)
        stack.push_async_callback(vm.kill)
        await vm.resume()
        running = asyncio.create_task(relay(EnvdClient(slot, 600), command))
        trouble = asyncio.create_task(vm.wait_for_stop())
        stack.push_async_callback(cancel, running, trouble)
        await asyncio.wait([running, trouble], timeout=SECONDS, return_when="FIRST_COMPLETED")
        if running.done():
            return running.result()
        what = trouble.result().name if trouble.done() else f"no end after {SECONDS:g} s"
        raise VmmError(f"{what}: {(await vm.console())[-4000:]!r}")


def main(command):
    async def until_stopped(directory):
        return await cancel_on(stop_on_signals(), run(directory, fetched.settings, command))

    configure_logging()
    fetched = dependencies()
    fetched.fetch(progress)
    with tempfile.TemporaryDirectory(prefix="lab-", dir=ROOT / ".cache") as name:
        prepare_files(Path(name), fetched)
        with serve_host_files(Path(name, "files")) as files:
            try:
                return asyncio.run(until_stopped(Path(name)))
            finally:
                files.kill()


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except AenvError as error:
        print(f"lab: {error}", file=sys.stderr)
        sys.exit(BROKEN)
