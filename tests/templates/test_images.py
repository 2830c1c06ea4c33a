"""Sandboxes straight from images, and images from sandboxes."""

import inspect
import json
import math
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import zstandard
from e2b import CommandExitException, Sandbox, SandboxException, Template
from harness.fetch import DEBIAN_TAR
from harness.guest import fork, output, script
from harness.images import Layout, busybox_layer, entry, run, tar_of, tree, unpacked
from harness.server import AENV, clean_environment

from agentenv.templates.oci import spec


def aenv(server, *arguments):
    environment = clean_environment(**server.exports)
    return subprocess.run([*AENV, *arguments], env=environment, capture_output=True, text=True)


def cold(server, **body):
    response = server.request("POST", "/sandboxes-cold", json={"timeout": 900, **body})
    assert response.status_code == 201, response.text
    return Sandbox.connect(response.headers["x-agentenv-sandbox-id"], **server.options)


def test_an_images_settings_hold_as_under_docker(server, registry, tmp_path):
    layout = Layout(tmp_path / "debian").add(DEBIAN_TAR)
    layout.add(tar_of(entry("opt/bin/tool", b"#!/bin/sh\necho found", mode=0o755)))
    variables = ("PATH=/opt/bin:/usr/bin:/bin", "A=image", "B=image", "C=image")
    layout.configure("--config.workingdir=/work", *(f"--config.env={each}" for each in variables))
    layout.configure("--config.user=1234:mail")
    sandbox = server.create(registry.push(layout, "debian:12"), envs={"B": "create", "C": "create"})
    for each in (sandbox, *fork(sandbox)):
        shown = output(each, "tool; pwd; id -u; id -gn; echo $A $B $C $PATH", envs={"C": "command"})
        expected = "found /work 1234 mail image create command /opt/bin:/usr/bin:/bin"
        assert shown.split() == expected.split()
    assert output(sandbox, "getent hosts sandbox", user="root").startswith("127.")


def test_an_image_is_pulled_once_however_many_ask(server, front, busybox):
    name = f"{front.host}/busybox:1"
    with ThreadPoolExecutor(6) as pool:
        sandboxes = list(pool.map(lambda _: server.create(name), range(6)))
    sandboxes.append(server.create(name))
    assert len(front.paths) == len(set(front.paths)) == 3
    assert {output(each, "id -u; echo $0") for each in sandboxes} == {"0\n/bin/sh"}
    assert server.template_names() == [f"{front.host}/busybox", "base"]
    sandboxes[0].files.write("f", "text")
    assert sandboxes[0].files.read("/root/f") == "text"


def test_an_image_with_no_shell_has_files_and_says_why_it_has_no_commands(server, tmp_path):
    layout = Layout(tmp_path / "bare").add(tar_of(entry("data", b"only")))
    assert aenv(server, "import", layout.directory, "bare:1").stdout == "docker.io/library/bare:1\n"
    sandbox = server.create("bare:1")
    assert sandbox.files.read("/data") == "only"
    with pytest.raises(CommandExitException, match="the image has no shell"):
        sandbox.commands.run("true")


@pytest.fixture
def odd_layout(odd_layers, tmp_path):
    layout = Layout(tmp_path / "odd")
    for layer in odd_layers:
        layout.add(layer)
    return layout


def test_drives_have_their_places_and_sizes_and_follow_a_fork(
    own_server, registry, busybox, odd_layout
):
    server = own_server(AENV_FIRECRACKER_ALLOWED_EXTRA_BOOT_ARGS_PREFIXES="audit=,loglevel=")
    odd = {"image": registry.push(odd_layout, "odd:1", "--dest-compress-format=zstd")}
    drives = [
        {"driveID": "whole", "source": odd},
        {"driveID": "part", "source": odd, "subPath": "odd/sticky", "mountPath": "/data"}
        | {"readOnly": False, "diskSizeMB": 20480},
    ]
    sizes = {"cpuCount": 1, "memoryMB": 256, "diskSizeMB": 32768}
    sandbox = cold(server, image=busybox, attachedDrives=drives, extraBootArgs="audit=0", **sizes)

    assert int(output(sandbox, "du -k /mnt/whole/odd/sparse").split()[0]) < 1000
    cpus, *kib = map(int, output(sandbox, "nproc; df / /data | awk 'NR>1 {print $2}'").split())
    assert (cpus, [math.ceil(each / 2**20) for each in kib]) == (1, [32, 20])
    assert "audit=0" in output(sandbox, "cat /proc/cmdline")
    assert "Read-only" in output(sandbox, "touch /mnt/whole/f 2>&1; echo mine >/data/f")
    sandbox.pause()
    (child,) = fork(sandbox.connect())
    reread = "sync; echo 3 >/proc/sys/vm/drop_caches"
    assert output(child, f"{reread}; cat /data/f /data/through-a-link") == "mine\nt"

    refusal = server.request(
        "POST", "/sandboxes-cold", json={"image": "a", "extraBootArgs": "init=x"}
    )
    assert "'init=x' is not allowed" in refusal.json()["message"]


