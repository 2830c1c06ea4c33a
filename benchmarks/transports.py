"""blockd's two transports, read and written as a VMM does, with the host memory that each takes."""

import mmap
import os
import random
import re
from pathlib import Path

from harness.blocks import layer_store, worker_of
from harness.server import memory_of
from measuring import scratch, seconds_of

from agentenv.storage.layers.conversion import layer_from_raw

SIZE, PIECE, PAGE, DISKS, SMALL_READS = 64 << 20, 512 << 10, 4096, 8, 2000


def host_memory():
    text = Path("/proc/meminfo").read_text()
    fields = ("Buffers", "Cached", "Slab")
    return sum(int(re.search(rf"^{name}: *(\d+)", text, re.M)[1]) << 10 for name in fields)


def sweep(move, fd, size, offsets):
    with mmap.mmap(-1, size) as buffer:
        for offset in offsets:
            assert move(fd, [buffer], offset) == size


def measure(directory, transport, flags):
    with layer_store(directory, transport) as (store, run):
        blockd, everywhere = store.blockd, range(0, SIZE, PIECE)
        base = run(store.add_file(directory.parent / "base")).id
        run(blockd.put_view("base", SIZE, store.table(base), is_memory=False))
        worker = worker_of(blockd.process.pid)
        before, paths = host_memory() + memory_of(worker), []

        def attach():
            for name in map(str, range(DISKS)):
                run(store.create(name))
                run(blockd.put_disk(name, "base", store.path(name)))
                paths.append(run(blockd.expose(name)))

        attaching = seconds_of(attach) / DISKS
        fds = [os.open(path, os.O_RDWR | flags) for path in paths]
        scattered = random.Random(0).sample(range(0, SIZE, PAGE), SMALL_READS)
        small = seconds_of(sweep, os.preadv, fds[0], PAGE, scattered) / SMALL_READS
        reading = sum(seconds_of(sweep, os.preadv, fd, PIECE, everywhere) for fd in fds) / DISKS
        held = (host_memory() + memory_of(worker) - before) / DISKS
        writing = seconds_of(sweep, os.pwritev, fds[0], PIECE, everywhere)
        writing += seconds_of(os.fsync, fds[0])
        for name, fd in enumerate(fds):
            os.close(fd)
            run(blockd.remove(str(name)))
    mib = SIZE >> 20
    print(
        f"{directory.name:12} attach {attaching * 1e3:.0f} ms, 4 KiB read {small * 1e6:.0f} us,"
        f" read {mib / reading:.0f} MiB/s, write {mib / writing:.0f} MiB/s,"
        f" {held / 2**20:.1f} MiB of the host's for each disk that has read {mib}"
    )


with scratch() as top:
    (top / "raw").write_bytes(os.urandom(SIZE))
    layer_from_raw(top / "raw", top / "base")
    # QEMU opens a block device directly, and Firecracker cannot.
    for title, direct in (("fuse", 0), ("ublk direct", os.O_DIRECT), ("ublk cached", 0)):
        (top / title).mkdir()
        measure(top / title, title[:4], direct)
