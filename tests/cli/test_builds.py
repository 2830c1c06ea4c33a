import functools
import hashlib
import http.server
import lzma
import os
import platform
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from e2b import InvalidArgumentException
from harness.guest import output
from harness.images import Layout, busybox_layer, entry, run, tar_of

from agentenv.host.durable import allocated_ranges

DOCKERFILE = """\
ARG BASE
FROM $BASE AS tools
RUN mkdir -p /opt/lib && cd /opt/lib && echo so >libx.so.1 && ln -s libx.so.1 libx.so && \\
    ln libx.so.1 twin && chown 7:8 libx.so.1 && ln -s /opt/lib /lib2

FROM nowhere.invalid/unused AS unused
RUN false

FROM $BASE
ARG WORD=default SECRET
ARG TARGETARCH
ENV PATH=/app/bin:$PATH SAID="$WORD, \\$HOME" SHORT=${TARGETARCH%64}
WORKDIR /app
COPY --chown=5 . .
COPY --from=tools /lib2/libx.so* /opt/lib/twin libs/
ADD bundle.tar.xz --URL-- extra/
COPY --chmod=755 <<EOF bin/greet
#!/bin/sh
echo $WORD \\$1
EOF
RUN <<EOF
#!/bin/sh -e
echo "$SECRET $(id -u)" >seen
EOF
USER 5
ENTRYPOINT ["httpd", "-f"]
CMD ["-p", "8080"]
"""


@pytest.fixture
def site(tmp_path):
    (root := tmp_path / "site").mkdir()
    (root / "fetched").write_text("from afar")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


def test_a_dockerfile_builds_as_under_docker_and_then_from_the_cache(
    aenv, server, busybox, site, tmp_path
):
    root = write(
        tmp_path / "context",
        {
            "Dockerfile": DOCKERFILE.replace("--URL--", f"{site}/fetched"),
            ".dockerignore": "Dockerfile\n.*\n**/*.log\nnotes\n!notes/keep\n",
            **dict.fromkeys(("src/a", "src/b.log", "notes/keep", "notes/drop"), "text"),
        },
    )
    (root / "bundle.tar.xz").write_bytes(lzma.compress(tar_of(entry("inner/a", uid=9, gid=9))))
    arguments = f"BASE={busybox}", "WORD=it's", "SECRET=$(a) \\ 'b'"
    command = "build", root / "Dockerfile", "--name=app", "--probe=8080", "--mem=256", "--cpu=1"
    command += tuple(f"--build-arg={each}" for each in arguments)
    assert aenv(*command).endswith("Build started.\nWatch with: aenv template watch app")
    assert aenv("template", "watch", "app").startswith("Build succeeded")

    sandbox = server.create("app")
    assert output(sandbox, "pwd; id -u; echo $SAID $SHORT $SECRET; cat seen").split("\n") == [
        *("/app", "5", "it's, $HOME " + {"x86_64": "amd", "aarch64": "arm"}[platform.machine()]),
        "$(a) \\ 'b' 0",
    ]
    assert output(sandbox, "find . ! -type d | sort | xargs stat -c '%n %u:%g %a'").split("\n") == [
        *("./bin/greet 0:0 755", "./bundle.tar.xz 5:5 644"),
        *("./extra/fetched 0:0 600", "./extra/inner/a 9:9 644"),
        *("./libs/libx.so 7:8 644", "./libs/libx.so.1 7:8 644", "./libs/twin 7:8 644"),
        *("./notes/keep 5:5 644", "./seen 0:0 644", "./src/a 5:5 644"),
    ]
    assert output(sandbox, "tail -1 bin/greet; cat libs/*") == "echo it's $1\nso\nso\nso"
    assert output(sandbox, "wget -qO- 127.0.0.1:8080/src/a") == "text"

    (root / "src" / "a").touch()
    (root / "src" / "b.log").write_text("changed")
    log = aenv.attempt(*command, "--wait").stderr
    steps = [line for line in log.splitlines() if line.startswith("Step") and ": ARG" not in line]
    steps = [line for line in steps if not re.search(": (CMD|ENTRYPOINT) ", line)]
    assert (len(steps), all(line.endswith(": cached") for line in steps)) == (9, True), log
    assert "$(a)" not in log


