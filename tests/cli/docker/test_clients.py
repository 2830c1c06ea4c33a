"""Docker's own clients, unmodified, against real VMs."""

import io
import json
import os
import stat
import tarfile
import textwrap

import httpx
import pytest
from harness.guest import output
from harness.images import Layout, busybox_layer, entry, run, tar_of
from harness.server import memory_of
from harness.waiting import eventually

from agentenv import sdk


def test_the_cli_runs_a_registrys_image_as_docker_does(real, busybox, tmp_path):
    done = real.attempt(
        "docker", "run", "--rm", "-i", busybox, "sh", "-c", "cat; echo e >&2; exit 3", input="in"
    )
    assert (done.returncode, done.stdout, done.stderr.splitlines()[-1]) == (3, "in", "e")
    statuses = [
        real.attempt("docker", "run", "--rm", busybox, each).returncode
        for each in ("nosuch", "/etc")
    ]
    assert statuses == [127, 126]
    assert real("run", "--rm", "-t", busybox, "sh", "-c", "tty; echo $TERM").split() == [
        "/dev/pts/0",
        "xterm",
    ]

    flags = (
        "--read-only --tmpfs /scratch:size=1m --ulimit nofile=99 --pids-limit 50 --shm-size 8m"
        " --hostname box --add-host far:192.0.2.9 --cap-drop CHOWN --user 7:8 -w /new"
        " --sysctl net.core.somaxconn=77 --security-opt no-new-privileges"
    )
    probes = """
        id -u; id -g; pwd; hostname; ulimit -n; grep far /etc/hosts
        cat /proc/sys/net/core/somaxconn; awk '/CapBnd|NoNewPrivs/ { print $2 }' /proc/self/status
        touch /tmp/f || touch /scratch/f; ls /scratch; df -k /dev/shm | awk 'END { print $2 }'
        cat /sys/fs/cgroup/commands/pids.max
    """
    assert real("run", "--rm", *flags.split(), busybox, "sh", "-c", probes).split() == [
        *("7", "8", "/new", "box", "99", "192.0.2.9", "far", "77"),
        *("00000000a80425fa", "1", "f", "8192", "50"),
    ]

    script = "trap 'echo got' USR1; echo page >/tmp/index.html;"
    script += " httpd -f -p 80 -h /tmp & while :; do wait; done"
    real("run", "-d", "--name", "web", "-p", "80", busybox, "sh", "-c", script)
    url = f"http://{real('port', 'web', '80')}/"

    def page():
        try:
            return httpx.get(url, timeout=60).text
        except httpx.TransportError:
            return None

    assert eventually(page) == "page\n"
    real("kill", "-s", "USR1", "web")
    eventually(lambda: real("logs", "web") == "got")
    real("pause", "web"), real("unpause", "web")
    assert page() == "page\n"
    real("commit", "-c", 'CMD ["cat", "/tmp/index.html"]', "web", "saved:1")
    assert real("run", "--rm", "saved:1") == "page"
    assert sorted(real("images", "--format", "{{.Repository}}:{{.Tag}}").split()) == [
        busybox,
        "saved:1",
    ]
    real("stop", "web")
    assert real("ps", "-a", "--format", "{{.Names}} {{.Status}}").startswith("web Exited (143)")
    real("rm", "web")
    assert real.server.sandbox_ids() == []


