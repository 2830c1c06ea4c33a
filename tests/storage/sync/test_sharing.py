"""Nodes that have nothing in common but a repository."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import SandboxException
from harness.guest import REREAD, Keeper, output
from harness.server import Server
from harness.waiting import eventually


@pytest.fixture
def posix_node(own_server, tmp_path):
    return lambda **more: own_server(AENV_SNAPSHOT_STORE=tmp_path / "store", **more)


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
    handle = second.request("GET", "/snapshots/again").json()["snapshotID"]
    published = set(second.listed("/repository/templates", "reference"))
    assert published == {snapshot, handle, "again:default"}
    page = second.request("GET", "/repository/templates?limit=1")
    rest = second.request(
        "GET", "/repository/templates", params={"nextToken": page.headers["x-next-token"]}
    )
    assert len(page.json()) == 1
    assert sorted(each["reference"] for each in page.json() + rest.json()) == sorted(published)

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
def test_a_command_that_has_used_the_bucket_exits_cleanly_on_a_busy_host(s3_node):
    node = s3_node()
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: node.aenv("gc", "--dry-run"), range(16))
    assert [result.returncode for result in results] == [0] * 16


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
    assert (checked.returncode, "is wrong; needed by hurt:" in checked.stdout) == (1, True)
    assert "hurt:default" in checked.stdout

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