def test_a_mistake_in_the_context_names_its_line_and_leaves_nothing(offline, fake, site, tmp_path):
    aenv = offline.using(**fake.exports)
    root = write(tmp_path / "context", {".dockerignore": "secret", "secret": ""})
    (root / "out").symlink_to(tmp_path / "site")
    checksum = f"sha256:{hashlib.sha256(b'other').hexdigest()}"
    for line, cause in (
        ("COPY missing /", "'missing' is not in"),
        ("COPY ../site /", "'../site' is not in"),
        ("COPY secret /", "is excluded by .dockerignore"),
        ("COPY out/fetched /", "is a link out of the context"),
        (f"ADD {site}/no /", "404"),
        (f"ADD --checksum={checksum} {site}/fetched /", "has the checksum"),
    ):
        write(root, {"Dockerfile": f"FROM base\n{line}"})
        complaint = aenv.complaint("build", root, "--name=no")
        assert re.search(f"Dockerfile: line 2: .*{cause}", complaint)
    assert fake.request("GET", "/templates/no/builds").status_code == 404


def test_a_list_is_pulled_but_for_its_failures_and_only_once(
    aenv, server, busybox, front, tmp_path
):
    good = f"{front.host}/{busybox.partition('/')[2]}"
    listed = f"\ufeff# Tasks\r\n{front.host}/missing:1\r\n\r\n  {good} # small\r\nNot A Name\r\n"
    (tmp_path / "list").write_bytes(listed.encode())
    first = aenv.attempt("pull", "-f", tmp_path / "list")
    assert (first.returncode, first.stdout) == (1, f"Pulled {good}\n")
    *failures, summary = first.stderr.splitlines()
    assert sorted(("missing:1" in each, "Not A Name" in each) for each in failures) == [
        (False, True),
        (True, False),
    ]
    assert "2 of 3 images failed" in summary
    front.paths.clear()
    assert aenv.attempt("pull", "-f", "-", input=listed).stdout == f"Already have {good}\n"
    assert aenv("run", good, "--", "id", "-u") == "0"
    cold = aenv("start", "--cold", "-d", good)
    assert server.sandbox_ids() == [cold]
    assert not [path for path in front.paths if "busybox" in path]


@pytest.mark.slow
def test_one_image_is_pulled_as_agentenv_does_and_pushed_again(aenv, server, registry, busybox):
    starting = "--start-cmd", "httpd -f -p 81 -h /bin", "--probe", "81", "--memory-mb", "256"
    assert (
        "aenv template watch busybox"
        in aenv.attempt("pull", busybox, *starting, "--timeout=0").stderr
    )
    assert "Building busybox" in aenv.screen("template", "watch", "busybox")
    for name in ("busybox", "busybox:1"):
        assert aenv("run", name, "sh", "-c", "id -u; pidof httpd | wc -w") == "0\n1"
    assert aenv("pull", busybox, *starting, "-d", "--name=other").endswith("watch other")
    sizes = "--cpu-count=1", "--mem=192", "--disk-mb=20480"
    aenv("start", "--cold", "-d", busybox, *sizes)
    (cold,) = aenv.json("ls")
    assert (cold["cpuCount"], cold["memoryMB"], cold["diskSizeMB"]) == (1, 192, 20480)

    target = f"{registry.host}/again"
    program = Path(sys.executable).with_name("aenv-snapshot-image")
    command = program, "busybox", "--target-repository", target, "--tag", "v2"
    assert subprocess.check_output(command, env=aenv.environment, text=True) == f"{target}:v2\n"
    assert b"sha256:" in run("skopeo", "inspect", "--tls-verify=0", f"docker://{target}:v2")


@pytest.mark.slow
def test_stages_inherit_images_are_copied_from_and_failures_name_their_line(
    aenv, server, registry, busybox, tmp_path
):
    data = registry.push(Layout(tmp_path / "data").add(tar_of(entry("d/f", b"data"))), "data:1")
    layout = Layout(tmp_path / "set").add(busybox_layer())
    layout.configure("--config.env=WHERE=/from-image", "--config.workingdir=/work")
    dockerfile = f"""\
        FROM replaced AS common
        ARG PLACE=$WHERE
        RUN head -c 9 /dev/urandom | base64 >stamp
        FROM common AS built
        RUN ["cp", "stamp", "/copy"]
        FROM common AS wanted
        COPY --from=built /copy $PLACE/
        COPY --from={data} /d /data
        COPY --from=e2bdev/base /etc/debian_version .
        FROM wanted
        RUN printf 'why\\033[2J\\n'; exit 3
    """
    root = write(tmp_path / "context", {"Dockerfile": dockerfile})
    command = "build", root, "--name=s", "--user-image", registry.push(layout, "set:1"), "-w"
    aenv(*command, "--target=wanted", "--no-cache")
    script = "cmp stamp /from-image/copy && cat /data/f debian_version"
    assert aenv("run", "s", "sh", "-c", script).startswith("data12.")
    failed = aenv.attempt(*command)
    assert failed.returncode == 1
    assert "  why\n" in failed.stderr
    assert re.search(r"line 11: RUN printf.*exit status 3$", failed.stderr.splitlines()[-1])
    assert aenv.attempt("template", "watch", "s").returncode == 1


