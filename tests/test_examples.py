import subprocess
import sys

from harness.fetch import ROOT
from harness.server import clean_environment

CASES = [([1, 2, 9], 2), ([9, 1, 2], 2), ([1, 2, 4, 9], 3), ([4, 9, 1, 2], 3)]


def test_each_rollout_gets_the_reward_that_its_own_patch_earns(server):
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "rollouts.py"],
        env=clean_environment(**server.exports),
        text=True,
    )
    before, *rollouts = [line.split("  ") for line in printed.splitlines()]
    assert before == ["0.25", "before any patch"]
    assert len({attempt for _, attempt in rollouts}) == 16
    for reward, attempt in rollouts:
        passed = [eval(attempt, {"values": values}) == median for values, median in CASES]
        assert float(reward) == sum(passed) / 4
    assert "1.00" in dict(rollouts)
    assert server.sandbox_ids() == []
