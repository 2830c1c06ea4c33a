"""A run's checkpoint is whole or absent, and so is its restore, whatever fails."""

import contextlib
import itertools
import json
import signal

import httpx
import pytest
from e2b import NotFoundException, RateLimitException, SandboxException
from fakes import failing
from harness.fake_cluster import FakeCluster
from harness.guest import Keeper, output
from harness.waiting import eventually

from agentenv import failpoints, sdk
from agentenv.errors import StorageError

RUN = {"run": "one"}


def start_run(server, **options):
    """Return a running and a paused sandbox, which each have their own ID in a file."""
    members = [
        server.create(metadata=RUN | {"n": str(n)}, envs={"WORD": f"word-{n}"}, **options)
        for n in range(2)
    ]
    for member in members:
        member.files.write("f", member.sandbox_id)
    members[1].pause()
    return members


def check_restored(server, members, new_ids):
    assert list(new_ids) == [member.sandbox_id for member in members]
    for number, (old_id, new_id) in enumerate(new_ids.items()):
        info = server.request("GET", f"/sandboxes/{new_id}").json()
        assert (info["state"], info["metadata"]["n"]) == (
            ("running", "paused")[number],
            str(number),
        )
        assert output(server.connect(new_id), "cat f; echo $WORD") == f"{old_id}word-{number}"


def hidden_templates(server):
    return server.query("select id from templates where name like 'aenv-checkpoint/%'")


def test_a_restore_replaces_the_whole_run_and_refuses_the_old_handles(fake):
    members, bystander = start_run(fake), fake.create(metadata={"run": "two"})
    start = sdk.snapshot(members[0])
    taken = sdk.checkpoint("step-1", RUN, **fake.options)
    assert sdk.list_checkpoints(RUN, **fake.options) == [taken]
    with pytest.raises(SandboxException, match="'step-1' exists"):
        sdk.checkpoint("step-1", RUN, **fake.options)
    members[0].files.write("f", "later")
    later = fake.create(metadata=RUN)
    # Its snapshots are in no list and no tree, so nothing deletes them by the way.
    assert sdk.prune(bystander, start) == [start.snapshot_id]
    assert fake.snapshot_ids() == []

    for _ in range(2):
        new_ids = sdk.restore("step-1", **fake.options)
        check_restored(fake, members, new_ids)
        assert set(fake.sandbox_ids()) == {bystander.sandbox_id, *new_ids.values()}
    for old in (*members, later):
        with pytest.raises(NotFoundException, match="restored from the checkpoint 'step-1'"):
            sdk.run(old, "true")
        assert sdk.ending(old).fault == "platform"
    steps = sdk.transcript(new_ids[members[0].sandbox_id], **fake.options)
    assert [step["kind"] for step in steps][:5] == [
        "created",
        "write",
        "snapshot",
        "snapshot",
        "restored",
    ]

    assert {kind for kind, _ in sdk.clean(RUN, keep_checkpoints=True, **fake.options)} == {
        "sandbox"
    }
    assert "Deleted checkpoint step-1" in fake.client("clean", "-m", "run=one")
    assert (fake.sandbox_ids(), hidden_templates(fake)) == ([bystander.sandbox_id], [])


def test_an_empty_node_restores_a_run_from_the_repository(own_fake, tmp_path):
    first = own_fake(AENV_SNAPSHOT_STORE=tmp_path / "store", AENV_SNAPSHOT_PUBLISH_DELAY_SECS=900)
    members = start_run(first)
    start = sdk.snapshot(members[0])
    assert "of 2 sandboxes" in first.client("checkpoint", "create", "step-1", "-m", "run=one")
    first.vanish()
    second = own_fake(AENV_SNAPSHOT_STORE=tmp_path / "store")
    restored = json.loads(second.client("checkpoint", "restore", "step-1"))
    check_restored(second, members, {each["replaces"]: each["sandboxID"] for each in restored})
    assert "was restored" in second.request("GET", f"/sandboxes/{members[0].sandbox_id}").text
    assert second.create(start.snapshot_id).files.read("f") == members[0].sandbox_id
    second.client("checkpoint", "rm", "step-1")
    assert json.loads(second.client("checkpoint", "ls")) == []


def test_a_key_has_only_its_own_checkpoints_and_restores_within_its_quota(own_fake):
    server = own_fake()
    made = server.request("POST", "/api-keys", json={"name": "ann", "quotas": {"sandboxes": 2}})
    hers = server.options | {"api_key": made.json()["key"]}
    start_run(server, api_key=hers["api_key"])
    assert sdk.checkpoint("mine", RUN, **server.options).sandbox_ids == ()
    sdk.checkpoint("hers", RUN, **hers)
    with pytest.raises(NotFoundException, match="no checkpoint 'mine'"):
        sdk.restore("mine", **hers)
    assert len(sdk.restore("hers", **hers)) == 2
    sdk.clean(RUN, keep_checkpoints=True, **hers)
    other = server.create(api_key=hers["api_key"])
    with pytest.raises(RateLimitException, match="nothing was restored"):
        sdk.restore("hers", **hers)
    assert server.sandbox_ids() == [other.sandbox_id]


def is_lasting(name):
    return name.startswith(("catalog.", "repository.")) and "schedule" not in name


@contextlib.contextmanager
def crashing(server, count):
    """Kill the server after so many lasting steps, and start it again after the body."""
    steps = itertools.count(1)
    sprung = []

    def handle(name):
        if name.endswith(failpoints.DONE) and is_lasting(name) and next(steps) == count:
            server.crash()
            sprung.append(name)

    with failpoints.handled_by(handle):
        yield sprung
    if sprung:
        server.restart(signal.SIGKILL)


