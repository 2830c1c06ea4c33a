"""DNS for guests. The server asks in their place, and only what their policy lets them ask."""

import contextlib
from collections.abc import Callable, Sequence

import dns.asyncresolver
import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.resolver
from dns.rdatatype import RdataType

from agentenv.runtime.network.policy import canonical

_TIMEOUT_SECONDS = 8
_MAX_PLAIN_DATAGRAM_BYTES = 512
# Guests have no IPv6, and the last two would offer them some, or a way to hide a name from TLS.
_WITHHELD = (RdataType.AAAA, RdataType.HTTPS, RdataType.SVCB)


class Resolver:
    """A caching DNS client, which uses the host's servers unless it is given others."""

    def __init__(self, servers: Sequence[str]) -> None:
        self._upstream = dns.asyncresolver.Resolver(configure=False)
        self._upstream.nameservers = list(servers)
        if not servers:
            with contextlib.suppress(dns.exception.DNSException):
                self._upstream.read_resolv_conf("/etc/resolv.conf")
        self._upstream.lifetime = _TIMEOUT_SECONDS
        self._upstream.cache = dns.resolver.LRUCache(10_000)

    async def _ask(self, name: dns.name.Name, kind: RdataType) -> dns.resolver.Answer:
        return await self._upstream.resolve(name, kind, raise_on_no_answer=False, search=False)

    async def addresses(self, name: str) -> list[str]:
        """Return a name's IPv4 addresses, or none if the lookup fails."""
        with contextlib.suppress(dns.exception.DNSException, OSError):
            answer = await self._ask(dns.name.from_text(name), RdataType.A)
            return [str(record) for record in answer]
        return []

    async def answer(
        self,
        packet: bytes,
        may_ask: Callable[[str], bool],
        note: Callable[[str, str], None],
        *,
        is_datagram: bool,
    ) -> bytes | None:
        """Answer a guest's query, or return None if it is malformed.

        Only the name and the type are passed upstream. `note` is told each address and its name.
        """
        try:
            query = dns.message.from_wire(packet)
            (question,) = query.question
            response = dns.message.make_response(query, recursion_available=True)
        except (dns.exception.DNSException, ValueError):
            return None
        name = canonical(question.name.to_text())
        try:
            if not may_ask(name):
                response.set_rcode(dns.rcode.NXDOMAIN)
            elif question.rdtype not in _WITHHELD:
                found = await self._ask(question.name.canonicalize(), question.rdtype)
                response.answer = list(found.response.answer)
                for record in found if question.rdtype == RdataType.A else ():
                    note(str(record), name)
        except dns.resolver.NXDOMAIN:
            response.set_rcode(dns.rcode.NXDOMAIN)
        except (dns.exception.DNSException, OSError):
            response.set_rcode(dns.rcode.SERVFAIL)
        size = max(_MAX_PLAIN_DATAGRAM_BYTES, query.payload) if is_datagram else 65535
        return response.to_wire(max_size=size, prefer_truncation=True)
