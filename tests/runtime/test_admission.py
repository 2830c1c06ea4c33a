"""A node that is short of memory or CPU."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import RateLimitException
from harness.guest import Keeper, output, script
from harness.server import memory_of
from harness.waiting import eventually

from agentenv.host import pressure
from agentenv.host.cgroups import Cgroups, Limits
from agentenv.host.pressure import HostLoad

SMALL = {
    "AENV_ADMISSION_MEMORY_LIMIT_MIB": 768,
    "AENV_ADMISSION_RESERVE_MIB": 160,
    "AENV_POOL_HIGH_WATERMARK": 0,
}


def test_starts_go_by_memory_in_use_and_make_room_by_hibernating_the_idlest(own_server):
    server = own_server(**SMALL)
    # Together they are over twice the limit, in name.
    first, *others = (server.create() for _ in range(4))
    Keeper.start(first, 290)
    expected = Keeper.checksum(first)
    for each in others:
        output(each, "true")
    assert not any(server.info(each)["hibernatedAt"] for each in (first, *others))

    assert output(server.create(), "echo ok") == "ok"
    asleep = [bool(server.info(each)["hibernatedAt"]) for each in (first, *others)]
    assert asleep == [True, False, False, False]
    assert Keeper.checksum(first) == expected


@pytest.mark.slow
def test_guests_that_outgrow_the_node_take_turns_and_their_clients_notice_nothing(own_server):
    server = own_server(**SMALL)
    code = """
        import os, zlib
        blocks, sums = [], []
        for number in range(300):
            blocks.append(os.urandom(4096) * 256)
            sums.append(zlib.crc32(blocks[-1][:65536]))
            print(number)
        print(sums == [zlib.crc32(block[-65536:]) for block in blocks])
        input()
    """

    def grow(sandbox):
        handle = sandbox.commands.run(script(code), background=True, stdin=True, timeout=0)
        text, pieces = "", iter(handle)
        while not text.endswith(("True\n", "False\n")):
            text += next(pieces)[0]
        return handle, text.split()

    sandboxes = [server.create() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(grow, sandboxes))
    for sandbox, (handle, lines) in zip(sandboxes, results, strict=True):
        assert lines == [*map(str, range(300)), "True"]
        sandbox.commands.send_stdin(handle.pid, "\n")
        assert handle.wait().exit_code == 0
    assert any(server.info(each)["hibernatedSeconds"] for each in sandboxes)
    eventually(lambda: sum(map(memory_of, server.vmms())) < 768 << 20)


def test_with_no_room_a_start_queues_and_then_gets_429(own_fake):
    server = own_fake(AENV_ADMISSION_QUEUE_SECS=0.2, AENV_POOL_HIGH_WATERMARK=0)
    server.host.load.free_bytes = 0
    eventually(lambda: server.node()["admission"]["freeBytes"] == 0)
    with pytest.raises(RateLimitException, match="0 MiB of memory are free"):
        server.create()
    assert server.sandbox_ids() == []


def test_a_queued_start_goes_on_when_there_is_room_and_a_full_queue_refuses_at_once(own_fake):
    server = own_fake(AENV_ADMISSION_QUEUE_SECS=900, AENV_ADMISSION_QUEUE_LENGTH=1)
    server.host.load.free_bytes = 0
    eventually(lambda: server.node()["admission"]["freeBytes"] == 0)
    with ThreadPoolExecutor(1) as pool:
        queued = pool.submit(server.create)
        eventually(lambda: server.node()["admission"]["waiting"])
        try:
            with pytest.raises(RateLimitException, match="1 sandboxes are waiting"):
                server.create()
        finally:
            del server.host.load.free_bytes
        assert output(queued.result(), "echo ok") == "ok"


def test_nothing_starts_while_the_cpus_are_overloaded(own_fake):
    server = own_fake(AENV_ADMISSION_QUEUE_SECS=0.2)
    server.host.load.runnable = 1000
    refusal = server.request("POST", "/v2/sandboxes")
    assert (refusal.status_code, "CPUs are overloaded" in refusal.text) == (429, True)


def test_a_busy_process_counts_as_load_on_the_cpus():
    with subprocess.Popen(["sh", "-c", "echo; while :; do :; done"], stdout=subprocess.PIPE) as hog:
        hog.stdout.readline()
        runnable = HostLoad(None).runnable_per_cpu()
        hog.kill()
    assert runnable > 0


@pytest.mark.root
def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path):
    code = "import sys; input(); kept = b'x' * (100 << 20); open(sys.argv[1], 'wb').write(kept)"
    arguments = [sys.executable, "-uc", f"{code}; print(); input()", tmp_path / "cached"]
    with (
        contextlib.closing(Cgroups.open(tmp_path / "cgroups")) as cgroups,
        subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
    ):
        cgroups.add("container", process.pid)
        cgroups.limit("container", Limits(1, 300 << 20, 10))
        process.stdin.write(b"\n")
        process.stdin.flush()
        process.stdout.readline()
        rooms = pressure.memory_budgets(cgroups.memory_group / "container")
        process.communicate(b"\n")
    (room,) = (each for each in rooms if each.total_bytes == 300 << 20)
    assert 150 << 20 < room.free_bytes < 205 << 20


def test_an_idle_guests_file_cache_goes_back_to_the_host(own_server):
    server = own_server(AENV_SANDBOX_RECLAIM_AFTER_SECS=2)
    sandbox = server.create()
    output(sandbox, "yes | head -c 250M >big; sync")
    full = memory_of(server.vmm_of(sandbox))

    def has_shrunk():
        # An idle sandbox may also move to a fresh VMM, which has no translated code.
        with contextlib.suppress(OSError, TypeError):
            return memory_of(server.vmm_of(sandbox)) < full - (150 << 20)

    eventually(has_shrunk, 120)
    assert int(output(sandbox, "awk '/^Cached:/ { print $2 }' /proc/meminfo")) < 100 << 10
    assert output(sandbox, "yes | head -c 250M | cmp - big") == ""


@pytest.mark.slow
def test_nothing_starts_while_the_host_stalls_for_memory(own_server, tmp_path):
    """It needs an idle host: the kernel counts only the time in which nothing else can run."""
    if not os.path.exists("/proc/pressure/memory"):
        pytest.skip("this kernel does not count stalls")
    server = own_server(AENV_ADMISSION_MEMORY_STALL_PERCENT=0.5, AENV_ADMISSION_QUEUE_SECS=1)
    # It reads, again and again, a file that its cgroup has no room to cache.
    thrash = "read; head -c 64M /dev/urandom >f; sync f; while :; do cat f >/dev/null; done"
    with (
        contextlib.closing(Cgroups.open(tmp_path / "cgroups")) as cgroups,
        subprocess.Popen(
            ["bash", "-c", thrash], stdin=subprocess.PIPE, cwd=tmp_path, start_new_session=True
        ) as process,
    ):
        cgroups.add("small", process.pid)
        cgroups.limit("small", Limits(1, 40 << 20, 10))
        process.stdin.close()
        try:
            eventually(lambda: pressure.memory_stall_percent() > 2, 120)
            time.sleep(1)
            refusal = server.request("POST", "/v2/sandboxes")
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert (refusal.status_code, "stalling for memory" in refusal.text) == (429, True)
    eventually(lambda: server.request("POST", "/v2/sandboxes").is_success, 300)
