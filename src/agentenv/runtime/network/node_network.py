"""The node's own namespace, which every sandbox's hangs off, and its way out."""

import asyncio
import contextlib
import hashlib
import logging
import os
import random
import shutil
import socket
from collections.abc import Callable, Iterable
from ipaddress import IPv4Address
from pathlib import Path
from typing import TypeVar

from agentenv.background import Tasks
from agentenv.config import NetworkSettings
from agentenv.errors import AenvError, HostError
from agentenv.host import confinement, probes
from agentenv.host.namespaces import NetworkNamespace
from agentenv.host.processes import Process
from agentenv.runtime.network import links, nftables, rules
from agentenv.runtime.network.policy import Limits
from agentenv.runtime.network.resolver import Resolver
from agentenv.runtime.network.rules import UPLINK

log = logging.getLogger(__name__)

T = TypeVar("T")

# Each link takes two addresses. All are in a range that is set aside for tests of networks.
_SLOTS, _SLOT_COUNT = IPv4Address("198.18.0.0"), 65280
_HOSTS, _HOST_COUNT = IPv4Address("198.19.254.0"), 128
_SLIRP = ("--configure", "--cidr=198.19.255.0/24", "--mtu=65520", "--netns-type=path")
_SLIRP_LIMITS = ("--disable-host-loopback", "--disable-dns", "--enable-sandbox", "--enable-seccomp")
_SETTINGS = {"ipv6/conf/default/disable_ipv6": "1", "ipv4/conf/all/forwarding": "1"}
_ADDRESS_CHANGES = 0x10
_START_SECONDS = 60
_RETRY_SECONDS = 2


