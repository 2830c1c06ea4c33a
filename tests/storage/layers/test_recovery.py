"""blockd is killed, and its keeper starts another."""

import asyncio
import errno
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness.blocks import NOISE, SECTOR, SIZE, Disk, layer_store, worker_of
from harness.waiting import eventually

from agentenv.errors import StorageError
from agentenv.host.durable import punch
from agentenv.storage.layers.extents import ExtentTable

pytestmark = pytest.mark.root

WRITERS = 4


@pytest.fixture
def disk(tmp_path):
    with layer_store(tmp_path, "fuse") as blocks:
        yield (disk := Disk(*blocks))
        os.close(disk.fd)


def crash(disk):
    keeper = disk.blockd.process.pid
    os.kill(worker := eventually(lambda: worker_of(keeper)), signal.SIGKILL)
    eventually(lambda: not Path(f"/proc/{worker}").exists())


def records(disk):
    descriptors = Path(f"/proc/{disk.blockd.process.pid}/fd").iterdir()
    return os.listdir(next(each for each in descriptors if each.is_dir()))


def test_io_and_checkpoints_go_on_through_crashes_and_no_record_stays(disk):
    content, is_over = bytearray(SIZE), threading.Event()

    def scribble(number, seed):
        rng, share = random.Random(f"{number} {seed}"), SIZE // SECTOR // WRITERS
        for _ in range(20):
            length = rng.choice([1, 9, 2500]) * SECTOR
            start = (number * share + rng.randrange(share - 2500)) * SECTOR
            assert disk.read(start, length) == content[start : start + length]
            if rng.random() < 0.2:
                punch(disk.fd, start, length)
                content[start : start + length] = bytes(length)
            else:
                content[start : start + length] = data = NOISE[rng.randrange(4096) :][:length]
                disk.write(start, data)

    def strike():
        try:
            for pause in [0.1, 0.2, 0.1, 1.2] * int(os.environ.get("AENV_TEST_ROUNDS", 2)):
                time.sleep(pause)
                crash(disk)
        finally:
            is_over.set()

    with ThreadPoolExecutor(1 + WRITERS) as threads:
        striking, seed = threads.submit(strike), 0
        while not is_over.is_set():
            list(threads.map(scribble, range(WRITERS), [seed := seed + 1] * WRITERS))
            disk.move_on(disk.seal())
            disk.run(disk.blockd.remove(disk.views.pop(0)))
            disk.compact(0, len(disk.layers))
        striking.result()
    assert disk.read(0, SIZE) == disk.blockd.path(disk.views[-1]).read_bytes() == content
    assert len(records(disk)) == 3
    for name in (disk.name, *disk.views):
        disk.run(disk.blockd.remove(name))
    crash(disk)
    assert (disk.run(disk.blockd.names()), records(disk)) == (set(), [])
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        disk.read(0, SECTOR)


def test_a_disk_that_has_failed_stays_so(disk):
    disk.write(0, NOISE[: 1 << 20])
    os.truncate(disk.store.path(disk.upper), 8192)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        disk.read(65536, 4096)
    crash(disk)
    with pytest.raises(StorageError, match="has failed"):
        disk.seal()


def test_only_the_view_of_a_process_that_has_ended_is_lost(disk):
    disk.write(0, NOISE[:4096])
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        table = ExtentTable((f"/proc/{process.pid}/mem",), np.empty((0, 4), np.int64))
        disk.run(disk.blockd.put_view("frozen", SIZE, table, is_memory=True))
        crash(disk)
        assert "frozen" in disk.run(disk.blockd.names())
    crash(disk)
    assert disk.run(disk.blockd.names()) == {disk.name, *disk.views}
    assert disk.read(0, 4096) == NOISE[:4096]


def test_one_that_keeps_crashing_is_given_up_and_nothing_waits_for_it(disk):
    async def strike():
        while not disk.blockd.process.exited.is_set():
            if worker := worker_of(disk.blockd.process.pid):
                os.kill(worker, signal.SIGKILL)
            await asyncio.sleep(0.1)

    disk.run(strike())
    assert "ended by signal 9, and cannot recover" in disk.blockd.process.exit_summary()
    with pytest.raises(StorageError, match="does not answer"):
        disk.seal()
    with pytest.raises(OSError, match=os.strerror(errno.ENOTCONN)):
        disk.read(0, SECTOR)