def test_archives_keep_owners_modes_and_links_and_volumes_begin_as_the_image(real, tmp_path):
    layout = Layout(tmp_path / "image").add(busybox_layer())
    layout.add(
        tar_of(entry("data", kind="directory", uid=7), entry("data/seed", b"shipped", uid=7))
    )
    run(
        "skopeo",
        "copy",
        "-q",
        f"oci:{layout.image}",
        f"docker-archive:{tmp_path / 'saved'}:loaded:1",
    )
    assert real("load", "-i", tmp_path / "saved").endswith("loaded:1")
    real(
        "run", "--rm", "-u", "7", "-v", "kept:/data", "loaded:1", "sh", "-c", "echo own >/data/new"
    )
    container = real.client.containers.run(
        "loaded:1", "sleep 900", detach=True, volumes=["kept:/mnt/v:ro"], user="5:6"
    )
    assert container.exec_run("cat /mnt/v/seed /mnt/v/new").output == b"shippedown\n"
    assert b"Read-only" in container.exec_run("touch /mnt/v/x", user="root").output

    sent = (
        entry("d", kind="directory", uid=1, gid=2, mode=0o750),
        entry("d/caf\udce9", b"odd"),
        entry("d/dangling", "../nowhere", "symlink", mode=0o777),
        entry("d/pipe", kind="fifo"),
        entry("d/tool", os.urandom(700_000), uid=3, gid=4, mode=0o4755),
    )
    container.put_archive("/tmp", tar_of(*sent))
    pieces, described = container.get_archive("/tmp/d")
    assert (described["name"], described["mode"]) == ("d", 1 << 31 | 0o750)

    def facts(member, content):
        return (
            member.name,
            member.type,
            member.mode,
            member.uid,
            member.gid,
            member.linkname,
            content,
        )

    with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as tar:
        received = [
            facts(each, tar.extractfile(each).read() if each.isreg() else b"") for each in tar
        ]
    assert received == [facts(*each) for each in sent]

    container.stop()
    (tmp_path / "up").write_text("up")
    real("cp", "-a", tmp_path / "up", f"{container.id}:/tmp/d/renamed")
    real("cp", f"{container.id}:/tmp/d/.", tmp_path / "down")
    assert (tmp_path / "down/renamed").read_text() == "up"
    assert stat.S_ISFIFO((tmp_path / "down/pipe").stat().st_mode)
    container.start()
    assert container.exec_run("stat -c %u:%g /tmp/d/renamed", user="0").output == b"5:6\n"
    assert "volume is in use" in real.attempt("docker", "volume", "rm", "kept").stderr


COMPOSE = """
    services:
      db:
        image: {image}
        command: nc -ll -p 5000 -e sh -c 'total=0; while read n; do echo $$((total += n)); done'
        healthcheck: {{test: "echo 1 | nc db 5000", interval: 0.5s, retries: 100}}
        networks: [back]
      app:
        build: .
        depends_on: {{db: {{condition: service_healthy}}}}
        networks: [back]
    networks:
      back: {{internal: true}}
"""
# It keeps one connection, whose two directions are these pipes.
DOCKERFILE = """
    FROM {image}
    RUN mkfifo /ask /answer
    HEALTHCHECK --interval=500ms --retries=100 CMD netstat -tn | grep -q 5000.*ESTABLISHED
    CMD nc db 5000 <>/ask 1<>/answer
"""


@pytest.mark.parametrize("count", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_a_warm_compose_stack_forks_with_its_open_connection(real, busybox, tmp_path, count):
    (project := tmp_path / "shop").mkdir()
    for name, text in (("compose.yaml", COMPOSE), ("Dockerfile", DOCKERFILE)):
        (project / name).write_text(textwrap.dedent(text).format(image=busybox))
    real("compose", "up", "--wait", cwd=project)
    add = "echo {} >/ask; read sum </answer; echo $sum"
    assert real("compose", "exec", "-T", "app", "sh", "-c", add.format(100), cwd=project) == "100"

    copies = json.loads(real.server.client("group", "fork", "shop", "--count", str(count)))
    apps = [real.server.connect(copy["members"]["shop-app-1"]["sandboxID"]) for copy in copies]
    sums = [output(app, add.format(number)) for number, app in enumerate(apps)]
    assert sums == [str(100 + number) for number in range(count)]
    assert real("compose", "exec", "-T", "app", "sh", "-c", add.format(50), cwd=project) == "150"
    real("compose", "down", "--rmi", "local", cwd=project)
    left = sdk.list_groups(**real.server.options)
    assert {group.name for group in left} == {copy["name"] for copy in copies}


@pytest.mark.slow
def test_a_gibibyte_each_way_and_in_a_log_leaves_the_engines_memory_flat(real, busybox):
    container = real.client.containers.run(
        busybox, f"sh -c 'head -c {1 << 28} /dev/zero; sleep 9000'", detach=True
    )
    before = memory_of(real.process.pid, "VmHWM")

    def archive():
        member = tarfile.TarInfo("big")
        member.size = 1 << 30
        yield member.tobuf()
        yield from (bytes(1 << 20) for _ in range(1024))
        yield bytes(1024)

    container.put_archive("/tmp", archive())
    assert sum(map(len, container.get_archive("/tmp/big")[0])) == (1 << 30) + 3 * 512
    eventually(lambda: sum(map(len, container.logs(stream=True, follow=False))) == 1 << 28, 600)
    growth = memory_of(real.process.pid, "VmHWM") - before
    print(f"the engine's peak memory grew by {growth >> 20} MiB")
    assert growth < 32 << 20
