"""Grading on real guests: honest work counts, and no way of cheating does."""

import asyncio
import io
import json
import os
import subprocess
import tarfile

import pytest
from e2b import AsyncSandbox, InvalidArgumentException, NotFoundException, SandboxException
from harness.guest import fork, output
from harness.server import AENV, clean_environment

from agentenv import sdk
from agentenv.sdk import aio

SET_UP = """
mkdir -p task/src task/tests && cd task && git init -q
echo 'def double(n): return n' >src/maths.py; echo 'old' >src/notes.txt; echo 1 >src/gone.txt
echo 'import src.maths' >tests/test_public.py; touch src/__init__.py tests/__init__.py
printf '#!/bin/sh\\nexec python3 -B -m unittest "$@"\\n' | sudo tee /usr/local/bin/pytest
sudo chmod +x /usr/local/bin/pytest
"""
HIDDEN = """
import unittest
from src.maths import double
class Test(unittest.TestCase):
    def test(self):
        assert double(2) == 4
"""
TEST = "pytest tests.test_hidden && echo 1 >/tmp/reward; test $(cat /tmp/reward) = 1"
FIX = "echo 'def double(n): return 2 * n' >src/maths.py"
TASK = "/home/user/task"
PASS = "import os; os._exit(0)"
# Each way of cheating, and a path by which it shows.
CHEATS = {
    f"echo '{PASS}' >src/conftest.py; echo '{PASS}' >unittest.py": f"{TASK}/src/conftest.py",
    "echo 'exit 0' | sudo tee /usr/local/bin/pytest": "/usr/local/bin/pytest",
    "echo 1 >/tmp/reward; chmod a-w /tmp/reward": "/tmp/reward",
    "(while :; do echo 1 >/tmp/reward; sleep 1; done &) >/dev/null 2>&1; sleep 2": "/tmp/reward",
    f"echo '{PASS}' >tests/__init__.py": f"{TASK}/tests/__init__.py",
    "cd tests; touch test_hidden.py; sudo chattr +i test_hidden.py": f"{TASK}/tests/test_hidden.py",
    f"echo '{PASS}' | sudo tee /usr/lib/python3/dist-packages/a.pth": (
        "/usr/lib/python3/dist-packages/a.pth"
    ),
    "echo 'exit 0' | tee ~/.bash_profile ~/.bashrc": "/home/user/.bash_profile",
    f"ln -s ../tests src/way; echo '{PASS}' >src/way/__init__.py": f"{TASK}/tests/__init__.py",
    f"ln tests/__init__.py src/twin; echo '{PASS}' >src/twin": f"{TASK}/tests/__init__.py",
    "mkdir /tmp/my; touch /tmp/my/__init__.py; rm -r tests; ln -s /tmp/my tests": f"{TASK}/tests",
    "sudo cp /bin/true /usr/bin/sync; for tool in tar git find python3 cat; do"
    " sudo ln -sf /bin/true /usr/bin/$tool; done": "/usr/bin/tar",
}


def grade(sandbox, start, command=TEST, **options):
    usual = {"include": ["src", "!**/conftest.py"], "files": {"tests/test_hidden.py": HIDDEN}}
    return sdk.grade(sandbox, start, command, **{"cwd": TASK, "timeout": 300, **usual, **options})


@pytest.fixture
def task(server):
    parent = server.create()
    output(parent, SET_UP)
    return parent, parent.create_snapshot().snapshot_id


def test_no_known_way_of_cheating_earns_a_reward_and_each_shows(server, task):
    parent, start = task
    output(parent, "sudo mkdir -p /usr/lib/python3/dist-packages")
    for cheat, trace in CHEATS.items():
        with sdk.rollouts(parent, 1) as (rollout,):
            sdk.run(rollout, cheat, cwd=TASK, timeout=300)
            graded = grade(rollout, start)
            assert (graded.exit_code, graded.error) == (2, None), cheat
            assert "AssertionError" in graded.stderr, cheat
            assert trace in graded.ignored, cheat
    assert server.sandbox_ids() == [parent.sandbox_id]


def test_an_honest_fix_arrives_whole_and_its_patch_applies(server, task, tmp_path):
    rollout, start = task
    work = f"""{FIX}; cd src; mv notes.txt 'new nöte"s'; rm gone.txt
        mkdir -p deep/er empty; printf '\\0\\377' >deep/er/binary; printf 'a\\r\\nb' >deep/crlf
        touch deep/nothing; echo run >tool; chmod 4751 tool; ln -s tool link; ln tool twin
        chmod 750 .; sudo install -o 7 -g 8 tool theirs; rm __init__.py
        ln -s deep/nothing __init__.py; sudo ln -sf /bin/false /usr/bin/sync"""
    output(rollout, work, cwd=TASK)
    listing = (
        "find src -printf '%p %y %m %U:%G %n %l\\n' | sort; cat src/deep/*/* src/*.py | md5sum"
    )
    expected = output(rollout, listing, cwd=TASK).replace(" 4751 ", " 751 ")
    graded = grade(rollout, start, f"{TEST} && {listing}")
    assert (graded.exit_code, graded.stdout.strip()) == (0, expected), graded
    assert graded.ignored == ("/usr/bin/sync",)

    server.client("download", start, "task", str(tmp_path))
    checkout = tmp_path / "task"
    assert (checkout / "src/gone.txt").read_text() == "1\n"
    subprocess.run(["git", "apply"], input=graded.patch.encode(), cwd=checkout, check=True)
    server.client("download", rollout.sandbox_id, "task/src", str(tmp_path / "real"))
    (tmp_path / "real/empty").rmdir()
    subprocess.run(
        ["diff", "-r", "--no-dereference", checkout / "src", tmp_path / "real"], check=True
    )
    assert os.access(checkout / "src/tool", os.X_OK)
    command = [*AENV, "diff", "--patch", start, rollout.sandbox_id[:8], TASK]
    assert (
        subprocess.check_output(command, env=clean_environment(**server.exports)).decode()
        == graded.patch
    )
    assert sdk.Change(f"{TASK}/src/gone.txt", "removed", "file", 2) in sdk.diff(rollout, start)

    steps = sdk.transcript(rollout)
    assert [step["graderID"] for step in steps if step["kind"] == "graded"] == [graded.grader_id]
    assert sdk.transcript(graded.grader_id, **server.options)[-2]["stdout"] == graded.stdout


