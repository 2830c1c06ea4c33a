"""VMMs that are kept after a pause, and used again after a sandbox's end."""

import os
import signal

import pytest
from fakes.failures import failing
from harness.guest import REREAD, fork, output, script
from harness.server import memory_of
from harness.waiting import eventually
from hypothesis import given
from hypothesis import strategies as st

from agentenv import sdk
from agentenv.errors import VmmError
from agentenv.runtime.vmm import qemu_driver
from agentenv.runtime.vmm.pagemap import changed_pages
from agentenv.storage.layers.extents import make_extents, subtract, union

RELOAD_STEPS = (
    *("vmm.end_guest", "vmm.reset", "vmm.erase", "vmm.reload", "vmm.changed_memory"),
    *("blockd.compare", "blockd.fill", "network.reset"),
)
ranges = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 8)), max_size=6)


def kept(server):
    pools = server.node()["pools"]
    return pools["paused"], pools["used"]


def test_a_resume_continues_the_vmm_that_was_paused(fake, fake_sandbox):
    vm = fake.vm_of(fake_sandbox)
    for text in ("one", "two"):
        output(fake_sandbox, f"echo {text} >f; sync; echo {text} >/dev/shm/f")
        fake_sandbox.pause()
        assert (kept(fake), vm.is_executing) == ((1, 0), False)
        assert fake.vm_of(fake_sandbox.connect()) is vm
        assert output(fake_sandbox, "cat f /dev/shm/f").split() == [text, text]


@pytest.mark.parametrize("loss", ["crash", "restart", "still a layer"])
def test_a_paused_sandbox_does_not_depend_on_its_kept_vmm(own_fake, loss):
    server = own_fake()
    sandbox = server.create()
    output(sandbox, "echo work >/dev/shm/f")
    vm = server.vm_of(sandbox)
    with failing("layer.pack", VmmError("injected"), times=None if loss == "still a layer" else 0):
        server.pause_without_waiting(sandbox)
        if loss != "still a layer":
            eventually(lambda: server.info(sandbox)["durability"] == "durable")
        if loss == "crash":
            vm.crash()
            eventually(lambda: vm.id not in server.host.vms)
        elif loss == "restart":
            server.restart(signal.SIGKILL)
        assert server.vm_of(sandbox.connect()) is not vm
    assert output(sandbox, "cat /dev/shm/f") == "work"
    eventually(lambda: vm.id not in server.host.vms)


def test_a_vmm_that_is_only_a_layer_takes_no_cpu(fake, fake_sandbox):
    output(fake_sandbox, "echo work >/dev/shm/f")
    vm = fake.vm_of(fake_sandbox)
    with failing("layer.pack", VmmError("injected"), times=None):
        fake.hibernate(fake_sandbox)
        assert output(fake_sandbox, "cat /dev/shm/f") == "work"
        assert (vm.id in fake.host.vms, vm.jail.process.is_suspended) == (True, True)
    eventually(lambda: vm.id not in fake.host.vms)


def test_a_used_vmm_serves_only_its_own_key_and_has_nothing_of_its_last_sandbox(fake):
    first = fake.create(allow_internet_access=False)
    output(first, "echo secret >f; sync; echo secret >/dev/shm/f")
    vm = fake.vm_of(first)
    vm.slot.refusals["tcp 192.0.2.1:80"] += 1
    first.kill()
    with fake.other_key() as key:
        assert fake.vm_of(fake.create(api_key=key)) is not vm

    second = fake.create()
    assert fake.vm_of(second) is vm
    assert not any(map(second.files.exists, ("f", "/dev/shm/f")))
    assert (vm.slot.policy.internet, fake.refusals(second)) == (True, {})
    assert not first.is_running()


def test_rewinds_and_groups_of_forks_go_on_in_the_same_vmms(fake, fake_sandbox):
    output(fake_sandbox, "echo start >f; sync")
    snapshot, seen = fake_sandbox.create_snapshot().snapshot_id, set()
    own = fake.vm_of(fake_sandbox)
    for _ in range(4):
        output(fake_sandbox, "echo later >f; sync")
        sdk.rewind(fake_sandbox, snapshot)
        assert output(fake_sandbox, "cat f") == "start"
        seen.add(fake.vm_of(fake_sandbox))
        eventually(lambda: kept(fake) == (0, 1))
    assert seen == {own}

    groups = []
    for number in range(2):
        output(fake_sandbox, f"echo {number} >f; sync")
        children = fork(fake_sandbox, 3)
        assert [output(child, "cat f; echo own >f; sync") for child in children] == [
            str(number)
        ] * 3
        groups.append(set(map(fake.vm_of, children)))
        for child in children:
            child.kill()
    assert groups[0] == groups[1]


@pytest.mark.parametrize("step", RELOAD_STEPS)
def test_a_reload_that_fails_costs_only_its_vmm(fake, fake_sandbox, step):
    output(fake_sandbox, "echo old >/dev/shm/f")
    vm = fake.vm_of(fake_sandbox)
    with failing(step, VmmError("injected")) as failed:
        fake_sandbox.kill()
        sandbox = fake.create()
    assert failed
    assert vm.id not in fake.host.vms
    assert not sandbox.files.exists("/dev/shm/f")


def test_what_is_kept_gives_way_before_a_sandbox_hibernates_or_a_start_is_refused(own_fake):
    server = own_fake(AENV_ADMISSION_RESERVE_MIB=100)
    running, paused, killed = server.create(), server.create(), server.create()
    paused.pause()
    killed.kill()
    assert kept(server) == (1, 1)
    server.host.load.free_bytes = 290 << 20
    eventually(lambda: kept(server) == (0, 0))
    assert not server.info(running)["hibernatedAt"]
    running.pause()
    assert kept(server) == (0, 0)
    assert output(paused.connect(), "echo ok") == "ok"


