"""Runs `aenv`, and kills it or a helper just after a chosen step. A step is anything that leaves a
mark outside the server: a commit, a process, a file, an object, an order to blockd or to a VMM."""

import collections
import contextlib
import functools
import json
import os
import signal
import sys
from pathlib import Path

COMMAND = [sys.executable, "-P", __file__]
# They only read, or happen all the time.
_IGNORED = ("LIST", "STALLED", "READS", "CHANGES", "ringbuf-read", "query-status", "schedule")


class Trap:
    """The test's side."""

    def __init__(self, home):
        self._order, self._trail = Path(f"{home}.order"), Path(f"{home}.trail")

    def set(self, step=None, helpers=None, spared=()):
        """With `helpers`, those in that directory of run/ are killed, and not the server. Of
        blockd's two, only the one that works is, unless `helpers` is "keeper"."""
        self._trail.write_text("")
        draft = self._order.with_suffix(".draft")
        draft.write_text(json.dumps([os.urandom(8).hex(), step, helpers, list(spared)]))
        draft.rename(self._order)

    @property
    def has_sprung(self):
        return not self._order.exists()

    def remove(self):
        """Gives the steps that have been taken."""
        self._order.unlink(missing_ok=True)
        return self._trail.read_text().splitlines()


def _main():
    from agentenv.cli.main import main
    from agentenv.host import processes
    from agentenv.runtime.network.sandbox_network import SandboxNetwork
    from agentenv.runtime.vmm.qemu import QemuVm
    from agentenv.storage.catalog.database import Database
    from agentenv.storage.layers.blockd import Blockd
    from agentenv.storage.layers.store import LayerStore
    from agentenv.storage.repository.posix import Directory

    home, counts = os.environ["AENV_HOME_PATH"], collections.Counter()
    trap = Trap(home)

    def after(name):
        try:
            nonce, fatal, helpers, spared = json.loads(trap._order.read_text())
        except FileNotFoundError:
            return
        counts[nonce, name] += 1
        with open(trap._trail, "a") as trail:
            print(step := f"{name} {counts[nonce, name]}", file=trail)
        if step == fatal:
            trap.remove()
            if not helpers:
                os.kill(os.getpid(), signal.SIGKILL)
            directory = Path(home, "run", "vms" if helpers == "vms" else "blockd")
            for pid in {pid for pid, _ in processes.marked_under(directory)} - set(spared):
                with contextlib.suppress(ProcessLookupError):
                    if (os.getsid(pid) == pid) != (helpers == "blockd"):
                        os.kill(pid, signal.SIGKILL)

    def watch(owner, method, detail=lambda *_: ""):
        original = getattr(owner, method)

        @functools.wraps(original)
        async def watched(*arguments, **options):
            result = await original(*arguments, **options)
            if (said := detail(*arguments)) not in _IGNORED:
                after(f"{owner.__name__}.{method} {said}".strip())
            return result

        setattr(owner, method, watched)

    run = Database.run

    async def commit(self, work, *arguments, **options):
        changes = []

        def counted(db):
            before = db.connection.dbapi_connection.total_changes
            result = work(db, *arguments, **options)
            changes.append(db.connection.dbapi_connection.total_changes - before)
            return result

        result = await run(self, counted)
        if any(changes):
            after(f"commit {getattr(work, '__qualname__', 'partial')}")
        return result

    Database.run = commit
    watch(Blockd, "_call", lambda _, request, *__: request.name)
    watch(QemuVm, "execute", lambda _, command: command)
    watch(SandboxNetwork, "apply")
    for method in ("start", "kill"):
        watch(processes.Process, method)
    for method in ("create", "seal_upper", "pack", "sync", "remove"):
        watch(LayerStore, method)
    for method in ("write", "upload", "delete"):
        watch(Directory, method, lambda _, key, *__: key.partition("/")[0])
    sys.exit(main())


if __name__ == "__main__":
    _main()
