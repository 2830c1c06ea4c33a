"""A best-first search over a live program's states, with one sandbox that is rewound to each.

The program is a lock whose state is only in its memory, and whose moves cannot be undone.

Needs `pip install e2b`, this package, and the variables that `aenv serve` prints.
"""

import heapq
import shlex

from e2b import Sandbox

from agentenv import sdk

GOAL = 10
LOCK = """
value = 1
while True:
    value = eval(f"{value} {open('move').read()}")
    with open("state", "w") as state:
        print(value, file=state)
"""
# In training, these come from the policy, and the distance from a value model.
MOVES = ["* 3", "+ 1"]


def play(sandbox: Sandbox, move: str) -> int:
    """Make a move, and return the lock's new state."""
    move = shlex.quote(move)
    return int(sandbox.commands.run(f"echo {move} | tee -a moves >move; cat state").stdout)


def search(sandbox: Sandbox, root: str) -> str:
    """Return the snapshot in which the lock is open."""
    frontier = [(GOAL, root)]
    while True:
        _, node = heapq.heappop(frontier)
        for move in MOVES:
            sdk.rewind(sandbox, node)
            value = play(sandbox, move)
            child = sandbox.create_snapshot().snapshot_id
            if value == GOAL:
                return child
            heapq.heappush(frontier, (abs(GOAL - value), child))


def main() -> None:
    """Start the lock, search, and print the moves that open it."""
    with Sandbox.create(timeout=900) as sandbox:
        sandbox.commands.run(f"mkfifo move state; python3 -c {shlex.quote(LOCK)} & true")
        root = sandbox.create_snapshot().snapshot_id
        try:
            found = search(sandbox, root)
            print(f"explored {len(sdk.tree(sandbox))} states")
            sdk.prune(sandbox, root, keep=[found])
            print(f"kept {len(sdk.tree(sandbox))}")
            print("moves:", ", ".join(sandbox.files.read("moves").splitlines()))
            for change in sdk.diff(sandbox, root, found, "/home"):
                print(change.change, change.path)
        finally:
            sdk.prune(sandbox, root)


if __name__ == "__main__":
    main()
