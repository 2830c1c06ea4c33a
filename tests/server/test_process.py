"""Commands, through the SDK."""

import hashlib
import signal
import time

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    SandboxException,
    TimeoutException,
)
from harness.guest import output, running, script
from harness.server import memory_of
from harness.waiting import eventually


def test_a_command_gives_both_streams_and_its_status(sandbox):
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run("echo out; echo err >&2; exit 3")
    result = raised.value
    assert (result.stdout, result.stderr, result.exit_code) == ("out\n", "err\n", 3)
    assert result.error == "exit status 3"


def test_a_character_that_is_printed_in_pieces_arrives_whole(sandbox):
    pieces = r"printf '\xe2'; sleep 0.2; printf '\x82'; sleep 0.2; printf '\xac'"
    assert sandbox.commands.run(pieces).stdout == "€"


def test_a_background_child_does_not_hold_the_call_and_may_go_on_writing(sandbox):
    writer = "(until [ -e go ]; do sleep 0.1; done; seq 100000 && touch survived) &"
    assert sandbox.commands.run(f"sleep 300 & {writer} echo hi").stdout == "hi\n"
    sandbox.files.write("go", "")
    eventually(lambda: sandbox.files.exists("survived"))
    assert running(sandbox, "sleep 300")


@pytest.mark.parametrize("rounds", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_output_that_goes_through_tee_is_whole_every_time(sandbox, rounds):
    expected = "".join(f"{number}\n" for number in range(1, 20001)) + "PASSED\n"
    for _ in range(rounds):
        result = sandbox.commands.run("exec > >(tee log) 2>&1; seq 20000; echo PASSED")
        assert (result.stdout == expected, result.error or None) == (True, None)
        assert sandbox.commands.run("seq 3 > >(tee log)").stdout == "1\n2\n3\n"


def test_output_waits_for_any_filter_however_slow(sandbox):
    late = script("import sys, time; text = sys.stdin.read(); time.sleep(1); print(text, end='')")
    commands = (
        "exec > >(sleep 12; cat); seq 3",
        f"exec > >({late}); seq 3",
        "exec > >(sort -r | (sleep 1; tac) | tee log); seq 3",
        "exec > >(while read line; do sleep 0.3; echo $line; done); seq 3",
        "mkfifo pipe; (sleep 1; cat) <pipe & exec >pipe; seq 3",
        "exec 3>&1 2> >(sleep 1; cat >&3); seq 3 >&2",
        script(
            """
            import subprocess
            child = subprocess.Popen("sleep 1; cat", shell=True, stdin=subprocess.PIPE, bufsize=0)
            child.stdin.write(b"1\\n2\\n3\\n")
            """
        ),
    )
    handles = [sandbox.commands.run(each, background=True, timeout=300) for each in commands]
    results = [(result.stdout, result.error or None) for result in (h.wait() for h in handles)]
    assert results == [("1\n2\n3\n", None)] * len(commands)


def test_no_kind_of_background_job_holds_the_call(sandbox):
    launch = script("import subprocess; subprocess.Popen(['sleep', '900'])")
    for job in ("while :; do :; done &", "yes | sleep 900 &", "echo | sleep 900 &", f"{launch};"):
        for stdin in (False, True):
            result = sandbox.commands.run(f"{job} echo hi", stdin=stdin, timeout=300)
            assert (result.stdout, result.error or None) == ("hi\n", None), job
        sandbox.commands.run("kill -9 -1 || true")


def test_a_filter_that_a_job_keeps_open_catches_up_and_the_result_says_that_it_may_be_cut(sandbox):
    result = sandbox.commands.run("exec > >(sleep 1; tee log); sleep 900 & echo hi", timeout=300)
    assert (result.stdout, result.exit_code) == ("hi\n", 0)
    assert "its output may be cut" in result.error


def test_a_command_can_be_killed_or_time_out_while_it_waits_for_its_filter(sandbox):
    stuck = "echo up; exec > >(sleep 903); echo lost"
    handle = sandbox.commands.run(stuck, background=True, timeout=0)
    eventually(lambda: not sandbox.files.exists(f"/proc/{handle.pid}"))
    assert [each.pid for each in sandbox.commands.list()] == [handle.pid]
    assert handle.kill()
    with pytest.raises(CommandExitException, match="code -1"):
        handle.wait()
    with pytest.raises(TimeoutException):
        sandbox.commands.run(stuck, timeout=3)
    eventually(lambda: not running(sandbox, "sleep 903"))


@pytest.mark.parametrize("ending", ["kill", "timeout"])
def test_ending_a_command_ends_its_session_and_spares_a_daemon(sandbox, ending):
    command = "setsid sleep 900 & sleep 901 & set -m; sleep 902 & echo up; wait"
    handle = sandbox.commands.run(command, background=True, timeout=5 if ending == "timeout" else 0)
    assert next(iter(handle))[0] == "up\n"
    eventually(lambda: running(sandbox, "sleep 900"))
    if ending == "kill":
        assert handle.kill()
    with pytest.raises(CommandExitException if ending == "kill" else TimeoutException):
        handle.wait()
    eventually(lambda: not running(sandbox, "sleep 90[12]"))
    assert running(sandbox, "sleep 900")


def test_a_client_that_reconnects_gets_what_nobody_received_and_then_the_status(sandbox):
    command = "echo seen; until [ -e go ]; do sleep 0.1; done; echo missed; touch done; exit 7"
    handle = sandbox.commands.run(command, background=True)
    assert next(iter(handle))[0] == "seen\n"
    handle.disconnect()
    time.sleep(1)
    sandbox.files.write("go", "")
    eventually(lambda: not sandbox.commands.list())
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.connect(handle.pid).wait()
    assert (raised.value.stdout, raised.value.exit_code) == ("missed\n", 7)


def test_output_that_nobody_follows_is_kept_as_a_bounded_tail(sandbox):
    command = "until [ -e go ]; do sleep 0.1; done; head -c 20M /dev/zero; echo end"
    handle = sandbox.commands.run(command, background=True)
    handle.disconnect()
    time.sleep(1)
    sandbox.files.write("go", "")
    eventually(lambda: not sandbox.commands.list())
    result = sandbox.commands.connect(handle.pid).wait()
    tail = result.stdout
    assert "its output is cut" in result.error
    assert tail.endswith("\0end\n")
    assert 1 << 19 < len(tail) < 2 << 20


def test_each_callback_gets_its_own_text_before_the_timeout(sandbox):
    out, err = [], []
    output(sandbox, "true")
    with pytest.raises(TimeoutException):
        sandbox.commands.run(
            "printf out; printf err >&2; sleep 9",
            timeout=2,
            on_stdout=out.append,
            on_stderr=err.append,
        )
    assert (out, err) == (["out"], ["err"])


def test_an_unknown_program_is_named(sandbox):
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run("nosuchcmd")
    assert raised.value.exit_code == 127
    assert "nosuchcmd" in raised.value.stderr


def test_one_huge_line_reaches_a_slow_reader_while_the_servers_memory_stays_flat(server, sandbox):
    blocks = [b"%07d" % number * 15000 for number in range(1000)]
    code = "import sys\nfor n in range(1000): sys.stdout.buffer.write(b'%07d' % n * 15000)"
    handle = sandbox.commands.run(script(code), background=True, timeout=0)
    before, most = memory_of(server.process.pid), 0
    digest = hashlib.sha256()
    for number, (text, _, _) in enumerate(handle):
        digest.update(text.encode())
        if number < 5:
            time.sleep(1)
        most = max(most, memory_of(server.process.pid))
    assert digest.digest() == hashlib.sha256(b"".join(blocks)).digest()
    assert most - before < 20 << 20


def test_input_reaches_a_command_until_it_is_closed(sandbox):
    text = "héllo\n" * 7_200_000
    assert len(text.encode()) > 50_000_000
    handle = sandbox.commands.run("md5sum", background=True, stdin=True, timeout=0)
    sandbox.commands.send_stdin(handle.pid, text, request_timeout=900)
    sandbox.commands.close_stdin(handle.pid)
    assert handle.wait().stdout.split()[0] == hashlib.md5(text.encode()).hexdigest()


def test_a_command_without_stdin_reads_nothing_and_refuses_input(sandbox):
    assert output(sandbox, "cat") == ""
    handle = sandbox.commands.run("sleep 100", background=True)
    with pytest.raises(SandboxException, match="stdin"):
        sandbox.commands.send_stdin(handle.pid, "x")


def test_running_commands_are_listed_and_can_be_followed_twice(sandbox):
    first = sandbox.commands.run("read x; echo $x", background=True, stdin=True, envs={"A": "b"})
    (listed,) = sandbox.commands.list()
    assert (listed.pid, listed.args[-1], listed.envs) == (first.pid, "read x; echo $x", {"A": "b"})
    second = sandbox.commands.connect(first.pid)
    sandbox.commands.send_stdin(first.pid, "both\n")
    assert first.wait().stdout == second.wait().stdout == "both\n"
    assert sandbox.commands.kill(first.pid) is False
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(999_999)


def test_a_command_can_catch_sigterm(server, sandbox):
    handle = sandbox.commands.run("trap 'exit 9' TERM; echo up; sleep 99 & wait", background=True)
    next(iter(handle))
    body = {"process": {"pid": handle.pid}, "signal": "SIGNAL_SIGTERM"}
    headers = server.guest_headers(sandbox)
    server.request("POST", "/process.Process/SendSignal", headers, json=body).raise_for_status()
    with pytest.raises(CommandExitException) as raised:
        handle.wait()
    assert raised.value.exit_code == 9


def test_users_and_directories_are_honoured_or_refused(sandbox):
    assert output(sandbox, "echo $(whoami) $PWD $(sudo whoami)") == "user /home/user root"
    assert (
        output(sandbox, "echo $(whoami) $HOME $PWD", user="root", cwd="/tmp") == "root /root /tmp"
    )
    with pytest.raises(AuthenticationException, match="nobody-here"):
        sandbox.commands.run("true", user="nobody-here")
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")


def test_a_commands_variables_beat_the_sandboxs_and_stay_text(server):
    odd = "$(touch /tmp/ran) `x` 'q' \"d\"\n€"
    sandbox = server.create(envs={"A": "sandbox", "B": odd, "PATH": "/mine:/usr/bin"})
    shown = output(sandbox, 'printf %s "$A|$B|$PATH|$E2B_SANDBOX_ID"', envs={"A": "command"})
    assert shown == f"command|{odd}|/mine:/usr/bin|{sandbox.sandbox_id}"
    assert not sandbox.files.exists("/tmp/ran")


@pytest.mark.parametrize("seconds", [7, pytest.param(330, marks=pytest.mark.slow)])
def test_a_long_think_between_two_calls_is_no_error(server, sandbox, seconds):
    waiting = sandbox.commands.run("read x; echo $x", background=True, stdin=True, timeout=0)
    with server.connection() as connection:
        connection.request("GET", "/health")
        assert connection.getresponse().read() == b""
        time.sleep(seconds)
        connection.request("GET", "/health")
        assert connection.getresponse().status == 204
    sandbox.commands.send_stdin(waiting.pid, "awake\n")
    assert waiting.wait().stdout == "awake\n"


def test_a_command_outlives_a_killed_server_whose_clients_are_told(own_server):
    server = own_server()
    sandbox = server.create()
    handle = sandbox.commands.run("read x; echo $x", background=True, stdin=True, timeout=0)
    server.restart(signal.SIGKILL)
    with pytest.raises(Exception, match=r"(?i)connection|read|body"):
        handle.wait()
    again = sandbox.commands.connect(handle.pid)
    sandbox.commands.send_stdin(handle.pid, "alive\n")
    assert again.wait().stdout == "alive\n"
