"""Runs a command until stdin ends, then sends it SIGTERM. The last line is `exit STATUS`.

Ray kills the children of a worker that ends, and a killed server leaves its sandboxes running. So
this process leaves the worker's family, and learns of the worker's end from the pipe.
"""

import contextlib
import os
import select
import subprocess
import sys


def main(command: list[str]) -> None:
    """Leave the parent's session, and run the command until it or stdin ends."""
    if os.fork():
        return
    os.setsid()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as child:
        select.select([sys.stdin.fileno(), os.pidfd_open(child.pid)], [], [])
        child.terminate()
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"exit {child.returncode}\n".encode())


if __name__ == "__main__":
    main(sys.argv[1:])
