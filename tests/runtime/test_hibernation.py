"""Pauses that clients do not see."""

import os
import signal
import time

import pytest
from e2b import SandboxException, SandboxState
from harness.guest import Keeper, fork, output, serve_files
from harness.waiting import eventually


def test_an_idle_sandbox_gives_up_its_vmm_and_any_request_wakes_it(server, sandbox):
    Keeper.start(sandbox, 8)
    expected = Keeper.checksum(sandbox)
    sandbox.files.write("f", "kept")
    serve_files(sandbox, 8000).disconnect()
    vmm = server.vmm_of(sandbox)
    server.hibernate(sandbox)
    eventually(lambda: vmm not in server.vmms())

    assert sandbox.is_running()
    assert sandbox.get_info().state == SandboxState.RUNNING
    sandbox.get_metrics()
    sandbox.set_timeout(600)
    time.sleep(2)
    assert server.info(sandbox)["hibernatedAt"]
    before = time.time()
    assert before - 1 < float(output(sandbox, "date +%s.%N")) < time.time() + 1
    assert server.info(sandbox)["hibernatedSeconds"] >= 2

    for is_whole in (
        lambda: server.port(sandbox, 8000, path="/f").text == "kept",
        lambda: sandbox.files.read("f") == "kept",
        lambda: Keeper.checksum(sandbox) == expected,
    ):
        server.hibernate(sandbox)
        assert is_whole()
    logs = server.request("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs").text
    assert logs.count("hibernated: it was idle") == logs.count("its programs stood still") == 4


def test_one_whose_client_waits_for_a_command_is_not_idle(fake, fake_sandbox):
    handle = fake_sandbox.commands.run("sleep 1.5; echo done", background=True)
    path = f"/sandboxes/{fake_sandbox.sandbox_id}/hibernation"
    fake.request("PUT", path, json={"hibernateAfterSeconds": 0.1}).raise_for_status()
    assert handle.wait().stdout == "done\n"
    info = eventually(lambda: (found := fake.info(fake_sandbox))["hibernatedAt"] and found)
    logs = fake.request("GET", f"/v2/sandboxes/{fake_sandbox.sandbox_id}/logs").text
    assert (info["state"], "its programs stood still" in logs) == ("running", False)


def test_every_operation_works_on_one_that_hibernates(fake, fake_sandbox):
    server, sandbox = fake, fake_sandbox
    output(sandbox, "echo memory >/dev/shm/f; echo disk >f")
    server.hibernate(sandbox)
    copies = [*fork(sandbox), server.create(sandbox.create_snapshot().snapshot_id)]
    assert server.info(sandbox)["hibernatedAt"]
    assert sandbox.pause()
    assert (server.info(sandbox)["state"], server.info(sandbox)["hibernatedAt"]) == ("paused", None)
    for each in (*copies, sandbox.connect()):
        assert output(each, "cat /dev/shm/f f") == "memory\ndisk"

    for each in (*copies, sandbox):
        server.hibernate(each)
    path = f"/sandboxes/{sandbox.sandbox_id}/pause"
    assert server.request("POST", path, json={"memory": False}).status_code == 204
    copies[0].kill()
    copies[1].set_timeout(1)
    eventually(lambda: server.sandbox_ids() == [sandbox.sandbox_id])
    with pytest.raises(SandboxException, match="timeout"):
        copies[1].commands.run("true")


def test_it_outlives_blockd_and_a_crash_of_the_host(own_server):
    server = own_server()
    sandbox = server.create()
    handle = sandbox.commands.run("echo 1; read x; echo $x", background=True, stdin=True, timeout=0)
    next(iter(handle))
    handle.disconnect()

    def hibernate_durably():
        server.hibernate(sandbox)
        eventually(lambda: server.query("select distinct state from layers") == [("durable",)])

    hibernate_durably()
    os.kill(blockd := server.helpers()["blockd"], signal.SIGKILL)
    eventually(lambda: server.helpers().get("blockd", blockd) != blockd)
    sandbox.files.write("/dev/shm/f", "kept")

    hibernate_durably()
    server.stop(signal.SIGKILL)
    for pid in server.helpers().values():
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not server.helpers())
    server.query("update layers set boot_id = 'earlier'")
    server.start()
    assert server.info(sandbox)["hibernatedAt"]
    again = sandbox.commands.connect(handle.pid)
    sandbox.commands.send_stdin(handle.pid, "2\n")
    assert (again.wait().stdout, sandbox.files.read("/dev/shm/f")) == ("2\n", "kept")


@pytest.mark.parametrize("receives_early", [False, True])
def test_a_wake_writes_no_overlay_where_a_packet_could_come_first(own_fake, receives_early):
    server = own_fake()
    server.host.driver.receives_before_overlay = receives_early
    sandbox = server.create()
    sandbox.files.write("f", "kept")
    server.hibernate(sandbox)
    assert sandbox.files.read("f") == "kept"
    assert server.query("select head = origin from sandboxes") == [(receives_early,)]


def test_a_sandbox_gets_back_the_time_that_it_was_forced_to_hibernate(own_fake):
    server = own_fake()
    sandbox = server.create()
    server.host.load.free_bytes = 0
    eventually(lambda: server.info(sandbox)["hibernatedAt"])
    time.sleep(1)
    server.host.load.free_bytes = server.host.load.total_bytes
    output(sandbox, "true")
    stalls = server.open_node.sandboxes.find_instance(sandbox.sandbox_id).machine.envd.stalls
    assert stalls.owed_seconds >= 1
