import os
import signal
import subprocess
import sys
import time

import pytest
from harness.fetch import ROOT
from harness.server import clean_environment
from harness.waiting import eventually

CASES = [([1, 2, 9], 2), ([9, 1, 2], 2), ([1, 2, 4, 9], 3), ([4, 9, 1, 2], 3)]


def start(server, *arguments):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT / "examples",
        env=clean_environment(**server.exports),
        stdout=subprocess.PIPE,
        text=True,
    )


def printed_by(process):
    printed, _ = process.communicate()
    assert process.returncode == 0
    return printed


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        (["-c", "import rollouts as r; r.ATTEMPTS = r.ATTEMPTS[::5]; r.main()"], 4),
        pytest.param(["rollouts.py"], 16, marks=pytest.mark.slow),
    ],
    ids=["a few", "all"],
)
def test_each_rollout_gets_the_reward_that_its_own_patch_earns(server, arguments, count):
    printed = printed_by(start(server, *arguments))
    before, *rollouts = [line.split("  ") for line in printed.splitlines()]
    assert before == ["0.25", "before any patch"]
    assert len({attempt for _, attempt in rollouts}) == count
    for reward, attempt in rollouts:
        passed = [eval(attempt, {"values": values}) == median for values, median in CASES]
        assert float(reward) == sum(passed) / 4
    assert "1.00" in dict(rollouts)
    assert server.sandbox_ids() == []


def test_a_grpo_group_scores_a_wrecked_guest_but_runs_a_crashed_vmm_again(server):
    def forks():
        query = "select vm_id from sandboxes join sandbox_metadata on id = sandbox_id"
        query += " where key like 'agentenv-group-%'"
        return len(found := server.query(query)) >= 3 and found

    earlier = server.query("select count(*) from endings where kind = 'vmm_crash'")[0][0]
    process = start(server, "grpo.py")
    found, running = eventually(forks), server.helpers()
    pids = [pid for (vm_id,) in found if (pid := running.get(f"vms/{vm_id}"))]
    # Stopped first, so that they die with their attempts under way.
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(1)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    rows = [line.split()[1:4:2] for line in printed_by(process).splitlines()[1:]]
    assert rows == [["1.00", "+1.73"], *[["0.00", "-0.58"]] * 3]
    assert server.query("select count(*) from endings where kind = 'vmm_crash'")[0][0] > earlier
    assert (server.sandbox_ids(), server.snapshot_ids()) == ([], [])


SCORE_GROUP = """
import asyncio, sys, grpo
grpo.SECONDS = 8
async def main():
    parent, start = await grpo.set_up({"run": "test"})
    print(*await grpo.rewards_of(parent, start, sys.argv[1:]))
    await grpo.aio.clean({"run": "test"})
asyncio.run(main())
"""
SOLUTION = "echo 'from statistics import median' >src/stats.py"
# The fake host has no disks that can be read.
WITHOUT_GRADING = "import asyncio, grpo; grpo.grade = lambda *_: asyncio.sleep(0, 1.0)\n"


def test_a_grpo_group_scores_nothing_for_whatever_wrecks_its_own_guest(server):
    wrecks = "rm -r src", "sudo rm -rf /*", "while :; do :; done"
    wrecks += ("echo o | sudo tee /proc/sysrq-trigger; sleep 9",)
    attempts = [f"{SOLUTION}; {wreck}" for wreck in wrecks]
    count = "select count(*) from endings where metadata not like '%grader%'"
    earlier = server.query(count)[0][0]
    printed = printed_by(start(server, "-c", SCORE_GROUP, SOLUTION, *attempts))
    assert printed == "1.0 0.0 0.0 0.0 0.0\n"
    # The parent and five forks: none was run again.
    assert server.query(count)[0][0] == earlier + 6


def test_an_attempt_that_crashes_its_vmm_on_every_try_does_not_lose_its_group(fake):
    process = start(fake, "-c", WITHOUT_GRADING + SCORE_GROUP, "true", "sleep 900")
    crashed = set()
    while process.poll() is None:
        for vm in list(fake.host.vms.values()):
            if vm.guest and any("900" in str(command.steps) for command in vm.guest.running):
                crashed.add(vm.id)
                vm.crash()
        time.sleep(0.02)
    assert (printed_by(process), len(crashed)) == ("1.0 0.0\n", 3)


def test_a_trainer_that_is_killed_goes_on_from_its_checkpoint(fake):
    train = WITHOUT_GRADING + "grpo.ATTEMPTS, grpo.STEPS = ['true'], 3\n"
    die = "grpo.aio.clean = lambda _: exit(0); grpo.STEPS = 2\n"
    run = "asyncio.run(grpo.main())"
    assert printed_by(start(fake, "-c", train + die + run)).count("reward") == 2
    assert printed_by(start(fake, "-c", train + run)).count("reward") == 1
    assert (
        fake.sandbox_ids() == fake.snapshot_ids() == fake.listed("/run-checkpoints", "name") == []
    )


def test_a_tree_search_finds_the_way_and_leaves_nothing(server):
    assert printed_by(start(server, "tree_search.py")).splitlines() == [
        "explored 7 states",
        "kept 4",
        "moves: * 3, * 3, + 1",
        "added /home/user/moves",
    ]
    assert (server.sandbox_ids(), server.snapshot_ids()) == ([], [])
