"""Judges DNS queries, connections that depend on a domain, and those to the operator's proxy."""

import asyncio
import base64
import contextlib
import re
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from ipaddress import IPv4Address
from urllib.parse import unquote, urlsplit

import dns.exception
import dns.message
import dns.rcode
import dns.resolver
import dns.rrset
from dns.rdatatype import RdataType

from agentenv.runtime.network.node_network import NodeNetwork
from agentenv.runtime.network.policy import Policy, canonical, is_domain
from agentenv.runtime.network.relay import Streams, relay, reset
from agentenv.runtime.network.slot import NetworkSlot

_CONNECT_SECONDS = 30
_SNIFF_SECONDS = 10
_HANDSHAKE, _SERVER_NAME = 22, 0
_MAX_HELLO_BYTES = 1 << 16
_MAX_REMEMBERED = 2048
_MAX_PLAIN_DATAGRAM_BYTES = 512
# Guests have no IPv6, and the last two would offer them some, or a way to hide a name from TLS.
_WITHHELD = (RdataType.AAAA, RdataType.HTTPS, RdataType.SVCB)
# Names that a proxy would find inside its own network.
_INTERNAL = re.compile(r"[^.]*|.*\.(localhost|local|internal|localdomain|svc)")
_FORBIDDEN = b"HTTP/1.1 403 Refused by the sandbox's network policy\r\nConnection: close\r\n\r\n"

# Says whether a policy allows one connection.
Check = Callable[[Policy], bool]
# The names in a sandbox's group, each with one of its addresses.
Hosts = list[tuple[str, str]]


def _skip(hello: bytes, at: int, width: int) -> int:
    return at + width + int.from_bytes(hello[at : at + width])


def _server_name(hello: bytes) -> str | None:
    # Past the session's ID, the ciphers, the compressions, and the extensions' length.
    at = _skip(hello, _skip(hello, _skip(hello, 38, 1), 2), 1) + 2
    while at + 4 <= len(hello):
        if int.from_bytes(hello[at : at + 2]) == _SERVER_NAME:
            return canonical(hello[at + 9 : _skip(hello, at + 7, 2)].decode("latin-1"))
        at = _skip(hello, at + 2, 2)
    return None


async def _sniff_tls(reader: asyncio.StreamReader) -> tuple[str | None, bytes]:
    """Read a TLS hello, and return the server's name and the bytes that were read."""
    consumed = hello = b""
    try:
        async with asyncio.timeout(_SNIFF_SECONDS):
            # A hello may come in several records.
            while len(hello) < max(4, _skip(hello, 1, 3)) and len(consumed) < _MAX_HELLO_BYTES:
                header = await reader.readexactly(5)
                consumed += header
                if header[0] != _HANDSHAKE:
                    return None, consumed
                record = await reader.readexactly(int.from_bytes(header[3:]))
                consumed += record
                hello += record
    except TimeoutError:
        return None, consumed
    return _server_name(hello), consumed


