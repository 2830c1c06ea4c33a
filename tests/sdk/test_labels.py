"""Metadata outlasts a sandbox, selects wherever things are listed or deleted, and things expire."""

import json

import pytest
from e2b import InvalidArgumentException
from harness.waiting import eventually

from agentenv import sdk

ODD = {'a "b".c%é': "x&y=Z"}


def test_snapshots_and_ended_sandboxes_are_found_by_their_labels(own_fake):
    server = own_fake()
    sandbox, other = server.create(metadata={"run": "one", **ODD}), server.create()
    first = sdk.snapshot(sandbox, name="best", metadata={"score": "0"})
    second, foreign = sandbox.create_snapshot().snapshot_id, other.create_snapshot().snapshot_id
    sdk.label(sandbox, "best", {"score": "1"})
    server.client("snapshot", "label", second, "-m", "score=0")
    sandbox.kill()
    other.kill()
    server.restart()

    def found(metadata):
        return [each.snapshot_id for each in sdk.list_snapshots(metadata, **server.options)]

    def listed(field, *arguments):
        return [item[field] for item in json.loads(server.client(*arguments))]

    assert found(ODD) == [second, first.snapshot_id]
    assert (found({"run": "one", "score": "1"}), found({"run": "ONE"})) == ([first.snapshot_id], [])
    assert listed("sandboxID", "ls", "--ended", "-m", "run=one") == [sandbox.sandbox_id]
    for command in (["snapshot", "ls"], ["tree"]):
        assert listed("snapshotID", *command, "-m", "score=0") == [second]
    server.client("snapshot", "rm", "-m", "score=0")
    assert found({}) == [foreign, first.snapshot_id]
    assert "Would delete" in server.client("clean", "-m", "run=one", "--dry-run")
    assert sdk.clean({"run": "one"}, **server.options) == [("snapshot", first.snapshot_id)]
    with pytest.raises(InvalidArgumentException, match="everything would be deleted"):
        sdk.clean({}, **server.options)
    assert found({}) == [foreign]


def test_labels_go_with_a_snapshot_to_another_node(own_fake, tmp_path):
    first, second = (own_fake(AENV_SNAPSHOT_STORE=tmp_path / "store") for _ in range(2))
    path = f"/snapshots/{sdk.snapshot(first.create(metadata=ODD)).snapshot_id}"
    first.published(path)
    assert second.request("GET", path).json()["metadata"] == ODD


def test_snapshots_and_paused_sandboxes_expire_when_they_are_told_to(fake):
    sandboxes = first, second, kept = [fake.create() for _ in range(3)]
    sdk.snapshot(kept, expires_in=1)
    fake.client("snapshot", "create", kept.sandbox_id, "--expires-in", "1s")
    fake.client("expire", kept.create_snapshot().snapshot_id, "1")
    spared = sdk.snapshot(kept, expires_in=900)
    sdk.expire(kept, None, spared)
    sdk.pause(first, expires_in=1)
    fake.client("pause", kept.sandbox_id, "--expires-in", "2h")
    assert fake.info(kept)["pausedRetentionSeconds"] == 7200
    fake.client("expire", kept.sandbox_id[:8], "never")
    second.pause()
    sdk.expire(second, 1)
    eventually(lambda: [bool(sdk.ending(each)) for each in sandboxes] == [True, True, False])
    eventually(lambda: fake.listed("/snapshots", "expiresAt") == [None])
    assert fake.info(kept)["expiresAt"] is None
