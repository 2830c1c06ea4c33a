"""Publishing, resuming elsewhere and collecting, on nodes with fake VMs."""

import os
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import NotFoundException, SandboxException, Template
from harness.guest import fork, output
from harness.waiting import eventually


@pytest.fixture
def posix_node(own_fake, tmp_path):
    return lambda **more: own_fake(AENV_SNAPSHOT_STORE=tmp_path / "store", **more)


@pytest.fixture
def s3_node(faults, own_fake):
    yield lambda **more: own_fake(**faults.variables | more)
    faults.heal()


def layer_keys(result):
    assert result.returncode == 0, result.stderr
    return {key for key in result.stdout.split() if key.startswith("layers/")}


def test_a_paused_sandbox_resumes_on_any_node_and_on_only_one(posix_node):
    nodes = [posix_node(AENV_SNAPSHOT_WAIT_FOR="published") for _ in range(2)]
    sandbox = nodes[0].create(metadata={"task": "7"}, envs={"A": "b"})
    sandbox_id, path = sandbox.sandbox_id, f"/sandboxes/{sandbox.sandbox_id}"
    for here, there in (nodes, nodes[::-1]):
        expected = secrets.token_hex()
        sandbox.files.write("/dev/shm/held", expected)
        sandbox.pause()
        assert there.listed("/repository/sandboxes", "metadata") == [{"task": "7"}]
        sandbox = there.connect(sandbox_id)
        assert (sandbox.files.read("/dev/shm/held"), output(sandbox, "echo $A")) == (expected, "b")
        with pytest.raises(NotFoundException):
            here.connect(sandbox_id)
        assert "has taken it" in here.request("DELETE", path).text
        assert here.sandbox_ids() == []

    def resume(node):
        return node.request("POST", f"{path}/connect", json={"timeout": 900}).status_code

    for _ in range(4):
        sandbox.pause()
        assert [node.request("GET", path).json()["state"] for node in nodes] == ["paused"] * 2
        with ThreadPoolExecutor() as threads:
            statuses = list(threads.map(resume, nodes))
        assert sorted(statuses) == [201, 404]
        sandbox = (winner := nodes[statuses.index(201)]).connect(sandbox_id)

    assert winner.stop() == 0
    other = nodes[statuses.index(404)]
    sandbox = other.connect(sandbox_id)
    assert sandbox.files.read("/dev/shm/held") == expected
    sandbox.kill()
    eventually(lambda: not other.query("select * from offers"))
    assert "ended on another node" in winner.start().request("GET", path).text


# Its runs of `aenv gc` take too long for the quick tests.
@pytest.mark.root
def test_names_follow_other_nodes_and_a_collection_spares_what_is_in_use(posix_node):
    first, second = (posix_node(AENV_SNAPSHOT_WAIT_FOR="published") for _ in range(2))
    first.build(Template().from_template("base").run_cmd("echo built >/tmp/v"), "task")
    assert Template.exists("task", api_url=second.url, api_key=second.key)
    parent = second.create("task")
    assert output(parent, "cat /tmp/v") == "built"
    with pytest.raises(SandboxException, match="tag does not exist"):
        second.create("task:v2")
    contents = {}
    for word in ("one", "two"):
        contents[word] = os.urandom(1 << 20)
        parent.files.write(word, contents[word])
        output(parent, f"echo {word} >/tmp/v; sync")
        parent.create_snapshot(name="state")
        user = first.create("state")
        assert output(user, "cat /tmp/v") == word
    brief = second.request("POST", f"/sandboxes/{parent.sandbox_id}/snapshots", json={}).json()
    expiry = f"/snapshots/{brief['snapshotID']}/expiry"
    assert first.request("PUT", expiry, json={"expiresInSeconds": 1}).status_code == 204
    eventually(
        lambda: second.request("GET", f"/snapshots/{brief['snapshotID']}").status_code == 404
    )

    second.clear()
    eventually(lambda: not first.listed("/repository/templates", "reference"))
    with pytest.raises(SandboxException, match="not found"):
        first.create("state")
    eventually(lambda: not second.query("select * from pins"))
    planned = layer_keys(first.aenv("gc", "--dry-run"))
    assert planned == layer_keys(first.aenv("gc", "--dry-run")) == layer_keys(first.aenv("gc"))
    assert planned
    (child,) = fork(user)
    assert {word: child.files.read(word, "bytes") for word in contents} == contents
    first.clear()
    assert eventually(lambda: layer_keys(first.aenv("gc")))


def test_a_node_collects_by_itself_what_has_expired(own_fake):
    settings = {"EXPIRY_SECS": 900, "GC_INTERVAL_SECS": 1, "PUBLISH_DELAY_SECS": 0}
    node = own_fake(**{f"AENV_SNAPSHOT_{name}": value for name, value in settings.items()})
    kept, doomed = node.create(), node.create()
    body = {"name": "kept", "expiresInSeconds": None}
    node.request("POST", f"/sandboxes/{kept.sandbox_id}/snapshots", json=body).raise_for_status()
    node.published("/snapshots/kept")
    layers = node.home / "snapshot-store/repository/layers"
    before = set(layers.iterdir())
    output(doomed, "echo doomed >f; sync")
    path = f"/snapshots/{doomed.create_snapshot().snapshot_id}"
    node.published(path)
    assert set(layers.iterdir()) > before
    assert node.request("GET", path).json()["expiresAt"]
    node.request("PUT", f"{path}/expiry", json={"expiresInSeconds": 1}).raise_for_status()
    doomed.kill()
    eventually(lambda: set(layers.iterdir()) == before)
    (handle,) = node.snapshot_ids()
    assert sorted(node.listed("/repository/templates", "reference")) == sorted(
        [handle, "kept:default"]
    )


def test_publishing_resumes_after_a_crash_and_commits_last(s3_node, faults):
    node = s3_node(AENV_SNAPSHOT_PUBLISH_DELAY_SECS=0)
    faults.held = "/layers/"
    sandbox = node.create()
    node.durable(snapshot := sandbox.create_snapshot().snapshot_id)
    sandbox.pause()
    eventually(lambda: any("/layers/" in path for _, path, *_ in faults.requests))
    assert not node.request("GET", f"/snapshots/{snapshot}").json()["published"]
    assert not node.listed("/repository/templates", "reference")
    node.stop(signal.SIGKILL)
    faults.heal()
    node.start()
    assert eventually(lambda: node.listed("/repository/templates", "reference")) == [snapshot]
    assert eventually(lambda: node.listed("/repository/sandboxes", "sandboxID"))
    checked = node.aenv("verify")
    assert (checked.returncode, "2 manifests" in checked.stderr) == (0, True)


def test_a_sandbox_that_is_killed_while_it_is_published_leaves_the_node_at_once(s3_node, faults):
    node = s3_node(AENV_SNAPSHOT_PUBLISH_DELAY_SECS=0)
    faults.held = "/layers/"
    node.create().pause()
    eventually(lambda: any("/layers/" in path for _, path, *_ in faults.requests))
    node.clear()
    faults.heal()
    (later := node.create()).pause()
    node.published(f"/sandboxes/{later.sandbox_id}")
    assert node.listed("/repository/sandboxes", "sandboxID") == [later.sandbox_id]
    assert "waits" not in node.log.read_text()
