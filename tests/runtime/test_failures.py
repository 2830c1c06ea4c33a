"""An operation that fails halfway happens whole or not at all, and its client is told which."""

import asyncio
import errno
import signal

import pytest
from e2b import Sandbox, SandboxException, Volume
from fakes import failing
from harness.extension import Extension
from harness.guest import fork
from harness.waiting import eventually

from agentenv import sdk
from agentenv.background import Cleanup
from agentenv.errors import HostError, RepositoryUnreachable, StorageError, StorageFull, VmmError


def full_catalog():
    return failing("catalog.commit", StorageFull("the disk is full"), times=None)


def post(server, sandbox, action, **body):
    return server.request("POST", f"/sandboxes/{sandbox.sandbox_id}/{action}", json=body)


@pytest.fixture
def extension():
    with Extension.running() as running:
        yield running


@pytest.mark.parametrize("reason", ["expired", "killed", "vmm_crash"])
def test_a_sandbox_that_ends_on_a_full_disk_never_comes_back(fake, fake_sandbox, reason):
    fake_sandbox.files.write("f", "work")
    vm = fake.vm_of(fake_sandbox)
    if reason == "expired":
        fake_sandbox.set_timeout(1)
    with full_catalog():
        if reason == "killed":
            assert fake.request("DELETE", f"/sandboxes/{fake_sandbox.sandbox_id}").is_success
        elif reason != "expired":
            vm.crash()
        assert eventually(lambda: sdk.ending(fake_sandbox), 20).reason == reason
        refusal = post(fake, fake_sandbox, "connect", timeout=60)
        assert (refusal.status_code, f"reason: {reason}" in refusal.text) == (404, True)
        with pytest.raises(SandboxException, match=f"reason: {reason}"):
            fake_sandbox.commands.run("true")
    assert post(fake, fake_sandbox, "connect", timeout=60).status_code == 404
    eventually(lambda: not fake.sandbox_ids())
    assert fake.listed(f"/endings?idPrefix={fake_sandbox.sandbox_id}", "reason") == [reason]


def test_an_end_that_was_never_recorded_is_a_loss_after_a_restart(own_fake):
    server = own_fake()
    sandbox = server.create()
    with full_catalog():
        server.request("DELETE", f"/sandboxes/{sandbox.sandbox_id}")
        server.stop(signal.SIGKILL)
    server.start()
    assert sdk.ending(sandbox).reason == "node_lost"


@pytest.mark.parametrize("state", ["paused", "hibernated"])
def test_a_kill_that_a_full_disk_refuses_leaves_a_sandbox_without_a_vmm_whole(
    fake, fake_sandbox, state
):
    fake_sandbox.files.write("f", "work")
    if state == "paused":
        fake_sandbox.pause()
    else:
        fake.hibernate(fake_sandbox)
    with full_catalog():
        assert fake.request("DELETE", f"/sandboxes/{fake_sandbox.sandbox_id}").status_code == 507
    assert fake_sandbox.connect().files.read("f") == "work"


def with_volume_and_a_snapshot_that_has_a_file_there(server):
    plain = server.create()
    plain.files.write("/data", "a file", user="root")
    snapshot_id = plain.create_snapshot().snapshot_id
    volume = Volume.create("v", api_url=server.url, api_key=server.key)
    return server.create(volume_mounts={"/data": volume}), snapshot_id


@pytest.mark.parametrize("state", ["running", "paused"])
def test_a_rewind_that_cannot_mount_a_volume_leaves_the_sandbox_as_it_was(fake, state):
    sandbox, snapshot_id = with_volume_and_a_snapshot_that_has_a_file_there(fake)
    sandbox.files.write("f", "work")
    if state == "paused":
        sandbox.pause()
    with pytest.raises(SandboxException, match="volume v"):
        sdk.rewind(sandbox, snapshot_id)
    assert fake.info(sandbox)["state"] == state
    assert sandbox.connect().files.read("f") == "work"


def test_a_boot_that_cannot_mount_a_volume_leaves_the_sandbox_paused_with_its_memory(fake):
    sandbox, _ = with_volume_and_a_snapshot_that_has_a_file_there(fake)
    sandbox.files.remove("/data", user="root")
    sandbox.files.write("/data", "a file", user="root")
    sandbox.commands.run("sync; echo memory >/dev/shm/f")
    sandbox.pause()
    for _ in range(2):
        assert "volume v" in post(fake, sandbox, "connect", timeout=60, memory=False).text
        assert fake.info(sandbox)["state"] == "paused"
    assert sandbox.connect().files.read("/dev/shm/f") == "memory\n"


