"""The real HTTP server on a fake host, in a thread of the test's process."""

import asyncio
import concurrent.futures
import logging
import shutil
import signal
import threading

import uvloop
from harness.server import BaseServer

from agentenv.server import serving
from fakes.host import FakeHost

_THREAD_NAME = "fake server"


class FakeServer(BaseServer):
    """A server whose VMs are fake. Its metrics and failpoints are those of the whole process."""

    def __init__(self, home, **variables):
        super().__init__(home, **variables)
        self.host = FakeHost(self.home)
        # The `Node` that is being served.
        self.open_node = None
        self._loop = uvloop.new_event_loop()
        self._threads = concurrent.futures.ThreadPoolExecutor(initializer=self.host.claim_thread)
        self._loop.set_default_executor(self._threads)
        self._thread = threading.Thread(
            target=self._loop.run_forever, name=_THREAD_NAME, daemon=True
        )
        self._thread.start()
        self._serving = self._stop = None
        self._handler = logging.FileHandler(self.log)
        self._handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._handler.addFilter(lambda record: record.thread == self._thread.ident)
        # A dead process logs nothing.
        self._handler.addFilter(lambda _: not self.host.has_crashed)
        logging.getLogger().addHandler(self._handler)
        logging.getLogger("agentenv").setLevel(logging.INFO)

    def run(self, coroutine):
        """Run a coroutine in the server's event loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _serve(self, announce):
        settings = self.host.settings(**self.variables)
        self._stop = asyncio.Event()
        with serving.bind(settings) as listener:
            port = listener.getsockname()[1]
            async with self.host.open_node(api_port=port, **self.variables) as self.open_node:
                endpoint = serving.Endpoint.of(settings, listener)
                await serving.serve(self.open_node, endpoint, self._stop, announce)

    @property
    def is_running(self):
        return bool(self._serving) and not self._serving.done()

    def start(self):
        """Serve, or raise the error that prevents it."""
        exports = concurrent.futures.Future()
        self._serving = asyncio.run_coroutine_threadsafe(
            self._serve(exports.set_result), self._loop
        )
        concurrent.futures.wait([exports, self._serving], return_when="FIRST_COMPLETED")
        if not exports.done():
            self._serving.result()
        self._connect_to(exports.result())
        return self

    def stop(self, number=signal.SIGTERM):
        """Stop as after SIGTERM, SIGUSR1 or SIGKILL, and return the status. A failure is raised."""

        async def deliver():
            if number == signal.SIGKILL:
                self.host.crash()
            elif number == signal.SIGUSR1:
                self.open_node.restart.set()
            self._stop.set()

        self.run(deliver())
        self._serving.result()
        return -number if number == signal.SIGKILL else 0

    def crash(self):
        """Die now, as after SIGKILL, which also ends the open requests. Any thread may call it."""
        self.host.crash()
        self._loop.call_soon_threadsafe(self._stop.set)

    def freeze(self):
        """Stop for good and clear nothing up, which is quick however many sandboxes there are."""
        self.host.crash()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._threads.shutdown(cancel_futures=True)

    def vanish(self):
        """End as a machine does that is switched off and thrown away."""
        self.stop(signal.SIGKILL)
        self.run(self.host.power_off())
        shutil.rmtree(self.home)

    def vm_of(self, sandbox):
        """Return a sandbox's `FakeVm`."""
        vm_id = self.vm_id_of(sandbox)
        return self.host.vms[vm_id]

    def vmm_of(self, sandbox):
        return self.vm_of(sandbox).jail.process.pid

    def vmms(self):
        return {vm.jail.process.pid for vm in self.host.vms.values()}

    def kill_vmm(self, pid):
        (vm,) = (vm for vm in self.host.vms.values() if vm.jail.process.pid == pid)
        vm.crash()

    def _check_host_is_bare(self, networks):
        spares = {key for key, vm in self.host.vms.items() if not vm.memory}
        assert self.host.vms.keys() == spares
        assert {path.name for path in self.host.jails.glob("*")} == spares
        assert len(spares) <= len(self.host.networks) == networks
        assert not self.host.disks
        assert not self.host.faults

    def close(self):
        try:
            if self.home.exists() and hasattr(self, "url"):
                if not self.is_running:
                    self.start()
                self.clear()
                self.stop()
                assert "Traceback" not in self.log.read_text(), self.log.read_text()
        finally:
            try:
                if self.is_running:
                    self.stop(signal.SIGKILL)
                self.run(self.host.close())
            finally:
                self._end_thread()

    def _end_thread(self):
        self.run(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        logging.getLogger().removeHandler(self._handler)
        self._handler.close()
