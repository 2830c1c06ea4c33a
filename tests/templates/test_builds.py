"""E2B's build API, through the SDK."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import (
    BuildException,
    Sandbox,
    SandboxException,
    Template,
    wait_for_port,
    wait_for_process,
    wait_for_url,
)
from harness.guest import output
from harness.images import Layout, busybox_layer
from harness.matrix import DOCKER_TAR
from harness.registries import Registry
from harness.waiting import eventually

from agentenv.templates.steps import expand

STAMP = "head -c 9 /dev/urandom | base64 >>stamps"


def api_of(server):
    return {"api_url": server.url, "api_key": server.key}


def test_each_kind_of_step_works_in_an_image_with_no_tools(server, busybox, tmp_path):
    (tmp_path / "src" / "deep").mkdir(parents=True)
    for name in ("src/deep/a.py", "src/b.py", "one.txt", "two.txt"):
        (tmp_path / name).write_text(name)
    (tmp_path / "big").write_bytes(b"x" * (3 << 20))
    (tmp_path / "src" / "link").symlink_to("b.py")
    template = (
        Template(file_context_path=tmp_path)
        .from_image(busybox)
        .set_envs({"APP": "/app", "TEXT": "$(no) 'quoted'", "PATH": "/opt:$PATH"})
        .set_workdir("$APP")
        .copy("src", ".")
        .copy("*.txt", "texts")
        .copy("one.txt", "renamed", mode=0o4750, user="root")
        .copy("big", "deep")
        .set_user("agent")
        .run_cmd("id -un; printf '\\033[31mred\\n' >&2; sleep 1000 &")
        .run_cmd("! pidof sleep && echo by root >/etc/mark", user="root")
        .set_start_cmd("exec httpd -f -p 8080 -h /app", wait_for_url("http://localhost:8080/b.py"))
    )
    log = server.build(template, "steps", cpu_count=1, memory_mb=256)
    assert {"  agent", "  red"} <= set(log)

    sandbox = server.create("steps")
    assert output(sandbox, 'id -un; pwd; nproc; echo "$TEXT" ${PATH%%:*}; cat /etc/mark').split(
        "\n"
    ) == [*("agent", "/app", "1", "$(no) 'quoted' /opt", "by root")]
    assert output(sandbox, "stat -c '%n %U %a %s' renamed deep/* texts/* link").split("\n") == [
        "renamed root 4750 7",
        "deep/a.py user 644 13",
        "deep/big user 644 3145728",
        "texts/one.txt user 644 7",
        "texts/two.txt user 644 7",
        "link user 777 4",
    ]
    assert sandbox.commands.list() == []
    body = {"templateID": "steps", "memoryMB": 192}
    resized = server.request("POST", "/v2/sandboxes", json=body).json()["sandboxID"]
    for each in (sandbox, Sandbox.connect(resized, **server.options)):
        assert output(each, "wget -qO- 127.0.0.1:8080/deep/a.py") == "src/deep/a.py"


@pytest.mark.slow
def test_e2bs_base_image_means_base_or_the_image_that_is_set(server, own_server, busybox):
    other = own_server(AENV_IMAGE_RESOLVER_E2B_BASE_IMAGE=busybox)
    for each, has_python in ((server, True), (other, False)):
        each.build(Template().from_image("e2bdev/base"), "theirs")
        assert each.create("theirs").files.exists("/usr/bin/python3") == has_python


def test_steps_are_cached_until_one_changes_or_is_forced(fake):
    def run(template, word):
        return template.run_cmd(f"echo {word}; echo {word} >>words")

    def built(template):
        """Return the steps that ran, and those whose writes a sandbox finds."""
        ran = [line[2:] for line in fake.build(template, "cached") if line.startswith("  ")]
        return ran, fake.create("cached").files.read("words").split()

    def first():
        return run(Template().from_base_image(), "a")

    assert built(run(first(), "b")) == (["a", "b"], ["a", "b"])
    assert built(run(first(), "b")) == ([], ["a", "b"])
    assert built(run(first().skip_cache(), "b")) == (["b"], ["a", "b"])
    assert built(run(first(), "c")) == (["c"], ["a", "c"])
    assert built(run(Template().from_template("cached"), "d")) == (["d"], ["a", "c", "d"])


def test_a_build_on_a_template_keeps_its_files_grows_its_disk_and_waits_for_a_port(server):
    def stamps(template, **arguments):
        server.build(template, "cached", **arguments)
        return server.create("cached").files.read("stamps").split()

    first = stamps(Template().from_base_image().run_cmd(STAMP))
    assert stamps(Template().from_base_image().run_cmd(STAMP)) == first
    on_top = Template().from_template("cached").run_cmd(STAMP)
    serving = on_top.set_start_cmd("python3 -m http.server 8000", wait_for_port(8000))
    assert stamps(serving, min_free_disk_mb=20000)[:-1] == first
    sandbox = server.create("cached")
    assert int(output(sandbox, "df -m --output=avail / | tail -1")) >= 20000
    assert output(sandbox, "curl -so /dev/null -w '%{http_code}' localhost:8000") == "200"


@pytest.mark.slow
def test_eight_equal_builds_run_once_and_all_succeed(server):
    api = api_of(server)

    def build(_):
        template = (
            Template().from_base_image().run_cmd(STAMP).set_ready_cmd(wait_for_process("init"))
        )
        info = Template.build(template, "same", skip_cache=True, **api)
        return server.create(f"same:{info.build_id}").files.read("stamps")

    assert not Template.exists("same", **api)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(build, range(8)))) == 1
    assert Template.get_info("same", **api).build_count == 8


def test_names_tags_lists_and_deletion(own_fake):
    server = own_fake(AENV_TEMPLATE_MAX_BUILDS=1)
    api = api_of(server)
    # While this build runs, the next cannot end.
    endless = Template().from_base_image().run_cmd("echo up; sleep 1000")
    blocker = Template.build_in_background(endless, "blocker", **api)
    eventually(lambda: "  up" in Template.get_build_status(blocker, **api).logs)

    template = Template().from_base_image().run_cmd("echo built >f")
    info = Template.build_in_background(template, "team/task:v1", tags=["stable"], **api)
    tags = {tag.tag: tag.build_id for tag in Template.get_tags("team/task", **api)}
    assert tags == dict.fromkeys(("v1", "stable"), info.build_id)
    assert not Template.exists("team/task", **api)
    with pytest.raises(SandboxException, match=r"404.*does not exist"):
        server.create(f"team/task:{info.build_id}")
    for vm in list(server.host.vms.values()):
        server.run(vm.jail.process.kill())
    eventually(lambda: Template.get_build_status(info, **api).status == "ready")

    assert Template.assign_tags("team/task:v1", ["default"], **api).build_id == info.build_id
    Template.remove_tags("team/task", "stable", **api)
    sandbox = server.create("team/task")
    assert output(sandbox, "cat f") == "built"
    with pytest.raises(SandboxException, match="404"):
        server.create("team/task:stable")
    (build,) = Template.list_builds("team/task", tags=["v1"], **api).next_items()
    assert (str(build.build_id), sorted(build.tags)) == (info.build_id, ["default", "v1"])
    assert Template.get_info("team/task", **api).spawn_count == 1
    pages = Template.list(limit=1, **api)
    assert [pages.next_items()[0].names for _ in range(2)] == [["team/task"], ["base"]]

    assert [Template.delete("team/task", **api) for _ in range(2)] == [True, False]
    assert output(sandbox, "echo ok") == "ok"
    with pytest.raises(BuildException, match="built in"):
        Template.build(template, "base", **api)


@pytest.mark.slow
def test_a_dockerfile_builds_the_same_however_it_was_saved(server, busybox, tmp_path):
    (tmp_path / "f").write_text("copied")
    lines = [
        *(("FROM", busybox), ("ARG", "WHERE=/srv"), ("WORKDIR", "${WHERE:-/no}/app")),
        *(("COPY", "f ./"), ("RUN", f"cat f >g && \\\n {STAMP}")),
    ]
    plain = "".join(f"{word} {rest}\n" for word, rest in lines)
    seen = set()
    for text in (
        plain,
        "\ufeff" + plain.replace("\n", "\r\n"),
        "".join(f"{word.lower()} {rest}\n" for word, rest in lines),
    ):
        (tmp_path / "Dockerfile").write_bytes(text.encode())
        template = Template(file_context_path=tmp_path).from_dockerfile(
            str(tmp_path / "Dockerfile")
        )
        server.build(template, "saved")
        seen.add(output(server.create("saved"), "pwd; id -un; cat g stamps"))
    (shown,) = seen
    assert shown.startswith("/srv/app\nuser\ncopied")


def check_failure(server, template, step, cause):
    api = api_of(server)
    info = Template.build_in_background(template, "failed", **api)
    reason = eventually(lambda: Template.get_build_status(info, **api).reason)
    assert reason.step == step
    assert re.search(cause, reason.message), reason.message
    assert not Template.exists("failed", **api)
    assert server.template_names() == ["base"]


def test_a_failed_build_names_its_step_and_changes_nothing(fake):
    check_failure(fake, Template().from_template("nothing"), "base", "template 'nothing' not found")
    failing = Template().from_base_image().run_cmd("true").run_cmd("echo why; exit 3")
    check_failure(fake, failing, "2", "RUN echo.*status 3:\nwhy")
    unstartable = Template().from_base_image().set_start_cmd("nosuch", "false")
    check_failure(fake, unstartable, "finalize", "127:\n.*nosuch")


@pytest.mark.root
def test_a_build_names_the_credentials_that_a_registry_refused(fake, tmp_path):
    with Registry.running(tmp_path / "private", ("name", "right")) as private:
        wrong = Template().from_image(f"{private.host}/a:b", "name", "wrong")
        check_failure(fake, wrong, "base", "refused the credentials of 'name'")


def test_an_upload_needs_its_own_token(fake):
    place = fake.request("GET", "/templates/base/files/abc").json()["url"].removeprefix(fake.url)
    for path, status in ((place.replace("abc", "abd"), 401), (place + "0", 401), (place, 400)):
        assert fake.request("PUT", path, {}, content=b"no archive").status_code == status
    assert fake.request("GET", "/templates/base/files/abc").json()["present"] is False


@pytest.mark.slow
def test_a_restart_fails_the_build_under_way_and_reboots_a_foreign_template(own_server):
    server = own_server()
    api = api_of(server)
    server.build(Template().from_base_image().run_cmd("echo kept >f"), "moved")
    info = Template.build_in_background(
        Template().from_base_image().run_cmd("echo up; sleep 1000"), "moved", **api
    )
    eventually(lambda: "  up" in Template.get_build_status(info, **api).logs)
    server.query(
        "update snapshots set manifest = json_set(manifest, '$.platform.version', '1.0')"
        " where id in (select snapshot_id from builds)"
    )
    server.restart(signal.SIGKILL)
    assert "the server stopped" in Template.get_build_status(info, **api).reason.message
    assert server.create("moved").files.read("f") == "kept\n"


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$A/${A}x$NONE", "1/1x"),
        ("${NONE:-$A} ${EMPTY:-d} ${EMPTY-d}.", "1 d ."),
        ("${A:+set}${EMPTY:+no}${EMPTY+yes}", "setyes"),
        ("$(id) `id` $ $1", "$(id) `id` $ $1"),
    ],
)
async def test_variables_expand_as_in_a_dockerfile(text, expanded):
    assert await expand(text, {"A": "1", "EMPTY": ""}) == expanded


def test_e2bs_steps_know_roots_home_and_cut_patterns(fake):
    template = Template().from_base_image().set_envs({"V": "1.2.3"})
    template = template.set_envs({"TOOLS": "$HOME/.cargo/bin", "MINOR": "${V%.*}"})
    fake.build(template.run_cmd("echo built >f"), "home")
    assert output(fake.create("home"), "echo $TOOLS $MINOR") == "/root/.cargo/bin 1.2"


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_systemd_is_the_first_process_and_docker_runs_containers(server, registry, tmp_path):
    image = registry.push(Layout(tmp_path / "docker").add(DOCKER_TAR), "docker:1")
    template = Template().from_image(image).set_user("root").set_envs({"AENV_INIT": "systemd"})
    server.build(template.set_ready_cmd("docker info"), "docker", memory_mb=1024)
    (sandbox,) = server.create("docker").fork(timeout=900)
    assert output(sandbox, "cat /proc/1/comm; systemctl is-active docker") == "systemd\nactive"
    sandbox.files.write("/busybox.tar", busybox_layer())
    output(sandbox, "docker import /busybox.tar inner")
    output(sandbox, "docker run -d --name web -p 8080:80 inner httpd -f -h /bin")
    address = "$(docker inspect -f {{.NetworkSettings.Gateway}} web)"
    fetch = f'docker run --rm inner sh -c "wget -qO- {address}:8080/busybox | wc -c"'
    assert output(sandbox, fetch) == output(sandbox, "docker exec web stat -c %s /bin/busybox")
