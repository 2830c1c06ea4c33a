"""What a sandbox is doing, what it has done, and why it ended."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Response
from starlette.responses import JSONResponse

from agentenv.errors import AenvError, Conflict, GuestUnreachable, NotRunning, Unhealthy
from agentenv.runtime.endings import EndedSandbox, Fault
from agentenv.runtime.guest import commands
from agentenv.runtime.guest.history import CommandFinished, CommandStarted
from agentenv.runtime.guest.processes import list_processes
from agentenv.runtime.telemetry import journal
from agentenv.server.control.serialization import rfc3339
from agentenv.server.node import Node

_LISTING_SECONDS, _CHECK_SECONDS = 45, 5


def describe_ending(ended: EndedSandbox) -> dict[str, Any]:
    return {"sandboxID": ended.sandbox_id, **vars(ended.ending), "endedAt": rfc3339(ended.time)}


def _command(
    start: CommandStarted, finish: CommandFinished | None, is_alive: bool
) -> dict[str, Any]:
    described = {
        "pid": start.pid,
        "command": start.arguments,
        "user": start.user,
        "startedAt": rfc3339(start.time),
        "endedAt": finish and rfc3339(finish.time),
        "status": finish.status if finish else "running" if is_alive else "unknown",
        "exitCode": finish and finish.exit_code,
        "stalledSeconds": round(finish.stalled_seconds, 3) if finish else 0,
        "fault": None,
    }
    if finish and finish.status == "timed_out":
        described["fault"] = Fault.PLATFORM if finish.was_starved else Fault.WORKLOAD
    return described


@contextlib.asynccontextmanager
async def _answering(sandbox_id: str, seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except (GuestUnreachable, TimeoutError):
        raise Unhealthy(f"sandbox {sandbox_id} does not answer; see its logs") from None


def inspection_routes(node: Node) -> APIRouter:
    router, sandboxes, run = APIRouter(), node.sandboxes, node.store.database.run

    @router.get("/sandboxes/{sandbox_id}/ending")
    async def ending(sandbox_id: str) -> Response:
        if ended := await sandboxes.ending_of(sandbox_id):
            return JSONResponse(describe_ending(ended))
        raise Conflict(f"sandbox {sandbox_id} has not ended")

    async def alive_in(sandbox_id: str) -> set[int] | None:
        """The pids of its commands, or None if its guest cannot be asked."""
        if instance := sandboxes.find_instance(sandbox_id):
            with contextlib.suppress(AenvError):
                async with _answering(sandbox_id, _CHECK_SECONDS):
                    if not instance.is_hibernating:
                        return {
                            pid for pid, _ in await commands.list_commands(instance.machine.envd)
                        }
            return None
        with contextlib.suppress(NotRunning):
            await sandboxes.get(sandbox_id)
            return None
        return set()

    @router.get("/sandboxes/{sandbox_id}/commands")
    async def list_commands(sandbox_id: str) -> Response:
        async def read() -> list[tuple[CommandStarted, CommandFinished | None]]:
            if instance := sandboxes.find_instance(sandbox_id):
                await instance.observer.record_commands()
            return await run(journal.read_commands, sandbox_id)

        if not (earlier := await read()):
            await sandboxes.ending_of(sandbox_id)
        if all(finish for _, finish in earlier):
            return JSONResponse([_command(*each, False) for each in earlier])
        alive, known = await alive_in(sandbox_id), [start for start, _ in earlier]
        latest = {start.pid: start for start in known}

        def is_alive(start: CommandStarted) -> bool:
            is_listed = alive is None or start.pid in alive
            return start not in known or (is_listed and latest[start.pid] == start)

        # Again, for those that have ended since.
        return JSONResponse([_command(*each, is_alive(each[0])) for each in await read()])

    @router.get("/sandboxes/{sandbox_id}/processes")
    async def processes(sandbox_id: str) -> Response:
        instance = await sandboxes.instance(sandbox_id)
        with instance.serving_request():
            await sandboxes.wake(instance)
            async with _answering(sandbox_id, _LISTING_SECONDS):
                found = await list_processes(instance.machine.envd)
        return JSONResponse(
            [
                {
                    "pid": each.pid,
                    "ppid": each.parent,
                    "state": each.state,
                    "command": each.command,
                    "cpuSeconds": each.cpu_seconds,
                    "rssBytes": each.resident_bytes,
                }
                for each in found
            ]
        )

    return router
