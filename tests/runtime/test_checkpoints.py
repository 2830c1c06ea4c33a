"""Pause, resume, snapshot and fork."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, SandboxException
from harness.guest import REREAD, Keeper, fork, output, script
from harness.waiting import eventually


def test_unsynced_files_are_whole_after_each_pause(sandbox):
    for number in range(10):
        output(sandbox, f"head -c 1M /dev/urandom >f{number}; md5sum f{number} >>sums")
        sandbox.pause()
        sandbox.connect()
        assert output(sandbox, "md5sum -c sums").count("OK") == number + 1
    assert output(sandbox, f"{REREAD}; md5sum -c sums").count("OK") == 10


def test_the_first_command_has_the_hosts_time(sandbox):
    def check(guest):
        before = time.time()
        now = float(output(guest, "date +%s.%N"))
        assert before - 1 < now < time.time() + 1

    check(sandbox)
    sandbox.pause()
    time.sleep(3)
    check(sandbox.connect())
    for each in (sandbox, *fork(sandbox)):
        check(each)


def test_each_fork_has_its_own_randomness_identity_and_files(server):
    parent = server.create(envs={"TASK": "7"}, metadata={"run": "a"})
    parent.files.write("log", "parent ")
    family = [parent, *fork(parent, 8)]
    command = "head -c 16 /dev/urandom | base64; echo $TASK $E2B_SANDBOX_ID >>log"
    assert len({output(each, command) for each in family}) == 9
    for each in family:
        assert each.files.read("log") == f"parent 7 {each.sandbox_id}\n"
        assert each.get_info().metadata == {"run": "a"}
    assert len({server.guest_headers(each)["X-Access-Token"] for each in family}) == 9


@pytest.mark.slow
@pytest.mark.parametrize("copy_limit", [4096, 0], ids=["copied", "handed over"])
def test_a_stream_loses_and_repeats_nothing_through_twenty_snapshots(own_server, copy_limit):
    server = own_server(AENV_SNAPSHOT_COPY_LIMIT_MIB=copy_limit)
    sandbox = server.create()
    code = """
        import itertools, os, time
        for number in itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count()):
            print(number, "x" * 2000)
            time.sleep(0.002)
        print(number)
    """
    handle = sandbox.commands.run(script(code), background=True, timeout=0)
    next(iter(handle))
    with ThreadPoolExecutor(1) as pool:
        result, snapshots, vmms = pool.submit(handle.wait), [], set()
        for _ in range(20):
            snapshots.append(sandbox.create_snapshot().snapshot_id)
            server.durable(snapshots[-1])
            vmms.add(server.vmm_of(sandbox))
        sandbox.files.write("stop", "")
        *lines, last = result.result().stdout.splitlines()
    assert lines == [f"{number} {'x' * 2000}" for number in range(int(last) + 1)]
    assert len(vmms) == (1 if copy_limit else 20)
    for snapshot in snapshots:
        child = server.create(snapshot)
        assert output(child, "echo ok") == "ok"
        child.kill()


def test_a_command_goes_on_after_a_pause_from_where_its_client_was(sandbox):
    handle = sandbox.commands.run("seq 3; read x; seq 4 6", background=True, stdin=True, timeout=0)
    assert next(iter(handle))[0] == "1\n2\n3\n"
    sandbox.pause()
    with pytest.raises(SandboxException, match="paused"):
        handle.wait()
    again = sandbox.connect().commands.connect(handle.pid)
    sandbox.commands.send_stdin(handle.pid, "\n")
    assert again.wait().stdout == "4\n5\n6\n"


@pytest.mark.slow
def test_checksums_hold_across_ten_generations(server, sandbox):
    Keeper.start(sandbox, 200)
    for generation in range(10):
        expected = Keeper.checksum(sandbox, after_changing_every=4096 * 3**generation + 17)
        name = f"f{generation}"
        output(sandbox, f"head -c 2M /dev/urandom >{name}; md5sum {name} >>sums")
        snapshot = sandbox.create_snapshot().snapshot_id
        assert Keeper.checksum(sandbox, after_changing_every=1 << 20) != expected
        sandbox.kill()
        sandbox = server.create(snapshot)
        assert Keeper.checksum(sandbox) == expected
        assert output(sandbox, f"{REREAD}; md5sum -c sums").count("OK") == generation + 1


def test_memory_and_disk_are_of_the_same_moment(sandbox):
    code = """
        import mmap, os
        disk, block = os.open("counter", os.O_RDWR | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, 4096)
        count = 0
        while not os.path.exists("stop"):
            count += 1
            block[:8] = count.to_bytes(8, "little")
            os.pwritev(disk, [block], 0)
            os.preadv(disk, [block], 0)
            assert block[:8] == count.to_bytes(8, "little")
        print("consistent")
    """
    handle = sandbox.commands.run(script(code), background=True, timeout=0)
    eventually(lambda: sandbox.files.exists("counter"))
    for _ in range(5):
        (child,) = fork(sandbox)
        child.files.write("stop", "")
        assert child.commands.connect(handle.pid).wait().stdout == "consistent\n"
        child.kill()


@pytest.mark.slow
def test_a_guest_that_does_not_answer_is_still_paused_and_forked(server, sandbox):
    # Nothing else in the guest runs for a while, envd included.
    hog = "chrt -f 99 timeout 8 chrt -f 98 sh -c 'while :; do :; done'"
    start = f"echo -1 >/proc/sys/kernel/sched_rt_runtime_us; echo up; {hog} & {hog}; wait"
    next(iter(sandbox.commands.run(start, user="root", background=True)))
    time.sleep(2)
    (child,) = fork(sandbox)
    assert sandbox.pause()
    assert output(sandbox.connect(), "echo ok") == output(child, "echo ok") == "ok"


@pytest.mark.slow
def test_one_parent_is_forked_thirty_times_and_its_children_outlive_it(sandbox):
    children = []
    for number in range(30):
        sandbox.files.write("number", str(number))
        children += fork(sandbox)
    sandbox.kill()
    assert [child.files.read("number") for child in children] == [str(n) for n in range(30)]
    assert output(children[-1], f"{REREAD}; cat number") == "29"


@pytest.mark.parametrize("depth", [18, pytest.param(30, marks=pytest.mark.slow)])
def test_a_deep_chain_keeps_everything_and_is_compacted(server, sandbox, depth):
    for number in range(depth):
        output(sandbox, f"echo {number} >f{number}; echo {number} >>/dev/shm/all; sync")
        parent, (sandbox,) = sandbox, fork(sandbox)
        parent.kill()
    snapshot = sandbox.create_snapshot().snapshot_id
    eventually(lambda: server.durable(snapshot)["depth"] <= 14)
    for each in (sandbox, server.create(snapshot)):
        shown = output(each, f"{REREAD}; cat f{{0..{depth - 1}}} /dev/shm/all")
        assert shown.split() == [str(number) for number in range(depth)] * 2


@pytest.mark.slow
def test_one_call_forks_a_hundred(server, sandbox):
    sandbox.files.write("f", "shared")
    path = f"/sandboxes/{sandbox.sandbox_id}/fork"
    results = server.request("POST", path, json={"count": 100, "timeout": 900}).json()
    ids = {result["sandbox"]["sandboxID"] for result in results}
    assert len(ids) == 100
    assert {Sandbox.connect(each, **server.options).files.read("f") for each in ids} == {"shared"}


def test_a_second_snapshot_stores_only_what_changed(server, sandbox):
    Keeper.start(sandbox, 100)
    Keeper.checksum(sandbox)
    output(sandbox, "yes | head -c 100M >big; sync")
    first = server.durable(sandbox.create_snapshot().snapshot_id)["storedBytes"]
    output(sandbox, "head -c 1M /dev/urandom >small; sync")
    second = server.durable(sandbox.create_snapshot().snapshot_id)["storedBytes"]
    assert first > 200 << 20
    assert 1 << 20 < second - first < 16 << 20


def test_operations_that_race_on_one_sandbox_each_happen_whole(fake, fake_sandbox):
    server, sandbox = fake, fake_sandbox
    sandbox.files.write("f", "kept")

    def call(action):
        prefix = "/v2" if action == "connect" else ""
        return server.request("POST", f"{prefix}/sandboxes/{sandbox.sandbox_id}/{action}")

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(call, ["pause", "connect", "snapshots", "connect"] * 6))
    assert {response.status_code for response in responses} <= {200, 201, 204, 409}
    assert sandbox.connect().files.read("f") == "kept"
    assert {server.create(each).files.read("f") for each in server.snapshot_ids()} == {"kept"}
