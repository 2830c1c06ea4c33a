"""What a transcript has, who may read it, and for how long."""

import json
import signal

import pytest
from e2b import NotFoundException
from harness.guest import fork, output
from harness.waiting import eventually
from hypothesis import given
from hypothesis import strategies as st

from agentenv import sdk
from agentenv.runtime.telemetry.command_log import BoundedOutput


def summary(steps):
    return [step["command"][-1] if "command" in step else step["kind"] for step in steps]


def test_a_transcript_has_every_step_and_outlasts_the_sandbox_and_the_server(own_fake):
    server = own_fake()
    sandbox = server.create()
    output(sandbox, "echo out; echo err >&2")
    sandbox.files.write("f", "four")
    sandbox.files.rename("f", "g")
    sandbox.files.remove("g")
    start = sandbox.create_snapshot(name="start").snapshot_id
    server.vm_of(sandbox).slot.refusals["tcp 192.0.2.1:80"] += 2
    sdk.run(sandbox, "exit 3")
    eventually(lambda: server.query("select 1 from refusals"))
    sandbox.pause()
    sandbox.connect()
    sdk.rewind(sandbox, "start")
    sdk.run(sandbox, "echo last; echo b >/proc/sysrq-trigger; sleep 900", user="root")
    eventually(lambda: len(server.query("select 1 from steps where kind = 'command'")) == 3)
    server.restart(signal.SIGKILL)

    steps = sdk.transcript(sandbox)
    assert [step["kind"] for step in steps] == [
        *("created", "command", "write", "move", "remove", "snapshot", "command", "connection"),
        *("paused", "resumed", "rewound", "command", "ended"),
    ]
    assert [step["snapshotID"] for step in steps] == ["base:default"] * 5 + [start] * 8
    assert {"stdout": "out\n", "stderr": "err\n", "exitCode": 0}.items() <= steps[1].items()
    assert steps[1]["time"] <= steps[1]["endedAt"] <= steps[2]["time"]
    assert (steps[2]["path"], steps[2]["size"], steps[6]["exitCode"]) == ("/home/user/f", 4, 3)
    assert (steps[7]["outcome"], steps[7]["count"]) == ("refused", 2)
    assert (steps[-1]["reason"], steps[-1]["fault"]) == ("guest_shutdown", "workload")

    lines = server.client("transcript", sandbox.sandbox_id[:8]).splitlines()
    assert list(map(json.loads, lines)) == steps
    shown = server.client("transcript", sandbox.sandbox_id, "-o", "table")
    assert all(text in shown for text in ("$ exit 3", "| out", "! err", "refused: tcp 192.0.2.1"))
    with pytest.raises(NotFoundException):
        sdk.transcript("0" * 20, **server.options)


def test_a_fork_begins_with_its_parent_and_a_branch_reads_alone(fake):
    parent = fake.create()
    output(parent, "echo 1")
    root = parent.create_snapshot()
    output(parent, "echo dead end")
    sdk.rewind(parent, root)
    output(parent, "echo 2")
    (child,) = fork(parent)
    output(parent, "echo not the childs")
    output(child, "echo 3")
    leaf = child.create_snapshot().snapshot_id
    output(child, "echo after")
    parent.kill()

    before, after = (
        ["created", "echo 1", "snapshot"],
        ["rewound", "echo 2", "forked", "echo 3", "snapshot"],
    )
    assert summary(sdk.transcript(child)) == [*before, "echo dead end", *after, "echo after"]
    assert summary(sdk.transcript(fake.create(leaf), branch=True)) == [*before, *after, "created"]
    assert summary(map(json.loads, fake.client("transcript", leaf).splitlines())) == before + after
    assert sdk.transcript(child)[-3]["snapshotID"] == root.snapshot_id


def test_no_value_of_a_variable_is_kept_and_only_the_owner_reads_output(fake):
    with fake.other_key() as key:
        sandbox = fake.create(api_key=key, envs={"TOKEN": "first-secret"})
        output(sandbox, "echo $TOKEN $OWN second-secret", envs={"OWN": "second-secret"})
        sdk.run(sandbox, "echo $OWN", envs={"OWN": "third-secret"})
        commands = sdk.transcript(sandbox)[1:]
        assert [step["stdout"] for step in commands] == ["${TOKEN} ${OWN} ${OWN}\n", "${OWN}\n"]
        assert not fake.query("select 1 from steps where facts like '%-secret%'")
        operators = sdk.transcript(sandbox.sandbox_id, **fake.options)
        assert (summary(operators[1:]), "stdout" in operators[1]) == (summary(commands), False)
        with pytest.raises(NotFoundException):
            sdk.transcript(fake.create().sandbox_id, **fake.options | {"api_key": key})


@given(
    st.lists(st.sampled_from([b"SECRET", b"x", b"yyy", b"\n"]), max_size=30),
    st.integers(0, 40),
    st.integers(1, 9),
)
def test_no_part_of_a_value_is_left_at_a_cut(pieces, limit, chunk):
    stream, kept = b"".join(pieces), BoundedOutput(limit, {"a": "SECRET"})
    for at in range(0, len(stream), chunk):
        kept.add(stream[at : at + chunk])
    assert not set("SECRT") & set(kept.text())
    if len(stream) <= limit:
        assert kept.text() == stream.decode().replace("SECRET", "${a}")


def test_output_is_bounded_and_can_be_turned_off(fake, own_fake):
    sandbox = fake.create()
    sandbox.files.write("f", "a" * 3000 + "z" * 3000)
    output(sandbox, "cat f")
    expected = f"{'a' * 2048}\n[1904 bytes are left out]\n{'z' * 2048}"
    assert sdk.transcript(sandbox)[-1]["stdout"] == expected
    quiet = own_fake(AENV_TRANSCRIPT_OUTPUT_KIB=0).create()
    output(quiet, "echo private")
    assert {"stdout", "exitCode"} & sdk.transcript(quiet)[-1].keys() == {"exitCode"}


def test_the_oldest_steps_give_way_and_a_transcript_says_so(own_fake):
    server = own_fake(AENV_TRANSCRIPT_MAX_SIZE_MIB=1, AENV_TRANSCRIPT_OUTPUT_KIB=400)
    sandbox = server.create()
    sandbox.files.write("f", "a" * 400_000)
    for _ in range(4):
        output(sandbox, "cat f")
    assert summary(sdk.transcript(sandbox)) == ["gap", "cat f", "cat f"]


def test_a_terminal_obeys_nothing_of_a_transcript(fake):
    sandbox = fake.create()
    output(sandbox, "echo '\x1b]0;title\x07'")
    assert "\x1b" not in fake.client("transcript", sandbox.sandbox_id, "-o", "table")
