"""deploy/install.sh, which here only ever runs in a Debian of the test's own."""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import zipfile

import httpx
import pytest
from e2b import Template
from harness.fetch import DEPS, ROOT
from harness.guest import output, script
from harness.images import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

INSTALL = "/checkout/deploy/install.sh"
KEY = "e2b_" + "5a" * 20
# Its guests are emulated twice over.
FRUGAL = (
    f"AENV_API_KEY={KEY} AENV_MACHINE_VCPU_COUNT=1 AENV_MACHINE_MEM_SIZE_MIB=256"
    " AENV_POOL_LOW_WATERMARK=0 AENV_POOL_HIGH_WATERMARK=0 AENV_ENVD_INIT_TIMEOUT_SECS=600"
)
CLIENT = """
    import http.client, json, sys
    port, method, path, body, headers = json.loads(sys.argv[1])
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, path, body, headers)
    answer = connection.getresponse()
    print(answer.status, answer.read().decode())
"""


@pytest.fixture
def host(debian):
    files = run("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard")
    for name in files.decode().splitlines():
        (target := debian / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target)
    return debian


def in_chroot(root, *command, **variables):
    inside = "unshare", "--pid", "--fork", f"--root={root}", "--mount-proc"
    environment = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", **variables}
    return subprocess.run([*inside, *command], env=environment, capture_output=True, text=True)


def install(root, *arguments, **variables):
    done = in_chroot(root, INSTALL, *arguments, **variables)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_mistake_is_named_and_installs_nothing(host):
    cases = {
        "nod": "unknown argument 'nod'",
        "--from": "need a value",
        "--from /etc/passwd": "not a checkout, a wheel or a git+ URL",
        "--purge": "only with uninstall",
        "uninstall gateway": "removes both",
        "gateway": "a gateway needs AENV_DATABASE_URL",
        "--python /bin/false": "not Python 3.11",
    }
    for arguments, cause in cases.items():
        done = in_chroot(host, INSTALL, *arguments.split())
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    assert not [*host.glob("opt/*"), *host.glob("etc/**/aenv*")]


def test_a_checkout_is_installed_and_outlives_a_broken_upgrade_and_its_data_an_uninstall(host):
    odd = 'a "b" $c `d` \\e'
    install(host, AENV_BACKEND_OSS_PREFIX=odd)
    settings = host / "etc/default/aenv"
    read_back = in_chroot(
        host, "sh", "-c", '. /etc/default/aenv; printf %s "$AENV_BACKEND_OSS_PREFIX"'
    )
    assert (read_back.stdout, settings.stat().st_mode & 0o777) == (odd, 0o600)
    assert (host / "etc/systemd/system/multi-user.target.wants/aenv.service").is_symlink()
    assert not (host / "checkout/src/agentenv/bin").exists()

    settings.write_text("AENV_POOL_LOW_WATERMARK=1\nAENV_VMM_DRIVER=qemu")
    install(host, AENV_POOL_LOW_WATERMARK="2")
    assert settings.read_text() == 'AENV_VMM_DRIVER=qemu\nAENV_POOL_LOW_WATERMARK="2"\n'
    assert len(list(host.glob("opt/aenv/releases/*"))) == 1

    (host / "agentenv-9-py3-none-any.whl").write_text("cut short")
    assert in_chroot(host, INSTALL, "--from", "/agentenv-9-py3-none-any.whl").returncode == 1
    assert "serve" in in_chroot(host, "/usr/local/bin/aenv", "--help").stdout

    (data := host / "var/lib/aenv/layers").mkdir(parents=True)
    install(host, "uninstall")
    assert not [*host.glob("opt/*"), *host.glob("etc/systemd/**/aenv*")]
    assert (data.exists(), settings.exists()) == (True, True)
    install(host, "uninstall", "--purge")
    assert (data.parent.exists(), settings.exists()) == (False, False)


def stock(root):
    """Two wheels, each with the directory that the script made of it: pip takes minutes in a VM."""
    build = "wheel", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"
    run(sys.executable, "-m", "pip", *build, "--wheel-dir", root / "old", ROOT)
    (wheel,) = shutil.copytree(root / "old", root / "new").iterdir()
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("agentenv/news.txt", "")
    for name in ("old", "new"):
        install(root, "--from", f"/{name}/{wheel.name}")
        (release,) = root.glob("opt/aenv/releases/*")
        release.rename(root / name / release.name)
        install(root, "uninstall", "--purge")
    shutil.rmtree(root / "wheelhouse")
    shutil.copytree(DEPS, root / "var/lib/aenv/deps")


def push_uncompressed(registry, root):
    run("tar", "--xattrs", "-C", root, "-cf", archive := root.with_suffix(".tar"), ".")
    place = httpx.post(f"http://{registry.host}/v2/host/blobs/uploads/").headers["location"]
    # From a file: httpx takes quadratic time over so many bytes.
    with open(archive, "rb") as file:
        digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
        file.seek(0)
        httpx.put(f"{place}&digest={digest}", content=file, timeout=900).raise_for_status()
    kind = "application/vnd.oci.image.layer.v1.tar"
    layer = {"mediaType": kind, "digest": digest, "size": archive.stat().st_size}
    registry.put_image("host:1", [layer], [digest])
    return f"{registry.host}/host:1"


