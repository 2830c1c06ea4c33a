"""The worker that compares disks, on file systems that are made without a guest."""

import contextlib
import random
import subprocess
import tempfile

import pytest

from agentenv.errors import ImageError
from agentenv.templates import tools
from agentenv.templates.ext4 import patches
from agentenv.templates.oci.workers import run_worker

MIB = 1 << 20


async def carry(old, new):
    with contextlib.ExitStack() as stack:
        before, after = (stack.enter_context(path.open("rb")).fileno() for path in (old, new))
        index, spool = (stack.enter_context(tempfile.TemporaryFile()).fileno() for _ in range(2))
        await run_worker({"kind": "index", "input": before, "output": index}, [before, index])
        fds = {"old": before, "new": after, "index": index, "output": spool}
        job = {"kind": "carry", "unlike": [[0, 8 * MIB]], "cpu_seconds": 20, "user": "root"}
        job |= {"directory": "/", "include": ["src"], "files": ["tests/hidden"]}
        return (await run_worker(job | fds, list(fds.values())))["carried"]


@pytest.mark.root
async def test_whatever_is_written_to_a_disk_gives_included_changes_or_the_rollouts_error(tmp_path):
    for name in ("src/a/b", "src/c", "tests/d"):
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_text(name * 2000)
    (tmp_path / "tree/src/link").symlink_to("../tests")
    old, new = tmp_path / "old", tmp_path / "new"
    tools.make_file_system(old, 8, ["-O", "^metadata_csum", "-d", str(tmp_path / "tree")])
    clean, draw, outcomes = old.read_bytes(), random.Random(1), set()
    words = [at for at in range(0, len(clean), 4) if clean[at : at + 4].strip(b"\0")]
    structure = [at for at in words if not clean[at : at + 4].replace(b"/", b"").isalpha()]
    for _ in range(25):
        damaged = bytearray(clean)
        for at in draw.sample(structure, 25):
            damaged[at + draw.randrange(4)] = draw.choice([0, 47, 255, draw.randrange(256)])
        new.write_bytes(damaged)
        try:
            carried = await carry(old, new)
        except ImageError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        paths = [*carried["removed"], *(entry[0] for entry in carried["entries"])]
        assert all(f"{path}/".startswith("/src/") and "/../" not in path for path in paths)
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("seconds", [1e6, 0])
def test_a_patch_applies_also_once_there_is_no_time_to_compare_lines(
    tmp_path, monkeypatch, seconds
):
    monkeypatch.setattr(patches, "_COMPARING_CPU_SECONDS", seconds)
    before = b"".join(b"%d\n" % number for number in range(50_000))
    after = before.replace(b"\n777\n", b"\n") + b"no end"
    (tmp_path / "f").write_bytes(before)
    patch = "".join(patches._section(b"f", *(patches._Blob("100644", b) for b in (before, after))))
    subprocess.run(["git", "apply"], input=patch, text=True, cwd=tmp_path, check=True)
    assert (tmp_path / "f").read_bytes() == after
    assert (len(patch) < 1000) == bool(seconds)
