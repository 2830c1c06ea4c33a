"""Makes overlaybd images, by the format's description."""

import asyncio
import struct
import tarfile

import cramjam

from agentenv.storage.layers import lsmt
from agentenv.storage.layers.blobs import ZFILE_MAGIC, checksum
from agentenv.storage.layers.extents import ExtentTable, stack
from agentenv.templates.oci import spec, workers

_BLOCK = 4096
_COMPRESSORS = {
    "lz4": (1, lambda block: cramjam.lz4.compress_block(block, store_size=False)),
    "zstd": (2, lambda block: cramjam.zstd.compress(block, level=3)),
}


def layers_of(tars, directory, size_mib=4096):
    """LSMT files: an empty file system, and a layer for each tar's path."""
    paths = [directory / f"{number}.lsmt" for number in range(len(tars) + 1)]
    workers.make_empty(paths[0], size_mib)
    for number, tar in enumerate(tars, 1):
        lower = stack([ExtentTable((str(p),), lsmt.read_index(p).extents) for p in paths[:number]])
        asyncio.run(workers.unpack(tar, lower, size_mib << 20, paths[number]))
    return paths


def zfile_of(content, compression):
    algorithm, compress = _COMPRESSORS[compression]
    blocks = [bytes(compress(content[at : at + _BLOCK])) for at in range(0, len(content), _BLOCK)]
    blocks = [block + struct.pack("<I", checksum(block, 100007)) for block in blocks]
    table, data = b"".join(struct.pack("<I", len(block)) for block in blocks), b"".join(blocks)

    def frame(flags):
        places = 512 + len(data), len(blocks), len(content), checksum(table)
        fields = ZFILE_MAGIC, 96, 0, flags, *places, _BLOCK, algorithm, 1
        blank = struct.pack("<24sIIQQQQI4xIB11xB", *fields).ljust(512, b"\0")
        return blank[:28] + struct.pack("<I", checksum(blank)) + blank[32:]

    return b"".join((frame(19), data, table, frame(22)))


def wrapped(payload):
    member = tarfile.TarInfo("overlaybd.commit")
    member.pax_headers = {"size": str(len(payload))}
    return b"".join((member.tobuf(), payload, bytes(-len(payload) % 512 + 1024)))


def push(registry, name, blobs):
    layers = [registry.put_blob(name.split(":")[0], blob) for blob in blobs]
    for layer in layers:
        notes = {"blob-digest": layer["digest"], "blob-size": str(layer["size"])}
        layer["annotations"] = {spec.OVERLAYBD + key: value for key, value in notes.items()}
        layer["mediaType"] = "application/vnd.oci.image.layer.v1.tar"
    registry.put_image(name, layers, [layer["digest"] for layer in layers])
    return layers
