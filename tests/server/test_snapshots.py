"""What a snapshot's handle and its name stand for, and what a sandbox made from it inherits."""

import contextlib

import pytest
from e2b import Sandbox, SandboxException, Template
from fakes import failing
from harness.fake_cluster import FakeCluster
from harness.guest import fork, output

from agentenv import sdk
from agentenv.errors import StorageFull


def two_of_one_name(first, second):
    first.files.write("f", "first")
    earlier = first.create_snapshot(name="start")
    second.files.write("f", "second")
    return earlier.snapshot_id, second.create_snapshot(name="start").snapshot_id


def listed(server, query=""):
    return {s["snapshotID"]: s["names"] for s in server.request("GET", f"/snapshots{query}").json()}


def test_a_handle_keeps_its_state_while_the_name_moves_on(fake, fake_sandbox):
    first, second = two_of_one_name(fake_sandbox, fake_sandbox)
    for reference, text in ((first, "first"), (second, "second"), ("start", "second")):
        sdk.rewind(fake_sandbox, reference)
        assert fake_sandbox.files.read("f") == fake.create(reference).files.read("f") == text
    assert listed(fake) == listed(fake, "?name=start") == {first: [], second: ["start:default"]}
    assert listed(fake, "?name=start:default") == {second: ["start:default"]}
    tree = [(each.snapshot_id, each.parent_id, each.names) for each in sdk.tree(fake_sandbox)]
    assert tree == [(first, None, ()), (second, first, ("start:default",))]
    assert fake.request("GET", "/snapshots/start").json()["snapshotID"] == second


@pytest.mark.parametrize("way", ["handle", "name", "prune"])
def test_a_snapshot_is_deleted_whole_and_leaves_the_earlier_one(fake, fake_sandbox, way):
    first, second = two_of_one_name(fake_sandbox, fake_sandbox)
    if way == "prune":
        assert sdk.prune(fake_sandbox, "start") == [second]
    else:
        assert Sandbox.delete_snapshot(
            second if way == "handle" else "start:default", **fake.options
        )
    assert listed(fake) == {first: []}
    for reference in (second, "start"):
        with pytest.raises(SandboxException, match="not found"):
            fake.create(reference)


def test_no_request_can_move_a_handle(fake, fake_sandbox):
    named = fake_sandbox.create_snapshot(name="start").snapshot_id
    unnamed = fake_sandbox.create_snapshot().snapshot_id
    for handle in (named, unnamed):
        with pytest.raises(SandboxException, match="never moves"):
            fake_sandbox.create_snapshot(name=handle)
    fake_sandbox.create_snapshot(name="start")
    retag = {"target": "start", "tags": [named.partition(":")[2]]}
    assert "never moves" in fake.request("POST", "/templates/tags", json=retag).text


def test_a_handle_holds_when_another_node_takes_its_name(tmp_path):
    with contextlib.closing(FakeCluster(tmp_path)) as cluster:
        one, other, gateway = cluster.add_node(), cluster.add_node(), cluster.add_gateway()
        first, second = two_of_one_name(one.create(envs={"A": "inherited"}), other.create())
        assert listed(gateway) == {first: [], second: ["start:default"]}
        one.published(f"/snapshots/{first}")
        assert output(other.create(first), "cat f; echo $A") == "firstinherited"
        assert Sandbox.delete_snapshot(first, **other.options)
        assert listed(gateway) == {second: ["start:default"]}
        with pytest.raises(SandboxException, match="not found"):
            one.create(first)


def settings_of(server, sandbox):
    info = server.info(sandbox)
    network = info["network"]
    shown = output(sandbox, "echo $A $B")
    return info["allowInternetAccess"], network["allowOut"], network["allowPublicTraffic"], shown


def test_a_sandbox_inherits_its_snapshots_policy_and_variables_unless_it_has_its_own(fake):
    network = {"allow_out": ["1.2.3.4"], "deny_out": ["0.0.0.0/0"], "allow_public_traffic": False}
    parent = fake.create(allow_internet_access=False, network=network, envs={"A": "a", "B": "b"})
    start = parent.create_snapshot().snapshot_id
    inherited = False, ["1.2.3.4"], False, "a b"
    assert settings_of(fake, child := fake.create(start)) == inherited
    assert not fake.vm_of(child).slot.policy.internet
    own = fake.create(start, allow_internet_access=True, envs={"B": "own"})
    assert settings_of(fake, own) == (True, [], False, "a own")
    # SDKs up to 2.45 send this without being told to.
    for body in ({"allow_internet_access": True}, {"memory": False}):
        made = fake.request("POST", "/sandboxes", json={"templateID": start, "timeout": 900} | body)
        assert settings_of(fake, fake.connect(made.json()["sandboxID"])) == inherited
    fake.build(Template().from_template(start), "built")
    assert settings_of(fake, fake.create("built")) == (True, [], True, "")


def test_a_snapshot_has_the_policy_that_its_sandbox_got_while_paused(fake, fake_sandbox):
    fake_sandbox.pause()
    path = f"/sandboxes/{fake_sandbox.sandbox_id}/network"
    fake.request("PUT", path, json={"allow_internet_access": False}).raise_for_status()
    child = fake.create(fake_sandbox.create_snapshot().snapshot_id)
    assert not fake.info(child)["allowInternetAccess"]


@pytest.mark.parametrize("operation", ["pause", "snapshots"])
def test_what_is_acknowledged_is_durable_unless_the_request_asks_for_less(
    fake, fake_sandbox, operation
):
    hurried = fake.create()

    def status(sandbox, query=""):
        path = f"/sandboxes/{sandbox.sandbox_id}/{operation}{query}"
        return fake.request("POST", path).status_code

    with failing("catalog.sync", StorageFull("injected"), times=None):
        assert status(fake_sandbox) == 507
        assert status(hurried, "?wait=usable") < 300
        assert len(fork(fake.create(), 2)) == 2


def test_a_clusters_snapshot_outlives_its_node_from_the_moment_of_its_answer(tmp_path):
    with contextlib.closing(FakeCluster(tmp_path)) as cluster:
        doomed = cluster.add_node(AENV_SNAPSHOT_PUBLISH_DELAY_SECS=900)
        survivor, sandbox = cluster.add_node(), doomed.create()
        sandbox.files.write("f", "kept")
        handle = sandbox.create_snapshot(name="start").snapshot_id
        doomed.vanish()
        assert survivor.create(handle).files.read("f") == "kept"
