"""Runs `aenv`, and kills it or a helper just after a chosen step of `agentenv.failpoints`."""

import collections
import contextlib
import json
import os
import signal
import sys
import threading
from pathlib import Path

from agentenv import failpoints

COMMAND = [sys.executable, "-P", __file__]
# They only read, or happen all the time.
_IGNORED = {
    *("blockd.list", "blockd.stalled", "blockd.reads", "blockd.changes"),
    *("qemu.ringbuf-read", "qemu.query-status", "repository.write.schedule"),
}


class Trap:
    """An order to the server, in files beside its home. A step is a name and a count."""

    def __init__(self, home):
        self._home = Path(home)
        self._order = Path(f"{home}.order")
        self._trail = Path(f"{home}.trail")
        self._counts = collections.Counter()
        self._lock = threading.Lock()

    def set(self, step=None, helpers=None, spared=()):
        """Begin to record steps, and have the server killed after `step`.

        With `helpers`, those in that directory of run/ are killed in its place. Of blockd's two
        processes, only the one that works is, unless `helpers` is "keeper".
        """
        self._trail.write_text("")
        draft = self._order.with_suffix(".draft")
        draft.write_text(json.dumps([os.urandom(8).hex(), step, helpers, list(spared)]))
        draft.rename(self._order)

    @property
    def has_sprung(self):
        return not self._order.exists()

    @property
    def steps(self):
        """Those that have been taken since it was set."""
        return self._trail.read_text().splitlines()

    def take(self):
        """Take the order away, and tell whether it was still there. Only one side can succeed."""
        try:
            self._order.unlink()
        except FileNotFoundError:
            return False
        return True

    def on_failpoint(self, failpoint):
        """Record a finished step, and obey the order. This is the server's side."""
        name = failpoint.removesuffix(failpoints.DONE)
        if name == failpoint or name in _IGNORED:
            return
        # While it is held, no other thread gets past the end of a step.
        with self._lock:
            try:
                nonce, fatal, helpers, spared = json.loads(self._order.read_text())
            except FileNotFoundError:
                return
            self._counts[nonce, name] += 1
            step = f"{name} {self._counts[nonce, name]}"
            if step == fatal and self.take():
                self._kill(helpers, spared)
            with open(self._trail, "a") as trail:
                print(step, file=trail)

    def _kill(self, helpers, spared):
        from agentenv.host.processes import marked_under

        if not helpers:
            os.kill(os.getpid(), signal.SIGKILL)
        directory = self._home / "run" / ("vms" if helpers == "vms" else "blockd")
        for pid in {pid for pid, _ in marked_under(directory)} - set(spared):
            with contextlib.suppress(ProcessLookupError):
                if (os.getsid(pid) == pid) != (helpers == "blockd"):
                    os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    from agentenv.cli.main import main

    with failpoints.handled_by(Trap(os.environ["AENV_HOME_PATH"]).on_failpoint):
        sys.exit(main())
