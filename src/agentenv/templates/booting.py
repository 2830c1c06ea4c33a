"""Turns a disk into a template's snapshot, by booting it once."""

import asyncio
from collections.abc import Callable

from sqlalchemy import Connection

from agentenv.errors import AenvError, VmmError
from agentenv.guest import commands
from agentenv.host.tasks import cancel
from agentenv.sandboxes.microvm import Host, MicroVm
from agentenv.snapshots.holds import Hold
from agentenv.snapshots.names import new_id

BOOT_SECONDS = 300
# A shell that has run once is in the snapshot's memory, shared by all its sandboxes. The sync
# leaves them no writes to repeat.
WARM_UP = "sync"
_CONSOLE_TAIL = 2000


async def _come_up(machine: MicroVm) -> None:
    await machine.link.wait_for_boot()
    defaults = machine.defaults
    warm_up = commands.Launch(
        ["/bin/bash", "-l", "-c", WARM_UP], defaults.environment, defaults.user
    )
    await commands.run(machine.link, warm_up)


async def _wait_until_up(machine: MicroVm) -> None:
    up = asyncio.create_task(_come_up(machine))
    trouble = asyncio.create_task(machine.vm.next_trouble())
    try:
        await asyncio.wait([up, trouble], timeout=BOOT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if up.done():
            return up.result()
        what = trouble.result().name.lower().replace("_", " ") if trouble.done() else "no answer"
        console = (await machine.vm.console())[-_CONSOLE_TAIL:] or machine.vm.process.last_words()
        raise VmmError(f"the guest did not boot ({what}): {console!r}")
    finally:
        await cancel(up, trouble)


async def boot_and_snapshot(
    host: Host, disk_id: str, record: Callable[[Connection, str], object]
) -> Hold:
    """`record` is told of the snapshot only once it is durable, so a name never outlives it."""
    over = AenvError("the template's build is over")
    machine = await MicroVm.start(host, f"build-{new_id()}", disk_id, {})
    try:
        await machine.vm.proceed()
        await _wait_until_up(machine)
        snapshot = await machine.pause(lambda *_: None, over, is_template=True)
    finally:
        await machine.close(over)
    try:
        await host.store.wait_until_durable(snapshot.id)
        await host.store.database.run(record, snapshot.id)
    except BaseException:
        snapshot.release()
        raise
    return snapshot
