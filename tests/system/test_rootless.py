"""The server as an ordinary user."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from ipaddress import IPv4Address
from pathlib import Path

import pytest
from e2b import Template, Volume
from harness.account import UID, as_user, give
from harness.fetch import DEPS, ROOT
from harness.guest import Keeper, fork, output
from harness.matrix import BARE, BARE_HOME, MIRROR, documented_steps
from harness.server import AENV, Server, clean_environment
from harness.world import ECHO, HOST, OTHER, PRIVATE, SHARED

from agentenv import sdk
from agentenv.host.cgroups import Cgroups

pytestmark = pytest.mark.root

SPARE = "198.18.0.0"
JAILED = """
import asyncio, shutil, sys
from pathlib import Path
from agentenv.host.cgroups import Cgroups, Limits
from agentenv.host.confinement import BindMount
from agentenv.host.jail import Jailer, Program, runtime_of
from agentenv.host.linux import NetworkNamespace

async def main(home, script):
    files = {"/dev/null": BindMount(Path("/dev/null"))}
    for name in ("/bin/bash", "/bin/chmod", "/bin/rm", "/usr/bin/unshare"):
        files |= runtime_of(Path(name))
    jailer = Jailer(home / "jails", cgroups := Cgroups.open(home / "cgroups"), 1)
    jail = await jailer.create()
    script = "until [ -e /given ]; do :; done; until [ -e /run/go ]; do :; done\\n" + script
    program = Program(["/bin/bash", "-c", script], files, ["out"])
    await jail.start(program, NetworkNamespace.create())
    await jail.share({"given": BindMount(home / "given")})
    await jail.limit(Limits(cpus=1, memory_bytes=16 << 20, tasks=10))
    await jail.write("run/go", b"")
    await jail.process.exited.wait()
    print(jail.process.exit_summary())
    print(jail.was_killed_for_memory(), jailer.memory_cgroup, file=sys.stderr)
    await jail.destroy()
    cgroups.close()

asyncio.run(main(Path(sys.argv[1]), sys.argv[2]))
"""


@pytest.fixture
def home(tmp_path):
    """Too long for a socket's address."""
    return give(tmp_path / ("long" * 30))


def command_in(home):
    return [*as_user(home, *DEPS.iterdir()), "env", f"HOME={home}"]


def run_in(home, *command, **variables):
    environment = clean_environment(**{"AENV_DEPS_PATH": DEPS, "XDG_DATA_HOME": "", **variables})
    command = [*command_in(home), *command]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@contextlib.contextmanager
def serving(home, words=None, **variables):
    server = Server(home / "aenv", **variables)
    server.command = [*(words or command_in(home)), *AENV]
    with contextlib.closing(server):
        yield server.start()


def jailed(home, script):
    enter = sys.executable, "-m", "agentenv.host.user_namespace", home
    return [*enter, sys.executable, "-c", JAILED, home, script]


def status_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def test_doctor_says_what_is_weaker_and_uses_a_home_of_the_users_own(home):
    config = home / ".local/share/aenv/config/config.toml"
    config.parent.mkdir(parents=True)
    os.chown(config.parents[1], UID, UID)
    config.write_text('virtualization_mode = "x"')
    report = run_in(home, "prlimit", "--nofile=1024", *AENV, "doctor")
    assert report.returncode == 0, report
    assert report.stderr.count("virtualization_mode does not apply") == 1
    for line in (
        "ok +privileges .* without root",
        "warning +without root +VMMs .* run with your uid",
        "warning +without root +blockd.* OOM killer",
        "warning +cgroups +VMMs have no limits of their own; .* systemd-run --user",
        "warning +open files +the hard limit, 1024,",
        f"ok +home +{home}/.local/share/aenv,",
    ):
        assert re.search(f"^{line}", report.stdout, re.M), report.stdout


def test_doctor_names_what_needs_root(home):
    variables = {"AENV_NETWORK_UPLINK": "veth", "AENV_BLOCKD_TRANSPORT": "ublk"}
    report = run_in(home, *AENV, "doctor", XDG_DATA_HOME=home / "data", **variables)
    assert report.returncode == 1
    assert re.findall(r"^missing +(\w+) +\w+ needs root; set", report.stdout, re.M) == [
        *("ublk", "uplink")
    ]
    assert f"{home}/data/aenv," in report.stdout