def test_nothing_is_kept_where_the_pools_are_off(own_fake):
    server = own_fake(AENV_POOL_HIGH_WATERMARK=0)
    server.create().pause()
    server.create().kill()
    eventually(lambda: not server.vmms())


def test_a_used_vmm_runs_no_code_of_its_last_guest_even_from_memory_that_was_given_back(server):
    write = """
        import os
        for n in range(60):
            fd = os.open(f"/dev/shm/{n}", os.O_WRONLY | os.O_CREAT, 0o755)
            os.write(fd, open("%s", "rb").read().ljust(1 << 19, b"x"))
    """
    statuses = "for n in $(seq 0 59); do /dev/shm/$n; echo $?; done | uniq"
    parent = server.create()
    output(parent, script(write % "/bin/true"))
    snapshot = parent.create_snapshot().snapshot_id

    first = server.create(snapshot)
    assert output(first, f"{script(write % '/bin/false')}; {statuses}") == "1"
    pid = server.vmm_of(first)
    before = memory_of(pid)
    # The host takes these pages back, and they are then the snapshot's again.
    output(first, "rm /dev/shm/*")
    eventually(lambda: memory_of(pid) < before - (12 << 20))
    first.kill()

    second = server.create(snapshot)
    assert (server.vmm_of(second), output(second, statuses)) == (pid, "0")


def test_a_real_used_vmm_has_no_file_process_message_or_refusal_of_its_last_sandbox(server):
    probe = "timeout 1 bash -c ': </dev/tcp/198.51.100.7/80' 2>/dev/null || true"
    first = server.create(allow_internet_access=False)
    output(
        first, f"echo secret >f; sync; {probe}; sleep 1000 & echo '<0>secret' | sudo tee /dev/kmsg"
    )
    pid, seed = server.vmm_of(first), output(first, "head -c 16 /dev/urandom | base64")
    first.kill()

    second = server.create()
    assert server.vmm_of(second) == pid
    assert output(second, "head -c 16 /dev/urandom | base64") != seed
    assert output(second, f"{REREAD}; {probe}; ls; pgrep sleep; sudo dmesg | grep secret; :") == ""
    assert server.refusals(second) == {}
    assert "secret" not in server.request("GET", f"/sandboxes/{second.sandbox_id}/logs").text
    # Its guest's own end is still told from a reset.
    sdk.run(second, "echo b >/proc/sysrq-trigger", user="root", timeout=60)
    assert sdk.ending(second).reason == "guest_shutdown"


def test_an_idle_emulator_gives_its_translated_code_back_and_its_guest_runs_on(own_server):
    server = own_server(AENV_SANDBOX_RECLAIM_AFTER_SECS=2)
    sandbox = server.create()
    output(sandbox, "python3 -c 'import json'; sleep 1000 & echo kept >/dev/shm/f")
    pid = server.vmm_of(sandbox)
    before = memory_of(pid)
    eventually(lambda: server.vmm_of(sandbox) != pid)
    assert memory_of(server.vmm_of(sandbox)) < before / 2
    assert output(sandbox, "pgrep -c sleep; cat /dev/shm/f").split() == ["1", "kept"]
    assert server.info(sandbox)["hibernatedSeconds"] == 0


def test_an_idle_guest_takes_no_scattered_free_pages_to_its_fresh_emulator(own_server):
    scatter = """
        import mmap, os, time
        memory = mmap.mmap(-1, 4000 * 4096, flags=mmap.MAP_PRIVATE)
        for page in range(4000):
            memory.write(b"%-4096s" % (b"odd page" if page % 2 else b"even page"))
        for page in range(0, 4000, 2):
            memory.madvise(mmap.MADV_DONTNEED, page * 4096, 4096)
        if os.fork():
            os._exit(0)
        time.sleep(1000)
    """
    server = own_server(AENV_SANDBOX_RECLAIM_AFTER_SECS=2)
    sandbox = server.create()
    output(sandbox, f"{script(scatter)} >/dev/null 2>&1")
    pid = server.vmm_of(sandbox)
    eventually(lambda: server.vmm_of(sandbox) != pid)
    # While this request is open, the guest does not move again.
    busy = sandbox.commands.run("sleep 100", background=True)
    pid = server.vmm_of(sandbox)
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        extents = changed_pages(pid, "memory").extents.tolist()
        private = b"".join(os.pread(memory.fileno(), size, at) for _, size, _, at in extents)
    busy.kill()
    assert private.count(b"%-4096s" % b"odd page") >= 2000
    # Of the 2000, each CPU keeps a few hundred to itself, where another cannot reach them.
    assert private.count(b"%-4096s" % b"even page") < 600


def covered(extents):
    return [
        at for offset, length, _, _ in extents.tolist() for at in range(offset, offset + length)
    ]


def extents_of(pairs):
    return make_extents([at for at, _ in pairs], [length for _, length in pairs], 0, 0)


@given(ranges, ranges)
def test_ranges_unite_and_subtract_as_sets_do(one, other):
    one, other = extents_of(one), extents_of(other)
    assert covered(union(one, other)) == sorted({*covered(one), *covered(other)})
    assert covered(subtract(union(one), union(other))) == sorted(
        {*covered(one)} - {*covered(other)}
    )


def test_memory_above_the_devices_is_erased_at_its_own_address():
    across = make_extents((3 << 30) - 4096, 8192, 0, 0)
    assert list(qemu_driver._erasures(across)) == [
        b"memset %d 4096 0\n" % address for address in ((3 << 30) - 4096, 4 << 30)
    ]
