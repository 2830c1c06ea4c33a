"""Groups of forks, which start whole or not at all, and are gone at the end of their block."""

import contextlib
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import e2b
import httpx

from agentenv.client import Api, ApiError
from agentenv.sdk.connection import AnySandbox, api_of

S = TypeVar("S", bound=e2b.Sandbox)
A = TypeVar("A", bound=AnySandbox)
# The same for every fork, or one for each.
PerFork = Mapping[str, str] | Sequence[Mapping[str, str]] | None

_KILL_ATTEMPTS = 3
_KEPT_SECONDS = 7 * 24 * 3600
# The sandboxes that are to outlive their groups, and for how long. Groups around theirs see it too.
_kept: dict[str, int | None] = {}


class Group(list[A]):
    """The forks of one `rollouts` block, in the order of their `envs` and `metadata`."""

    def keep(self, member: A, *, expires_in: int | None = _KEPT_SECONDS) -> None:
        """Have a member paused at the block's end, for a post-mortem, and deleted only later."""
        _kept[member.sandbox_id] = expires_in


def _for_each(given: PerFork, count: int, name: str) -> Sequence[Mapping[str, str]]:
    if given is None or isinstance(given, Mapping):
        return [given or {}] * count
    if len(given) != count:
        raise e2b.InvalidArgumentException(
            f"{name} has {len(given)} items, for {count} forks; give one for each fork"
        )
    return given


def _for_all(api: Api, members: Iterable[str]) -> None:
    """Kill or pause each member. One that fails does not save the others."""
    failure = None
    for member in members:
        try:
            if member in _kept:
                api.pause(member, _kept[member])
            else:
                api.kill(member)
        except ApiError as error:
            # It has ended, or was paused already.
            if error.code != 404 and not (error.code == 409 and member in _kept):
                failure = error
    if failure:
        raise failure


class Membership:
    """What makes sandboxes one group: a key in their metadata, which their own forks inherit."""

    def __init__(self, parent: AnySandbox) -> None:
        self._parent = parent
        # Each group has a key of its own, so that groups can nest.
        self._metadata = {f"agentenv-group-{secrets.token_hex(8)}": "member"}

    def fork(self, count: int, timeout: int, envs: PerFork, metadata: PerFork) -> list[str]:
        """Make all of `count` forks and return their IDs, or raise the first failure."""
        pairs = zip(
            _for_each(envs, count, "envs"), _for_each(metadata, count, "metadata"), strict=True
        )
        forks = [
            {"envVars": {**own}, "metadata": {**labels, **self._metadata}} for own, labels in pairs
        ]
        with api_of(self._parent) as api:
            results = api.fork(self._parent.sandbox_id, forks, timeout)
            if errors := [result["error"] for result in results if "error" in result]:
                raise ApiError(errors[0]["code"], errors[0]["message"])
        return [result["sandbox"]["sandboxID"] for result in results]

    def end(self) -> None:
        """Kill members until only the kept ones are left, trying again after a few failures."""
        done: set[str] = set()
        failures = 0
        while True:
            try:
                with api_of(self._parent) as api:
                    members = {each["sandboxID"] for each in api.sandboxes(self._metadata)} - done
                    if not members:
                        return
                    _for_all(api, members)
                    done |= members
            except (httpx.TransportError, e2b.SandboxException):
                failures += 1
                if failures == _KILL_ATTEMPTS:
                    raise


@contextlib.contextmanager
def rollouts(
    parent: S, count: int, *, timeout: int = 300, envs: PerFork = None, metadata: PerFork = None
) -> Iterator[Group[S]]:
    """Yield all of `count` forks, or raise. At the block's end, kill them and their own forks.

    The parent may be paused. `envs` and `metadata` are added to its own: a mapping for every fork,
    or a list with one for each.
    """
    membership = Membership(parent)
    options = parent.connection_config.get_api_params()

    def connect(sandbox_id: str) -> S:
        return cast(S, type(parent).connect(sandbox_id, timeout=timeout, **options))

    try:
        # Even after Ctrl-C, leaving the executor waits for the server, which is still forking.
        with ThreadPoolExecutor() as threads:
            ids = threads.submit(membership.fork, count, timeout, envs, metadata).result()
            group = Group(threads.map(connect, ids))
        yield group
    finally:
        membership.end()
