import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("fakes", "harness")

from fakes import FakeHost, FakeServer  # noqa: E402
from harness.buckets import Faults, Minio  # noqa: E402
from harness.cluster import Fronted, Postgres  # noqa: E402
from harness.images import Layout, busybox_layer, make_odd_layers  # noqa: E402
from harness.isolation import isolate_network  # noqa: E402
from harness.registries import Front, Registry  # noqa: E402
from harness.server import Server, copy_home  # noqa: E402
from harness.world import World  # noqa: E402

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
    *("postgres", "minio", "registry", "odd_layers"),
}


def pytest_addoption(parser):
    parser.addoption("--through-a-gateway", action="store_true", help="for the shared server")


def pytest_configure(config):
    config.addinivalue_line("markers", "root: needs root or system packages; not in `--quick`")
    config.addinivalue_line("markers", "system: the lab and the crash tests, which `.ci/run` adds")
    isolate_network()
    for name in list(os.environ):
        if name.startswith(("E2B_", "AWS_")) or name.lower().endswith("_proxy"):
            del os.environ[name]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not _ROOT_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.root)
    # The longest test goes first, or one worker would be left alone with it at the end.
    items.sort(key=lambda item: item.path.name != "test_lab.py")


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
def prepared_home(scratch):
    """A stopped home that has the base template."""
    server = Server(scratch / "prepared").start()
    server.close()
    return server.home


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


def _lend(shared):
    seen = len(shared.log.read_text())
    yield shared
    news = shared.log.read_text()[seen:]
    print(news)
    shared.clear()
    assert "Traceback" not in news


@pytest.fixture
def server(shared_server):
    """A real server. Each test finds it empty, and is checked to leave nothing behind."""
    yield from _lend(shared_server)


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
    for each in servers:
        print(each.log.read_text())
        each.close()


@pytest.fixture
async def host(tmp_path):
    """A fake host, for nodes in the test's own event loop."""
    fake_host = FakeHost(tmp_path / "home")
    yield fake_host
    await fake_host.close()


@pytest.fixture(scope="session")
def shared_fake(scratch):
    with contextlib.closing(FakeServer(scratch / "fake")) as server:
        yield server.start()


@pytest.fixture
def fake(shared_fake):
    """A server with fake VMs. Each test finds it empty, and is checked to leave nothing behind."""
    yield from _lend(shared_fake)


@pytest.fixture
def fake_sandbox(fake):
    return fake.create()


@pytest.fixture
def own_fake(tmp_path):
    """Starts servers with fake VMs that a test may configure, stop and break."""
    servers = []

    def start(home=None, **variables):
        server = FakeServer(home or tmp_path / f"fake-{len(servers)}", **variables)
        servers.append(server)
        return server.start()

    yield start
    with contextlib.ExitStack() as stack:
        for server in reversed(servers):
            print(server.log.read_text())
            stack.callback(server.close)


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
