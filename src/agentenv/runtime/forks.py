"""Forks: one checkpoint of a sandbox, and children that each start from it, here or elsewhere."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from agentenv.errors import INTERNAL_ERROR, AenvError, Conflict
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending, Fault, Reason
from agentenv.runtime.records import Sandbox, SandboxSpec, State, VmBinding
from agentenv.runtime.service import SandboxService
from agentenv.runtime.telemetry.transcript import Step
from agentenv.storage.catalog.owners import Quota
from agentenv.storage.catalog.schema import now
from agentenv.storage.snapshots import names
from agentenv.tasks import gather_all, logging_failure

log = logging.getLogger(__name__)

_NOT_SENT = Ending(Reason.START_FAILURE, Fault.PLATFORM, "it did not start: no other node took it")


@dataclass(frozen=True)
class Child:
    """What one fork has on top of its parent's metadata and variables."""

    metadata: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


async def fork(
    runtime: RuntimeContext,
    sandboxes: SandboxService,
    parent_id: str,
    children: Sequence[Child],
    seconds: int,
) -> list[Sandbox | AenvError]:
    """Start copies of a live or a paused sandbox, in the order given. Each can fail by itself."""
    # The key is no sandbox's. It only gives the work a task that outlasts its client.
    return await sandboxes.instances.operations.run(
        f"fork {names.new_id()}", lambda: _fork(runtime, sandboxes, parent_id, children, seconds)
    )


async def _fork(
    runtime: RuntimeContext,
    sandboxes: SandboxService,
    parent_id: str,
    children: Sequence[Child],
    seconds: int,
) -> list[Sandbox | AenvError]:
    store = runtime.store
    with contextlib.ExitStack() as refs:
        # The parent is locked only for its checkpoint, and goes on while its children start.
        async with sandboxes.checkpointed(parent_id) as parent:
            head = refs.enter_context(store.refs.take(parent.binding.head))
            origin = refs.enter_context(store.refs.take(parent.binding.origin or head.id))
            step = Step("forked", {"parentID": parent_id, "source": [parent_id, now()]})
        if parent.state is State.PAUSED and not (await store.manifest(head.id)).platform:
            raise Conflict(f"sandbox {parent_id} was paused without its memory; resume it first")
        specs = [parent.spec.with_more(child.metadata, child.environment) for child in children]
        binding, event = VmBinding(head.id, origin.id), f"forked from {parent_id}"

        async def send(spec: SandboxSpec, node_id: str) -> Sandbox:
            """Record a child as paused, for as long as another node needs to resume it."""
            child = Sandbox(names.new_id(), spec, State.RUNNING, now(), 0, binding)
            paused = replace(child.as_paused(binding, {}), resumed_at=now()).in_transit()
            await sandboxes.add_paused(paused, event, step, {Quota.SANDBOXES: 1})
            try:
                await sandboxes.ownership.send(child.id, node_id, seconds)
            except AenvError:
                with logging_failure("deleting a fork that no other node took"):
                    await sandboxes.kill(child.id, _NOT_SENT)
                raise
            return child

        others = await sandboxes.ownership.nodes_for_forks(parent, len(specs))
        count_here = len(specs) - len(others)
        siblings = asyncio.Barrier(max(1, count_here))
        starts = [
            sandboxes.start_new(spec, binding, event, seconds=seconds, siblings=siblings, step=step)
            for spec in specs[:count_here]
        ]
        starts += map(send, specs[count_here:], others)
        return await gather_all(*map(_or_error, starts))


async def _or_error(start: Awaitable[Sandbox]) -> Sandbox | AenvError:
    try:
        return await start
    except AenvError as error:
        return error
    except Exception:
        # Its siblings run, and their client must learn of them.
        log.exception("a fork failed")
        return AenvError(INTERNAL_ERROR)
