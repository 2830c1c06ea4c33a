"""A CPU model that unlike hosts share. Nothing here runs on KVM: a survey never opens it."""

import subprocess

import pytest
from harness.guest import fork, output, script
from harness.server import AENV, clean_environment

from agentenv.config import DiskRateLimit
from agentenv.config.loading import load_settings
from agentenv.errors import ConfigError
from agentenv.host import probes
from agentenv.runtime.vmm import drivers
from agentenv.storage.snapshots.manifest import MachineSize

# For QEMU itself.
pytestmark = pytest.mark.root

MODEL = {"AENV_QEMU_CPU_MODEL": "Haswell-v4"}
STATIC = {"AENV_FIRECRACKER_CPU_TEMPLATE": "T2S"}
EMULATED = {"AENV_VMM_DRIVER": "qemu", "AENV_QEMU_ACCELERATOR": "tcg"}


@pytest.fixture
def survey_on(tmp_path, monkeypatch):
    """Surveys a host that has KVM, Firecracker, and a CPU of this name and vendor."""
    (firecracker := tmp_path / "firecracker").write_text("#!/bin/sh\necho Firecracker v1.16.1\n")
    firecracker.chmod(0o755)
    monkeypatch.setattr(drivers, "why_not_kvm", lambda _: None)
    monkeypatch.setattr("agentenv.runtime.vmm.firecracker_machine.runtime_of", lambda _: {})

    def survey(name, vendor="GenuineIntel", **variables):
        fields = {"model name": name, "flags": name, "vendor_id": vendor, "bogomips": "4000"}
        monkeypatch.setattr(probes, "cpu_field", lambda field: fields.get(field, ""))
        variables["AENV_FIRECRACKER_BINARY_PATH"] = str(firecracker)
        return drivers.find_vmms(load_settings(environ=variables))

    return survey


@pytest.mark.parametrize(("setting", "vmm"), [(MODEL, "qemu"), (STATIC, "firecracker")])
def test_unlike_hosts_of_one_vendor_share_snapshots_and_still_restore_their_old_ones(
    survey_on, setting, vmm
):
    before, after = survey_on("skylake"), survey_on("skylake", **setting)
    saved = after.candidates[0].platform
    assert {(each.platform.vmm, each.platform.accelerator) for each in after.candidates} == {
        (vmm, "kvm")
    }
    assert (after.problems, saved.cpu) == ([], f"{next(iter(setting.values()))} on GenuineIntel")
    assert survey_on("icelake", **setting).candidates[0].platform.can_restore(saved)
    assert (
        not survey_on("milan", "AuthenticAMD", **setting).candidates[0].platform.can_restore(saved)
    )
    assert (
        not survey_on("icelake").candidates[0].platform.can_restore(before.candidates[0].platform)
    )
    assert all(machine in after.others for machine in (*before.candidates, *before.others))


def test_qemu_is_told_to_refuse_a_host_that_lacks_a_feature(survey_on):
    (machine,) = survey_on("skylake", **MODEL).candidates
    words = machine.arguments(MachineSize(vcpus=1, memory_mib=128), DiskRateLimit(), direct=False)
    assert words[words.index("-cpu") + 1] == "Haswell-v4,enforce"


