"""The cluster's own transactions, on both of its databases."""

import asyncio
import contextlib
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from harness.fleet import PLATFORM, add_nodes, made_up_sandbox

from agentenv.cluster import assignments, nodes, reaping, scheduler
from agentenv.cluster.assignments import SandboxStatus
from agentenv.cluster.auth import ClusterAuth
from agentenv.cluster.client import NodeClient
from agentenv.cluster.nodes import NodeRecord, NodeState
from agentenv.cluster.scheduler import Requirements
from agentenv.errors import (
    ClusterUnreachable,
    IncompatibleSnapshot,
    NodeUnreachable,
    NoNode,
    NotRunning,
    OnAnotherNode,
)
from agentenv.runtime import records
from agentenv.storage.catalog.schema import metadata
from agentenv.storage.catalog.shared import SharedDatabase


@pytest.fixture(params=[pytest.param("postgresql", marks=pytest.mark.root), "sqlite"])
async def database(request, tmp_path):
    url = f"sqlite:///{tmp_path}/cluster.db"
    if request.param == "postgresql":
        postgres = request.getfixturevalue("postgres")
        url = postgres.url(postgres.new_database())
    with contextlib.closing(SharedDatabase(url)) as opened:
        await opened.open()
        yield opened


async def test_the_migrations_make_the_tables_that_the_schema_describes(database):
    found = await database.run(
        lambda db: compare_metadata(MigrationContext.configure(db), metadata)
    )
    assert [each for each in found if each[0] in ("add_table", "add_column", "add_index")] == []


async def test_a_node_that_has_the_data_is_preferred_while_it_fits_and_has_room(database):
    async def choose(need, **options):
        return (await database.run(scheduler.choose, need, **options)).id

    async def report(node_id, **values):
        assert await database.run(nodes.renew, node_id, 60, values)

    with pytest.raises(NoNode):
        await choose(Requirements())
    ids = await database.run(add_nodes, 30, 3)
    (holder,) = set(await asyncio.gather(*(choose(Requirements("image")) for _ in range(3))))
    assert (second := await choose(Requirements("image"))) != holder  # noqa: RUF018
    await report(holder, room=5, load=0.9)
    assert await choose(Requirements("image")) == second
    await report(second, state=NodeState.DRAINING)
    await report(holder, load=0.3)
    assert await choose(Requirements("image")) == holder

    rare = PLATFORM | {"cpu": "another"}
    with pytest.raises(IncompatibleSnapshot):
        await choose(Requirements("image", platform=rare))
    odd = next(each for each in ids if each not in (holder, second))
    await report(odd, platforms=[rare], room=0)
    assert await choose(Requirements("image", platform=rare)) == odd
    with pytest.raises(NoNode):
        await choose(Requirements("image", platform=rare), must_have_room=True)


async def test_of_nodes_that_claim_a_sandbox_at_once_one_wins_and_a_lost_node_never(database):
    first, *rivals = await database.run(add_nodes, 5, 1)
    running = SandboxStatus(sandbox := made_up_sandbox(0))
    paused = SandboxStatus(replace(sandbox, state=records.State.PAUSED))

    async def claim(node_id):
        with contextlib.suppress(OnAnotherNode):
            await database.run(assignments.claim, node_id, running, {})
            return node_id

    assert await claim(first)
    assert await database.run(assignments.put, first, paused)
    assert not any(await asyncio.gather(*map(claim, rivals)))
    assert await database.run(assignments.put, first, replace(paused, is_published=True))
    (winner,) = filter(None, await asyncio.gather(*map(claim, rivals)))
    assert not await database.run(assignments.put, first, replace(paused, is_published=True))

    await database.run(reaping.give_up, winner)
    assert not await database.run(nodes.renew, winner, 60, {})
    with pytest.raises(ClusterUnreachable):
        await database.attempt(lambda db: assignments.claim(db, winner, running, {}))
    with pytest.raises(NotRunning, match="node_lost"):
        await claim(first)


async def test_a_gateway_sends_nothing_to_a_node_that_cannot_prove_itself():
    heard = []

    async def impostor(reader, writer):
        heard.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 204 OK\r\nx-agentenv-cluster-proof: 00\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(impostor, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        member = NodeRecord("node", url, None, NodeState.READY, 1, 0, [])
        with pytest.raises(NodeUnreachable, match="is not node"):
            await NodeClient(ClusterAuth("secret")).call(member, "GET", "/sandboxes", "secret")
    assert len(heard) == 1
    assert b"secret" not in heard[0]
