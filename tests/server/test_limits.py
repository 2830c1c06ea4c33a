"""Limits that no other test reaches. Where one is too high to reach, it is lowered."""

import contextlib
import resource
import socket

import pytest
from harness.guest import output, script
from harness.images import entry, tar_of
from harness.waiting import eventually
from harness.world import OTHER

from agentenv.errors import TooLarge, TooManyRequests
from agentenv.runtime.telemetry import journal
from agentenv.runtime.volumes import store
from agentenv.storage.catalog.database import Database
from agentenv.templates import copying, records
from agentenv.templates.oci.archives import Staging


def test_a_line_of_forks_cannot_pile_up_metadata(fake):
    sandbox = fake.create(metadata={"a": "x" * 600_000})
    more = {"metadata": {"b": "x" * 600_000}}
    refused = fake.request("POST", f"/sandboxes/{sandbox.sandbox_id}/fork", json=more)
    assert (refused.status_code, "metadata is over" in refused.text) == (413, True)
    assert fake.sandbox_ids() == [sandbox.sandbox_id]


def test_connections_past_the_limit_are_refused_and_leave_descriptors_for_sandboxes(own_server):
    server = own_server()
    sandbox, (host, port) = server.create(), server.variables["API_ADDR"].split(":")
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (400, 400))
    with server.connection() as early, contextlib.ExitStack() as stack:
        for _ in range(400):
            last = stack.enter_context(socket.create_connection((host, port), 60))
        assert b"the server has 200 connections open" in last.recv(1000)
        early.request(
            "POST", f"/sandboxes/{sandbox.sandbox_id}/pause", None, {"X-API-Key": server.key}
        )
        assert early.getresponse().status == 204
    eventually(lambda: server.request("GET", "/health").is_success)


@pytest.mark.slow
def test_a_guest_that_opens_connections_without_end_is_refused_and_recovers(world, server, sandbox):
    flood = f"""
        import socket
        for _ in range(int(input())):
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as out:
                for port in range(10000, 11000):
                    out.sendto(b"", ("{OTHER}", port))
    """
    output(sandbox, f"echo 2 | {script(flood)}")
    assert not server.refusals(sandbox)
    eventually(
        lambda: output(sandbox, f"echo 30 | {script(flood)}") or server.refusals(sandbox), 200
    )
    assert OTHER in output(sandbox, "sleep 1; curl -sS --retry 3 http://other.test")


@pytest.fixture
async def database(tmp_path):
    async with Database.open(tmp_path / "catalog.db") as opened:
        yield opened


async def test_a_sandboxs_log_keeps_its_newest_events(database):
    await database.run(journal.note, "other", "kept")
    await database.run(journal.note, "one", *map(str, range(5001)))
    await database.run(journal.note, "one", "line", source=journal.CONSOLE)
    texts = [each.text for each in await database.run(journal.read, "one")]
    assert texts == [*map(str, range(1, 5001)), "line"]
    assert len(await database.run(journal.read, "other")) == 1


async def test_builds_and_volumes_are_counted(database, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_MOST_OPEN", 1)
    monkeypatch.setattr(store, "_MOST_VOLUMES", 1)
    wanted, volumes = (
        records.BuildRequest(("default",), 1, 256, 0),
        store.Volumes(tmp_path / "v", database, 1 << 20),
    )
    first, volume = await database.run(records.add, "a", wanted), await volumes.create("a")
    with pytest.raises(TooManyRequests, match="1 builds are waiting"):
        await database.run(records.add, "b", wanted)
    with pytest.raises(TooManyRequests, match="1 volumes"):
        await volumes.create("b")
    await database.run(records.fail, first.id, {}, [])
    await volumes.delete(volume.id)
    assert await database.run(records.add, "b", wanted)
    assert await volumes.create("b")


async def test_an_upload_with_too_many_members_is_refused(tmp_path, monkeypatch):
    async def archive():
        yield tar_of(*map(entry, "abc"))

    monkeypatch.setattr(copying, "_MAX_MEMBERS", 2)
    uploads = copying.Uploads(tmp_path / "uploads", Staging(tmp_path / "staging"), 1 << 20)
    with pytest.raises(TooLarge, match="over 2 members"):
        await uploads.add("key", archive())
    assert not uploads.find("key")
