"""Terminals, watchers, and the parts of envd's protocol that the SDKs use little or not at all."""

import base64
import gzip
import json
import struct

import httpx
import pytest
from e2b import AsyncSandbox, FileNotFoundException, PtySize, SandboxException
from e2b.envd.filesystem import filesystem_pb as filesystem
from e2b.envd.process import process_pb as process
from harness.guest import fork, output
from harness.waiting import eventually

from agentenv.server.envd.call import envelope


def frames(body):
    while body:
        flags, size = struct.unpack_from(">BI", body)
        yield flags, body[5 : 5 + size]
        body = body[5 + size :]


def test_a_terminal_is_resized_interrupted_and_read_to_its_end(sandbox):
    handle = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
    seen, events = b"", iter(handle)

    def type_and_await(keys, wanted):
        nonlocal seen
        sandbox.pty.send_stdin(handle.pid, keys)
        while wanted not in seen:
            seen += next(events)[2]

    type_and_await(b"stty size; tty\n", b"24 80\r\n/dev/pts/")
    sandbox.pty.resize(handle.pid, PtySize(rows=50, cols=132))
    type_and_await(b"sh -c 'stty size; exec sleep 999'\n", b"50 132")
    type_and_await(b"\x03", b"^C")
    with pytest.raises(SandboxException, match="has a terminal"):
        sandbox.commands.send_stdin(handle.pid, "x")
    type_and_await(b"echo $?; exec seq 20000\n", b"130")
    seen += b"".join(event[2] for event in events)
    assert seen.endswith("".join(f"{n}\r\n" for n in range(1, 20001)).encode())


def test_a_polled_watcher_misses_nothing_in_new_directories_or_across_a_fork(sandbox):
    sandbox.files.make_dir("w")
    watcher = sandbox.files.watch_dir("w", recursive=True, include_entry=True)
    output(sandbox, "mkdir -p w/a/b; echo >w/a/b/f")
    fork(sandbox)
    sandbox.pause()
    output(sandbox.connect(), "cd w/a; echo more >>b/f; chmod 600 b/f; mv b/f g; rm g")
    events = []

    def has_all():
        events.extend(watcher.get_new_events())
        return events and events[-1].type.value == "remove"

    eventually(has_all)
    shown = [(event.type.value, event.name) for event in events]
    assert shown[:3] == [("create", "a"), ("create", "a/b"), ("create", "a/b/f")]
    assert shown[-5:] == [
        *(("write", "a/b/f"), ("chmod", "a/b/f"), ("rename", "a/b/f")),
        *(("create", "a/g"), ("remove", "a/g")),
    ]
    assert events[0].entry.path == "/home/user/w/a"
    watcher.stop()
    with pytest.raises(FileNotFoundException):
        sandbox.files.watch_dir("missing")


def test_a_watcher_tells_once_of_what_is_made_while_it_scans_a_new_directory(sandbox):
    sandbox.files.make_dir("w")
    watcher = sandbox.files.watch_dir("w", recursive=True)
    output(sandbox, "cd w; mkdir -p {1..100}/a/b/{c,d,e}/f")
    made = output(sandbox, "find w -mindepth 1 -printf '%P\\n'").split()
    assert sorted(event.name for event in watcher.get_new_events()) == sorted(made)


async def test_a_streamed_watcher_tells_of_changes(server):
    sandbox, events = await AsyncSandbox.create(**server.options), []
    watcher = await sandbox.files.watch_dir("~", events.append)
    await sandbox.files.write("f", "text")
    for _ in range(100):
        await sandbox.commands.run("true")
        if len(events) > 1:
            break
    await watcher.stop()
    assert (events[0].type.value, events[0].name) == ("create", "f")


def test_metadata_is_kept_and_replaced(sandbox):
    assert sandbox.files.write("f", "1", metadata={"Task": "7"}).metadata == {"task": "7"}
    assert sandbox.files.get_info("f").metadata == {"task": "7"}
    sandbox.files.write("f", "2", metadata={"other": "x"})
    assert [each.metadata for each in sandbox.files.list("~") if each.name == "f"] == [
        {"other": "x"}
    ]


