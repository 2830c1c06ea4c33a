"""Three nodes and two gateways, in one cluster that the tests share."""

import base64
import contextlib
import http.client
import json
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import RateLimitException, Sandbox, SandboxException, Template
from harness.fetch import ROOT
from harness.guest import Keeper, fork, output, serve_files
from harness.server import AENV, clean_environment
from harness.waiting import eventually

from agentenv import sdk
from agentenv.cluster import auth
from agentenv.server.envd.call import envelope

LEASE = 12


@pytest.fixture(scope="module")
def cluster(new_cluster):
    settings = {"AENV_CLUSTER_MAX_SANDBOXES": 2, "AENV_POOL_HIGH_WATERMARK": 0}
    with new_cluster(3, 2, AENV_CLUSTER_LEASE_SECS=LEASE, **settings) as running:
        yield running


@pytest.fixture
def gateway(cluster):
    first = cluster.gateways[0]
    eventually(lambda: cluster.query("select room from nodes where state = 'ready'") == [(2,)] * 3)
    with cluster.watched_for_doubles():
        yield first
    for sandbox_id in first.sandbox_ids():
        first.request("DELETE", f"/sandboxes/{sandbox_id}").raise_for_status()


def test_forks_spill_and_every_gateway_shows_one_server(cluster, gateway):
    other = cluster.gateways[1]
    parent = gateway.create(metadata={"run": "a"}, headers={"Idempotency-Key": "once"})
    again = other.create(metadata={"run": "a"}, headers={"Idempotency-Key": "once"})
    assert again.sandbox_id == parent.sandbox_id
    Keeper.start(parent, 4)
    expected, root = Keeper.checksum(parent), parent.create_snapshot(name="root").snapshot_id
    children = fork(parent, 4)
    assert len({cluster.node_of(each) for each in children}) == 3
    assert [Keeper.checksum(other.connect(each.sandbox_id)) for each in children] == [expected] * 4

    pages, ids = Sandbox.list(limit=2, **other.options), []
    while pages.has_next:
        ids += [each.sandbox_id for each in pages.next_items()]
    assert (len(ids), set(ids[:4]), ids[4]) == (
        5,
        {c.sandbox_id for c in children},
        parent.sandbox_id,
    )
    assert other.listed("/v2/sandboxes?metadata=run%3Db", "sandboxID") == []
    found = other.request("GET", f"/sandboxes/metrics?sandbox_ids={','.join(ids)}").json()
    assert found["sandboxes"].keys() == set(ids)

    # One node goes to a snapshot that another has only just taken.
    far = next(each for each in children if cluster.node_of(each) != cluster.node_of(parent))
    output(far, "echo far >f")
    leaf = far.create_snapshot().snapshot_id
    sdk.rewind(parent, leaf)
    assert parent.files.read("f") == "far\n"
    assert urllib.request.urlopen(far.download_url("f")).read() == b"far\n"
    assert far.sandbox_domain.endswith(gateway.url.rpartition(":")[2])
    serve_files(far, 8000)
    assert other.port(far, 8000, path="/f").text == "far\n"
    tree = {each.snapshot_id: (each.parent_id, len(each.sandboxes)) for each in sdk.tree(parent)}
    assert (tree, other.snapshot_ids()) == ({root: (None, 3), leaf: (root, 2)}, [leaf, root])
    assert sdk.prune(parent, root) == [root, leaf]
    assert other.snapshot_ids() == []
    with pytest.raises(SandboxException, match="not found"):
        other.create(leaf)
    far.kill()
    assert sdk.ending(far).reason == "killed"


