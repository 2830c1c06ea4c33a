"""One run of the benchmark, in a directory of its own that goes afterwards."""

import contextlib
import functools
import os
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

from agentenv.bench import report, scenarios
from agentenv.bench.served import Served
from agentenv.bench.stock import Stock, StockVmm
from agentenv.bench.stock_firecracker import StockFirecracker
from agentenv.bench.stock_qemu import StockQemu
from agentenv.config import Settings
from agentenv.host import probes
from agentenv.images.dependencies import Dependencies
from agentenv.images.tools import Progress
from agentenv.templates.self_test import Verdicts
from agentenv.vmm.drivers import survey
from agentenv.vmm.interface import MachineSize
from agentenv.vmm.qemu_machine import QemuMachine


@dataclass(frozen=True)
class Plan:
    rounds: int
    heavy_rounds: int
    scale: float


@dataclass(frozen=True)
class Results:
    host: str
    platform: str
    guest: str
    plan: Plan
    measures: list[report.Measure]
    targets: list[report.Target]


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


async def _sample(
    served: Served, stock: Stock, plan: Plan, progress: Progress
) -> tuple[scenarios.Samples, scenarios.Samples]:
    ours, theirs = scenarios.Samples(), scenarios.Samples()
    wide = functools.partial(scenarios.wide_fork, scale=plan.scale)
    heavy = functools.partial(scenarios.heavy_changes, scale=plan.scale)
    for title, scenario, rounds in (
        ("An idle guest", scenarios.idle_guest, plan.rounds),
        ("A wide fork", wide, plan.heavy_rounds),
        ("Heavy changes", heavy, plan.heavy_rounds),
    ):
        progress(title)
        # In turns, so that a change in the host's load touches both alike.
        for _ in range(rounds):
            await scenario(served, ours)
            await scenario(stock, theirs)
    progress("Repeated forks")
    for chain in [False, True] * plan.heavy_rounds:
        await scenarios.repeated_forks(served, ours, plan.scale, chain=chain)
    return ours, theirs


async def measure(
    settings: Settings, config: Path | None, plan: Plan, progress: Progress
) -> Results:
    """The caller has fetched the dependencies."""
    size = MachineSize(vcpus=settings.machine.vcpu_count, memory_mib=scenarios.GUEST_MIB)
    async with contextlib.AsyncExitStack() as stack:
        # In the home, since its file system is part of what is measured.
        settings.home_path.mkdir(0o700, parents=True, exist_ok=True)
        root = Path(
            stack.enter_context(tempfile.TemporaryDirectory("", "bench-", settings.home_path))
        )
        variables = {
            "AENV_CONFIG_PATH": str(config or ""),
            "AENV_HOME_PATH": str(root / "home"),
            "AENV_RUNTIME_PATH": str(root / "run"),
            "AENV_DEPS_PATH": str(settings.deps_path),
            "AENV_MACHINE_MEM_SIZE_MIB": str(size.memory_mib),
            "API_ADDR": _free_address(),
        }
        progress("Starting a server")
        served = await stack.enter_async_context(Served.start(variables, root / "log"))

        progress("Booting the baseline")
        dependencies = Dependencies(settings.model_copy(update={"runtime_path": root}))
        machine = Verdicts(root / "home").best_of(survey(settings).candidates)
        assert machine
        vmm: StockVmm = (
            StockQemu(machine, size)
            if isinstance(machine, QemuMachine)
            else StockFirecracker(machine, size)
        )
        stock = await stack.enter_async_context(Stock.start(vmm, root / "stock", dependencies))
        ours, theirs = await _sample(served, stock, plan, progress)
    return Results(
        host=f"{probes.cpu_name()}, {os.cpu_count()} CPUs, Linux {os.uname().release}",
        platform=str(machine.platform),
        guest=f"{size.vcpus} vCPUs, {size.memory_mib} MiB",
        plan=plan,
        measures=report.measures(ours, theirs),
        targets=report.targets(ours, theirs),
    )