def test_a_host_without_user_namespaces_is_told_which_setting_is_in_the_way(home):
    # The limit is that of a namespace which the test has made.
    forbid = 'echo 0 >/proc/sys/user/max_user_namespaces; exec setpriv --bounding-set=-all "$@"'
    inside = "unshare", "--map-current-user", "--keep-caps", "sh", "-c", forbid, "-"
    result = run_in(home, *inside, "--inh-caps=-all", "--ambient-caps=-all", *AENV, "serve")
    assert result.returncode == 1
    assert "an administrator can run: sysctl user.max_user_namespaces=" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_jailed_program_with_the_users_uid_still_has_only_what_it_was_given(home):
    for name in ("given", "secret"):
        (home / name).write_text(name)
        os.chown(home / name, UID, UID)
    refusals = {
        f": <{home}/secret": "No such file",
        "echo changed >/given": "Read-only file system",
        "/bin/chmod 777 /given": "Read-only file system",
        "/bin/chmod 777 /": "Read-only file system",
        "echo new >/made": "Read-only file system",
        "/bin/rm /out": "Read-only file system",
        "kill -0 -1": "No such process",
        ": </dev/tcp/127.0.0.1/1": "not permitted",
        "/usr/bin/unshare --mount /bin/bash": "not permitted",
    }
    script = "".join(
        f"{{ {each}; }} 2>/run/said; read -r said </run/said; echo $said\n" for each in refusals
    )
    script += "read text </given; echo own >/out && echo own >/dev/null && echo $text as $$"
    result = run_in(home, *jailed(home, script))
    *said, last = result.stdout.splitlines() or [result.stderr]
    assert last == "given as 1"
    for line, refusal in zip(said, refusals.values(), strict=True):
        assert refusal in line


