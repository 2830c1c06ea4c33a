"""One group of GRPO: several attempts at a task from the same state, each with its advantage.

A rollout that the platform spoils is run again, so no failure of ours is ever a reward. One that
wrecks its own sandbox scores nothing, like any other wrong answer.

Needs `pip install e2b`, this package, and the variables that `aenv serve` prints.
"""

import asyncio
import statistics
import sys

from e2b import AsyncSandbox, SandboxException

from agentenv.sdk import aio

TASK = "Put the three most frequent words of words.txt in top.txt, one a line."
WORDS = "b a c a d c a e c b a\n"
EXPECTED = ["a", "c", "b"]
SPLIT = "tr ' ' '\\n' <words.txt"
# In training, these come from the policy.
ATTEMPTS = [
    f"{SPLIT} | sort | uniq -c | sort -rn | head -3 | awk '{{print $2}}' >top.txt",
    f"{SPLIT} | sort -u | head -3 >top.txt",
    "no-such-tool words.txt",
    "echo o | sudo tee /proc/sysrq-trigger; sleep 9",
]
TRIES = 3
SECONDS = 60


async def score(sandbox: AsyncSandbox, attempt: str) -> float | None:
    """Run an attempt and return its reward, or None if the platform may have spoiled it."""
    try:
        if (await aio.run(sandbox, attempt, timeout=SECONDS)).timed_out:
            return 0
        answer = (await sandbox.files.read("top.txt")).split()
    except Exception as error:
        return 0 if await aio.fault(sandbox, error) == "workload" else None
    return sum(a == b for a, b in zip(answer, EXPECTED, strict=False)) / len(EXPECTED)


async def rewards_of(parent: AsyncSandbox, attempts: list[str]) -> list[float]:
    """Score each attempt in a fork, and try again those that have no reward.

    An attempt that spoils every one of its tries, in forks that did start, is itself the likely
    cause. It scores nothing, so that no attempt can cost its group.
    """
    rewards: dict[int, float] = {}
    tries = failed_starts = 0
    while tries < TRIES and len(rewards) < len(attempts):
        left = [number for number in range(len(attempts)) if number not in rewards]
        try:
            async with aio.rollouts(parent, len(left), timeout=900) as group:
                scores = await asyncio.gather(*map(score, group, (attempts[n] for n in left)))
        except SandboxException as error:
            failed_starts += 1
            if failed_starts == TRIES:
                raise
            print(f"The group did not start: {error}", file=sys.stderr)
            continue
        tries += 1
        rewards |= {n: new for n, new in zip(left, scores, strict=True) if new is not None}
    return [rewards.get(number, 0) for number in range(len(attempts))]


async def main() -> None:
    """Set the task up, and print each attempt's advantage."""
    async with await AsyncSandbox.create(timeout=900) as parent:
        await parent.files.write("words.txt", WORDS)
        rewards = await rewards_of(parent, ATTEMPTS)
    mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards) or 1
    print(TASK)
    for attempt, reward in zip(ATTEMPTS, rewards, strict=True):
        print(f"reward {reward:.2f}  advantage {(reward - mean) / spread:+.2f}  {attempt}")


if __name__ == "__main__":
    asyncio.run(main())
