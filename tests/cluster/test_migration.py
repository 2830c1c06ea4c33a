"""Drains and forks that go to other nodes, with fake VMs and a network that loses messages."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from fakes import failing
from harness.guest import output
from harness.waiting import eventually

from agentenv.errors import RepositoryUnreachable, VmmError


def create(node, retention=77, **arguments):
    sandbox = node.create(**arguments)
    output(sandbox, "echo remembered >/dev/shm/word")
    body = {"pausedRetentionSeconds": retention}
    path = f"/sandboxes/{sandbox.sandbox_id}/paused-retention"
    node.request("PUT", path, json=body).raise_for_status()
    return sandbox


def drain(node, grace=0):
    path = f"/nodes/{node.node()['id']}/drain"
    return node.request("POST", path, json={"graceSeconds": grace}).raise_for_status().json()


def info_of(node, sandbox_id):
    return node.request("GET", f"/sandboxes/{sandbox_id}").json()


def check_runs_as_before(cluster, node, sandbox_id, before):
    assert cluster.nodes_running(sandbox_id) == [node]
    after = info_of(node, sandbox_id)
    assert after["pausedRetentionSeconds"] == before["pausedRetentionSeconds"]
    shift = datetime.fromisoformat(after["endAt"]) - datetime.fromisoformat(before["endAt"])
    assert 0 <= shift.total_seconds() < 120
    assert output(node.connect(sandbox_id), "cat /dev/shm/word") == "remembered"


def is_control(request):
    return b" /sandboxes/" in request[:20]


def lose_nothing(relay):
    pass


def lose_all_but_the_first_request(relay):
    count = itertools.count()
    relay.loses_request = lambda request: is_control(request) and next(count) > 0


def lose_the_first_answer(relay):
    count = itertools.count()
    relay.loses_answer = lambda request: is_control(request) and next(count) == 0


def lose_every_answer(relay):
    relay.loses_answer = is_control


LOSSES = lose_nothing, lose_all_but_the_first_request, lose_the_first_answer, lose_every_answer


def test_a_sandbox_that_has_arrived_is_reported_as_moved_whatever_message_is_lost(fake_cluster):
    source = fake_cluster.add_node()
    # With no retention at all, it would be deleted on its way if that counted as a pause.
    sandbox_id = create(source, retention=0, timeout=600).sandbox_id
    before = info_of(source, sandbox_id)
    for lose in LOSSES:
        target = fake_cluster.add_node()
        lose(target.relay)
        moved = [{"sandboxID": sandbox_id, "nodeID": target.node()["id"]}]
        assert drain(source) == {"moved": moved, "stuck": []}, lose.__name__
        check_runs_as_before(fake_cluster, target, sandbox_id, before)
        before = info_of(target, sandbox_id)
        source = target


@pytest.mark.parametrize("failure", ["publishing", "request", "restore"])
def test_a_sandbox_that_does_not_arrive_runs_on_where_it_was(fake_cluster, failure):
    source, target = fake_cluster.add_node(), fake_cluster.add_node()
    sandbox_id = create(source, timeout=600).sandbox_id
    before = info_of(source, sandbox_id)
    if failure == "request":
        target.relay.loses_request = is_control
    where, error = {
        "publishing": ("repository.upload.layers", RepositoryUnreachable("injected")),
        "request": ("nowhere", None),
        "restore": ("vmm.load", VmmError("injected")),
    }[failure]
    with failing(where, error):
        outcome = drain(source)
    assert (outcome["moved"], [each["sandboxID"] for each in outcome["stuck"]]) == (
        [],
        [sandbox_id],
    )
    check_runs_as_before(fake_cluster, source, sandbox_id, before)


def test_a_sandbox_that_is_paused_during_a_drains_grace_stays_paused(fake_cluster):
    source, target = fake_cluster.add_node(), fake_cluster.add_node()
    sandbox = create(source)
    sandbox.commands.run("sleep 900", background=True, timeout=0)
    with ThreadPoolExecutor() as threads:
        draining = threads.submit(drain, source, grace=300)
        eventually(lambda: sandbox.sandbox_id in source.open_node.cluster.outbox.moving)
        sandbox.pause()
    assert fake_cluster.nodes_running(sandbox.sandbox_id) == []
    assert draining.result() == {"moved": [], "stuck": []}
    found = info_of(target, sandbox.sandbox_id)
    assert (found["state"], found["pausedRetentionSeconds"]) == ("paused", 77)


def fork_once(node, parent):
    path = f"/sandboxes/{parent.sandbox_id}/fork"
    (result,) = node.request("POST", path, json={"count": 1, "timeout": 600}).json()
    return result


def test_a_fork_that_runs_on_another_node_is_a_success_whatever_message_is_lost(fake_cluster):
    source = fake_cluster.add_node(AENV_CLUSTER_MAX_SANDBOXES=1)
    target = fake_cluster.add_node()
    parent = create(source, retention=0, timeout=600)
    before = source.info(parent)
    for lose in LOSSES:
        target.relay.loses_request = target.relay.loses_answer = lambda _: False
        lose(target.relay)
        result = fork_once(source, parent)
        assert "error" not in result, lose.__name__
        check_runs_as_before(fake_cluster, target, result["sandbox"]["sandboxID"], before)


def test_a_fork_that_another_node_cannot_start_is_left_nowhere(fake_cluster):
    source = fake_cluster.add_node(AENV_CLUSTER_MAX_SANDBOXES=1)
    target = fake_cluster.add_node()
    parent = create(source)
    with failing("vmm.load", VmmError("injected")):
        assert "injected" in fork_once(source, parent)["error"]["message"]
    assert fake_cluster.query("select id from placements") == [(parent.sandbox_id,)]
    assert (source.sandbox_ids(), target.listed("/v2/sandboxes?state=running", "state")) == (
        [parent.sandbox_id],
        [],
    )