def test_a_run_is_graded_labelled_and_restored_across_nodes(cluster, gateway):
    run = {"run": "graded"}
    parent = gateway.create(metadata=run)
    start = sdk.snapshot(parent, metadata={"role": "start"})
    far = next(each for each in fork(parent, 2) if cluster.node_of(each) != cluster.node_of(parent))
    output(far, "echo fixed >f; echo cheat >g")
    graded = sdk.grade(far, start, "cat f g", include=["f"], timeout=300)
    assert (graded.stdout, graded.ignored) == ("fixed\n", ("/home/user/g",))
    assert sdk.patch(far, start, path="/home/user/f") == graded.patch
    assert sdk.list_snapshots({"role": "start", **run}, **gateway.options) == [start]
    assert gateway.listed("/endings?metadata=run%3Dgraded", "sandboxID") == [graded.grader_id]

    sdk.checkpoint("step", run, **gateway.options)
    restored = gateway.connect(sdk.restore("step", **gateway.options)[far.sandbox_id])
    assert restored.files.read("f") == "fixed\n"
    kinds = [step["kind"] for step in sdk.transcript(restored)]
    assert kinds.index("forked") < kinds.index("graded") < kinds.index("restored")
    assert len(sdk.clean(run, **gateway.options)) == 5


def test_a_key_has_its_quota_and_its_builds_once_for_the_cluster(cluster, gateway, tmp_path):
    body = {"name": "ann", "quotas": {"runningSandboxes": 3}}
    key = gateway.request("POST", "/api-keys", json=body).json()["key"]
    (tmp_path / "f").write_text("copied")
    template = Template(file_context_path=tmp_path).from_template("base").copy("f", "/f")
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(lambda each: each.build(template, "task", api_key=key), cluster.gateways))
        built = [node.query("select snapshot_id from builds") for node in cluster.nodes]
        ((first, second),) = filter(None, built)
        assert first == second
        # These fill a node, or are on two, so the race for the last place is across nodes.
        made = [gateway.create("task", api_key=key) for _ in range(2)]
        eventually(lambda: cluster.query("select sum(room) from nodes") == [(4,)])
        tries = [threads.submit(gateway.create, "task", api_key=key, retries=0) for _ in range(3)]
    made += [each.result() for each in tries if not each.exception()]
    assert [type(each.exception()) for each in tries if each.exception()] == [
        RateLimitException
    ] * 2
    assert [each.files.read("/f") for each in made] == ["copied"] * 3
    assert len(set(map(cluster.node_of, made))) > 1
    names = gateway.request("GET", "/v2/templates", {"X-API-Key": key}).json()
    assert ([each["names"] for each in names], gateway.template_names()) == (
        [["task"], ["base"]],
        ["base"],
    )
    (listed,) = cluster.gateways[1].request("GET", "/api-keys").json()
    assert (listed["usage"]["runningSandboxes"], listed["usage"]["templates"]) == (3, 1)


@pytest.mark.slow
def test_output_that_a_client_has_not_got_outlasts_its_gateway_and_the_database(cluster, gateway):
    sandbox, doomed = gateway.create(), cluster.gateways[1]
    start = {"process": {"cmd": "/bin/sh", "args": ["-c", "seq 120000"]}}
    with doomed.connection() as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.request(
            "POST", "/process.Process/Start", envelope(start), doomed.guest_headers(sandbox)
        )
        response, events = connection.getresponse(), []

        def read_event():
            events.append(json.loads(response.read(int.from_bytes(response.read(5)[1:])))["event"])

        while len(str(events)) < 200_000:
            read_event()
        # The rest, which is less than envd keeps, piles up in the gateway.
        time.sleep(3)
        doomed.stop(signal.SIGKILL)
        with contextlib.suppress(
            http.client.IncompleteRead, ConnectionResetError, LookupError, ValueError
        ):
            while True:
                read_event()
    outputs = [each["data"]["stdout"] for each in events if "data" in each]
    seen = b"".join(map(base64.b64decode, outputs)).decode()
    output(sandbox, "true")
    cluster.postgres.kill()
    try:
        rest = sandbox.commands.connect(events[0]["start"]["pid"], timeout=300).wait().stdout
    finally:
        cluster.postgres.start()
        doomed.start()
    whole = "".join(f"{number}\n" for number in range(1, 120001))
    assert whole.startswith(seen)
    assert whole.endswith(rest)
    assert len(seen) + len(rest) >= len(whole) > len(rest) > len(whole) / 3


