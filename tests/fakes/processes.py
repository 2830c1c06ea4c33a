"""Stand-ins for processes and their jails."""

import asyncio
import contextlib
import itertools
import shutil
import signal

from agentenv import failpoints
from agentenv.errors import VmmError

# Above the kernel's limit, so that a stray `os.kill` can hit no real process.
_pids = itertools.count(5_000_000)


class FakeProcess:
    """A process as `agentenv.host.processes.Process` shows it."""

    def __init__(self, directory):
        self.pid = next(_pids)
        self.directory = directory
        self.exited = asyncio.Event()
        self._status = None
        self.is_adopted = False
        self.is_suspended = False
        self.suspensions = set()
        self._loop = asyncio.get_running_loop()

    @property
    def status(self):
        """As with a real process, only its parent learns it."""
        return None if self.is_adopted else self._status

    def on_signal(self):
        """React to having been suspended, continued or ended."""

    def in_loop(self, function, *arguments):
        """Call a function in the host's event loop, from any thread, and return its result."""
        if running_loop() is self._loop:
            return function(*arguments)

        async def call():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def crash(self):
        """End the process behind the server's back. Any thread may call this."""
        self.in_loop(self.signal, signal.SIGKILL)

    def signal(self, number):
        if self.exited.is_set():
            return
        if number in (signal.SIGSTOP, signal.SIGCONT):
            self.is_suspended = number == signal.SIGSTOP
        else:
            self._status = -number
            self.exited.set()
        self.on_signal()

    def set_suspended(self, cause, is_suspended):
        (self.suspensions.add if is_suspended else self.suspensions.discard)(cause)
        self.signal(signal.SIGSTOP if self.suspensions else signal.SIGCONT)

    async def kill(self):
        with failpoints.step("process.kill"):
            self.signal(signal.SIGKILL)
            await asyncio.sleep(0)

    kill_with_children = kill

    @contextlib.contextmanager
    def pinned(self):
        if self.exited.is_set():
            raise VmmError(f"the VMM has ended: {self.exit_summary()}")
        yield str(self.directory)

    def generated_code_bytes(self):
        return 0

    def private_bytes(self):
        return 0

    async def ends_soon(self):
        return self.exited.is_set()

    def exit_summary(self):
        return f"signal {-self.status}" if self.status else "it left no message"


def running_loop():
    """Return the event loop in which the caller runs, or None."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class FakeJail:
    """A VMM's directory and process."""

    def __init__(self, process):
        self.directory = process.directory
        self.process = process
        # A test sets it before it crashes the process.
        self.is_out_of_memory = False

    def was_killed_for_memory(self):
        return self.is_out_of_memory

    async def destroy(self):
        await self.process.kill()
        shutil.rmtree(self.directory, ignore_errors=True)


class FakeJailer:
    """The list of a host's jails."""

    memory_cgroup = None

    def __init__(self, host):
        self._host = host

    def processes(self):
        return [vm.jail.process for vm in self._host.vms.values()]

    async def recover(self):
        vms = self._host.vms
        for path in self._host.jails.glob("*"):
            if path.name not in vms:
                shutil.rmtree(path)
        for vm in vms.values():
            vm.jail.process.suspensions.clear()
            vm.jail.process.is_adopted = True
            vm.jail.process.signal(signal.SIGCONT)
        return [vm.jail for vm in vms.values()]
