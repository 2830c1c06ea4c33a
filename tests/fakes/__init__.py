"""A fake host, on which the real server runs with no root and no VM.

Only what `agentenv.server.host.Host` holds is fake: VMMs, their jails, blockd, networks, the
host's load and the guest. The catalog, layers, snapshots, repository, pools and HTTP are real.

In an async test, with the fixture `host`:

    async with host.open_node(snapshot_copy_limit_mib=0) as node:
        ...
        host.crash()  # Optional. The node leaves no more marks, and its VMs run on.
    async with host.open_node() as node:  # It adopts them.
        ...

Over HTTP, the fixtures `fake`, `fake_sandbox` and `own_fake` stand for `server`, `sandbox` and
`own_server`. `fake.host` is the `FakeHost`, and `fake.vm_of(sandbox)` a `FakeVm`.

    with failing("vmm.load", VmmError("injected")):
        assert fake.request("POST", "/sandboxes", json={"templateID": "base"}).status_code == 500

A test sets what admission sees in `host.load`, which is the node's `RuntimeContext.load`.

`fakes.guest` lists the commands that a guest has. It has no ports, watchers, links or /proc.
"""

from fakes.failures import failing
from fakes.host import FakeHost
from fakes.server import FakeServer

__all__ = ["FakeHost", "FakeServer", "failing"]
