"""The conformance suite: what every VMM must do, the fake one too, through a server and the SDK."""

import contextlib
import json
import os
import platform
import signal
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import SandboxException
from harness.guest import REREAD, Keeper, fork, output, script
from harness.inside import look_from_inside
from harness.server import Server, copy_home, memory_of
from harness.vmms import HAS_KVM, VMMS
from harness.waiting import eventually

from agentenv.host.processes import connect_to

FAKE = pytest.param(None, id="fake")
# For what only a real process, kernel or jail can show.
real_only = pytest.mark.parametrize("vmm_server", VMMS, indirect=True, scope="module")


class RealWorkload:
    """What the tests have a real guest do."""

    # A sandbox that has changed more than this moves to a fresh VMM when it is snapshotted.
    copy_limit_mib = 48
    counter = 'n=0; until [ -e stop ]; do echo $((n += 1)); sleep 0.05; done; echo "$n"'
    keep_memory, checksum = Keeper.start, staticmethod(Keeper.checksum)

    def fill_memory(self, sandbox):
        output(sandbox, f"yes | head -c {self.copy_limit_mib}M >/dev/shm/big")

    def is_still_filled(self, sandbox):
        return output(sandbox, f"yes | head -c {self.copy_limit_mib}M | cmp - /dev/shm/big") == ""


class FakeWorkload:
    """The same, with the few commands that a fake guest has."""

    copy_limit_mib = 1
    counter = "".join(f"echo {n}; sleep 0.01; " for n in range(1, 51)) + "echo 50"

    def keep_memory(self, sandbox, mib):
        sandbox.files.write("/dev/shm/kept", os.urandom(mib << 12))

    def checksum(self, sandbox, *, after_changing_every=0):
        memory = sandbox.files.read("/dev/shm/kept", "bytes")
        if after_changing_every:
            for offset in range(0, len(memory), after_changing_every):
                memory[offset] ^= 1 + after_changing_every % 255
            sandbox.files.write("/dev/shm/kept", bytes(memory))
        return zlib.crc32(memory)

    def fill_memory(self, sandbox):
        sandbox.files.write("/dev/shm/big", "y" * (2 << 20))

    def is_still_filled(self, sandbox):
        return sandbox.files.read("/dev/shm/big") == "y" * (2 << 20)


@pytest.fixture(scope="module", params=[*VMMS, FAKE])
def vmm_server(request, scratch):
    home = Path(tempfile.mkdtemp(prefix="vmm-", dir=scratch))
    if request.param:
        # Without KVM, the run's own `base` is the emulator's.
        if not HAS_KVM:
            copy_home(request.getfixturevalue("prepared_home"), home)
        limit = RealWorkload.copy_limit_mib
        server = Server(home, AENV_SNAPSHOT_COPY_LIMIT_MIB=limit, **request.param)
    else:
        from fakes import FakeServer

        server = FakeServer(home, AENV_SNAPSHOT_COPY_LIMIT_MIB=FakeWorkload.copy_limit_mib)
        server.host.driver.starts_empty = True
    with contextlib.closing(server):
        yield server.start()


@pytest.fixture
def server(vmm_server):
    with vmm_server.lent():
        yield vmm_server


@pytest.fixture
def workload(server):
    return RealWorkload() if isinstance(server, Server) else FakeWorkload()


@real_only
def test_guests_run_on_the_vmm_that_was_asked_for(server, sandbox):
    wanted = server.variables
    is_emulated = wanted.get("AENV_QEMU_ACCELERATOR") == "tcg"
    assert wanted["AENV_VMM_DRIVER"] in os.readlink(f"/proc/{server.vmm_of(sandbox)}/exe")
    assert ("Hypervisor detected: KVM" in output(sandbox, "sudo dmesg")) != is_emulated
    log = server.log.read_text()
    assert ("ten times slower" in log) == is_emulated
    assert "failed its self-test" not in log


