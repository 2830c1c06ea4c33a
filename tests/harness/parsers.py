"""Each parser as a function of bytes, with the inputs to start from. It may only refuse them by
name."""

import asyncio
import contextlib
import functools
import gzip
import io
import json
import os
import tarfile
import tempfile
from pathlib import Path

import zstandard

from agentenv import wire
from agentenv.errors import AenvError
from agentenv.runtime.guest import commands, files, usage
from agentenv.runtime.guest.client import Channel, EnvdClient
from agentenv.runtime.guest.protocol import Frame
from agentenv.server.envd.process_stream import end_event
from agentenv.storage.layers import lsmt
from agentenv.storage.layers.blobs import Blob
from agentenv.storage.layers.extents import LENGTH, OFFSET, POSITION, SOURCE, ZERO, make_extents
from agentenv.storage.repository.documents import Commit, blake3
from agentenv.storage.snapshots.manifest import Manifest
from agentenv.templates.dockerfile.plans import plan
from agentenv.templates.ext4 import reading, streams
from agentenv.templates.ext4.layers import unpack
from agentenv.templates.ext4.writing import Draft, Writer
from agentenv.templates.oci import spec, workers
from agentenv.templates.oci.archives import Archive
from harness import overlaybd
from harness.images import entry, tar_of

TARGETS = {}
DISK = 64 << 20


def target(seeds):
    def register(function):
        @functools.wraps(function)
        def run(data):
            with contextlib.suppress(AenvError):
                if asyncio.iscoroutine(result := function(data)):
                    _loop().run_until_complete(result)

        TARGETS[function.__name__] = run, seeds
        return run

    return register


_loop = functools.cache(asyncio.new_event_loop)


@functools.cache
def _directory():
    return tempfile.TemporaryDirectory()


def _file(name, content):
    (path := Path(_directory().name, name)).write_bytes(content)
    return path


def _layer():
    extents = make_extents([0, 4096], [512, 1024], [0, ZERO], [4096, 0])
    lsmt.seal(path := _file("seed", bytes(4096) + b"x" * 512), lsmt.Index(1 << 20, extents))
    return path.read_bytes()


def _unchecked(zfile):
    """Without the checksums, which no mutation would get past."""
    return zfile[:-480] + bytes([zfile[-480] & ~16]) + zfile[-479:-424] + b"\0" + zfile[-423:]


def _blobs():
    packed = [overlaybd.zfile_of(_layer(), each) for each in ("lz4", "zstd")]
    return [_layer(), *packed, *map(_unchecked, packed), overlaybd.wrapped(_unchecked(packed[0]))]


@target(_blobs)
async def overlaybd_layers(data):
    async def read(offset, length):
        assert min(offset, length) >= 0
        return data[offset : offset + length]

    blob = await Blob.open(read, len(data))
    content = await blob.read(0, min(await blob.size(), 1 << 20))
    index = lsmt.read_index(_file("layer", content))
    # blockd relies on these.
    stored = index.extents[index.extents[:, SOURCE] != ZERO]
    assert (stored[:, POSITION] + stored[:, LENGTH] <= len(content)).all()
    assert (index.extents[:, OFFSET] + index.extents[:, LENGTH] <= index.size).all()


def _documents():
    blob = {"digest": spec.digest_of(b""), "size": 0, "mediaType": spec.GZIP_LAYER}
    runtime = {"User": "a", "Env": ["A=b"], "WorkingDir": "/w"}
    snapshot = {
        "version": 1,
        "id": "a",
        "parent": None,
        "platform": None,
        "envd_protocol": 1,
        "size": {"vcpus": 1, "memory_mib": 256},
        "defaults": {"user": "a", "environment": {}},
        "stacks": {role: {"size": 1, "layers": ["a"]} for role in ("memory", "disk", "modules")},
    }
    commit = {"version": 1, "snapshot_id": "0" * 36, "device_state": "", "layers": {}}
    documents = [
        {"manifests": [blob | {"platform": {"os": "linux"}, "annotations": {spec.NAME: "a"}}]},
        {"config": blob, "layers": [blob]},
        {"os": "linux", "config": runtime, "rootfs": {"diff_ids": [blob["digest"]]}},
        snapshot,
        commit | {"manifest": json.dumps(snapshot)},
    ]
    return [json.dumps(each).encode() for each in documents]


@target(_documents)
async def manifests(data):
    async def read(*_):
        return data

    with contextlib.suppress(AenvError):
        spec.parse(spec.Config, data, "configuration").defaults()
    with contextlib.suppress(AenvError):
        snapshot = Manifest.parse(data.decode(errors="replace"))
        assert snapshot.extends(snapshot.changed(id=str(snapshot.root_size)))
        snapshot.as_before_boot().without_memory()
    with contextlib.suppress(AenvError):
        body = zstandard.compress(data)
        Manifest.parse(Commit.decode("key", blake3(b"key\0" + body).digest() + body).manifest)
    await spec.resolve(spec.parse(spec.Manifest, data, "manifest"), read, "amd64")


def _with_checksums(data):
    """Of each tar header, or no mutation would get past them."""
    blocks = [data[at : at + 512] for at in range(0, len(data), 512)]
    return b"".join(
        b"%s%06o\0 %s" % (each[:148], tarfile.calc_chksums(each)[0], each[156:])
        if len(each) == 512 and each[257:262] == b"ustar"
        else each
        for each in blocks
    )


