"""Keeps each live member of a group linked to the others, and tells it their names."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from agentenv.runtime.context import RuntimeContext
from agentenv.runtime.instance import Instance, InstanceTable
from agentenv.runtime.network import mesh
from agentenv.runtime.network.proxy import Hosts
from agentenv.runtime.network.sandbox_network import SandboxNetwork
from agentenv.runtime.network.slot import WORKLOAD
from agentenv.runtime.records import Membership


class GroupLinks:
    """The links and the names within all of a node's groups."""

    def __init__(self, runtime: RuntimeContext, instances: InstanceTable) -> None:
        self._cleanup = runtime.cleanup
        self._instances = instances
        # The members that operations are about to start, each with its owner.
        self._expected: list[tuple[str, Membership]] = []

    @contextlib.contextmanager
    def expecting(self, owner: str, members: Sequence[Membership]) -> Iterator[None]:
        """Answer for these members' names during the body, so the first to run finds the last."""
        self._expected += [(owner, member) for member in members]
        try:
            yield
        finally:
            for member in members:
                self._expected.remove((owner, member))

    def _live_members(self, owner: str, group: str) -> Iterator[tuple[Membership, Instance]]:
        for instance in self._instances.by_id.values():
            member = instance.sandbox.membership
            is_in_group = member and (instance.sandbox.spec.owner, member.group) == (owner, group)
            if member and is_in_group and instance.is_live:
                yield member, instance

    def hosts_for(self, instance: Instance) -> Hosts:
        """Return the names that a sandbox can look up in its group, each with its address."""
        own, owner = instance.sandbox.membership, instance.sandbox.spec.owner
        if not own:
            return []
        members = [member for member, _ in self._live_members(owner, own.group)]
        members += [each for key, each in self._expected if (key, each.group) == (owner, own.group)]
        addresses = {member: mesh.address_of(member.number) for member in members}
        # A server may bind to its own name, so that must be an address that its guest has.
        addresses = {member: each for member, each in addresses.items() if member.name != own.name}
        return [
            (name.lower(), address)
            for member, address in (addresses | {own: WORKLOAD.guest_address}).items()
            if own.reaches(member)
            for name in (member.name, *member.aliases)
        ]

    async def link(self, instance: Instance) -> None:
        """Link a live sandbox to its group, if it has one. A failure is retried afterwards."""
        network = instance.machine.network
        network.hosts = functools.partial(self.hosts_for, instance)

        def current() -> Membership | None:
            is_same = instance.is_live and instance.machine.network is network
            return instance.sandbox.membership if is_same else None

        def find_peers() -> dict[int, SandboxNetwork]:
            own = current()
            if not own:
                return {}
            return {
                member.number: peer.machine.network
                for member, peer in self._live_members(instance.sandbox.spec.owner, own.group)
                if peer is not instance and peer.machine.network.is_linked
                if member.epoch == own.epoch and own.reaches(member)
            }

        async def link() -> None:
            if own := current():
                await network.link(own.number, find_peers)

        if current():
            await self._cleanup.insist(link, "linking a sandbox to its group")
