"""Docker's API on fake VMs: its meaning, its errors, and what happens when something fails."""

import contextlib
import io
import json
import signal
import socket
import stat
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from docker.errors import APIError, BuildError, ContainerError, ImageNotFound, NotFound
from harness.docker import serving
from harness.fake_cluster import FakeCluster
from harness.images import entry, tar_of
from harness.server import AENV
from harness.waiting import eventually

from agentenv import sdk
from agentenv.cli.docker import state


def sh(script):
    return ["sh", "-c", script]


def sleeper(engine, **options):
    return engine.client.containers.run("base", "sleep 900", detach=True, **options)


def status_of(container):
    container.reload()
    return container.status


def sandbox_of(engine, container):
    return engine.server.connect(container.attrs["Sandbox"])


def test_a_container_lives_as_long_as_its_main_process_and_starts_again(engine):
    script = "echo run >>/tmp/f; cat /tmp/f; echo $A >&2; exit 3"
    container = engine.client.containers.create(
        "base", sh(script), environment={"A": "b"}, name="c"
    )
    assert (container.status, engine.client.containers.list()) == ("created", [])
    for _ in range(2):
        container.start()
        assert container.wait() == {"StatusCode": 3}
    assert container.logs(stderr=False) == b"run\nrun\nrun\n"
    assert container.logs(stdout=False) == b"b\nb\n"
    assert list(container.logs(stream=True, stderr=False)) == [b"run\n"] * 3
    assert container.logs(tail=2) == b"run\nb\n"
    assert container.logs(tail=1, timestamps=True).split()[1:] == [b"b"]
    assert status_of(container) == "exited"
    assert engine.server.info(sandbox_of(engine, container))["metadata"]["docker.name"] == "c"
    with pytest.raises(APIError, match="is not running"):
        container.exec_run("true")
    with pytest.raises(APIError, match='The container name "/c" is already in use'):
        engine.client.containers.create("base", "true", name="c")
    container.remove()
    assert engine.server.sandbox_ids() == []
    with pytest.raises(NotFound, match="No such container"):
        container.reload()


def test_the_end_of_the_main_process_ends_the_others(engine):
    container, api = sleeper(engine), engine.client.api
    other = api.exec_create(container.id, "sleep 900")
    api.exec_start(other, detach=True)
    assert api.exec_inspect(other)["Running"]
    with pytest.raises(APIError, match="container is running"):
        container.remove()
    container.stop()
    assert container.wait()["StatusCode"] == 128 + signal.SIGTERM
    assert eventually(lambda: api.exec_inspect(other)["ExitCode"]) == 137
    assert engine.request("POST", f"/containers/{container.id}/stop").status_code == 304


def test_a_removed_container_still_gives_its_output_and_its_exit_code(engine):
    assert engine.client.containers.run("base", "echo hi", remove=True) == b"hi\n"
    with pytest.raises(ContainerError, match="exit status 4"):
        engine.client.containers.run("base", sh("exit 4"), remove=True)
    container = engine.client.containers.create("base", sh("echo bye; exit 5"), auto_remove=True)
    output = container.attach(stream=True)
    with contextlib.closing(socket.socket(socket.AF_UNIX)) as waiting:
        waiting.connect(str(engine.socket))
        path = f"/containers/{container.id}/wait?condition=removed"
        waiting.sendall(f"POST {path} HTTP/1.0\r\n\r\n".encode())
        answer = waiting.makefile("rb")
        assert b" 200 " in answer.readline()
        container.start()
        assert answer.read().endswith(b'{"StatusCode": 5}\n')
    assert (list(output), engine.server.sandbox_ids()) == ([b"bye\n"], [])


def test_an_exec_has_its_own_user_directory_variables_input_and_status(engine):
    container = sleeper(engine, user="root", working_dir="/new", environment=["A=1", "B=2"])
    script = sh("whoami; pwd; echo $A $B >&2; exit 7")
    assert container.exec_run(script, demux=True) == (7, (b"root\n/new\n", b"1 2\n"))
    own = {"user": "user", "workdir": "/tmp", "environment": {"B": "3"}}
    assert container.exec_run(script, **own) == (7, b"user\n/tmp\n1 3\n")
    with container.exec_run("cat", stdin=True, socket=True).output as stream:
        stream._sock.sendall(b"typed")
        stream._sock.shutdown(socket.SHUT_WR)
        assert stream.readall() == b"\1\0\0\0\0\0\0\5typed"
    code, text = container.exec_run("missing")
    assert (code, b'exec: "missing": executable file not found in $PATH' in text) == (127, True)
    code, text = container.exec_run("true", user="nobody-here")
    assert (code, b"unable to find user nobody-here" in text) == (126, True)
    with pytest.raises(APIError, match="executable file not found"):
        engine.client.containers.run("base", "missing", auto_remove=True)
    assert len(engine.server.sandbox_ids()) == 1


