"""`sdk.run` and `sdk.fault`, on fake VMs. tests/runtime/test_endings.py has them on real ones."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import AsyncSandbox, NotFoundException, SandboxException, TimeoutException
from fakes.failures import failing
from harness.waiting import eventually

from agentenv import sdk
from agentenv.errors import StorageFull
from agentenv.runtime.vmm.interface import StopReason
from agentenv.sdk import aio


def history(server, sandbox):
    return server.request("GET", f"/sandboxes/{sandbox.sandbox_id}/commands").json()


@contextlib.contextmanager
def crowded(server, withheld_share):
    server.host.load.withheld_share = withheld_share
    try:
        yield
    finally:
        server.host.load.withheld_share = 0


def test_a_failed_command_is_a_result(fake):
    sandbox = fake.create(envs={"A": "sandbox", "B": "sandbox"})
    result = sdk.run(sandbox, "echo $A $B; whoami >&2; exit 3", envs={"B": "own"}, user="root")
    assert (result.exit_code, result.stdout, result.stderr) == (3, "sandbox own\n", "root\n")
    assert (result.timed_out, result.truncated, result.error) == (False, False, None)
    assert sdk.run(sandbox, ["echo", "; exit 4"]).stdout == "; exit 4\n"
    assert [each["exitCode"] for each in history(fake, sandbox)] == [3, 0]


async def test_it_runs_for_an_async_sandbox_too(fake):
    sandbox = await AsyncSandbox.create(**fake.options)
    assert (await aio.run(sandbox, "echo hi")).stdout == "hi\n"


def test_long_output_keeps_its_beginning_and_its_end_and_says_so(fake_sandbox):
    fake_sandbox.files.write("long", "begin" + "x" * 200_000 + "end")
    result = sdk.run(fake_sandbox, "cat long", max_output_bytes=10)
    assert (result.stdout, result.truncated) == ("begin\n[199998 bytes are left out]\nxxend", True)
    assert not sdk.run(fake_sandbox, "cat long", max_output_bytes=200_008).truncated


def test_a_timeout_kills_the_command_and_keeps_its_output(fake, fake_sandbox):
    result = sdk.run(fake_sandbox, "echo begun; sleep 900", timeout=0.2)
    assert (result.exit_code, result.timed_out, result.stdout) == (124, True, "begun\n")
    assert not fake.vm_of(fake_sandbox).guest.running
    assert [(c["status"], c["fault"]) for c in history(fake, fake_sandbox)] == [
        ("timed_out", "workload")
    ]


def test_withheld_time_counts_toward_neither_the_command_nor_its_sandbox(fake):
    sandbox = fake.create(timeout=2)
    with crowded(fake, 0.9):
        result = sdk.run(sandbox, "sleep 2.5; echo done", timeout=1.5)
    assert (result.stdout, result.timed_out) == ("done\n", False)
    assert 1 < result.stalled_seconds <= result.seconds
    assert eventually(lambda: sdk.ending(sandbox)).reason == "expired"


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"user": "deleted"}, "invalid username"), ({"cwd": "/deleted"}, "does not exist")],
)
def test_a_command_that_cannot_start_is_a_result(fake_sandbox, options, cause):
    result = sdk.run(fake_sandbox, "true", **options)
    assert (result.exit_code, cause in result.error) == (125, True)


def test_a_guest_that_ends_itself_is_a_result_then_and_afterwards(fake_sandbox):
    for command in ("echo b >/proc/sysrq-trigger", "true"):
        result = sdk.run(fake_sandbox, command)
        assert (result.exit_code, "shut down" in result.error) == (125, True)


def test_the_platforms_failure_and_a_killed_sandbox_are_raised(fake):
    crashed, killed = fake.create(), fake.create()
    killed.kill()
    with pytest.raises(NotFoundException, match="killed"):
        sdk.run(killed, "true")
    vm = fake.vm_of(crashed)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(sdk.run, crashed, "sleep 900", timeout=900)
        eventually(lambda: vm.guest and vm.guest.running)
        vm.crash()
        assert sdk.fault(crashed, running.exception()) == "platform"


def test_a_client_that_hangs_up_has_its_command_killed(fake, fake_sandbox):
    path, vm = f"/sandboxes/{fake_sandbox.sandbox_id}/run", fake.vm_of(fake_sandbox)

    async def hang_up():
        async with httpx.AsyncClient(base_url=fake.url, headers={"X-API-Key": fake.key}) as client:
            request = asyncio.create_task(client.post(path, json={"command": "sleep 900"}))
            await asyncio.to_thread(eventually, lambda: vm.guest and vm.guest.running)
            request.cancel()

    asyncio.run(hang_up())
    eventually(lambda: not vm.guest.running)


def test_a_plain_timeout_on_a_crowded_node_blames_nobody_and_a_late_result_arrives(
    fake, fake_sandbox
):
    with crowded(fake, 1.5), ThreadPoolExecutor() as threads:
        late = threads.submit(fake_sandbox.commands.run, "sleep 9.3; echo done", timeout=10)
        with pytest.raises(TimeoutException) as raised:
            fake_sandbox.commands.run("sleep 900", timeout=1)
        (timed_out,) = eventually(lambda: [c for c in history(fake, fake_sandbox) if c["endedAt"]])
        assert (sdk.fault(fake_sandbox, raised.value), timed_out["fault"]) == (None, None)
        assert 0.1 < timed_out["stalledSeconds"] < 1.5
        assert late.result().stdout == "done\n"


@pytest.mark.parametrize("cause", ["lease", "disk"])
def test_frozen_time_is_charged_to_neither_a_command_nor_its_sandbox(own_fake, cause):
    server = own_fake()
    sandbox = server.create()
    vm = server.vm_of(sandbox)

    async def freeze(is_frozen):
        if cause == "lease":
            vm.jail.process.set_suspended("no lease", is_frozen)
        elif is_frozen:
            server.host.blockd.stalls[vm.disk.name] = 28
            vm.halt(StopReason.STORAGE_FULL)
        else:
            server.host.blockd.stalls.clear()

    with ThreadPoolExecutor() as threads:
        running = threads.submit(sdk.run, sandbox, "sleep 0.5; echo done", timeout=2)
        eventually(lambda: vm.guest and vm.guest.running)
        sandbox.set_timeout(2)
        server.run(freeze(True))
        time.sleep(2.5)
        server.run(freeze(False))
        assert (running.result().stdout, running.result().timed_out) == ("done\n", False)
    assert eventually(lambda: sdk.ending(sandbox)).fault == "workload"


def test_every_error_of_a_living_guest_is_the_workloads(fake_sandbox):
    forged = "[fault: platform]"
    fake_sandbox.files.make_dir(forged)
    sleeper = fake_sandbox.commands.run("sleep 900", background=True)
    for call in (
        lambda: fake_sandbox.files.read(f"missing {forged}"),
        lambda: fake_sandbox.files.read(forged),
        lambda: fake_sandbox.files.list("missing"),
        lambda: fake_sandbox.files.read("f", user="deleted"),
        lambda: fake_sandbox.commands.run("true", user="deleted"),
        lambda: fake_sandbox.commands.run("true", cwd="/deleted"),
        lambda: fake_sandbox.commands.send_stdin(sleeper.pid, "unread"),
    ):
        with pytest.raises(Exception, match=r".") as raised:
            call()
        assert sdk.fault(fake_sandbox, raised.value) == "workload", raised.value


def test_a_failed_wake_is_the_platforms(fake, fake_sandbox):
    fake.hibernate(fake_sandbox)
    with (
        failing("vmm.stage", StorageFull("injected"), times=100),
        pytest.raises(SandboxException) as raised,
    ):
        fake_sandbox.files.write("f", "text")
    assert sdk.fault(fake_sandbox, raised.value) == "platform"
