"""Volumes, through the SDK and from inside guests."""

import os
import signal

import httpx
import pytest
from e2b import NotFoundException, SandboxException, Volume, VolumeException
from harness.guest import fork, output

from agentenv.runtime.volumes.nfs import MOUNT_OPTIONS


def new_volume(server, monkeypatch, name):
    monkeypatch.setenv("E2B_VOLUME_API_URL", server.url)
    return Volume.create(name, api_url=server.url, api_key=server.key)


def test_content_is_written_listed_changed_and_removed(fake, monkeypatch):
    volume, other = (new_volume(fake, monkeypatch, name) for name in ("data", "other"))
    content = os.urandom(3_000_001)
    assert volume.write_file("/a/b/f", content, force=True, mode=0o600).size == len(content)
    volume.make_dir("/a/empty", uid=7)
    assert volume.read_file("../a/./b/f", format="bytes") == content
    assert [each.path for each in volume.list("/", depth=2)] == ["/a", "/a/b", "/a/empty"]
    changed = volume.update_metadata("/a/b/f", gid=9)
    assert (changed.mode, changed.gid, volume.get_info("/a/empty").uid) == (0o600, 9, 7)
    with pytest.raises(VolumeException, match="File exists"):
        volume.write_file("/a/b/f", "replaced")
    with pytest.raises(NotFoundException):
        volume.write_file("/missing/f", "x")
    with pytest.raises(VolumeException, match="exists"):
        new_volume(fake, monkeypatch, "data")
    stolen = {"Authorization": f"Bearer {other.token}"}
    url = f"{fake.url}/volumecontent/{volume.volume_id}/file?path=/a/b/f"
    assert httpx.get(url, headers=stolen).status_code == 401
    volume.remove("/a")
    assert not volume.exists("/a/b/f")
    assert not list(fake.home.glob("volumes/*/*"))
    assert fake.query("select distinct used_bytes from volumes") == [(4096,)]


def test_a_mount_is_shared_and_lives_through_forks_pauses_and_restarts(own_server, monkeypatch):
    server = own_server(AENV_VOLUME_MAX_SIZE_MIB=20)
    volume, private = (new_volume(server, monkeypatch, name) for name in ("data", "private"))
    volume.write_file("/given", "by the API\n")
    sandbox = server.create(volume_mounts={"/data": volume}, allow_internet_access=False)
    work = """
        set -e; cd /data; cat given
        head -c 3M /dev/urandom | tee ~/big >big
        mkdir -p many/deep; (cd many; touch {1..150}; ls | wc -l); mv many moved; rm -r moved
        ln big hard; ln -s big soft; chmod 640 hard; truncate -s 4M big; truncate -s 3M hard
        git init -q repo; git -C repo -c user.name=a -c user.email=a@b commit -qm m --allow-empty
        stat -Lc '%a %h %U' soft; ls -a | xargs
    """
    assert output(sandbox, work).split("\n") == [
        *("by the API", "151", "640 2 user", ". .. big given hard repo soft")
    ]
    assert volume.read_file("/soft", format="bytes") == sandbox.files.read("big", format="bytes")

    (child,) = fork(sandbox)
    sandbox.pause()
    server.restart(signal.SIGKILL)
    output(child, "echo child >/data/note")
    assert output(sandbox.connect(), "cat /data/note") == "child"
    sandbox.pause(keep_memory=False)
    assert output(sandbox.connect(), "cmp big /data/big; git -C /data/repo log --format=%s") == "m"

    assert "quota" in output(
        child, "dd if=/dev/zero of=/data/f bs=1M count=30 conv=fsync 2>&1; true"
    )
    arguments = f"b'10.254.1.1:/{private.volume_id}', b'/mnt', b'nfs', 0, b'{MOUNT_OPTIONS}'"
    assert (
        output(
            child, f'sudo python3 -c "import ctypes; print(ctypes.CDLL(None).mount({arguments}))"'
        )
        == "-1"
    )
    with pytest.raises(SandboxException, match="volume 'absent' not found"):
        server.create(volume_mounts={"/data": "absent"})