def test_a_terminal_is_left_with_the_keys_to_detach_and_a_nameless_volume_is_a_directory(engine):
    container, api = sleeper(engine, volumes=["/own"]), engine.client.api
    assert container.put_archive("/own", tar_of(entry("f")))
    created = api.exec_create(container.id, "cat", stdin=True, tty=True, detach_keys="ctrl-x,q")
    with api.exec_start(created, tty=True, socket=True) as stream:
        stream._sock.sendall(b"\x18q")
        stream._sock.settimeout(60)
        assert stream.readall() == b""
    assert api.exec_inspect(created)["Running"]


def test_output_is_not_sent_before_the_client_has_read_the_head(engine):
    created = engine.client.api.exec_create(sleeper(engine).id, "echo hi")
    with contextlib.closing(socket.socket(socket.AF_UNIX)) as slow:
        slow.connect(str(engine.socket))
        slow.sendall(f"POST /exec/{created['Id']}/start HTTP/1.1\r\nHost: d\r\n\r\n".encode())
        time.sleep(0.5)
        assert slow.recv(4096).endswith(b"\r\n\r\n")
        assert slow.recv(4096).endswith(b"hi\n")


def test_a_lost_sandbox_is_an_error_and_never_an_exit_code(engine):
    container, api = sleeper(engine), engine.client.api
    created = api.exec_create(container.id, "sleep 900")
    output = api.exec_start(created, stream=True)
    engine.server.kill_vmm(engine.server.vmm_of(sandbox_of(engine, container)))
    assert b"[fault: platform]" in b"".join(output)
    with pytest.raises(APIError, match="the exec was lost"):
        api.exec_inspect(created)
    assert "the container was lost" in container.wait()["Error"]["Message"]
    assert status_of(container) == "dead"
    with pytest.raises(APIError, match="fault: platform"):
        container.start()
    container.remove()


def test_a_workload_that_ends_its_own_vm_gets_an_exit_code(engine):
    container = sleeper(engine)
    assert container.exec_run(sh("echo c >/proc/sysrq-trigger"), user="root").exit_code == 137
    assert container.wait() == {"StatusCode": 137}


def test_a_pause_by_either_client_keeps_the_container_and_its_execs(engine):
    container, api = sleeper(engine), engine.client.api
    created = api.exec_create(container.id, sh("sleep 1; echo late"))
    output = api.exec_start(created, stream=True)
    container.pause()
    with pytest.raises(APIError, match="is paused"):
        container.exec_run("true")
    container.unpause()
    assert (list(output), api.exec_inspect(created)["ExitCode"]) == ([b"late\n"], 0)
    sandbox = sandbox_of(engine, container)
    assert engine.server.info(sandbox)["pausedRetentionSeconds"] is None
    sandbox.pause()
    eventually(lambda: status_of(container) == "paused")
    sandbox.connect()
    eventually(lambda: status_of(container) == "running")
    assert len(sandbox.fork(count=2)) == 2
    assert engine.client.containers.list() == [container]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_of_the_engine_loses_nothing(engine, number):
    client = engine.client
    client.networks.create("net", labels={"a": "b"})
    stopped = client.containers.create("base", "cat /tmp/f", name="stopped")
    stopped.put_archive("/tmp", tar_of(entry("f", b"kept")))
    options = {"detach": True, "name": "busy", "ports": {"80/tcp": None}, "network": "net"}
    busy = client.containers.run("base", sh("echo 1; sleep 2; echo 2; sleep 900"), **options)
    eventually(lambda: busy.logs() == b"1\n")
    created = client.api.exec_create("busy", sh("sleep 1; exit 6"))
    client.api.exec_start(created, detach=True)
    busy.reload()

    client = engine.restart(number).client
    assert client.containers.get("busy").ports == busy.ports
    socket.create_connection(("127.0.0.1", int(busy.ports["80/tcp"][0]["HostPort"]))).close()
    eventually(lambda: client.api.logs("busy") == b"1\n2\n")
    assert eventually(lambda: client.api.exec_inspect(created)["ExitCode"]) == 6
    assert [each.name for each in client.networks.list(filters={"label": "a=b"})] == ["net"]
    client.api.start("stopped")
    assert (client.api.wait("stopped"), client.api.logs("stopped")) == ({"StatusCode": 0}, b"kept")


