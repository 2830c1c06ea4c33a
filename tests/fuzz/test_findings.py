"""What the fuzzers have found. Each parser's first inputs are run here too."""

import contextlib
import io
import json
import tarfile

import pytest
from harness.images import entry, tar_of
from harness.parsers import TARGETS

from agentenv.errors import FormatError, ImageError
from agentenv.storage.snapshots.manifest import Manifest
from agentenv.templates.ext4 import streams


@pytest.mark.parametrize("name", TARGETS)
def test_each_target_takes_its_first_inputs_whole_and_cut_short(name):
    run, seeds = TARGETS[name]
    assert seeds()
    for seed in seeds():
        for length in (len(seed), len(seed) // 2, 0):
            run(seed[:length])


@pytest.mark.parametrize(
    "archive",
    [
        tar_of(entry("f", b"ab", pax_headers={"GNU.sparse.size": "9", "GNU.sparse.map": "0,,2"})),
        entry("x", type=tarfile.XHDTYPE)[0].tobuf() * 2000 + tar_of(entry("f")),
    ],
    ids=["a sparse map", "endless extended headers"],
)
def test_damage_in_the_first_member_of_an_archive_is_named(archive):
    stream = streams.Stream(io.BytesIO(archive), 1 << 30)
    with contextlib.closing(stream), pytest.raises(ImageError, match="archive is damaged"):
        list(streams.members(stream))


@pytest.mark.parametrize("role", ["disk", "memory"])
def test_a_manifest_that_lacks_a_stack_is_damaged(role):
    _, seeds = TARGETS["manifests"]
    (snapshot,) = (each for each in map(json.loads, seeds()) if "stacks" in each)
    del snapshot["stacks"][role]
    with pytest.raises(FormatError, match=f"has no {role}"):
        Manifest.parse(json.dumps(snapshot))


def test_a_link_whose_attributes_cannot_be_listed_has_no_metadata(sandbox):
    sandbox.commands.run("ln -s nowhere link")
    assert not sandbox.files.get_info("link").metadata


def test_an_empty_idempotency_key_is_none(fake):
    headers = {"X-API-Key": fake.key, "Idempotency-Key": ""}
    made = [fake.request("POST", "/v2/sandboxes", headers, json={}) for _ in range(2)]
    assert len({each.json()["sandboxID"] for each in made}) == 2
