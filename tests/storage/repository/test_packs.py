import pytest
from harness.commits import commit_of, make_layer, uploaded

from agentenv.errors import ChecksumMismatch, FormatError
from agentenv.storage.layers.copies import CHUNK
from agentenv.storage.repository.documents import Commit
from agentenv.storage.repository.packs import Pack


async def whole(repository, packed):
    pack = Pack(repository.objects, packed)
    chunks = await pack.read(await pack.stored())
    count = -(-packed.size // CHUNK)
    return b"".join(chunks.get(number, bytes(CHUNK)) for number in range(count))[: packed.size]


async def test_a_layer_is_compressed_named_by_its_content_and_read_back(repository, tmp_path):
    path = make_layer(tmp_path, 1, 20 << 20)
    packed = await uploaded(repository, path)
    assert await whole(repository, packed) == path.read_bytes()
    assert len(await repository.objects.read(packed.key)) < 0.55 * packed.size
    assert await uploaded(repository, path.rename(tmp_path / "same")) == packed
    chunks = await Pack(repository.objects, packed).read([1, 2, 300])
    assert chunks[300] == (tmp_path / "same").read_bytes()[300 * CHUNK :][:CHUNK]


async def test_no_damage_to_a_layer_goes_unseen(repository, tmp_path):
    packed = await uploaded(repository, make_layer(tmp_path, 1, 200 << 10))
    other = await uploaded(repository, make_layer(tmp_path, 2, 200 << 10))
    sound = await repository.objects.read(packed.key)
    places = [*range(10, len(sound), len(sound) // 10), *range(len(sound) - 180, len(sound), 18)]
    flipped = [sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :] for at in places]
    for content in (
        *flipped,
        sound[:-1],
        sound[1:],
        b"x",
        await repository.objects.read(other.key),
    ):
        await repository.objects.write(packed.key, content)
        with pytest.raises(ChecksumMismatch, match=packed.digest):
            await whole(repository, packed)


async def test_a_commit_that_is_damaged_misplaced_or_from_a_later_release_is_refused(repository):
    await repository.save("templates/a/b", commit := commit_of())
    assert await repository.load("templates/a/b", Commit) == commit
    sound = await repository.objects.read("templates/a/b")
    for key, content in (("templates/a/b", sound[:-1]), ("templates/a/c", sound)):
        await repository.objects.write(key, content)
        with pytest.raises(ChecksumMismatch, match=key):
            await repository.load(key, Commit)
    await repository.save("templates/a/b", commit_of(version=2))
    with pytest.raises(FormatError, match=r"version 2.*upgrade"):
        await repository.load("templates/a/b", Commit)
