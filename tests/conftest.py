"""The fixtures that all tests share. docs/testing.md describes them."""

# ruff: noqa: E402
import pytest

pytest.register_assert_rewrite("fakes", "harness")

from harness.isolation import isolate_network

isolate_network()

import collections
import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from harness.buckets import Faults, Minio
from harness.cluster import Fronted, Postgres
from harness.images import Layout, busybox_layer, make_odd_layers
from harness.registries import Front, Registry
from harness.server import Server, copy_home
from harness.world import World
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Those that need root, or programs that `scripts/test --quick` does not install.
_ROOT_FIXTURES = {
    *("prepared_home", "shared_server", "own_server", "world"),
    *("postgres", "minio", "registry", "odd_layers", "browser"),
}
# For what all workers of a run share.
_RUN_DIRECTORY = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--through-a-gateway", action="store_true", help="for the shared server")


def pytest_configure(config):
    config.addinivalue_line("markers", "root: needs root or system packages; not in `--quick`")
    config.addinivalue_line("markers", "system: the lab and the crash tests, which `.ci/run` adds")
    if hasattr(config, "workerinput"):
        config.stash[_RUN_DIRECTORY] = Path(config.workerinput["run_directory"])
    else:
        config.stash[_RUN_DIRECTORY] = Path(tempfile.mkdtemp(prefix="aenv-run-"))
        config.add_cleanup(lambda: shutil.rmtree(config.stash[_RUN_DIRECTORY]))
    for name in list(os.environ):
        if name.startswith(("E2B_", "AWS_")) or name.lower().endswith("_proxy"):
            del os.environ[name]


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["run_directory"] = str(node.config.stash[_RUN_DIRECTORY])


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not _ROOT_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.root)
    yield
    # Workers take a file at a time. With the shortest files last, they end together.
    costs = collections.Counter()
    for item in items:
        costs[item.path] += _estimate_seconds(item)
    items.sort(key=lambda item: (-costs[item.path], item.path))


def _estimate_seconds(item):
    if item.path.name == "test_lab.py":
        return 1000
    if item.get_closest_marker("skipif") and item.get_closest_marker("skipif").args[0] is True:
        return 0
    if item.get_closest_marker("root"):
        return 15 if {"own_server", "postgres"} & set(item.fixturenames) else 5
    return 1 if "own_fake" in item.fixturenames else 0.3


@pytest.fixture(scope="session")
def scratch():
    """Unlike pytest's own directories, it goes at the end of the run."""
    with tempfile.TemporaryDirectory(prefix="aenv-test-") as directory:
        yield Path(directory)


@pytest.fixture
def tmp_path(scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        yield Path(directory)


@pytest.fixture(scope="session")
def prepared_home(pytestconfig):
    """A stopped home that has `base`. The first worker to need it builds it for the whole run."""
    directory = pytestconfig.stash[_RUN_DIRECTORY]
    home, ready = directory / "prepared", directory / "ready"
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ready.exists():
            Server(home).start().close()
            ready.touch()
    return home


@pytest.fixture(scope="session")
def postgres():
    with Postgres.running() as running:
        yield running


@pytest.fixture(scope="session")
def shared_server(scratch, prepared_home, request):
    server = Server(home := copy_home(prepared_home, scratch / "shared"))
    if request.config.getoption("--through-a-gateway"):
        postgres, key = request.getfixturevalue("postgres"), f"e2b_{'0' * 40}"
        url, store = postgres.url(postgres.new_database()), home / "snapshot-store"
        server = Fronted(home, AENV_DATABASE_URL=url, AENV_API_KEY=key, AENV_SNAPSHOT_STORE=store)
    yield server.start()
    server.close()


def _close_all(servers):
    with contextlib.ExitStack() as stack:
        for server in reversed(servers):
            print(server.log.read_text())
            stack.callback(server.close)


@pytest.fixture
def server(shared_server):
    """A real server. Each test finds it empty, and is checked to leave nothing behind."""
    with shared_server.lent():
        yield shared_server


@pytest.fixture
def sandbox(server):
    return server.create()


@pytest.fixture
def own_server(tmp_path, request):
    """Starts servers that a test may configure, stop and break."""
    servers = []

    def start(home=None, **variables):
        if home is None:
            prepared = request.getfixturevalue("prepared_home")
            home = copy_home(prepared, tmp_path / f"home-{len(servers)}")
        servers.append(Server(home, **variables))
        return servers[-1].start()

    yield start
    _close_all(servers)


# The fakes import the whole server, which takes long in the lab, so each fixture imports them late.
@pytest.fixture
async def host(tmp_path):
    """A fake host, for nodes in the test's own event loop."""
    from fakes import FakeHost

    fake_host = FakeHost(tmp_path / "home")
    yield fake_host
    await fake_host.close()


@pytest.fixture(scope="session")
def shared_fake(scratch):
    from fakes import FakeServer

    with contextlib.closing(FakeServer(scratch / "fake")) as server:
        yield server.start()


@pytest.fixture
def fake(shared_fake):
    """A server with fake VMs. Each test finds it empty, and is checked to leave nothing behind."""
    with shared_fake.lent():
        yield shared_fake


@pytest.fixture
def fake_sandbox(fake):
    return fake.create()


@pytest.fixture
def own_fake(tmp_path):
    """Starts servers with fake VMs that a test may configure, stop and break."""
    from fakes import FakeServer

    servers = []

    def start(home=None, **variables):
        server = FakeServer(home or tmp_path / f"fake-{len(servers)}", **variables)
        servers.append(server)
        return server.start()

    yield start
    _close_all(servers)


@pytest.fixture(scope="session")
def registry(scratch):
    with Registry.running(scratch / "registry") as running:
        yield running


@pytest.fixture(scope="session")
def busybox(scratch, registry):
    """An image's name. It has neither bash nor any account."""
    return registry.push(Layout(scratch / "busybox").add(busybox_layer()), "busybox:1")


@pytest.fixture
def front(registry):
    with Front.running(registry) as running:
        yield running


@pytest.fixture(scope="session")
def odd_layers(scratch):
    return make_odd_layers(scratch / "odd")


@pytest.fixture(scope="module")
def world(scratch):
    with World.running(scratch) as running:
        yield running


@pytest.fixture(scope="session")
def minio(scratch):
    with Minio.running(scratch / "minio") as running:
        yield running


@pytest.fixture
def faults(minio):
    with Faults.running(minio) as running:
        yield running


@pytest.fixture
def s3_node(faults, own_server):
    """Starts nodes that share a bucket, behind `faults`."""
    yield lambda **variables: own_server(**faults.variables | variables)
    faults.heal()
