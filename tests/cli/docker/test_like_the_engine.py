"""The same requests to Docker's own engine, which runs inside a sandbox, and to `aenv docker`."""

import base64
import contextlib
import json
import re
import subprocess

import httpx
import pytest
from e2b import Template
from harness.images import Layout, busybox_layer, entry, run, tar_of
from harness.matrix import DOCKER_TAR
from harness.server import AENV
from harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

SLEEP = {"Image": "box:1", "Cmd": ["sleep", "9000"], "Labels": {"a": "b"}, "StopTimeout": 1}
SCRIPT = "echo out; sleep 1; echo err >&2; exit 3"
EXEC = {"AttachStdout": True, "AttachStderr": True}
PROBE = "id -u; pwd; echo $A; grep CapEff /proc/self/status; kill -9 $$"
STATE = "Status", "Running", "Paused", "Restarting", "OOMKilled", "Dead", "ExitCode"
CONFIG = "User", "Tty", "Cmd", "Image", "WorkingDir", "Entrypoint", "Labels", "Env"
# The engine here is 20.10, which words these errors otherwise, and answers the second with 500.
LATER = (
    (404, "no such image: absent:latest"),
    (400, "extraction point is not a directory"),
    (
        409,
        'cannot remove container "/one": container is running:'
        " stop the container before removing or force remove",
    ),
)


def nothing(_answer):
    return None


def whole(answer):
    return answer.content


def parts(answer):
    found = answer.json()
    state, config = (
        [found[name][key] for key in keys] for name, keys in (("State", STATE), ("Config", CONFIG))
    )
    return found["Name"], found["Path"], found["Args"], state, config


def listed(answer):
    return [
        (each["Names"], each["State"], each["Command"], each["Labels"]) for each in answer.json()
    ]


def stat_of(answer):
    found = json.loads(base64.b64decode(answer.headers["X-Docker-Container-Path-Stat"]))
    return found["name"], found["mode"], found["linkTarget"]


def exit_code(answer):
    found = answer.json()
    return found.get("StatusCode", found.get("ExitCode"))