def test_a_create_that_cannot_mount_a_volume_is_its_clients_fault(fake):
    _, snapshot_id = with_volume_and_a_snapshot_that_has_a_file_there(fake)
    before = fake.sandbox_ids()
    with pytest.raises(SandboxException, match="volume v"):
        fake.create(snapshot_id, volume_mounts={"/data": "v"})
    assert fake.sandbox_ids() == before
    latest = fake.request("GET", "/endings").json()[0]
    assert (latest["reason"], latest["fault"]) == ("start_failure", "workload")


@pytest.mark.parametrize("step", ["layer.remove", "blockd.remove", "vmm.kill"])
@pytest.mark.parametrize("memory", [True, False])
def test_a_pause_stands_if_clearing_up_after_it_fails(fake, fake_sandbox, step, memory):
    fake_sandbox.files.write("f", "work")
    with failing(step, HostError("it is stuck"), times=2):
        assert post(fake, fake_sandbox, "pause", memory=memory).status_code == 204
    assert fake.info(fake_sandbox)["state"] == "paused"
    assert fake_sandbox.connect().files.read("f") == "work"


def test_a_pause_whose_writes_the_hosts_disk_has_dropped_is_reported_lost(fake, fake_sandbox):
    fake_sandbox.commands.run("echo work >f; sync")
    with failing("layer.sync", StorageError("Input/output error"), times=None) as failed:
        assert "lost" in post(fake, fake_sandbox, "pause", memory=False).text
        assert (bool(failed), fake.info(fake_sandbox)["durability"]) == (True, "lost")
    assert "fault: platform" in post(fake, fake_sandbox, "connect", timeout=60).text
    assert sdk.ending(fake_sandbox).reason == "storage_failure"


@pytest.mark.parametrize("step", ["vmm.changed_memory", "layer.pack", "vmm.kill"])
def test_a_pause_becomes_durable_although_a_step_in_the_background_fails(own_fake, step):
    # A VMM that is kept is not killed.
    fake = own_fake(AENV_POOL_HIGH_WATERMARK=0 if step == "vmm.kill" else 2)
    fake_sandbox = fake.create()
    fake_sandbox.files.write("/dev/shm/f", "memory")
    with failing(step, VmmError("injected")) as failed:
        fake_sandbox.pause()
        eventually(lambda: failed and fake.info(fake_sandbox)["durability"] == "durable")
    assert fake_sandbox.connect().files.read("/dev/shm/f") == "memory"


def test_a_snapshot_whose_vmm_cannot_go_on_gives_its_sandbox_another(fake, fake_sandbox):
    fake_sandbox.files.write("f", "work")
    vm = fake.vm_of(fake_sandbox)
    with failing("vmm.resume", VmmError("injected")) as failed:
        snapshot_id = fake_sandbox.create_snapshot().snapshot_id
    assert failed
    assert fake_sandbox.files.read("f") == fake.create(snapshot_id).files.read("f") == "work"
    assert fake.vm_of(fake_sandbox) is not vm


def test_a_resume_whose_vmm_does_not_run_leaves_the_sandbox_paused(fake, fake_sandbox):
    fake_sandbox.files.write("f", "work")
    fake_sandbox.pause()
    before = fake.info(fake_sandbox)["endAt"]
    with failing("vmm.resume", VmmError("injected")):
        assert "injected" in post(fake, fake_sandbox, "connect", timeout=60).text
    assert [fake.info(fake_sandbox)[key] for key in ("state", "endAt")] == ["paused", before]
    assert fake_sandbox.connect().files.read("f") == "work"


def test_a_guest_that_a_failed_checkpoint_could_not_resume_runs_again(fake, fake_sandbox):
    with failing(lambda step: step in ("vmm.save_state", "vmm.resume"), VmmError("no"), times=2):
        assert post(fake, fake_sandbox, "pause").status_code == 500
    assert fake_sandbox.commands.run("echo ok").stdout == "ok\n"


def test_forks_that_a_quota_refuses_are_stopped_for_the_extension(own_fake, extension):
    server = own_fake(AENV_CUSTOM_EXTENSION_URL=extension.url)
    made = server.request(
        "POST", "/api-keys", json={"name": "team", "quotas": {"runningSandboxes": 4}}
    )
    parent = Sandbox.create(**server.options | {"api_key": made.json()["key"]})
    children = post(server, parent, "fork", count=16).json()
    assert sum("sandbox" in child for child in children) == 3
    assert len(extension.unstopped()) == 4
    server.clear()
    assert extension.unstopped() == {}


def test_the_extension_hears_of_a_new_network_after_a_restart_as_a_new_run(own_fake, extension):
    server = own_fake(AENV_CUSTOM_EXTENSION_URL=extension.url)
    asleep, lost = server.create(), server.create()
    server.hibernate(asleep)
    vm = server.vm_of(lost)
    server.stop(signal.SIGKILL)
    vm.crash()
    server.start()
    asleep.commands.run("true")
    eventually(lambda: list(extension.unstopped().values()) == [1], 20)
    asleep.kill()
    assert extension.unstopped() == {}


