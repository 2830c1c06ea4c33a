"""Cuts a test process off from the network."""

import ctypes
import fcntl
import socket
import struct

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def isolate_network():
    """Give the calling thread a network that has only loopback, if it has the right to.

    An ordinary user has it inside the user namespace that `scripts/test --quick` makes.
    """
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0:
        with socket.socket(type=socket.SOCK_DGRAM) as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