def _tars():
    sparse = {"GNU.sparse.size": "9000", "GNU.sparse.map": "0,2,8192,2"}
    archives = [
        tar_of(
            entry("d", kind="directory"),
            entry("d/f", b"x"),
            entry("d/.wh.f"),
            entry("d/.wh..wh..opq"),
        ),
        tar_of(entry("s", "/d", "symlink"), entry("s/f", b"x"), entry("h", "s/f", "link")),
        tar_of(entry("f", b"x", xattrs={"user.a": "b", "security.capability": "c"}, mtime=1.5)),
        tar_of(
            entry("c", type=tarfile.CHRTYPE, devmajor=1), entry("n" * 120, "t" * 120, "symlink")
        ),
        tar_of(entry("sparse", b"abcd", pax_headers=sparse)),
    ]
    short = [each.rstrip(b"\0").ljust(len(each.rstrip(b"\0")) + 1024, b"\0") for each in archives]
    return [*short, gzip.compress(short[0], mtime=0), zstandard.compress(short[1])]


@functools.cache
def _empty_disk():
    reading.load_library()
    workers.make_empty(path := Path(_directory().name, "empty"), DISK >> 20)
    fd, extents = os.open(path, os.O_RDONLY), lsmt.read_index(path).extents.tolist()
    return [(offset, length, fd, position) for offset, length, _, position in extents]


@target(_tars)
def layer_archives(data):
    stream = streams.Stream(io.BytesIO(_with_checksums(data)), DISK)
    with contextlib.closing(stream):
        disk = Writer(draft := Draft(_empty_disk(), io.BytesIO()))
        try:
            unpack(stream, disk)
        finally:
            disk.close()
        draft.finish()


def _image_archives():
    config = json.dumps({"rootfs": {"diff_ids": [spec.digest_of(b"")]}}).encode()
    saved = b'[{"Config": "c", "RepoTags": ["a"], "Layers": ["l"]}]'
    old = tar_of(
        entry("manifest.json", saved), entry("c", config), entry("e"), entry("l", "e", "symlink")
    )
    return [old[:5120], tar_of(entry("index.json", _documents()[0]))[:2048]]


@target(_image_archives)
async def image_archives(data):
    await Archive(_file("archive", _with_checksums(data)), None, DISK).image("amd64")


def _dockerfiles():
    return [
        b'ARG V=1\nFROM a:${V} AS one\nENV A="b c" D=$V\nRUN --mount=type=cache x\nCMD ["a"]\n'
        b"FROM one\nCOPY --from=one --chmod=644 a ${A:-b}\nUSER a\nWORKDIR ${D%1}\nARG V\n",
        b"# escape=`\nFROM a\nRUN <<E\n#!/bin/sh\nx\nE\nCOPY <<-'E' /f\n\tx\nE\nCMD a `\n b\n",
        b'FROM --platform=$BUILDPLATFORM a\nSHELL ["b"]\nADD --checksum=sha256:0 http://a/ b\n'
        b'COPY --from=0 ["a", "b"]\nHEALTHCHECK CMD a\nLABEL a=b\nENV a b\nENV c=${a/b/c}\n',
    ]


@target(_dockerfiles)
def dockerfiles(data):
    for stage in plan(data.decode(errors="replace"), {"V": "2"}).stages:
        json.dumps([step.arguments for step in stage.steps])


class _Recorded(EnvdClient):
    """Its guest says these bytes, whatever it is asked."""

    def __init__(self, said):
        super().__init__(None, 1)
        self._reader = asyncio.StreamReader()
        self._reader.feed_data(said)
        self._reader.feed_eof()

    async def wait_for_handshake(self):
        return None

    @contextlib.asynccontextmanager
    async def connected(self, *_):
        yield Channel(self, self._reader, self)

    def is_closing(self):
        return True

    async def drain(self):
        return None


async def _command(link):
    json.dumps(end_event((await commands.run(link, commands.CommandSpec(["a"], {}, "a")))[0]))


async def _listing(link):
    return [each async for each in files.list_directory(link, "a", "a", 1)]


_ASKS = (
    *(_command, _listing, commands.list_commands, usage.measure, usage.list_processes),
    lambda link: files.stat(link, "a", "a"),
    lambda link: files.read_small(link, "a"),
    lambda link: files.fetch_events(link, "a"),
)


def _answers():
    entry = wire.pack("/proc/7", 0o100644, 0o100644, 1, 2, 3, "a", "b", "", wire.pack("k", "v"))
    ok, data = (functools.partial(wire.frame, kind) for kind in (wire.OK, Frame.DATA))
    ended = wire.frame(Frame.STDOUT, b"x") + wire.frame(Frame.END, wire.pack(9, 7, 5))
    status = data(b"7 (a) S 1" + b" 0" * 30) + ok()
    answers = [
        *(ok(wire.pack(7, 0)) + ended, data(entry) + ok(), ok(wire.pack(7, "a"))),
        *(ok(wire.pack(*range(7))), ok() + data(entry) + ok() + status + ok(), ok(entry)),
        *(data(b"x") + wire.frame(wire.ERROR, wire.pack(2, "no")), ok(wire.pack(1, "a", entry))),
    ]
    return [bytes([number]) + each for number, each in enumerate(answers)]


@target(_answers)
async def envd_answers(data):
    await _ASKS[sum(data[:1]) % len(_ASKS)](_Recorded(data[1:]))
