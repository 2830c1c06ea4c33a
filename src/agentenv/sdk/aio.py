"""The functions of `agentenv.sdk` as coroutines, for `AsyncSandbox`."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar, cast

from e2b import AsyncSandbox

from agentenv import sdk
from agentenv.sdk.groups import Group, Membership, PerFork

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound=AsyncSandbox)


def _start_thread(function: Callable[[], T]) -> asyncio.Future[T]:
    """Run a function in a thread of its own.

    In the loop's small executor, slow requests would delay the others, and the program's exit.
    """
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    return asyncio.wrap_future(outcome)


def _as_coroutine(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    async def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        return await _start_thread(functools.partial(function, *arguments, **keywords))

    return call


async def _uncancellable(function: Callable[[], T]) -> T:
    """Run a function in a thread, and let a cancellation take effect only once it has ended."""
    outcome = _start_thread(function)
    cancelled = None
    while not outcome.done():
        try:
            await asyncio.wait([outcome])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from outcome.exception()
    return outcome.result()


checkpoint = _as_coroutine(sdk.checkpoint)
clean = _as_coroutine(sdk.clean)
close_group = _as_coroutine(sdk.close_group)
create_group = _as_coroutine(sdk.create_group)
delete_checkpoint = _as_coroutine(sdk.delete_checkpoint)
diff = _as_coroutine(sdk.diff)
ending = _as_coroutine(sdk.ending)
expire = _as_coroutine(sdk.expire)
fault = _as_coroutine(sdk.fault)
fork_group = _as_coroutine(sdk.fork_group)
grade = _as_coroutine(sdk.grade)
join_group = _as_coroutine(sdk.join_group)
kill_group = _as_coroutine(sdk.kill_group)
label = _as_coroutine(sdk.label)
list_checkpoints = _as_coroutine(sdk.list_checkpoints)
list_groups = _as_coroutine(sdk.list_groups)
list_snapshots = _as_coroutine(sdk.list_snapshots)
patch = _as_coroutine(sdk.patch)
pause = _as_coroutine(sdk.pause)
pause_group = _as_coroutine(sdk.pause_group)
prune = _as_coroutine(sdk.prune)
restore = _as_coroutine(sdk.restore)
resume_group = _as_coroutine(sdk.resume_group)
rewind = _as_coroutine(sdk.rewind)
rewind_group = _as_coroutine(sdk.rewind_group)
run = _as_coroutine(sdk.run)
snapshot = _as_coroutine(sdk.snapshot)
snapshot_group = _as_coroutine(sdk.snapshot_group)
start_group = _as_coroutine(sdk.start_group)
transcript = _as_coroutine(sdk.transcript)
tree = _as_coroutine(sdk.tree)


@contextlib.asynccontextmanager
async def rollouts(
    parent: S, count: int, *, timeout: int = 300, envs: PerFork = None, metadata: PerFork = None
) -> AsyncIterator[Group[S]]:
    """Yield all of `count` forks, or raise. At the block's end, kill them and their own forks."""
    membership = Membership(parent)
    options = parent.connection_config.get_api_params()
    try:
        ids = await _uncancellable(lambda: membership.fork(count, timeout, envs, metadata))
        connecting = (type(parent).connect(fork_id, timeout=timeout, **options) for fork_id in ids)
        yield Group(cast(list[S], await asyncio.gather(*connecting)))
    finally:
        await _uncancellable(membership.end)
