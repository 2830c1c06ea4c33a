"""The README's first command, and the tutorial's commands, do what their pages say."""

import os
import re
import subprocess
import sys
from pathlib import Path

from harness.fetch import ROOT
from harness.server import Server, clean_environment, copy_home

SEPARATOR = "-- the next block --\n"


def is_like(printed, expected):
    """Each expected line must come, in order. Others may come between only if it has "..."."""
    lines = [".*".join(map(re.escape, line.split("..."))) for line in expected.splitlines()]
    gap = "(?:.*\n)*" if "..." in expected else ""
    return bool(re.fullmatch(gap + "".join(f"{line}\n{gap}" for line in lines), printed))


def test_each_block_of_the_tutorial_prints_what_it_shows(server, tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    blocks = re.findall(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", page, re.M | re.S)
    assert len(blocks) == 10
    script = f"printf %s '{SEPARATOR}'\n".join(commands for commands, _ in blocks)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    ran = subprocess.run(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env=clean_environment(**server.exports, PATH=path),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(ran.stdout)
    assert ran.returncode == 0
    for printed, (commands, expected) in zip(ran.stdout.split(SEPARATOR), blocks, strict=True):
        assert is_like(printed, expected), commands
    assert (server.snapshot_ids(), server.template_names()) == ([], ["base"])


def test_the_demo_scores_a_group_and_leaves_nothing(prepared_home, tmp_path):
    host = Server(copy_home(prepared_home, tmp_path / "home"))
    ran = host.aenv("demo")
    assert ran.returncode == 0, ran.stderr
    (shown,) = re.findall(r"```text\n(reward.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert re.sub("[0-9a-f]{20}", "ID", ran.stdout) == re.sub("[0-9a-f]{20}", "ID", shown)
    assert "e2b_" not in ran.stderr
    assert host.query("select count(*) from sandboxes") == [(0,)]
    assert host.query("select name from templates") == [("base",)]
    assert not host.helpers()
