"""Failures that are injected at failpoints."""

import contextlib
import threading

from agentenv import failpoints, logs


def _is_for_a_pool(name):
    """Tell whether this step prepares or discards a VMM on behalf of no request and no sandbox."""
    is_for_somebody = logs.request_id.get() or logs.sandbox_id.get()
    return name.startswith(("vmm.", "network.apply")) and not is_for_somebody


@contextlib.contextmanager
def failing(where, error, *, times=1, after=0):
    """Raise `error` at a failpoint, and yield the list of the failpoints at which it was raised.

    `where` is a failpoint's name, or a predicate on the names of steps (it never sees a ".done").
    The first `after` matches pass, and the next `times` fail: all of them if that is None.
    The pools, which fill at any time, use up neither. Failpoints belong to the process, so this
    affects every fake server in it.
    """
    failed, lock = [], threading.Lock()
    matches = 0

    def is_match(name):
        if isinstance(where, str):
            return name == where
        return not name.endswith(failpoints.DONE) and where(name)

    def handle(name):
        nonlocal matches
        is_counted = after or times is not None
        if not is_match(name) or (is_counted and _is_for_a_pool(name)):
            return
        with lock:
            matches += 1
            if matches <= after or (times is not None and len(failed) >= times):
                return
            failed.append(name)
        raise error

    with failpoints.handled_by(handle):
        yield failed
