"""Nodes that have nothing in common but a repository."""

import hashlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import NotFoundException, SandboxException, Template
from harness.guest import REREAD, Keeper, fork, output
from harness.server import Server
from harness.waiting import eventually


@pytest.fixture
def posix_node(own_server, tmp_path):
    return lambda **more: own_server(AENV_SNAPSHOT_STORE=tmp_path / "store", **more)


def layer_keys(result):
    assert result.returncode == 0, result.stderr
    return {key for key in result.stdout.split() if key.startswith("layers/")}


def test_a_program_goes_on_at_an_empty_node_after_its_own_has_been_deleted(s3_node, faults):
    first = s3_node()
    sandbox = first.create()
    Keeper.start(sandbox, 4)
    output(sandbox, "head -c 40M /dev/urandom >unread; echo kept >file; sync")
    held = output(sandbox, "head -c 32M /dev/urandom | tee /dev/shm/held | md5sum").split()[0]
    expected = Keeper.checksum(sandbox, after_changing_every=5000)
    snapshot = sandbox.create_snapshot().snapshot_id
    first.published(f"/snapshots/{snapshot}")
    first.published(f"/snapshots/{sandbox.create_snapshot(name='again').snapshot_id}")
    assert len(faults.uploads()) == len(set(faults.uploads())) > 4
    first.vanish()

    second = s3_node()
    assert set(second.listed("/repository/templates", "reference")) == {snapshot, "again:default"}
    page = second.request("GET", "/repository/templates?limit=1")
    rest = second.request(
        "GET", "/repository/templates", params={"nextToken": page.headers["x-next-token"]}
    )
    assert len(page.json()) == len(rest.json()) == 1

    def restore():
        sandbox = second.create(snapshot)
        # Before any command, so that it is in the trace however slow the host is.
        assert hashlib.md5(sandbox.files.read("/dev/shm/held", "bytes")).hexdigest() == held
        assert Keeper.checksum(sandbox) == expected
        return sandbox

    restored = restore()
    assert output(restored, f"{REREAD}; cat file") == "kept"
    stored = second.query("select sum(stored_bytes) from layers where digest is not null")[0][0]
    assert 32 << 20 < second.node()["cache"]["fetchedBytes"]["repository"] < stored / 2

    eventually(
        lambda: any("/traces/" in path for method, path, *_ in faults.requests if method == "PUT")
    )
    restored.kill()
    # The first use of a trace fetches the rest of each unit that was read in part.
    restore().kill()
    second.restart()
    faults.served.clear()
    restore()
    assert sum(faults.served) < 4 << 20

    faults.served.clear()
    third = s3_node()
    third.create(snapshot, timeout=900)
    eventually(lambda: sum(size for size in faults.served if size > 1 << 20) > 24 << 20)


@pytest.mark.slow
def test_a_paused_sandbox_resumes_on_any_node_and_on_only_one(posix_node):
    nodes = [posix_node(AENV_SNAPSHOT_WAIT_FOR="published") for _ in range(2)]
    sandbox = nodes[0].create(metadata={"task": "7"}, envs={"A": "b"})
    sandbox_id, path = sandbox.sandbox_id, f"/sandboxes/{sandbox.sandbox_id}"
    Keeper.start(sandbox, 4)
    for here, there in (nodes, nodes[::-1]):
        expected = Keeper.checksum(sandbox, after_changing_every=4099)
        sandbox.pause()
        assert there.listed("/repository/sandboxes", "metadata") == [{"task": "7"}]
        sandbox = there.connect(sandbox_id)
        assert (Keeper.checksum(sandbox), output(sandbox, "echo $A")) == (expected, "b")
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
    assert Keeper.checksum(sandbox) == expected
    sandbox.kill()
    eventually(lambda: not other.query("select * from offers"))
    assert "ended on another node" in winner.start().request("GET", path).text


