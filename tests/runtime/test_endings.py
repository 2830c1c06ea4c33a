import contextlib
import os
import re
import signal
import time

import pytest
from e2b import CommandExitException, SandboxException, TimeoutException
from harness.guest import REREAD, fork, output
from harness.waiting import eventually

from agentenv import sdk


def cause(sandbox):
    ended = eventually(lambda: sdk.ending(sandbox))
    with pytest.raises(SandboxException) as raised:
        sandbox.commands.run("true")
    assert f"[reason: {ended.reason}, fault: {ended.fault}]" in str(raised.value)
    assert sdk.fault(sandbox, raised.value) == ended.fault
    return ended.reason, ended.fault


def commands_of(server, sandbox):
    return server.request("GET", f"/sandboxes/{sandbox.sandbox_id}/commands").json()


def control(server, sandbox, **values):
    """Writes whichever of these files its VMM's cgroups have."""
    ((name,),) = server.query("select vm_id from sandboxes where id = ?", sandbox.sandbox_id)
    found = [
        (top / name / key.replace("_", ".", 1), key) for top in server.cgroups for key in values
    ]
    present = [(path, key) for path, key in found if path.exists()]
    assert present
    for path, key in present:
        with contextlib.suppress(OSError):
            path.write_text(values[key])


def test_each_end_has_its_reason_and_its_fault_in_the_error_and_afterwards(server, sandbox):
    expired, shut_down, panicked, exhausted, crashed, squeezed = fork(sandbox, 6)
    assert sdk.ending(sandbox) is None
    sandbox.kill()
    expired.set_timeout(0)
    greedy = "python3 -c 'x = b\"x\" * (1 << 29)'"
    for each, command, words in (
        (shut_down, "echo b >/proc/sysrq-trigger", "guest_shutdown, fault: workload"),
        (panicked, "echo c >/proc/sysrq-trigger", "guest_panic, fault: workload"),
        (exhausted, f"sysctl vm.panic_on_oom=2 vm.overcommit_memory=1; {greedy}", "out_of_memory"),
    ):
        with pytest.raises(SandboxException, match=words):
            output(each, command, user="root")
    waiting = crashed.commands.run("sleep 900", background=True, timeout=0)
    os.kill(server.vmm_of(crashed), signal.SIGKILL)
    with pytest.raises(SandboxException, match="vmm_crash, fault: platform"):
        waiting.wait()
    limit = str(128 << 20)
    control(server, squeezed, memory_max=limit, memory_limit_in_bytes=limit, memory_swappiness="0")
    with pytest.raises(SandboxException, match="out_of_memory, fault: platform"):
        output(squeezed, "head -c 200M /dev/zero | tr '\\0' x >/dev/shm/f")
    everyone = sandbox, expired, shut_down, panicked, exhausted, crashed, squeezed
    assert list(map(cause, everyone)) == [
        ("killed", "workload"),
        ("expired", "workload"),
        ("guest_shutdown", "workload"),
        ("guest_panic", "workload"),
        ("out_of_memory", "workload"),
        ("vmm_crash", "platform"),
        ("out_of_memory", "platform"),
    ]
    assert server.listed(f"/endings?idPrefix={crashed.sandbox_id[:9]}", "reason") == ["vmm_crash"]
    assert server.request("GET", "/sandboxes/unknown/ending").status_code == 404


def test_what_happens_while_the_server_is_down_or_to_its_storage_is_the_platforms(own_server):
    server = own_server()
    lost, late, diskless = (server.create() for _ in range(3))
    pid = server.vmm_of(lost)
    late.set_timeout(3)
    server.stop(signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    time.sleep(3)
    server.start()
    assert (cause(lost), cause(late)) == (("node_lost", "platform"), ("expired", "platform"))
    os.kill(server.helpers()["blockd"], signal.SIGKILL)
    assert cause(diskless) == ("storage_failure", "platform")


def stalled_seconds(sandbox, command, resource):
    with pytest.raises(TimeoutException, match=rf"s for {resource}.*fault: platform") as raised:
        sandbox.commands.run(command, timeout=8)
    assert sdk.fault(sandbox, raised.value) == "platform"
    return float(re.search(rf"([\d.]+) s for {resource}", str(raised.value))[1])


def test_a_command_that_times_out_while_it_is_starved_says_for_how_long(server, sandbox):
    spinner = output(sandbox, "(while :; do :; done) & echo $!")
    control(server, sandbox, cpu_max="10000 100000", cpu_cfs_quota_us="10000")
    assert 2 < stalled_seconds(sandbox, "while :; do :; done", "CPU") <= 8
    control(server, sandbox, cpu_max="max", cpu_cfs_quota_us="-1")

    output(sandbox, f"kill {spinner}; {REREAD}")
    os.kill(blockd := server.blockd(), signal.SIGSTOP)
    try:
        assert 2 < stalled_seconds(sandbox, "cat /usr/bin/* >/dev/null", "storage") <= 8
    finally:
        os.kill(blockd, signal.SIGCONT)


def test_a_sandbox_tells_its_processes_and_its_recent_commands(server, sandbox):
    output(sandbox, "true")
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.run("echo '[fault: platform]' >&2; exit 3", user="root")
    assert sdk.fault(sandbox, failed.value) == "workload"
    assert sdk.fault(sandbox, ValueError()) is None
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 901", timeout=3)
    sandbox.pause()
    sleeper = sandbox.connect().commands.run("sleep 902", background=True, timeout=0)

    def history():
        fields = ("user", "status", "exitCode")
        return [(c["command"][-1][-6:], *map(c.get, fields)) for c in commands_of(server, sandbox)]

    known = [
        ("true", "user", "exited", 0),
        ("exit 3", "root", "exited", 3),
        ("ep 901", "user", "timed_out", None),
    ]
    assert history() == [*known, ("ep 902", "user", "running", None)]

    def processes():
        found = server.request("GET", f"/sandboxes/{sandbox.sandbox_id}/processes").json()
        return {each["command"]: each for each in found}

    # In the middle of its `exec`, it has no memory yet.
    eventually(lambda: processes().get("sleep 902", {}).get("state") == "S")
    found = processes()["sleep 902"]
    assert (found["pid"], found["ppid"], found["rssBytes"] > 0) == (sleeper.pid, 1, True)
    assert len(processes()) < 5
    sandbox.kill()
    assert history() == [*known, ("ep 902", "user", "unknown", None)]
