import json
import re

from harness.guest import output

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b1m\u202e\r\nx"


def test_agentenvs_commands_flags_and_words_work(offline, fake):
    aenv = offline.using(**fake.exports)
    sandbox_id = aenv("start", "base", "-d", "--secure", "--timeout", 900)
    assert aenv("exec", sandbox_id, "sh", "-c", "echo kept >f") == ""
    assert aenv("pause", sandbox_id) == f"Paused {sandbox_id}"
    assert [(each["sandboxID"], each["state"]) for each in aenv.json("list")] == [
        (sandbox_id, "paused")
    ]
    assert f"aenv resume {sandbox_id}" in aenv.complaint("exec", sandbox_id, "true", status=125)
    assert aenv("resume", sandbox_id, "--timeout", 600) == f"Resumed {sandbox_id}"
    before = aenv.json("ls", "--output", "json")[0]["endAt"]
    assert aenv("timeout", sandbox_id, 5000) == f"Timeout for {sandbox_id} set to 5000s"
    assert aenv.json("ls")[0]["endAt"] > before

    taken = aenv("snapshot", "create", sandbox_id, "--name", "mine")
    assert taken == f"Created snapshot {fake.snapshot_ids()[0]}"
    assert aenv.json("snap", "ls", "--sandbox-id", sandbox_id)[0]["names"] == ["mine:default"]
    assert aenv.json("snap", "list", "--sandbox-id", "0" * 20) == []
    assert aenv("run", "mine", "cat", "f") == "kept"
    assert re.search(r"^base +[0-9a-f]{20} +ready", aenv("templates", "ls", "-otable"), re.M)
    assert aenv("template", "rm", "mine") == "Deleted template mine"
    assert aenv("rm", sandbox_id) == f"Deleted sandbox {sandbox_id}"
    assert (fake.sandbox_ids(), fake.snapshot_ids()) == ([], [])


def test_metadata_and_prefixes_select_and_nothing_else_does(offline, fake):
    aenv = offline.using(**fake.exports)
    label = "run=a b&c=%41+é"
    parent = aenv("start", "base", "-d", "-m", label, "-m", "role=parent", "-e", "A=1")
    (fork,) = aenv("fork", parent[:8], "-n", 1).split()
    assert aenv("exec", fork[:8], "sh", "-c", "echo $A") == "1"
    other = fake.create(metadata={"run": "a b&c=A+é"}).sandbox_id
    assert sorted(aenv("ls", "-q", "-m", label).split()) == sorted([parent, fork])
    assert aenv("ls", "-q", "-m", label, "--state", "paused") == ""

    assert "begins with ''" in aenv.complaint("rm", "")
    assert "begins with '../x'" in aenv.complaint("rm", parent, "../x")
    assert "--all" in aenv.complaint("rm", status=2)
    assert "NAME=VALUE" in aenv.complaint("rm", "-m", "run", status=2)
    assert aenv("rm", "--all", "--dry-run").count("Would delete") == 3
    assert len(fake.sandbox_ids()) == 3
    assert aenv("rm", "-m", label).count("Deleted") == 2
    assert fake.sandbox_ids() == [other]
    ended = {each["sandboxID"]: each["reason"] for each in aenv.json("ls", "--ended")}
    assert (ended[parent], ended[fork]) == ("killed", "killed")


def test_a_stuck_sandbox_shows_what_it_runs_and_none_of_that_drives_the_terminal(aenv, server):
    sandbox = server.create(metadata={HOSTILE: HOSTILE})
    short = sandbox.sandbox_id[:10]
    assert aenv.attempt("exec", short, "sh", "-c", "exit 7", HOSTILE).returncode == 7
    stuck = sandbox.commands.run(f"exec -a '{HOSTILE}' sleep 1000", background=True)
    following = aenv.spawn("logs", short, "--follow", "-o", "json")
    output(sandbox, f"echo 'spoken {HOSTILE}' >/dev/console", user="root")

    found = aenv.json("inspect", short)
    assert "envdAccessToken" not in found
    assert [(each["status"], each["exitCode"]) for each in found["commands"][:2]] == [
        ("exited", 7),
        ("running", None),
    ]
    assert stuck.pid in [each["pid"] for each in found["processes"]]
    (usage,) = aenv.json("top")
    assert 0 < usage["memUsed"] < usage["memTotal"]
    for arguments in (["ls"], ["inspect", short], ["top", "--once"], ["top", short, "--once"]):
        screen = aenv.screen(*arguments)
        assert "owned" in screen
        assert screen.replace("\r\n", "").isprintable()
    watching = aenv.terminal("top")
    watching.expect(f"(?s)1 running.*{sandbox.sandbox_id}")
    watching.type("\x03")
    assert watching.finish() == 130
    assert "\x1b]" not in watching.screen

    logged = aenv.screen("logs", short)
    assert "spoken" in logged
    assert logged.replace("\r\n", "").isprintable()
    sandbox.kill()
    followed = following.communicate(timeout=120)[0].splitlines()
    assert followed == aenv("logs", short, "-o", "json").splitlines()
    assert json.loads(aenv("logs", short, "-n", 1, "-o", "json")) == json.loads(followed[-1])
    assert re.search(r"(?s)Reason +killed.*exit 7", aenv.screen("inspect", short))


def test_a_search_is_rewound_drawn_compared_and_pruned(aenv, server, sandbox):
    def snapshot(script, *options):
        output(sandbox, script)
        return aenv("snap", "create", sandbox.sandbox_id, *options).split()[-1]

    root, left = snapshot("echo 1 >a", "--name=root"), snapshot("touch left")
    assert aenv("rewind", sandbox.sandbox_id[:8], "root").startswith("Rewound")
    right = snapshot("echo 22 >a")
    assert output(sandbox, "ls") == "a"

    assert [each["parentID"] for each in aenv.json("tree", left[:8])] == [None, root, root]
    lines = [line.split() for line in aenv.screen("tree", sandbox.sandbox_id[:8]).splitlines()]
    assert [line[:2] for line in lines] == [["◆", root], ["├─●", left], ["●", right]]
    assert lines[2][-1] == sandbox.sandbox_id
    changes = aenv.json("diff", left[:8], right, "/home/user")
    assert [(each["path"], each["change"]) for each in changes] == [
        ("/home/user/a", "modified"),
        ("/home/user/left", "removed"),
    ]
    pruning = "snapshot", "prune", "root", "--keep", right[:8]
    assert aenv(*pruning, "--dry-run") == f"Would delete snapshot {left}"
    assert aenv(*pruning) == f"Deleted snapshot {left}"
    aenv("snapshot", "rm", right[:8])
    assert server.snapshot_ids() == [root]


def test_a_key_is_made_limited_and_revoked(offline, fake):
    aenv = offline.using(**fake.exports)
    theirs = aenv.using(E2B_API_KEY=aenv("key", "create", "team", "--sandboxes=1", "--vcpus=64"))
    sandbox_id = theirs("start", "base", "-d")
    assert "quota" in theirs.complaint("start", "base", "-d")
    assert sandbox_id in theirs("top", "-o", "table")
    assert re.search(r"team +sandboxes +1 +1/1 ", aenv("key", "ls", "-o", "table"))
    aenv("key", "update", "team", "--sandboxes=none", "--snapshots=3")
    (listed,) = aenv.json("key", "ls")
    limits = {name: value for name, value in listed["quotas"].items() if value is not None}
    assert limits == {"vcpus": 64, "snapshots": 3}
    theirs("rm", "--all")
    assert aenv("key", "rm", "team") == "Deleted key team"
    assert "refuses the API key" in theirs.complaint("ls")
