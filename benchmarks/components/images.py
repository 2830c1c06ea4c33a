"""Conversion beside `umoci unpack`, what a second image stores, and what a lazy one fetches."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from agentenv_bench.report import Target, print_targets
from agentenv_bench.samples import medians_in_turns, scratch_directory
from harness import overlaybd
from harness.fetch import DEBIAN_TAR
from harness.guest import output
from harness.images import Layout, entry, tar_of, unpacked
from harness.registries import Front, Registry
from harness.server import Server

MB = 10**6


def conversion(directory, layout):
    """Time both on the same gzipped layer, which they check, and do not sync."""
    digest = layout.manifest["layers"][0]["digest"]
    blob = layout.directory / "blobs" / digest.replace(":", "/")

    def fresh():
        return Path(tempfile.mkdtemp(dir=directory))

    took = medians_in_turns(
        5,
        ours=lambda: overlaybd.layers_of([blob], fresh(), 16384),
        umoci=lambda: unpacked(layout.image, fresh() / "bundle"),
    )
    size = DEBIAN_TAR.stat().st_size / MB
    print(f"Debian, {size:.0f} MB: {took['ours']:.0f} ms, and umoci {took['umoci']:.0f} ms")
    yield Target.of("conversion / umoci unpack", took["ours"] / took["umoci"], "at most", 2)


def second_image(server, registry, layout):
    """Measure what an image with one more layer of 10 MB adds to each store."""

    def stored_after(name):
        reference = registry.push(layout, name)
        server.create(reference, request_timeout=600).kill()
        server.published(f"/snapshots/{reference}")
        time.sleep(2)  # For the killed sandbox's own layer to go.
        disks = "select distinct value from snapshots, json_each(manifest, '$.stacks.disk.layers')"
        places = {
            "to the repository": (server.home / "snapshot-store").rglob("*"),
            "to the node's disks": [server.home / "layers" / id_ for (id_,) in server.query(disks)],
            "with its memory": server.home.glob("layers/*"),
        }
        return {at: sum(path.stat().st_blocks * 512 for path in places[at]) for at in places}

    before = stored_after("debian:1")
    layout.add(tar_of(entry("more", os.urandom(10 * MB))))
    for place, size in stored_after("debian:2").items():
        added = (size - before[place]) / MB
        yield Target.of(f"a second image adds, {place}, MB", added, "at most", 25)


def lazy_image(directory, server, registry):
    """Measure how much of an overlaybd image the first command fetches."""
    tars = [DEBIAN_TAR, *(directory / f"data-{number}.tar" for number in range(4))]
    for tar in tars[1:]:
        tar.write_bytes(tar_of(entry(tar.stem, os.urandom(250 * MB))))
    layers = overlaybd.layers_of(tars, directory)
    blobs = (overlaybd.wrapped(overlaybd.zfile_of(layer.read_bytes(), "lz4")) for layer in layers)
    size = sum(layer["size"] for layer in overlaybd.push(registry, "lazy:1", blobs))
    with Front.running(registry) as front:
        assert output(server.create(f"{front.host}/lazy:1", request_timeout=600), "echo ok") == "ok"
        share = 100 * front.blob_bytes / size
    print(f"overlaybd: {front.blob_bytes / MB:.1f} of {size / MB:.0f} MB")
    yield Target.of("fetched by the first command's answer, %", share, "under", 10)


with (
    scratch_directory() as top,
    Registry.running(top / "registry") as local,
    contextlib.closing(Server(top / "home").start()) as node,
):
    debian = Layout(top / "debian").add(DEBIAN_TAR)
    print_targets(conversion(top, debian))
    print_targets(second_image(node, local, debian))
    print_targets(lazy_image(top, node, local))
