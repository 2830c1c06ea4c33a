import contextlib

import pytest
from harness.buckets import Faults
from harness.cluster import Cluster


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
