"""The fakes do what other tests rely on."""

import signal

import pytest
from e2b import CommandExitException, SandboxException
from harness.guest import fork, output
from harness.waiting import eventually

from agentenv.errors import VmmError
from fakes import failing


def test_the_guest_has_files(fake_sandbox):
    files = fake_sandbox.files
    files.write("a/b", "x" * 10_000)
    assert files.make_dir("c")
    assert not files.make_dir("c")
    files.rename("a", "c/a")
    assert [entry.path for entry in files.list("c", depth=2)] == [
        "/home/user/c/a",
        "/home/user/c/a/b",
    ]
    assert files.read("c/a/b") == "x" * 10_000
    files.remove("c")
    assert not files.exists("c/a/b")


def test_the_guest_runs_commands(fake_sandbox):
    assert output(fake_sandbox, "echo $A >f; sleep 0.01 && cat f", envs={"A": "b"}) == "b"
    with pytest.raises(CommandExitException) as failure:
        output(fake_sandbox, "false || echo no >&2; exit 3; echo never")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (3, "", "no\n")
    handle = fake_sandbox.commands.run("cat", background=True, stdin=True)
    handle.disconnect()
    fake_sandbox.pause()
    commands = fake_sandbox.connect().commands
    assert [command.pid for command in commands.list()] == [handle.pid]
    commands.send_stdin(handle.pid, "hello")
    assert next(iter(commands.connect(handle.pid)))[0] == "hello"
    assert commands.kill(handle.pid)
    assert not commands.list()


def test_a_boot_finds_only_what_was_flushed(fake, fake_sandbox):
    output(fake_sandbox, "echo 1 >flushed; echo 2 >/dev/shm/f; sync; echo 3 >cached")
    fake_sandbox.pause()
    path = f"/sandboxes/{fake_sandbox.sandbox_id}/connect"
    fake.request("POST", path, json={"timeout": 60, "memory": False}).raise_for_status()
    assert fake_sandbox.files.read("flushed") == "1\n"
    assert not any(map(fake_sandbox.files.exists, ("cached", "/dev/shm/f")))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL])
def test_memory_and_disk_survive_hand_overs_and_the_server(own_fake, number):
    server = own_fake(AENV_SNAPSHOT_COPY_LIMIT_MIB=0)
    sandbox = server.create()
    output(sandbox, "echo disk >a; sync; echo memory >b")
    first = server.vm_of(sandbox)
    (child,) = fork(sandbox)
    assert server.vm_of(sandbox) is not first
    vm = server.vm_of(child)
    server.restart(number)
    for each in (sandbox, child):
        assert output(each.connect(), "cat a b").split() == ["disk", "memory"]
    assert (server.vm_of(child) is vm) == (number != signal.SIGTERM)


def test_another_node_fetches_a_published_sandbox(own_fake, tmp_path):
    shared = {"AENV_SNAPSHOT_STORE": tmp_path / "store", "AENV_API_KEY": f"e2b_{'0' * 40}"}
    first, second = own_fake(**shared), own_fake(**shared)
    sandbox = first.create()
    sandbox.files.write("f", "x" * 300_000)
    snapshot_id = sandbox.create_snapshot().snapshot_id
    first.published(f"/snapshots/{snapshot_id}")
    first.vanish()
    assert second.create(snapshot_id).files.read("f") == "x" * 300_000


def test_a_step_fails_as_often_as_it_is_told_to(fake, fake_sandbox):
    with failing("vmm.save_state", VmmError("injected"), after=1) as failed:
        fake_sandbox.create_snapshot()
        with pytest.raises(SandboxException, match="injected"):
            fake_sandbox.create_snapshot()
        fake_sandbox.create_snapshot()
    assert failed == ["vmm.save_state"]


@pytest.mark.parametrize("end", ["crash", "panic", "shut_down"])
def test_a_test_can_end_a_vm(fake, fake_sandbox, end):
    getattr(fake.vm_of(fake_sandbox), end)()
    eventually(lambda: not fake.sandbox_ids())


def test_a_test_can_end_blockd(own_fake):
    server = own_fake()
    server.create()
    server.host.blockd.crash()
    eventually(lambda: not server.sandbox_ids())
    assert output(server.create(), "echo ok") == "ok"


async def test_a_crashed_node_leaves_blockd_to_the_next(host):
    async with host.open_node():
        blockd = host.blockd
        host.crash()
    async with host.open_node():
        assert host.blockd is blockd
    assert blockd.exited.is_set()
