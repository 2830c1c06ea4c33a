"""Conversion beside `umoci unpack`, what a second image stores, and what a lazy one fetches."""

import itertools
import os
import time

from harness import overlaybd
from harness.fetch import DEBIAN_TAR
from harness.guest import output
from harness.images import Layout, entry, tar_of, unpacked
from harness.registries import Front, Registry
from measuring import medians, scratch, serving, target

MB = 10**6


def conversion(directory, layout):
    """Both read the same gzipped layer from a file, check it, and sync nothing."""
    digest = layout.manifest["layers"][0]["digest"]
    blob, numbers = layout.directory / "blobs" / digest.replace(":", "/"), itertools.count()

    def fresh():
        (path := directory / f"round-{next(numbers)}").mkdir()
        return path

    took = medians(
        5,
        ours=lambda: overlaybd.layers_of([blob], fresh(), 16384),
        umoci=lambda: unpacked(layout.image, fresh() / "bundle"),
    )
    size = DEBIAN_TAR.stat().st_size / MB
    print(f"Debian, {size:.0f} MB: {took['ours']:.2f} s, and umoci {took['umoci']:.2f} s")
    ratio = took["ours"] / took["umoci"]
    target("conversion / umoci unpack", ratio, "at most 2", ratio <= 2)


def second_image(server, registry, layout):
    def stored_after(name):
        server.create(reference := registry.push(layout, name), request_timeout=600).kill()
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
        target(f"a second image adds, {place}, MB", added, "at most 25", added <= 25)


def lazy_image(directory, server, registry):
    tars = [DEBIAN_TAR, *(directory / f"data-{number}.tar" for number in range(4))]
    for tar in tars[1:]:
        tar.write_bytes(tar_of(entry(tar.stem, os.urandom(250 * MB))))
    layers = overlaybd.layers_of(tars, directory)
    blobs = (overlaybd.wrapped(overlaybd.zfile_of(each.read_bytes(), "lz4")) for each in layers)
    size = sum(layer["size"] for layer in overlaybd.push(registry, "lazy:1", blobs))
    with Front.running(registry) as front:
        assert output(server.create(f"{front.host}/lazy:1", request_timeout=600), "echo ok") == "ok"
        share = 100 * front.blob_bytes / size
    print(f"overlaybd: {front.blob_bytes / MB:.1f} of {size / MB:.0f} MB")
    target("fetched by the first command's answer, %", share, "under 10", share < 10)


with scratch() as top, Registry.running(top / "registry") as local, serving(top / "home") as node:
    debian = Layout(top / "debian").add(DEBIAN_TAR)
    conversion(top, debian)
    second_image(node, local, debian)
    lazy_image(top, node, local)
