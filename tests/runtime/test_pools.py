"""VMMs that are prepared ahead of need."""

import time
from pathlib import Path

from harness.guest import output
from harness.waiting import eventually

from agentenv.runtime.capacity.pools import Demand
from agentenv.runtime.capacity.rehearsal import IN_DEMAND_AFTER_CREATES


def make_busy(server, template=None, **arguments):
    for _ in range(IN_DEMAND_AFTER_CREATES):
        server.create(template, **arguments).kill()
    return eventually(server.full_pools, 120)


def test_a_warm_vm_becomes_a_sandbox_like_any_other(server):
    assert make_busy(server)["warm"] >= 1
    waiting = server.vmms()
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


def test_a_users_snapshot_is_staged_but_never_run_ahead_nor_kept_once_deleted(fake, fake_sandbox):
    server, sandbox = fake, fake_sandbox
    snapshot = sandbox.create_snapshot().snapshot_id
    server.durable(snapshot)
    sandbox.kill()
    pools = make_busy(server, snapshot)
    assert (pools["warm"], pools["staged"] > 0) == (0, True)

    for pid in (dead := server.vmms()):
        server.kill_vmm(pid)
    eventually(lambda: dead.isdisjoint(server.vmms()))
    child = server.create(snapshot)
    assert output(child, "echo ok") == "ok"

    child.kill()
    layers = len(server.query("select id from layers"))
    server.request("DELETE", f"/templates/{snapshot}").raise_for_status()
    eventually(lambda: len(server.query("select id from layers")) < layers)
    assert server.node()["pools"]["staged"] == 0


def test_a_pool_is_sized_by_the_largest_burst_that_it_remembers():
    demand, sizes = Demand(), []
    for now, count in ((0, 1), (10, 5), (20, 2), (65, 1), (75, 0), (85, 0), (130, 0)):
        for _ in range(count):
            demand.note(now)
        demand.forget(now - 60)
        sizes.append(demand.peak)
    assert sizes == [1, 5, 5, 5, 2, 1, 0]
