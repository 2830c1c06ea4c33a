"""VMMs that are prepared ahead of need."""

import time
from pathlib import Path

import pytest
from fakes.envd import PRELOADED
from harness.guest import output
from harness.waiting import eventually

from agentenv.runtime.capacity.pools import Demand
from agentenv.runtime.capacity.rehearsal import IN_DEMAND_AFTER_CREATES

STAT = "cat /sys/block/vda/stat"


def make_busy(server, template=None, **arguments):
    """Have more sandboxes at once than finished ones can serve."""
    for _ in range(IN_DEMAND_AFTER_CREATES + server.node()["pools"]["used"]):
        server.create(template, **arguments)
    return eventually(server.full_pools, 120)


def test_a_warm_vm_becomes_a_sandbox_like_any_other(server):
    assert make_busy(server)["warm"] >= 1
    waiting = server.vmms() - set(map(server.vmm_of, map(server.connect, server.sandbox_ids())))
    ticks = {pid: Path(f"/proc/{pid}/stat").read_text().split()[13] for pid in waiting}
    time.sleep(3)
    assert ticks == {pid: Path(f"/proc/{pid}/stat").read_text().split()[13] for pid in waiting}
    assert {Path(f"/proc/{pid}/stat").read_text().split()[2] for pid in waiting} == {"T"}

    closed = server.create(allow_internet_access=False, envs={"TASK": "7"})
    assert server.vmm_of(closed) in waiting
    before = time.time()
    now, *rest = output(closed, "date +%s.%N; echo $TASK $E2B_SANDBOX_ID").split()
    assert before - 1 < float(now) < time.time() + 1
    assert rest == ["7", closed.sandbox_id]
    assert not closed.commands.list()
    output(closed, "(: </dev/tcp/198.51.100.7/80) 2>/dev/null || true")
    assert server.refusals(closed).keys() == {"tcp 198.51.100.7:80"}

    # The next ones were prepared with that policy, and must not keep it.
    assert make_busy(server, allow_internet_access=False)["warm"] >= 1
    waiting, opened = server.vmms(), server.create()
    assert server.vmm_of(opened) in waiting
    output(opened, "timeout 1 bash -c ': </dev/tcp/198.51.100.7/80' 2>/dev/null || true")
    assert server.refusals(opened) == {}
    assert len({output(each, "head -c 16 /dev/urandom | base64") for each in (closed, opened)}) == 2


@pytest.mark.parametrize("reloads", [False, True])
def test_a_users_snapshot_is_loaded_ahead_exactly_and_not_kept_once_deleted(own_fake, reloads):
    server = own_fake()
    server.host.driver.reloads = reloads
    parent = server.create()
    snapshot = parent.create_snapshot().snapshot_id
    for _ in range(IN_DEMAND_AFTER_CREATES):
        output(server.create(snapshot), "echo again >>f")
    assert eventually(server.full_pools)["warm"] > 0
    waiting, child = server.vmms(), server.create(snapshot)
    assert server.vmm_of(child) in waiting
    assert output(child, "echo first >>f; cat f") == "first"

    eventually(server.full_pools)
    in_use = set(map(server.vmm_of, map(server.connect, server.sandbox_ids())))
    for pid in (dead := server.vmms() - in_use):
        server.kill_vmm(pid)
    eventually(lambda: dead.isdisjoint(server.vmms()))
    assert output(server.create(snapshot), "echo ok") == "ok"

    layers = len(server.query("select id from layers"))
    for sandbox_id in server.sandbox_ids():
        server.request("DELETE", f"/sandboxes/{sandbox_id}")
    server.request("DELETE", f"/templates/{snapshot}").raise_for_status()
    eventually(lambda: len(server.query("select id from layers")) < layers)
    assert server.node()["pools"]["warm"] == 0


def test_a_template_is_preloaded_for_the_key_whose_commands_showed_how(fake):
    paths = "/a /b /c /d"
    for _ in range(IN_DEMAND_AFTER_CREATES):
        sandbox = fake.create()
        output(sandbox, f"echo {paths}; touch rehearsed")
        sandbox.kill()
    eventually(fake.full_pools)
    sandbox = fake.create()
    assert (sandbox.files.read(PRELOADED), sandbox.files.exists("rehearsed")) == (paths, False)
    sandbox.pause()
    assert sandbox.connect().files.read(PRELOADED) == paths
    with fake.other_key() as key:
        assert not fake.create(api_key=key).files.exists(PRELOADED)


def test_a_command_finds_its_files_in_the_cache_of_a_template_that_is_in_demand(server):
    def sectors_read():
        sandbox = server.create()
        # It is as slow to get to its files as any command is on a crowded host.
        delay = "for file in issue debian_version; do : </etc/$file; sleep 3; done"
        command = f"{delay}; {STAT}; python3 -c 'import decimal'; {STAT}"
        counts = output(sandbox, command).splitlines()
        sandbox.kill()
        return int(counts[1].split()[2]) - int(counts[0].split()[2])

    cold, *_ = [sectors_read() for _ in range(IN_DEMAND_AFTER_CREATES)]
    eventually(server.full_pools, 300)
    assert sectors_read() < cold / 10


def test_a_pool_is_sized_by_the_largest_burst_that_it_remembers():
    demand, sizes = Demand(), []
    for now, count in ((0, 1), (10, 5), (20, 2), (65, 1), (75, 0), (85, 0), (130, 0)):
        for _ in range(count):
            demand.note(now)
        demand.forget(now - 60)
        sizes.append(demand.peak)
    assert sizes == [1, 5, 5, 5, 2, 1, 0]
