"""The worker that compares disks, on file systems that are made without a guest."""

import contextlib
import random
import subprocess
import tempfile

import pytest

from agentenv.errors import ImageError
from agentenv.templates import tools
from agentenv.templates.ext4 import index, patches
from agentenv.templates.ext4.comparing import Comparison
from agentenv.templates.ext4.journal import Replayed
from agentenv.templates.ext4.reading import BLOCK, Reader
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


class Disk(bytes):
    def read(self, offset, length):
        return self[offset : offset + length]


@pytest.mark.root
def test_a_change_in_the_journal_shows_and_a_shared_journal_is_not_compared(tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/f").write_bytes(b"a" * BLOCK)
    tools.make_file_system(tmp_path / "clean", 64, ["-j", "-d", str(tmp_path / "tree")])
    clean = Disk((tmp_path / "clean").read_bytes())
    block = Reader(clean).physical_block(Reader(clean).find(b"/f"), 0)

    def journaled(letter):
        (tmp_path / "disk").write_bytes(clean)
        (tmp_path / "block").write_bytes(letter * BLOCK)
        orders = f"journal_open\njournal_write -b {block} block\njournal_close\n"
        command = "debugfs", "-w", "-f", "-", "disk"
        subprocess.run(command, input=orders, text=True, cwd=tmp_path, check=True)
        return Disk((tmp_path / "disk").read_bytes())

    def changed(old, new):
        places = range(0, len(old), BLOCK)
        unlike = [(at, BLOCK) for at in places if old.read(at, BLOCK) != new.read(at, BLOCK)]
        known = index.Index(memoryview(index.build(Reader(Replayed(old)))))
        return [each.path for each in Comparison(old, new, unlike, known).changes(b"/")]

    first, second = journaled(b"b"), journaled(b"c")
    for old, new in ((clean, first), (first, clean), (first, second)):
        assert changed(old, new) == [b"/f"]
    assert changed(clean, journaled(b"a")) == []
    assert Replayed(first).ranges_unlike(Replayed(first), index.Ranges([])) == []

    # A block that is equal, wherever it is kept, gives no reason to read its file or directory.
    known, moved = index.Index(memoryview(index.build(Reader(clean)))), [(block * BLOCK, BLOCK)]
    for new, count in ((journaled(b"a"), 1), (first, 2)):
        assert (
            len(known.touched(Reader(clean), Reader(Replayed(new)), index.Ranges(moved))) == count
        )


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
