"""The main job on real input: score patches to a real project, each in a fork of one sandbox.

Everything goes through the unmodified E2B SDK. For a slow host, AENV_TEST_GROUP_SIZE sets the
number of forks, and AENV_TEST_SHORT=1 runs only the project's tests of the buggy function.
"""

import difflib
import itertools
import os
import re
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import CommandExitException, Sandbox, Template
from harness.real_repository import DOWNLOADS, SDIST, VERSION

# In the lab, a guest is hundreds of times slower than the host.
SECONDS = 7200
pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * SECONDS)]

SELECTION, TESTS = ("ordinal", 122) if os.environ.get("AENV_TEST_SHORT") else ("test", 455)
PYTEST = f"python3 -m pytest -q --tb=no --assert=plain -p no:cacheprovider -k {SELECTION}"
DOCKERFILE = f"""\
FROM e2bdev/base
COPY wheels /opt/wheels
RUN pip install --no-index --no-compile --find-links /opt/wheels pytest
COPY --chown=user inflection-{VERSION} /srv/inflection
WORKDIR /srv/inflection
RUN {PYTEST}
USER user
"""
MODULE = "inflection/__init__.py"

ORIGINAL = "    if number % 100 in (11, 12, 13):\n"
# It gives "111st" and "112nd".
BUG = "    if number in (11, 12, 13):\n"
# What each fork puts in the bug's place, and how many tests then fail.
ATTEMPTS = [
    ("    if 11 <= number % 100 <= 13:\n", 0),
    ("    if number % 10 in (1, 2, 3):\n", 40),
    (BUG, 12),
    ("    if number % 100 in (11, 12):\n", 8),
    ("    if number % 100 in (11, 12, 13)\n", TESTS),
]
GROUP_SIZE = int(os.environ.get("AENV_TEST_GROUP_SIZE", len(ATTEMPTS)))


def replace_line(sandbox, old, new):
    """Change the module with a patch, as a policy would."""
    before = sandbox.files.read(f"/srv/inflection/{MODULE}").splitlines(keepends=True)
    assert before.count(old) == 1
    after = [new if line == old else line for line in before]
    if patch := "".join(difflib.unified_diff(before, after, f"a/{MODULE}", f"b/{MODULE}")):
        sandbox.files.write("/tmp/change.patch", patch)
        sandbox.commands.run("git apply /tmp/change.patch", timeout=SECONDS)


def passed_tests(sandbox):
    try:
        report = sandbox.commands.run(PYTEST, timeout=SECONDS).stdout
    except CommandExitException as failure:
        report = failure.stdout
    print(summary := report.splitlines()[-1])
    assert re.search(r"\d+ (passed|failed|error)", summary), report
    return sum(map(int, re.findall(r"(\d+) passed", summary)))


def score(fork, line):
    replace_line(fork, BUG, line)
    return passed_tests(fork)


def test_each_fork_of_a_real_project_gets_the_score_of_its_own_patch(server, tmp_path):
    assert SDIST.exists(), "run `scripts/test --all`, which fetches it"
    with tarfile.open(SDIST) as archive:
        archive.extractall(tmp_path)
    shutil.copytree(DOWNLOADS, tmp_path / "wheels", ignore=shutil.ignore_patterns(SDIST.name))
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    template = Template(file_context_path=tmp_path).from_dockerfile(str(tmp_path / "Dockerfile"))
    log = server.build(template, "inflection", cpu_count=1, memory_mb=256, request_timeout=SECONDS)
    assert any(f"{TESTS} passed" in line for line in log), log

    options = {"timeout": SECONDS, "request_timeout": SECONDS}
    parent = Sandbox.create("inflection", **options, **server.options)
    replace_line(parent, ORIGINAL, BUG)
    forks = parent.fork(count=GROUP_SIZE, **options)
    assert [fork for fork in forks if isinstance(fork, Exception)] == []

    lines, failures = zip(*itertools.islice(itertools.cycle(ATTEMPTS), GROUP_SIZE), strict=True)
    with ThreadPoolExecutor(GROUP_SIZE) as threads:
        scores = list(threads.map(score, forks, lines))
    assert scores == [TESTS - failed for failed in failures]
    assert BUG in parent.files.read(f"/srv/inflection/{MODULE}")
