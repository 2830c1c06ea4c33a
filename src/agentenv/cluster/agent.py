"""A node's part in a cluster: it joins, holds its lease, and claims each sandbox that it runs."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, delete, make_url, select

from agentenv.background import Tasks
from agentenv.cluster import catalog, nodes, ownership, reaping
from agentenv.cluster.auth import ClusterAuth
from agentenv.cluster.client import NodeClient
from agentenv.cluster.lease import Lease
from agentenv.cluster.migration import Migrator
from agentenv.cluster.nodes import NodeState
from agentenv.cluster.outbox import Outbox, status_of
from agentenv.config import Settings
from agentenv.errors import AenvError, ClusterUnreachable, ConfigError
from agentenv.host import probes
from agentenv.host.jail import Jailer
from agentenv.runtime import endings, records
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending
from agentenv.runtime.ownership import ForkTarget
from agentenv.runtime.records import Sandbox
from agentenv.runtime.repository_ownership import RepositoryOwnership
from agentenv.runtime.service import SandboxService
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.owners import Allowance, Quota
from agentenv.storage.catalog.schema import api_keys
from agentenv.storage.catalog.shared import SharedDatabase, upsert
from agentenv.storage.repository.store import Repository
from agentenv.tasks import map_bounded

log = logging.getLogger(__name__)

# What a sandbox is taken to need, when room is counted.
_USUAL_BYTES = 128 << 20
_TELL_SECONDS, _REPORT_SECONDS = 0.25, 5
_AT_ONCE = 8
# How many leases a server that is being restarted asks for.
_RESTART = 4
_COUNTED_HERE = Quota.SNAPSHOTS, Quota.TEMPLATES


def _own_url(settings: Settings, port: int) -> str:
    if settings.cluster.advertise_url:
        return settings.cluster.advertise_url
    host = settings.listen_address[0]
    if host in ("0.0.0.0", "::"):
        database = make_url(settings.database_url or "")
        family, kind, _, _, address = socket.getaddrinfo(
            database.host or "127.0.0.1", 1, socket.AF_INET if "." in host else 0, socket.SOCK_DGRAM
        )[0]
        # It sends nothing, and only asks the kernel for a route.
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            host = probe.getsockname()[0]
    scheme = "https" if settings.tls.is_on else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


async def require_same_repository(database: SharedDatabase, repository: Repository) -> None:
    identities = await repository.identities(create=True)
    if await database.run(nodes.agree_on, "repository", identities[0]) not in identities:
        raise ConfigError(
            f"{repository.objects} is not the repository of the cluster in {database};"
            " give every node and gateway the same repository settings"
        )


def _endings_among(db: Connection, sandbox_ids: list[str]) -> dict[str, Ending]:
    return {each: found.ending for each in sandbox_ids if (found := endings.find(db, each))}


class ClusterAgent:
    def __init__(
        self, host: RuntimeContext, sandboxes: SandboxService, jailer: Jailer, port: int
    ) -> None:
        settings = self._settings = host.settings
        assert settings.database_url
        assert settings.api_key
        self.id, self.database = (
            host.repository_sync.member.node_id,
            SharedDatabase(settings.database_url),
        )
        self.peers, self.state = NodeClient(ClusterAuth(settings.api_key)), NodeState.DRAINING
        self.lease = Lease(self.database, self.id, settings.cluster.lease_secs)
        self.outbox = Outbox(host.store.database, self.database, self.id)
        self.migrator = Migrator(self.id, self.database, self.outbox, self.peers, sandboxes, host)
        self._runtime, self._local, self._port = host, host.store.database, port
        self._sandboxes, self._jailer = sandboxes, jailer
        self._reaper = reaping.Reaper(
            self.database, host.repository_sync.repository, self.lease.seconds
        )
        self._identity: dict[str, Any] = {"authority": None, "report": {"id": self.id[:12]}}
        self._fresh: dict[str, Any] = {}
        self._tasks = Tasks()

    async def join(self) -> None:
        """Before the node adopts anything. Until it `serves`, it is sent nothing new."""
        await self.database.open()
        await require_same_repository(self.database, self._runtime.repository_sync.repository)
        self._identity["url"] = await asyncio.to_thread(_own_url, self._settings, self._port)
        await self.outbox.open()
        await self._hand_in_keys()

        async def forget(sandbox_id: str, ending: Ending) -> None:
            """Its VMM then belongs to nothing, and is killed."""
            await self._local.run(records.end, sandbox_id, ending)

        await self._enter(forget)
        await self.lease.renew({})
        self._tasks.start(self.lease.keep(self._report, self._enter_again), "the lease")
        self._tasks.start(self.lease.guard(self._set_stopped), "the fence")

    async def _hand_in_keys(self) -> None:
        def add(db: Connection) -> None:
            for row in rows:
                db.execute(upsert(db, api_keys).values(row._asdict()).on_conflict_do_nothing())

        if rows := await self._local.run(lambda db: db.execute(select(api_keys)).all()):
            await self.database.run(add)
            await self._local.run(Connection.execute, delete(api_keys))

    async def _enter(self, end: Callable[[str, Ending], Awaitable[None]]) -> None:
        """First in the database, so that nothing more is given up while the losses are counted."""
        values = self._identity | self._report()
        is_new = await self.database.run(nodes.enter, self.id, self.lease.seconds, values)
        own = await self._local.run(records.ids)
        lost = await self.database.run(_endings_among, own)
        await map_bounded(lambda each: end(each, lost[each]), list(lost), _AT_ONCE)
        await self.outbox.note_everything(is_first_time=is_new)

    async def _enter_again(self) -> None:
        log.warning("the cluster had given this node up, with the sandboxes that it ran")
        await self._enter(self._sandboxes.give_up)

    async def serve(
        self, authority: str | None, describe: Callable[[], Awaitable[dict[str, Any]]]
    ) -> None:
        async def report() -> None:
            # They can be many, and `/nodes/{id}` has them.
            self._identity |= {
                "authority": authority,
                "report": await describe() | {"cachedBuilds": []},
            }
            self._fresh = dict(self._identity)

        async def report_forever() -> None:
            while True:
                await asyncio.sleep(_REPORT_SECONDS)
                with contextlib.suppress(AenvError):
                    await report()

        await report()
        await self.outbox.flush()
        await self.set_state(NodeState.READY)
        self._tasks.start(report_forever(), "reporting")
        self._tasks.start(self._tell_forever(), "telling the cluster")
        self._tasks.start(self._reaper.run(), "reaping")

    async def set_state(self, state: NodeState) -> None:
        self.state = state
        await self.database.run(nodes.renew, self.id, self.lease.seconds, self._report())

    async def _tell_forever(self) -> None:
        while True:
            await asyncio.sleep(_TELL_SECONDS)
            with contextlib.suppress(ClusterUnreachable):
                await self.outbox.flush()

    @property
    def room(self) -> int:
        """How many more sandboxes it can start."""
        admission, most = self._sandboxes.admission, self._settings.cluster.max_sandboxes
        if admission.shortfall > 0 or admission.is_stalled or self.state is not NodeState.READY:
            return 0
        room = 1 - admission.shortfall // _USUAL_BYTES
        if most is not None:
            room = min(room, most - self._sandboxes.running_count - admission.starting)
        return max(0, room - admission.waiting)

    def _report(self) -> dict[str, Any]:
        used = 1 - self._sandboxes.admission.free_bytes / (probes.memory_mib() << 20)
        load = max(used, os.getloadavg()[0] / (os.cpu_count() or 1))
        platforms = [each.model_dump() for each in self._runtime.drivers.platforms]
        fresh, self._fresh = self._fresh, {}
        return fresh | {
            "state": self.state,
            "room": self.room,
            "load": load,
            "platforms": platforms,
        }

    def _set_stopped(self, is_stopped: bool) -> None:
        for process in self._jailer.processes():
            process.set_suspended("no lease", is_stopped)

    def require_lease(self) -> None:
        if not self.lease.is_held:
            raise ClusterUnreachable("this node has no lease, and starts nothing")

    @contextlib.asynccontextmanager
    async def claimed(self, sandbox: Sandbox, more: dict[Quota, int]) -> AsyncIterator[None]:
        """The body commits it to the catalog. If that fails, the cluster is told so."""
        self.require_lease()
        async with self.outbox.withheld(sandbox.id):
            standing = replace(await self._local.run(status_of, sandbox), is_published=False)
            await self.database.run(ownership.claim, self.id, standing, more)
            yield

    async def spill(self, parent: Sandbox, count: int) -> list[ForkTarget]:
        return await self.migrator.spill(parent, count - self.room)

    async def allowance(self, owner: str) -> Allowance:
        """For the quotas that the node's own transactions check."""

        def read(db: Connection) -> tuple[dict[Quota, int], dict[Quota, int]]:
            quotas = db.scalar(select(api_keys.c.quotas).filter_by(name=owner)) or {}
            limits = {each: quotas[each] for each in _COUNTED_HERE if quotas.get(each) is not None}
            return limits, catalog.usage(db, owner) if limits else {}

        limits, used = await self.database.run(read)
        here = await self._local.run(owners.usage, owner) if limits else {}
        return Allowance(limits, {each: used[each] - here[each] for each in limits})

    async def leave(self, *, comes_back: bool) -> None:
        """One that `comes_back` leaves its sandboxes running."""
        with contextlib.suppress(AenvError):
            await self.outbox.flush()
            await self._tasks.cancel()
            if comes_back:
                await self.lease.renew({"state": NodeState.DRAINING}, _RESTART * self.lease.seconds)
            else:
                await self.database.run(reaping.give_up, self.id)
                await self._reaper.settle_orphans()

    async def close(self) -> None:
        await self._tasks.cancel()
        await self.migrator.close()
        self.peers.close()
        self.database.close()


class ClusterOwnership(RepositoryOwnership):
    """Ownership in a cluster, whose database must agree before a sandbox runs."""

    agent: ClusterAgent

    def require_lease(self) -> None:
        self.agent.require_lease()

    def claim(
        self, sandbox: Sandbox, needs: dict[Quota, int]
    ) -> contextlib.AbstractAsyncContextManager[None]:
        return self.agent.claimed(sandbox, needs)

    async def targets_for_forks(self, parent: Sandbox, count: int) -> list[ForkTarget]:
        return await self.agent.spill(parent, count)