def test_two_engines_share_their_containers_and_a_restart_of_the_server(own_fake, tmp_path):
    server = own_fake()
    with serving(server, tmp_path) as first, serving(server, tmp_path) as second:
        container = sleeper(first, name="c")
        server.restart(signal.SIGUSR1)
        assert second.client.containers.get("c").exec_run("echo hi").output == b"hi\n"
        first.stop()
        second.client.api.kill(container.id)
        assert second.client.api.wait("c") == {"StatusCode": 137}


def test_a_container_that_nobody_uses_is_removed_with_or_without_an_engine(fake, tmp_path):
    with serving(fake, tmp_path, "--lifetime", "3s") as engine:
        used, forgotten, paused = (sleeper(engine) for _ in range(3))
        paused.pause()
        eventually(lambda: status_of(used) and len(engine.client.api.containers(all=True)) == 1)
        assert fake.sandbox_ids() == [used.attrs["Sandbox"]]
        engine.client.containers.run("base", "true", detach=True).wait()
    eventually(lambda: not fake.sandbox_ids())
    with pytest.raises(NotFound):
        engine.start().client.containers.get(forgotten.id)
    engine.close()


def test_a_restart_policy_and_a_health_check_work(engine):
    policy = {"Name": "on-failure", "MaximumRetryCount": 2}
    failing = engine.client.containers.run(
        "base", sh("echo x; false"), detach=True, restart_policy=policy
    )
    eventually(lambda: status_of(failing) == "exited")
    assert (failing.attrs["RestartCount"], failing.logs()) == (2, b"x\nx\nx\n")

    container = sleeper(
        engine, healthcheck={"test": "cat /tmp/up", "interval": 10**8, "retries": 2}
    )
    eventually(lambda: status_of(container) and container.health == "unhealthy")
    container.exec_run("touch /tmp/up")
    eventually(lambda: engine.client.containers.list(filters={"health": "healthy"}) == [container])


def test_lists_are_filtered(engine):
    first, second = (
        sleeper(engine, labels={"a": "1", "b": ""}),
        sleeper(engine, labels={"a": "2"}, name="two"),
    )
    first.kill()

    def listed(**filters):
        return engine.client.containers.list(all=True, filters=filters)

    assert listed() == listed(label="a") == listed(ancestor="base") == [second, first]
    assert listed(label=["a=1", "b"]) == listed(status="exited") == listed(exited=137) == [first]
    assert listed(name="^/tw") == listed(id=second.short_id) == listed(since=first.id) == [second]
    events = engine.client.events(
        since=1, until=int(time.time()) + 1, filters={"container": first.id}, decode=True
    )
    assert [event["Action"] for event in events] == ["create", "start", "kill", "die"]
    assert engine.client.containers.prune()["ContainersDeleted"] == [first.id]


