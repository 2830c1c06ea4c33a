"""Who may have a paused sandbox, on nodes with fake VMs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from fakes import failing
from harness.guest import output
from harness.waiting import eventually

from agentenv.errors import RepositoryUnreachable


def resume(node, sandbox_id):
    path = f"/sandboxes/{sandbox_id}/connect"
    return node.request("POST", path, json={"timeout": 900}).status_code


def count_and_publish(node, sandbox_id):
    """Return how often this has been called for the sandbox, by the guest's own count."""
    sandbox = node.connect(sandbox_id)
    count = len(output(sandbox, "echo x >>/dev/shm/count; cat /dev/shm/count").split())
    sandbox.pause()
    node.published(f"/sandboxes/{sandbox_id}")
    return count


@pytest.mark.parametrize("has_outsider", [False, True])
def test_of_nodes_that_resume_a_sandbox_at_once_one_gets_its_latest_state(
    fake_cluster, own_fake, has_outsider
):
    nodes = [fake_cluster.add_node() for _ in range(2)]
    if has_outsider:
        # It shares the repository and not the database, as a node does before it joins.
        nodes.append(own_fake(AENV_SNAPSHOT_STORE=fake_cluster.repository.parent))
    winner = nodes[0]
    sandbox_id = winner.create().sandbox_id
    for count in range(1, 5):
        assert count_and_publish(winner, sandbox_id) == count
        with ThreadPoolExecutor() as threads:
            statuses = list(threads.map(resume, nodes, [sandbox_id] * len(nodes)))
        assert statuses.count(201) == 1
        assert set(statuses) <= {201, 404, 421}
        winner = nodes[statuses.index(201)]


def test_a_node_that_the_database_refuses_changes_nothing(fake_cluster):
    owner, other = fake_cluster.add_node(), fake_cluster.add_node()
    sandbox_id = owner.create().sandbox_id
    count_and_publish(owner, sandbox_id)
    # As in the moment between its commit in the repository and its node's next flush.
    fake_cluster.query("update placements set is_published = false")
    history = list((fake_cluster.repository / "sandboxes" / sandbox_id).iterdir())
    assert resume(other, sandbox_id) == 421
    assert other.request("DELETE", f"/sandboxes/{sandbox_id}").status_code == 421
    assert list((fake_cluster.repository / "sandboxes" / sandbox_id).iterdir()) == history
    assert count_and_publish(owner, sandbox_id) == 2


@pytest.mark.parametrize("suffix", ["", ".done"])
def test_a_sandbox_is_free_again_if_its_taker_loses_the_repository(fake_cluster, suffix):
    first, second = fake_cluster.add_node(), fake_cluster.add_node()
    sandbox_id = first.create().sandbox_id
    count_and_publish(first, sandbox_id)
    away = RepositoryUnreachable("injected")
    with (
        failing(f"repository.write.sandboxes{suffix}", away),
        failing("repository.delete.sandboxes", away, times=None),
    ):
        assert resume(second, sandbox_id) == 502
    eventually(lambda: resume(first, sandbox_id) == 201, 10)
    assert count_and_publish(first, sandbox_id) == 2


def test_of_a_lost_nodes_sandboxes_only_the_published_state_lives_on(fake_cluster):
    doomed = fake_cluster.add_node(AENV_SNAPSHOT_PUBLISH_DELAY_SECS=900)
    survivor = fake_cluster.add_node(AENV_CLUSTER_LEASE_SECS=3)
    kept, running, paused_again = (doomed.create().sandbox_id for _ in range(3))
    for sandbox_id in (kept, running, paused_again):
        count_and_publish(doomed, sandbox_id)
    doomed.connect(running)
    doomed.connect(paused_again).pause()
    doomed_id = doomed.node()["id"]
    doomed.vanish()
    fake_cluster.query("update nodes set lease_until = 0 where id like ?", f"{doomed_id}%")
    eventually(lambda: fake_cluster.query("select id from placements") == [(kept,)])
    gateway = fake_cluster.add_gateway()
    for sandbox_id in (running, paused_again):
        ending = gateway.request("GET", f"/sandboxes/{sandbox_id}/ending").json()
        assert (ending["reason"], resume(survivor, sandbox_id)) == ("node_lost", 404)
    assert eventually(lambda: resume(gateway, kept) == 201)
    assert count_and_publish(gateway, kept) == 2
