"""Networks whose only route is from the server to the guest's envd."""

import asyncio
import errno
import os
import socket
from collections import Counter

from agentenv import failpoints
from agentenv.errors import VmmError
from agentenv.runtime.guest.protocol import PORT
from agentenv.runtime.network.rules import ConnectionCounts
from agentenv.runtime.network.sandbox_network import SandboxNetwork
from agentenv.runtime.network.slot import CONTROL
from fakes import envd


class _Socket(socket.socket):
    """One end of a socket pair, which takes a TCP address to connect to."""

    slot = peer = None

    def connect(self, address):
        if address != (CONTROL.guest_address, PORT):
            raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        self.slot.accept(self.peer)
        self.peer = None

    def close(self):
        if self.peer:
            self.peer.close()
        super().close()


class FakeSlot:
    """A network namespace. It lasts as long as a VMM or the server holds it."""

    def __init__(self, host):
        self.host = host
        # The VM that has its taps.
        self.vm = None
        # The policy in force, which is None while there is no way out, and the exported volumes.
        self.policy = None
        self.volumes = set()
        # The slots that it is linked to, by the numbers of their members.
        self.peers = {}
        # A test counts destinations here, as if the guest had been refused them.
        self.refusals = Counter()
        self.epoch = os.urandom(8).hex()
        self._connections = set()
        self._changed = asyncio.Event()

    def socket(self):
        ours, theirs = socket.socketpair()
        connection = _Socket(fileno=ours.detach())
        connection.setblocking(False)
        connection.slot, connection.peer = self, theirs
        return connection

    def accept(self, connection):
        task = self.host.spawn(envd.serve(self, connection))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: connection.close())

    def close(self):
        for task in self._connections:
            task.cancel()

    def notify(self):
        """Wake all that wait for a change in the guest or its VM."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def in_guest(self, function, *, until_true=False):
        """Call a function with the guest once one runs here, and return the result.

        With `until_true`, the function only looks, and is called after each change in the guest.
        """
        while True:
            changed, vm = self._changed, self.vm
            if vm and vm.is_executing:
                has_run, result = await vm.execute(function, is_change=not until_true)
                if not has_run:
                    continue
                if result or not until_true:
                    return result
            await changed.wait()


class FakeNetwork(SandboxNetwork):
    """The server's hold on a slot."""

    def __init__(self, slot):
        self.slot = slot
        self._has_applied = self.is_linked = False
        self.hosts = list
        slot.host.networks.add(self)

    @property
    def policy(self):
        """The policy in force."""
        return self.slot.policy

    async def apply(self, options):
        with failpoints.step("network.apply"):
            await asyncio.sleep(0)
            self.slot.policy = options.policy
            self.slot.volumes |= {mount.volume_id for mount in options.mounts}
            self._has_applied = True
            if not options.membership:
                self._unlink()

    def _unlink(self):
        self.is_linked = False
        for peer in list(self.slot.peers.values()):
            peer.peers = {key: each for key, each in peer.peers.items() if each is not self.slot}
        self.slot.peers = {}

    async def link(self, number, find_peers):
        with failpoints.step("network.link"):
            await asyncio.sleep(0)
            self._unlink()
            for key, peer in find_peers().items():
                self.slot.peers[key], peer.slot.peers[number] = peer.slot, self.slot
            self.is_linked = True

    async def reset(self):
        with failpoints.step("network.reset"):
            await asyncio.sleep(0)
            self._unlink()
            self.slot.policy, self.slot.volumes, self._has_applied = None, set(), False
            self.slot.refusals, self.slot.epoch = Counter(), os.urandom(8).hex()

    async def counts(self):
        counts = ConnectionCounts(self.slot.epoch, "refused", self.slot.refusals.copy())
        return [counts] if self._has_applied else []

    async def close(self):
        self.slot.host.networks.discard(self)
        self.slot.close()


class FakeNetworks:
    """The factory of fake networks."""

    def __init__(self, host):
        self._host = host

    async def create(self):
        await asyncio.sleep(0)
        return FakeNetwork(FakeSlot(self._host))

    def adopt(self, vm):
        if vm.jail.process.exited.is_set():
            raise VmmError("the VMM has ended: No such process")
        return FakeNetwork(vm.slot)