class Vm:
    def __init__(self, sandbox):
        self._sandbox = sandbox

    def run(self, command):
        print("+", command[:200], flush=True)
        return output(self._sandbox, command, timeout=1800)

    def install(self, name, words):
        self.run(f"mkdir -p /opt/aenv/releases; mv /{name}/*/ /opt/aenv/releases || true")
        self.run(f"{words} --from /{name}/*.whl")

    def ask(self, method, path, body=None, headers=(), port=8000):
        headers = {"X-API-Key": KEY, "Content-Type": "application/json", **dict(headers)}
        request = shlex.quote(json.dumps([port, method, path, body, headers]))
        status, _, text = self.run(f"{script(CLIENT)} {request}").partition(" ")
        assert status.startswith("2"), text
        return text

    def main_pid(self, service="aenv"):
        return self.run(f"systemctl show --value --property MainPID {service}")

    def vmms(self):
        return self.run("cat /sys/fs/cgroup/*/aenv-sandboxes.service/aenv-*/*/cgroup.procs || true")

    def wait_until_it_serves(self):
        pause = "systemctl is-active aenv || exit; sleep 2"
        self.run(f"until grep -qs KEY /run/aenv/exports; do {pause}; done")


@pytest.fixture
def vm(host, server, registry):
    stock(host)
    template = Template().from_image(push_uncompressed(registry, host)).set_user("root")
    template = template.set_envs({"AENV_INIT": "systemd"}).set_ready_cmd("systemctl is-active dbus")
    server.build(template, "host", cpu_count=1, memory_mb=3072)
    sandbox = server.create("host", timeout=3600)
    yield Vm(sandbox)
    print(output(sandbox, "journalctl --no-pager --unit 'aenv*'"))


def test_under_systemd_a_sandbox_outlives_restarts_and_upgrades_and_a_stop_pauses_it(vm):
    vm.install("old", f"{FRUGAL} {INSTALL}")
    assert "E2B_API_URL" in vm.run("cat /run/aenv/exports")
    assert KEY not in vm.run("cat /run/aenv/exports; journalctl --no-pager")
    created = json.loads(vm.ask("POST", "/sandboxes", '{"templateID": "base", "timeout": 3000}'))
    path, note = f"/sandboxes/{created['sandboxID']}", "/files?path=/dev/shm/note"
    guest = {"E2b-Sandbox-Id": created["sandboxID"], "E2b-Sandbox-Port": "49983"}
    guest["X-Access-Token"] = created.get("envdAccessToken") or ""
    vm.ask("POST", note, "kept", guest | {"Content-Type": "application/octet-stream"})
    server, vmms = vm.main_pid(), vm.vmms()
    assert len(vmms.split()) == 1

    vm.install("old", INSTALL)
    assert vm.main_pid() == server

    vm.run("systemctl restart aenv")
    vm.wait_until_it_serves()
    assert vm.main_pid() != server
    assert (vm.vmms(), vm.ask("GET", note, None, guest)) == (vmms, "kept")

    old = vm.run("readlink /opt/aenv/current")
    vm.install("new", INSTALL)
    new = vm.run("readlink /opt/aenv/current")
    assert new != old
    assert new in vm.run(f"cat /proc/{vm.main_pid()}/cmdline")
    assert (vm.vmms(), vm.ask("GET", note, None, guest)) == (vmms, "kept")

    vm.run("systemctl stop aenv")
    assert vm.run("grep -ls AENV_PROCESS_DIRECTOR[Y] /proc/*/environ || true") == ""
    vm.install("new", INSTALL)
    assert json.loads(vm.ask("GET", path))["state"] == "paused"
    vm.ask("POST", f"{path}/connect", '{"timeout": 3000}')
    assert vm.ask("GET", note, None, guest) == "kept"

    vm.run(f"{INSTALL} uninstall")
    assert vm.run("systemctl list-units --plain --no-legend 'aenv*'; ls /opt") == ""
    assert vm.run("ls /var/lib/aenv/catalog.db /etc/default/aenv | wc -l") == "2"


def test_under_systemd_a_gateway_serves_without_root(vm):
    database = "AENV_DATABASE_URL=sqlite:////run/aenv-gateway/cluster.db"
    repository = "AENV_SNAPSHOT_STORE=/run/aenv-gateway/store"
    vm.install("old", f"AENV_API_KEY={KEY} {database} {repository} {INSTALL} gateway")
    assert vm.ask("GET", "/nodes", port=8080) == "[]"
    assert vm.run(f"stat --format %u /proc/{vm.main_pid('aenv-gateway')}") != "0"
    assert vm.run("ls /etc/systemd/system | grep aenv") == "aenv-gateway.service"
