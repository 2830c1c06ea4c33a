"""One suite for both backends, and what only S3 has."""

import asyncio
import json
import random
import shlex

import pytest
from harness.buckets import BUCKET, DOMAIN, PASSWORD, USER, repository_of

from agentenv.errors import NotFound, RepositoryAccessDenied, RepositoryUnreachable
from agentenv.tasks import map_bounded


async def test_objects_are_written_read_by_range_replaced_and_deleted(repository):
    objects = repository.objects
    await objects.write("a/b/c", b"old")
    (before,) = [entry async for entry in objects.list("a/")]
    await objects.write("a/b/c", b"0123456789")
    (after,) = [entry async for entry in objects.list("a/")]
    assert (after.key, after.size, after.etag != before.etag) == ("a/b/c", 10, True)
    ranges = [(), (2, 3), (-4,), (-40,), (8, 10), (20, 5)]
    expected = [b"0123456789", b"234", b"6789", b"0123456789", b"89", b""]
    assert [await objects.read("a/b/c", *each) for each in ranges] == expected
    assert await objects.exists("a/b/c")
    for _ in range(2):
        await objects.delete("a/b/c")
    assert (await objects.exists("a/b/c"), await repository.keys("a/")) == (False, [])
    with pytest.raises(NotFound, match="a/b/c"):
        await objects.read("a/b/c")


async def test_a_listing_goes_on_past_a_page_and_from_a_key(repository):
    keys = sorted(f"many/{number % 7}/{number}" for number in range(1010))
    await map_bounded(lambda key: repository.objects.write(key, b""), [*keys, "many0/other"], 16)
    assert await repository.keys("many/") == keys
    assert [entry.key async for entry in repository.objects.list("many/", keys[500])] == keys[501:]


async def test_a_large_upload_appears_whole_or_not_at_all(repository):
    piece = random.Random(0).randbytes(3 << 20)

    async def pieces(error):
        for _ in range(7):
            yield piece
            assert not await repository.objects.exists("large/one")
        if error:
            raise error

    with pytest.raises(NotFound, match="the source went"):
        await repository.objects.upload("large/one", pieces(NotFound("the source went")), 21 << 20)
    assert await repository.keys("large/") == await repository.keys("partial/") == []
    await repository.objects.upload("large/one", pieces(None), 21 << 20)
    assert await repository.objects.read("large/one") == piece * 7


async def test_writes_survive_their_neighbours_deletion(repository):
    async def churn(name):
        for _ in range(30):
            await repository.objects.write(f"pins/one/{name}", b"")
            assert f"pins/one/{name}" in await repository.keys("pins/one/")
            await repository.objects.delete(f"pins/one/{name}")

    await asyncio.gather(*map(churn, "abc"))


async def test_an_unmounted_directory_is_not_taken_for_an_empty_one(tmp_path):
    repository = repository_of({"AENV_SNAPSHOT_STORE": tmp_path / "mount"})
    await repository.identities(create=True)
    (tmp_path / "mount").rename(tmp_path / "elsewhere")
    for call in (
        repository.keys("pins/"),
        repository.edition("a/b"),
        repository.objects.delete("a/b"),
    ):
        with pytest.raises(RepositoryUnreachable, match="mount"):
            await call


async def test_a_bucket_can_be_named_in_the_host(faults, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", faults.url)
    style = {"AENV_BACKEND_OSS_ADDRESSING_STYLE": "virtual"}
    hosted = faults.variables | style | {"AENV_BACKEND_OSS_ENDPOINT": f"http://{DOMAIN}"}
    await repository_of(hosted).objects.write("a/b", b"hosted")
    assert faults.requests[-1][3] == f"{BUCKET}.{DOMAIN}"
    assert await repository_of(faults.variables).objects.read("a/b") == b"hosted"


@pytest.mark.parametrize("source", ["variables", "profile", "process", "profile's process"])
async def test_credentials_come_from_the_usual_places(faults, source, tmp_path, monkeypatch):
    variables = {name: value for name, value in faults.variables.items() if "_KEY_" not in name}
    said = {
        "Version": 1,
        "AccessKeyId": USER,
        "SecretAccessKey": PASSWORD,
        "Expiration": "2999-01-01T00:00:00Z",
    }
    command = shlex.join(["echo", json.dumps(said)])
    monkeypatch.setenv("HOME", str(tmp_path))
    if "profile" in source:
        monkeypatch.setenv("AWS_PROFILE", "rl")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (files := tmp_path / ".aws").mkdir()
    if source == "variables":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", USER)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", PASSWORD)
    elif source == "profile":
        keys = f"aws_access_key_id = {USER}\naws_secret_access_key = {PASSWORD}"
        (files / "credentials").write_text(f"[rl]\n{keys}\n")
    elif source == "process":
        variables["AENV_BACKEND_OSS_CREDENTIAL_PROCESS"] = command
    else:
        (files / "config").write_text(f"[profile rl]\ncredential_process = {command}\n")
    assert len(await repository_of(variables).identities(create=True)) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ACCESS_KEY_SECRET": "wrong"}, "SignatureDoesNotMatch"),
        ({"BUCKET": "missing"}, "NoSuchBucket"),
        (
            {"ACCESS_KEY_ID": "", "ACCESS_KEY_SECRET": "", "CREDENTIAL_PROCESS": "false"},
            "credential_process",
        ),
    ],
)
async def test_a_wrong_setting_is_named(faults, changes, cause):
    changes = {f"AENV_BACKEND_OSS_{name}": value for name, value in changes.items()}
    with pytest.raises(RepositoryAccessDenied, match=cause):
        await repository_of(faults.variables | changes).identities(create=True)
