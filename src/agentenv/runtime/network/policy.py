"""Where a sandbox may connect to, and where none may."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network, IPv6Network, collapse_addresses
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from agentenv.config import EgressSettings

EVERYWHERE = IPv4Network("0.0.0.0/0")
# The addresses of the sandboxes and of their links are among these.
PRIVATE = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
    *("172.16.0.0/12", "192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3"),
    # Azure's host agent.
    "168.63.129.16/32",
)

_DOMAIN = re.compile(r"(\*\.)?([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z][a-z0-9-]{0,62}|\*")


def canonical(name: str) -> str:
    """Return a domain in lower case, without a final dot."""
    return name.lower().removesuffix(".")


def is_domain(text: str) -> bool:
    """Tell whether the text is a domain, or a pattern such as `*.example.com`."""
    return len(text) < 256 and bool(_DOMAIN.fullmatch(canonical(text)))


def _ranges(entries: Iterable[str]) -> list[IPv4Network]:
    addresses = (each for each in entries if not is_domain(each) and ":" not in each)
    return list(collapse_addresses(IPv4Network(each, strict=False) for each in addresses))


def _is_in(address: str, ranges: Iterable[IPv4Network]) -> bool:
    return any(IPv4Address(address) in each for each in ranges)


def _matches(name: str | None, patterns: Iterable[str]) -> bool:
    return name is not None and any(
        name.endswith(each[1:]) if each.startswith("*") else name == each for each in patterns
    )


class Policy(BaseModel):
    """Where one sandbox may connect. Allowed beats denied, and what neither names is allowed."""

    model_config = ConfigDict(frozen=True)

    internet: bool = True
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for field, entries in (("allowOut", self.allow), ("denyOut", self.deny)):
            for entry in entries:
                if ":" in entry and field == "allowOut":
                    raise ValueError(f"allowOut: {entry[:100]!r}: ports and IPv6 are not supported")
                try:
                    if ":" in entry:
                        IPv6Network(entry, strict=False)
                    else:
                        _ranges([entry])
                except ValueError:
                    problem = "is neither an address, a range, a domain nor *.domain"
                    raise ValueError(f"{field}: {entry[:100]!r} {problem}") from None
        return self

    @cached_property
    def allowed_ranges(self) -> list[IPv4Network]:
        """The addresses among the allowed entries."""
        return _ranges(self.allow)

    @cached_property
    def denied_ranges(self) -> list[IPv4Network]:
        """The addresses among the denied entries, or all if the internet is off."""
        return _ranges(self.deny) if self.internet else [EVERYWHERE]

    @cached_property
    def allowed_names(self) -> list[str]:
        """The domains among the allowed entries."""
        return [canonical(each) for each in self.allow if is_domain(each)]

    @cached_property
    def denied_names(self) -> list[str]:
        """The domains among the denied entries."""
        return [canonical(each) for each in self.deny if is_domain(each)]

    def allows_by_name(self, name: str | None) -> bool:
        """Tell whether an allowed domain matches the name."""
        return _matches(name, self.allowed_names)

    def permits(self, name: str | None, address: str) -> bool:
        """Tell whether a connection to `address` is allowed, if it claims to be for `name`.

        The guest can claim any name, so an allowed name does not open a denied address here.
        """
        if _is_in(address, self.allowed_ranges):
            return True
        is_denied = _matches(name, self.denied_names) and not self.allows_by_name(name)
        return not is_denied and not _is_in(address, self.denied_ranges)

    def may_look_up(self, name: str) -> bool:
        """Tell whether the sandbox may ask DNS for a name.

        A query carries data out, so a closed sandbox may ask only about what it may reach.
        """
        if self.allows_by_name(name) or EVERYWHERE in self.allowed_ranges:
            return True
        return EVERYWHERE not in self.denied_ranges and not _matches(name, self.denied_names)


@dataclass(frozen=True)
class Limits:
    """The operator's limits on all sandboxes, which no policy lifts."""

    closed: Sequence[IPv4Network]
    # Exceptions to `closed`, each with its port. Port 0 stands for all.
    opened: Sequence[tuple[IPv4Network, int]]
    host_addresses: Sequence[IPv4Network]
    api_port: int

    @classmethod
    def of(cls, settings: EgressSettings, host_addresses: Iterable[str], api_port: int) -> Self:
        """Close the private ranges, the host's own addresses, and what the settings deny."""
        own = _ranges(["127.0.0.1", *host_addresses])
        closed = _ranges([*PRIVATE, *settings.always_denied_cidrs, *map(str, own)])
        return cls(closed, settings.opened, own, api_port)

    def permit(self, address: str, port: int) -> bool:
        """Tell whether any sandbox may connect to this address and port."""
        with contextlib.suppress(ValueError):
            if port == self.api_port and _is_in(address, self.host_addresses):
                return False
            opened = (place for place, only in self.opened if only in (0, port))
            return _is_in(address, opened) or not _is_in(address, self.closed)
        return False
