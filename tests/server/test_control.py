"""The control plane, through the SDK."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException, SandboxQuery, SandboxState
from harness.guest import output
from harness.waiting import eventually


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def pages(paginator):
    while paginator.has_next:
        yield paginator.next_items()


def test_a_sandbox_is_an_ordinary_linux_of_the_default_size(server):
    sandbox = server.create(metadata={"run": "1"})
    info = sandbox.get_info()
    assert (info.name, info.state, info.metadata) == ("base", SandboxState.RUNNING, {"run": "1"})
    assert (info.cpu_count, info.memory_mb) == (2, 1024)
    assert output(sandbox, "nproc; lsblk -bndo SIZE /dev/vda").split() == ["2", str(16 << 30)]
    kinds = output(sandbox, "stat -fc %T /dev/shm /dev/pts /sys/fs/cgroup").split()
    assert kinds == ["tmpfs", "devpts", "cgroup2fs"]
    assert output(sandbox, "getent ahostsv4 localhost $(hostname) | cut -c-4 | uniq") == "127."
    assert output(sandbox, "hostname") == "sandbox"
    programs = "bash python python3 pip git curl sudo tar gzip ps ip"
    assert output(sandbox, f"basename -a $(command -v {programs}) | xargs") == programs


def test_a_create_restores_and_does_not_boot(server):
    boots = {output(server.create(), "sudo dmesg | head -200") for _ in range(2)}
    assert len(boots) == 1


def test_a_guest_reaches_neither_the_server_nor_its_own_envd(server, sandbox):
    port = server.url.rpartition(":")[2]
    for address in (f"10.254.1.1:{port}", f"127.0.0.1:{port}", "127.0.0.1:49983"):
        assert output(sandbox, f"curl -sm 20 {address}/health; echo $?") == "7"


def test_another_size_can_be_asked_for(server):
    body = {"templateID": "base", "cpuCount": 1, "memoryMB": 256}
    created = server.request("POST", "/v2/sandboxes", json=body).json()
    sandbox = Sandbox.connect(created["sandboxID"], **server.options)
    cpus, kib = output(sandbox, "nproc; awk '/MemTotal/ {print $2}' /proc/meminfo").split()
    assert int(cpus) == 1
    assert 190 << 10 < int(kib) < 256 << 10


def test_lists_are_paged_newest_first_and_filtered(fake):
    odd = "a&b=c %25+€"
    ids = [fake.create(metadata={odd: odd, "n": str(n % 2)}).sandbox_id for n in range(5)]
    Sandbox.pause(ids[0], **fake.options)

    def listed(limit=None, **query):
        paginator = Sandbox.list(SandboxQuery(**query), limit=limit, **fake.options)
        return [[ids.index(each.sandbox_id) for each in page] for page in pages(paginator)]

    assert listed(limit=2) == [[4, 3], [2, 1], [0]]
    assert listed(metadata={odd: odd, "n": "1"}) == [[3, 1]]
    assert listed(metadata={"n": "2"}) == [[]]
    assert listed(state=[SandboxState.PAUSED]) == [[0]]
    assert listed(state=[SandboxState.RUNNING], metadata={"n": "0"}) == [[4, 2]]


def test_a_killed_sandbox_is_gone_and_says_why(server, sandbox):
    handle = sandbox.commands.run("sleep 100", background=True)
    assert sandbox.is_running()
    assert (sandbox.kill(), sandbox.kill(), sandbox.is_running()) == (True, False, False)
    for call in (
        handle.wait,
        lambda: sandbox.commands.run("true"),
        lambda: sandbox.files.read("f"),
    ):
        with pytest.raises(SandboxException, match="it was killed"):
            call()
    with pytest.raises(SandboxNotFoundException):
        sandbox.connect()


def test_a_timeout_can_be_set_either_way_and_connect_only_lengthens_it(fake_sandbox):
    fake_sandbox.set_timeout(5000)
    fake_sandbox.connect(timeout=100)
    assert 4900 < seconds_left(fake_sandbox) <= 5000
    fake_sandbox.set_timeout(200)
    assert 100 < seconds_left(fake_sandbox) <= 200
    fake_sandbox.connect(timeout=1000)
    assert 900 < seconds_left(fake_sandbox) <= 1000


def test_a_sandbox_is_killed_at_its_timeout(server):
    sandbox = server.create(timeout=1)
    eventually(lambda: not server.sandbox_ids())
    with pytest.raises(SandboxException, match="reached its timeout"):
        sandbox.commands.run("true")


def test_a_sandbox_can_be_paused_at_its_timeout(server):
    sandbox = server.create(lifecycle={"on_timeout": "pause"})
    sandbox.files.write("kept", "yes")
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert sandbox.connect().files.read("kept") == "yes"


def test_snapshots_are_named_listed_and_deleted(fake, fake_sandbox):
    fake_sandbox.files.write("n", "1")
    unnamed = fake_sandbox.create_snapshot()
    first = fake_sandbox.create_snapshot(name="team/task:v1")
    assert first.names == ["team/task:v1"]
    fake_sandbox.files.write("n", "2")
    second = fake_sandbox.create_snapshot(name="team/task:v1")
    found = [
        [each.snapshot_id for each in page] for page in pages(fake_sandbox.list_snapshots(limit=1))
    ]
    assert found == [[each.snapshot_id] for each in (second, first, unnamed)]

    fake_sandbox.kill()
    child = fake.create("team/task:v1")
    assert Sandbox.delete_snapshot("team/task:v1", **fake.options) is True
    assert Sandbox.delete_snapshot("team/task:v1", **fake.options) is False
    assert child.files.read("n") == "2"
    assert fake.create(unnamed.snapshot_id).files.read("n") == "1"


def test_a_create_that_is_retried_with_its_key_makes_one_sandbox(fake):
    def create(body):
        headers = {"X-API-Key": fake.key, "Idempotency-Key": "once"}
        return fake.request("POST", "/v2/sandboxes", headers, json=body)

    with ThreadPoolExecutor(4) as pool:
        ids = {response.json()["sandboxID"] for response in pool.map(create, [{}] * 4)}
    assert create({"metadata": {"other": "sandbox"}}).status_code == 409
    assert fake.sandbox_ids() == list(ids)


@pytest.mark.parametrize("count", [20, pytest.param(150, marks=pytest.mark.slow)])
def test_a_burst_of_creates_lists_exactly_its_successes(server, count):
    with ThreadPoolExecutor(count) as pool:
        created = list(pool.map(lambda _: server.create(request_timeout=300), range(count)))
    listed = [each.sandbox_id for page in pages(Sandbox.list(**server.options)) for each in page]
    assert sorted(listed) == sorted(each.sandbox_id for each in created)
    assert all(each.files.exists("/etc") for each in created)
