"""Layers that other programs made, and damaged ones."""

import hashlib
import random
import struct
import subprocess
import tarfile

import pytest
from harness.fetch import ROOT

from agentenv.errors import FormatError
from agentenv.host.probes import find_program
from agentenv.storage.layers import lsmt
from agentenv.storage.layers.blobs import Blob
from agentenv.storage.layers.copies import CachedLayer
from agentenv.storage.layers.lsmt import layer_from_raw, raw_from_layer

SAMPLE = ROOT.parent / "shared" / "samples" / "ext4_64.tar.gz"


async def layer_from_blob(blob, path):
    async def read(offset, length):
        return blob[offset : offset + length]

    await (await CachedLayer.create(path, await Blob.open(read, len(blob)))).complete()


@pytest.fixture
def sample():
    """overlaybd's own empty ext4 layer (containerd/overlaybd, baselayers/, Apache-2.0)."""
    if not SAMPLE.exists():
        pytest.skip(f"overlaybd's sample layer is not at {SAMPLE}")
    with tarfile.open(SAMPLE) as archive:
        return archive.extractfile("ext4_64").read()


@pytest.fixture
def layer(tmp_path):
    with open(tmp_path / "raw", "wb") as raw:
        for offset in (0, 1 << 20):
            raw.seek(offset)
            raw.write(random.Random(offset).randbytes(8192))
        raw.write(bytes(1 << 20))
    layer_from_raw(tmp_path / "raw", tmp_path / "layer")
    return tmp_path / "layer"


def test_overlaybds_sample_is_a_file_system_that_e2fsck_accepts(sample, blocks, tmp_path):
    store, run = blocks
    run(layer_from_blob(sample, tmp_path / "sample"))
    with open(tmp_path / "sample", "rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest().startswith("799dbd74cbcfbd7f")
    layer_id = run(store.add_file(tmp_path / "sample")).id
    assert store.index(layer_id).size == 64 << 30
    run(store.blockd.put_view("sample", 64 << 30, store.table(layer_id), is_memory=False))
    subprocess.run([find_program("e2fsck"), "-fn", store.blockd.path("sample")], check=True)


async def test_a_damaged_zfile_is_refused(sample, tmp_path):
    flipped = sample[:600] + bytes([sample[600] ^ 1]) + sample[601:]
    for blob, cause in ((flipped, "checksum is wrong"), (sample[:-100], "cut short")):
        with pytest.raises(FormatError, match=cause):
            await layer_from_blob(blob, tmp_path / cause)


def test_a_raw_image_becomes_a_layer_without_its_zeros_and_comes_back(layer, tmp_path):
    raw_from_layer(layer, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "raw").read_bytes()
    assert layer.stat().st_size < 32 << 10


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [
        (0, 0, "no LSMT header"),
        (-4096, 0, "no trailer"),
        (-4096 + 40, 1 << 40, "index is misplaced"),
        (-4096 + 48, 4096, "past the end"),
        (-4096 + 132, 2, "version 2"),
        (-8192 + 8, 1 << 30, "outside its data"),
        (-8192 + 16, 8 << 50, "overlap"),
    ],
)
def test_a_damaged_layer_is_refused_with_the_cause(layer, offset, value, cause):
    content = bytearray(layer.read_bytes())
    struct.pack_into("<Q", content, offset, value)
    layer.write_bytes(content)
    with pytest.raises(FormatError, match=cause):
        lsmt.read_index(layer)
