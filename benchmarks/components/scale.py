"""Each operation among 10 and among 10,000 running sandboxes, on the fake driver."""

import contextlib
import resource
import sys

import httpx
from agentenv_bench.report import Target, print_table, print_targets
from agentenv_bench.samples import Samples, scratch_directory
from fakes import FakeServer
from harness.crowds import LIFETIME, add_sandboxes

from agentenv.server.envd.call import envelope

FEW, MANY, ROUNDS = 10, int(sys.argv[1]) if sys.argv[1:] else 10_000, 60


def time_operations(client, samples):
    """Take one sandbox through its whole life."""

    def call(name, method, path, **arguments):
        with samples.timing(name):
            return client.request(method, path, **arguments).raise_for_status()

    made = call("create", "POST", "/v2/sandboxes", json={"templateID": "base", **LIFETIME}).json()
    path = f"/sandboxes/{made['sandboxID']}"
    headers = {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
    command = envelope({"process": {"cmd": "true"}})
    call("command", "POST", "/process.Process/Start", content=command, headers=headers)
    call("info", "GET", path)
    call("list", "GET", "/v2/sandboxes?limit=10")
    call("pause", "POST", f"{path}/pause")
    call("resume", "POST", f"/v2{path}/connect", json=LIFETIME)
    snapshot = call("snapshot", "POST", f"{path}/snapshots").json()["snapshotID"]
    call("rewind", "POST", f"{path}/rewind", json={"snapshotID": snapshot})
    (child,) = call("fork", "POST", f"{path}/fork", json={"count": 1, **LIFETIME}).json()
    call("kill", "DELETE", f"/sandboxes/{child['sandbox']['sandboxID']}")
    client.delete(path)
    client.delete(f"/templates/{snapshot}")


def measure(server):
    """Return the median of each operation."""
    samples = Samples()
    with httpx.Client(
        base_url=server.url, headers={"X-API-Key": server.key}, timeout=600
    ) as client:
        for _ in range(ROUNDS):
            time_operations(client, samples)
    return samples.medians()


_, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
with scratch_directory() as directory:
    server = FakeServer(directory / "home").start()
    # Ending 10,000 sandboxes one by one would take longer than the measurement.
    with contextlib.ExitStack() as stack:
        stack.callback(server.freeze)
        server.run(add_sandboxes(server.open_node, FEW))
        few = measure(server)
        server.run(add_sandboxes(server.open_node, MANY - FEW))
        many = measure(server)
    print_table(["ms", f"among {FEW}", f"among {MANY}"], [(n, few[n], many[n]) for n in few])
    print_targets(Target.of(f"{n}, many / few", many[n] / few[n], "at most", 1.5) for n in few)
