"""A node's part in a cluster: it joins, holds its lease, reports on itself, and leaves."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from ipaddress import ip_address
from typing import Any

from sqlalchemy import Connection, delete, select

from agentenv.background import Tasks
from agentenv.cluster import catalog, nodes, reaping
from agentenv.cluster.auth import ClusterAuth
from agentenv.cluster.client import NodeClient
from agentenv.cluster.lease import Lease
from agentenv.cluster.nodes import NodeState
from agentenv.cluster.outbox import Outbox
from agentenv.config import Settings
from agentenv.errors import ConfigError, OnAnotherNode
from agentenv.host import probes
from agentenv.host.jail import Jailer
from agentenv.runtime import endings, records
from agentenv.runtime.capacity.admission import Admission
from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.endings import Ending
from agentenv.runtime.instance import InstanceTable
from agentenv.storage.catalog import owners
from agentenv.storage.catalog.owners import Allowance, Quota
from agentenv.storage.catalog.schema import api_keys
from agentenv.storage.catalog.shared import SharedDatabase, first_host, upsert
from agentenv.storage.repository.store import Repository
from agentenv.tasks import logging_failure, map_bounded

log = logging.getLogger(__name__)

# What a sandbox is taken to need, when room is counted.
_USUAL_BYTES = 128 << 20
_FLUSH_SECONDS = 0.25
_FENCE_SECONDS = 0.1
_MAX_RENEWAL_SECONDS = 2
_AT_ONCE = 8
# It is set aside for documentation, so only a default route leads there.
_ANY_OTHER_HOST = "192.0.2.1"
# How many leases a server that is being restarted asks for.
_RESTART_LEASES = 4
_COUNTED_HERE = Quota.SNAPSHOTS, Quota.TEMPLATES


def _address_towards(host: str, family: int) -> str | None:
    """Return this node's address on its route to a host, unless that is loopback's."""
    with contextlib.suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 1, family, socket.SOCK_DGRAM)[0]
        # It sends nothing, and only asks the kernel for a route.
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            own = str(probe.getsockname()[0])
        return None if ip_address(own).is_loopback else own
    return None


def _own_host(listening_on: str, database_url: str) -> str:
    if listening_on not in ("0.0.0.0", "::"):
        return listening_on
    if database_url.startswith("sqlite:"):
        return "127.0.0.1" if listening_on == "0.0.0.0" else "::1"
    family = socket.AF_INET if listening_on == "0.0.0.0" else socket.AF_UNSPEC
    # A database on loopback may be a proxy of one elsewhere, so the default route decides then.
    for other in filter(None, (first_host(database_url), _ANY_OTHER_HOST)):
        if own := _address_towards(other, family):
            return own
    raise ConfigError(
        "this node has no address that gateways could reach; set cluster.advertise_url, or an"
        " address in API_ADDR"
    )


def _own_url(settings: Settings, port: int) -> str:
    if settings.cluster.advertise_url:
        return settings.cluster.advertise_url
    host = _own_host(settings.listen_address[0], settings.database_url or "")
    scheme = "https" if settings.tls.is_on else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


async def require_same_repository(database: SharedDatabase, repository: Repository) -> None:
    """Raise unless this is the repository that the rest of the cluster uses."""
    identities = await repository.identities(create=True)
    if await database.run(nodes.agree_on, "repository", identities[0]) not in identities:
        raise ConfigError(
            f"{repository.objects} is not the repository of the cluster in {database};"
            " give every node and gateway the same repository settings"
        )


def _endings_among(db: Connection, sandbox_ids: list[str]) -> dict[str, Ending]:
    return {each: found.ending for each in sandbox_ids if (found := endings.find(db, each))}


class ClusterAgent:
    """Keeps a node in its cluster, and the cluster's database informed of the node."""

    def __init__(
        self,
        runtime: RuntimeContext,
        instances: InstanceTable,
        admission: Admission,
        jailer: Jailer,
        port: int,
    ) -> None:
        settings = runtime.settings
        assert settings.database_url
        assert settings.api_key
        self.id = runtime.repository_sync.member.node_id
        self.state = NodeState.DRAINING
        self.database = SharedDatabase(settings.database_url)
        self.peers = NodeClient(ClusterAuth(settings.api_key))
        self.lease = Lease(self.database, self.id, settings.cluster.lease_secs)
        self.outbox = Outbox(runtime.store.database, self.database, self.id)
        # For each sandbox that is moving to another node: an event that is set when that is over.
        self.arrivals: dict[str, asyncio.Event] = {}
        self._runtime = runtime
        self._settings = settings
        self._local = runtime.store.database
        self._instances = instances
        self._admission = admission
        self._jailer = jailer
        self._port = port
        self._reaper = reaping.Reaper(
            self.database, runtime.repository_sync.repository, self.lease.seconds
        )
        # The columns of the node's row that change seldom, and those that are yet to be written.
        self._identity: dict[str, Any] = {"authority": None, "report": {"id": self.id[:12]}}
        self._unwritten: dict[str, Any] = {}
        self._is_given_up = False
        self._are_guests_stopped = False
        self._tasks = Tasks()

    async def join(self) -> None:
        """Enter the cluster, before anything is adopted. Nothing is placed here until `serve`."""
        await self.database.open()
        await require_same_repository(self.database, self._runtime.repository_sync.repository)
        self._identity["url"] = await asyncio.to_thread(_own_url, self._settings, self._port)
        await self.outbox.open()
        await self._move_keys_to_cluster()
        await self._enter(self._forget)
        await self.lease.renew({})
        interval = min(_MAX_RENEWAL_SECONDS, self.lease.seconds / 10)
        self._tasks.every(interval, self._renew_lease, "renewing the lease")
        self._tasks.every(_FENCE_SECONDS, self._fence, "stopping guests without a lease")

    async def _move_keys_to_cluster(self) -> None:
        def add(db: Connection) -> None:
            for row in rows:
                db.execute(upsert(db, api_keys).values(row._asdict()).on_conflict_do_nothing())

        rows = await self._local.run(lambda db: db.execute(select(api_keys)).all())
        if rows:
            await self.database.run(add)
            await self._local.run(Connection.execute, delete(api_keys))

    async def _forget(self, sandbox_id: str, ending: Ending) -> None:
        """End a sandbox that has no instance yet. Recovery kills its VMM as a stray."""
        await self._local.run(records.end, sandbox_id, ending)

    async def _enter(self, end: Callable[[str, Ending], Awaitable[None]]) -> None:
        """Register the node, and `end` the sandboxes that the cluster gave up in its absence."""
        # This comes first, so that nothing more is given up while the losses are counted.
        values = self._identity | self._status()
        is_new = await self.database.run(nodes.enter, self.id, self.lease.seconds, values)
        lost = await self.database.run(_endings_among, await self._local.run(records.ids))
        await map_bounded(lambda each: end(each, lost[each]), list(lost), _AT_ONCE)
        await self.outbox.note_everything(is_first_time=is_new)

    async def _renew_lease(self) -> None:
        while True:
            # Until this has wholly succeeded, a renewal would let lost sandboxes go on.
            if self._is_given_up:
                log.warning("the cluster had given this node up, with the sandboxes that it ran")
                await self._enter(self._instances.give_up)
                self._is_given_up = False
            if await self.lease.renew(self._status()):
                return
            self._is_given_up = True

    async def _fence(self) -> None:
        """Stop the guests while there is no lease. They live, as the database may just be away."""
        must_stop = not self.lease.is_held
        if must_stop and not self._are_guests_stopped:
            log.warning("the lease has run out, and guests are stopped")
        elif self._are_guests_stopped and not must_stop:
            log.warning("guests go on")
        # This is repeated, for the VMMs that were being started.
        if must_stop or self._are_guests_stopped:
            for process in self._jailer.processes():
                process.set_suspended("no lease", must_stop)
        self._are_guests_stopped = must_stop

    def report(self, authority: str | None, description: Mapping[str, Any]) -> None:
        """Have the next renewal carry the node's description, and its TLS authority."""
        # The builds can be many, and `/nodes/{id}` has them.
        self._identity |= {"authority": authority, "report": {**description, "cachedBuilds": []}}
        self._unwritten = dict(self._identity)

    async def serve(self) -> None:
        """Tell the cluster that sandboxes may be placed here."""
        await self.outbox.flush()
        await self.set_state(NodeState.READY)
        self._tasks.every(_FLUSH_SECONDS, self.outbox.flush, "copying changes to the cluster")
        self._tasks.supervise(self._reaper.run, "looking for lost nodes")

    async def set_state(self, state: NodeState) -> None:
        """Tell the cluster whether this node is ready or draining."""
        self.state = state
        await self.database.run(nodes.renew, self.id, self.lease.seconds, self._status())

    @property
    def room(self) -> int:
        """How many more sandboxes the node can start."""
        admission, limit = self._admission, self._settings.cluster.max_sandboxes
        if admission.shortfall > 0 or admission.is_stalled or self.state is not NodeState.READY:
            return 0
        room = 1 - admission.shortfall // _USUAL_BYTES
        if limit is not None:
            room = min(room, limit - len(self._instances.by_id) - admission.starting)
        return max(0, room - admission.waiting)

    def _status(self) -> dict[str, Any]:
        used = 1 - self._admission.free_bytes / (probes.memory_mib() << 20)
        load = max(used, os.getloadavg()[0] / (os.cpu_count() or 1))
        platforms = [each.model_dump() for each in self._runtime.drivers.platforms]
        status = {"state": self.state, "room": self.room, "load": load, "platforms": platforms}
        unwritten, self._unwritten = self._unwritten, {}
        return unwritten | status

    async def redirect_if_migrating(self, sandbox_id: str) -> None:
        """Wait for a sandbox's move to end, and then make the gateway ask again where it is."""
        if arrival := self.arrivals.get(sandbox_id):
            await arrival.wait()
            raise OnAnotherNode(f"sandbox {sandbox_id} has been moved")

    async def allowance(self, owner: str) -> Allowance:
        """Return an owner's limits that this node checks, and its use of them on other nodes."""

        def read(db: Connection) -> tuple[dict[Quota, int], dict[Quota, int]]:
            quotas = db.scalar(select(api_keys.c.quotas).filter_by(name=owner)) or {}
            counted = (*_COUNTED_HERE, Quota.STORAGE)
            limits = {each: quotas[each] for each in counted if quotas.get(each) is not None}
            return limits, catalog.usage(db, owner) if limits else {}

        limits, used = await self.database.run(read)
        here = await self._local.run(owners.usage, owner) if limits else {}
        return Allowance(limits, {each: used[each] - here[each] for each in used})

    async def leave(self, *, comes_back: bool) -> None:
        """Leave the cluster. A node that `comes_back` keeps its sandboxes, on a longer lease."""
        with logging_failure("leaving the cluster"):
            await self.outbox.flush()
            await self._tasks.cancel()
            if comes_back:
                seconds = _RESTART_LEASES * self.lease.seconds
                await self.lease.renew({"state": NodeState.DRAINING}, seconds)
            else:
                await self.database.run(reaping.give_up, self.id)
                await self._reaper.settle_orphans()

    async def close(self) -> None:
        """Stop the background work, and close all connections."""
        await self._tasks.cancel()
        self.peers.close()
        self.database.close()
