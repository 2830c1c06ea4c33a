"""The console with 10,000 sandboxes, 2,000 snapshots and 5,000 steps, on the fake driver."""

import contextlib
import random
import resource

import httpx
from agentenv_bench.report import print_table
from agentenv_bench.samples import Samples, scratch_directory
from fakes import FakeServer
from harness.browser import Console, chromium
from harness.crowds import LIFETIME, add_sandboxes

from agentenv import metrics
from agentenv.server.envd.call import envelope

SANDBOXES, SNAPSHOTS, STEPS, ROUNDS, WATCHED_SECONDS = 10_000, 2000, 5000, 3, 120


def add_history(server):
    """Grow a tree with one sandbox, and a transcript with another. Return the second's ID."""
    with httpx.Client(base_url=server.url, headers={"X-API-Key": server.key}, timeout=600) as api:

        def post(path, **arguments):
            return api.post(path, **arguments).raise_for_status()

        searcher, talker = (post("/v2/sandboxes", json=LIFETIME).json() for _ in range(2))
        path, taken, chance = f"/sandboxes/{searcher['sandboxID']}", [], random.Random(0)
        for number in range(SNAPSHOTS):
            if number % 5 == 4:
                post(f"{path}/rewind", json={"snapshotID": chance.choice(taken)})
            labels = {"metadata": {"score": f"{chance.random():.2f}"}}
            taken.append(post(f"{path}/snapshots?wait=usable", json=labels).json()["snapshotID"])
        sandbox_id, token = talker["sandboxID"], talker["envdAccessToken"]
        headers = {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": token}
        for number in range(STEPS):
            command = envelope({"process": {"cmd": "echo", "args": [f"step {number} " * 20]}})
            post("/process.Process/Start", content=command, headers=headers)
        return sandbox_id


def seconds_in_requests():
    (family,) = metrics.OPERATIONS.collect()
    return sum(sample.value for sample in family.samples if sample.name.endswith("_sum"))


def share_of_the_server(page):
    """Return the percentage of the time in which the server is answering the open page."""
    began = seconds_in_requests()
    page.wait_for_timeout(1000 * WATCHED_SECONDS)
    return 100 * (seconds_in_requests() - began) / WATCHED_SECONDS


def measure(console, views):
    """Return each view's time to load, and what it costs the server while that view stays open."""
    samples, rows = Samples(), []
    for name, (address, selector) in views.items():
        for _ in range(ROUNDS):
            with samples.timing(name):
                console.open(address).page.locator(selector).first.wait_for()
        rows.append((name, samples.medians()[name], share_of_the_server(console.page)))
        console.photograph(f"large-{name.split()[0]}")
    return rows


_, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
with scratch_directory() as directory, contextlib.ExitStack() as stack:
    server = FakeServer(directory / "home").start()
    # Ending 10,000 sandboxes one by one would take longer than the measurement.
    stack.callback(server.freeze)
    talker_id = add_history(server)
    server.run(add_sandboxes(server.open_node, SANDBOXES))
    console = Console(stack.enter_context(chromium()), server).open().sign_in()
    console.shows("Overview")
    views = {
        "overview": ("", "canvas"),
        f"list of {SANDBOXES} sandboxes": ("/sandboxes", "tbody tr"),
        f"tree of {SNAPSHOTS} snapshots": ("/tree", ".item"),
        f"transcript of {STEPS} steps": (f"/sandboxes/{talker_id}", ".steps li"),
    }
    print_table(["view", "ms to load", "% of the server's time"], measure(console, views))
