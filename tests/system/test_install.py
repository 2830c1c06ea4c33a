"""The package as a user gets it: in a clean environment, far from the checkout."""

import contextlib
import importlib.metadata
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from harness.fetch import INSTALL_WHEELS, NPM_CACHE, ROOT
from harness.server import Server, clean_environment
from packaging.requirements import Requirement

OFFLINE = "--quiet", "--no-index", f"--find-links={INSTALL_WHEELS}"


def run(*command, cwd, **variables):
    environment = clean_environment(**variables)
    environment |= {"npm_config_cache": NPM_CACHE, "npm_config_userconfig": NPM_CACHE / "npmrc"}
    environment.pop("PYTHONPATH", None)
    return subprocess.check_output(list(map(str, command)), cwd=cwd, env=environment, text=True)


@pytest.fixture
def source(tmp_path):
    """Without what an earlier build has left in the checkout."""
    left = shutil.ignore_patterns(".*", "bin", "dist", "node_modules", "__pycache__")
    copy = shutil.copytree(ROOT, tmp_path / "source", ignore=left)
    shutil.copy(ROOT / ".gitignore", copy)
    return copy


def as_wheel(source):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-deps", source, cwd=source.parent)
    (wheel,) = source.parent.glob("agentenv-*.whl")
    return wheel


def as_git_url(source):
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        run("git", "-c", "user.name=a", "-c", "user.email=a@a.test", *arguments, cwd=source)
    return f"git+file://{source}"


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("form", [as_wheel, as_git_url])
def test_an_installation_serves_and_runs_the_main_job(source, tmp_path, monkeypatch, request, form):
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent, cwd=tmp_path)
    run(programs / "pip", "install", *OFFLINE, form(source), cwd=tmp_path)
    job = shutil.copy(source / "examples" / "rollouts.py", tmp_path)
    shutil.rmtree(source)

    monkeypatch.setattr(Server, "command", [programs / "aenv"])
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    server = request.getfixturevalue("own_server")(tmp_path / "home")
    ran = run(programs / "aenv", "run", "base", "echo", "hi", cwd=tmp_path, **server.exports)
    assert ran == "hi\n"
    assert server.process.args[0] == programs / "aenv"
    assert "Stay signed in" in server.request("GET", "/console", {}).text
    # Only now, so that the SDK's dependencies cannot stand in for any that the server lacks.
    run(programs / "pip", "install", *OFFLINE, "e2b", cwd=tmp_path)
    printed = run(programs / "python", job, cwd=tmp_path, **server.exports)
    rewards = [line.split()[0] for line in printed.splitlines()]
    assert (len(rewards), rewards[0], max(rewards)) == (17, "0.25", "1.00")


def test_off_linux_it_needs_only_pure_python(source):
    project = tomllib.loads((source / "pyproject.toml").read_text())
    wanted = *project["build-system"]["requires"], *project["project"]["dependencies"]
    assert [
        each.name
        for each in map(Requirement, wanted)
        if not each.marker or each.marker.evaluate({"sys_platform": "darwin"})
    ] == ["hatchling", "click", "e2b-dockerfile-utils", "h11", "rich"]
    build = "import sys, hatchling.build as b; sys.platform = 'darwin'; print(b.build_wheel('.'))"
    name = run(sys.executable, "-c", build, cwd=source).strip()
    assert name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(source / name) as wheel:
        assert "agentenv/cli/commands/sandboxes.py" in wheel.namelist()
        assert not [each for each in wheel.namelist() if each.startswith("agentenv/bin/")]


def test_the_light_client_is_pure_python_and_needs_nothing_of_the_servers(source, fake, tmp_path):
    build = "import hatchling.build as b; print(b.build_wheel('.'))"
    name = run(sys.executable, "-c", build, cwd=source / "client").strip()
    version = tomllib.loads((source / "pyproject.toml").read_text())["project"]["version"]
    assert name == f"agentenv_client-{version}-py3-none-any.whl"
    with zipfile.ZipFile(source / "client" / name) as wheel:
        wheel.extractall(tmp_path / "site")
    # Only what it declares, and what that needs in turn, can be imported beside it.
    project = tomllib.loads((source / "client" / "pyproject.toml").read_text())["project"]
    needed = list(map(Requirement, project["dependencies"]))
    for each in needed:
        installed = importlib.metadata.distribution(each.name)
        for top in {path.parts[0] for path in installed.files} - {"..", "__pycache__"}:
            with contextlib.suppress(FileExistsError):
                (tmp_path / "site" / top).symlink_to(installed.locate_file(top))
        more = map(Requirement, installed.requires or ())
        needed += [new for new in more if not new.marker or new.marker.evaluate({"extra": ""})]
    assert not {"numpy", "fastapi", "SQLAlchemy"} & {each.name for each in needed}

    def light(*arguments):
        variables = clean_environment(**fake.exports, PYTHONPATH=tmp_path / "site")
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(command, cwd="/", env=variables, capture_output=True, text=True)

    program = """
import e2b
from agentenv import sdk
from agentenv.sdk import aio
from agentenv.cli.transfer import build_context
print(sdk.run(e2b.Sandbox.create(), "echo hi").stdout, end="")
"""
    assert (ran := light("-c", program)).stdout == "hi\n", ran.stderr
    assert "transcript" in (listed := light("-m", "agentenv", "--help")).stdout, listed.stderr
    assert light("-m", "agentenv", "ls", "-q").stdout.split() == fake.sandbox_ids()
    assert light("-m", "agentenv", "-V").stdout == f"aenv {version}\n"
    assert "this is only the client" in light("-m", "agentenv", "serve").stderr
