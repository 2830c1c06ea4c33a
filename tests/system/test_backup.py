"""Follows docs/backup.md, on servers with fake VMs."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from e2b import Volume
from harness.guest import output

from agentenv.cli import repository

GUIDE = Path(__file__).parents[2] / "docs/backup.md"


def follow(heading, home, archive):
    """Run the first commands under a heading, apart from those that stop and start the server."""
    section = GUIDE.read_text().partition(f"\n## {heading}\n")[2]
    lines = re.search(r"```sh\n(.*?)```", section, re.S)[1]
    script = "\n".join(re.findall(r"^sudo (?!systemctl)(.*)", lines, re.M))
    variables = {"PATH": "/usr/bin:/bin", "home": home, "archive": archive}
    subprocess.run(["sh", "-euc", script], env=variables, check=True)


def make_key(server, name):
    """Return the SDK's options for a new key."""
    made = server.request("POST", "/api-keys", json={"name": name}).raise_for_status().json()
    return server.options | {"api_key": made["key"]}


def holding(server, text, **options):
    """Start a sandbox that has this text in a file which is only in its memory."""
    sandbox = server.create(**options)
    output(sandbox, f"echo {text} >/dev/shm/note")
    return sandbox


def note_of(sandbox):
    return sandbox.files.read("/dev/shm/note").strip()


def allocated_bytes(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.rglob("*"))


@pytest.mark.parametrize("wait_for", ["durable", "published"])
def test_an_archive_of_the_home_brings_everything_back_at_another_path(
    own_fake, tmp_path, monkeypatch, wait_for
):
    old = own_fake(AENV_SNAPSHOT_WAIT_FOR=wait_for)
    running, paused = holding(old, "running"), holding(old, "paused")
    paused.create_snapshot(name="task")
    paused.pause()
    ann = make_key(old, "ann")["api_key"]
    volume = Volume.create("data", api_url=old.url, api_key=old.key)
    monkeypatch.setenv("E2B_VOLUME_API_URL", old.url)
    volume.write_file("/note", "volume")
    old.stop()

    archive, home = tmp_path / "backup/aenv.tar", tmp_path / "restored"
    follow("Back up a node", old.home, archive)
    assert archive.stat().st_mode & 0o777 == 0o600
    taken = allocated_bytes(old.home)
    shutil.rmtree(old.home)
    # Installing has started a server, which has made a home of its own.
    fresh = own_fake(home)
    fresh.stop()
    follow("Restore a node", home, archive)
    assert allocated_bytes(home) <= taken + (1 << 20)
    assert not (home / "run").exists()

    new = fresh.start()
    monkeypatch.setenv("AENV_HOME_PATH", str(home))
    assert repository.check(None)
    assert new.key == old.key
    assert new.listed("/v2/sandboxes", "state") == ["paused", "paused"]
    transcript = new.request("GET", f"/sandboxes/{running.sandbox_id}/transcript")
    assert "echo running" in transcript.raise_for_status().text
    assert note_of(new.connect(running.sandbox_id)) == "running"
    assert note_of(new.connect(paused.sandbox_id)) == "paused"
    assert note_of(new.create("task")) == "paused"
    assert new.create(api_key=ann).is_running()
    monkeypatch.setenv("E2B_VOLUME_API_URL", new.url)
    volume = Volume.connect(volume.volume_id, api_url=new.url, api_key=new.key)
    assert volume.read_file("/note") == "volume"


def test_a_new_node_recovers_what_a_lost_one_had_published(own_fake, tmp_path):
    settings = {"AENV_SNAPSHOT_STORE": tmp_path / "shared", "AENV_SNAPSHOT_WAIT_FOR": "published"}
    lost = own_fake(**settings)
    paused = holding(lost, "paused")
    paused.pause()
    holding(lost, "hers", **make_key(lost, "ann")).create_snapshot(name="task")
    lost.request("POST", "/volumes", json={"name": "data"}).raise_for_status()
    lost.vanish()

    new = own_fake(**settings)
    assert new.sandbox_ids() == new.snapshot_ids() == []
    assert new.listed("/volumes", "name") == new.listed("/api-keys", "name") == []
    assert new.listed("/repository/sandboxes", "sandboxID") == [paused.sandbox_id]
    assert "task" in new.request("GET", "/repository/templates").text
    assert note_of(new.connect(paused.sandbox_id)) == "paused"
    assert note_of(new.create("task", **make_key(new, "ann"))) == "hers"
