"""The driver's requests against the rules of Firecracker's API, for hosts that cannot run it.
test_drivers.py has the real one."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web

from agentenv.config import DiskRateLimit, FirecrackerSettings, MachineSettings
from agentenv.runtime.vmm import firecracker
from agentenv.runtime.vmm.firecracker_machine import CpuTemplate
from agentenv.runtime.vmm.interface import BootFiles, Hardware
from agentenv.runtime.vmm.pagemap import Region
from agentenv.storage.snapshots.manifest import MachineSize

BEFORE, AFTER = {"new", "configured"}, {"Resumed", "Paused"}
# The states that allow each request, its required fields, and its optional ones.
RULES = {
    "PUT machine-config": (BEFORE, "vcpu_count mem_size_mib", "track_dirty_pages smt"),
    "PATCH machine-config": ({"configured"}, "", "cpu_template"),
    "PUT cpu-config": (BEFORE, "", "cpuid_modifiers msr_modifiers"),
    "PUT boot-source": (BEFORE, "kernel_image_path", "initrd_path boot_args"),
    "PUT balloon": (BEFORE, "amount_mib deflate_on_oom", "free_page_reporting"),
    "PUT drives": (BEFORE, "drive_id is_root_device path_on_host is_read_only", "io_engine"),
    "PUT network-interfaces": (BEFORE, "iface_id host_dev_name", "guest_mac"),
    "PUT actions": ({"configured"}, "action_type", ""),
    "PATCH drives": (AFTER, "drive_id", "rate_limiter path_on_host"),
    "PATCH vm": (AFTER, "state", ""),
    "PUT create": ({"Paused"}, "snapshot_path mem_file_path", "snapshot_type"),
    "PUT load": ({"new"}, "snapshot_path mem_backend", "track_dirty_pages resume_vm"),
}


class StandIn:
    """A jail, in which the rules answer."""

    def __init__(self, directory):
        self.directory, self.state, self.bodies = directory, "new", {}
        self.process = SimpleNamespace(pid=0, exited=asyncio.Event())
        self._runner = web.ServerRunner(web.Server(self._answer))

    def path(self, name):
        return self.directory / name

    async def create(self):
        return self

    async def start(self, program, _):
        self.path("run").mkdir()
        await self._runner.setup()
        await web.UnixSite(self._runner, self.path(program.arguments[2])).start()

    async def destroy(self):
        await self._runner.cleanup()

    async def share(self, files):
        for name in files:
            self.path(name).touch()

    async def write(self, name, content):
        self.path(name).write_bytes(content)

    async def limit(self, limits):
        pass

    def withdraw_if_device(self, name):
        pass

    async def _answer(self, request):
        body = await request.json()
        self.bodies[request.path] = self.bodies.get(request.path, {}) | body
        kind, _, name = request.path.removeprefix("/snapshot")[1:].partition("/")
        states, required, optional = RULES[f"{request.method} {kind}"]
        assert self.state in states
        assert set(required.split()) <= body.keys() <= {*required.split(), *optional.split()}
        assert name == body.get("drive_id", body.get("iface_id", ""))
        if kind == "create":
            self.path(body["snapshot_path"]).write_bytes(b"state")
            if self.path(body["mem_file_path"]).is_dir():
                return web.Response(status=400, text="memory backing file: (os error 21)")
            assert any(each.get("track_dirty_pages") for each in self.bodies.values())
        for field, value in {**body, **body.get("mem_backend", {})}.items():
            if "path" in field and kind != "create":
                assert self.path(value).exists()
        moves = {"actions": "Resumed", "load": "Paused", "vm": body.get("state")}
        self.state = moves.get(kind) or ("configured" if self.state in BEFORE else self.state)
        return web.Response(status=204)


@pytest.mark.parametrize("cpu", ["usual", "static", "custom"])
@pytest.mark.parametrize("route", ["boot", "diff", "pagemap"])
async def test_a_vms_life_keeps_to_the_apis_rules(tmp_path, monkeypatch, route, cpu):
    (path := tmp_path / "cpu.json").write_text('{"msr_modifiers": [{"addr": "0x10a"}]}')
    template = {
        "static": CpuTemplate.of(FirecrackerSettings(cpu_template="T2S")),
        "custom": CpuTemplate.of(FirecrackerSettings(cpu_template_path=path)),
    }.get(cpu)
    monkeypatch.setattr(firecracker, "mapped_regions", lambda *_: [Region(0, 4096, 4096)])
    jail = StandIn(tmp_path)
    machine = SimpleNamespace(
        binary="firecracker", platform=None, runtime={}, route=route, supports_overlays=False
    )
    machine.cpu_template, machine.uses_io_uring = template, True
    settings = MachineSettings(disk_rate_limit=DiskRateLimit(enabled=True, iops=505))
    driver = firecracker.FirecrackerDriver(machine, jail, settings)
    hardware = Hardware(
        MachineSize(vcpus=2, memory_mib=512),
        SimpleNamespace(namespace=None),
        Path(),
        Path(),
        Path(),
    )
    if route == "boot":
        vm = await driver.boot(hardware, BootFiles(Path(), Path()))
    else:
        vm = await driver.stage(hardware)
        await vm.load(b"saved")
    assert jail.state != "Resumed"
    for _ in range(2):
        await vm.resume()
        assert jail.state == "Resumed"
        await vm.stop()
        assert await vm.save_state() == b"state"
    await vm.kill()
    sent = (
        jail.bodies.get("/machine-config", {}).get("cpu_template"),
        jail.bodies.get("/cpu-config"),
    )
    at_boot = {"static": ("T2S", None), "custom": (None, {"msr_modifiers": [{"addr": "0x10a"}]})}
    assert sent == (at_boot if route == "boot" else {}).get(cpu, (None, None))
    bucket = jail.bodies["/drives/disk"]["rate_limiter"]["ops"]
    assert 1000 * bucket["size"] / bucket["refill_time"] == pytest.approx(505, rel=0.02)
