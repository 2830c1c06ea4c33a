"""The task that the benchmark's guests work on: a git repository with a bug, and its tests.

The code is real, and needs no network: it is CPython's own `difflib` with its doctests, as the
base image has it.
"""

DIRECTORY = "/home/user/task"
_RIGHT, _WRONG = "return 2.0 \\* matches / length", "return 1.0 \\* matches / length"
_GIT = "git -c user.name=task -c user.email=task@example.org"

SET_UP = (
    f"mkdir {DIRECTORY} && cd {DIRECTORY} && cp /usr/lib/python3*/difflib.py ."
    f" && sed -i 's|{_RIGHT}|{_WRONG}|' difflib.py && git init -q && git add difflib.py"
    f" && {_GIT} commit -qm task && python3 -c 'import difflib'"
)
# What each row ends with: Python starts, imports a few modules, and calls the repository's code.
COMMAND = (
    f"cd {DIRECTORY} && python3 -c 'import argparse, difflib, json, subprocess;"
    ' print(json.dumps(difflib.SequenceMatcher(None, "abcd", "bcde").ratio()))\''
)
FIX = f"sed -i 's|{_WRONG}|{_RIGHT}|' {DIRECTORY}/difflib.py"
# A rollout's steps, as a policy might take them.
STEPS = [
    f"cd {DIRECTORY} && {step}"
    for step in (
        "ls -l && git log --oneline",
        COMMAND,
        "grep -n ratio difflib.py",
        "sed -n 25,60p difflib.py",
        "python3 -c 'import difflib; print(difflib._calculate_ratio(3, 8))'",
        FIX,
        "git diff",
        COMMAND,
        "git status --short",
        f"{_GIT} commit -qam fix",
    )
]
# It fails until the bug is fixed.
GRADE = f"cd {DIRECTORY} && python3 -m doctest difflib.py"