@real_only
def test_the_kernel_does_without_an_instruction_that_the_emulator_gets_wrong(server, sandbox):
    if server.variables.get("AENV_QEMU_ACCELERATOR") != "tcg" or platform.machine() != "x86_64":
        pytest.skip("it is of emulated x86-64")
    # push rbx; pushf; popf; add rax, rsi; cmpxchg16b [rdi]; pushf; pop rax; pop rbx; xor esi, esi
    code = """
        import ctypes, mmap
        page = mmap.mmap(-1, 4096, prot=7)
        page.write(bytes.fromhex("53 9c 9d 4801f0 480fc70f 9c 58 5b 31f6 c3"))
        start = ctypes.addressof(ctypes.c_char.from_buffer(page))
        flags_after = ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 3)(start)
        print(any(flags_after(start + 64, 1 << 30) & 1 << 30 for _ in range(100)))
    """
    leaks_into_flags = output(sandbox, script(code)) == "True"
    assert leaks_into_flags != ("cx16" in output(sandbox, "cat /proc/cpuinfo").split())


def test_memory_and_disk_hold_across_pauses_and_forks(sandbox, workload):
    workload.keep_memory(sandbox, 16)
    files = {}
    for generation in range(2):
        expected = workload.checksum(sandbox, after_changing_every=4099 * (generation + 1))
        files[f"f{generation}"] = os.urandom(1 << 20)
        sandbox.files.write(f"f{generation}", files[f"f{generation}"])
        sandbox.pause()
        parent = sandbox.connect()
        (sandbox,) = fork(parent)
        assert workload.checksum(parent, after_changing_every=8191) != expected
        output(parent, f"rm {' '.join(files)}; sync")
        parent.kill()
        assert workload.checksum(sandbox) == expected
        output(sandbox, REREAD)
        assert {name: sandbox.files.read(name, "bytes") for name in files} == files


def test_a_stream_goes_on_through_a_copy_and_a_hand_over(server, sandbox, workload):
    handle = sandbox.commands.run(workload.counter, background=True, timeout=0)
    with ThreadPoolExecutor(1) as pool:
        result, first = pool.submit(handle.wait), server.vmm_of(sandbox)
        try:
            server.durable(sandbox.create_snapshot().snapshot_id)
            assert server.vmm_of(sandbox) == first
            workload.fill_memory(sandbox)
            sandbox.create_snapshot()
            assert server.vmm_of(sandbox) != first
        finally:
            sandbox.files.write("stop", "")
        *lines, last = map(int, result.result().stdout.split())
    assert lines == list(range(1, last + 1))
    assert workload.is_still_filled(sandbox)


@real_only
def test_forks_have_the_time_and_their_own_randomness(sandbox):
    sandbox.pause()
    time.sleep(3)
    seen = set()
    for each in (sandbox.connect(), *fork(sandbox, 2)):
        before = time.time()
        now, noise = output(each, "date +%s.%N; head -c 16 /dev/urandom | base64").split()
        assert before - 2 < float(now) < time.time() + 1
        seen.add(noise)
    assert len(seen) == 3


def test_the_next_server_adopts_running_and_paused_guests(server, sandbox):
    paused = server.create()
    for each in (sandbox, paused):
        each.files.write("/dev/shm/f", each.sandbox_id)
    vmm = server.vmm_of(sandbox)
    paused.pause()
    server.restart(signal.SIGKILL)
    assert server.vmm_of(sandbox) == vmm
    assert fork(sandbox)[0].files.read("/dev/shm/f") == sandbox.sandbox_id
    assert paused.connect().files.read("/dev/shm/f") == paused.sandbox_id


@pytest.mark.parametrize(("key", "reason"), [("c", "panicked"), ("b", "shut down or rebooted")])
def test_a_guest_that_ends_itself_is_reported(server, sandbox, key, reason):
    with pytest.raises(SandboxException, match=reason):
        sandbox.commands.run(f"echo {key} >/proc/sysrq-trigger", user="root")
    eventually(lambda: not server.sandbox_ids())


def test_only_a_guest_that_ended_itself_is_blamed_also_after_an_adoption(server, sandbox):
    def ending_of(ended):
        path = f"/sandboxes/{ended.sandbox_id}/ending"
        eventually(lambda: server.request("GET", path).status_code == 200)
        ending = server.request("GET", path).json()
        return ending["reason"], ending["fault"]

    killed, rebooted, panicked = fork(sandbox, 3)
    output(sandbox, "echo 'Kernel panic - not syncing' | sudo tee /dev/console")
    server.kill_vmm(server.vmm_of(sandbox))
    assert ending_of(sandbox) == ("vmm_crash", "platform")

    server.restart(signal.SIGUSR1)
    output(killed, "echo 'Kernel panic - not syncing' | sudo tee /dev/console")
    server.kill_vmm(server.vmm_of(killed))
    for each, key in ((rebooted, "b"), (panicked, "c")):
        with pytest.raises(SandboxException):
            each.commands.run(f"echo {key} >/proc/sysrq-trigger", user="root")
    # Only its parent could have learnt that it was killed from outside.
    assert ending_of(killed) == ("vmm_crash", None)
    assert ending_of(rebooted) == ("guest_shutdown", "workload")
    assert ending_of(panicked) == ("guest_panic", "workload")


