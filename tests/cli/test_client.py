"""What holds for every client command: credentials, mistakes, imports and completion."""

import contextlib
import http.server
import json
import os
import re
import stat
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from harness.registries import free_port

from agentenv.cli.commands.images import read_list
from agentenv.errors import InvalidRequest

IDS = [f"ab{number:018x}" for number in range(3)]
# Runs the command as macOS would, with only the libraries that are installed there.
ON_MACOS = """
import ctypes, re, sys, tomllib, urllib.request
from importlib.abc import MetaPathFinder

class Absent(MetaPathFinder):
    def find_spec(self, name, *_):
        top, *rest = name.split(".")
        if top.startswith("agentenv"):
            if not re.fullmatch(OURS, name):
                raise SystemExit(f"imported {name}")
        elif top not in (*sys.stdlib_module_names, *LIBRARIES):
            raise ModuleNotFoundError(name)

OURS = (
    "agentenv_bench|agentenv(.errors|.cli.*|.client"
    "|.templates(.dockerfile.*|.oci(.references)?)?)?"
)
LIBRARIES = sys.argv.pop(1).split()
sys.meta_path.insert(0, Absent())
sys.platform = "darwin"
"""


@contextlib.contextmanager
def serving(answer):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for pair in {"Content-Length": len(body), **headers}.items():
                self.send_header(*pair)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def one_a_page(request):
    """Sandboxes whose IDs begin alike, which a real server would not have."""
    if request.headers["X-API-Key"] != "right":
        return 401, {}, json.dumps({"message": "the X-API-Key header is wrong"})
    at = int(parse_qs(urlsplit(request.path).query).get("nextToken", [0])[0])
    more = {"X-Next-Token": at + 1} if IDS[at + 1 :] else {}
    return 200, more, json.dumps([{"sandboxID": IDS[at]}])


@pytest.fixture
def url():
    with serving(one_a_page) as found:
        yield found


@pytest.fixture
def mocked(offline, url):
    return offline.using(E2B_API_URL=url, E2B_API_KEY="right")


def test_auth_saves_agentenvs_file_and_its_key_goes_nowhere_else(offline, url, tmp_path):
    assert "run `aenv auth`" in offline.complaint("ls")
    asking = offline.terminal("auth")
    asking.expect("URL")
    asking.type(f"{url}/\r")
    asking.expect("API key: ")
    asking.type("right\r")
    assert (asking.finish(), "right" in asking.screen) == (0, False)
    saved = tmp_path / "config" / "aenv" / "credentials"
    assert saved.read_text() == f'url = "{url}"\napi_key = "right"\n'
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    assert offline.using(E2B_API_KEY="for E2B's own service")("ls", "-q").split() == IDS
    assert "aenv auth" in offline.using(E2B_API_URL="http://127.0.0.1:1").complaint("ls")

    assert "refuses the API key" in offline.attempt("auth", input=f"{url}\nwrong\n").stderr
    assert f"correct {saved}" in offline.complaint("ls")
    saved.write_bytes(f"\ufeff# Mine\r\n\r\nurl = '{url}'\r\napi_key = 'right'\r\n".encode())
    assert len(offline.json("ls")) == 3
    saved.write_text("url = ")
    assert "is not valid TOML" in offline.complaint("ls")


def test_a_mistake_gets_one_line_with_its_fix(mocked):
    for arguments, status, fix in (
        (["lst"], 2, "Did you mean list?"),
        (["ls", "--outptu"], 2, "--output"),
        (["pause"], 2, "aenv pause --help"),
        (["pause", "ab"], 1, f"({', '.join(IDS)}); type more"),
        (["pull", "a", "--probe=1", "--ready-cmd=b"], 2, "only one of --ready-cmd and --probe"),
        (["port-forward", "ab", "80:"], 2, "LOCAL:REMOTE"),
        (["server", "--setup-host", "--runtime-user=a"], 1, "--setup-host and --runtime-user"),
        (["template", "rm", os.fsdecode(b"\xff")], 1, "is not valid utf-8"),
    ):
        assert fix in mocked.complaint(*arguments, status=status)
    down = mocked.using(E2B_API_URL=f"http://127.0.0.1:{free_port()}")
    assert re.search("refused.*`aenv serve` is running", down.complaint("ls"))
    assert "is not a URL" in mocked.using(E2B_API_URL="host:8000").complaint("ls")
    for answer, said in (
        ((200, {}, "<html>"), "is no sandbox server"),
        ((200, {"Content-Length": 99}, "[]"), "IncompleteRead"),
        ((500, {}, json.dumps({"message": "a\n\x1b[2J"})), r"a\n\x1b[2J"),
    ):
        with serving(lambda _, answer=answer: answer) as other:
            assert said in mocked.using(E2B_API_URL=other).complaint("ls")
    listing = mocked.spawn("ls")
    listing.stdout.close()
    assert (listing.wait(120), listing.stderr.read()) == (141, "")


def test_a_proxy_is_used_as_the_environment_says(offline, url):
    far = offline.using(E2B_API_URL="http://far.test", E2B_API_KEY="right", http_proxy=url)
    assert far("ls", "-q").split() == IDS


def test_clients_load_nothing_of_the_server_and_need_no_linux(mocked):
    def run(libraries, program, *arguments):
        command = [sys.executable, "-c", ON_MACOS + program, libraries, *arguments]
        return subprocess.run(command, env=mocked.environment, capture_output=True, text=True)

    entry = "from agentenv.cli.main import main; main()"
    listed = run("click", entry, "ls")
    assert (listed.stderr, len(json.loads(listed.stdout))) == ("", 3)
    refused = run("click", entry, "serve").stderr
    assert refused == "aenv: `aenv serve` needs Linux; run it there, and `aenv auth` here\n"
    everything = """
import pkgutil, agentenv.cli
for each in pkgutil.walk_packages(agentenv.cli.__path__, "agentenv.cli."):
    if each.name[13:] not in ("doctor", "serving", "repository"):
        __import__(each.name)
print(*sys.modules)
"""
    loaded = run("click e2b_dockerfile_utils h11", everything)
    assert (loaded.stderr, "agentenv.templates.dockerfile.plans" in loaded.stdout) == ("", True)


def test_bash_completes_commands_flags_and_ids(mocked):
    script = """
        eval "$(aenv completion bash)"
        complete_() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); COMPREPLY=(); _aenv_completion aenv
                      echo "${COMPREPLY[*]}"; }
        complete_ aenv re; complete_ aenv snap ls --sa; complete_ aenv cn ab
        E2B_API_KEY=wrong complete_ aenv cn ab
    """
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-c", script], env=mocked.environment | path)
    assert printed.decode().splitlines() == ["resume rewind", "--sandbox-id", " ".join(IDS), ""]
    assert "#compdef aenv" in mocked("completion", "zsh")
    assert "--command aenv" in mocked("completion", "fish")


@pytest.mark.parametrize(
    "content",
    [b"a:1\nb/c", b"\xef\xbb\xbfa:1\r\nb/c\r\n", b"# d\n\n a:1\t# e\n\nb/c \n", b"a:1\rb/c\r"],
)
def test_a_list_of_images_reads_the_same_however_it_was_saved(content):
    assert read_list(content, "list") == ["a:1", "b/c"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_list_in_another_encoding_is_refused(encoding):
    with pytest.raises(InvalidRequest, match="list is not UTF-8"):
        read_list("a:1".encode(encoding), "list")
