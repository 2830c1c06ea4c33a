"""blockd's two transports, read and written as a VMM does, with the host memory that each takes."""

import mmap
import os
import random
import re
from pathlib import Path

from agentenv_bench.report import print_table
from agentenv_bench.samples import Samples, scratch_directory
from harness.blocks import layer_store, worker_of
from harness.server import memory_of

from agentenv.storage.layers.lsmt import layer_from_raw

SIZE, PIECE, PAGE, DISKS, SMALL_READS = 64 << 20, 512 << 10, 4096, 8, 2000


def host_memory():
    """Return the bytes in the host's caches and slabs."""
    text = Path("/proc/meminfo").read_text()
    fields = ("Buffers", "Cached", "Slab")
    return sum(int(re.search(rf"^{name}: *(\d+)", text, re.M)[1]) << 10 for name in fields)


def sweep(move, fd, size, offsets):
    """Read or write `size` bytes at each offset."""
    with mmap.mmap(-1, size) as buffer:
        for offset in offsets:
            assert move(fd, [buffer], offset) == size


def measure(directory, transport, flags):
    """Attach, read and write disks on one transport, and print the figures."""
    with layer_store(directory, transport) as (store, run):
        blockd = store.blockd
        everywhere = range(0, SIZE, PIECE)
        base = run(store.add_file(directory.parent / "base")).id
        run(blockd.put_view("base", SIZE, store.table(base), is_memory=False))
        worker = worker_of(blockd.process.pid)
        before = host_memory() + memory_of(worker)
        samples = Samples()
        paths = []
        with samples.timing("attach"):
            for name in map(str, range(DISKS)):
                run(store.create(name))
                run(blockd.put_disk(name, "base", store.path(name)))
                paths.append(run(blockd.expose(name)))
        fds = [os.open(path, os.O_RDWR | flags) for path in paths]
        scattered = random.Random(0).sample(range(0, SIZE, PAGE), SMALL_READS)
        with samples.timing("small reads"):
            sweep(os.preadv, fds[0], PAGE, scattered)
        with samples.timing("read"):
            for fd in fds:
                sweep(os.preadv, fd, PIECE, everywhere)
        held = (host_memory() + memory_of(worker) - before) / DISKS
        with samples.timing("write"):
            sweep(os.pwritev, fds[0], PIECE, everywhere)
            os.fsync(fds[0])
        for name, fd in enumerate(fds):
            os.close(fd)
            run(blockd.remove(str(name)))
    ms = samples.medians()
    figures = {
        "attach, ms": ms["attach"] / DISKS,
        "4 KiB read, us": 1000 * ms["small reads"] / SMALL_READS,
        "read, MiB/s": 1000 * DISKS * (SIZE >> 20) / ms["read"],
        "write, MiB/s": 1000 * (SIZE >> 20) / ms["write"],
        "host memory for each disk that was read whole, MiB": held / 2**20,
    }
    print_table([directory.name, "value"], figures.items())


with scratch_directory() as top:
    (top / "raw").write_bytes(os.urandom(SIZE))
    layer_from_raw(top / "raw", top / "base")
    # QEMU opens a block device directly, and Firecracker cannot.
    for title, direct in (("fuse", 0), ("ublk direct", os.O_DIRECT), ("ublk cached", 0)):
        (top / title).mkdir()
        measure(top / title, title[:4], direct)