def test_from_finds_a_template_of_ones_own_and_inherits_what_docker_does(
    aenv, server, registry, tmp_path
):
    layout = Layout(tmp_path / "base").add(busybox_layer())
    layout.configure("--config.entrypoint=httpd", "--config.cmd=-fp81")
    lower = f"""\
        FROM {registry.push(layout, "server:1")}
        SHELL ["env", "VIA=shell", "sh", "-c"]
        ONBUILD COPY given /given
        RUN mkdir /run && echo shipped >/run/shipped
    """
    size = "--mem=128", "--cpu=1", "--probe=81", "--wait"
    aenv("build", write(tmp_path / "a", {"Dockerfile": lower}), "--name=sweb.base:latest", *size)
    upper = "FROM sweb.base\nWORKDIR /app\nRUN echo $VIA $(cat /given) $(free -m) >seen"
    root = write(tmp_path / "b", {"Dockerfile": upper, "given": "triggered"})
    aenv("build", root, "--name=upper", *size)

    sandbox = server.create("upper")
    via, given, *memory = output(sandbox, "cat seen").split()
    assert (via, given, int(memory[memory.index("Mem:") + 1]) > 500) == ("shell", "triggered", True)
    assert output(sandbox, "pidof httpd | wc -w; cat /run/shipped") == "1\nshipped"
    output(sandbox, "echo 1 >/run/stale.pid; rm -r /app")
    with pytest.raises(InvalidArgumentException, match="'/app' does not exist"):
        sandbox.commands.run("pwd")
    assert output(sandbox, "pwd", cwd="/bin") == "/bin"
    sandbox.pause(keep_memory=False)
    assert output(sandbox.connect(), "ls /run") == "shipped"


MOUNTING = """\
FROM scratch AS tools
ADD busybox.tar /
RUN echo from-a-stage >/made
FROM scratch
COPY --from=tools /bin /bin
RUN --mount=source=src,target=/new/src,rw --mount=from=tools,src=/made,dst=/made \\
    --mount=type=secret,id=token --mount=type=secret,id=key,env=KEY --mount=type=secret,id=absent \\
    cat /new/src/a /made >/seen && touch /new/src/b && ! touch /made && \\
    (cat /run/secrets/*; echo $KEY) | md5sum >>/seen
CMD ["sh", "-c", "echo ran >/effect; exit 1"]
"""


def test_mounts_and_secrets_leave_nothing_and_a_command_that_ends_is_left_out(
    aenv, server, tmp_path
):
    root = write(tmp_path / "context", {"Dockerfile": MOUNTING, "src/a": "from-the-context\n"})
    (root / "busybox.tar").write_bytes(busybox_layer())
    (tmp_path / "token").write_text("top-secret-1")
    secrets = f"--secret=id=token,src={tmp_path / 'token'}", "--secret=id=key,env=MY_KEY"
    command = "build", root, "--name=mounts", "--mem=128", "--cpu=1", "--wait", *secrets
    built = aenv.using(MY_KEY="top-secret-2").attempt(*command)
    assert (built.returncode, "ended with exit status 1" in built.stderr) == (0, True), built.stderr
    digest = hashlib.md5(b"top-secret-1top-secret-2\n").hexdigest()
    shown = output(server.create("mounts"), "cat /seen; ls -d /new /made /effect /.a* /run/* || :")
    assert shown.split() == ["from-the-context", "from-a-stage", digest, "-"]
    stored = [*server.home.glob("layers/*"), *server.home.glob("catalog.db*")]
    for path in stored:
        with open(path, "rb") as file:
            for start, end in allocated_ranges(file.fileno()):
                assert b"top-secret" not in os.pread(file.fileno(), end - start, start)
    assert "MY_KEY is not set" in aenv.complaint(*command)