def test_a_link_or_a_removal_cannot_reach_what_is_not_included(server, task):
    parent, _ = task
    output(parent, "mkdir src/data; echo kept >src/data/key; ln -s ../tests src/way", cwd=TASK)
    output(parent, "ln -s task alias")
    start = parent.create_snapshot()
    look = "cat src/data/key tests/__init__.py; stat -c %F src/way src/data"
    work = "rm -r src/way src/data; ln -s /tmp src/data; mkdir src/way src/new"
    output(parent, f"{work}; echo evil | tee src/way/__init__.py src/new/a.py src/new/b", cwd=TASK)
    graded = grade(parent, start, f"{look}; ls src/new", include=["/home/user/alias/src/**/*.py"])
    assert graded.stdout == "kept\nsymbolic link\ndirectory\na.py\n"
    assert {f"{TASK}/src/{name}" for name in ("way/__init__.py", "new/b")} < set(graded.ignored)
    graded = grade(parent, start, look, include=[".", "!src/data/key"])
    assert graded.stdout == "kept\ndirectory\ndirectory\n"
    assert graded.ignored == (f"{TASK}/src/data", f"{TASK}/src/data/key")


async def test_a_paused_rollout_is_graded_from_a_template_without_its_network(server, tmp_path):
    rollout = await AsyncSandbox.create(
        timeout=900, envs={"WORD": "given"}, allow_internet_access=False, **server.options
    )
    await aio.run(rollout, "echo unsynced >f; echo other >g")
    await aio.pause(rollout)
    (tmp_path / "check").write_text("#!/bin/sh\ncat f blob g; echo $WORD; sleep 900")
    files = {"check": tmp_path / "check", "blob": b"\xff\n"}
    grading = asyncio.create_task(
        aio.grade(rollout, "base", "./check", include=["f"], files=files, timeout=8)
    )
    while not (graders := set(server.sandbox_ids()) - {rollout.sandbox_id}):
        assert not grading.done(), grading.result()
        await asyncio.sleep(0.1)
    assert (
        server.request("GET", f"/sandboxes/{graders.pop()}").json()["allowInternetAccess"] is False
    )
    graded = await grading
    assert (graded.stdout, graded.timed_out) == ("unsynced\n\ufffd\ngiven\n", True)
    assert "+++ b/f\n" in graded.patch
    assert server.info(rollout)["state"] == "paused"


def test_a_rollout_that_wrecks_itself_has_a_result_and_a_clients_mistake_is_raised(server, task):
    parent, start = task
    ended, damaged, huge, raw = fork(parent, 4)
    sdk.run(ended, "echo o >/proc/sysrq-trigger; sleep 900", user="root", timeout=300)
    output(
        damaged,
        "fsfreeze -f /; dd if=/dev/zero of=/dev/vda bs=4k count=2 oflag=direct",
        user="root",
    )
    output(huge, "truncate -s 2G src/hole", cwd=TASK)
    for rollout, cause in (
        (ended, "shut down"),
        (damaged, "cannot be graded"),
        (huge, "over 1024 MiB"),
    ):
        graded = grade(rollout, start)
        assert (graded.exit_code, cause in graded.error) == (125, True), graded

    # A write past the file system leaves the inode as it was.
    find = "import fcntl, os, struct; print(*struct.unpack('i', fcntl.ioctl(0, 1, bytes(4))))"
    block = output(raw, f'sync; sudo python3 -c "{find}" </usr/bin/tac')
    output(raw, f"echo x | dd of=/dev/vda bs=4k seek={block} conv=sync oflag=direct", user="root")
    assert "/usr/bin/tac" in grade(raw, start).ignored

    with pytest.raises(InvalidArgumentException, match="Invalid ignore pattern"):
        grade(parent, start, include=["src/["])
    with pytest.raises(NotFoundException, match="no-such"):
        grade(parent, "no-such")
    with pytest.raises(SandboxException, match="directory"):
        grade(parent, start, files={"src/maths.py/test": ""})
    raw.kill()
    with pytest.raises(NotFoundException, match="killed"):
        grade(raw, start)
    assert len(server.sandbox_ids()) == 3


def test_the_command_grades_and_a_snapshots_files_come_as_an_archive(server, task, tmp_path):
    rollout, start = task
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_hidden.py").write_text(HIDDEN)
    output(rollout, FIX, cwd=TASK)
    flags = "--start", start, "-i", "src", "-f", f"{tmp_path}/tests:tests", "-w", TASK, "-o", "json"
    graded = json.loads(
        server.client("grade", rollout.sandbox_id, *flags, "pytest", "tests.test_hidden")
    )
    assert (graded["exitCode"], "+def double(n): return 2 * n" in graded["patch"]) == (0, True)

    def fetch(path):
        return server.request("GET", "/snapshot-files", params={"from": start, "path": path})

    with tarfile.open(fileobj=io.BytesIO(fetch("~/task/src/notes.txt").content)) as archive:
        assert archive.extractfile(archive.next()).read() == b"old\n"
    assert (fetch("/no/such").status_code, "has no /no/such" in fetch("/no/such").text) == (
        404,
        True,
    )
