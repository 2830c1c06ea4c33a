"""The unprivileged process that does one job on a file system.

It reads the job from stdin and answers on stdout, both in JSON, and works on files that its parent
has opened.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import resource
import sys
from typing import Any

from isal import igzip

from agentenv.errors import ImageError
from agentenv.host import confinement, probes, seccomp
from agentenv.templates.ext4.comparing import Comparison
from agentenv.templates.ext4.layers import pack, unpack
from agentenv.templates.ext4.reading import ROOT, Reader, load_library
from agentenv.templates.ext4.streams import Stream
from agentenv.templates.ext4.writing import Draft, Writer

_NOBODY = 65534
_MAX_MEMORY_BYTES = 4 << 30
_CHUNK_BYTES = 128 * 1024
# The calls that would reach the user's other processes, which have the same uid.
_CALLS_ON_OTHERS = """
    io_uring_setup ioprio_set kill migrate_pages move_pages pidfd_open prlimit64 rt_sigqueueinfo
    rt_tgsigqueueinfo sched_setaffinity sched_setattr sched_setparam sched_setscheduler setpriority
    shmat socket socketpair tgkill tkill
"""


def _unpack(job: dict[str, Any]) -> dict[str, Any]:
    with (
        open(job["input"], "rb") as source,
        open(job["output"], "wb", buffering=1 << 20) as output,
        contextlib.closing(Stream(source, job["limit"])) as stream,
    ):
        output.seek(job["position"])
        draft = Draft(job["lower"], output)
        files = Writer(draft)
        if job["is_first"]:
            files.remove(ROOT, b"lost+found")
        unpack(stream, files)
        files.close()
        return {"digest": stream.digest(), "runs": draft.finish()}


class _Disk:
    """A snapshot's disk, read through a small cache."""

    def __init__(self, fd: int) -> None:
        self._chunk = functools.lru_cache(256)(lambda at: os.pread(fd, _CHUNK_BYTES, at))

    def read(self, offset: int, length: int) -> bytes:
        pieces = (
            self._chunk(at)[max(0, offset - at) : offset + length - at]
            for at in range(offset - offset % _CHUNK_BYTES, offset + length, _CHUNK_BYTES)
        )
        return b"".join(pieces)

    def write(self, offset: int, data: bytes) -> None:
        raise ImageError("a snapshot's disk cannot be written")


def _pack(job: dict[str, Any]) -> dict[str, Any]:
    digest = hashlib.sha256()
    with (
        open(job["output"], "wb") as output,
        igzip.IGzipFile("", "wb", 2, output, 0) as compressed,  # type: ignore[no-untyped-call]
    ):
        for piece in pack(Reader(_Disk(job["input"]))):
            digest.update(piece)
            compressed.write(piece)  # type: ignore[no-untyped-call]
    return {"digest": f"sha256:{digest.hexdigest()}"}


def _compare(job: dict[str, Any]) -> dict[str, Any]:
    comparison = Comparison(_Disk(job["old"]), _Disk(job["new"]), job["unlike"])
    found = comparison.differences(job["path"].encode())
    return {"differences": list(itertools.islice(found, job["limit"]))}


def _give_up_privileges() -> None:
    if probes.is_rootless() and probes.is_privileged():
        rules = seccomp.JAIL + tuple(map(seccomp.Rule, _CALLS_ON_OTHERS.split()))
        instructions = seccomp.compiled_filter(rules)
        # A directory in which nothing can be made, and which need not be cleared away.
        os.chroot("/proc/self/fdinfo")
        os.chdir("/")
        confinement.drop_privileges(os.geteuid(), instructions)
    elif os.getuid() == 0:
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)


def main() -> None:
    """Give up all privileges, do the job, and print the answer."""
    job = json.load(sys.stdin)
    load_library()
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    _give_up_privileges()
    try:
        answer = {"unpack": _unpack, "pack": _pack, "compare": _compare}[job["kind"]](job)
    except ImageError as error:
        answer = {"error": str(error)}
    except MemoryError:
        answer = {"error": f"it needs more than {_MAX_MEMORY_BYTES >> 30} GiB of memory"}
    except OSError as error:
        answer = {"error": str(error), "errno": error.errno}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
