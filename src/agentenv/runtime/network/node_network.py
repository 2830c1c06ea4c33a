"""The node's own network namespace, to which every sandbox's is linked, its way out and its DNS."""

import asyncio
import contextlib
import hashlib
import logging
import os
import random
import shutil
import socket
from collections.abc import Callable, Iterable, Sequence
from ipaddress import IPv4Address
from pathlib import Path
from typing import TypeVar

import dns.asyncresolver
import dns.exception
import dns.name
import dns.resolver
from dns.rdatatype import RdataType

from agentenv.background import Tasks
from agentenv.config import NetworkSettings
from agentenv.errors import HostError
from agentenv.host import confinement, probes
from agentenv.host.linux import NetworkNamespace, os_errors_as
from agentenv.host.processes import Process
from agentenv.runtime.network import links, nftables, rules
from agentenv.runtime.network.policy import Limits
from agentenv.runtime.network.rules import UPLINK
from agentenv.tasks import cancel, logging_failure

_DNS_SECONDS = 8

log = logging.getLogger(__name__)

T = TypeVar("T")

# Each link takes two addresses. All are in a range that is set aside for tests of networks.
_SLOTS, _SLOT_COUNT = IPv4Address("198.18.0.0"), 65280
_HOSTS, _HOST_COUNT = IPv4Address("198.19.254.0"), 128
# Every slirp4netns has the same addresses, each on a tap of its own.
_SLIRP_ADDRESS, _SLIRP_GATEWAY = "198.19.255.100", "198.19.255.2"
_SLIRP = ("--cidr=198.19.255.0/24", "--mtu=65520", "--netns-type=path")
_SLIRP_LIMITS = ("--disable-host-loopback", "--disable-dns", "--enable-sandbox", "--enable-seccomp")
_SETTINGS = {
    "ipv6/conf/default/disable_ipv6": "1",
    "ipv4/conf/all/forwarding": "1",
}
_ADDRESS_CHANGES = 0x10
_START_SECONDS = 60
_RETRY_SECONDS = 2


class Resolver:
    """A caching DNS client, which uses the host's servers unless it is given others."""

    def __init__(self, servers: Sequence[str]) -> None:
        self._upstream = dns.asyncresolver.Resolver(configure=False)
        self._upstream.nameservers = list(servers)
        if not servers:
            with contextlib.suppress(dns.exception.DNSException):
                self._upstream.read_resolv_conf("/etc/resolv.conf")
        self._upstream.lifetime = _DNS_SECONDS
        self._upstream.cache = dns.resolver.LRUCache(10_000)

    async def ask(self, name: dns.name.Name, kind: RdataType) -> dns.resolver.Answer:
        """Look up a name's records of one kind. The answer may have none."""
        return await self._upstream.resolve(name, kind, raise_on_no_answer=False, search=False)

    async def addresses(self, name: str) -> list[str]:
        """Return a name's IPv4 addresses, or none if the lookup fails."""
        with contextlib.suppress(dns.exception.DNSException, OSError):
            answer = await self.ask(dns.name.from_text(name), RdataType.A)
            return [str(record) for record in answer]
        return []


async def inside(namespace: NetworkNamespace, work: Callable[[], T]) -> T:
    """Run blocking work in a namespace, on another thread."""
    with os_errors_as(HostError, "set up a network"):
        return await asyncio.to_thread(namespace.run, work)


def _link_to(
    parent: NetworkNamespace, prefix: str, first: IPv4Address, numbers: Iterable[int]
) -> str:
    """Link the calling thread's namespace to `parent`, and return its new address.

    The kernel keeps track of which addresses are free: a number is taken for as long as a device
    has it in its name.
    """
    for number in numbers:
        with contextlib.suppress(FileExistsError):
            links.add_pair(UPLINK, f"{prefix}{number}", parent.fd)
            gateway, own = str(first + 2 * number), str(first + 2 * number + 1)
            with parent.entered():
                links.bring_up(f"{prefix}{number}", gateway, own)
            links.bring_up(UPLINK, own, gateway)
            links.add_default_route(gateway)
            return own
    raise HostError("no address is free for another network")


def _route_through(taps: Sequence[str]) -> None:
    for tap in taps:
        links.add_address(tap, _SLIRP_ADDRESS, 24)
        # An answer comes in on the tap of its own flow, which need not be the way back.
        links.apply_settings({f"ipv4/conf/{tap}/rp_filter": "2"})
    links.spread_default_route(_SLIRP_GATEWAY, taps)


def _program(name: str) -> str:
    found = probes.find_program(name)
    if not found:
        raise HostError(f"{name} is missing; run `aenv doctor`")
    return str(found)


