"""The server, blockd or a VMM is killed after each step of each operation."""

import contextlib
import os
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import BuildException, SandboxException, SandboxState, Template
from harness import crashing
from harness.guest import Keeper, fork, output
from harness.server import Server, copy_home
from harness.waiting import eventually

from agentenv import sdk

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

# How often an operation is repeated to reach one step, each time with more patience.
ATTEMPTS = 6
LIFETIME = {"timeout": 3000}


def content(sandbox):
    """Of its memory, and of its disk itself."""
    ask = "echo 0 >/tmp/ask; cat /tmp/answer; dd if=f iflag=direct status=none"
    return output(sandbox, ask).split()


class Trial:
    """Each operation prepares, yields what is to be interrupted, and then checks. It is sent the
    answer, or None if there was none or a failure."""

    def __init__(self, server, seed, may_be_lost):
        self.server, self.seed, self.may_be_lost = server, seed, may_be_lost

    def _changed_sandbox(self):
        sandbox, word = self.server.create(self.seed, **LIFETIME), secrets.token_hex(4)
        said = output(sandbox, f"echo {word} >f; echo 4099 >/tmp/ask; cat /tmp/answer")
        return sandbox, f"/sandboxes/{sandbox.sandbox_id}", [said, word]

    def _asking(self, method, path, publishing=None, **arguments):
        def ask():
            answer = self.server.request(method, path, **arguments)
            assert "internal error" not in answer.text
            if publishing and answer.is_success:
                with contextlib.suppress(httpx.TransportError):
                    self.server.request("GET", f"{publishing}?wait=published")
            return answer if answer.is_success else None

        return ask

    def _content(self, sandbox_id):
        """None if it has been lost, which only a VMM's death or the keeper's may cause."""
        try:
            return content(self.server.connect(sandbox_id))
        except SandboxException:
            if not self.may_be_lost:
                raise
        path = f"/sandboxes/{sandbox_id}/ending"
        ended = eventually(lambda: self.server.request("GET", path).json().get("fault"))
        assert ended == "platform"
        return None

    def _assert_whole(self, sandbox_id, *expected):
        assert self._content(sandbox_id) in (*expected, None)

    def _assert_snapshot_whole(self, name, expected):
        try:
            copy = self.server.create(name)
        except SandboxException as error:
            if self.may_be_lost and "lost" in str(error):
                return
            raise
        self._assert_whole(copy.sandbox_id, expected)

    def create(self):
        key = {"X-API-Key": self.server.key, "Idempotency-Key": secrets.token_hex()}
        body = {"templateID": self.seed, "metadata": {"trial": "new"}}
        ask = self._asking("POST", "/v2/sandboxes", headers=key, json=body)
        answer = yield ask
        made = ask().json()["sandboxID"]
        assert made == (answer.json()["sandboxID"] if answer else made)
        assert self.server.listed("/v2/sandboxes?metadata=trial%3Dnew", "sandboxID") == [made]
        assert self._content(made)[1] == "seed"

    def pause(self):
        sandbox, path, expected = self._changed_sandbox()
        if (yield self._asking("POST", f"{path}/pause", path)) and not self.may_be_lost:
            assert sandbox.get_info().state == SandboxState.PAUSED
        self._assert_whole(sandbox.sandbox_id, expected)

    def resume(self):
        sandbox, path, expected = self._changed_sandbox()
        sandbox.pause()
        self.server.published(path)
        if (yield self._asking("POST", f"/v2{path}/connect")) and not self.may_be_lost:
            assert sandbox.get_info().state == SandboxState.RUNNING
        self._assert_whole(sandbox.sandbox_id, expected)

    def snapshot(self):
        sandbox, path, expected = self._changed_sandbox()
        answer = yield self._asking(
            "POST", f"{path}/snapshots", "/snapshots/taken", json={"name": "taken"}
        )
        self._assert_whole(sandbox.sandbox_id, expected)
        if answer or len(self.server.snapshot_ids()) > 1:
            self._assert_snapshot_whole("taken", expected)

    def fork(self):
        sandbox, path, expected = self._changed_sandbox()
        body = {"count": 2, "metadata": {"trial": "child"}, **LIFETIME}
        answer = yield self._asking("POST", f"{path}/fork", json=body)
        children = self.server.listed("/v2/sandboxes?metadata=trial%3Dchild", "sandboxID")
        told = [each["sandbox"] for each in (answer.json() if answer else ()) if "sandbox" in each]
        for each in {sandbox.sandbox_id, *children, *(child["sandboxID"] for child in told)}:
            self._assert_whole(each, expected)

    def rewind(self):
        sandbox, path, earlier = self._changed_sandbox()
        body = {"snapshotID": sandbox.create_snapshot(name="earlier").snapshot_id}
        self.server.published("/snapshots/earlier")
        later = [output(sandbox, "echo later >f; echo 8191 >/tmp/ask; cat /tmp/answer"), "later"]
        answer = yield self._asking("POST", f"{path}/rewind", json=body)
        self._assert_whole(sandbox.sandbox_id, earlier, *([] if answer else [later]))

    def build(self):
        word = secrets.token_hex(4)
        template = Template().from_template("base").run_cmd(f"echo {word} >/home/user/f")

        def build():
            with contextlib.suppress(BuildException):
                return self.server.build(template, "built", memory_mb=256, cpu_count=1)

        answer = yield build
        assert not self.server.query("select id from builds where status = 'building'")
        if not answer and "built" not in self.server.template_names():
            assert build()
        assert self.server.create("built").files.read("f") == f"{word}\n"

    def collection(self):
        sandbox, _, _ = self._changed_sandbox()
        sandbox.create_snapshot(name="doomed")
        expected = [output(sandbox, "echo kept >f; echo 8191 >/tmp/ask; cat /tmp/answer"), "kept"]
        sandbox.create_snapshot(name="kept")
        output(sandbox, "echo gone >f; sync")
        sandbox.create_snapshot(name="doomed")
        self.server.published("/snapshots/doomed")
        self.server.published("/snapshots/kept")
        sandbox.kill()
        answer = yield self._asking("DELETE", "/templates/doomed")
        self._assert_snapshot_whole("kept", expected)
        if self.server.request("GET", "/snapshots/doomed").is_success:
            assert (answer, self.server.create("doomed").files.read("f")) == (None, "gone\n")


