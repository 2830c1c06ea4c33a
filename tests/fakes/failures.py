"""Failures that are injected at failpoints."""

import contextlib
import threading

from agentenv import failpoints


@contextlib.contextmanager
def failing(where, error, *, times=1, after=0):
    """Raise `error` at a failpoint, and yield the list of the failpoints at which it was raised.

    `where` is a failpoint's name, or a predicate on the names of steps (it never sees a ".done").
    The first `after` matches pass, and the next `times` fail: all of them if that is None.
    Failpoints belong to the process, so this affects every fake server in it.
    """
    failed, lock = [], threading.Lock()
    matches = 0

    def is_match(name):
        if isinstance(where, str):
            return name == where
        return not name.endswith(failpoints.DONE) and where(name)

    def handle(name):
        nonlocal matches
        if not is_match(name):
            return
        with lock:
            matches += 1
            if matches <= after or (times is not None and len(failed) >= times):
                return
            failed.append(name)
        raise error

    with failpoints.handled_by(handle):
        yield failed
