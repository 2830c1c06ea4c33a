"""A shell in a VMM's place."""

import contextlib
import shutil
from pathlib import Path

import pytest

from agentenv.host.cgroups import Cgroups
from agentenv.host.confinement import Shared
from agentenv.host.jail import Jailer, Program, runtime_of
from agentenv.host.namespaces import NetworkNamespace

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
    files = {"given": Shared(tmp_path / "given")}
    for program in PROGRAMS:
        files |= runtime_of(program)
    with (
        contextlib.closing(Cgroups.open(tmp_path / "cgroups")) as cgroups,
        contextlib.closing(NetworkNamespace.create()) as network,
    ):
        jail = await Jailer(tmp_path / "jails", cgroups, 100_000).create()
        await jail.start(Program([str(PROGRAMS[0]), "-c", command], files), network)
        await jail.process.exited.wait()
        last_words = jail.process.last_words()
        await jail.destroy()
        assert not cgroups.names()
    assert said in last_words
    assert (tmp_path / "given").read_text() == "shared"
