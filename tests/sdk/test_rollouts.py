import asyncio

import pytest
from e2b import AsyncSandbox, RateLimitException
from harness.guest import fork, output

from agentenv import sdk
from agentenv.sdk import aio


def test_a_group_is_gone_with_its_own_forks_however_its_block_ends(server, sandbox):
    output(sandbox, "echo task >f")

    def interrupted():
        with sdk.rollouts(sandbox, 2, timeout=900) as (first, second):
            assert output(first, "cat f; echo $E2B_SANDBOX_ID").split() == [
                "task",
                first.sandbox_id,
            ]
            with sdk.rollouts(first, 1):
                assert len(server.sandbox_ids()) == 4
            fork(first)
            second.pause()
            assert len(server.sandbox_ids()) == 4
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert server.sandbox_ids() == [sandbox.sandbox_id]


def test_a_group_that_cannot_be_whole_leaves_nothing(server):
    body = {"name": "small", "quotas": {"sandboxes": 2}}
    parent = server.create(api_key=server.request("POST", "/api-keys", json=body).json()["key"])
    with pytest.raises(RateLimitException, match="quota"), sdk.rollouts(parent, 2):
        pytest.fail("a group was short of a member")
    server.request("DELETE", "/api-keys/small")
    assert server.sandbox_ids() == [parent.sandbox_id]


async def test_the_async_functions_do_the_same_and_survive_being_cancelled(server):
    sandbox = await AsyncSandbox.create(timeout=900, **server.options)
    root = await sandbox.create_snapshot()
    await sandbox.files.write("f", "later")
    await aio.rewind(sandbox, root)
    assert not await sandbox.files.exists("f")
    assert await aio.diff(sandbox, root, root, "/home") == []
    (member,) = await aio.tree(sandbox)
    assert await aio.prune(sandbox, member) == [root.snapshot_id]

    async def work():
        async with aio.rollouts(sandbox, 3):
            await asyncio.sleep(900)

    ended = len(server.query("select * from endings"))
    task = asyncio.create_task(work())
    await asyncio.sleep(0.01)
    while not task.done():
        task.cancel()
        await asyncio.sleep(0.01)
    assert task.cancelled()
    assert len(server.query("select * from endings")) == ended + 3
    assert server.sandbox_ids() == [sandbox.sandbox_id]
    await sandbox.kill()
    assert (await aio.ending(sandbox)).reason == "killed"
