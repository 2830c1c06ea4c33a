"""The same work for many subjects, where one failure does not stop the others."""

import queue
import threading
from collections.abc import Callable, Sequence

from agentenv.cli.bars import bar
from agentenv.cli.client import Unreachable
from agentenv.cli.terminal import tell, warn
from agentenv.errors import AenvError


def for_each(title: str, subjects: Sequence[str], work: Callable[[str], str], jobs: int) -> int:
    """Prints what `work` returns or raises, and returns how many failed."""
    waiting = iter(subjects)
    outcomes: queue.SimpleQueue[tuple[str, str | Exception]] = queue.SimpleQueue()

    def serve() -> None:
        for subject in waiting:
            try:
                outcomes.put((subject, work(subject)))
            except Exception as error:
                outcomes.put((subject, error))

    # Ctrl-C would have to wait for an executor's threads.
    for _ in subjects[:jobs]:
        threading.Thread(target=serve, daemon=True).start()
    failures = 0
    with bar(title, len(subjects), "items") as advance:
        for subject, outcome in (outcomes.get() for _ in subjects):
            advance(1)
            if isinstance(outcome, str):
                tell(outcome)
            elif isinstance(outcome, Unreachable) or not isinstance(outcome, AenvError):
                raise outcome
            else:
                failures += 1
                warn(str(outcome) if subject in str(outcome) else f"{subject}: {outcome}")
    return failures
