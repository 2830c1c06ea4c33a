"""Writing one view's pages over a private mapping of another, against byte arrays."""

import asyncio
import ctypes
import mmap
import os
import random
import subprocess
import sys
from zlib import crc32

import pytest
from harness.blocks import layer_store
from hypothesis import given, settings
from hypothesis import strategies as st

from agentenv.errors import AenvError
from agentenv.host.processes import Process
from agentenv.runtime.vmm.pagemap import Region, changed_pages, without
from agentenv.storage.layers.extents import ZERO, ExtentTable, data_size, make_extents, stack
from agentenv.storage.layers.store import new_layer_id

pytestmark = pytest.mark.root

PAGE, PAGES = 4096, 2048
SIZE = PAGE * PAGES
NOISE = random.Random(0).randbytes(2 * SIZE)

# A first page, a count, and how far the content is shifted, or None for zeros.
pieces = st.tuples(
    st.integers(0, PAGES - 1),
    st.integers(1, 4) | st.integers(1, PAGES),
    st.sampled_from([None, 0, 1, 2]),
)


def table_of(path, writes):
    tables = []
    for first, count, shift in writes:
        offset, length = first * PAGE, min(count, PAGES - first) * PAGE
        place = (ZERO, 0) if shift is None else (0, offset + shift * PAGE)
        tables.append(ExtentTable((str(path),), make_extents(offset, length, *place)))
    return stack(tables)


def content_of(writes):
    content = bytearray(SIZE)
    for first, count, shift in writes:
        offset, length = first * PAGE, min(count, PAGES - first) * PAGE
        source = bytes(length) if shift is None else NOISE[offset + shift * PAGE :][:length]
        content[offset : offset + length] = source
    return content


def test_the_mapping_reads_as_the_other_view_and_only_differing_pages_are_private(tmp_path):
    for name in ("one", "twin"):
        (tmp_path / name).write_bytes(NOISE)

    async def this_process():
        return Process(os.getpid(), tmp_path, None)

    @settings(max_examples=40)
    @given(st.lists(pieces, max_size=5), st.lists(pieces, max_size=5), st.booleans(), pieces)
    def check(below, above, is_related, spared):
        old, new = content_of(below), content_of(below * is_related + above)
        lower = table_of(tmp_path / "one", below)
        upper = stack([*[lower] * is_related, table_of(tmp_path / "twin", above)])
        mapped, wanted, gap = (
            new_layer_id(),
            new_layer_id(),
            range(spared[0] * PAGE, (spared[0] + 2) * PAGE),
        )
        new[gap.start : gap.stop] = old[gap.start : gap.stop]
        for name, table in ((mapped, lower), (wanted, upper)):
            run(store.blockd.put_view(name, SIZE, table, is_memory=True))
        with (
            open(store.blockd.path(mapped), "rb") as file,
            mmap.mmap(file.fileno(), SIZE, mmap.MAP_PRIVATE) as memory,
        ):
            whole = Region(0, ctypes.addressof(ctypes.c_char.from_buffer(memory)), SIZE)
            run(store.blockd.overlay(wanted, mapped, process, without([whole], gap)))
            assert (crc32(memory), crc32(file.read())) == (crc32(new), crc32(old))
            differing = sum(
                old[at : at + PAGE] != new[at : at + PAGE] for at in range(0, SIZE, PAGE)
            )
            assert data_size(changed_pages(os.getpid(), mapped).extents) == differing * PAGE
        for name in (mapped, wanted):
            run(store.blockd.remove(name))

    with layer_store(tmp_path, "fuse") as (store, run):
        process = run(this_process())
        check()


HOLDER = f"""
import ctypes
memory = ctypes.create_string_buffer({SIZE})
print(ctypes.addressof(memory), flush=True)
input()
"""


def test_a_process_that_ends_while_it_is_written_to_fails_the_request(tmp_path):
    (tmp_path / "noise").write_bytes(NOISE)

    async def interrupt(child):
        for name, shift in (("mapped", None), ("wanted", 0)):
            table = table_of(tmp_path / "noise", [(0, PAGES, shift)])
            await store.blockd.put_view(name, SIZE, table, is_memory=True)
        regions = [Region(0, int(child.stdout.readline()), SIZE)] * 10_000
        process = Process(child.pid, tmp_path, child)
        asyncio.get_running_loop().call_later(0.5, child.kill)
        await asyncio.wait_for(store.blockd.overlay("wanted", "mapped", process, regions), 60)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        layer_store(tmp_path, "fuse") as (store, run),
        subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as child,
        pytest.raises(AenvError, match="No such process"),
    ):
        run(interrupt(child))