def test_a_sandbox_that_cannot_be_deleted_does_not_stop_the_retention_of_others(own_fake, tmp_path):
    server = own_fake(AENV_SNAPSHOT_STORE=tmp_path / "store", AENV_SNAPSHOT_PUBLISH_DELAY_SECS=900)
    published, local = server.create(), server.create()
    for sandbox, seconds in ((published, 3), (local, None)):
        path = f"/sandboxes/{sandbox.sandbox_id}/paused-retention"
        server.request("PUT", path, json={"pausedRetentionSeconds": seconds}).raise_for_status()
    away = RepositoryUnreachable("it is away")
    published.pause()
    server.published(f"/sandboxes/{published.sandbox_id}")
    with failing(lambda step: step.startswith("repository."), away, times=None) as failed:
        eventually(lambda: "repository.write.sandboxes" in failed)
        local.pause()
        server.request("PUT", path, json={"pausedRetentionSeconds": 1}).raise_for_status()
        eventually(lambda: server.sandbox_ids() == [published.sandbox_id], 20)
    eventually(lambda: not server.sandbox_ids())


def test_a_boot_waits_for_admission_and_a_refused_one_keeps_the_memory_and_the_size(own_fake):
    server = own_fake(AENV_ADMISSION_QUEUE_SECS=0.1, AENV_POOL_HIGH_WATERMARK=0)
    sandbox = server.create()
    sandbox.files.write("/dev/shm/f", "memory")
    sandbox.pause()
    size = server.info(sandbox)["memoryMB"]
    server.host.load.runnable = 1000
    with failing("vmm.stage", VmmError("nothing may start"), times=None) as started:
        refusal = post(server, sandbox, "connect", timeout=60, memory=False, memoryMB=size * 2)
    assert (refusal.status_code, started) == (429, [])
    server.host.load.runnable = 0
    assert server.info(sandbox)["memoryMB"] == size
    assert sandbox.connect().files.read("/dev/shm/f") == "memory"


@pytest.mark.parametrize(
    ("step", "error"),
    [("network.apply", HostError("nftables failed")), ("catalog.commit", StorageError("failed"))],
)
def test_the_network_policy_that_is_shown_is_the_one_in_force(fake, fake_sandbox, step, error):
    slot, path = fake.vm_of(fake_sandbox).slot, f"/sandboxes/{fake_sandbox.sandbox_id}/network"
    with failing(step, error, times=None if step == "catalog.commit" else 1):
        assert fake.request("PUT", path, json={"denyOut": ["0.0.0.0/0"]}).status_code == 500
    assert fake.info(fake_sandbox)["network"]["denyOut"] == list(slot.policy.deny) == []


def test_a_loop_that_raises_shows_in_the_health_check_and_then_recovers(own_fake):
    server = own_fake(AENV_ADMISSION_QUEUE_SECS=0.1)
    load = server.host.load

    def fail():
        raise OSError(errno.EMFILE, "Too many open files")

    load.memory_stall_percent = fail
    eventually(lambda: server.request("GET", "/health").status_code == 503, 20)
    assert "measuring and reclaiming memory" in server.request("GET", "/health").text
    assert "Too many open files" in server.log.read_text()
    server.log.write_text("")
    load.free_bytes = 0
    del load.memory_stall_percent
    eventually(lambda: server.request("GET", "/health").status_code == 204)
    assert "0 MiB of memory are free" in server.request("POST", "/v2/sandboxes").text


def test_a_fork_of_a_sandbox_that_hibernates_does_not_wake_it(fake, fake_sandbox):
    fake_sandbox.files.write("f", "work")
    fake.hibernate(fake_sandbox)
    assert fork(fake_sandbox)[0].files.read("f") == "work"
    assert fake.info(fake_sandbox)["hibernatedAt"]


def test_a_bug_in_one_fork_does_not_hide_its_siblings(own_fake):
    server = own_fake()
    parent = server.create()
    with failing("vmm.load", OSError("unforeseen")):
        results = post(server, parent, "fork", count=3, timeout=900).json()
    assert sorted(kind for result in results for kind in result) == ["error", "sandbox", "sandbox"]
    assert "Traceback" in server.log.read_text()
    server.log.write_text("")


async def test_a_clean_up_that_is_cancelled_halfway_is_finished_later():
    cleanup, attempts, finished = Cleanup(), [], asyncio.Event()

    async def step():
        attempts.append(asyncio.current_task())
        if len(attempts) == 1:
            attempts[0].cancel()
        await asyncio.sleep(0)
        finished.set()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(cleanup.insist(step, "a step"))
    await finished.wait()
    assert (len(attempts), len(cleanup)) == (2, 0)