class Bench:
    """A server on which operations are interrupted, beside a sandbox that must not notice."""

    def __init__(self, server, helpers):
        self.server, self.helpers, self.trap = server, helpers, crashing.Trap(server.home)
        self.neighbour = server.create(**LIFETIME)
        Keeper.start(self.neighbour, 4)
        output(self.neighbour, "echo seed >f")
        self.expected = content(self.neighbour)
        self.seed = self.neighbour.create_snapshot(name="seed").snapshot_id
        server.published("/snapshots/seed")
        # All that run need blockd's keeper.
        if helpers == "keeper":
            self.neighbour.pause()
        self.info, self.vmms = self.neighbour.get_info(), self._own_vmms()
        eventually(lambda: server.vmms() == self.vmms)
        self.files = self._settled_files()

    def _own_vmms(self):
        return set() if self.helpers == "keeper" else {self.server.vmm_of(self.neighbour)}

    def _settled_files(self):
        needed = """
            select layer_id from snapshot_layers where snapshot_id in (
                select snapshot_id from tags union select head from sandboxes
            ) union select upper from sandboxes where upper is not null
        """

        def look():
            files = set(os.listdir(self.server.home / "layers"))
            assert files == {layer for (layer,) in self.server.query(needed)}
            return files

        return eventually(look)

    def _wait_for_quiet(self, seconds):
        """Wait until the trap has sprung, or the server has taken no step for so long."""
        seen, since = None, time.monotonic()
        while not self.trap.has_sprung and time.monotonic() < since + seconds:
            steps = self.trap.steps
            if steps != seen:
                seen, since = steps, time.monotonic()
            time.sleep(0.02)

    def steps_of(self, operation):
        """Return the steps that two undisturbed runs both take. Others are the background's."""
        (first, _), (second, _) = self.run(operation), self.run(operation)
        return [step for step in first if step in second]

    def strike(self, operation, step):
        """Interrupt an operation after a step, which must be reached."""
        for attempt in range(1, ATTEMPTS + 1):
            steps, has_sprung = self.run(operation, step, quiet_seconds=attempt)
            if has_sprung:
                return
        pytest.fail(f"{operation} no longer reaches {step}; its last steps were {steps}")

    def run(self, operation, step=None, quiet_seconds=1):
        """Run one trial. Return the steps that it took, and whether it was interrupted."""
        print("---", operation, step, flush=True)
        server = self.server
        may_be_lost = bool(step) and self.helpers in ("keeper", "vms")
        trial = getattr(Trial(server, self.seed, may_be_lost), operation)()
        act = next(trial)
        self.trap.set(step, self.helpers, self.vmms)
        with ThreadPoolExecutor(1) as thread:
            acting = thread.submit(act)
            while not acting.done() and not self.trap.has_sprung:
                time.sleep(0.02)
            self._wait_for_quiet(quiet_seconds)
            has_sprung = not self.trap.take()
            if has_sprung and self.helpers:
                eventually(lambda: step in self.trap.steps)
            steps = self.trap.steps
            if has_sprung and not self.helpers:
                assert server.process.wait() == -signal.SIGKILL
                server.start()
        is_cut = has_sprung and not self.helpers and acting.exception()
        assert self.helpers != "blockd" or acting.result()
        with contextlib.suppress(StopIteration):
            trial.send(None if is_cut else acting.result())
        self._assert_nothing_else_has_changed()
        return steps, has_sprung

    def _assert_nothing_else_has_changed(self):
        server = self.server
        for each in set(server.sandbox_ids()) - {self.neighbour.sandbox_id}:
            server.request("DELETE", f"/sandboxes/{each}")
        for (each,) in server.query(
            "select name from templates where name not in ('base', 'seed')"
        ):
            server.request("DELETE", f"/templates/{each}")
        assert self.neighbour.get_info() == self.info

        def is_as_before():
            server.request("DELETE", "/cache")
            assert server.vmms() == self.vmms
            assert len(os.listdir(server.home / "run/vms")) == len(self.vmms)
            assert all(len(list(top.glob("*/"))) == len(self.vmms) for top in server.cgroups)
            assert {
                *os.listdir(server.home / "layers"),
                *server.home.glob("staging/*"),
            } == self.files
            return True

        eventually(is_as_before)

    def finish(self):
        assert content(self.neighbour.connect()) == self.expected
        assert sdk.ending(self.neighbour) is None
        verified = self.server.aenv("verify")
        assert verified.returncode == 0, verified.stdout


