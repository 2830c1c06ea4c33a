"""Judges the connections that depend on a domain, and those to the operator's proxy."""

import asyncio
import base64
import contextlib
import re
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from urllib.parse import unquote, urlsplit

from agentenv.runtime.network import sniffing
from agentenv.runtime.network.node_network import NodeNetwork
from agentenv.runtime.network.policy import Policy, is_domain
from agentenv.runtime.network.relay import Streams, relay, reset
from agentenv.runtime.network.slot import NetworkSlot

_CONNECT_SECONDS = 30
_MOST_REMEMBERED = 2048
# Names that a proxy would find inside its own network.
_INTERNAL = re.compile(r"[^.]*|.*\.(localhost|local|internal|localdomain|svc)")
_FORBIDDEN = b"HTTP/1.1 403 Refused by the sandbox's network policy\r\nConnection: close\r\n\r\n"

# Whether a policy lets a connection be.
Verdict = Callable[[Policy], bool]


class EgressProxy:
    def __init__(self, hub: NodeNetwork, slot: NetworkSlot, policy: Policy) -> None:
        self.policy = policy
        self.refusals: Counter[str] = Counter()
        self._hub, self._slot = hub, slot
        # The latest addresses that the guest was told, and for which names.
        self._told: OrderedDict[tuple[str, str], None] = OrderedDict()
        self._open: dict[asyncio.StreamWriter, Verdict] = {}

    def change(self, policy: Policy) -> None:
        self.policy = policy
        for writer, verdict in list(self._open.items()):
            if not verdict(policy):
                reset(writer)

    def _refuse(self, destination: str) -> None:
        destination = re.sub("[^ -~]", "?", destination[:300])
        is_full = len(self.refusals) >= _MOST_REMEMBERED and destination not in self.refusals
        self.refusals["others" if is_full else destination] += 1

    def answer(self, packet: bytes, *, is_datagram: bool) -> Awaitable[bytes | None]:
        def may_ask(name: str) -> bool:
            if not (may := self.policy.may_look_up(name)):
                self._refuse(f"dns {name}")
            return may

        def note(address: str, name: str) -> None:
            self._told.pop((address, name), None)
            self._told[address, name] = None
            if len(self._told) > _MOST_REMEMBERED:
                self._told.popitem(last=False)

        return self._hub.resolver.answer(packet, may_ask, note, is_datagram=is_datagram)

    @contextlib.contextmanager
    def _watching(self, guest: Streams, verdict: Verdict) -> Iterator[None]:
        self._open[guest[1]] = verdict
        try:
            yield
        finally:
            del self._open[guest[1]]

    async def _name_behind(self, address: str) -> str | None:
        """For a protocol that does not say. After a resume, the guest may know what we do not."""
        for told, name in reversed(self._told):
            if told == address and self.policy.allows_by_name(name):
                return name
        for name in self.policy.allowed_names:
            if "*" not in name and address in await self._hub.resolver.addresses(name):
                return name
        return None

    async def pass_on(self, guest: Streams, address: str, port: int) -> None:
        """An allowed name leads to an address of that name, whichever one the guest dialled."""
        name, taken, target = None, b"", address
        if port == 443:
            name, taken = await sniffing.tls(guest[0])
        elif port == 80:
            name, _, taken = await sniffing.http(guest[0])
        else:
            name = await self._name_behind(address)
        is_by_name = False
        if name and port in (80, 443) and self.policy.allows_by_name(name):
            if found := await self._hub.resolver.addresses(name):
                target, is_by_name = address if address in found else found[0], True
        else:
            is_by_name = self.policy.allows_by_name(name)

        def verdict(policy: Policy) -> bool:
            return (is_by_name and policy.allows_by_name(name)) or policy.permits(name, target)

        if not verdict(self.policy) or not self._hub.limits.permit(target, port):
            self._refuse(f"tcp {name if name and is_domain(name) else address}:{port}")
            return reset(guest[1])
        with self._watching(guest, verdict), self._slot.socket() as outwards:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await asyncio.get_running_loop().sock_connect(outwards, (target, port))
            return await _join(guest, await asyncio.open_connection(sock=outwards.dup()), taken)

    async def pass_to_proxy(self, guest: Streams) -> None:
        """The proxy's own address and credentials never enter the guest."""
        name, port, head = await sniffing.http(guest[0])
        proxy, name = urlsplit(self._hub.settings.proxy_url or ""), name or ""
        is_named, targets = is_domain(name), [name]
        if is_named:
            may_ask = self.policy.may_look_up(name)
            targets = await self._hub.resolver.addresses(name) if may_ask else []

        def verdict(policy: Policy) -> bool:
            if is_named and policy.allows_by_name(name):
                return True
            if not targets:  # Often, only the proxy can look names up.
                return policy.may_look_up(name) and not policy.denied_ranges
            return all(policy.permits(name, target) for target in targets)

        is_public = all(self._hub.limits.permit(target, port) for target in targets)
        is_public &= bool(targets) or not _INTERNAL.fullmatch(name)
        if not proxy.hostname or not is_public or not verdict(self.policy):
            self._refuse(f"proxy {name}:{port}")
            return guest[1].write(_FORBIDDEN)
        if proxy.username:
            login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}".encode()
            head = b"%sProxy-Authorization: Basic %s\r\n\r\n" % (head[:-2], base64.b64encode(login))
        with self._watching(guest, verdict):
            async with asyncio.timeout(_CONNECT_SECONDS):
                outwards = await asyncio.open_connection(proxy.hostname, proxy.port or 80)
            return await _join(guest, outwards, head)


async def _join(guest: Streams, outwards: Streams, taken: bytes) -> None:
    with contextlib.closing(outwards[1]):
        outwards[1].write(taken)
        await relay(guest, outwards)
