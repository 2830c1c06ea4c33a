import asyncio

import pytest
from e2b import AsyncSandbox, InvalidArgumentException, RateLimitException
from harness.guest import fork, output

from agentenv import sdk
from agentenv.sdk import aio


def test_a_group_is_gone_with_its_own_forks_however_its_block_ends(fake):
    sandbox = fake.create()
    output(sandbox, "echo task >f")

    def interrupted():
        with sdk.rollouts(sandbox, 2, timeout=900) as (first, second):
            assert output(first, "cat f; echo $E2B_SANDBOX_ID").split() == [
                "task",
                first.sandbox_id,
            ]
            with sdk.rollouts(first, 1):
                assert len(fake.sandbox_ids()) == 4
            fork(first)
            second.pause()
            assert len(fake.sandbox_ids()) == 4
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert fake.sandbox_ids() == [sandbox.sandbox_id]


def test_a_group_that_cannot_be_whole_leaves_nothing(fake):
    body = {"name": "small", "quotas": {"sandboxes": 2}}
    parent = fake.create(api_key=fake.request("POST", "/api-keys", json=body).json()["key"])
    with pytest.raises(RateLimitException, match="quota"), sdk.rollouts(parent, 2):
        pytest.fail("a group was short of a member")
    fake.request("DELETE", "/api-keys/small")
    assert fake.sandbox_ids() == [parent.sandbox_id]


async def test_the_async_functions_rewind_and_compare_a_real_guest(server):
    sandbox = await AsyncSandbox.create(timeout=900, **server.options)
    root = await sandbox.create_snapshot()
    await sandbox.files.write("f", "later")
    await aio.rewind(sandbox, root)
    assert not await sandbox.files.exists("f")
    assert await aio.diff(sandbox, root, root, "/home") == []


async def test_the_async_functions_do_the_same_and_survive_being_cancelled(fake):
    sandbox = await AsyncSandbox.create(timeout=900, **fake.options)
    root = await sandbox.create_snapshot()
    await sandbox.files.write("f", "later")
    await aio.rewind(sandbox, root)
    assert not await sandbox.files.exists("f")
    (member,) = await aio.tree(sandbox)
    assert await aio.prune(sandbox, member) == [root.snapshot_id]

    async def wait_in_a_group():
        async with aio.rollouts(sandbox, 3):
            await asyncio.sleep(900)

    ended = set(fake.listed("/endings", "sandboxID"))
    task = asyncio.create_task(wait_in_a_group())
    await asyncio.sleep(0.01)
    while not task.done():
        task.cancel()
        await asyncio.sleep(0.01)
    assert task.cancelled()
    assert len(set(fake.listed("/endings", "sandboxID")) - ended) == 3
    assert fake.sandbox_ids() == [sandbox.sandbox_id]
    await sandbox.kill()
    assert (await aio.ending(sandbox)).reason == "killed"


def test_forks_of_a_paused_parent_each_have_their_own_seed(fake):
    parent = fake.create(envs={"SEED": "parent", "KEPT": "yes"}, metadata={"task": "a"})
    parent.pause()
    seeds = [{"SEED": "0"}, {"SEED": "1"}]
    with sdk.rollouts(parent, 2, envs=seeds, metadata={"group": "g"}) as group:
        assert [output(member, "echo $SEED $KEPT") for member in group] == ["0 yes", "1 yes"]
        assert group[1].get_info().metadata.items() > {"task": "a", "group": "g"}.items()
    assert fake.info(parent)["state"] == "paused"
    with (
        pytest.raises(InvalidArgumentException, match="2 items"),
        sdk.rollouts(parent, 3, envs=seeds),
    ):
        pytest.fail("a fork had no seed")

    ids = fake.client("fork", parent.sandbox_id, "-n2", "-e", "SEED={n}", "-m", "n=#{n}").split()
    assert [output(fake.connect(each), "echo $SEED") for each in ids] == ["0", "1"]
    assert fake.client("ls", "-q", "-m", "n=#1").split() == ids[1:]
    parent.connect().pause(keep_memory=False)
    assert "without its memory" in fake.request("POST", f"/sandboxes/{parent.sandbox_id}/fork").text


async def test_a_kept_member_is_paused_and_outlives_the_groups_around_it(fake):
    parent = await AsyncSandbox.create(timeout=900, **fake.options)
    async with aio.rollouts(parent, 1) as (outer,), aio.rollouts(outer, 2) as group:
        await group[1].files.write("f", "evidence")
        group.keep(group[1], expires_in=900)
    assert set(fake.sandbox_ids()) == {parent.sandbox_id, group[1].sandbox_id}
    info = fake.info(group[1])
    assert (info["state"], info["pausedRetentionSeconds"]) == ("paused", 900)
    assert fake.connect(group[1].sandbox_id).files.read("f") == "evidence"