def converse(http):
    """Return each request's status, and what its answer says: for an error, its message."""
    record = {}

    def ask(request, body=None, keep=nothing):
        method, path = request.split()
        sent = {"content": body} if isinstance(body, bytes) else {"json": body}
        answer = http.request(method, f"/v1.41{path}", **sent)
        said = answer.json()["message"] if answer.is_error and method != "HEAD" else None
        said = (
            re.sub("[0-9a-f]{12,64}", "ID", said).lower()
            if said
            else None
            if answer.is_error
            else keep(answer)
        )
        record[f"{len(record)} {re.sub('[0-9a-f]{64}', 'ID', request)}"] = answer.status_code, said
        return answer

    def execute(**process):
        made = ask("POST /containers/one/exec", EXEC | process).json().get("Id")
        assert made, list(record.values())[-5:]
        answer = ask(
            f"POST /exec/{made}/start",
            {},
            lambda answer: re.sub(rb"[\0-\2]\0\0\0.{4}", b"", answer.content, flags=re.S),
        )
        eventually(lambda: not http.get(f"/exec/{made}/json").json()["Running"])
        ask(f"GET /exec/{made}/json", None, exit_code)
        return answer

    ask("GET /images/absent/json")
    ask("POST /containers/create", {"Image": "absent"})
    ask("POST /containers/create", {"Image": "box:1"})
    ask("POST /containers/create", SLEEP | {"WorkingDir": "relative"})
    ask("POST /containers/create?name=one", SLEEP | {"Env": ["A=1"], "WorkingDir": "/new"})
    ask("POST /containers/create?name=one", SLEEP)
    ask("GET /containers/absent/json")
    ask("GET /containers/one/json", None, parts)
    ask("POST /containers/one/exec", EXEC | {"Cmd": ["true"]})
    ask("POST /containers/one/stop")
    ask("POST /containers/one/start")
    ask("POST /containers/one/start")
    ask("GET /containers/json", None, listed)
    execute(Cmd=["sh", "-c", PROBE])
    execute(Cmd=["sh", "-c", PROBE], User="7:8", WorkingDir="/bin", Env=["A=2"])
    ask("POST /containers/one/exec", EXEC)
    ask(
        "PUT /containers/one/archive?path=/new",
        tar_of(entry("f", uid=3, mode=0o4711), entry("l", "f", "symlink")),
    )
    execute(Cmd=["stat", "-c", "%u %a %Y", "f"])
    for name in ("f", "l", "absent"):
        ask(f"HEAD /containers/one/archive?path=/new/{name}", None, stat_of)
    ask("GET /containers/one/archive?path=/absent")
    ask("PUT /containers/one/archive?path=/new/f", tar_of(entry("g")))
    ask("DELETE /images/box:1")
    for action in ("unpause", "pause", "pause", "start", "exec", "unpause"):
        ask(
            f"POST /containers/one/{action}", EXEC | {"Cmd": ["true"]} if action == "exec" else None
        )
    ask("DELETE /containers/one")
    ask("POST /containers/one/kill")
    ask("POST /containers/one/wait", None, exit_code)
    ask("POST /containers/one/kill")
    ask("GET /containers/one/json", None, parts)
    ask(
        "POST /containers/create?name=two",
        {"Image": "box:1", "Entrypoint": ["sh", "-c"], "Cmd": [SCRIPT]},
    )
    ask("POST /containers/two/start")
    ask("POST /containers/two/wait", None, exit_code)
    for query in ("", "stdout=1&stderr=1", "stderr=1", "stdout=1&stderr=1&tail=1"):
        ask(f"GET /containers/two/logs?{query}", None, whole)
    ask('GET /containers/json?all=1&filters={"label":["a=b"]}', None, listed)
    ask('GET /containers/json?filters={"no":["a"]}')
    for _ in range(2):
        ask("POST /networks/create", {"Name": "net", "CheckDuplicate": True})
        ask("POST /volumes/create", {"Name": "vol"}, lambda answer: answer.json()["Name"])
    for path in (
        "/networks/net",
        "/networks/bridge",
        "/volumes/vol",
        "/containers/one",
        "/containers/two",
    ):
        ask(f"DELETE {path}")
        ask(f"DELETE {path}")
    ask("POST /images/box:1/tag?repo=other")
    ask("GET /images/other/json", None, lambda answer: answer.json()["RepoTags"])
    ask("DELETE /images/other", None, lambda answer: answer.json())
    return record


def test_replies_are_those_of_dockers_own_engine(real, registry, tmp_path):
    server = real.server
    image = registry.push(Layout(tmp_path / "engine").add(DOCKER_TAR), "docker:1")
    template = Template().from_image(image).set_user("root").set_envs({"AENV_INIT": "systemd"})
    server.build(template.set_ready_cmd("docker info"), "docker")
    host = server.create("docker", timeout=3600)
    relay = "systemd-socket-activate -l 2375 /lib/systemd/systemd-socket-proxyd /run/docker.sock"
    host.commands.run(relay, background=True, timeout=0).disconnect()
    layout = Layout(tmp_path / "box").add(busybox_layer()).configure("--config.env=PATH=/bin")
    run("skopeo", "copy", "-q", f"oci:{layout.image}", f"docker-archive:{tmp_path / 'saved'}:box:1")

    command = [*AENV, "port-forward", host.sandbox_id, ":2375"]
    with contextlib.ExitStack() as stack:
        forward = stack.enter_context(
            subprocess.Popen(command, env=real.environment, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(forward.kill)
        theirs = httpx.Client(
            base_url=f"http://{forward.stdout.readline().split()[1]}", timeout=600
        )
        ours = httpx.Client(
            transport=httpx.HTTPTransport(uds=str(real.socket)),
            base_url="http://docker",
            timeout=600,
        )

        def is_up():
            with contextlib.suppress(httpx.TransportError):
                return theirs.get("/_ping").is_success

        eventually(is_up, 600)
        records = []
        for http in map(stack.enter_context, map(contextlib.closing, (theirs, ours))):
            http.post("/images/load", content=(tmp_path / "saved").read_bytes()).raise_for_status()
            records.append(converse(http))
    expected, found = records
    print(len(expected), "requests")
    differing = [key for key in expected if found[key] not in (expected[key], *LATER)]
    assert not differing, "".join(
        f"\n{key}\n  {expected[key]}\n  {found[key]}" for key in differing
    )