def test_a_custom_template_goes_by_its_content(survey_on, tmp_path):
    def survey(text):
        (path := tmp_path / "cpu.json").write_text(text)
        return survey_on("skylake", AENV_FIRECRACKER_CPU_TEMPLATE_PATH=str(path))

    texts = '{"a": [1], "b": [2]}', '{"b":[2],"a":[1]}', '{"a": [1], "b": [3]}'
    first, same, other = (survey(text).candidates[0].platform for text in texts)
    assert (first.can_restore(same), first.can_restore(other)) == (True, False)
    for text, cause in (("{", "cannot read firecracker.cpu_template_path"), ("{}", "no modifiers")):
        assert (found := survey(text)).candidates == []
        assert cause in found.problems[0]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"AENV_QEMU_CPU_MODEL": "host,-aes"}, "differ from host to host"),
        ({"AENV_QEMU_CPU_MODEL": "Haswell -S"}, "AENV_QEMU_CPU_MODEL: must be a model"),
        ({"AENV_FIRECRACKER_CPU_TEMPLATE": "T3"}, "T2CL"),
        (STATIC | {"AENV_FIRECRACKER_CPU_TEMPLATE_PATH": "/a"}, "either"),
    ],
)
def test_a_wrong_setting_is_named(variables, cause):
    with pytest.raises(ConfigError, match=cause):
        load_settings(environ=variables)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"AENV_QEMU_CPU_MODEL": "Westmere-v1,+avx512f"}, "avx512f [bit 16]"),
        ({"AENV_QEMU_CPU_MODEL": "Nowhere"}, "unable to find CPU model"),
        (STATIC, "with firecracker.cpu_template set, no other VMM"),
    ],
)
def test_a_host_that_cannot_be_the_model_has_no_vmm_and_is_told_why(variables, cause):
    found = drivers.find_vmms(load_settings(environ=EMULATED | variables))
    assert found.candidates == []
    assert cause in " ".join(found.problems)


@pytest.mark.slow
def test_guests_get_the_model_and_one_that_was_paused_before_keeps_its_own_cpu(own_server):
    def has_aes(sandbox):
        return "aes" in output(sandbox, "cat /proc/cpuinfo").split()

    server = own_server(**EMULATED)
    output(old := server.create(), "echo kept >/dev/shm/word")
    server.stop()
    lacking = server.variables | {"AENV_QEMU_CPU_MODEL": "Westmere-v1,+avx512f"}
    refused = subprocess.run(
        [*AENV, "serve"], env=clean_environment(**lacking), capture_output=True, text=True
    )
    assert (refused.returncode, "avx512f" in refused.stderr) == (1, True), refused.stderr

    server.variables["AENV_QEMU_CPU_MODEL"] = "Nehalem-v1"
    server.start()
    (child,) = fork(server.connect(old.sandbox_id))
    assert (output(child, "cat /dev/shm/word"), has_aes(child)) == ("kept", True)
    assert not has_aes(fork(server.create())[0])


@pytest.mark.slow
def test_an_emulator_that_gathers_the_wrong_memory_offers_no_avx2(own_server):
    server = own_server(
        **EMULATED, AENV_QEMU_CPU_MODEL="SandyBridge-v1,-x2apic,-tsc-deadline,+avx2"
    )
    sandbox = server.create()
    flags = output(sandbox, "cat /proc/cpuinfo").split()
    assert "avx" in flags
    if "avx2" in flags:
        # vmovq xmm4, rsi; vpcmpeqd xmm0, xmm0, xmm0; vpgatherqq xmm1, [rdi + xmm4], xmm0;
        # vmovq rax, xmm1
        code = """
            import ctypes, mmap
            page = mmap.mmap(-1, 4096, prot=7)
            page.write(bytes.fromhex("c4e1f96ee6 c5f976c0 c4e2f9910c27 c4e1f97ec8 c3"))
            page[72] = 7
            start = ctypes.addressof(ctypes.c_char.from_buffer(page))
            print(ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 3)(start)(start + 64, 8))
        """
        assert output(sandbox, script(code)) == "7"


def test_an_ordinary_guest_can_use_avx2_and_keeps_its_registers_in_a_fork(server, sandbox):
    assert {"avx", "avx2", "fma"} <= set(output(sandbox, "grep -m1 ^flags /proc/cpuinfo").split())
    # coreutils asks the CPU alone, and dies if the kernel has turned AVX off.
    expected = output(sandbox, "head -c 4M /dev/urandom >f; cksum <f")
    sandbox.commands.run("while :; do cksum <f; done >sums", background=True).disconnect()
    (child,) = fork(sandbox)
    assert output(child, "sleep 1; head -n -1 sums | sort -u") == expected
