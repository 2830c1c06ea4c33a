"""The layer stack, through a real blockd, against a byte array."""

import errno
import os
import weakref
from zlib import crc32

import pytest
from harness.blocks import NOISE, SECTOR, SIZE, Disk
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from agentenv.errors import StorageError
from agentenv.host.durable import punch

# Mostly near a few boundaries, so that ranges overlap.
_near = st.builds(int.__add__, st.sampled_from([70, 16376, 32768]), st.integers(-70, 70))
_starts = _near | st.integers(0, SIZE // SECTOR - 1)
_lengths = st.integers(1, 20) | st.integers(1, 200) | st.sampled_from([16376, 16377, 33000])
ranges = st.builds(
    lambda start, length: slice(start * SECTOR, min(SIZE, (start + length) * SECTOR)),
    _starts,
    _lengths,
)


def test_any_history_reads_as_the_byte_array_does(blocks):
    class Model(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.disk, self.content, self.history = Disk(*blocks), bytearray(SIZE), {}

        @rule(where=ranges, shift=st.none() | st.integers(0, 4096))
        def write(self, where, shift):
            length = where.stop - where.start
            self.content[where] = data = bytes(length) if shift is None else NOISE[shift:][:length]
            self.disk.write(where.start, data)

        @rule(where=ranges)
        def discard(self, where):
            punch(self.disk.fd, where.start, where.stop - where.start)
            self.content[where] = bytes(where.stop - where.start)

        @rule()
        def flush(self):
            os.fsync(self.disk.fd)

        @rule()
        def seal(self):
            self.disk.move_on(self.disk.seal())
            self.history[self.disk.views[-1]] = crc32(self.content)

        @precondition(lambda self: len(self.disk.layers) > 1)
        @rule(data=st.data())
        def compact(self, data):
            start = data.draw(st.integers(0, len(self.disk.layers) - 2))
            self.disk.compact(start, data.draw(st.integers(start + 2, len(self.disk.layers))))

        @rule(where=ranges)
        def read(self, where):
            read = self.disk.read(where.start, where.stop - where.start)
            assert crc32(read) == crc32(self.content[where])

        def teardown(self):
            try:
                self.read(slice(0, SIZE))
                for view, checksum in self.history.items():
                    assert crc32(self.disk.blockd.path(view).read_bytes()) == checksum
            finally:
                self.disk.close()

    run_state_machine_as_test(Model, settings=settings(max_examples=60, stateful_step_count=30))


@pytest.fixture
def disk(blocks):
    disk = Disk(*blocks)
    yield disk
    disk.close()


def test_sealing_moves_no_data(disk):
    disk.write(4 << 20, NOISE[: 8 << 20])
    before = disk.store.path(disk.upper).stat()
    disk.seal()
    after = disk.store.path(disk.layers[0]).stat()
    assert after.st_ino == before.st_ino
    assert (after.st_blocks - before.st_blocks) * SECTOR < 64 << 10


def test_a_write_that_came_after_the_seal_is_not_dropped(disk):
    revision = disk.seal()
    disk.write(0, NOISE[:4096])
    with pytest.raises(StorageError, match="written while it was being sealed"):
        disk.move_on(revision)
    assert disk.read(0, 4096) == NOISE[:4096]


def test_a_layer_that_is_cut_short_fails_reads_and_checkpoints(disk):
    disk.write(0, NOISE[: 1 << 20])
    disk.move_on(disk.seal())
    os.truncate(disk.store.path(disk.layers[0]), 8192)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        disk.read(65536, 4096)
    with pytest.raises(StorageError, match="has failed"):
        disk.seal()


def test_a_view_cannot_be_written(disk):
    with (
        open(disk.blockd.path(disk.views[0]), "r+b", buffering=0) as view,
        pytest.raises(OSError, match=os.strerror(errno.EROFS)),
    ):
        view.write(NOISE[:4096])


def test_a_discard_gives_the_room_back(disk):
    disk.write(0, NOISE[: 8 << 20])
    punch(disk.fd, 4096, (8 << 20) - 4096)
    os.fsync(disk.fd)
    assert disk.read(0, 8192) == NOISE[:4096] + bytes(4096)
    assert disk.store.path(disk.upper).stat().st_blocks * SECTOR < 1 << 20


def test_a_removed_layers_index_is_not_kept(disk):
    disk.write(0, NOISE[:4096])
    disk.move_on(disk.seal())
    index = weakref.ref(disk.store.index(layer := disk.layers[0]))
    assert index() is disk.store.index(layer)
    disk.run(disk.store.remove([layer]))
    assert index() is None
