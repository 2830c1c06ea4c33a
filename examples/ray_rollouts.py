"""Starts sandboxes' servers on a Ray cluster, and scores rollouts from Ray tasks.

Needs `pip install . ray e2b` on each worker. With no cluster, Ray starts one on this machine.
"""

import ray
from e2b import CommandExitException, Sandbox

from agentenv.sdk.ray import Options, start

# The task: a pipeline that prints the most frequent word in a file.
WORDS, ANSWER = "pear fig plum fig apple fig pear", "fig"
# In training, these come from the policy.
ATTEMPTS = [
    "sort words | head -1",
    "uniq -c words | sort -rn | awk 'NR == 1 {print $2}'",
    "sort words | uniq -c | sort -rn | awk 'NR == 1 {print $2}'",
    "rm words; cat words",
]


def rollout(options: Options, sandbox_id: str, attempt: str) -> float:
    """Run an attempt in a fork, and return its reward. This is a Ray task."""
    with Sandbox.connect(sandbox_id, **options) as sandbox:
        try:
            return float(sandbox.commands.run(attempt, timeout=300).stdout.strip() == ANSWER)
        except CommandExitException:
            return 0.0


def main() -> None:
    """Start the servers, fork the task, and print each attempt's reward."""
    with start() as cluster, Sandbox.create(timeout=900, **cluster.options) as parent:
        parent.files.write("words", "\n".join(WORDS.split()))
        forks = parent.fork(count=len(ATTEMPTS), timeout=900)
        tasks = []
        for attempt, fork in zip(ATTEMPTS, forks, strict=True):
            if isinstance(fork, Exception):
                raise fork
            tasks.append(ray.remote(rollout).remote(cluster.options, fork.sandbox_id, attempt))
        for attempt, reward in zip(ATTEMPTS, ray.get(tasks), strict=True):
            print(f"{reward:.2f}  {attempt}")


if __name__ == "__main__":
    main()