class NodeNetwork:
    """The namespace between the sandboxes and the host. It and its uplink outlive the server."""

    def __init__(self, directory: Path, settings: NetworkSettings, api_port: int) -> None:
        self.settings = settings
        self.resolver = Resolver(settings.dns_servers)
        self.limits: Limits
        # It is held while groups' links change, so that none is added to a sandbox that has left.
        self.linking = asyncio.Lock()
        self._directory = directory
        self._api_port = api_port
        self._host_table = f"aenv_{hashlib.sha256(bytes(directory)).hexdigest()[:12]}"
        self._namespace: NetworkNamespace
        # A process that does nothing but keep the namespace alive.
        self._holder: Process
        self._slirps: list[Process] = []
        self._tasks = Tasks()

    async def open(self) -> None:
        """Adopt or create the namespace, install its rules, and connect its uplink."""
        for name in ("hub", UPLINK):
            (self._directory / name).mkdir(parents=True, exist_ok=True)
        if holder := next(Process.find_under(self._directory / "hub"), None):
            self._holder = holder
            self._namespace = NetworkNamespace.of_process(holder.pid)
        else:
            self._namespace = NetworkNamespace.create()
            self._holder = await Process.start(
                [_program("sleep"), "infinity"],
                self._directory / "hub",
                prepare=self._namespace.enter,
            )
        await inside(self._namespace, lambda: links.apply_settings(_SETTINGS))
        await self._set_limits()
        self._tasks.supervise(self._follow_addresses, "following the host's addresses")

        self._slirps = list(Process.find_under(self._directory / UPLINK))
        if not holder or await self._present_uplink() != self.settings.uplink:
            await self._disconnect()
            await self._connect()
        self._tasks.supervise(self._keep_slirp_alive, "keeping slirp4netns alive")

    async def _present_uplink(self) -> str:
        if self._slirps:
            return "slirp4netns" if len(self._slirps) == self.settings.uplink_processes else "other"
        has_pair = await inside(self._namespace, lambda: links.exists(UPLINK))
        return "veth" if has_pair else "none"

    async def _set_limits(self) -> None:
        addresses = await asyncio.to_thread(links.addresses)
        self.limits = limits = Limits.of(self.settings.egress, addresses, self._api_port)
        await inside(self._namespace, lambda: nftables.run(rules.for_node(limits)))

    async def _follow_addresses(self) -> None:
        """Keep the host's own addresses closed to guests as they change."""
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK) as changes:
            changes.bind((0, _ADDRESS_CHANGES))
            while True:
                # First, for a change that came before the socket was bound.
                await self._set_limits()
                # An overflow of the socket also means that something has changed.
                with contextlib.suppress(OSError):
                    await asyncio.get_running_loop().sock_recv(changes, 1 << 16)

    async def _connect(self) -> None:
        if self.settings.uplink == "veth":
            with contextlib.closing(NetworkNamespace.of_process(os.getpid())) as host:
                own = await inside(
                    self._namespace, lambda: _link_to(host, "aenv", _HOSTS, range(_HOST_COUNT))
                )
            (self._directory / "table").touch()
            await asyncio.to_thread(nftables.run, rules.for_host(self._host_table, own))
        elif self.settings.uplink == "slirp4netns":
            taps = [f"{UPLINK}{number or ''}" for number in range(self.settings.uplink_processes)]
            for tap in taps:
                await self._start_slirp(tap)
            await inside(self._namespace, lambda: _route_through(taps))

    async def _start_slirp(self, tap: str) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                place = f"/proc/{self._holder.pid}/ns/net"
                arguments = [*_SLIRP, *_SLIRP_LIMITS, f"--ready-fd={theirs.fileno()}"]
                slirp = await Process.start(
                    [_program("slirp4netns"), *arguments, place, tap],
                    self._directory / UPLINK,
                    pass_fds=[theirs.fileno()],
                    # Its sandbox unmounts all that it finds. Where mounts are shared, as under
                    # systemd, the host would lose them too.
                    prepare=confinement.keep_mounts_private,
                )
            self._slirps.append(slirp)
            ours.settimeout(_START_SECONDS)
            with contextlib.suppress(OSError):
                if await asyncio.to_thread(ours.recv, 1):
                    return
        await slirp.kill()
        raise HostError(f"slirp4netns did not start: {slirp.exit_summary()}")

    async def _disconnect(self) -> None:
        def delete_pair() -> None:
            with contextlib.suppress(OSError):
                links.delete(UPLINK)

        while self._slirps:
            await self._slirps.pop().kill()
        await inside(self._namespace, delete_pair)
        if (self._directory / "table").exists():
            table = f"table ip {self._host_table}"
            await asyncio.to_thread(nftables.run, f"add {table}\ndelete {table}")
            (self._directory / "table").unlink()

    async def _keep_slirp_alive(self) -> None:
        while self.settings.uplink == "slirp4netns":
            await self._wait_for_an_end()
            # The route through all of their taps has gone with that one.
            with logging_failure("restarting slirp4netns"):
                await self._disconnect()
                await self._connect()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _wait_for_an_end(self) -> None:
        if len(self._slirps) < self.settings.uplink_processes:
            return
        ends = {asyncio.create_task(slirp.exited.wait()): slirp for slirp in self._slirps}
        try:
            ended, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(*ends)
        log.error("slirp4netns ended: %s", ends[ended.pop()].exit_summary())

    def join(self) -> None:
        """Link the calling thread's namespace to this one, unless it is linked. It blocks."""
        if not links.exists(UPLINK):
            numbers = (random.randrange(_SLOT_COUNT) for _ in range(1000))
            _link_to(self._namespace, "s", _SLOTS, numbers)
            links.apply_settings({f"ipv4/conf/{UPLINK}/forwarding": "1"})

    async def close(self) -> None:
        """Stop the background work, and leave the network to the next server."""
        await self._tasks.cancel()

    async def stop(self) -> None:
        """Take the network down. Call it only when no sandbox is left running."""
        await self.close()
        await self._disconnect()
        await self._holder.kill()
        self._namespace.close()
        shutil.rmtree(self._directory, ignore_errors=True)
