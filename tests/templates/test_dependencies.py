"""The download of Firecracker's release, from a local server with the same layout."""

import functools
import hashlib
import http.server
import io
import os
import platform
import tarfile
import threading

import pytest

from agentenv.config import DebianSettings
from agentenv.config.loading import load_settings
from agentenv.errors import HostError
from agentenv.runtime.vmm.firecracker_machine import CHECKSUMS, downloaded_binary
from agentenv.templates.dependencies import Dependencies
from agentenv.templates.tools import Source

NAME = f"firecracker-v1.16.1-{platform.machine()}"


def publish(archive, member):
    with tarfile.open(archive, "w:gz") as tar:
        info = tarfile.TarInfo(f"release-v1.16.1-{platform.machine()}/{member}")
        info.size = 6
        tar.addfile(info, io.BytesIO(b"binary"))
    CHECKSUMS[platform.machine()] = hashlib.sha256(archive.read_bytes()).hexdigest()


@pytest.fixture
def release(tmp_path, monkeypatch):
    """The published archive, and a function that does what each start does on a KVM host."""
    monkeypatch.setattr("agentenv.templates.dependencies.why_not_kvm", lambda _: None)
    monkeypatch.setitem(CHECKSUMS, platform.machine(), "")
    archive = tmp_path / "releases" / "v1.16.1" / f"{NAME}.tgz"
    archive.parent.mkdir(parents=True)
    publish(archive, NAME)
    others = Dependencies(load_settings(environ={"AENV_HOME_PATH": str(tmp_path)}))
    for directory in (others.kernel.directory, others.base_layer.parent):
        directory.mkdir(parents=True)
    others.base_layer.touch()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)

    def set_up(driver="firecracker"):
        environ = {
            "AENV_HOME_PATH": str(tmp_path),
            "AENV_VMM_DRIVER": driver,
            "AENV_FIRECRACKER_RELEASES_URL": f"http://127.0.0.1:{server.server_port}/releases",
        }
        settings = load_settings(environ=environ)
        Dependencies(settings).fetch(print)
        return downloaded_binary(settings)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield archive, set_up
        server.shutdown()


def test_the_release_is_fetched_once(release):
    archive, set_up = release
    assert set_up().read_bytes() == b"binary"
    archive.unlink()
    assert os.access(set_up(), os.X_OK)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda archive: os.truncate(archive, 50), "has the checksum .* and not"),
        (lambda archive: archive.unlink(), "cannot download .* 404"),
        (lambda archive: publish(archive, "jailer"), f"does not hold .*{NAME}"),
    ],
)
def test_a_bad_release_is_refused_and_qemu_is_used_if_allowed(release, damage, cause, caplog):
    archive, set_up = release
    damage(archive)
    with pytest.raises(HostError, match=cause):
        set_up()
    assert not list(set_up("auto").parent.glob("firecracker*"))
    assert "QEMU is used" in caplog.text
    publish(archive, NAME)
    assert set_up("auto").read_bytes() == b"binary"


@pytest.mark.parametrize(
    ("given", "sources"),
    [
        ({}, []),
        ({"mirror": "deb file:/flat ./"}, ["deb file:/flat ./"]),
        (
            {"mirror": "http://m.test/debian/"},
            ["http://m.test/debian/", "deb http://m.test/debian-security bookworm-security main"],
        ),
        (
            {"mirror": "http://m.test", "security_mirror": "http://s.test"},
            ["http://m.test", "deb http://s.test bookworm-security main"],
        ),
    ],
)
def test_an_ordinary_mirror_brings_the_security_updates_that_have_the_kernel(given, sources):
    assert list(Source.of("x86_64", DebianSettings(**given)).mirrors) == sources