@pytest.mark.parametrize("is_delegated", [False, True])
def test_a_jobs_cgroup_is_watched_and_if_it_is_delegated_limits_each_vmm(home, is_delegated):
    (home / "given").touch()
    with contextlib.closing(Cgroups.open(home / "of-the-jobs")) as jobs:
        command = [*command_in(home), *jailed(home, f"printf -v text %{32 << 20}s")]
        waiting = ["sh", "-c", 'read go; exec "$@"', "-", *command]
        with subprocess.Popen(waiting, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as job:
            jobs.add("job", job.pid)
            groups = {
                Path(each, "job")
                for each in json.loads((home / "of-the-jobs").read_text())[1].values()
            }
            for path in (path for group in groups for path in (group, *group.iterdir())):
                os.chown(path, *[UID if is_delegated else 0] * 2)
            said = job.communicate(b"\n")[1].decode()
        # By identity, since a hierarchy can be mounted in several places.
        was_killed, watched = said.split()
        own = Path(watched).parent if is_delegated else Path(watched)
        is_the_jobs = own.samefile(jobs.memory_group / "job")
        jobs.remove("job/aenv-server")
    assert (was_killed, is_the_jobs) == (str(is_delegated), True)


@pytest.mark.usefixtures("world")
def test_everything_works_and_the_next_server_adopts_it(home, busybox):
    variables = {"AENV_SNAPSHOT_COPY_LIMIT_MIB": 0}
    with serving(home, **variables) as server:
        volume = Volume.create("v", api_url=server.url, api_key=server.key)
        parent = server.create(volume_mounts={"/data": volume})
        Keeper.start(parent, 8)
        checksum = Keeper.checksum(parent, after_changing_every=5000)
        output(parent, "echo disk >file; echo shared >/data/file")
        running, paused = fork(parent, 2)
        paused.pause()

        vmm = server.vmm_of(running)
        for pid in (server.process.pid, *server.helpers().values()):
            with contextlib.suppress(FileNotFoundError):
                assert set(status_of(pid)["Uid"]) == {str(UID)}
        status = status_of(vmm)
        assert {int(status[f"Cap{kind}"][0], 16) for kind in ("Eff", "Prm", "Bnd", "Amb")} == {0}
        assert (status["NoNewPrivs"], status["Seccomp"], status["NSpid"][-1]) == (["1"], ["2"], "1")
        assert not Path(f"/proc/{vmm}/root{home}").exists()

        server.restart(signal.SIGKILL)
        assert server.vmm_of(running) == vmm
        for each in (parent, *fork(running), paused.connect()):
            assert Keeper.checksum(each) == checksum
            assert output(each, "cat file /data/file") == "disk\nshared"

        before = parent.create_snapshot().snapshot_id
        output(parent, "rm file; sync")
        changes = sdk.diff(parent, before, parent.create_snapshot().snapshot_id, "/home")
        assert [(each.path, each.change) for each in changes] == [("/home/user/file", "removed")]
        sdk.rewind(parent, before)
        assert parent.files.read("file") == "disk\n"

        def fetched(*places):
            lines = [f"curl -sfm 30 {place} || printf refused; echo" for place in places]
            return output(running, "\n".join(lines)).split("\n")

        good, other = f"good.test at ::ffff:{SHARED}", f"other.test at ::ffff:{OTHER}"
        assert fetched("other.test", PRIVATE[0], f"{HOST}:{ECHO}") == [other, "refused", "refused"]
        # The largest policy. Without root, the kernel takes less of one at a time.
        many, apart = (
            [f"{IPv4Address(SPARE) + 4 * n + at}/31" for n in range(999)] for at in (0, 2)
        )
        running.update_network({"allow_out": ["good.test", *many], "deny_out": ["0.0.0.0/0"]})
        assert fetched("good.test", "other.test", OTHER) == [good, "refused", "refused"]
        assert server.refusals(running).keys() >= {"dns other.test", f"tcp {PRIVATE[0]}:80"}
        running.update_network({"allow_out": ["good.test", *many], "deny_out": [OTHER, *apart]})
        assert fetched("evil.test", OTHER) == [f"evil.test at ::ffff:{SHARED}", "refused"]

        template = Template().from_image(busybox).run_cmd("touch /f; chown 12:34 /f", user="root")
        server.build(template, "built", cpu_count=1, memory_mb=192)
        assert output(server.create("built"), "stat -c %u:%g /f /bin/busybox") == "12:34\n0:0"


@pytest.mark.slow
def test_the_example_runs(home):
    fewer = "import rollouts as r; r.ATTEMPTS = r.ATTEMPTS[::5]; r.main()"
    with serving(home) as server:
        print(server.log.read_text(), flush=True)
        job = run_in(
            home, sys.executable, "-c", fewer, PYTHONPATH=ROOT / "examples", **server.exports
        )
        print(job.stdout, job.stderr, flush=True)
        rewards = [line.split()[0] for line in job.stdout.splitlines()]
        assert (job.returncode, rewards) == (0, ["0.25", "0.25", "0.25", "1.00", "0.00"])
        assert status_of(server.process.pid)["Uid"][0] == str(UID)


@pytest.mark.slow
def test_the_benchmark_runs(home):
    small = "--rounds=1", "--heavy-rounds=1", "--scale=0.02", "--only=lifecycle", "--only=idle"
    result = run_in(home, *AENV, "bench", *small)
    assert result.returncode == 0, result.stderr
    assert re.search(r"resume.*\| +\d", result.stdout)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("world")
def test_unpacked_programs_set_up_from_nothing_and_give_the_image_roots_owners(
    home, sandbox, busybox
):
    def words(preamble):
        inside = as_user(home, MIRROR, root=BARE)
        return [*inside, "env", f"HOME={BARE_HOME}", "sh", "-c", f'{preamble}\nexec "$@"', "-"]

    def aenv(preamble, command):
        environment = clean_environment(AENV_HOME_PATH=home / "aenv", **variables)
        arguments = [*words(preamble), *AENV, command]
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    def listing(guest):
        found = output(guest, r"find / -xdev -printf '%p\t%u:%g %m\n'", user="root")
        return dict(line.split("\t") for line in found.splitlines())

    variables = {
        "AENV_DEPS_PATH": home / "deps",
        "AENV_DEBIAN_MIRROR": f"deb [trusted=yes] copy://{MIRROR} ./",
    }
    lacking = re.findall(r"unpack the package ([\w-]+)", aenv("", "doctor").stdout)
    assert set(lacking) == {
        *("qemu-system-x86", "slirp4netns", "nftables", "e2fsprogs", "kmod", "mmdebstrap")
    }
    finding = documented_steps()[1]
    result = aenv(finding, "setup")
    assert result.returncode == 0, result.stderr
    with serving(home, words(finding), **variables) as server:
        (child,) = fork(server.create())
        assert os.readlink(f"/proc/{server.vmm_of(child)}/exe").startswith(BARE_HOME)
        assert output(child, "curl -s good.test") == f"good.test at ::ffff:{SHARED}"
        assert output(child, "touch file; sudo id -un") == "root"
        ours, roots = listing(child), listing(sandbox)
        both = ours.keys() & roots.keys()
        assert {path: ours[path] for path in both} == {path: roots[path] for path in both}
        assert len(both) > 0.9 * len(roots)
        assert (ours["/etc/shadow"], ours["/usr/bin/chage"]) == (
            "root:shadow 640",
            "root:shadow 2755",
        )
        assert not [path for path in ours if "fakeroot" in path or "ld.so.preload" in path]
        server.build(Template().from_image(busybox), "converted", memory_mb=192)
        assert output(server.create("converted"), "echo ok") == "ok"
