"""The functions for `Sandbox`."""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import httpx
from e2b import Sandbox

from agentenv.sdk import calls
from agentenv.sdk.calls import AnySnapshot, Steps
from agentenv.sdk.results import Change, Ending, Fault, Snapshot

T = TypeVar("T")
S = TypeVar("S", bound=Sandbox)


def _run(sandbox: Sandbox, steps: Steps[T]) -> T:
    with httpx.Client(**calls.client_options(sandbox)) as client:
        try:
            request = next(steps)
            while True:
                try:
                    response = client.send(request)
                except httpx.TransportError as error:
                    request = steps.throw(error)
                else:
                    request = steps.send(response)
        except StopIteration as done:
            result: T = done.value
            return result


def rewind(sandbox: Sandbox, snapshot: AnySnapshot, *, timeout: int | None = None) -> None:
    """Puts its files, memory and processes back as the snapshot has them. The handle stays good."""
    _run(sandbox, calls.rewind(sandbox, snapshot, timeout))


def tree(sandbox: Sandbox) -> list[Snapshot]:
    """The snapshots that it has taken or comes from, and all their relatives. Oldest first."""
    return _run(sandbox, calls.tree(sandbox))


def prune(sandbox: Sandbox, top: AnySnapshot, *, keep: Iterable[AnySnapshot] = ()) -> list[str]:
    """Deletes a snapshot and its descendants, but for `keep` and their ancestors. Gives the IDs."""
    return _run(sandbox, calls.prune(sandbox, top, keep))


def diff(sandbox: Sandbox, old: AnySnapshot, new: AnySnapshot, path: str = "/") -> list[Change]:
    """The files under `path` that differ. The sandbox only says which server to ask."""
    return _run(sandbox, calls.diff(sandbox, old, new, path))


def ending(sandbox: Sandbox) -> Ending | None:
    """Why it ended, or None while it is running or paused."""
    return _run(sandbox, calls.ending(sandbox))


def fault(sandbox: Sandbox, error: BaseException) -> Fault | None:
    """Who caused what a call on the sandbox has just raised, or None if the server cannot tell."""
    return _run(sandbox, calls.fault(sandbox, error))


@contextlib.contextmanager
def rollouts(parent: S, count: int, *, timeout: int = 300) -> Iterator[list[S]]:
    """All of `count` forks, or an error. However the block ends, they and theirs are killed."""
    group, options = calls.new_group(), parent.connection_config.get_api_params()

    def connect(sandbox_id: str) -> S:
        return cast(S, type(parent).connect(sandbox_id, timeout=timeout, **options))

    try:
        # Even after Ctrl-C, leaving it waits for the server, which is still making forks.
        with ThreadPoolExecutor() as threads:
            ids = threads.submit(_run, parent, calls.fork(parent, count, timeout, group)).result()
            members = list(threads.map(connect, ids))
        yield members
    finally:
        _run(parent, calls.kill_group(parent, group))
