"""A cluster's database as it is run in earnest: failing over, read-only, and behind a pooler."""

import asyncio
import contextlib

import pytest
from harness.cluster import pooled
from sqlalchemy import select

from agentenv.background import Tasks
from agentenv.cluster import agent, nodes
from agentenv.cluster.lease import Lease
from agentenv.cluster.reaping import Reaper
from agentenv.config.loading import load_settings
from agentenv.errors import ClusterUnreachable, ConfigError
from agentenv.host import probes
from agentenv.host.linux import NetworkNamespace
from agentenv.runtime.network import links
from agentenv.runtime.vmm.drivers import find_vmms
from agentenv.storage.catalog import schema
from agentenv.storage.catalog.shared import SharedDatabase

LEASE_SECONDS = 3
ROW = {"url": "", "state": "ready", "room": 1, "load": 0, "platforms": [], "report": {}}


@pytest.mark.parametrize("leases", [1.2, pytest.param(3, marks=pytest.mark.slow)])
async def test_no_node_is_given_up_because_the_database_was_read_only(postgres, leases):
    name, tasks = postgres.new_database(), Tasks()
    members = [SharedDatabase(postgres.url(name)) for _ in range(6)]

    def set_read_only(value):
        postgres.execute("postgres", f"alter system set default_transaction_read_only = {value}")
        postgres.execute("postgres", "select pg_reload_conf()")

    def states():
        return dict(postgres.execute(name, "select id, state from nodes"))

    await members[0].open()
    for number, database in enumerate(members):
        await database.run(nodes.enter, str(number), LEASE_SECONDS, ROW)
        lease = Lease(database, str(number), LEASE_SECONDS)
        tasks.every(LEASE_SECONDS / 10, lambda lease=lease: lease.renew({}), "renewing")
        tasks.supervise(Reaper(database, None, LEASE_SECONDS).run, "reaping")
    try:
        await asyncio.sleep(LEASE_SECONDS)
        set_read_only("on")
        await asyncio.sleep(leases * LEASE_SECONDS)
        with pytest.raises(ClusterUnreachable, match="read-only"):
            await members[0].attempt(lambda db: nodes.agree_on(db, "a", "b"))
        set_read_only("off")
        await members[0].run(nodes.enter, "silent", 0, ROW)
        async with asyncio.timeout(180):
            while states()["silent"] != "gone":  # noqa: ASYNC110
                await asyncio.sleep(0.2)
        assert list(states().values()).count("gone") == 1
    finally:
        set_read_only("off")
        await tasks.cancel()
        for database in members:
            database.close()


@pytest.mark.slow
async def test_no_transaction_fails_behind_pgbouncer(postgres, tmp_path):
    with pooled(postgres, postgres.new_database(), tmp_path) as url:
        members = [SharedDatabase(url) for _ in range(3)]
        await members[0].open()
        agreed = await asyncio.gather(
            *(database.run(nodes.agree_on, "a", "b") for database in members * 180)
        )
        assert set(agreed) == {"b"}
        for database in members:
            database.close()


async def test_a_url_may_name_several_hosts_and_never_shows_its_password(postgres):
    name = postgres.new_database()
    url = f"postgresql://aenv:secret@127.0.0.1:1,127.0.0.1:{postgres.port}/{name}"
    with contextlib.closing(SharedDatabase(url)) as database:
        await database.open()
        assert await database.run(lambda db: db.execute(select(schema.nodes)).all()) == []
        assert "secret" not in str(database)


@pytest.mark.root
@pytest.mark.parametrize("place", ["127.0.0.1/a", "/a?host=/run/postgresql", "localhost:1,b:2/a"])
def test_a_node_never_advertises_loopback_because_its_database_is_reached_there(place):
    def own_host():
        return agent._own_host("0.0.0.0", f"postgresql://{place}")

    with contextlib.closing(NetworkNamespace.create()) as namespace, namespace.entered():
        with pytest.raises(ConfigError, match="advertise_url"):
            own_host()
        links.add_pair("own", "other", namespace.fd)
        links.bring_up("own", "10.0.0.1", "10.0.0.0")
        links.add_default_route("10.0.0.0")
        assert own_host() == "10.0.0.1"


@pytest.mark.root
@pytest.mark.parametrize(("accelerator", "may_join"), [("auto", False), ("tcg", True)])
def test_a_node_without_kvm_joins_a_cluster_only_if_asked_to(
    accelerator, may_join, monkeypatch, tmp_path
):
    monkeypatch.setattr(probes, "cpu_can_virtualize", lambda: False)
    variables = {"AENV_DATABASE_URL": "postgresql://db/a", "AENV_API_KEY": "k"}
    variables |= {"AENV_QEMU_ACCELERATOR": accelerator, "AENV_HOME_PATH": str(tmp_path)}
    found = find_vmms(load_settings(environ=variables))
    assert bool(found.candidates) == may_join
    assert ("AENV_QEMU_ACCELERATOR=tcg" in str(found.problems)) != may_join
