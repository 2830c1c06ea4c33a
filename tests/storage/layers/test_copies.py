"""A copy that is emptied while a real blockd reads it."""

import asyncio
import os
import random
import shutil

import numpy as np
from harness.commits import FileSource, make_layer
from hypothesis import given
from hypothesis import strategies as st

from agentenv import wire
from agentenv.host.processes import listen_at
from agentenv.storage.layers.copies import BLOCK_CHUNKS, CHUNK, CachedLayer
from agentenv.storage.layers.extents import ZERO, ExtentTable, make_extents


async def test_equal_requests_are_merged_and_a_sequential_reader_is_fetched_for_ahead(tmp_path):
    source = FileSource(make_layer(tmp_path, 0, 32 << 20))
    copy = await CachedLayer.create(tmp_path / "copy", source)
    source.asked.clear()
    await asyncio.gather(*(copy.ensure(300 * CHUNK + offset, 512) for offset in range(20)))
    assert source.asked == [[300]]
    for number in range(copy.count):
        await copy.ensure(number * CHUNK, CHUNK)
    assert (len(source.asked) < 25, copy.path.read_bytes() == source.content) == (True, True)


async def test_what_was_not_synced_is_fetched_again_after_a_crash_of_the_host(tmp_path):
    source = FileSource(make_layer(tmp_path, 0))
    copy = await CachedLayer.create(tmp_path / "copy", source)
    await copy.bring([3])
    await copy.sync()
    await copy.bring([5])
    (after := CachedLayer(copy.path, source)).forget_unsynced()
    assert after.absent([3, 5]) == [5]


def test_readers_never_see_the_holes_of_a_drop(blocks, tmp_path):
    store, run = blocks
    source = FileSource(make_layer(tmp_path, 0, 2 << 20))
    expected, path = (tmp_path / "raw").read_bytes(), store.path("layer")
    shutil.copy(tmp_path / "layer-0", path)
    copy, is_over = CachedLayer(path, source), False

    async def answer(reader, writer):
        fields = wire.Fields((await wire.read_frame(reader, 4096))[1])
        fields.text()
        await copy.ensure(fields.number(), fields.number())
        writer.write(wire.frame(wire.OK))
        writer.close()

    def read(seed):
        places, count = random.Random(seed), 0
        with open(store.blockd.path("view"), "rb", buffering=0) as view:
            while not is_over:
                at = places.randrange(256) * 4096
                assert os.pread(view.fileno(), 1 << 20, at) == expected[at : at + (1 << 20)]
                count += 1
        return count

    async def race():
        nonlocal is_over
        await store.blockd.put_view("view", len(expected), store.table("layer"), is_memory=False)
        listener = listen_at(store.blockd.fetcher_socket)
        async with await asyncio.start_unix_server(answer, sock=listener):
            readers = asyncio.gather(*(asyncio.to_thread(read, seed) for seed in range(3)))
            for _ in range(150):
                await asyncio.sleep(0.005)
                blocks = range(copy.count // BLOCK_CHUNKS)
                await copy.drop(blocks, lambda: store.blockd.announce_drop(path))
            is_over = True
            return await readers

    assert all(run(race()))
    assert len(source.asked) > 20


@given(st.lists(st.sampled_from([None, ZERO, 0, 1]), max_size=30), st.sets(st.integers(0, 9)))
def test_a_table_tells_what_lies_under_ranges(cells, units):
    rows = [
        (at * 3, 3, source, 1000 - at * 7) for at, source in enumerate(cells) if source is not None
    ]
    table = ExtentTable(("a", "b"), make_extents(*np.array(rows, np.int64).reshape(-1, 4).T))
    units = np.array(sorted(units), np.int64)
    pieces, owners = table.under(units * 8, 8)

    def bytes_of(row):
        return {(row[0] + n, row[2], row[3] + n) for n in range(row[1])}

    found = {
        (*each, units[owner])
        for row, owner in zip(pieces, owners, strict=True)
        for each in bytes_of(row)
    }
    every = {(*each, each[0] // 8) for row in rows if row[2] != ZERO for each in bytes_of(row)}
    assert found == {each for each in every if each[3] in units}
