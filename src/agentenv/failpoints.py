"""Named places at which a test can make the server fail or crash.

A *step* is an action that leaves a mark outside the server's memory: a commit, a file, a process,
an order to blockd or to a VMM. Each step reaches two failpoints: its name before the action, and
its name with `DONE` appended after the action has succeeded. A handler may raise at the first,
which stands for a failure of the action, and may end the process at either.

Only tests install a handler. Without one, a failpoint does nothing.
"""

import contextlib
from collections.abc import Callable, Iterator

DONE = ".done"

_handlers: list[Callable[[str], None]] = []


def reach(name: str) -> None:
    """Tell the installed handlers that this failpoint is reached. Any thread may call it."""
    for handler in _handlers:
        handler(name)


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    """Reach the failpoints before and after the action in the body."""
    reach(name)
    yield
    reach(name + DONE)


@contextlib.contextmanager
def handled_by(handler: Callable[[str], None]) -> Iterator[None]:
    """Call `handler` with the name of each failpoint that is reached while the body runs."""
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)
