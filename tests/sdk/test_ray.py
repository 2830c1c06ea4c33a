"""A real Ray, on this machine."""

import subprocess
import sys
import tempfile
import textwrap

import pytest
from harness.deploying import RAY
from harness.fetch import ROOT
from harness.server import Server, clean_environment, copy_home
from harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

EXAMPLE = ROOT / "examples/ray_rollouts.py"
TWO_WORKERS = """
    import ray, ray.cluster_utils
    machines = ray.cluster_utils.Cluster()
    machines.add_node(num_cpus=1, include_dashboard=False)
    machines.add_node(num_cpus=1, resources={"sandboxes": 1})
    ray.init(machines.address)
"""


@pytest.fixture
def homes(prepared_home, tmp_path):
    """Servers that the test never starts itself, by which to see what Ray's have left."""
    servers = [Server(copy_home(prepared_home, tmp_path / f"home-{n}")) for n in range(2)]
    yield servers
    eventually(lambda: not any(each.helpers() for each in servers), 120)


@pytest.fixture
def drive(homes, tmp_path):
    def drive(*pieces, **variables):
        variables |= homes[0].variables | {"AENV_HOME_PATH": tmp_path / "home-{worker}"}
        # The paths of Ray's sockets must be short.
        with tempfile.TemporaryDirectory() as short:
            variables |= {"PYTHONPATH": RAY, "RAY_TMPDIR": short, "TMPDIR": tmp_path}
            done = subprocess.run(
                [sys.executable, "-c", "".join(map(textwrap.dedent, pieces))],
                env=clean_environment(**variables, RAY_USAGE_STATS_ENABLED=0),
                stdout=subprocess.PIPE,
                text=True,
                check=True,
            )
        return done.stdout

    return drive


RUN_EXAMPLE = f"import runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')\n"


def rewards_in(printed):
    return [line[:4] for line in printed.splitlines() if line[:1].isdigit()]


def test_the_example_scores_each_attempt_and_leaves_no_process(drive, homes):
    assert rewards_in(drive(RUN_EXAMPLE)) == ["0.00", "0.00", "1.00", "0.00"]
    assert not homes[0].helpers()


def test_two_workers_share_a_gateway(drive, tmp_path):
    shared = {
        "AENV_QEMU_ACCELERATOR": "tcg",
        "AENV_DATABASE_URL": f"sqlite:///{tmp_path}/cluster.db",
        "AENV_SNAPSHOT_STORE": tmp_path / "store",
    }
    count = """
        import httpx
        from agentenv.sdk.ray import start
        with start() as cluster:
            url, key = cluster.options["api_url"], cluster.options["api_key"]
            print("nodes:", len(httpx.get(f"{url}/nodes", headers={"X-API-Key": key}).json()))
    """
    printed = drive(TWO_WORKERS, count, RUN_EXAMPLE, **shared)
    assert "nodes: 2" in printed
    assert rewards_in(printed) == ["0.00", "0.00", "1.00", "0.00"]


def test_mistakes_are_named_and_a_job_that_just_ends_has_its_sandboxes_paused(drive, homes):
    code = """
        from e2b import Sandbox
        from agentenv.errors import AenvError
        from agentenv.sdk.ray import start
        for settings, resource in [
            ({}, "CPU"),
            ({"AENV_DATABASE_URL": "sqlite:////nowhere"}, "CPU"),
            ({}, "TPU"),
            ({"workers": 1}, "sandboxes"),
            ({"AENV_MACHINE_VCPU_COUNT": "many"}, "sandboxes"),
        ]:
            try:
                start(settings, resource=resource)
            except AenvError as error:
                print(error)
        cluster = start(resource="sandboxes")
        Sandbox.create(timeout=900, **cluster.options)
    """
    printed = drive(TWO_WORKERS, code)
    for cause in (
        "2 workers need a database",
        "2 workers need a repository",
        "no Ray worker has the resource 'TPU'",
        "'workers' is not one of",
        "did not start: aenv: AENV_MACHINE_VCPU_COUNT",
    ):
        assert cause in printed
    eventually(lambda: not homes[0].helpers(), 120)
    assert homes[0].query("select state from sandboxes") == [("paused",)]