@pytest.mark.slow
def test_a_guest_sees_umocis_tree_on_a_drive(server, registry, odd_layout, tmp_path):
    """The root is `base`, exported and imported, which has Python to look with."""
    drives = [{"driveID": "whole", "source": {"image": registry.push(odd_layout, "odd:2")}}]
    assert aenv(server, "export", "base", "--output", tmp_path / "base.tar").returncode == 0
    assert aenv(server, "import", tmp_path / "base.tar", "copy:1").returncode == 0
    sandbox = cold(server, image="copy:1", attachedDrives=drives)
    code = f"import json, os, stat, zlib\n{inspect.getsource(tree)}print(json.dumps(tree('.')))"
    seen = json.loads(output(sandbox, f"cd /mnt/whole; sudo {script(code)}"))
    assert seen == tree(unpacked(odd_layout.image, tmp_path / "bundle"))


@pytest.mark.slow
def test_images_with_a_common_base_share_it(server, front, registry, tmp_path):
    layout = Layout(tmp_path / "shared").add(busybox_layer())
    layout.add(tar_of(entry("big", os.urandom(30 << 20))))
    registry.push(layout, "shared:1")
    registry.push(layout.add(tar_of(entry("more", b"more"))), "shared:2")
    server.create(f"{front.host}/shared:1")
    fetched = front.blob_bytes
    assert (
        output(server.create(f"{front.host}/shared:2"), "cat /more; wc -c </big") == "more31457280"
    )
    assert front.blob_bytes - fetched < 10_000
    stacks = "select json_extract(manifest, '$.stacks.disk.layers') from snapshots join tags"
    found = server.query(f"{stacks} on id = snapshot_id where tag in ('1', '2')")
    first, second = (set(json.loads(layers)) for (layers,) in found)
    assert len(first & second) == 3


def test_a_snapshot_is_exported_with_what_it_had_not_synced(server, registry, busybox, tmp_path):
    sandbox = server.create(busybox)
    output(sandbox, "echo unsynced >/f; ln /f /g; chmod 4755 /f; rm /bin/vi")
    snapshot = sandbox.create_snapshot().snapshot_id
    pushed = aenv(server, "export", snapshot, "--to", f"{registry.host}/exported:1").stdout.strip()
    aenv(server, "export", snapshot, "--output", tmp_path / "f.tar")

    trees = []
    for source in (
        f"docker://{registry.host}/exported@{pushed.partition('@')[2]}",
        f"oci-archive:{tmp_path}/f.tar",
        f"docker-archive:{tmp_path}/f.tar",
    ):
        image = f"{tmp_path}/{len(trees)}:it"
        run("skopeo", "copy", "--src-tls-verify=0", source, f"oci:{image}")
        trees.append(tree(root := unpacked(image, tmp_path / f"bundle-{len(trees)}")))
    assert trees[0] == trees[1] == trees[2]
    assert (root / "g").read_text() == "unsynced\n"
    assert (trees[0]["f"][0], "bin/vi" in trees[0], "bin/sh" in trees[0]) == (0o104755, False, True)

    run("skopeo", "copy", f"oci:{image}", f"docker-archive:{tmp_path}/saved.tar:saved:1")
    run("gzip", tmp_path / "saved.tar")
    assert "'docker.io/library/saved:1'" in (
        aenv(server, "import", tmp_path / "saved.tar.gz", "back", "--ref=other").stderr
    )
    assert aenv(server, "import", tmp_path / "saved.tar.gz", "back").returncode == 0
    server.build(Template().from_image("back").run_cmd("cat /f >own"), "built")
    assert output(server.create("built"), "id -un; cat own") == "user\nunsynced"


@pytest.mark.slow
def test_a_bad_image_is_named_and_leaves_no_template(server, registry, tmp_path):
    def put(name, content, diff_id=None, **config):
        blob = registry.put_blob("bad", content)
        registry.put_image(f"bad:{name}", [blob], [diff_id or blob["digest"]], **config)
        return blob

    fine = tar_of(entry("f", os.urandom(9000)))
    put("platform", fine, architecture="s390x")
    put("forged", fine, spec.digest_of(b"another image's layer"))
    os.truncate(registry.file_of(put("short", fine + bytes(512))["digest"]), 5000)
    put("bomb", zstandard.compress(bytes(256 << 20)) * 80)
    for name, cause in (
        ("missing", "404.*was not found in"),
        ("platform", "its platform is 'linux/s390x'"),
        ("forged", "layer 1 of 1: it is damaged"),
        ("short", "layer 1 of 1: blob .* is cut short"),
        ("bomb", "layer 1 of 1: it unpacks to more than 16384 MiB"),
    ):
        with pytest.raises(SandboxException, match=cause) as raised:
            server.create(f"{registry.host}/bad:{name}", request_timeout=300)
        assert f"image {registry.host}/bad:{name}" in str(raised.value)
    (tmp_path / "notes").write_text("no archive")
    assert "no tar archive" in aenv(server, "import", tmp_path / "notes", "bad").stderr
    assert (server.template_names(), server.sandbox_ids()) == (["base"], [])
