import os
import re
import socket
import stat
import subprocess

import pytest
from harness.fetch import DEPS, ROOT
from harness.server import AENV, Server, clean_environment

pytestmark = pytest.mark.root


def aenv(home, *arguments, command=AENV, **variables):
    environment = clean_environment(**{"AENV_HOME_PATH": home, "AENV_DEPS_PATH": DEPS, **variables})
    return subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True)


def test_a_second_run_of_the_script_is_offline_and_adds_nothing(tmp_path):
    scripted = aenv(tmp_path, "--help", command=[ROOT / "scripts" / "run"])
    assert (scripted.returncode, scripted.stderr) == (0, "")
    assert scripted.stdout == aenv(tmp_path, "--help").stdout


def test_setup_shows_progress_and_works_once(tmp_path):
    first, second = aenv(tmp_path, "setup"), aenv(tmp_path, "setup")
    assert (first.returncode, second.returncode, first.stdout) == (0, 0, ""), first.stderr
    assert "Booting the base template" in first.stderr
    assert "Booting" not in second.stderr
    assert not Server(tmp_path).helpers()
    assert not (tmp_path / "secrets" / "node-key").exists()


def test_setup_without_a_mirror_says_what_to_set_and_leaves_no_half(tmp_path):
    deps = tmp_path / "deps"
    result = aenv(
        tmp_path, "setup", AENV_DEPS_PATH=deps, AENV_DEBIAN_MIRROR=f"copy://{tmp_path}/no"
    )
    assert result.returncode == 1
    assert "set debian.mirror" in result.stderr
    assert os.listdir(deps) == []


def test_doctor_says_what_will_be_used_or_how_to_fix_it(tmp_path):
    healthy = aenv(tmp_path, "doctor")
    assert healthy.returncode == 0
    assert "QEMU" in healthy.stdout
    broken = aenv(tmp_path, "doctor", AENV_QEMU_BINARY_PATH="/bin/true")
    assert broken.returncode == 1
    assert "is not QEMU; install QEMU 7.2 or later" in broken.stdout


def test_an_old_host_kernel_gets_only_a_warning(tmp_path):
    result = aenv(tmp_path, "doctor", command=["setarch", "--uname-2.6", *AENV])
    assert result.returncode == 0
    assert re.search(r"^warning +host kernel +2\.6\.\S+ is older than 6\.9", result.stdout, re.M)


def test_a_repository_that_cannot_be_used_gets_one_line_and_starts_nothing(tmp_path, faults):
    wrong = faults.variables | {
        "AENV_BACKEND_OSS_ACCESS_KEY_SECRET": "wrong",
        "API_ADDR": "127.0.0.1:0",
    }
    for command in ("doctor", "serve", "gc", "verify"):
        result = aenv(tmp_path, command, **wrong)
        said = (result.stdout or result.stderr).splitlines()[-1]
        assert (result.returncode, "refuses: SignatureDoesNotMatch" in said) == (1, True)
    assert not Server(tmp_path).helpers()
    assert "there is no repository at" in aenv(tmp_path, "gc").stderr


def test_a_taken_port_gets_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = aenv(tmp_path, "serve", API_ADDR=f"127.0.0.1:{taken.getsockname()[1]}")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("aenv: cannot listen on 127.0.0.1:")


def test_serve_generates_a_private_key_and_points_every_url_here(server):
    stored = server.home / "secrets" / "api-key"
    assert (stored.read_text().strip(), stat.S_IMODE(stored.stat().st_mode)) == (server.key, 0o600)
    urls = [server.exports[f"E2B_{name}_URL"] for name in ("API", "SANDBOX", "VOLUME_API")]
    assert urls == [server.url] * 3


def test_serve_prints_the_key_and_the_public_url_that_it_is_given(own_server):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = own_server(
        API_ADDR=f"127.0.0.1:{port}",
        AENV_PUBLIC_URL=f"http://localhost:{port}/",
        AENV_API_KEY="e2b_1f",
    )
    assert (server.url, server.key) == (f"http://localhost:{port}", "e2b_1f")
    assert server.create().is_running()
    assert not (server.home / "secrets" / "api-key").exists()