def test_signed_urls_open_one_file_of_one_sandbox_for_a_time(fake, fake_sandbox):
    fake.create().files.write("f", "another's")
    up, down = (
        fake_sandbox.upload_url("f"),
        fake_sandbox.download_url("f", use_signature_expiration=600),
    )
    assert httpx.post(up, files={"file": ("ignored", b"mine")}).status_code == 200
    assert httpx.get(down).text == "mine"
    assert httpx.get(down, headers={"Host": fake_sandbox.get_host(49983)}).text == "mine"
    for url in (up, down.replace("path=f", "path=g"), f"{fake.url}/files?path=f"):
        assert httpx.get(url).status_code == 401
    expired = httpx.get(fake_sandbox.download_url("f", use_signature_expiration=-10))
    assert "signature is already expired" in expired.json()["message"]


def test_ranges_and_gzip(server, sandbox):
    sandbox.files.write("f", content := bytes(range(256)) * 4000)

    def get(**headers):
        return server.request("GET", "/files?path=f", server.guest_headers(sandbox) | headers)

    for asked, part in (
        ("5-9", slice(5, 10)),
        ("300000-", slice(300000, None)),
        ("-3", slice(-3, None)),
    ):
        response = get(Range=f"bytes={asked}")
        assert (response.status_code, response.content) == (206, content[part])
    assert response.headers["Content-Range"] == "bytes 1023997-1023999/1024000"
    assert get(Range="bytes=2000000-").status_code == 416
    response = get(**{"Accept-Encoding": "gzip"})
    assert (response.content, response.num_bytes_downloaded < 100_000) == (content, True)


def test_input_is_streamed(server, sandbox):
    handle = sandbox.commands.run("head -c 6", background=True, stdin=True)
    pieces = [{"data": {"input": {"stdin": base64.b64encode(b"abc").decode()}}}, {"keepalive": {}}]
    events = [{"start": {"process": {"pid": handle.pid}}}, *pieces, *pieces]
    headers = server.guest_headers(sandbox) | {"Connect-Content-Encoding": "gzip"}
    body = (envelope(gzip.compress(json.dumps(event).encode()), 1) for event in events)
    response = server.request("POST", "/process.Process/StreamInput", headers, content=body)
    assert list(frames(response.content)) == [(0, b"{}"), (2, b"{}")]
    assert handle.wait().stdout == "abcabc"


def test_the_binary_codec_agrees_with_the_sdks_own_messages(server, sandbox):
    def call(method, kind, body):
        headers = server.guest_headers(sandbox) | {"Content-Type": f"application/{kind}"}
        return server.request("POST", method, headers, content=body)

    config = process.ProcessConfig(cmd="sh", args=["-c", "printf $A; kill -9 $$"], envs={"A": "€"})
    start = envelope(process.StartRequest(process=config).to_binary())
    *news, end = frames(call("/process.Process/Start", "connect+proto", start).content)
    events = [
        json.loads(process.StartResponse.from_binary(data).to_json())["event"] for _, data in news
    ]
    assert base64.b64decode(events[1]["data"]["stdout"]).decode() == "€"
    assert (events[2]["end"]["exitCode"], end) == (-1, (2, b"{}"))

    sandbox.files.write("d/f", "text", metadata={"k": "v"})
    listing = filesystem.ListDirRequest(path="d", depth=2).to_binary()
    method = "/filesystem.Filesystem/ListDir"
    binary = filesystem.ListDirResponse.from_binary(call(method, "proto", listing).content)
    assert binary == filesystem.ListDirResponse.from_json(call(method, "json", '{"path":"d"}').text)
    assert binary.entries[0].metadata == {"k": "v"}
    assert "not valid protobuf" in call(method, "proto", b"\xff").json()["message"]
