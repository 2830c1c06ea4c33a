"""An empty node beside a download, a cache that is too small, and what peers spare the store."""

import asyncio
import contextlib
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from harness.buckets import Faults, Minio, repository_of
from harness.fetch import DEBIAN_TAR
from harness.guest import output
from harness.images import entry, tar_of
from harness.registries import Registry
from harness.server import CacheGauge, Server, copy_home
from measuring import scratch, seconds_of, serving, target

from agentenv.storage.cache.traces import FIRST_SECONDS
from agentenv.tasks import map_bounded

MB = 10**6
ROUNDS = 3
DELAY = 0.02
RANGE = 8 << 20
PEERS = {"AENV_P2P_ENABLED": "true", "AENV_P2P_LISTEN_ADDR": "127.0.0.1:0"}


def noise(registry, name, numbers, size):
    tars = (tar_of(entry(f"data-{number}", os.urandom(size))) for number in numbers)
    return [registry.put_blob(name, tar) for tar in tars]


def publish(node, registry, name, blobs):
    """Debian and those layers. It is used once, as whoever built it would."""
    blobs = [registry.put_blob(name.split(":")[0], DEBIAN_TAR.read_bytes()), *blobs]
    layers = [{**blob, "mediaType": "application/vnd.oci.image.layer.v1.tar"} for blob in blobs]
    registry.put_image(name, layers, [blob["digest"] for blob in blobs])
    node.create(reference := f"{registry.host}/{name}", request_timeout=900).kill()
    node.published(f"/snapshots/{reference}")
    first_command(node, reference)
    time.sleep(FIRST_SECONDS + 1)
    return reference


def first_command(node, reference):
    assert output(node.create(reference), "echo ok") == "ok"


def download(faults, directory):
    """Every layer into a file, 16 ranges at a time, with no check and no sync."""

    async def run():
        objects = repository_of(faults.variables).objects
        layers = [each async for each in objects.list("layers/")]
        pieces = [(each.key, at) for each in layers for at in range(0, each.size, RANGE)]

        async def fetch(number):
            data = await objects.read(*pieces[number], RANGE)
            await asyncio.to_thread(os.pwrite, file.fileno(), data, number * RANGE)

        await map_bounded(fetch, range(len(pieces)), 16)
        return sum(each.size for each in layers)

    with tempfile.TemporaryFile(dir=directory) as file:
        began = time.perf_counter()
        return asyncio.run(run()), time.perf_counter() - began


def cold_start(new_node, faults, reference, directory):
    ours, theirs, moved, requests = [], [], [], []
    for _ in range(ROUNDS):
        with new_node() as node:
            faults.served.clear()
            ours.append(seconds_of(first_command, node, reference))
            moved.append(sum(faults.served))
            requests.append(len(faults.served))
            warm = seconds_of(first_command, node, reference)
        size, seconds = download(faults, directory)
        theirs.append(seconds + warm)
    ours, theirs, moved, requests = map(statistics.median, (ours, theirs, moved, requests))
    print(f"A template of {size / MB:.0f} MB: first command after {ours:.2f} s", end=", ")
    print(f"by downloading {theirs:.2f} s, when cached {warm:.2f} s")
    print(f"{moved / MB:.1f} MB were moved, in {requests} requests")
    target("download first / on demand", theirs / ours, "at least 10", theirs / ours >= 10)
    target("moved, %", 100 * moved / size, "under 10", moved < size / 10)


def read_all(node, reference):
    sandbox = node.create(reference)
    output(sandbox, "cat /data-* >/dev/null")
    sandbox.kill()


def small_cache(new_node, references, total):
    limit = total // 5
    with new_node(AENV_SNAPSHOT_CACHE_MAX_SIZE_GB=limit / 2**30) as node:
        with CacheGauge(node) as gauge:
            for reference in references * 2:
                read_all(node, reference)
        fetched = node.node()["cache"]["fetchedBytes"]["repository"]
    print(f"A cache of {limit / MB:.0f} MB: {fetched / MB:.0f} MB went through it")
    target(
        "the cache at its fullest / its limit", gauge.most / limit, "at most 1", gauge.most <= limit
    )


def peers(new_node, faults, reference):
    def served(count, at_once):
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(at_once) as threads:
            nodes = [stack.enter_context(new_node(**PEERS)) for _ in range(count)]
            faults.served.clear()
            list(threads.map(read_all, nodes, [reference] * count))
            return sum(faults.served)

    one = served(1, 1)
    for name, at_once in (("in turn", 1), ("at once", 3)):
        copies = served(3, at_once) / one
        target(f"copies served to 3 nodes {name}", copies, "at most 1.3", copies <= 1.3)


def main(top, registry, faults):
    with serving(top / "prepared"):
        homes = (top / f"node-{number}" for number in range(100))

    @contextlib.contextmanager
    def new_node(**variables):
        """It is thrown away, so that it deletes nothing, and forgotten."""
        node = Server(copy_home(top / "prepared", next(homes)), **faults.variables, **variables)
        node_id = node.start().node()["repositoryNodeID"]
        try:
            yield node
        finally:
            node.vanish()
            node.aenv("gc", "--forget-node", node_id).check_returncode()

    faults.delay, blobs = DELAY, []
    with new_node() as builder:
        for count in (8, 32):
            blobs += noise(registry, "large", range(len(blobs), count), 250 * MB)
            large = publish(builder, registry, f"large:{count}", blobs)
            os.sync()
            cold_start(new_node, faults, large, top)
        small = [
            publish(builder, registry, f"small:{n}", noise(registry, "small", [n], 200 * MB))
            for n in range(5)
        ]
    small_cache(new_node, small, 5 * 200 * MB)
    peers(new_node, faults, small[0])


with (
    scratch() as top,
    Registry.running(top / "registry") as registry,
    Minio.running(top / "minio") as minio,
    Faults.running(minio) as faults,
):
    main(top, registry, faults)
