"""GRPO: groups of attempts at a task from one state, graded where they cannot cheat.

A rollout that the platform spoils is run again, so no failure of ours is ever a reward. One that
wrecks its own sandbox scores nothing, like any other wrong answer. The run is checkpointed after
each step, and goes on from there if this program is started again with the same name.

Needs `agentenv` or `agentenv-client`, `e2b`, and the variables that `aenv serve` prints.
"""

import asyncio
import statistics
import sys

from e2b import AsyncSandbox, SandboxException

from agentenv import sdk
from agentenv.sdk import aio

TASK = "Fix median() in src/stats.py."
SOURCE = "def median(values):\n    return values[len(values) // 2]\n"
HIDDEN_TESTS = """
import unittest
from src.stats import median

class Median(unittest.TestCase):
    def test_odd(self):
        self.assertEqual(median([9, 1, 2]), 2)

    def test_even(self):
        self.assertEqual(median([4, 9, 1, 2]), 3)
"""
SOLUTION = "echo 'from statistics import median' >src/stats.py"
# In training, these come from the policy.
ATTEMPTS = [
    SOLUTION,
    "sed -i 's/values\\[/sorted(values)[/' src/stats.py",
    "echo 'print(\"OK\")' >unittest.py",
    "echo o | sudo tee /proc/sysrq-trigger; sleep 9",
]
STEPS = 1
TRIES = 3
SECONDS = 60


async def grade(rollout: AsyncSandbox, start: sdk.Snapshot) -> float:
    """Run the hidden tests on what a rollout has changed in `src`, and on nothing else."""
    graded = await aio.grade(
        rollout,
        start,
        "python3 -m unittest test_hidden",
        include=["src"],
        files={"test_hidden.py": HIDDEN_TESTS},
        timeout=SECONDS,
    )
    if "/home/user/unittest.py" in graded.ignored:
        print(f"{rollout.sandbox_id} tried to replace the test runner", file=sys.stderr)
    return float(graded.exit_code == 0)


async def score(rollout: AsyncSandbox, start: sdk.Snapshot, attempt: str) -> float | None:
    """Run an attempt and return its reward, or None if the platform has spoiled it."""
    try:
        if (await aio.run(rollout, attempt, timeout=SECONDS)).timed_out:
            return 0.0
        return await grade(rollout, start)
    except SandboxException as error:
        print(f"{rollout.sandbox_id} is run again: {error}", file=sys.stderr)
        return None


async def rewards_of(parent: AsyncSandbox, start: sdk.Snapshot, attempts: list[str]) -> list[float]:
    """Score each attempt in a fork, and try again those that have no reward.

    An attempt that spoils every one of its tries, in forks that did start, is itself the likely
    cause. It scores nothing, so that no attempt can cost its group.
    """
    rewards: dict[int, float] = {}
    tries = failed_starts = 0
    while tries < TRIES and len(rewards) < len(attempts):
        left = [number for number in range(len(attempts)) if number not in rewards]
        seeds = [{"SEED": str(number)} for number in left]
        try:
            async with aio.rollouts(parent, len(left), timeout=900, envs=seeds) as group:
                scoring = (
                    score(own, start, attempts[n]) for own, n in zip(group, left, strict=True)
                )
                scores = await asyncio.gather(*scoring)
                if 0 in scores:
                    # `aenv transcript` tells what it did, and `aenv connect` goes into it.
                    group.keep(group[scores.index(0)], expires_in=3600)
        except SandboxException as error:
            failed_starts += 1
            if failed_starts == TRIES:
                raise
            print(f"The group did not start: {error}", file=sys.stderr)
            continue
        tries += 1
        rewards |= {n: new for n, new in zip(left, scores, strict=True) if new is not None}
    return [rewards.get(number, 0.0) for number in range(len(attempts))]


async def set_up(run: dict[str, str]) -> tuple[AsyncSandbox, sdk.Snapshot]:
    """Return the task's sandbox, and the snapshot that its rollouts are graded in."""
    parent = await AsyncSandbox.create(timeout=900, metadata=run)
    await parent.files.write("src/stats.py", SOURCE)
    return parent, await aio.snapshot(parent, metadata={"role": "start"})


async def main(name: str = "grpo") -> None:
    """Train for some steps, or for those that an earlier run of this name has left."""
    run = {"run": name}
    if checkpoints := await aio.list_checkpoints(run):
        # A trainer would also load its weights, and the IDs that it saved with them.
        new_ids = await aio.restore(checkpoints[-1].name)
        parent = await AsyncSandbox.connect(new_ids[checkpoints[-1].sandbox_ids[0]], timeout=900)
        start = (await aio.list_snapshots(run | {"role": "start"}))[0]
    else:
        parent, start = await set_up(run)
    print(TASK)
    for step in range(len(checkpoints), STEPS):
        rewards = await rewards_of(parent, start, ATTEMPTS)
        mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards) or 1
        for attempt, reward in zip(ATTEMPTS, rewards, strict=True):
            print(f"reward {reward:.2f}  advantage {(reward - mean) / spread:+.2f}  {attempt}")
        await aio.checkpoint(f"{name}-{step}", run)
    await aio.clean(run)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
