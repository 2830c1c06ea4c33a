"""Runs the unprivileged process that reads and writes file systems."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agentenv.errors import HostError, ImageError, StorageError
from agentenv.ext4.writing import FEATURES
from agentenv.images import tools
from agentenv.layers import lsmt
from agentenv.layers.conversion import layer_from_raw
from agentenv.layers.extents import SOURCE, Table, make_extents, stack


async def _work(job: dict[str, Any], fds: Sequence[int]) -> dict[str, Any]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "agentenv.ext4.worker"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        pass_fds=fds,
        start_new_session=True,
    )
    try:
        said, complaint = await process.communicate(json.dumps(job).encode())
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if process.returncode:
        last_words = complaint[-1000:].decode(errors="replace")
        raise HostError(f"the converter ended with status {process.returncode}: {last_words!r}")
    answer: dict[str, Any] = json.loads(said)
    if "errno" in answer:
        raise StorageError.from_errno(answer["errno"], answer["error"])
    if "error" in answer:
        raise ImageError(answer["error"])
    return answer


def make_empty(layer: Path, size_mib: int) -> None:
    """Blocks. A bottom layer with a file system that `unpack` can fill."""
    raw = layer.with_suffix(".raw")
    options = ["-O", FEATURES, "-i", "16384", "-E", f"{tools.LAZY},root_owner=0:0"]
    try:
        tools.make_file_system(raw, size_mib, options)
        layer_from_raw(raw, layer)
    finally:
        raw.unlink(missing_ok=True)


async def unpack(archive: Path, lower: Table, size: int, layer: Path) -> str:
    """Makes the layer that applies an archive to a stack. Returns the digest of the plain tar."""
    with contextlib.ExitStack() as files:

        def opened(path: Path | str, mode: str) -> int:
            return files.enter_context(open(path, mode)).fileno()

        fds = [opened(path, "rb") for path in lower.sources]
        extents = lower.extents.copy()
        extents[:, SOURCE] = np.array(fds)[extents[:, SOURCE]]
        ends = {"input": opened(archive, "rb"), "output": opened(layer, "wb")}
        job = {"kind": "unpack", "lower": extents.tolist(), "is_first": len(fds) == 1, **ends}
        limits = {"limit": size, "position": lsmt.HEADER_SIZE}
        answer = await _work(job | limits, [*fds, *ends.values()])

    def seal() -> None:
        runs = [np.array(run, np.int64).T for run in answer["runs"]]
        merged = stack([Table((), make_extents(run[0], run[1], 0, run[2])) for run in runs])
        lsmt.seal(layer, lsmt.Index(size, merged.extents))

    await asyncio.to_thread(seal)
    return str(answer["digest"])


async def pack(disk: Path, archive: Path) -> str:
    """Writes a disk's files as a gzipped tar. Returns the digest of the plain tar."""
    with (
        await asyncio.to_thread(disk.open, "rb", 0) as source,
        await asyncio.to_thread(archive.open, "wb") as target,
    ):
        ends = {"input": source.fileno(), "output": target.fileno()}
        return str((await _work({"kind": "pack", **ends}, list(ends.values())))["digest"])
