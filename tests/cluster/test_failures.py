"""Each part of a cluster fails in turn, while clients work."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.guest import output
from harness.waiting import eventually

from agentenv import sdk

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]
LEASE = 15


class Client:
    """It counts in a sandbox, and now and then publishes a snapshot of that, or a pause."""

    def __init__(self, gateway):
        self.gateway, self.steps, self.sandbox, self.count = gateway, 0, None, 0
        self.published, self.lost = {}, []

    def _step(self):
        if not self.sandbox:
            self.sandbox, self.count = self.gateway.create(), 0
        # A step whose answer was lost may have counted, but none can be undone.
        count = int(output(self.sandbox.connect(), "echo >>count; wc -l <count"))
        assert count > self.count
        self.count = count
        if self.steps % 3 == 0:
            snapshot = self.sandbox.create_snapshot().snapshot_id
            self.gateway.published(f"/snapshots/{snapshot}")
            self.published[snapshot] = count
        self.sandbox.pause()
        self.steps += 1

    def run(self, is_over):
        while not is_over.wait(0.5):
            try:
                self._step()
            except AssertionError as error:
                # The harness's own checks of an answer.
                if "message" not in str(error):
                    raise
            except Exception:
                self._look_for_its_end()

    def _look_for_its_end(self):
        try:
            ended = self.sandbox and sdk.ending(self.sandbox)
        except Exception:
            return
        if ended:
            self.lost.append((ended.reason, ended.fault))
            self.sandbox = None


def test_no_sandbox_runs_twice_and_nothing_published_is_lost(new_cluster):
    settings = {"AENV_CLUSTER_MAX_SANDBOXES": 2, "AENV_POOL_HIGH_WATERMARK": 0}
    with (
        new_cluster(3, 2, AENV_CLUSTER_LEASE_SECS=LEASE, **settings) as cluster,
        cluster.watched_for_doubles(),
        ThreadPoolExecutor(2) as threads,
    ):
        gateway, is_over = cluster.gateways[0], threading.Event()
        clients = list(map(Client, cluster.gateways))
        working = [threads.submit(each.run, is_over) for each in clients]

        def all_go_on():
            goals = [each.steps + 2 for each in clients]
            eventually(
                lambda: (
                    any(each.done() for each in working)
                    or all(each.steps >= goal for each, goal in zip(clients, goals, strict=True))
                ),
                400,
            )

        try:
            all_go_on()
            steady = gateway.create()
            command = steady.commands.run(
                "read word; echo $word", background=True, stdin=True, timeout=0
            )
            cluster.gateways[1].restart(signal.SIGKILL)
            all_go_on()
            # For so long that every node stops its guests.
            cluster.postgres.kill()
            eventually(lambda: not cluster.nodes_running(steady))
            time.sleep(LEASE / 3)
            cluster.postgres.start()
            steady.commands.send_stdin(command.pid, "alive\n")
            assert command.wait().stdout == "alive\n"
            all_go_on()
            assert [each.lost for each in clients] == [[], []]

            with cluster.cut_off(cluster.node_of(steady)):
                assert eventually(lambda: sdk.ending(steady)).reason == "node_lost"
                assert not cluster.nodes_running(steady)
                all_go_on()
            eventually(lambda: gateway.listed("/nodes", "status") == ["ready"] * 3)
            victim = gateway.create()
            cluster.nodes.remove(node := cluster.node_of(victim))
            node.vanish()
            assert eventually(lambda: sdk.ending(victim)).fault == "platform"
            all_go_on()
        finally:
            is_over.set()
        for client, work in zip(clients, working, strict=True):
            work.result()
            assert set(client.lost) <= {("node_lost", "platform")}
            assert len(client.published) >= 3
            for snapshot, count in client.published.items():
                with gateway.create(snapshot) as sandbox:
                    assert int(output(sandbox, "wc -l <count")) == count
