import signal

import pytest
from e2b import NotFoundException, SandboxException
from harness.guest import REREAD, Keeper, fork, output
from harness.waiting import eventually

from agentenv import sdk


def parents(sandbox):
    return {each.snapshot_id: each.parent_id for each in sdk.tree(sandbox)}


def snapshot(sandbox, **arguments):
    return sandbox.create_snapshot(**arguments).snapshot_id


def test_a_sandbox_goes_back_and_forth_from_every_state_under_one_handle(server, sandbox):
    def change(number):
        output(sandbox, f"echo {number} >f")
        return str(number), Keeper.checksum(sandbox, after_changing_every=4099 + number)

    def state():
        return output(sandbox, f"{REREAD}; cat f"), Keeper.checksum(sandbox)

    Keeper.start(sandbox, 8)
    first, early = change(1), snapshot(sandbox)
    second, late = change(2), snapshot(sandbox)
    deadline = server.info(sandbox)["endAt"]
    command = sandbox.commands.run("sleep 900", background=True, timeout=0)
    sdk.rewind(sandbox, early)
    with pytest.raises(SandboxException, match="was rewound"):
        command.wait()
    assert (state(), server.info(sandbox)["endAt"]) == (first, deadline)
    assert output(sandbox, "echo $E2B_SANDBOX_ID; pgrep sleep; true") == sandbox.sandbox_id

    with pytest.raises(NotFoundException, match="nothing"):
        sdk.rewind(sandbox, "nothing")
    assert state() == first
    change(3)
    sandbox.pause()
    sdk.rewind(sandbox, late, timeout=800)
    assert state() == second
    server.hibernate(sandbox)
    sdk.rewind(sandbox, early)
    assert state() == first
    sdk.rewind(sandbox, "base")
    assert output(sandbox, "ls") == ""
    assert server.sandbox_ids() == [sandbox.sandbox_id]
    assert server.request("GET", f"/sandboxes/{sandbox.sandbox_id}/logs").text.count("rewound") == 8


@pytest.mark.slow
def test_a_rewind_over_a_later_snapshots_memory_is_exact_and_outlasts_the_server(own_server):
    server = own_server()
    parent = server.create()
    Keeper.start(parent, 8)
    expected, early = Keeper.checksum(parent), snapshot(parent)
    Keeper.checksum(parent, after_changing_every=4099)
    sandbox = server.create(snapshot(parent))
    parent.kill()
    sdk.rewind(sandbox, early)
    server.restart(signal.SIGKILL)
    assert Keeper.checksum(sandbox) == expected
    assert parents(sandbox)[early] is None


def test_the_tree_follows_forks_and_rewinds_and_closes_over_what_is_deleted(fake, fake_sandbox):
    server, sandbox = fake, fake_sandbox
    ((before,),) = server.query("select count(*) from snapshots")
    root = snapshot(sandbox, name="root")
    (child,) = fork(sandbox)
    left = snapshot(child)
    child.pause()
    below, twin = snapshot(child), snapshot(child)
    sdk.rewind(sandbox, left)
    beside = snapshot(sandbox)
    stranger = server.create()
    alone = snapshot(stranger)
    stranger.kill()
    expected = {root: None, left: root, below: left, twin: below, beside: left}
    assert parents(sandbox) == parents(child) == expected
    assert parents(stranger) == {alone: None}
    members = {each.snapshot_id: each for each in sdk.tree(sandbox)}
    assert list(members) == list(expected)
    assert members[root].names == ("root:default",)
    assert members[left].sandbox_id == child.sandbox_id
    assert members[twin].template_id == server.info(sandbox)["templateID"]
    standing = {key: each.sandboxes for key, each in members.items() if each.sandboxes}
    assert standing == {below: (child.sandbox_id,), beside: (sandbox.sandbox_id,)}
    assert server.listed("/snapshot-tree", "snapshotID") == [*expected, alone]
    assert server.listed(f"/snapshot-tree?of={twin}", "snapshotID") == list(expected)

    server.request("DELETE", f"/templates/{left}").raise_for_status()
    closed = {root: None, below: root, twin: below, beside: root}
    assert parents(sandbox) == closed
    trial = {"snapshotID": root, "dryRun": True}
    assert server.request("POST", "/snapshot-tree/prune", json=trial).json()["deleted"] == [*closed]
    with pytest.raises(NotFoundException):
        sdk.prune(sandbox, root, keep=["mistyped"])
    assert sdk.prune(sandbox, root, keep=[below]) == [twin, beside]
    # Also once nothing holds the snapshots that lay between.
    child.kill()
    sandbox.kill()
    eventually(lambda: server.query("select count(*) from snapshots") == [(before + 3,)])
    assert parents(sandbox) == {root: None, below: root}


def test_a_diff_has_what_differs_even_if_it_was_never_synced(server, sandbox):
    output(
        sandbox,
        "mkdir -p d/gone; echo 1 | tee d/gone/f same touched mode kind twin >edited;"
        " sudo true; ln -s same link; head -c 9M /dev/urandom | tee large >unchanged",
    )
    before = snapshot(sandbox)
    output(
        sandbox,
        "rm -r d/gone kind; mkdir kind; touch touched; chmod 600 mode; ln -sf mode link;"
        " cp twin copy; mv copy twin; echo 22 >$'new\\xff\\e'; cp -p large times;"
        " echo 2 | dd of=edited conv=notrunc; echo 8 bytes | dd of=large seek=9999 conv=notrunc;"
        " touch -r times large; rm times; sudo touch /etc/added",
    )
    after = snapshot(sandbox)
    found = sdk.diff(sandbox, before, after, "/home/user/")
    assert [(c.path.removeprefix("/home/user/"), c.change, c.type, c.size) for c in found] == [
        ("d/gone", "removed", "directory", 0),
        ("d/gone/f", "removed", "file", 2),
        ("edited", "modified", "file", 2),
        ("kind", "modified", "directory", 0),
        ("large", "modified", "file", 9 << 20),
        ("link", "modified", "symlink", 4),
        ("mode", "modified", "file", 2),
        ("new\\xff\x1b", "added", "file", 3),
    ]
    whole = {each.path: each.change for each in sdk.diff(sandbox, after, before)}
    assert (whole["/etc/added"], whole["/home/user/d/gone/f"]) == ("removed", "added")
    assert not [path for path in whole if path.startswith("/usr")]
    with pytest.raises(SandboxException, match="neither side has '/absent'"):
        sdk.diff(sandbox, before, after, "/absent")
