"""Each way to run a guest, and why this host cannot."""

import os

import pytest

from agentenv.host import probes
from agentenv.runtime.vmm.hardware import kvm_is_accessible

FIRECRACKER = os.environ.get("AENV_FIRECRACKER_BINARY_PATH")
_IN_THE_LAB = "tests/system/test_lab.py runs it in the lab"

HAS_KVM = probes.cpu_can_virtualize() and kvm_is_accessible()

needs_kvm = pytest.mark.skipif(not HAS_KVM, reason=f"no KVM here; {_IN_THE_LAB}")
needs_ublk = pytest.mark.skipif(
    not os.path.exists("/dev/ublk-control"), reason=f"no ublk here; {_IN_THE_LAB}"
)
needs_firecracker = pytest.mark.skipif(
    not FIRECRACKER, reason="set AENV_FIRECRACKER_BINARY_PATH to a Firecracker 1.16 or later"
)

_ROOT = pytest.mark.root
_QEMU = {"AENV_VMM_DRIVER": "qemu"}
_FIRECRACKER = {"AENV_VMM_DRIVER": "firecracker"}
VMMS = [
    pytest.param(_QEMU | {"AENV_QEMU_ACCELERATOR": "tcg"}, id="emulated", marks=_ROOT),
    pytest.param(
        _QEMU | {"AENV_QEMU_ACCELERATOR": "kvm"}, id="qemu_on_kvm", marks=[needs_kvm, _ROOT]
    ),
    pytest.param(
        _FIRECRACKER, id="firecracker_pagemap", marks=[needs_firecracker, needs_kvm, _ROOT]
    ),
    pytest.param(
        _FIRECRACKER | {"AENV_FIRECRACKER_SNAPSHOT_ROUTE": "diff"},
        id="firecracker_diff",
        marks=[needs_firecracker, needs_kvm, _ROOT],
    ),
]