async def inside(namespace: NetworkNamespace, work: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(namespace.run, work)
    except OSError as error:
        raise HostError(f"cannot set up a network: {error}") from error


def _hang_off(
    above: NetworkNamespace, prefix: str, first: IPv4Address, numbers: Iterable[int]
) -> str:
    """Links the calling thread's namespace to another, and returns its address. The kernel keeps
    track of which are free: a number is taken for as long as a device has it in its name."""
    for number in numbers:
        with contextlib.suppress(FileExistsError):
            links.add_pair(UPLINK, f"{prefix}{number}", above.fd)
            gateway, own = str(first + 2 * number), str(first + 2 * number + 1)
            with above.entered():
                links.bring_up(f"{prefix}{number}", gateway)
            links.bring_up(UPLINK, own)
            links.add_default_route(gateway)
            return own
    raise HostError("no address is free for another network")


def _program(name: str) -> str:
    if not (found := probes.find_program(name)):
        raise HostError(f"{name} is missing; run `aenv doctor`")
    return str(found)


class NodeNetwork:
    """It and its uplink outlive the server."""

    def __init__(self, directory: Path, settings: NetworkSettings, api_port: int) -> None:
        self.settings = settings
        self.resolver = Resolver(settings.dns_servers)
        self.limits: Limits
        self._directory, self._api_port = directory, api_port
        self._host_table = f"aenv_{hashlib.sha256(bytes(directory)).hexdigest()[:12]}"
        self._namespace: NetworkNamespace
        self._keeper: Process
        self._slirp: Process | None = None
        self._tasks = Tasks()

    async def open(self) -> None:
        for name in ("hub", UPLINK):
            (self._directory / name).mkdir(parents=True, exist_ok=True)
        if keeper := next(Process.find_under(self._directory / "hub"), None):
            self._keeper, self._namespace = keeper, NetworkNamespace.of_process(keeper.pid)
        else:
            self._namespace = NetworkNamespace.create()
            arguments, enter = [_program("sleep"), "infinity"], self._namespace.enter
            self._keeper = await Process.start(arguments, self._directory / "hub", prepare=enter)
        await inside(self._namespace, lambda: links.apply_settings(_SETTINGS))
        changes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        changes.bind((0, _ADDRESS_CHANGES))
        await self._set_limits()
        self._tasks.start(self._follow_addresses(changes), "the host's addresses")

        self._slirp = next(Process.find_under(self._directory / UPLINK), None)
        has_pair = not self._slirp and await inside(self._namespace, lambda: links.exists(UPLINK))
        present = "slirp4netns" if self._slirp else "veth" if has_pair and keeper else "none"
        if present != self.settings.uplink or not keeper:
            await self._disconnect()
            await self._connect()
        self._tasks.start(self._keep_slirp_alive(), "the uplink's keeper")

    async def _set_limits(self) -> None:
        addresses = await asyncio.to_thread(links.addresses)
        self.limits = limits = Limits.of(self.settings.egress, addresses, self._api_port)
        await inside(self._namespace, lambda: nftables.run(rules.for_hub(limits)))

    async def _follow_addresses(self, changes: socket.socket) -> None:
        with changes:
            while True:
                # An overflow is news too.
                with contextlib.suppress(OSError):
                    await asyncio.get_running_loop().sock_recv(changes, 1 << 16)
                await self._set_limits()

    async def _connect(self) -> None:
        if self.settings.uplink == "veth":
            with contextlib.closing(NetworkNamespace.of_process(os.getpid())) as host:
                own = await inside(
                    self._namespace, lambda: _hang_off(host, "aenv", _HOSTS, range(_HOST_COUNT))
                )
            (self._directory / "table").touch()
            await asyncio.to_thread(nftables.run, rules.for_host(self._host_table, own))
        elif self.settings.uplink == "slirp4netns":
            ours, theirs = socket.socketpair()
            with ours:
                with theirs:
                    place = f"/proc/{self._keeper.pid}/ns/net"
                    arguments = [*_SLIRP, *_SLIRP_LIMITS, f"--ready-fd={theirs.fileno()}"]
                    self._slirp = await Process.start(
                        [_program("slirp4netns"), *arguments, place, UPLINK],
                        self._directory / UPLINK,
                        pass_fds=[theirs.fileno()],
                        # Its sandbox unmounts all that it finds. Where mounts are shared, as under
                        # systemd, the host would lose them too.
                        prepare=confinement.keep_mounts_private,
                    )
                ours.settimeout(_START_SECONDS)
                with contextlib.suppress(OSError):
                    if await asyncio.to_thread(ours.recv, 1):
                        return
            await self._slirp.kill()
            raise HostError(f"slirp4netns did not start: {self._slirp.exit_summary()}")

    async def _disconnect(self) -> None:
        def delete_pair() -> None:
            with contextlib.suppress(OSError):
                links.delete(UPLINK)

        if self._slirp:
            await self._slirp.kill()
            self._slirp = None
        await inside(self._namespace, delete_pair)
        if (self._directory / "table").exists():
            table = f"table ip {self._host_table}"
            await asyncio.to_thread(nftables.run, f"add {table}\ndelete {table}")
            (self._directory / "table").unlink()

    async def _keep_slirp_alive(self) -> None:
        while self._slirp:
            await self._slirp.exited.wait()
            log.error("slirp4netns ended: %s", self._slirp.exit_summary())
            with contextlib.suppress(AenvError):
                await self._connect()
            await asyncio.sleep(_RETRY_SECONDS)

    def join(self) -> None:
        """Blocks. Links the calling thread's namespace to this one."""
        if not links.exists(UPLINK):
            numbers = (random.randrange(_SLOT_COUNT) for _ in range(1000))
            _hang_off(self._namespace, "s", _SLOTS, numbers)
            links.apply_settings({f"ipv4/conf/{UPLINK}/forwarding": "1"})

    async def close(self) -> None:
        await self._tasks.cancel()

    async def stop(self) -> None:
        """For when no sandbox is left running."""
        await self.close()
        await self._disconnect()
        await self._keeper.kill()
        self._namespace.close()
        shutil.rmtree(self._directory, ignore_errors=True)