@real_only
def test_a_guest_that_rebooted_while_no_server_ran_is_blamed(server, sandbox):
    if server.variables["AENV_VMM_DRIVER"] != "qemu":
        pytest.skip("only QEMU outlives its guest")
    jail = next(path for path, pid in server.helpers().items() if pid == server.vmm_of(sandbox))

    def ask(*commands):
        with connect_to(server.home / "run" / jail / "qmp") as monitor:
            monitor.settimeout(60)
            with monitor.makefile("rw") as lines:
                for command in ("qmp_capabilities", *commands):
                    print(json.dumps({"execute": command}), file=lines, flush=True)
                    answer = next(each for each in map(json.loads, lines) if "return" in each)
        return answer["return"]

    # Its resolver is the server, which stops answering when it has gone.
    reboot = "while echo >/dev/tcp/10.254.1.1/53; do sleep 0.2; done; echo b >/proc/sysrq-trigger"
    sandbox.commands.run(reboot, user="root", background=True, timeout=0).disconnect()
    server.stop(signal.SIGUSR1)
    try:
        eventually(lambda: ask("query-status")["status"] == "shutdown")
    finally:
        server.start()
    eventually(lambda: not server.sandbox_ids())
    with pytest.raises(SandboxException, match="guest_shutdown, fault: workload"):
        sandbox.commands.run("true")


def test_a_dead_vmm_takes_only_its_own_sandbox(server, sandbox):
    (child,) = fork(sandbox)
    server.kill_vmm(server.vmm_of(sandbox))
    eventually(lambda: server.sandbox_ids() == [child.sandbox_id])
    with pytest.raises(SandboxException, match="lost: its VMM ended"):
        sandbox.commands.run("true")
    assert output(child, "echo ok") == "ok"


def test_a_create_takes_a_vmm_that_was_started_ahead_unless_it_has_died(server):
    if server.variables.get("AENV_VMM_DRIVER") == "qemu":
        pytest.skip("QEMU cannot start before it knows its guest")

    def spares_beside(*sandboxes):
        spares = server.vmms() - set(map(server.vmm_of, sandboxes))
        return spares if len(spares) == 2 else None

    waiting = eventually(spares_beside)
    first = server.create()
    assert server.vmm_of(first) in waiting
    dead = eventually(lambda: spares_beside(first))
    for pid in dead:
        server.kill_vmm(pid)
    eventually(lambda: dead.isdisjoint(server.vmms()))
    second = server.create()
    assert output(second, "echo ok") == "ok"
    eventually(lambda: spares_beside(first, second))


@real_only
def test_doctor_warns_of_a_vmm_that_has_no_seccomp_filter_of_its_own(server, sandbox):
    process = Path(f"/proc/{server.vmm_of(sandbox)}")
    if server.variables["AENV_VMM_DRIVER"] == "firecracker":
        # A build for glibc does install a filter, but one that allows every call.
        has_none = "libc.so.6" in (process / "maps").read_text()
    else:
        has_none = "-sandbox" not in (process / "cmdline").read_text().split("\0")
    report = server.aenv("doctor")
    assert report.returncode == 0
    assert ("has no seccomp filter of its own" in report.stdout) == has_none


@real_only
def test_a_vmm_is_confined(server, sandbox):
    sibling = server.create()
    mine, theirs = (look_from_inside(server.vmm_of(each)) for each in (sandbox, sibling))
    assert len({mine.uid, theirs.uid, 0}) == 3
    for kind in ("mnt", "pid", "net"):
        ours = os.readlink(f"/proc/self/ns/{kind}")
        assert len({mine.namespaces[kind], theirs.namespaces[kind], ours}) == 3
    assert {int(mine.status[name], 16) for name in ("CapEff", "CapPrm", "CapBnd")} == {0}
    assert (mine.status["NoNewPrivs"], mine.status["Seccomp"]) == ("1", "2")
    assert mine.limits.keys() == {"cpu", "memory", "pids"}
    assert all(limit > 0 for limit in mine.limits.values())

    assert server.key.encode() not in mine.environment
    homes = {(each.st_dev, each.st_ino) for each in map(os.stat, server.home.rglob("*"))}
    assert homes.isdisjoint(mine.files.values())
    # The template's memory and modules are the two that they are meant to share.
    private = {name for name in mine.files if name.count("/") == 1} - {"/memory", "/modules"}
    assert "/state" in private
    assert {theirs.files[name] for name in private}.isdisjoint(mine.files.values())
    assert not mine.can_signal_others


