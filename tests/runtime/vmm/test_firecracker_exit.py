"""Whom the Firecracker driver blames when the process ends.

The process is a script that logs and exits as Firecracker 1.16 does. test_drivers.py has the same
cases on the real one.
"""

import asyncio
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from agentenv.host.cgroups import Cgroups
from agentenv.host.jail import Jail
from agentenv.host.processes import Process, connect_to
from agentenv.runtime.vmm import drivers
from agentenv.runtime.vmm.firecracker import FirecrackerVm
from agentenv.runtime.vmm.interface import StopReason

PANIC = "Kernel panic - not syncing: sysrq triggered crash"
CLEAN_EXIT = "Firecracker exiting successfully. exit_code=0"

# Each connection to its socket brings one line of Python, which stands for an event in the VM.
SCRIPT = f"""#!{sys.executable} -IS
import os, socket, sys

def option(name, default):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default

def log(level, message):
    if level != "INFO" or option("--level", "Info") == "Info":
        shown = ":" + level if "--show-level" in sys.argv else ""
        print(f"2026-01-01T00:00:00 [anonymous-instance:main{{shown}}]", message, file=log_file)

def reset():
    log("INFO", "{CLEAN_EXIT}")
    sys.exit(0)

def fail(kvm_exit):
    log("ERROR", "Unexpected exit reason on vcpu run: " + kvm_exit)
    log("ERROR", "Firecracker exiting with error. exit_code=1")
    sys.exit(1)

sys.stdout.reconfigure(line_buffering=True)
log_file = open(option("--log-path", "/dev/stdout"), "a", buffering=1)
log("INFO", "Running Firecracker")
os.mkdir("run")
listener = socket.create_server(option("--api-sock", None), family=socket.AF_UNIX)
while True:
    exec(listener.accept()[0].makefile().readline())
"""


class PlainDirectory(Jail):
    """A jail that confines nothing, and so needs no root."""

    def __init__(self, directory):
        super().__init__(directory, Cgroups(0, {}, directory), 0)

    async def start(self, program, network):
        self.console_fd = program.stdout
        await self.spawn(program, None)

    def path(self, name):
        return Path(f"/proc/{self.process.pid}/cwd/{name}")


@pytest.fixture(params=["started", "adopted"])
async def vm(request, tmp_path):
    (binary := tmp_path / "vmm").write_text(SCRIPT)
    binary.chmod(0o755)
    (directory := tmp_path / "jail").mkdir()
    machine = SimpleNamespace(binary=binary, runtime={})
    jail = PlainDirectory(directory)
    started = await FirecrackerVm.launch(machine, jail, SimpleNamespace(namespace=None))
    if request.param == "started":
        yield started
    else:
        # The server that started it reads no more.
        asyncio.get_running_loop().remove_reader(jail.console_fd)
        found = PlainDirectory(directory)
        (found.process,) = Process.find_under(directory)
        adopted = await drivers.adopt(found)
        yield adopted
        await adopted.kill()
    await started.kill()


async def reason_after(vm, event):
    with connect_to(vm.jail.directory / "run/api") as connection:
        connection.sendall(event.encode() + b"\n")
    return await vm.wait_for_stop()


@pytest.mark.parametrize("printed", [PANIC, CLEAN_EXIT, f"{PANIC}\n{CLEAN_EXIT}"])
async def test_what_a_workload_printed_does_not_explain_a_kill(vm, printed):
    event = f"print({printed!r}); os.kill(os.getpid(), {signal.SIGKILL:d})"
    assert await reason_after(vm, event) is StopReason.VMM_EXITED
    assert printed in await vm.console()


async def test_a_crash_is_the_vmms_and_its_error_is_quoted(vm):
    assert await reason_after(vm, f"print({PANIC!r}); fail('Unknown')") is StopReason.VMM_EXITED
    assert "Unexpected exit reason on vcpu run: Unknown" in vm.exit_summary()
    assert "Running Firecracker" not in vm.exit_summary()


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ("reset()", StopReason.GUEST_SHUT_DOWN),
        (f"print({PANIC!r}); reset()", StopReason.GUEST_PANICKED),
        # A triple fault, which is Linux's last way to reboot.
        ("fail('Shutdown')", StopReason.GUEST_SHUT_DOWN),
        (f"print({PANIC!r}); fail('Shutdown')", StopReason.GUEST_PANICKED),
    ],
)
async def test_a_reboot_and_a_panic_are_the_guests(vm, event, reason):
    assert await reason_after(vm, event) is reason