def test_a_drain_moves_sandboxes_under_their_clients_and_a_restart_leaves_them(cluster, gateway):
    sandbox = gateway.create(timeout=700)
    Keeper.start(sandbox, 4)
    expected, source = Keeper.checksum(sandbox), cluster.node_of(sandbox)
    deadline = sandbox.get_info().end_at
    command = [*AENV, "node", "drain"]
    with subprocess.Popen(
        command, env=clean_environment(**source.exports), stdout=subprocess.PIPE
    ) as drain:
        while drain.poll() is None:
            assert Keeper.checksum(sandbox) == expected
        assert (drain.returncode, sandbox.sandbox_id.encode() in drain.stdout.read()) == (0, True)
    target = cluster.node_of(sandbox)
    assert (target != source, Keeper.checksum(sandbox)) == (True, expected)
    assert 0 <= (sandbox.get_info().end_at - deadline).total_seconds() < 120
    assert sorted(gateway.listed("/nodes", "status")) == ["draining", "ready", "ready"]

    vmm = target.vmm_of(sandbox)
    assert (target.stop(signal.SIGUSR1), source.stop()) == (0, 0)
    with ThreadPoolExecutor(2) as threads:
        starts = [threads.submit(each.start) for each in (target, source)]
        assert Keeper.checksum(sandbox) == expected
    assert all(each.result() for each in starts)
    assert target.vmm_of(sandbox) == vmm


def test_a_node_that_is_cut_off_stops_and_what_it_published_lives_on(cluster, gateway):
    lost = gateway.create()
    node = cluster.node_of(lost)
    Keeper.start(lost, 4)
    expected, (kept,) = Keeper.checksum(lost), fork(lost)
    assert cluster.node_of(kept) == node
    kept.pause()
    gateway.published(f"/sandboxes/{kept.sandbox_id}")
    waiting = lost.commands.run("sleep 900", background=True, timeout=0)
    with cluster.cut_off(node) as beside:
        with pytest.raises(SandboxException) as raised:
            waiting.wait()
        assert (sdk.fault(lost, raised.value), sdk.ending(lost).reason) == ("platform", "node_lost")
        assert (cluster.nodes_running(lost), len(node.vmms())) == ([], 1)
        assert Keeper.checksum(kept.connect()) == expected
        assert beside.post(f"/sandboxes/{kept.sandbox_id}/connect").status_code == 404
        assert beside.post("/v2/sandboxes").status_code == 503
        assert gateway.sandbox_ids() == [kept.sandbox_id]
    eventually(lambda: gateway.listed("/nodes", "status") == ["ready"] * 3 and not node.vmms())
    path = f"/sandboxes/{lost.sandbox_id}/ending"
    assert eventually(lambda: node.request("GET", path).json().get("reason")) == "node_lost"


def test_nodes_and_gateways_believe_only_each_other(cluster):
    node, stranger = cluster.nodes[0], auth.ClusterAuth("another key")
    ((node_id,),) = cluster.query(f"select id from nodes where url = '{node.url}'")
    forged = {"X-API-Key": node.key, auth.PASS: stranger.pass_for(node_id, "GET")}
    assert node.request("GET", "/v2/sandboxes", forged).status_code == 401
    assert cluster.gateways[0].request("GET", f"/nodes/{node_id}", forged).status_code == 200
    assert (
        cluster.gateways[0].request("GET", "/v2/sandboxes", {"X-API-Key": "x"}).status_code == 401
    )
    alone = {name: value for name, value in node.variables.items() if "BACKEND" not in name}
    refused = subprocess.run(
        [*AENV, "gateway"],
        env=clean_environment(**alone | {"API_ADDR": "127.0.0.1:0"}),
        capture_output=True,
    )
    assert (refused.returncode, b"is not the repository of the cluster" in refused.stderr) == (
        1,
        True,
    )


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_sdks_tests_pass_through_a_gateway():
    names = "async_sdk control envd errors files ports process sandboxes keys"
    files = [f"tests/server/test_{name}.py" for name in names.split()]
    files += [
        "tests/runtime/test_rewind.py",
        "tests/runtime/volumes",
        "tests/sdk",
        "tests/system/test_examples.py",
    ]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "not slow",
        "--through-a-gateway",
        *files,
    ]
    assert subprocess.run(command, cwd=ROOT).returncode == 0
