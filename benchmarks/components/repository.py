"""An empty node beside a download, a cache that is too small, and what peers spare the store."""

import asyncio
import contextlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from agentenv_bench.report import Target, print_table, print_targets
from agentenv_bench.samples import Samples, scratch_directory
from harness.buckets import Faults, Minio, repository_of
from harness.fetch import DEBIAN_TAR
from harness.guest import output
from harness.images import entry, tar_of
from harness.registries import Registry
from harness.server import CacheGauge, Server, copy_home

from agentenv.storage.cache.traces import FIRST_SECONDS
from agentenv.tasks import map_bounded

MB = 10**6
ROUNDS = 3
DELAY = 0.02
RANGE = 8 << 20
PEERS = {"AENV_P2P_ENABLED": "true", "AENV_P2P_LISTEN_ADDR": "127.0.0.1:0"}


def noise(registry, name, numbers, size):
    """Push layers of random bytes."""
    tars = (tar_of(entry(f"data-{number}", os.urandom(size))) for number in numbers)
    return [registry.put_blob(name, tar) for tar in tars]


def publish(node, registry, name, blobs):
    """Publish Debian with these layers, and use it once, as whoever built it would."""
    blobs = [registry.put_blob(name.split(":")[0], DEBIAN_TAR.read_bytes()), *blobs]
    layers = [{**blob, "mediaType": "application/vnd.oci.image.layer.v1.tar"} for blob in blobs]
    registry.put_image(name, layers, [blob["digest"] for blob in blobs])
    reference = f"{registry.host}/{name}"
    node.create(reference, request_timeout=900).kill()
    node.published(f"/snapshots/{reference}")
    first_command(node, reference)
    time.sleep(FIRST_SECONDS + 1)
    return reference


def first_command(node, reference):
    """Create a sandbox, and run a command in it."""
    assert output(node.create(reference), "echo ok") == "ok"


def download(faults, directory, samples):
    """Fetch every layer into a file, 16 ranges at a time, with no check and no sync."""

    async def run():
        objects = repository_of(faults.variables).objects
        layers = [item async for item in objects.list("layers/")]
        pieces = [(layer.key, at) for layer in layers for at in range(0, layer.size, RANGE)]

        async def fetch(number):
            data = await objects.read(*pieces[number], RANGE)
            await asyncio.to_thread(os.pwrite, file.fileno(), data, number * RANGE)

        await map_bounded(fetch, range(len(pieces)), 16)
        return sum(layer.size for layer in layers)

    with tempfile.TemporaryFile(dir=directory) as file, samples.timing("download"):
        return asyncio.run(run())


def cold_start(new_node, faults, reference, directory):
    """Time an empty node's first command, beside downloading the template first."""
    samples = Samples()
    for _ in range(ROUNDS):
        with new_node() as node:
            faults.served.clear()
            with samples.timing("on demand"):
                first_command(node, reference)
            samples["bytes"].append(sum(faults.served))
            samples["requests"].append(len(faults.served))
            with samples.timing("cached"):
                first_command(node, reference)
        size = download(faults, directory, samples)
        samples["download first"].append(samples["download"][-1] + samples["cached"][-1])
    found = samples.medians()
    print_table([f"first command, of {size / MB:.0f} MB", "ms or count"], found.items())
    ratio = found["download first"] / found["on demand"]
    yield Target.of("download first / on demand", ratio, "at least", 10)
    yield Target.of("moved, %", 100 * found["bytes"] / size, "under", 10)


def read_all(node, reference):
    """Read all of a template's data in a new sandbox."""
    sandbox = node.create(reference)
    output(sandbox, "cat /data-* >/dev/null")
    sandbox.kill()


def small_cache(new_node, references, total):
    """Read five times as much as the cache may hold, and watch its size."""
    limit = total // 5
    with new_node(AENV_SNAPSHOT_CACHE_MAX_SIZE_GB=limit / 2**30) as node:
        with CacheGauge(node) as gauge:
            for reference in references * 2:
                read_all(node, reference)
        fetched = node.node()["cache"]["fetchedBytes"]["repository"]
    print(f"A cache of {limit / MB:.0f} MB: {fetched / MB:.0f} MB went through it")
    yield Target.of("the cache at its fullest / its limit", gauge.most / limit, "at most", 1)


def peers(new_node, faults, reference):
    """Count the copies that the repository serves to three nodes."""

    def served(count, at_once):
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(at_once) as threads:
            nodes = [stack.enter_context(new_node(**PEERS)) for _ in range(count)]
            faults.served.clear()
            list(threads.map(read_all, nodes, [reference] * count))
            return sum(faults.served)

    one = served(1, 1)
    for name, at_once in (("in turn", 1), ("at once", 3)):
        copies = served(3, at_once) / one
        yield Target.of(f"copies served to 3 nodes {name}", copies, "at most", 1.3)


def main(top, registry, faults):
    """Publish the templates, and run each measurement."""
    Server(top / "prepared").start().close()
    homes = (top / f"node-{number}" for number in range(100))

    @contextlib.contextmanager
    def new_node(**variables):
        """Run a node, then throw it away so that it deletes nothing, and forget it."""
        node = Server(copy_home(top / "prepared", next(homes)), **faults.variables, **variables)
        node_id = node.start().node()["repositoryNodeID"]
        try:
            yield node
        finally:
            node.vanish()
            node.aenv("gc", "--forget-node", node_id).check_returncode()

    faults.delay = DELAY
    blobs = []
    with new_node() as builder:
        for count in (8, 32):
            blobs += noise(registry, "large", range(len(blobs), count), 250 * MB)
            large = publish(builder, registry, f"large:{count}", blobs)
            os.sync()
            print_targets(cold_start(new_node, faults, large, top))
        small = [
            publish(builder, registry, f"small:{n}", noise(registry, "small", [n], 200 * MB))
            for n in range(5)
        ]
    print_targets(small_cache(new_node, small, 5 * 200 * MB))
    print_targets(peers(new_node, faults, small[0]))


with (
    scratch_directory() as top,
    Registry.running(top / "registry") as registry,
    Minio.running(top / "minio") as minio,
    Faults.running(minio) as faults,
):
    main(top, registry, faults)
