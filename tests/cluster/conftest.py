import contextlib

import pytest
from harness.buckets import Faults
from harness.cluster import Cluster
from harness.fake_cluster import FakeCluster


@pytest.fixture(scope="module")
def new_cluster(scratch, prepared_home, postgres, minio):
    @contextlib.contextmanager
    def running(nodes, gateways, **variables):
        directory = scratch / f"cluster-{id(variables)}"
        with Faults.running(minio) as bucket:
            cluster = Cluster(directory, prepared_home, postgres, bucket.variables | variables)
            with contextlib.closing(cluster):
                cluster.add(nodes, gateways)
                yield cluster

    return running


@pytest.fixture
def fake_cluster(tmp_path):
    """An empty cluster on SQLite, to which a test adds nodes with fake VMs."""
    with contextlib.closing(FakeCluster(tmp_path)) as cluster:
        yield cluster
