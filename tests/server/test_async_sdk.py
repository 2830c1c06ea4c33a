import asyncio

import pytest
from e2b import AsyncSandbox, CommandExitException, SandboxState, TimeoutException


async def test_the_whole_life_of_a_sandbox(server):
    sandbox = await AsyncSandbox.create(timeout=600, metadata={"a": "b"}, **server.options)
    await sandbox.files.write("d/f", "parent")
    await sandbox.files.rename("d/f", "d/g")
    assert [each.name for each in await sandbox.files.list("d")] == ["g"]

    await sandbox.pause()
    (listed,) = await AsyncSandbox.list(**server.options).next_items()
    assert (listed.state, listed.metadata) == (SandboxState.PAUSED, {"a": "b"})
    sandbox = await AsyncSandbox.connect(sandbox.sandbox_id, timeout=600, **server.options)

    snapshot = await sandbox.create_snapshot()
    children = await sandbox.fork(count=2, timeout=600)
    children.append(await AsyncSandbox.create(snapshot.snapshot_id, **server.options))
    await sandbox.files.remove("d")
    assert await sandbox.kill()
    results = await asyncio.gather(*(child.commands.run("cat d/g") for child in children))
    assert [result.stdout for result in results] == ["parent"] * 3


async def test_commands_stream_take_input_and_end(server):
    sandbox = await AsyncSandbox.create(**server.options)
    seen = asyncio.Queue()
    cat = await sandbox.commands.run("cat", background=True, stdin=True, on_stdout=seen.put_nowait)
    await sandbox.commands.send_stdin(cat.pid, "€")
    assert await asyncio.wait_for(seen.get(), 60) == "€"
    await cat.kill()
    with pytest.raises(CommandExitException, match="-1"):
        await cat.wait()
    with pytest.raises(TimeoutException):
        await sandbox.commands.run("sleep 100", timeout=1)

    results = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(30)))
    assert [int(result.stdout) for result in results] == list(range(30))
