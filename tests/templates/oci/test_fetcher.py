"""overlaybd images, whose blocks are fetched as the guest reads them."""

import hashlib
import random
import signal

import pytest
from e2b import SandboxException
from harness import overlaybd
from harness.guest import output
from harness.images import busybox_layer, entry, tar_of
from harness.waiting import eventually

FILES = {name: random.Random(name).randbytes(8 << 20) for name in "abcdefgh"}


@pytest.fixture(scope="module")
def layers(scratch, registry):
    (directory := scratch / "overlaybd").mkdir()
    tars = directory / "busybox.tar", directory / "data.tar"
    tars[0].write_bytes(busybox_layer())
    tars[1].write_bytes(tar_of(*(entry(name, content) for name, content in FILES.items())))
    empty, programs, data = (path.read_bytes() for path in overlaybd.layers_of(tars, directory))
    blobs = (
        empty,
        overlaybd.zfile_of(programs, "zstd"),
        overlaybd.wrapped(overlaybd.zfile_of(data, "lz4")),
    )
    return overlaybd.push(registry, "lazy:1", blobs)


def is_whole(result, name):
    return result.split()[0] == hashlib.md5(FILES[name]).hexdigest()


def test_only_what_is_read_is_fetched_across_outages_and_restarts(own_server, front, layers):
    server, front.login = own_server(), ()
    sandbox = server.create(f"{front.host}/lazy:1")
    assert output(sandbox, "echo ok") == "ok"
    assert front.blob_bytes < layers[2]["size"] / 10
    assert is_whole(output(sandbox, "md5sum /a"), "a")
    fetched = front.blob_bytes
    assert is_whole(output(server.create(f"{front.host}/lazy:1"), "md5sum /a"), "a")
    assert front.blob_bytes == fetched

    neighbour, front.is_down = server.create(), True
    waiting = sandbox.commands.run("md5sum /c", background=True, timeout=0)
    eventually(lambda: "cannot fetch a part of layer" in server.log.read_text())
    assert output(neighbour, "echo ok") == "ok"
    server.restart(signal.SIGKILL)
    front.is_down = False
    assert is_whole(sandbox.commands.connect(waiting.pid).wait().stdout, "c")
    server.restart()
    assert is_whole(output(sandbox.connect(), "md5sum /e"), "e")


def test_a_damaged_block_loses_its_sandbox_and_is_never_read(server, registry, layers):
    sandbox = server.create(f"{registry.host}/lazy:1")
    stored = registry.file_of(layers[2]["digest"])
    sound = stored.read_bytes()
    at = sound.index(FILES["g"][4 << 20 :][100:150])
    try:
        stored.write_bytes(sound[:at] + b"damage" + sound[at + 6 :])
        with pytest.raises(SandboxException, match="lost: the server's storage failed"):
            sandbox.commands.run("md5sum /g")
    finally:
        stored.write_bytes(sound)
    assert "checksum is wrong" in server.log.read_text()


def test_a_whole_copy_needs_its_registry_no_more(own_server, front, layers):
    server = own_server(AENV_IMAGE_OVERLAYBD="whole")
    sandbox, front.is_down = server.create(f"{front.host}/lazy:1"), True
    assert is_whole(output(sandbox, "md5sum /h"), "h")
