"""A shell in a VMM's place."""

import contextlib
import shutil
from pathlib import Path

import pytest

from agentenv.host.cgroups import Cgroups, Limits
from agentenv.host.confinement import BindMount
from agentenv.host.jail import Jailer, Program, runtime_of
from agentenv.host.linux import NetworkNamespace

pytestmark = pytest.mark.root

PROGRAMS = [Path(shutil.which(name)).resolve() for name in ("bash", "unshare")]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("read text </given; echo $text as $$; echo own >/run/f", "exit status 0: shared as 1"),
        ("echo changed >/given", "Read-only file system"),
        ("echo new >/made", "Permission denied"),
        (": </dev/tcp/127.0.0.1/1", "socket: Operation not permitted"),
        (f"{PROGRAMS[1]} --user true", "unshare failed: Operation not permitted"),
    ],
)
async def test_a_jailed_program_has_only_what_it_was_given(tmp_path, command, said):
    (tmp_path / "given").write_text("shared")
    (tmp_path / "given").chmod(0o666)
    files = {"given": BindMount(tmp_path / "given")}
    for program in PROGRAMS:
        files |= runtime_of(program)
    with (
        contextlib.closing(Cgroups.open(tmp_path / "cgroups")) as cgroups,
        contextlib.closing(NetworkNamespace.create()) as network,
    ):
        jail = await Jailer(tmp_path / "jails", cgroups, 100_000).create()
        await jail.start(Program([str(PROGRAMS[0]), "-c", command], files), network)
        await jail.process.exited.wait()
        summary = jail.process.exit_summary()
        await jail.destroy()
        assert not cgroups.names()
    assert said in summary
    assert (tmp_path / "given").read_text() == "shared"


@pytest.mark.parametrize(("width", "is_killed"), [(1 << 10, False), (1 << 28, True)])
async def test_a_jail_tells_whether_its_program_was_killed_for_memory(tmp_path, width, is_killed):
    command = f"until [ -e /go ]; do :; done; printf -v text %{width}s"
    with (
        contextlib.closing(Cgroups.open(tmp_path / "cgroups")) as cgroups,
        contextlib.closing(NetworkNamespace.create()) as network,
    ):
        jail = await Jailer(tmp_path / "jails", cgroups, 100_000).create()
        program = Program([str(PROGRAMS[0]), "-c", command], runtime_of(PROGRAMS[0]))
        await jail.start(program, network)
        await jail.limit(Limits(cpus=1, memory_bytes=16 << 20, tasks=10))
        await jail.write("go", b"")
        await jail.process.exited.wait()
        verdict = jail.was_killed_for_memory()
        await jail.destroy()
    assert (jail.process.status, verdict) == (-9 if is_killed else 0, is_killed)


def test_two_homes_that_are_seen_at_one_path_have_cgroups_of_their_own(tmp_path):
    (home := tmp_path / "home").mkdir()
    with contextlib.closing(Cgroups.open(home / "cgroups")) as first:
        home.rename(tmp_path / "another container's")
        home.mkdir()
        Cgroups.open(home / "cgroups").close()
        assert first.memory_group.is_dir()
