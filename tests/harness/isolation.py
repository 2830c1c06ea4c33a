"""Cuts a test process off from the network."""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1
_CAPABILITIES_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def _bring_up_loopback():
    with socket.socket(type=socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _isolate_without_root():
    uid, gid = os.getuid(), os.getgid()
    if _libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET) != 0:
        return
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    _bring_up_loopback()
    # Or the tests could ignore the modes of the user's own files.
    _libc.capset(struct.pack("Ii", _CAPABILITIES_VERSION_3, 0), bytes(24))


def isolate_network():
    """Give this process a network that has only loopback, where the host allows that.

    Without root it takes a user namespace, which only a process with one thread can enter. So call
    it before numpy is imported. Workers of xdist then share their controller's network.
    """
    if _libc.unshare(_CLONE_NEWNET) == 0:
        _bring_up_loopback()
        return
    # Some hosts give a user namespace but no rights in it, and there is no way back out of one.
    trial = subprocess.run([sys.executable, "-IS", __file__], capture_output=True)
    if trial.returncode == 0:
        _isolate_without_root()


if __name__ == "__main__":
    _isolate_without_root()