def breaking(server, count):
    return failing(is_lasting, StorageError("injected"), after=count - 1)


MISHAPS = [
    pytest.param(mishap, stride, marks=[pytest.mark.slow] * (stride == 1))
    for mishap in (crashing, breaking)
    for stride in (5, 1)
]


def attempt(server, path, **body):
    """Send a request, and tell whether it succeeded."""
    with contextlib.suppress(httpx.TransportError):
        return server.request("POST", path, json=body).is_success
    return False


@pytest.mark.parametrize(("mishap", "stride"), MISHAPS)
def test_a_checkpoint_is_whole_or_leaves_nothing(own_fake, mishap, stride):
    server = own_fake()
    members, outcomes = start_run(server), set()
    for count in itertools.count(1, stride):
        with mishap(server, count) as happened:
            is_answered = attempt(server, "/run-checkpoints", name="step", metadata=RUN)
        exists = bool(sdk.list_checkpoints(**server.options))
        assert exists or not is_answered
        outcomes.add(exists)
        if exists:
            new_ids = sdk.restore("step", **server.options)
            assert len(new_ids) == len(members)
            for new_id in new_ids.values():
                assert server.connect(new_id).files.read("f") in [m.sandbox_id for m in members]
            sdk.delete_checkpoint("step", **server.options)
        eventually(lambda: not hidden_templates(server))
        eventually(lambda: not list(server.home.glob("snapshot-store/repository/templates/*/*")))
        assert len(server.sandbox_ids()) == len(members)
        if not happened:
            break
    assert outcomes == {True, False}


@pytest.mark.parametrize(("mishap", "stride"), MISHAPS)
def test_a_restore_replaces_all_or_none(own_fake, mishap, stride):
    server = own_fake()
    start_run(server)
    sdk.checkpoint("step", RUN, **server.options)
    outcomes = set()
    for count in itertools.count(1, min(stride, 3)):
        before = set(server.sandbox_ids())
        with mishap(server, count) as happened:
            is_answered = attempt(server, "/run-checkpoints/step/restore")
        eventually(lambda: not server.query("select id from run_intents"))
        after = set(eventually(lambda: len(ids := server.sandbox_ids()) == 2 and ids))
        assert after.isdisjoint(before) or (after == before and not is_answered)
        outcomes.add(after == before)
        if not happened:
            break
    assert outcomes == {True, False}


@pytest.mark.parametrize("count", [1, 3, 6])
def test_a_trainer_that_dies_in_the_middle_changes_nothing_of_the_outcome(fake, count):
    def hang_up_during(path, body):
        steps = itertools.count(1)
        with fake.connection() as connection:

            def handle(name):
                if is_lasting(name) and next(steps) == count:
                    connection.close()

            with failpoints.handled_by(handle):
                connection.request("POST", path, json.dumps(body), {"X-API-Key": fake.key})
                eventually(lambda: connection.sock is None)

    members = start_run(fake)
    hang_up_during("/run-checkpoints", {"name": "step", "metadata": RUN})
    (taken,) = eventually(lambda: sdk.list_checkpoints(**fake.options))
    assert len(taken.sandbox_ids) == 2
    hang_up_during("/run-checkpoints/step/restore", {})
    eventually(lambda: all(sdk.ending(member) for member in members))
    sdk.delete_checkpoint("step", **fake.options)
    assert len(fake.sandbox_ids()) == 2


def test_a_run_on_several_nodes_is_checkpointed_and_read_through_a_gateway(tmp_path):
    with contextlib.closing(FakeCluster(tmp_path)) as cluster:
        nodes = [cluster.add_node(AENV_CLUSTER_MAX_SANDBOXES=1) for _ in range(2)]
        gateway = cluster.add_gateway()
        members = [node.create(metadata=RUN | {"n": str(n)}) for n, node in enumerate(nodes)]
        for member in members:
            output(member, f"echo {member.sandbox_id} >f")
        score = sdk.snapshot(gateway.connect(members[1].sandbox_id), metadata={"score": "1"})
        assert sdk.list_snapshots({"score": "1", **RUN}, **gateway.options) == [score]
        sdk.checkpoint("step", RUN, **gateway.options)
        assert gateway.snapshot_ids() == [score.snapshot_id]

        new_ids = sdk.restore("step", **gateway.options)
        assert set(gateway.sandbox_ids()) == set(new_ids.values())
        for member in members:
            new = gateway.connect(new_ids[member.sandbox_id])
            assert output(new, "cat f") == member.sandbox_id
            assert "was restored" in sdk.ending(member).message
            scripts = [step["command"][-1] for step in sdk.transcript(new) if "command" in step]
            assert scripts == [f"echo {member.sandbox_id} >f", "cat f"]
        assert len(gateway.listed("/endings?metadata=n%3D1", "sandboxID")) == 1
        assert len(sdk.clean(RUN, **gateway.options)) == 4
        assert not any(map(hidden_templates, nodes))
        assert not list(cluster.repository.glob("templates/*/*"))


def test_a_real_guests_processes_come_back_with_their_run(server):
    sandbox = server.create(metadata=RUN)
    Keeper.start(sandbox, 4)
    expected = Keeper.checksum(sandbox)
    sdk.checkpoint("real", RUN, **server.options)
    assert Keeper.checksum(sandbox, after_changing_every=4096) != expected
    (new_id,) = sdk.restore("real", **server.options).values()
    sdk.delete_checkpoint("real", **server.options)
    assert Keeper.checksum(server.connect(new_id)) == expected
