"""The routes that sum up a run: its counts, its builds, and where its sandboxes come from."""

import contextlib

import pytest
from e2b import SandboxException, Template
from fakes.failures import failing
from harness.fake_cluster import FakeCluster
from harness.waiting import eventually

from agentenv import sdk
from agentenv.errors import VmmError
from agentenv.runtime.telemetry import starts


def get(server, path, key=None, **parameters):
    headers = {"X-API-Key": key or server.key}
    return server.request("GET", path, headers, params=parameters).raise_for_status().json()


def totals(server, key=None):
    summary = get(server, "/summary", key, seconds=600)
    counted = ("starts", "failedStarts", "workloadEndings", "platformEndings", "unknownEndings")
    sums = {name: sum(each[name] for each in summary["intervals"]) for name in counted}
    return {name: count for name, count in (summary | sums).items() if type(count) is int and count}


@pytest.fixture(params=["node", "gateway"])
def front(request, tmp_path, own_fake):
    """The server to ask, and a node behind it."""
    if request.param == "node":
        yield [own_fake()] * 2
        return
    with contextlib.closing(FakeCluster(tmp_path)) as cluster:
        node = cluster.add_node()
        yield cluster.add_gateway(), node


def test_each_key_is_told_of_its_own_starts_and_endings(front):
    server, node = front
    with server.other_key() as key:
        paused, sleeping, crashed = (server.create(api_key=key) for _ in range(3))
        server.create().kill()
        paused.pause()
        server.hibernate(sleeping)
        node.vm_of(crashed).crash()
        eventually(lambda: sdk.ending(crashed))
        with (
            failing("vmm.resume", VmmError("injected"), times=None),
            pytest.raises(SandboxException),
        ):
            server.create()
        hers = {"running": 1, "hibernating": 1, "paused": 1, "starts": 3, "platformEndings": 1}
        eventually(lambda: totals(server, key) == hers)
        more = {"starts": 4, "failedStarts": 1, "workloadEndings": 1, "platformEndings": 2}
        eventually(lambda: totals(server) == hers | more)
        summary = get(server, "/summary", key)
        assert summary["key"] == "other"
        assert summary["endings"] == [{"reason": "vmm_crash", "fault": "platform", "count": 1}]
    assert get(server, "/endings", fault="unknown") == []
    assert [each["reason"] for each in get(server, "/endings", fault="workload")] == ["killed"]
    assert [each["fault"] for each in get(server, "/endings", reason="killed")] == ["workload"]
    assert get(server, "/endings", reason="killed", fault="platform") == []


def test_a_fork_is_placed_at_the_snapshot_that_its_parent_had_then(front):
    server, _ = front
    parent = server.create()
    first = parent.create_snapshot().snapshot_id
    child, rewound = parent.fork(count=2, timeout=900)
    second = parent.create_snapshot().snapshot_id
    (grandchild,) = child.fork(count=1, timeout=900)
    sdk.rewind(rewound, second)
    child.kill()
    ids = ",".join(each.sandbox_id for each in (parent, child, grandchild, rewound))
    found = get(server, "/sandbox-origins", sandbox_ids=f"{ids},unknown")
    assert {each["sandboxID"]: (each["snapshotID"], each["parentID"]) for each in found} == {
        parent.sandbox_id: (second, None),
        child.sandbox_id: (first, parent.sandbox_id),
        grandchild.sandbox_id: (first, child.sandbox_id),
        rewound.sandbox_id: (second, None),
    }
    with server.other_key() as key:
        assert get(server, "/sandbox-origins", key, sandbox_ids=ids) == []
    too_many = server.request("GET", "/sandbox-origins", params={"sandbox_ids": "a," * 201})
    assert too_many.json()["message"] == "sandbox_ids has 201 IDs; ask for 200 at a time"


def test_a_template_with_no_ready_build_is_among_its_own_keys_builds(front):
    server, _ = front
    server.build(Template().from_template("base").run_cmd("true"), "done")
    server.request("POST", "/v3/templates", json={"name": "pending:v2"}).raise_for_status()
    builds = [(each["name"], each["tags"], each["status"]) for each in get(server, "/builds")]
    assert builds == [("pending", ["v2"], "waiting"), ("done", ["default"], "ready")]
    with server.other_key() as key:
        assert get(server, "/builds", key) == []


def test_a_gateway_names_a_node_that_does_not_answer(tmp_path):
    with contextlib.closing(FakeCluster(tmp_path)) as cluster:
        answering, silent = cluster.add_node(), cluster.add_node()
        for node in (answering, silent):
            node.create()
        gateway = cluster.add_gateway()
        silent.relay.loses_request = lambda request: b"/summary" in request
        assert get(gateway, "/summary")["silentNodes"] == [silent.node()["id"]]
        assert totals(gateway) == {"running": 2, "starts": 1}


def test_starts_are_kept_for_a_day(monkeypatch):
    log = starts.StartLog()
    for now in (5, 25, 29, starts.KEPT_SECONDS + 20):
        monkeypatch.setattr(starts.time, "time", lambda now=now: now)
        with log.counting(""):
            pass
    counts = {time: count.started for time, count in log.by_interval(0, 60).items()}
    assert counts == {0: 2, starts.KEPT_SECONDS: 1}


def test_an_ending_of_unknown_fault_is_found_and_counted(own_fake):
    server = own_fake()
    for _ in range(2):
        server.create().kill()
    server.query("update endings set fault = null where rowid = 1")
    assert [each["fault"] for each in get(server, "/endings", fault="unknown")] == [None]
    assert totals(server) == {"starts": 2, "workloadEndings": 1, "unknownEndings": 1}
