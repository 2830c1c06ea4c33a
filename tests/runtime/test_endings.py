import contextlib
import os
import re
import signal
import time

import pytest
from e2b import CommandExitException, SandboxException, TimeoutException
from harness.guest import REREAD, fork, output, running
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
    expired, shut_down, powered_off, panicked, exhausted, crashed, squeezed = fork(sandbox, 7)
    assert sdk.ending(sandbox) is None
    sandbox.kill()
    expired.set_timeout(0)
    greedy = "python3 -c 'x = b\"x\" * (1 << 30)'"
    for each, command, words in (
        (shut_down, "echo b >/proc/sysrq-trigger", "guest_shutdown, fault: workload"),
        (powered_off, "echo o >/proc/sysrq-trigger; sleep 900", "guest_shutdown, fault: workload"),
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


def time_out(sandbox, command):
    """Return whose fault a command's timeout was, and for how long it was stalled."""
    with pytest.raises(TimeoutException) as raised:
        sandbox.commands.run(command, timeout=8)
    stalled = re.search(r"stalled the sandbox for ([\d.]+) s", str(raised.value))
    return sdk.fault(sandbox, raised.value), float(stalled[1])


def test_a_timeouts_fault_is_unknown_if_cpus_were_short_and_the_platforms_if_it_was_frozen(
    server, sandbox
):
    spinner = output(sandbox, "(while :; do :; done) & echo $!")
    control(server, sandbox, cpu_max="10000 100000", cpu_cfs_quota_us="10000")
    fault, seconds = time_out(sandbox, "while :; do :; done")
    assert (fault, 2 < seconds < 9) == (None, True)
    control(server, sandbox, cpu_max="max", cpu_cfs_quota_us="-1")

    output(sandbox, f"kill {spinner}; {REREAD}")
    os.kill(blockd := server.blockd(), signal.SIGSTOP)
    try:
        fault, seconds = time_out(sandbox, "cat /usr/bin/* >/dev/null")
        assert (fault, 4 <= seconds < 9) == ("platform", True)
    finally:
        os.kill(blockd, signal.SIGCONT)


def test_a_fair_timeout_gives_the_same_verdict_on_a_fraction_of_the_cpu(server, sandbox):
    work = "for ((i = 0; i < 15000; i++)); do :; done"
    sdk.run(sandbox, work, timeout=900)
    idle = sdk.run(sandbox, work, timeout=900)
    # Emulation costs more CPU time in short turns, and a host's own speed varies too.
    seconds = 3 * (idle.seconds - idle.stalled_seconds)
    control(server, sandbox, cpu_max="15000 100000", cpu_cfs_quota_us="15000")
    crowded = sdk.run(sandbox, work, timeout=seconds)
    assert (crowded.exit_code, crowded.seconds > seconds) == (0, True), (idle, crowded)
    for endless in ("while :; do :; done", "sleep 900"):
        result = sdk.run(sandbox, f"echo begun; {endless}", timeout=seconds)
        assert (result.exit_code, result.timed_out, result.stdout) == (124, True, "begun\n")
    assert [each["fault"] for each in commands_of(server, sandbox)[-2:]] == ["workload"] * 2
    assert not running(sandbox, "sleep 900")


def test_a_fair_run_believes_no_profile_and_has_a_result_for_whatever_the_workload_does(sandbox):
    sdk.run(sandbox, "echo 'exit 0' | tee .bash_profile .bashrc")
    failed = sdk.run(sandbox, "echo $WORD $PWD; kill -TERM $$", envs={"WORD": "€"}, cwd="/tmp")
    assert (failed.exit_code, failed.stdout) == (143, "€ /tmp\n")
    sdk.run(sandbox, "sudo rm -rf ~")
    homeless = sdk.run(sandbox, "pwd")
    assert (homeless.exit_code, homeless.error) == (125, "cwd '/home/user' does not exist")
    hung = sdk.run(
        sandbox, "sysctl kernel.panic=0; echo c >/proc/sysrq-trigger", user="root", timeout=3
    )
    assert (hung.timed_out, hung.error) == (True, "the guest does not answer")
    with pytest.raises(Exception, match=r"(?i)time") as raised:
        sandbox.files.read("/etc/passwd", request_timeout=2)
    eventually(lambda: sdk.fault(sandbox, raised.value) == "workload")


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
