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
        """All of it, and the disks' part."""
        server.create(registry.push(layout, name), request_timeout=600).kill()
        time.sleep(2)  # For the killed sandbox's own layer to go.
        disks = "select distinct value from snapshots, json_each(manifest, '$.stacks.disk.layers')"
        paths = [server.home / "layers" / layer for (layer,) in server.query(disks)]
        return server.stored_bytes(), sum(path.stat().st_blocks * 512 for path in paths)

    before = stored_after("debian:1")
    layout.add(tar_of(entry("more", os.urandom(10 * MB))))
    added = [(new - old) / MB for old, new in zip(before, stored_after("debian:2"), strict=True)]
    for what, size in zip(("with its template's memory", "as a disk"), added, strict=True):
        target(f"a second image adds, {what}, MB", size, "at most 25", size <= 25)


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