def test_size_flags_size_the_vm(engine):
    container = sleeper(engine, mem_limit="300m", nano_cpus=10**9 // 2, network_mode="none")
    info = engine.server.info(sandbox_of(engine, container))
    assert (info["memoryMB"], info["cpuCount"], info["allowInternetAccess"]) == (300, 1, False)
    assert not info["network"]["allowPublicTraffic"]


def test_a_projects_networks_are_one_group(engine):
    label = {"com.docker.compose.project": "shop"}
    front = engine.client.networks.create("front", labels=label)
    back = engine.client.networks.create("back", labels=label, internal=True)
    elsewhere = engine.client.networks.create("elsewhere")
    app, db = (
        sleeper(engine, name="app", network="front"),
        sleeper(engine, name="db", network="back"),
    )
    back.connect(app, aliases=["api"])
    (group,) = sdk.list_groups(**engine.server.options)
    assert group.name.startswith("shop-")
    infos = [engine.server.info(sandbox_of(engine, each)) for each in (app, db)]
    assert [(len(each["group"]["networks"]), each["allowInternetAccess"]) for each in infos] == [
        (2, True),
        (1, False),
    ]
    assert "api" in infos[0]["group"]["aliases"]
    with pytest.raises(APIError, match="networks of different projects"):
        elsewhere.connect(app)
    with pytest.raises(APIError, match="has active endpoints"):
        front.remove()
    front.disconnect(app)
    front.remove()
    assert not engine.server.info(sandbox_of(engine, app))["allowInternetAccess"]


def test_a_build_is_an_image_with_names_and_a_description(engine):
    images = engine.client.images
    lines = (
        "FROM base\nENV PORT=80\nRUN echo built >/tmp/f\nLABEL a=$PORT\nEXPOSE $PORT 90-91/udp\n"
        'HEALTHCHECK --interval=1m30s CMD true\nCMD ["cat", "/tmp/f"]\n'
    )
    image, _ = images.build(
        fileobj=io.BytesIO(lines.encode()), tag="a.b/c/d/e:1", labels={"b": "c"}
    )
    config = image.attrs["Config"]
    assert config["Labels"] == {"a": "80", "b": "c"}
    assert list(config["ExposedPorts"]) == ["80/tcp", "90/udp", "91/udp"]
    assert config["Healthcheck"] == {"Test": ["CMD-SHELL", "true"], "Interval": 90 * 10**9}
    assert engine.client.containers.run(image.id, remove=True) == b"built\n"

    image.tag("short")
    assert [each.tags for each in images.list()] == [["a.b/c/d/e:1", "short:latest"]]
    assert engine.server.create("short:latest").files.read("/tmp/f") == "built\n"
    child, _ = images.build(fileobj=io.BytesIO(b"FROM short\nLABEL a=new\n"))
    assert (child.tags, child.labels) == ([], {"a": "new", "b": "c"})
    with pytest.raises(BuildError, match="line 2: RUN false"):
        images.build(fileobj=io.BytesIO(b"FROM short\nRUN false\n"))
    with pytest.raises(APIError, match="multiple repositories"):
        images.remove(image.id)
    images.remove(image.id, force=True)
    assert images.prune()["ImagesDeleted"] == [{"Deleted": child.id}]
    with pytest.raises(ImageNotFound):
        images.get("short")
    assert engine.server.template_names() == ["base"]


def test_a_commit_has_the_files_and_the_configuration(engine):
    container = sleeper(engine, environment={"A": "1"})
    container.exec_run(sh("echo kept >/tmp/f"))
    container.commit("saved", changes=["ENV B=${A}2", "CMD cat /tmp/f; echo $B"])
    assert engine.client.containers.run("saved", remove=True) == b"kept\n12\n"
    assert engine.server.snapshot_ids() == []


@pytest.mark.parametrize(
    ("host", "reason"),
    [
        ({"Binds": ["/data:/data"]}, "bind mount of /data.*docker cp"),
        ({"Mounts": [{"Type": "bind", "Source": "/a", "Target": "/a"}]}, "bind mount of /a"),
        ({"DeviceRequests": [{"Count": -1, "Capabilities": [["gpu"]]}]}, "GPUs"),
        ({"NetworkMode": "host"}, "publish the container's ports"),
        ({"NetworkMode": "container:other"}, "another container's network"),
        ({"PortBindings": {"53/udp": [{"HostPort": "53"}]}}, "only TCP"),
        ({"PortBindings": {"80/tcp": [{"HostIp": "192.0.2.1"}]}}, "on loopback"),
        ({"ExtraHosts": ["h:host-gateway"]}, "host-gateway"),
        ({"SomethingNew": True}, "HostConfig.SomethingNew"),
        ({"CapAdd": ["FLYING"]}, "unknown capability"),
        ({"Memory": "much"}, "Memory must be a number"),
        ({"Binds": [1]}, "each item of Binds"),
        ({"Memory": 1 << 50}, "memoryMB must be"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(engine, host, reason):
    with pytest.raises(APIError, match=f"400 .*{reason}"):
        engine.client.api.create_container_from_config(
            {"Image": "base", "Cmd": "true", "HostConfig": host}, "c"
        )
    assert engine.server.sandbox_ids() == []
    made = engine.client.api.create_container(
        "base", "true", name="c", host_config={"CpuShares": 2}
    )
    assert "CpuShares has no effect" in made["Warnings"][0]


def test_malformed_requests_and_archives_get_dockers_errors(engine):
    container = sleeper(engine)
    whole, archive = (
        tar_of(entry("a", bytes(1024)), entry("b")),
        f"/containers/{container.id}/archive",
    )
    for method, path, content, status, reason in (
        ("POST", "/containers/create", b"{", 400, "invalid JSON"),
        ("POST", "/containers/create", b"[]", 400, "must be an object"),
        ("POST", "/containers/create", b'{"Image": "absent"}', 404, "No such image: absent:latest"),
        ("POST", "/containers/create", b'{"Image": "A B"}', 400, "invalid reference format"),
        (
            "POST",
            "/containers/create?name=a/b",
            b'{"Image": "base", "Cmd": "a"}',
            400,
            "Invalid container name",
        ),
        ("POST", "/containers/create?platform=linux/s390x", b'{"Image": "base"}', 400, "platform"),
        ("GET", '/containers/json?filters={"x":["y"]}', b"", 400, "invalid filter 'x'"),
        ("POST", f"/containers/{container.id}/kill?signal=NO", b"", 400, "invalid signal"),
        ("POST", f"/containers/{container.id}/stop?t=soon", b"", 400, "not a number"),
        ("GET", "/exec/none/json", b"", 404, "No such exec instance"),
        ("GET", "/v1.44/plugins", b"", 404, "page not found"),
        ("GET", "/swarm", b"", 503, "not part of a swarm"),
        ("POST", "/session", b"", 501, "DOCKER_BUILDKIT=0"),
        ("GET", f"{archive}?path=/absent", b"", 404, "Could not find the file /absent"),
        ("PUT", f"{archive}?path=/etc/hosts", whole, 400, "not a directory"),
        ("PUT", f"{archive}?path=/tmp", b"no archive" * 100, 400, "Error processing tar file"),
        ("PUT", f"{archive}?path=/tmp", whole[:1000], 400, "Error processing tar file"),
        ("PUT", f"{archive}?path=/tmp", whole[:1600], 400, "Error processing tar file"),
        (
            "PUT",
            f"{archive}?path=/tmp",
            whole[:1536] + b"x" * 512,
            400,
            "Error processing tar file",
        ),
        ("PUT", f"{archive}?path=/tmp", tar_of(entry("../up")), 400, "is outside of"),
        ("POST", "/build", tar_of(entry("../up")), 400, "Error processing tar file"),
        ("POST", "/images/load", b"no archive", 400, "Error processing tar file"),
    ):
        answer = engine.request(method, path, content=content)
        assert (answer.status_code, reason in answer.json()["message"]) == (status, True), (
            answer.text
        )
    with contextlib.closing(socket.socket(socket.AF_UNIX)) as raw:
        raw.connect(str(engine.socket))
        raw.sendall(b"not HTTP\r\n\r\n")
        assert raw.recv(4096).startswith(b"HTTP/1.1 400")


def test_one_command_is_served_through_a_gateway_on_a_socket_of_its_users_alone(tmp_path):
    with contextlib.closing(FakeCluster(tmp_path)) as cluster:
        cluster.add_node(), cluster.add_node()
        with serving(cluster.add_gateway(), tmp_path) as engine:
            assert stat.S_IMODE(engine.socket.stat().st_mode) == 0o600
            engine.client.images.build(fileobj=io.BytesIO(b"FROM base\nCMD sleep 900"), tag="task")
            engine.client.networks.create("net")
            with ThreadPoolExecutor(3) as threads:
                run = engine.client.containers.run
                made = list(
                    threads.map(lambda _: run("task", detach=True, network="net"), range(3))
                )
            made[0].put_archive("/tmp", tar_of(entry("f", b"text")))
            with tarfile.open(fileobj=io.BytesIO(b"".join(made[0].get_archive("/tmp")[0]))) as tar:
                assert tar.extractfile("tmp/f").read() == b"text"

            code = "import docker, sys; sys.exit(len(docker.from_env().containers.list()))"
            command = [*AENV, "docker", "--", AENV[0], "-c", code]
            assert subprocess.run(command, env=engine.environment).returncode == 3
            taken = [*AENV, "docker", "--socket", engine.socket]
            refusal = subprocess.run(taken, env=engine.environment, capture_output=True, text=True)
            assert "is being served already" in refusal.stderr


def test_a_log_keeps_its_end_and_says_that_its_beginning_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "_SEGMENT_BYTES", 100)
    monkeypatch.setattr(state, "_KEPT_SEGMENTS", 3)
    follower, lines, seen = (
        state.LogReader(tmp_path),
        [json.dumps(n).encode() for n in range(100)],
        [],
    )
    for half in (lines[:50], lines[50:]):
        with contextlib.closing(state.LogWriter(tmp_path)) as writer:
            for line in half:
                writer.add(1, line)
                seen += [each.data for each in follower.entries()]
    assert seen == lines
    notice, *kept = (each.data for each in state.LogReader(tmp_path).entries())
    assert (b"dropped earlier output" in notice, kept) == (True, lines[-len(kept) :])
    assert 10 < len(kept) < 30
