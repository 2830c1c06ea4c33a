"""Sets a task up once, forks it into 16 sandboxes, and tries a different patch in each.

Needs `pip install e2b`, and the variables that `aenv serve` prints.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from e2b import CommandExitException, Sandbox

REPOSITORY = "/home/user/task"
BUG = "values[len(values) // 2]"
MODULE = f"def median(values):\n    return {BUG}\n"
TESTS = """\
import unittest
from stats import median

class Median(unittest.TestCase):
    def test_sorted(self): self.assertEqual(median([1, 2, 9]), 2)
    def test_unsorted(self): self.assertEqual(median([9, 1, 2]), 2)
    def test_even(self): self.assertEqual(median([1, 2, 4, 9]), 3)
    def test_even_unsorted(self): self.assertEqual(median([4, 9, 1, 2]), 3)
"""
# In training, these come from the policy.
ATTEMPTS = [
    f"({order}[{low}] + {order}[{high}]) / 2"
    for order in ("values", "sorted(values)")
    for low in ("len(values) // 2", "(len(values) - 1) // 2", "0", "1")
    for high in ("len(values) // 2", "-1")
]


def reward(sandbox: Sandbox) -> float:
    """Return the share of the tests that pass."""
    try:
        report = sandbox.commands.run("python -m unittest -v", cwd=REPOSITORY, timeout=300).stderr
    except CommandExitException as failure:
        report = failure.stderr
    return report.count("... ok") / TESTS.count("def test")


def rollout(sandbox: Sandbox, attempt: str) -> float:
    """Apply an attempt as a patch, and return its reward."""
    patch = (
        f"--- a/stats.py\n+++ b/stats.py\n@@ -2 +2 @@\n-    return {BUG}\n+    return {attempt}\n"
    )
    sandbox.files.write("/tmp/attempt.patch", patch)
    sandbox.commands.run("git apply --unidiff-zero /tmp/attempt.patch", cwd=REPOSITORY, timeout=300)
    return reward(sandbox)


def main() -> None:
    """Set the task up, fork it, and print each attempt's reward."""
    with ExitStack() as sandboxes:
        parent = sandboxes.enter_context(Sandbox.create(timeout=900))
        parent.files.write(f"{REPOSITORY}/stats.py", MODULE)
        parent.files.write(f"{REPOSITORY}/test_stats.py", TESTS)
        parent.commands.run("git init -q && git add .", cwd=REPOSITORY)
        print(f"{reward(parent):.2f}  before any patch")

        # Without a timeout, a fork lives for 15 seconds.
        results = parent.fork(count=len(ATTEMPTS), timeout=900)
        forks = [sandboxes.enter_context(fork) for fork in results if isinstance(fork, Sandbox)]
        if failures := [result for result in results if isinstance(result, Exception)]:
            raise failures[0]
        with ThreadPoolExecutor(len(forks)) as pool:
            for attempt, score in zip(ATTEMPTS, pool.map(rollout, forks, ATTEMPTS), strict=True):
                print(f"{score:.2f}  {attempt}")


if __name__ == "__main__":
    main()