@real_only
def test_no_vmm_can_write_the_memory_that_siblings_share(server, sandbox):
    process = Path(f"/proc/{server.vmm_of(sandbox)}")
    with pytest.raises(OSError, match="Read-only file system"):
        os.open(process / "root" / "memory", os.O_RDWR)


@real_only
def test_sandboxes_have_equal_shares_of_the_cpus_and_go_before_the_server_does(server, sandbox):
    vmms, shares = [server.vmm_of(each) for each in (sandbox, *fork(sandbox))], []
    for group in (group for top in server.cgroups for group in top.glob("*/")):
        if members := set(vmms) & set(map(int, (group / "cgroup.procs").read_text().split())):
            for file in (*group.glob("cpu.weight"), *group.glob("cpu.shares")):
                shares.append((len(members), file.read_text()))
    assert shares == [(1, shares[0][1])] * 2
    scores = [
        int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in (server.process.pid, *vmms)
    ]
    assert scores[0] < min(scores[1:])


def test_a_resume_takes_a_staged_vmm_and_keeps_the_templates_memory_shared(
    server, sandbox, workload
):
    if server.variables.get("AENV_FIRECRACKER_SNAPSHOT_ROUTE") == "diff":
        pytest.skip("a diff has no mapping to write over")

    def mapped():
        if not isinstance(server, Server):
            return server.vm_of(sandbox).memory.name
        return os.stat(f"/proc/{server.vmm_of(sandbox)}/root/memory").st_ino

    workload.keep_memory(sandbox, 2)
    templates = mapped()
    # From a stopped VMM, then from a file, then from a hibernation.
    for number in range(3):
        expected = workload.checksum(sandbox, after_changing_every=4099 + number)
        output(sandbox, f"echo {number} >>f")
        if number == 2:
            server.hibernate(sandbox)
        else:
            server.pause_without_waiting(sandbox)
            if number:
                server.request("GET", f"/sandboxes/{sandbox.sandbox_id}?wait=durable")
                eventually(server.full_pools, 600)
            waiting = server.vmms()
            sandbox.connect()
            assert not number or server.vmm_of(sandbox) in waiting
        assert workload.checksum(sandbox) == expected
        assert mapped() == templates
    assert output(sandbox, f"{REREAD}; cat f").split() == ["0", "1", "2"]


@real_only
def test_reading_keeps_memory_shared(server, sandbox):
    """KVM can make a page private on a mere read, if it has to wait for it."""
    output(sandbox, "yes | head -c 128M >/dev/shm/big")
    snapshot = sandbox.create_snapshot().snapshot_id
    server.durable(snapshot)
    sandbox.kill()
    child = server.create(snapshot)
    output(child, "md5sum /etc/passwd")
    before = memory_of(server.vmm_of(child))
    output(child, "md5sum /dev/shm/big")
    grown = memory_of(server.vmm_of(child)) - before
    print(f"reading 128 MiB made {grown >> 12} pages private")
    assert grown < 16 << 20


@real_only
def test_freed_memory_goes_back_to_the_host_and_harms_nobody(server, sandbox):
    Keeper.start(sandbox, 16)
    expected = Keeper.checksum(sandbox)
    output(sandbox, "yes | head -c 128M >/dev/shm/big")
    freeing, keeping = fork(sandbox, 2)
    vmm = server.vmm_of(freeing)
    output(freeing, "yes no | head -c 96M >/dev/shm/own")
    full = memory_of(vmm)
    output(freeing, "rm /dev/shm/big /dev/shm/own")
    eventually(lambda: memory_of(vmm) < full - (48 << 20), 120)

    zeros = script("import mmap; assert mmap.mmap(-1, 64 << 20).find(b'y') < 0")
    for each in (*fork(freeing), freeing):
        assert (Keeper.checksum(each), output(each, zeros)) == (expected, "")
    assert output(keeping, "yes | head -c 128M | cmp - /dev/shm/big") == ""
