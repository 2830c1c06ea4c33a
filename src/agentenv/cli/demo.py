"""The job of `aenv demo`: one task, a group of forks that each attempt it, and their grades."""

import secrets
import shlex
from concurrent.futures import ThreadPoolExecutor

from agentenv.cli.terminal import print_result, progress
from agentenv.client import ApiError, Client

_SECONDS = 300
_LIFETIME_SECONDS = 3600
_SOURCE = "def median(values):\n    return values[len(values) // 2]\n"
_HIDDEN_TESTS = b"""
import unittest
from src.stats import median

class Median(unittest.TestCase):
    def test_odd(self):
        self.assertEqual(median([9, 1, 2]), 2)

    def test_even(self):
        self.assertEqual(median([4, 9, 1, 2]), 3)
"""
# In training, these come from the policy.
_ATTEMPTS = {
    "fixes the bug": "echo 'from statistics import median' >src/stats.py",
    "fixes half of it": r"sed -i 's/values\[/sorted(values)[/' src/stats.py",
    "replaces the test runner": "echo 'print(\"OK\")' >unittest.py",
    "powers its machine off": "echo o | sudo tee /proc/sysrq-trigger; sleep 60",
}


def _score(client: Client, rollout: str, start: str, attempt: str) -> int:
    """Run an attempt in its fork, and grade its changes to `src` in a clean sandbox."""
    client.run(rollout, attempt, _SECONDS)
    tests = {"test_hidden.py": _HIDDEN_TESTS}
    command = "python3 -m unittest test_hidden"
    graded = client.grade(rollout, command, _SECONDS, tests, start=start, include=["src"])
    return int(graded["exitCode"] == 0)


def _score_group(client: Client, run: dict[str, str]) -> None:
    progress("Setting a task up: fix median() in src/stats.py")
    body = {"timeout": _LIFETIME_SECONDS, "metadata": run}
    parent = client.call("POST", "/v2/sandboxes", body)["sandboxID"]
    client.run(parent, f"mkdir src; printf %s {shlex.quote(_SOURCE)} >src/stats.py", _SECONDS)
    start = client.snapshot(parent)["snapshotID"]

    progress(f"Forking its sandbox into {len(_ATTEMPTS)} rollouts, and grading each")
    rollouts = []
    for fork in client.fork(parent, [{}] * len(_ATTEMPTS), _LIFETIME_SECONDS):
        if "error" in fork:
            raise ApiError(fork["error"]["code"], fork["error"]["message"])
        rollouts.append(fork["sandbox"]["sandboxID"])
    with ThreadPoolExecutor(len(rollouts)) as pool:
        rewards = [
            pool.submit(_score, client, rollout, start, attempt)
            for rollout, attempt in zip(rollouts, _ATTEMPTS.values(), strict=True)
        ]
        for reward, rollout, description in zip(rewards, rollouts, _ATTEMPTS, strict=True):
            print_result(f"reward {reward.result()}  {rollout}  {description}")


def run(client: Client) -> None:
    """Score a group of rollouts, print their rewards, and delete all that this has made."""
    labels = {"run": f"demo-{secrets.token_hex(4)}"}
    try:
        _score_group(client, labels)
    finally:
        list(client.clean(labels, keep_checkpoints=False))
