"""Runs the unprivileged process that reads and writes file systems."""

import asyncio
import contextlib
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agentenv.errors import HostError, ImageError, StorageError
from agentenv.storage.layers import lsmt
from agentenv.storage.layers.extents import SOURCE, ExtentTable, make_extents, stack
from agentenv.storage.layers.lsmt import layer_from_raw
from agentenv.templates import tools
from agentenv.templates.ext4.writing import FEATURES

# How a worker ends that a damaged file system has led astray.
_CRASHES = signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE


async def run_python(
    arguments: Sequence[str], job: object, fds: Sequence[int] = ()
) -> tuple[int, bytes, bytes]:
    """Run Python with a job as JSON on its stdin, and return its status, stdout and stderr."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", *arguments),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        pass_fds=fds,
        start_new_session=True,
    )
    try:
        output, complaint = await process.communicate(json.dumps(job).encode())
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        status = await process.wait()
    return status, output, complaint


async def run_worker(job: dict[str, Any], fds: Sequence[int]) -> dict[str, Any]:
    """Have a worker do a job on open files. It raises ImageError for what they hold."""
    status, output, complaint = await run_python(["-m", "agentenv.templates.ext4.worker"], job, fds)
    if status == -signal.SIGXCPU:
        raise ImageError(f"reading the file system takes over {job['cpu_seconds']} s")
    if -status in _CRASHES:
        raise ImageError("the file system is damaged: its reader has crashed")
    if status:
        log_tail = complaint[-1000:].decode(errors="replace")
        raise HostError(f"the converter ended with status {status}: {log_tail!r}")
    answer: dict[str, Any] = json.loads(output)
    if "errno" in answer:
        raise StorageError.from_errno(answer["errno"], answer["error"])
    if "error" in answer:
        raise ImageError(answer["error"])
    return answer


def make_empty(layer: Path, size_mib: int) -> None:
    """Write a bottom layer with an empty file system that `unpack` can fill. It blocks."""
    raw = layer.with_suffix(".raw")
    options = ["-O", FEATURES, "-i", "16384", "-E", f"{tools.LAZY},root_owner=0:0"]
    try:
        tools.make_file_system(raw, size_mib, options)
        layer_from_raw(raw, layer)
    finally:
        raw.unlink(missing_ok=True)


async def unpack(archive: Path, lower: ExtentTable, size: int, layer: Path) -> str:
    """Write the layer that applies an archive to a stack, and return the plain tar's digest."""
    with contextlib.ExitStack() as files:

        def opened(path: Path | str, mode: str) -> int:
            return files.enter_context(open(path, mode)).fileno()

        fds = [opened(path, "rb") for path in lower.sources]
        extents = lower.extents.copy()
        extents[:, SOURCE] = np.array(fds)[extents[:, SOURCE]]
        ends = {"input": opened(archive, "rb"), "output": opened(layer, "wb")}
        job = {"kind": "unpack", "lower": extents.tolist(), "is_first": len(fds) == 1, **ends}
        limits = {"limit": size, "position": lsmt.HEADER_SIZE}
        answer = await run_worker(job | limits, [*fds, *ends.values()])

    def seal() -> None:
        runs = [np.array(run, np.int64).T for run in answer["runs"]]
        merged = stack([ExtentTable((), make_extents(run[0], run[1], 0, run[2])) for run in runs])
        lsmt.seal(layer, lsmt.Index(size, merged.extents))

    await asyncio.to_thread(seal)
    return str(answer["digest"])


async def pack(disk: Path, archive: Path) -> str:
    """Write a disk's files as a gzipped tar, and return the plain tar's digest."""
    with (
        await asyncio.to_thread(disk.open, "rb", 0) as source,
        await asyncio.to_thread(archive.open, "wb") as target,
    ):
        ends = {"input": source.fileno(), "output": target.fileno()}
        return str((await run_worker({"kind": "pack", **ends}, list(ends.values())))["digest"])
