"""Each fuzzer runs for AENV_TEST_FUZZ_SECONDS. What they have found is in test_findings.py."""

import os
import re
import subprocess
import sys

import pytest
from harness.fetch import ROOT
from harness.matrix import FUZZERS
from harness.parsers import TARGETS

from agentenv import wire
from agentenv.runtime.guest.protocol import Frame, Request
from agentenv.wire import ENVD_PROTOCOL

SECONDS = int(os.environ.get("AENV_TEST_FUZZ_SECONDS", 60))
LIBFUZZER = f"-max_total_time={SECONDS}", "-timeout=30", "-seed=1", "-max_len=20000"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(SECONDS + 3600)]

# As nobody, with no network, no other process, and none of the host's files that it could write.
CONFINE = """
mount -t tmpfs -o size=256M,nr_inodes=20000,uid=65534 none "$1"
cd "$1"
mkdir usr proc fuzz dev confined
mount --bind -o ro /usr usr
mount --bind -o ro "$2" fuzz
mount -t proc none proc
ln -s usr/lib usr/lib64 .
shift 2
chroot --userspec=65534:65534 --groups=65534 . /fuzz/envd "$@"
"""


def assert_nothing_found(done):
    said = (done.stderr + done.stdout).decode(errors="replace")
    print(re.sub(r"(#\d+\t(NEW|REDUCE|pulse)|INFO: Instr).*\n", "", said)[-6000:])
    assert done.returncode == 0
    first, last = (int(re.search(rf"{at} +cov: (\d+)", said)[1]) for at in ("INITED", "DONE"))
    assert last > first


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_only_ever_refuses_by_name(name, tmp_path):
    # AddressSanitizer then has the heap that libext2fs and the decompressors work on.
    sanitized = {"LD_PRELOAD": FUZZERS / "asan_with_fuzzer.so", "PYTHONMALLOC": "malloc"}
    variables = {"PYTHONPATH": f"{ROOT}/tests:{FUZZERS}", "ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run(
        [sys.executable, "-m", "harness.fuzzing", name, tmp_path, *LIBFUZZER],
        env={**os.environ, **sanitized, **variables},
        cwd=tmp_path,
        capture_output=True,
    )
    for found in tmp_path.glob("[cto]*-*"):
        print(found.read_bytes())
    assert_nothing_found(done)


def requests():
    def request(kind, *fields):
        return wire.frame(kind, wire.pack(ENVD_PROTOCOL, *fields))

    file, user = ("65534:65534", "~/d/f"), "65534:65534"
    content = wire.frame(Frame.DATA, b"x") + wire.frame(wire.OK)
    member = wire.frame(Frame.MEMBER, wire.pack("/d/g", 0o100644, 1, ""))
    launch = ("tag", "label", 1, 50), (user, "/", 0), (["a"], ["A=b"]), (1, 80, 24)
    return [
        *(request(kind, file, 1, 1, "") for kind in Request),
        *(request(kind, 7, "tag", b"x", 0) for kind in Request),
        request(Request.GREET, 1, bytes(64), [(7, 1)]),
        request(Request.START, launch) + wire.frame(Frame.RECEIPT, wire.pack(1)),
        request(Request.WRITE_FILE, file, [("k", "v")]) + content,
        request(Request.UNPACK, user) + member + content,
        request(Request.MOVE, file, "../e"),
        request(Request.WATCH, user, "/d", 1, 1, "id"),
        request(Request.FETCH_EVENTS, "id", 1),
    ]


def test_envd_takes_any_bytes(tmp_path):
    for name in ("fuzz", "fuzz/corpus", "root"):
        (tmp_path / name).mkdir(0o755)
    for number, seed in enumerate(requests()):
        (tmp_path / "fuzz/corpus" / str(number)).write_bytes(seed)
    native = ROOT / "native"
    sources = {*native.glob("envd/*.c"), *native.glob("wire/*.c")} - {native / "envd/main.c"}
    sanitizers = "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", "-O1", "-g"
    flags = (
        "-std=gnu2x",
        "-D_GNU_SOURCE",
        "-includestdbool.h",
        f"-I{native}/envd",
        f"-I{native}/wire",
        *sanitizers,
    )
    program = ROOT / "tests/fuzz/envd.c", *sources, "-o", tmp_path / "fuzz/envd"
    subprocess.run(["clang", *flags, *program], check=True)
    apart = "unshare", "--mount", "--net", "--ipc", "--pid", "--kill-child", "sh", "-ec", CONFINE
    places = "-", tmp_path / "root", tmp_path / "fuzz"
    done = subprocess.run([*apart, *places, "/fuzz/corpus", *LIBFUZZER], capture_output=True)
    assert_nothing_found(done)


SCHEMATHESIS = """
[parameters]
sandbox_id = "{sandbox}"
volume_id = "{volume}"

[checks.not_a_server_error]
# The others say that a route is not offered, or that a registry cannot be reached.
expected-statuses = ["2xx", "3xx", "4xx", 501, 502]
"""


def test_no_request_that_schemathesis_makes_up_fails_the_server(own_server, tmp_path):
    server = own_server(AENV_ADMISSION_MEMORY_LIMIT_MIB=2048, AENV_ADMISSION_QUEUE_SECS=1)
    volume = server.request("POST", "/volumes", json={"name": "fuzzed"}).json()
    names = {"sandbox": server.create(timeout=36000).sandbox_id, "volume": volume["volumeID"]}
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS.format(**names))
    options = [
        *("--checks=not_a_server_error", "--phases=coverage,fuzzing", "--seed=1", "--no-color"),
        *(
            f"--max-examples={max(1, SECONDS // 3)}",
            "--request-timeout=300",
            "--continue-on-failure",
        ),
        *("-H", f"X-API-Key: {server.key}", "-H", f"Authorization: Bearer {volume['token']}"),
    ]
    # Those that can end or pause the sandbox go last, so that the others find it running.
    ending = "/(timeout|pause)$|^/(sandboxes|volumes)/.[a-z_]+.$"
    for selection in (f"--exclude-path-regex={ending}", f"--include-path-regex={ending}"):
        command = "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", selection, *options
        variables = {**os.environ, "PYTHONPATH": FUZZERS}
        assert (
            subprocess.run([sys.executable, *command], cwd=tmp_path, env=variables).returncode == 0
        )
    assert server.create().commands.run("echo ok").stdout == "ok\n"
