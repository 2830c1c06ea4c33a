"""Peers over real iroh endpoints, on loopback."""

import asyncio
import contextlib
import os
import signal

import pytest
from harness.commits import make_layer, uploaded
from harness.guest import REREAD, output

from agentenv.config.storage import PeerSettings
from agentenv.storage.layers.copies import CHUNK
from agentenv.storage.repository import documents
from agentenv.storage.repository.documents import NodeDocument
from agentenv.storage.repository.packs import Pack
from agentenv.storage.repository.peers import Peers

PEERS = {"AENV_P2P_ENABLED": "true", "AENV_P2P_LISTEN_ADDR": "127.0.0.1:0"}


@pytest.mark.parametrize("variables", ["posix_fs"], indirect=True)
@pytest.mark.parametrize(
    ("conduct", "cause"),
    [
        ("honest", None),
        ("lying", "wrong bytes"),
        ("slow", "slow"),
        ("dead", "slow"),
        ("stranger", "no member"),
    ],
)
async def test_only_sound_chunks_pass_and_only_between_members(
    repository, tmp_path, conduct, cause, caplog
):
    content = (path := make_layer(tmp_path, 0)).read_bytes()
    packed, asked = await uploaded(repository, path), []
    chunks = {number: content[number * CHUNK :][:CHUNK] for number in (1, 2, 5)}

    # Only a peer that never answers may run into it.
    timeout = {"slow": 2, "dead": 0.2}.get(conduct, 60)

    async def serve(digest, numbers, may_fetch):
        asked.append(digest)
        await asyncio.sleep(60 * (conduct == "slow"))
        return chunks | ({2: chunks[1]} if conduct == "lying" else {})

    async with contextlib.AsyncExitStack() as stack:
        ours, theirs = (
            Peers(PeerSettings(listen_addr="127.0.0.1:0", timeout_secs=timeout), repository, serve)
            for _ in "ab"
        )
        for peers in (ours, theirs):
            member = NodeDocument(host="", addresses=await peers.open(os.urandom(32)))
            stack.push_async_callback(peers.close)
            if peers is theirs or conduct != "stranger":
                await repository.save(documents.NODES + peers.id, member)
                await repository.objects.write(documents.pin_key(packed.digest, peers.id, "1"), b"")
        if conduct == "dead":
            await theirs.close()
        for _ in range(2):
            found = await ours.fetch(Pack(repository.objects, packed), list(chunks))
            assert found == ({} if cause else chunks)
    assert len(asked) == {"honest": 2, "lying": 1, "slow": 1}.get(conduct, 0)
    assert (cause or "") in caplog.text


def test_nodes_fetch_from_each_other_and_do_without_one_that_stops(s3_node, faults):
    first = s3_node()
    sandbox = first.create()
    output(sandbox, "for f in a b; do head -c 16M /dev/urandom >$f; md5sum $f >$f.sum; done; sync")
    first.published(f"/snapshots/{sandbox.create_snapshot(name='task').snapshot_id}")
    second, third = s3_node(**PEERS), s3_node(**PEERS)
    check = REREAD + "; md5sum -c {}.sum"
    for name in "ab":
        assert output(second.create("task"), check.format(name)) == f"{name}: OK"
    copy = sum(faults.served)
    sandbox = third.create("task")
    assert output(sandbox, check.format("a")) == "a: OK"
    assert sum(faults.served) < 1.3 * copy
    assert third.node()["cache"]["fetchedBytes"]["peers"] > 32 << 20
    second.process.send_signal(signal.SIGSTOP)
    try:
        assert output(sandbox, check.format("b")) == "b: OK"
    finally:
        second.process.send_signal(signal.SIGCONT)
    assert "is left out" in third.log.read_text()
