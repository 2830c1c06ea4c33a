"""What a workload does to its own guest stays its own problem."""

import contextlib
import io
import re
import shutil
import subprocess
import tarfile

import pytest
from e2b import CommandExitException, NotEnoughSpaceException
from harness.guest import output, script

BOMB = "bomb() { bomb | bomb; }; bomb"


def limit_tasks(count):
    """Return a command that lowers its own limit, which takes long to reach under emulation."""
    return f"echo {count} | sudo tee /sys/fs/cgroup$(cut -d: -f3 /proc/$$/cgroup)/pids.max >&2"


def install_nft(sandbox):
    """The host's own, with its libraries: guests have no way to a package mirror here."""
    program = shutil.which("nft")
    libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", program], text=True))
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for path in (program, *libraries):
            tar.add(path, path.rpartition("/")[2])
    sandbox.files.write("/opt/nft.tar", archive.getvalue())
    output(sandbox, "sudo tar -C /opt -xf /opt/nft.tar")
    return "sudo /opt/ld-linux* --library-path /opt /opt/nft"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (script("memory = b'x' * (1536 << 20)"), "MemoryError"),
        (script("memory = [b'x' * (1 << 20) for _ in range(1536)]"), "ran out of memory"),
        (f"{limit_tasks(600)}; {BOMB}", "limit of .* processes"),
        pytest.param(BOMB, "limit of .* processes", marks=pytest.mark.slow),
        pytest.param(
            script("import os\nwhile True: os.fork()"),
            "limit of .* processes|ran out of memory",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["memory at once", "memory in pieces", "small bomb", "shell bomb", "fork bomb"],
)
def test_a_command_that_exhausts_the_guest_fails_and_says_why(sandbox, command, cause):
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run(command, timeout=300)
    assert re.search(cause, raised.value.error + raised.value.stderr)
    assert output(sandbox, "echo ok") == "ok"


THREADS = """
    import threading
    threading.stack_size(1 << 16)
    done, count = threading.Event(), 0
    try:
        while count < WANTED:
            threading.Thread(target=done.wait, daemon=True).start()
            count += 1
    except RuntimeError:
        print("refused")
    print(count)
"""


def test_many_threads_run_and_at_the_limit_the_next_is_only_refused(server):
    sandbox = server.create()
    assert output(sandbox, script(THREADS.replace("WANTED", "1200"))) == "1200"
    shown = output(sandbox, f"{limit_tasks(50)}; {script(THREADS.replace('WANTED', '100'))}")
    assert shown.split()[0] == "refused"


def test_a_full_disk_is_reported_and_recovers(server, sandbox):
    neighbour = server.create()
    with pytest.raises(CommandExitException, match="No space left"):
        sandbox.commands.run("fallocate -l 20G filler; yes >more", timeout=300)
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write("file", b"x" * (40 << 20))
    neighbour.files.write("file", "fine")
    assert output(neighbour, "sync; cat file") == "fine"
    output(sandbox, "rm filler more")
    sandbox.files.write("file", "room")
    assert output(sandbox, "sync; cat file") == "room"


def test_a_closed_firewall_does_not_shut_out_commands(sandbox):
    nft = install_nft(sandbox)
    closed = "".join(
        f"add chain inet t {hook} {{ type filter hook {hook} priority 0; policy drop; }};"
        for hook in ("input", "output")
    )
    knock = "timeout 2 bash -c ': </dev/tcp/127.0.0.1/1' 2>/dev/null; echo $?"
    output(sandbox, f"{nft} 'add table inet t; {closed}'")
    assert output(sandbox, knock) == "124"
    output(sandbox, f"{nft} flush ruleset")
    assert output(sandbox, knock) == "1"


@pytest.mark.parametrize(
    "command",
    ["ip link set eth0 down; ip link set lo down", "kill -9 -1; kill -9 1", "rm -rf /dev/* /tmp"],
)
def test_the_next_command_works_after(sandbox, command):
    with contextlib.suppress(CommandExitException):
        sandbox.commands.run(command, user="root")
    assert output(sandbox, "echo ok") == "ok"
    sandbox.pause()
    assert output(sandbox.connect(), "echo ok") == "ok"


def test_a_resume_puts_nothing_on_the_workloads_card(sandbox):
    count = "sleep 1; cat /sys/class/net/eth0/statistics/{rx,tx}_packets"
    before = output(sandbox, count)
    sandbox.pause()
    assert output(sandbox.connect(), count) == before


def test_an_ordinary_user_can_listen_on_port_80(sandbox):
    listen = "import socket; print(socket.create_server(('', 80)).getsockname()[1])"
    assert output(sandbox, script(listen)) == "80"