def is_unlike_earlier_steps(step):
    """Tell whether a step is worth a crash. Each commit is, and the first two of other kinds."""
    name, number = step.split()
    return name == "catalog.commit" or int(number) <= 2


def spread(steps, count):
    """Return the first commit, and so many steps in all at even distances."""
    others = [steps[len(steps) * place // count] for place in range(1, count)]
    return list(dict.fromkeys(["catalog.commit 1", *others]))


@pytest.fixture
def crash(prepared_home, tmp_path):
    def crash(operation, helpers=None, count=None, **variables):
        home = copy_home(prepared_home, tmp_path / "home")
        # Pools and samples would take steps of their own, at times of their own.
        quiet = {"AENV_POOL_HIGH_WATERMARK": 0, "AENV_SANDBOX_METRICS_INTERVAL_SECS": 3600}
        server = Server(home, **quiet, **variables)
        server.command = crashing.COMMAND
        try:
            bench = Bench(server.start(), helpers)
            steps = bench.steps_of(operation)
            assert "catalog.commit 1" in steps
            if operation != "build":
                steps = list(filter(is_unlike_earlier_steps, steps))
            for step in spread(steps, count) if count else steps:
                bench.strike(operation, step)
            bench.finish()
        finally:
            print(server.log.read_text())
            server.close()

    return crash


@pytest.mark.parametrize("operation", ["create", "pause", "resume", "fork", "rewind"])
def test_the_server_dies_after_some_steps(crash, operation):
    crash(operation, count=4)


def test_the_server_dies_after_some_steps_of_a_snapshot_that_hands_over(crash):
    crash("snapshot", count=4, AENV_SNAPSHOT_COPY_LIMIT_MIB=0)


def test_the_next_server_adopts_sandboxes_in_every_state_after_sigkill(own_server):
    server = own_server()
    running = server.create(**LIFETIME)
    Keeper.start(running, 4)
    output(running, "echo disk >f")
    expected = content(running)
    hibernating, paused = fork(running, 2)
    server.hibernate(hibernating)
    paused.pause()
    command = running.commands.run(
        "read -r word; echo $word", background=True, stdin=True, timeout=0
    )
    command.disconnect()
    sandboxes = running, hibernating, paused
    vmm, before = server.vmm_of(running), [sandbox.get_info() for sandbox in sandboxes]

    server.restart(signal.SIGKILL)
    assert server.vmm_of(running) == vmm
    assert [sandbox.get_info() for sandbox in sandboxes] == before
    assert server.info(hibernating)["hibernatedAt"]
    attached = running.commands.connect(command.pid, timeout=0)
    running.commands.send_stdin(command.pid, "still here\n")
    assert attached.wait().stdout == "still here\n"
    for sandbox in (running, hibernating, paused.connect()):
        assert content(sandbox) == expected


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["create", "pause", "resume", "snapshot", "fork", "rewind"])
def test_the_server_dies_after_each_step(crash, operation):
    """A pause and a snapshot are followed until they are published."""
    crash(operation)


@pytest.mark.slow
def test_the_server_dies_after_each_step_of_a_snapshot_that_hands_over(crash):
    crash("snapshot", AENV_SNAPSHOT_COPY_LIMIT_MIB=0)


@pytest.mark.slow
def test_the_server_dies_after_each_step_of_a_collection(crash):
    crash("collection", AENV_SNAPSHOT_GC_INTERVAL_SECS=1)


@pytest.mark.slow
def test_the_server_dies_after_each_step_of_a_build(crash):
    crash("build")


@pytest.mark.slow
@pytest.mark.parametrize("helpers", ["blockd", "keeper", "vms"])
@pytest.mark.parametrize("operation", ["pause", "resume", "snapshot", "fork", "rewind"])
def test_a_helper_dies_after_each_step(crash, operation, helpers):
    crash(operation, helpers)
