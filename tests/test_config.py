import os
import platform
import re
import runpy
from operator import attrgetter
from pathlib import Path

import pytest
from harness.fetch import ROOT

from agentenv import config
from agentenv.config import DEFAULT_HOME, setting_names
from agentenv.config.loading import load_settings, variable_for
from agentenv.errors import ConfigError


@pytest.fixture
def load(tmp_path):
    def load(content, **environ):
        path = tmp_path / "config.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(path, environ)

    return load


def test_a_variable_beats_the_file_which_beats_the_default(load):
    settings = load("[machine]\nvcpu_count = 4\nmem_size_mib = 256", AENV_MACHINE_VCPU_COUNT="8")
    machine = settings.machine
    assert (machine.vcpu_count, machine.mem_size_mib, machine.disk_size_mib) == (8, 256, 16384)
    assert settings.listen_address == ("127.0.0.1", 8000)


def test_paths_follow_the_home(load):
    settings = load('deps_path = "$AENV_HOME/d"', AENV_HOME_PATH="/srv/a")
    assert (settings.deps_path, settings.runtime_path) == (Path("/srv/a/d"), Path("/srv/a/run"))


PLAIN = 'home_path = "/srv/a"\n[machine]\nvcpu_count = 3\n'
COMMENTED = "# Ours\n\n" + PLAIN.replace("\n", "  # why\n\n \t\n")


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("text", [PLAIN, PLAIN.strip(), COMMENTED], ids=["plain", "cut", "noted"])
def test_a_file_reads_the_same_however_it_was_saved(load, text, newline, mark):
    settings = load(mark + text.replace("\n", newline))
    assert (settings.home_path, settings.machine.vcpu_count) == (Path("/srv/a"), 3)
    assert settings == load(PLAIN)


@pytest.mark.parametrize(
    "key",
    ["workers", "orchestrator.workers", "virtualization_mode", "envd.version", "tools.drive_path"],
)
def test_keys_that_do_not_apply_get_a_warning(load, caplog, key):
    assert load(f"{key} = 3") == load("")
    assert f"{key} does not apply" in caplog.text


def test_the_variable_for_workers_gets_a_warning(load, caplog):
    assert load("", AENV_WORKERS="4") == load("")
    assert "AENV_WORKERS does not apply" in caplog.text


@pytest.mark.parametrize(
    ("content", "environ", "cause"),
    [
        ("[machine]\nvcpus = 2", {}, "unknown key 'machine.vcpus'.*machine.vcpu_count"),
        ("[machin]\nvcpu_count = 2", {}, "unknown key 'machin.*machine"),
        ("\ufeffhome_pth = '/a'\r\n", {}, "unknown key 'home_pth'.*home_path"),
        ("[machine]\nvcpu_count = 0", {}, "machine.vcpu_count in .*config.toml"),
        ("[machine]\nvcpu_count = true", {}, "machine.vcpu_count in .*config.toml"),
        ("[machine", {}, "not valid TOML"),
        ("a = 1".encode("utf-16"), {}, "UTF-8"),
        ("", {"API_ADDR": "8000"}, "API_ADDR: must be HOST:PORT"),
        ("", {"AENV_PUBLIC_URL": "trainer:80"}, "AENV_PUBLIC_URL: must be a URL"),
        ("", {"AENV_MACHINE_MEM_SIZE_MIB": "1G"}, "AENV_MACHINE_MEM_SIZE_MIB"),
    ],
)
def test_a_mistake_is_named(load, content, environ, cause):
    with pytest.raises(ConfigError, match=cause):
        load(content, **environ)


MANUAL = (ROOT / "docs" / "configuration.md").read_text()
# The first two cells of each row of its tables: a setting, and its default.
ROWS = re.findall(r"^\| (?!Setting \|)`?(.*?)`? \| (.*?) \|", MANUAL, re.MULTILINE)
# The defaults that depend on the host: the manual's words, and their value for a count of CPUs.
HOST_DEFAULTS = {
    "machine.architecture": ("the host's", lambda cpus: platform.machine()),
    "pool.high_watermark": ("8 for each CPU, up to 10,000", lambda cpus: min(8 * cpus, 10_000)),
    "template.max_builds": ("half the CPUs, and at least 2", lambda cpus: max(cpus // 2, 2)),
    "network.uplink_processes": (
        "one for each 8 CPUs, and at least 1",
        lambda cpus: max(cpus // 8, 1),
    ),
}


def as_in_the_manual(value):
    if value in (None, "", ()):
        return "unset"
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    text = ",".join(value) if isinstance(value, tuple) else str(value)
    return f"`{text.replace(os.path.realpath(DEFAULT_HOME), '$AENV_HOME')}`"


def test_the_manual_has_one_row_for_each_setting_and_no_other():
    assert sorted(name for name, _ in ROWS) == sorted(setting_names())
    assert variable_for("machine.vcpu_count") in MANUAL


def test_the_manual_gives_each_default(load):
    settings = load("", AENV_HOME_PATH=DEFAULT_HOME)
    defaults = {name: as_in_the_manual(attrgetter(name)(settings)) for name in setting_names()}
    defaults |= {name: words for name, (words, _) in HOST_DEFAULTS.items()}
    assert dict(ROWS) == defaults | {"home_path": f"`{DEFAULT_HOME}`"}


@pytest.mark.parametrize("cpus", [1, 7, 64, 2000])
def test_the_defaults_that_depend_on_the_host_are_as_the_manual_says(monkeypatch, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cpus), raising=False)
    settings = runpy.run_path(config.__file__)["Settings"].model_construct()
    for name, (_, value_for) in HOST_DEFAULTS.items():
        assert attrgetter(name)(settings) == value_for(cpus), name
