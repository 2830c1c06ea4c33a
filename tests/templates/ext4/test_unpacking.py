"""Layers through ext4 and back out, against what umoci makes of them. No VM takes part."""

import asyncio
import gzip
import os
import subprocess
import sys
import tarfile

import pytest
import zstandard
from harness.images import Layout, entry, run, tar_of, tree, unpacked
from harness.overlaybd import layers_of
from hypothesis import given, settings
from hypothesis import strategies as st

from agentenv.errors import ImageError
from agentenv.host.probes import find_program
from agentenv.storage.layers import lsmt
from agentenv.templates.oci import workers

# For umoci and e2fsck, and to unpack devices.
pytestmark = pytest.mark.root


def convert(directory, *layers):
    """A raw disk that e2fsck has accepted."""
    tars = [directory / f"{number}.tar" for number in range(len(layers))]
    for tar, layer in zip(tars, layers, strict=True):
        tar.write_bytes(layer)
    with open(directory / "disk", "wb") as disk:
        disk.truncate(1 << 30)
        for path in layers_of(tars, directory, 1024):
            content = path.read_bytes()
            for offset, length, _, position in lsmt.read_index(path).extents.tolist():
                os.pwrite(disk.fileno(), content[position : position + length], offset)
    subprocess.run([find_program("e2fsck"), "-fn", disk.name], check=True)
    return directory / "disk"


def ours(directory, *layers):
    asyncio.run(workers.pack(convert(directory, *layers), directory / "packed"))
    layout = Layout(directory / "ours").add(gzip.decompress((directory / "packed").read_bytes()))
    return tree(unpacked(layout.image, directory / "our-bundle"))


def umocis(directory, *layers):
    layout = Layout(directory / "theirs")
    for layer in layers:
        layout.add(layer)
    return tree(unpacked(layout.image, directory / "their-bundle"))


def test_every_kind_of_entry_comes_out_as_under_umoci(tmp_path, odd_layers):
    assert ours(tmp_path, *odd_layers) == umocis(tmp_path, *odd_layers)


def test_a_large_directory_grows_and_shrinks(tmp_path):
    names = [f"many/{number}-{'x' * (number % 200)}" for number in range(20_000)]
    layers = (
        tar_of(*(entry(name) for name in names)),
        tar_of(*(entry(name.replace("/", "/.wh.")) for name in names[::100]), entry("many/new")),
    )
    convert(tmp_path, *layers)
    asyncio.run(workers.pack(tmp_path / "disk", tmp_path / "packed"))
    with tarfile.open(tmp_path / "packed") as packed:
        found = {name[2:] for name in packed.getnames()}
    assert found == {"", "many", "many/new", *names} - set(names[::100])


_paths = st.lists(st.sampled_from("abc"), min_size=1, max_size=2).map("/".join)


@st.composite
def _layers(draw):
    """Directories have one letter, and the other things in them have two."""
    entries = []
    for path in draw(st.lists(_paths, max_size=8)):
        inside = f"{path}/{draw(st.sampled_from(['ff', 'gg']))}"
        choices = [
            [entry(path, kind="directory", mode=draw(st.sampled_from([0o700, 0o2775])))],
            [entry(inside, draw(st.binary(max_size=3)) * 3000)],
            [entry(inside, "x" * draw(st.sampled_from([59, 60])), "symlink")],
            [entry(inside, b"linked"), entry(f"{inside}2", inside, "link")],
            [entry(f"{path}/.wh..wh..opq")],
            [entry(f"{path}/.wh.{draw(st.sampled_from(['a', 'ff']))}")],
        ]
        # What a whiteout does to a directory that is not there is left open.
        entries += [entry(part, kind="directory") for part in (path[0], path)]
        entries += draw(st.sampled_from(choices))
    return tar_of(*sorted(entries, key=lambda each: ".wh." not in each[0].name))


@settings(max_examples=15)
@given(layers=st.lists(_layers(), min_size=2, max_size=3))
def test_any_layers_come_out_as_under_umoci(tmp_path, layers):
    (directory := tmp_path / str(len(os.listdir(tmp_path)))).mkdir()
    assert ours(directory, *layers) == umocis(directory, *layers)


def test_no_path_leads_out_of_the_image(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "victim").write_text("untouched")
    layer = tar_of(
        entry(f"../../..{outside}/climbed", b"1"),
        entry(f"{outside}/victim", b"2"),
        entry("door", str(outside), "symlink"),
        entry("door/through", b"3"),
        entry("up", f"../../../../..{outside}", "symlink"),
        entry("hard", "up/victim", "link"),
    )
    inside = ours(tmp_path, layer, tar_of(entry("door/.wh.climbed")))
    assert [path.name for path in outside.iterdir()] == ["victim"]
    assert (outside / "victim").read_text() == "untouched"
    below = {name.rpartition("/")[2] for name in inside if name.startswith(f"{outside}/"[1:])}
    assert below == {"victim", "through"}


def test_it_works_without_root(tmp_path, monkeypatch):
    """The worker gives root up in any case. Here its parent has none to give."""
    (tmp_path / "layer.tar").write_bytes(tar_of(entry("dev/null", kind="char", devmajor=1, uid=7)))
    code = (
        "import os, pathlib, sys; from harness.overlaybd import layers_of; assert os.getuid();"
        "layers_of([pathlib.Path('layer.tar')], pathlib.Path(), 1024)"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    run("unshare", "--map-user=1000", "--map-group=1000", sys.executable, "-c", code)
    assert len(lsmt.read_index(tmp_path / "1.lsmt").extents)


def zeros(size):
    member = tarfile.TarInfo("zeros")
    member.size = size
    piece = zstandard.compress(bytes(64 << 20))
    return zstandard.compress(member.tobuf()) + piece * (size >> 26)


def huge_header():
    member = tarfile.TarInfo("pax")
    member.type, member.size = tarfile.XHDTYPE, 1 << 32
    return member.tobuf(tarfile.GNU_FORMAT) + bytes(4096)


FINE = tar_of(entry("a", b"a" * 5000), entry("b", b"b"))


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda: zeros(2 << 30), "at 'zeros': it unpacks to more than 1024 MiB"),
        (huge_header, "a tar header claims"),
        (lambda: FINE[:3000], "at 'a': its archive is cut short"),
        (lambda: FINE[:5632] + b"garbage" + FINE[5639:], "damaged"),
        (lambda: gzip.compress(FINE)[:-20], "cannot be decompressed"),
        (lambda: b"<html>", "no tar archive"),
        (lambda: tar_of(entry("a", "b", "link")), "hard link to 'b', which is no file"),
        (lambda: tar_of(entry("a"), entry("a/b")), "goes through a file"),
        (lambda: tar_of(entry("a", "a", "symlink"), entry("a/b")), "loop of symbolic links"),
        (lambda: tar_of(entry("x" * 256)), "name is too long"),
    ],
)
def test_a_bad_layer_is_refused_with_the_cause(tmp_path, layer, cause):
    with pytest.raises(ImageError, match=cause):
        convert(tmp_path, layer())
