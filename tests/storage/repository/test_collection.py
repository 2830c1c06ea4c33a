"""Collections beside writers, on both backends."""

import asyncio
import random

import pytest
from harness.commits import commit_of, make_layer, uploaded

from agentenv.errors import ChecksumMismatch
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import NodeDocument, Notice, OwnershipRecord
from agentenv.storage.repository.maintenance import GarbageCollection
from agentenv.storage.repository.packs import Outgoing


async def join(repository, node_id):
    await repository.save(documents.NODES + node_id, NodeDocument(host="", addresses=[]))


async def test_only_what_nothing_needs_is_deleted(repository, tmp_path):
    named, paused, pinned, expired, orphaned, unused = [
        await uploaded(repository, make_layer(tmp_path, seed, 8192)) for seed in range(6)
    ]
    await join(repository, "here")
    await repository.save("templates/a/one", commit_of(named))
    await repository.save("templates/a/two", commit_of(named, expired, expires_at=1))
    await repository.save(OwnershipRecord("b", 1, "paused", "gone").key, commit_of(paused))
    pins = (
        documents.pin_key(pinned.digest, "here", "1"),
        documents.pin_key(orphaned.digest, "gone", "1"),
    )
    for key in pins:
        await repository.objects.write(key, b"")
    garbage = {expired.key, orphaned.key, unused.key, "templates/a/two", pins[1]}
    assert (await GarbageCollection(repository, 30).garbage()).keys() == garbage
    assert (await GarbageCollection(repository, 30).run()).deleted.keys() == garbage
    assert await repository.keys("layers/") == sorted(each.key for each in (named, paused, pinned))
    forgotten = await GarbageCollection(repository, 30, ["here"]).run()
    assert forgotten.deleted.keys() == {"nodes/here", pins[0], pinned.key}
    assert await repository.keys(documents.COLLECTIONS) == []


async def test_a_damaged_commit_stops_a_collection(repository, tmp_path):
    packed = await uploaded(repository, make_layer(tmp_path, 0, 8192))
    await repository.objects.write("templates/a/b", commit_of(packed).encode("templates/a/b")[:-1])
    with pytest.raises(ChecksumMismatch, match=r"nothing more is deleted.*templates/a/b"):
        await GarbageCollection(repository, 30).run()
    assert await repository.objects.exists(packed.key)


async def test_a_writer_waits_only_for_a_collection_of_its_own_layers(repository):
    await repository.save("collections/one", Notice(keys={"layers/a"}))
    await repository.wait_for_collections(["layers/b"])
    waiting = asyncio.create_task(repository.wait_for_collections(["layers/a"]))
    assert not (await asyncio.wait([waiting], timeout=0.3))[0]
    await repository.objects.delete("collections/one")
    await waiting


class Hesitant:
    """Puts each request off for a while, so that requests pass each other."""

    def __init__(self, objects, seed):
        self._objects, self._random = objects, random.Random(seed)

    def __getattr__(self, name):
        async def call(*arguments):
            await asyncio.sleep(self._random.choice([0, 0, 0.002, 0.03 * (name == "delete")]))
            return await getattr(self._objects, name)(*arguments)

        return self._objects.list if name == "list" else call


async def test_what_is_committed_beside_collections_has_its_layers(repository, tmp_path):
    repository.objects, deleted = Hesitant(repository.objects, 0), []
    objects = repository.objects

    async def write(node_id):
        """The same layer again and again, so that it is for ever becoming garbage."""
        outgoing = await Outgoing.of(make_layer(tmp_path, node_id, 8192))
        packed, key, pauses = outgoing.packed, f"templates/{node_id}/tag", random.Random(node_id)
        await join(repository, node_id)
        for number in range(12):
            await objects.write(pin := documents.pin_key(packed.digest, node_id, number), b"")
            await repository.wait_for_collections([packed.key])
            if not await objects.exists(packed.key):
                await outgoing.upload(objects)
            await repository.replace(key, commit_of(packed))
            await objects.delete(pin)
            await asyncio.sleep(0.05)
            assert (await objects.exists(key), await objects.exists(packed.key)) == (True, True)
            await repository.save(key, commit_of(packed, expires_at=1))
            await asyncio.sleep(pauses.uniform(0, 0.25))

    async def collect():
        while not writers.done():
            deleted.extend((await GarbageCollection(repository, 30).run()).deleted)

    writers = asyncio.gather(*map(write, "abc"))
    await asyncio.gather(writers, collect(), collect())
    assert any(key.startswith("layers/") for key in deleted)
