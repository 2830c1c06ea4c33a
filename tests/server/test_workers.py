"""The processes that carry commands, files and ports."""

import os
import re
import signal
from pathlib import Path

import pytest
from harness.guest import output, serve_files
from harness.waiting import eventually


def bytes_read(pid):
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])


def test_traffic_spreads_over_the_workers_and_one_that_dies_is_replaced(own_server):
    server = own_server(AENV_WORKERS=2)
    sandbox, size = server.create(), 8 << 20
    output(sandbox, f"head -c {size} /dev/zero >big")
    serve_files(sandbox, 8000)
    headers, workers = server.guest_headers(sandbox), server.workers()
    before = {pid: bytes_read(pid) for pid in (server.process.pid, *workers)}
    for _ in range(2):
        assert len(server.request("GET", "/files?path=big", headers).content) == size
    for _ in range(2):
        assert len(server.port(sandbox, 8000, path="/big").content) == size
    assert len(output(sandbox, "tr '\\0' x <big")) == size
    own, *theirs = (bytes_read(pid) - count for pid, count in before.items())
    assert own < size / 2
    assert [count >= 2 * size for count in theirs] == [True, True]

    handle = sandbox.commands.run("read x; echo $x", background=True, stdin=True, timeout=0)
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(Exception, match=r"(?i)connection|read|body"):
        handle.wait()
    eventually(lambda: len(set(server.workers()) - set(workers)) == 2)
    again = sandbox.commands.connect(handle.pid)
    sandbox.commands.send_stdin(handle.pid, "alive\n")
    assert again.wait().stdout == "alive\n"

    workers = server.workers()
    server.stop(signal.SIGKILL)
    eventually(lambda: not any(Path(f"/proc/{pid}/fd/0").exists() for pid in workers))


def test_with_no_workers_the_server_carries_it_all(own_server):
    server = own_server(AENV_WORKERS=0)
    sandbox = server.create()
    sandbox.files.write("f", "kept")
    serve_files(sandbox, 8000)
    assert output(sandbox, "cat f") == server.port(sandbox, 8000, path="/f").text == "kept"
    assert not server.workers()