def _split_authority(authority: str, usual_port: int) -> tuple[str | None, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{authority}")
        if parts.hostname and re.fullmatch(r"[\w.:-]+", authority):
            return canonical(parts.hostname), parts.port or usual_port
    return None, usual_port


async def _sniff_http(reader: asyncio.StreamReader) -> tuple[str | None, int, bytes]:
    """Read an HTTP request's head, and return the host's name, its port, and the head.

    The head is changed to ask for the connection's end, because a second request could name another
    host.
    """
    try:
        async with asyncio.timeout(_SNIFF_SECONDS):
            head = await reader.readuntil(b"\r\n\r\n")
    except (TimeoutError, asyncio.LimitOverrunError):
        return None, 80, b""
    first, *lines = head.decode("latin-1").split("\r\n")[:-2]
    hosts = [line[5:].strip() for line in lines if line.lower().startswith("host:")]
    if target := re.match(r"CONNECT (\S+) |\S+ \w+://([^/?#\s]*)", first):
        hosts = [target[1] or target[2]]
    if len(hosts) != 1 or re.search(rb"[^\r]\n", head):
        return None, 80, head
    dropped = ("connection:", "proxy-connection:", "proxy-authorization:")
    lines = [line for line in lines if not line.lower().startswith(dropped)]
    if not first.startswith("CONNECT "):
        upgrades = any(line.lower().startswith("upgrade:") for line in lines)
        lines.append(f"Connection: {'upgrade, close' if upgrades else 'close'}")
    return *_split_authority(hosts[0], 80), "\r\n".join([first, *lines, "", ""]).encode("latin-1")


def _records_in(hosts: Hosts, name: str) -> dict[RdataType, list[str]] | None:
    """Return the DNS records that a group has under a name, or None if it lacks the name."""
    if addresses := [address for host, address in hosts if host == name]:
        return {RdataType.A: addresses}
    for host, address in hosts:
        if name == IPv4Address(address).reverse_pointer:
            return {RdataType.PTR: [f"{host}."]}
    return None


def _count(counts: Counter[str], destination: str) -> None:
    destination = re.sub("[^ -~]", "?", destination[:300])
    is_full = len(counts) >= _MAX_REMEMBERED and destination not in counts
    counts["others" if is_full else destination] += 1


class EgressProxy:
    """The transparent proxy of one sandbox, which applies its policy's domains."""

    def __init__(
        self, node: NodeNetwork, slot: NetworkSlot, policy: Policy, hosts: Callable[[], Hosts]
    ) -> None:
        self.policy = policy
        self._hosts = hosts
        self.refusals: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self._node = node
        self._slot = slot
        # The latest addresses that the guest was told, and for which names.
        self._resolved: OrderedDict[tuple[str, str], None] = OrderedDict()
        self._open: dict[asyncio.StreamWriter, Check] = {}

    def change(self, policy: Policy) -> None:
        """Apply another policy, and reset the open connections that it forbids."""
        self.policy = policy
        for writer, is_permitted in list(self._open.items()):
            if not is_permitted(policy):
                reset(writer)

    @contextlib.asynccontextmanager
    async def _connecting(self, destination: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                yield
        except OSError:
            _count(self.failures, destination)
            raise

    def _remember(self, address: str, name: str) -> None:
        self._resolved.pop((address, name), None)
        self._resolved[address, name] = None
        if len(self._resolved) > _MAX_REMEMBERED:
            self._resolved.popitem(last=False)

    async def answer(self, packet: bytes, *, is_datagram: bool) -> bytes | None:
        """Answer a guest's DNS query, or return None if it is malformed.

        The server asks in the guest's place, and passes on only the name and the type.
        """
        try:
            query = dns.message.from_wire(packet)
            (question,) = query.question
            response = dns.message.make_response(query, recursion_available=True)
        except (dns.exception.DNSException, ValueError):
            return None
        name = canonical(question.name.to_text())
        try:
            if (own := _records_in(self._hosts(), name)) is not None:
                texts = own.get(question.rdtype)
                if texts:
                    response.answer = [
                        dns.rrset.from_text_list(question.name, 0, "IN", question.rdtype, texts)
                    ]
            elif not self.policy.may_look_up(name):
                _count(self.refusals, f"dns {name}")
                response.set_rcode(dns.rcode.NXDOMAIN)
            elif question.rdtype not in _WITHHELD:
                found = await self._node.resolver.ask(question.name.canonicalize(), question.rdtype)
                response.answer = list(found.response.answer)
                for record in found if question.rdtype == RdataType.A else ():
                    self._remember(str(record), name)
        except dns.resolver.NXDOMAIN:
            _count(self.failures, f"dns {name}")
            response.set_rcode(dns.rcode.NXDOMAIN)
        except (dns.exception.DNSException, OSError):
            _count(self.failures, f"dns {name}")
            response.set_rcode(dns.rcode.SERVFAIL)
        size = max(_MAX_PLAIN_DATAGRAM_BYTES, query.payload) if is_datagram else 65535
        return response.to_wire(max_size=size, prefer_truncation=True)

    @contextlib.contextmanager
    def _tracked(self, guest: Streams, is_permitted: Check) -> Iterator[None]:
        """Let `change` find a connection while the body runs."""
        self._open[guest[1]] = is_permitted
        try:
            yield
        finally:
            del self._open[guest[1]]

    async def _name_behind(self, address: str) -> str | None:
        """Find an allowed name of an address, for a protocol that does not send one.

        After a resume, the guest may know an address that this proxy has not told it.
        """
        for resolved, name in reversed(self._resolved):
            if resolved == address and self.policy.allows_by_name(name):
                return name
        for name in self.policy.allowed_names:
            if "*" not in name and address in await self._node.resolver.addresses(name):
                return name
        return None

    async def forward(self, guest: Streams, address: str, port: int) -> None:
        """Relay a connection if the policy allows it, or else reset it.

        An allowed name leads to an address of that name, whichever address the guest dialled.
        """
        consumed = b""
        target = address
        if port == 443:
            name, consumed = await _sniff_tls(guest[0])
        elif port == 80:
            name, _, consumed = await _sniff_http(guest[0])
        else:
            name = await self._name_behind(address)
        is_by_name = False
        if name and port in (80, 443) and self.policy.allows_by_name(name):
            if found := await self._node.resolver.addresses(name):
                target = address if address in found else found[0]
                is_by_name = True
        else:
            is_by_name = self.policy.allows_by_name(name)

        def is_permitted(policy: Policy) -> bool:
            return (is_by_name and policy.allows_by_name(name)) or policy.permits(name, target)

        destination = f"tcp {name if name and is_domain(name) else address}:{port}"
        if not is_permitted(self.policy) or not self._node.limits.permit(target, port):
            _count(self.refusals, destination)
            reset(guest[1])
            return
        with self._tracked(guest, is_permitted), self._slot.socket() as outwards:
            async with self._connecting(destination):
                await asyncio.get_running_loop().sock_connect(outwards, (target, port))
            await _join(guest, await asyncio.open_connection(sock=outwards.dup()), consumed)

    async def forward_to_upstream(self, guest: Streams) -> None:
        """Relay a request to the operator's proxy, whose address and login the guest never sees."""
        name, port, head = await _sniff_http(guest[0])
        proxy = urlsplit(self._node.settings.proxy_url or "")
        name = name or ""
        is_named = is_domain(name)
        targets = [name]
        if is_named:
            may_ask = self.policy.may_look_up(name)
            targets = await self._node.resolver.addresses(name) if may_ask else []

        def is_permitted(policy: Policy) -> bool:
            if is_named and policy.allows_by_name(name):
                return True
            if not targets:  # Often, only the proxy can look names up.
                return policy.may_look_up(name) and not policy.denied_ranges
            return all(policy.permits(name, target) for target in targets)

        is_public = all(self._node.limits.permit(target, port) for target in targets)
        is_public &= bool(targets) or not _INTERNAL.fullmatch(name)
        if not proxy.hostname or not is_public or not is_permitted(self.policy):
            _count(self.refusals, f"proxy {name}:{port}")
            guest[1].write(_FORBIDDEN)
            return
        if proxy.username:
            login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}".encode()
            head = b"%sProxy-Authorization: Basic %s\r\n\r\n" % (head[:-2], base64.b64encode(login))
        with self._tracked(guest, is_permitted):
            async with self._connecting(f"proxy {name}:{port}"):
                outwards = await asyncio.open_connection(proxy.hostname, proxy.port or 80)
            await _join(guest, outwards, head)


async def _join(guest: Streams, outwards: Streams, consumed: bytes) -> None:
    with contextlib.closing(outwards[1]):
        outwards[1].write(consumed)
        await relay(guest, outwards)
