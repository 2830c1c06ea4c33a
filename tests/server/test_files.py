"""Files, through the SDK."""

import hashlib
import io
import random

import httpx
import pytest
from e2b import (
    AuthenticationException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    SandboxException,
)
from harness.guest import output
from harness.server import memory_of


@pytest.mark.parametrize("how", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_what_is_written_is_read_back(sandbox, how):
    contents = {"empty": b"", "a b/€ $(x) 'q'.bin": random.Random(1).randbytes(700_000)}
    for name, content in contents.items():
        assert sandbox.files.write(name, content, **how).path == f"/home/user/{name}"
        assert sandbox.files.read(name, format="bytes") == content


def test_several_files_go_in_one_request_each_to_its_own_path(sandbox):
    files = [{"path": "/tmp/x/one", "data": "1"}, {"path": "y/€", "data": "2"}]
    assert [each.path for each in sandbox.files.write_files(files)] == [
        "/tmp/x/one",
        "/home/user/y/€",
    ]
    assert output(sandbox, "cat /tmp/x/one y/€; stat -c ' %U' /tmp/x") == "12 user"


def test_writing_again_keeps_the_mode_and_sets_the_owner(sandbox):
    output(sandbox, "echo a longer text > /tmp/f; chmod 751 /tmp/f")
    sandbox.files.write("/tmp/f", "short", user="root")
    info = sandbox.files.get_info("/tmp/f")
    assert (info.size, info.mode, info.permissions, info.owner) == (5, 0o751, "-rwxr-x--x", "root")


def test_listings_go_by_name_to_the_depth_asked_for(sandbox):
    output(sandbox, "mkdir -p t/b/c; touch t/a t/b/c/deep; ln -s b t/link")
    listed = sandbox.files.list("t", depth=2)
    assert [each.path.removeprefix("/home/user/t/") for each in listed] == ["a", "b", "b/c", "link"]
    assert [each.type for each in listed[:2]] == [FileType.FILE, FileType.DIR]
    assert listed[-1].symlink_target == "/home/user/t/b"


def test_directories_are_made_moved_and_removed(sandbox):
    assert sandbox.files.make_dir("a/b") is True
    assert sandbox.files.make_dir("a/b") is False
    output(sandbox, "mkdir kept; touch kept/file; ln -s ~/kept a/b/link")
    assert sandbox.files.rename("a", "new/parent/a").path == "/home/user/new/parent/a"
    sandbox.files.remove("new")
    sandbox.files.remove("new")
    assert output(sandbox, "find * | xargs") == "kept kept/file"


def test_a_wrong_path_or_user_is_named(sandbox):
    output(sandbox, "mkfifo pipe")
    for call in (sandbox.files.read, sandbox.files.get_info, sandbox.files.list):
        with pytest.raises(FileNotFoundException, match="missing"):
            call("missing")
    with pytest.raises(InvalidArgumentException, match="directory"):
        sandbox.files.read("/tmp")
    with pytest.raises(InvalidArgumentException, match="not a regular file"):
        sandbox.files.read("pipe")
    with pytest.raises(AuthenticationException, match="stranger"):
        sandbox.files.write("f", "x", user="stranger")
    with pytest.raises(SandboxException):
        sandbox.files.remove("/")
    assert not sandbox.files.exists("f")


def test_a_file_that_reports_no_size_is_read_whole(sandbox):
    assert sandbox.files.read("/proc/version") == output(sandbox, "cat /proc/version") + "\n"


@pytest.mark.parametrize("octet_stream", [False, True])
def test_a_large_file_passes_without_being_held(server, sandbox, octet_stream):
    content = random.Random(2).randbytes(1 << 20) * 100
    pid = server.process.pid
    with open(f"/proc/{pid}/clear_refs", "w") as peak:
        peak.write("5")
    before = memory_of(pid, "VmHWM")
    arguments = {"use_octet_stream": octet_stream, "request_timeout": 300}
    sandbox.files.write("big", io.BytesIO(content), **arguments)
    digest = hashlib.sha256()
    for piece in sandbox.files.read("big", format="stream", request_timeout=300):
        digest.update(piece)
    assert digest.digest() == hashlib.sha256(content).digest()
    assert memory_of(pid, "VmHWM") - before < 30 << 20


def test_a_download_that_is_cut_short_does_not_pass_for_the_file(server, sandbox):
    output(sandbox, "truncate -s 2G big")
    url, headers = f"{server.url}/files?path=big", server.guest_headers(sandbox)
    with httpx.stream("GET", url, headers=headers, timeout=60) as response:
        pieces = response.iter_raw()
        next(pieces)
        sandbox.kill()
        with pytest.raises(httpx.TransportError):
            sum(map(len, pieces))


@pytest.mark.parametrize(
    "name", ['say "hi"', "a%22b", "line\nbreak", "C:\\a\\b", "a\\\\b", "a;b=c"]
)
def test_an_uploaded_file_never_gets_another_name(fake_sandbox, name):
    assert fake_sandbox.files.write(name, "alone").name == name
    assert fake_sandbox.files.read(name) == "alone"
    try:
        fake_sandbox.files.write_files([{"path": each, "data": "together"} for each in (name, "b")])
    except InvalidArgumentException as refusal:
        assert "write this file by itself" in str(refusal)  # noqa: PT017
    else:
        assert fake_sandbox.files.read(name) == "together"
    assert {entry.name for entry in fake_sandbox.files.list("~")} <= {name, "b"}