@pytest.mark.slow
def test_names_follow_other_nodes_and_a_collection_spares_what_is_in_use(posix_node):
    first, second = (posix_node(AENV_SNAPSHOT_WAIT_FOR="published") for _ in range(2))
    first.build(Template().from_template("base").run_cmd("echo built >/tmp/v"), "task")
    assert Template.exists("task", api_url=second.url, api_key=second.key)
    parent = second.create("task")
    assert output(parent, "cat /tmp/v") == "built"
    with pytest.raises(SandboxException, match="tag does not exist"):
        second.create("task:v2")
    for word in ("one", "two"):
        output(parent, f"echo {word} >/tmp/v; head -c 4M /dev/urandom >{word}; sync")
        parent.create_snapshot(name="state")
        user = first.create("state")
        assert output(user, "cat /tmp/v") == word
    sums = output(parent, "md5sum one two")
    brief = second.request("POST", f"/sandboxes/{parent.sandbox_id}/snapshots", json={}).json()
    expiry = f"/snapshots/{brief['snapshotID']}/expiry"
    assert first.request("PUT", expiry, json={"expiresInSeconds": 2}).status_code == 204
    first.published(f"/snapshots/{brief['snapshotID']}")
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
    assert output(fork(user)[0], f"{REREAD}; md5sum one two") == sums
    first.clear()
    assert eventually(lambda: layer_keys(first.aenv("gc")))


@pytest.mark.slow
def test_a_command_that_has_used_the_bucket_exits_cleanly_on_a_busy_host(s3_node):
    node = s3_node()
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: node.aenv("gc", "--dry-run"), range(16))
    assert [result.returncode for result in results] == [0] * 16


@pytest.mark.slow
def test_a_node_collects_by_itself_what_has_expired(own_server):
    settings = {"EXPIRY_SECS": 10, "GC_INTERVAL_SECS": 1, "PUBLISH_DELAY_SECS": 0}
    node = own_server(**{f"AENV_SNAPSHOT_{name}": value for name, value in settings.items()})
    kept, doomed = node.create(), node.create()
    body = {"name": "kept", "expiresInSeconds": None}
    node.request("POST", f"/sandboxes/{kept.sandbox_id}/snapshots", json=body).raise_for_status()
    node.published("/snapshots/kept")
    layers = node.home / "snapshot-store/repository/layers"
    before = set(layers.iterdir())
    node.published(f"/snapshots/{doomed.create_snapshot().snapshot_id}")
    assert set(layers.iterdir()) > before
    doomed.kill()
    eventually(lambda: set(layers.iterdir()) == before)
    assert (
        node.snapshot_ids() == node.listed("/repository/templates", "reference") == ["kept:default"]
    )


@pytest.mark.slow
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


@pytest.mark.slow
def test_damage_is_found_by_verify_and_loses_only_the_sandbox_that_reads_it(posix_node, tmp_path):
    first = posix_node()
    sandbox = first.create()
    output(sandbox, f"head -c 8M /dev/urandom >file; {REREAD}")
    marker = bytes(sandbox.files.read("file", format="bytes")[5 << 20 :][100:150])
    output(sandbox, REREAD)
    sandbox.create_snapshot(name="hurt")
    first.published("/snapshots/hurt")
    for path in (tmp_path / "store/repository/layers").iterdir():
        if marker in (content := path.read_bytes()) and 8 << 20 < len(content) < 10 << 20:
            path.write_bytes(content.replace(marker, marker[::-1]))
    checked = first.aenv("verify")
    assert (checked.returncode, "is wrong; needed by hurt:default" in checked.stdout) == (1, True)

    second = posix_node()
    reader, neighbour = second.create("hurt"), second.create("hurt")
    with pytest.raises(SandboxException, match=r"lost: .*is damaged: the hash of chunk"):
        reader.commands.run("md5sum file")
    assert output(neighbour, "head -c 1M file | wc -c") == str(1 << 20)

    assert second.stop() == 0
    elsewhere = Server(second.home, **second.variables | {"AENV_SNAPSHOT_STORE": tmp_path / "new"})
    refused = elsewhere.aenv("serve")
    assert (refused.returncode, "is not the repository that" in refused.stderr) == (1, True)
    first.stop()
    first.variables["AENV_SNAPSHOT_STORE"] = tmp_path / "new"
    first.start().published("/snapshots/hurt")
    assert first.aenv("verify").returncode == 0
