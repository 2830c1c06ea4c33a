"""A filter of system calls that no VMM needs. A VMM's own, stricter filter goes on top."""

import ctypes
import errno
import os
import socket
import struct
from functools import cache
from typing import NamedTuple

from agentenv.errors import HostError
from agentenv.host import probes
from agentenv.host.linux import CLONE_NEWUSER, call

_DENIED_CALLS = """
    acct add_key bpf chroot clock_adjtime clock_settime delete_module fanotify_init finit_module
    fsconfig fsmount fsopen fspick init_module ioperm iopl kcmp kexec_file_load kexec_load keyctl
    mknod mknodat modify_ldt mount mount_setattr move_mount mq_open msgget name_to_handle_at
    open_by_handle_at open_tree perf_event_open personality pidfd_getfd pivot_root process_madvise
    process_vm_readv process_vm_writev ptrace quotactl reboot request_key semget setns settimeofday
    shmget swapoff swapon sync syncfs syslog umount2 unshare userfaultfd vmsplice
"""
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000
_DIFFERS, AT_LEAST, MASKED_EQUALS = 1, 5, 7
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2
_INSTRUCTION_SIZE = 8


@cache
def library() -> ctypes.CDLL:
    """Load libseccomp, or raise HostError."""
    try:
        found = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise HostError(f"libseccomp is missing; {probes.install_hint('libseccomp2')}") from None
    found.seccomp_init.restype = ctypes.c_void_p
    return found


def number_of(name: str) -> int:
    """Return a system call's number, which is negative if this architecture has no such call."""
    return int(library().seccomp_syscall_resolve_name(name.encode()))


class Rule(NamedTuple):
    """A system call that is not made, but fails with the errno `code`, or succeeds if that is 0."""

    name: str
    code: int = errno.EPERM
    # Only if the argument in this place compares so with these two numbers.
    condition: tuple[int, int, int, int] | None = None


JAIL = (
    *map(Rule, _DENIED_CALLS.split()),
    Rule("socket", condition=(0, _DIFFERS, socket.AF_UNIX, 0)),
    Rule("clone", condition=(0, MASKED_EQUALS, CLONE_NEWUSER, CLONE_NEWUSER)),
    # A filter cannot see its flags. C libraries fall back to clone.
    Rule("clone3", errno.ENOSYS),
)


@cache
def compiled_filter(rules: tuple[Rule, ...]) -> bytes:
    """Compile rules to a BPF program that allows every other call."""
    seccomp = library()
    context = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))
    try:
        for name, code, condition in rules:
            packed = struct.pack("IIQQ", *condition) if condition else None
            rule = _FAIL_WITH | code, number_of(name), bool(packed), packed
            if number_of(name) >= 0 and seccomp.seccomp_rule_add_array(context, *rule):
                raise HostError(f"libseccomp cannot filter {name}")
        with open(os.memfd_create("filter"), "rb") as file:
            if seccomp.seccomp_export_bpf(context, file.fileno()):
                raise HostError("libseccomp cannot compile the filter")
            file.seek(0)
            return file.read()
    finally:
        seccomp.seccomp_release(context)


def restrict_this_thread(instructions: bytes) -> None:
    """Install a compiled filter for the calling thread and its children."""
    buffer = ctypes.create_string_buffer(instructions)
    program = struct.pack("HP", len(instructions) // _INSTRUCTION_SIZE, ctypes.addressof(buffer))
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, program)
