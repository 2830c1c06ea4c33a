"""Short ways to ask a guest something."""

import shlex
import textwrap

# From the disk itself, not from the guest's cache of it.
REREAD = "sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null"


def output(sandbox, command, **arguments):
    return sandbox.commands.run(command, **{"timeout": 300, **arguments}).stdout.strip()


def script(code):
    return f"python3 -uc {shlex.quote(textwrap.dedent(code))}"


def running(sandbox, pattern):
    return bool(output(sandbox, f"pgrep -fx {shlex.quote(pattern)} || true"))


def fork(sandbox, count=1):
    children = sandbox.fork(count=count, timeout=900)
    assert not [child for child in children if isinstance(child, Exception)]
    return children


class Keeper:
    """A process that holds memory, and changes or checksums it when it is asked to."""

    _CODE = """
        import mmap, os, sys, zlib
        size = int(sys.argv[1]) << 20
        memory = mmap.mmap(-1, size)
        block = os.urandom(1 << 16)
        for offset in range(0, size, len(block)):
            memory.write(offset.to_bytes(8, "little") + block[8:])
        while True:
            stride = int(open("/tmp/ask").read())
            if stride:
                for offset in range(stride % 4096, size, stride):
                    memory[offset] ^= 1 + stride % 255
            with open("/tmp/answer", "w") as answer:
                print(zlib.crc32(memory), file=answer)
    """

    @classmethod
    def start(cls, sandbox, mib):
        output(sandbox, f"mkfifo /tmp/ask /tmp/answer; {script(cls._CODE)} {mib} & true")

    @staticmethod
    def checksum(sandbox, *, after_changing_every=0):
        return int(output(sandbox, f"echo {after_changing_every} >/tmp/ask; cat /tmp/answer"))


def serve_files(sandbox, port, address="0.0.0.0"):
    """Those in the user's home."""
    command = f"python3 -um http.server {port} --bind {address}"
    next(iter(handle := sandbox.commands.run(command, background=True, timeout=0)))
    return handle
