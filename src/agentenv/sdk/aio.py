"""The functions of `agentenv.sdk`, for `AsyncSandbox`. Their documentation is there."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar, cast

import httpx
from e2b import AsyncSandbox

from agentenv.sdk import calls
from agentenv.sdk.calls import AnySnapshot, Steps
from agentenv.sdk.results import Change, Ending, Fault, Snapshot

T = TypeVar("T")
S = TypeVar("S", bound=AsyncSandbox)


async def _run(sandbox: AsyncSandbox, steps: Steps[T]) -> T:
    async with httpx.AsyncClient(**calls.client_options(sandbox)) as client:
        try:
            request = next(steps)
            while True:
                try:
                    response = await client.send(request)
                except httpx.TransportError as error:
                    request = steps.throw(error)
                else:
                    request = steps.send(response)
        except StopIteration as done:
            result: T = done.value
            return result


async def _run_to_its_end(sandbox: AsyncSandbox, steps: Steps[T]) -> T:
    """Cancelling takes effect only afterwards."""
    task, cancelled = asyncio.create_task(_run(sandbox, steps)), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from (None if task.cancelled() else task.exception())
    return task.result()


async def rewind(
    sandbox: AsyncSandbox, snapshot: AnySnapshot, *, timeout: int | None = None
) -> None:
    await _run(sandbox, calls.rewind(sandbox, snapshot, timeout))


async def tree(sandbox: AsyncSandbox) -> list[Snapshot]:
    return await _run(sandbox, calls.tree(sandbox))


async def prune(
    sandbox: AsyncSandbox, top: AnySnapshot, *, keep: Iterable[AnySnapshot] = ()
) -> list[str]:
    return await _run(sandbox, calls.prune(sandbox, top, keep))


async def diff(
    sandbox: AsyncSandbox, old: AnySnapshot, new: AnySnapshot, path: str = "/"
) -> list[Change]:
    return await _run(sandbox, calls.diff(sandbox, old, new, path))


async def ending(sandbox: AsyncSandbox) -> Ending | None:
    return await _run(sandbox, calls.ending(sandbox))


async def fault(sandbox: AsyncSandbox, error: BaseException) -> Fault | None:
    return await _run(sandbox, calls.fault(sandbox, error))


@contextlib.asynccontextmanager
async def rollouts(parent: S, count: int, *, timeout: int = 300) -> AsyncIterator[list[S]]:
    group, options = calls.new_group(), parent.connection_config.get_api_params()
    try:
        ids = await _run_to_its_end(parent, calls.fork(parent, count, timeout, group))
        connecting = (type(parent).connect(each, timeout=timeout, **options) for each in ids)
        yield cast(list[S], await asyncio.gather(*connecting))
    finally:
        await _run_to_its_end(parent, calls.kill_group(parent, group))
