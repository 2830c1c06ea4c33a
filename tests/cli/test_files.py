import io
import json
import os
import stat
import tarfile

import pytest
from harness.guest import output
from harness.images import entry, tar_of
from harness.waiting import eventually
from hypothesis import given
from hypothesis import strategies as st

from agentenv.cli.transfer.downloads import extract
from agentenv.errors import AenvError


def described(root):
    found = {}
    for path in (root, *root.rglob("*")):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(root))] = status.st_mode, int(status.st_mtime), content
    return found


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    (root / "deep" / "empty").mkdir(parents=True)
    for name, mode in (("run.sh", 0o755), ("deep/a b\n$(c)é", 0o600), ("-x", 0o444)):
        (root / name).write_bytes(os.urandom(300_000))
        (root / name).chmod(mode)
        os.utime(root / name, (1_600_000_000,) * 2)
    (root / "nothing").touch()
    (root / "deep" / "near").symlink_to("../run.sh")
    (root / "far").symlink_to("/etc/passwd")
    (root / "deep").chmod(0o750)
    return root


def without_directories_times(tree):
    return {name: (mode, not stat.S_ISDIR(mode) and rest) for name, (mode, *rest) in tree.items()}


def test_a_tree_comes_back_as_it_went_with_or_without_programs(aenv, sandbox, project, tmp_path):
    here = sandbox.sandbox_id
    os.link(project / "run.sh", project / "twin")
    (project / "dangling").symlink_to("no/where")
    (project / os.fsdecode(b"latin-\xe9")).write_text("odd")
    assert aenv("upload", here, project, "work/") == (
        f"Uploaded directory {project} to {here}:work/project"
    )
    assert output(sandbox, "stat -c '%U %a %h' work/project/twin") == "user 755 2"
    aenv("download", here, "work/project", tmp_path / "a")
    expected = without_directories_times(described(project))
    assert without_directories_times(described(tmp_path / "a")) == expected
    assert (tmp_path / "a" / "twin").stat().st_nlink == 2

    output(sandbox, "rm work/project/latin-*; sudo rm /usr/bin/tar")
    del expected[os.fsdecode(b"latin-\xe9")]
    aenv("download", here, "work/project/.", f"{tmp_path}/b/")
    assert without_directories_times(described(tmp_path / "b")) == expected
    output(sandbox, "sudo rm /usr/bin/readlink")
    result = aenv.attempt("download", here, "/home/user/work/project", tmp_path / "c")
    assert "dangling is left out" in result.stderr
    del expected["dangling"]
    assert without_directories_times(described(tmp_path / "c")) == expected


def test_a_transfer_draws_its_progress_only_on_a_terminal(offline, fake, tmp_path):
    aenv = offline.using(**fake.exports, COLUMNS=80)
    sandbox = fake.create()
    here, sent = sandbox.sandbox_id, tmp_path / ("long" * 20)
    sent.write_bytes(os.urandom(2 << 20))
    assert "2.0/2.0 MiB" in aenv.screen("upload", here, sent, "there")
    assert "2.0/2.0 MiB" in aenv.screen("download", here, "there", tmp_path / "drawn")
    piped = aenv.attempt("download", here, "there", tmp_path / "piped")
    assert (piped.returncode, piped.stderr, "MiB" in piped.stdout) == (0, "", False)
    assert (tmp_path / "drawn").read_bytes() == sent.read_bytes()


def test_a_file_goes_where_cp_would_put_it_and_replaces_nothing(aenv, server, sandbox, project):
    here, script = sandbox.sandbox_id, project / "run.sh"
    assert "Uploading" in aenv.screen("upload", here, script, "/tmp", "--user=root")
    assert output(sandbox, "stat -c '%U %a' /tmp/run.sh") == "root 755"
    assert "is not a directory" in aenv.complaint("upload", here, project, "/tmp/run.sh")
    assert "No such file" in aenv.complaint("upload", here, project / "no", "/tmp")
    assert "has no /no" in aenv.complaint("download", here, "/no", cwd=project)

    output(sandbox, "mkdir -p d/deep; echo new >d/new; echo new >d/run.sh; chmod 4750 d/run.sh")
    before = described(project)
    assert "--force" in aenv.complaint("download", here, "d/run.sh", cwd=project)
    assert "--force" in aenv.complaint("download", here, "d/.", project)
    assert without_directories_times(described(project)) == without_directories_times(before)
    aenv("download", here, "d/.", project, "--force")
    assert (script.read_text(), stat.S_IMODE(script.stat().st_mode)) == ("new\n", 0o750)
    assert described(project).keys() == {*before, "new"}

    header = {"path": "f", "mode": 0o100644, "modified": 0, "target": "", "size": 5}
    device = header | {"mode": 0o60644, "size": 0}
    for body in (f"{json.dumps(header)}\nabc", f"{json.dumps(device)}\n", "[]\n", "x" * 70_000):
        response = server.request("POST", "/tree", server.guest_headers(sandbox), content=body)
        assert response.status_code == 400, response.text


def test_a_guest_whose_tar_lies_writes_nothing(aenv, sandbox, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    lie = tar_of(
        entry(".", kind="directory"),
        entry("out\x1b[2J", str(outside), "symlink"),
        entry("out\x1b[2J/planted", b"x"),
    )
    sandbox.files.write("/tmp/lie", lie)
    endless = "#!/bin/sh\ncat /tmp/lie; [ $3 = /dev/null ] || cat /dev/zero"
    sandbox.files.write("/usr/bin/tar", endless, user="root")
    complaint = aenv.complaint("download", sandbox.sandbox_id, "/tmp", tmp_path / "target")
    assert ("inside the target" in complaint, complaint.isprintable()) == (True, True)
    assert list(tmp_path.rglob("*")) == [outside]
    eventually(lambda: not sandbox.commands.list())


PARTS = st.sampled_from(["a", "b", "old", "kept", "..", ".", "", "OUTSIDE", "outside"])
NAMES = st.lists(PARTS, min_size=1, max_size=3).map("/".join)
KINDS = st.sampled_from([None, "directory", "symlink", "link", "fifo"])


@given(st.lists(st.tuples(NAMES, KINDS, NAMES), max_size=5), st.booleans())
def test_no_archive_reaches_outside_the_target(tmp_path_factory, members, force):
    top = tmp_path_factory.mktemp("extraction")
    (outside := top / "outside").mkdir()
    (outside / "kept").write_text("kept")
    (target := top / "target").mkdir()
    (target / "old").symlink_to(outside)
    before = described(outside)

    def member(name, kind, link):
        name, link = (each.replace("OUTSIDE", str(outside)) for each in (name, link))
        return entry(name, link if kind in ("symlink", "link") else b"", kind, mode=0o777)

    content = tar_of(entry(".", kind="directory"), *(member(*each) for each in members))
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        try:
            extract(((each, [b"x"]) for each in archive), target, is_directory=True, force=force)
        except (AenvError, OSError):
            assert os.listdir(target) == ["old"]
    assert (described(outside), (outside / "kept").stat().st_nlink) == (before, 1)
    assert sorted(os.listdir(top)) == ["outside", "target"]
