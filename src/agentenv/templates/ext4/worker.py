"""The unprivileged process that does one job on a file system.

It reads the job from stdin and answers on stdout, both in JSON, and works on files that its parent
has opened.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import mmap
import os
import resource
import struct
import sys
from typing import Any

from isal import igzip

from agentenv.errors import ImageError
from agentenv.host import confinement, probes, seccomp
from agentenv.templates.ext4 import index, patches, selecting
from agentenv.templates.ext4.comparing import Comparison
from agentenv.templates.ext4.journal import Replayed
from agentenv.templates.ext4.layers import pack, unpack
from agentenv.templates.ext4.reading import ROOT, Reader, load_library
from agentenv.templates.ext4.streams import Stream
from agentenv.templates.ext4.writing import Draft, Writer

_NOBODY = 65534
_MAX_MEMORY_BYTES = 4 << 30
_CHUNK_BYTES = 32 * 1024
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
        self._chunk = functools.lru_cache(1024)(lambda at: os.pread(fd, _CHUNK_BYTES, at))

    def read(self, offset: int, length: int) -> bytes:
        if offset + length >= 1 << 62:
            raise ImageError("the file system is damaged: it names a block far past its end")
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


def _archive(job: dict[str, Any]) -> dict[str, Any]:
    files = Reader(Replayed(_Disk(job["input"])))
    path = files.absolute(os.fsencode(job["path"]), os.fsencode(job["user"]))
    top = files.find(files.real_path(path))
    if not top:
        return {"is_found": False}
    with open(job["output"], "wb") as output:
        output.writelines(pack(files, top, is_layer=False))
    return {"is_found": True}


def _index(job: dict[str, Any]) -> dict[str, Any]:
    with open(job["output"], "wb") as output:
        output.write(index.build(Reader(Replayed(_Disk(job["input"])))))
    return {}


def _comparison(job: dict[str, Any]) -> Comparison:
    known = None
    if "index" in job:
        known = index.Index(memoryview(mmap.mmap(job["index"], 0, prot=mmap.PROT_READ)))
    return Comparison(_Disk(job["old"]), _Disk(job["new"]), map(tuple, job["unlike"]), known)


def _compare(job: dict[str, Any]) -> dict[str, Any]:
    found = itertools.islice(_comparison(job).changes(job["path"].encode()), job["limit"])
    return {"differences": [change.describe() for change in found]}


def _patch(job: dict[str, Any]) -> dict[str, Any]:
    comparison, path = _comparison(job), job["path"].encode().rstrip(b"/")
    base = patches.base_for(comparison, path)
    patch, is_cut = patches.patch_of(comparison.changes(path), base)
    return {"patch": patch, "is_cut": is_cut, "base": base.decode(errors="backslashreplace") or "/"}


def _carry(job: dict[str, Any]) -> dict[str, Any]:
    comparison = _comparison(job)
    directory = comparison.old.absolute(os.fsencode(job["directory"]), os.fsencode(job["user"]))
    selection = selecting.Selection(comparison.old, directory, job["include"], job["files"])
    with open(job["output"], "wb") as spool:
        carried = selecting.carry(comparison, selection, spool)
    return {"carried": vars(carried), "files": list(map(os.fsdecode, selection.files))}


_JOBS = {
    "unpack": _unpack,
    "pack": _pack,
    "archive": _archive,
    "index": _index,
    "compare": _compare,
    "patch": _patch,
    "carry": _carry,
}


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
    if seconds := job.get("cpu_seconds"):
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _give_up_privileges()
    try:
        answer = _JOBS[job["kind"]](job)
    except ImageError as error:
        answer = {"error": str(error)}
    except (struct.error, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        if job["kind"] == "unpack":
            raise
        # Root in a guest can write anything to its disk, and must not gain a second try by that.
        answer = {"error": f"the file system is damaged: {error}"}
    except MemoryError:
        answer = {"error": f"it needs more than {_MAX_MEMORY_BYTES >> 30} GiB of memory"}
    except OSError as error:
        answer = {"error": str(error), "errno": error.errno}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
