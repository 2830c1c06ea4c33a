"""One run of the benchmark, in a directory of its own that goes afterwards."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from agentenv.config import Settings
from agentenv.host import probes
from agentenv.runtime.vmm.drivers import Machine, find_vmms
from agentenv.runtime.vmm.qemu_machine import QemuMachine
from agentenv.storage.snapshots.manifest import MachineSize
from agentenv.templates.dependencies.cache import Dependencies
from agentenv.templates.dependencies.tools import Progress
from agentenv.templates.self_test import SelfTestResults
from agentenv_bench import catalog, clients, crowds, report, scenarios
from agentenv_bench.floor import Floor
from agentenv_bench.parts import Part
from agentenv_bench.samples import Samples, scaled
from agentenv_bench.served import Served, own_variables
from agentenv_bench.stock import Stock, StockVmm
from agentenv_bench.stock_firecracker import StockFirecracker
from agentenv_bench.stock_qemu import BareQemu, StockQemu
from agentenv_bench.subject import Subject

Scenario = Callable[[Subject, Samples], Awaitable[None]]


@dataclass(frozen=True)
class Plan:
    rounds: int
    heavy_rounds: int
    scale: float
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Results:
    host: str
    platform: str
    guest: str
    plan: Plan
    measures: list[report.Measure]
    targets: list[report.Target]


@dataclass(frozen=True)
class _Run:
    plan: Plan
    sides: report.Sides
    served: Served
    stock: Stock
    floor: Floor

    async def _in_turns(
        self, scenario: Scenario, rounds: int, on_floor: Scenario | None = None
    ) -> None:
        """So that a change in the host's load touches all alike."""
        for _ in range(rounds):
            await scenario(self.served, self.sides.aenv)
            await scenario(self.stock, self.sides.stock)
            if on_floor:
                await on_floor(self.floor, self.sides.floor)

    async def _compared(self, scenario: Callable[..., Awaitable[None]], rounds: int = 0) -> None:
        sized = functools.partial(scenario, scale=self.plan.scale)
        await self._in_turns(sized, rounds or self.plan.heavy_rounds)

    async def _idle(self) -> None:
        async def on_floor(subject: Subject, samples: Samples) -> None:
            await (await scenarios.start_and_resume(subject, samples)).kill()
            del samples["pause"], samples["pause, until durable"]

        await self.served.prime()
        await self._in_turns(scenarios.idle_guest, self.plan.rounds, on_floor)
        for _ in range(self.plan.rounds):
            await crowds.cold_create(self.served, self.sides.aenv)

    async def part(self, part: Part) -> None:
        served, ours, scale = self.served, self.sides.aenv, self.plan.scale
        await served.empty_pools()
        match part:
            case Part.LIFECYCLE:
                await self._idle()
            case Part.REWIND:
                await clients.rewinds(served, ours, self.plan.rounds)
            case Part.CLIENT:
                await clients.listings(served, ours, self.plan.rounds)
            case Part.FORKS:
                fork = functools.partial(scenarios.wide_fork, scale=scale)
                on_floor = functools.partial(fork, inherits=False)
                await self._in_turns(fork, self.plan.heavy_rounds, on_floor)
            case Part.HEAVY:
                await self._compared(scenarios.heavy_changes)
            case Part.LOOP:
                await self._compared(scenarios.snapshot_loop, 1)
            case Part.CHAINS:
                for chain in [False, True] * self.plan.heavy_rounds:
                    await scenarios.repeated_forks(served, ours, scale, chain=chain)
            case Part.DISK:
                await self._compared(scenarios.disk)
            case Part.BURST:
                await crowds.burst(served, ours, scale)
                await served.empty_pools()
                await crowds.burst_on_the_floor(self.floor, self.sides.floor, scale)
            case Part.IDLE:
                await crowds.idle_crowd(served, ours, scale)
            case Part.OVERCOMMIT:
                await crowds.overcommit(served, ours, scale)
            case Part.CATALOG:
                await (await served.create()).pause()


def _baselines(machine: Machine, size: MachineSize) -> tuple[StockVmm, StockVmm]:
    if isinstance(machine, QemuMachine):
        return StockQemu(machine, size), BareQemu(machine, size)
    return StockFirecracker(machine, size), StockFirecracker(machine, size)


async def measure(
    settings: Settings, config: Path | None, plan: Plan, progress: Progress
) -> Results:
    """The caller has fetched the dependencies."""
    size = MachineSize(vcpus=settings.machine.vcpu_count, memory_mib=scenarios.GUEST_MIB)
    sides = report.Sides(Samples(), Samples(), Samples())
    async with contextlib.AsyncExitStack() as stack:
        # In the home, since its file system is part of what is measured.
        settings.home_path.mkdir(0o700, parents=True, exist_ok=True)
        root = Path(
            stack.enter_context(tempfile.TemporaryDirectory("", "bench-", settings.home_path))
        )
        variables = own_variables(settings, config, root) | {
            "AENV_MACHINE_MEM_SIZE_MIB": str(size.memory_mib),
            # On a slow host the floor itself takes longer over a burst than the SDKs would wait.
            "AENV_ADMISSION_QUEUE_SECS": "3600",
        }
        serving = functools.partial(Served.start, variables, root / "log")
        async with contextlib.AsyncExitStack() as running:
            progress("Starting a server")
            served = await running.enter_async_context(serving())
            progress("Booting the baselines")
            dependencies = Dependencies(settings.model_copy(update={"runtime_path": root}))
            machine = SelfTestResults(root / "home").best_of(find_vmms(settings).candidates)
            assert machine
            usual, bare = _baselines(machine, size)
            stock = await running.enter_async_context(
                Stock.start(usual, root / "stock", dependencies)
            )
            floor = await running.enter_async_context(
                Floor.start(bare, root / "floor", dependencies)
            )
            for part in filter(plan.parts.__contains__, Part):
                progress(f"Measuring: {part}")
                await _Run(plan, sides, served, stock, floor).part(part)

        path, sizes = root / "home" / "catalog.db", {"few": catalog.FEW, "many": catalog.MANY}
        for label, count in sizes.items() if Part.CATALOG in plan.parts else ():
            ids = await catalog.multiply(path, scaled(count, plan.scale))
            async with serving() as served:
                await catalog.ask(served, sides.aenv, path, ids, plan.rounds, label)
    return Results(
        host=f"{probes.cpu_name()}, {os.cpu_count()} CPUs, Linux {os.uname().release}",
        platform=str(machine.platform),
        guest=f"{size.vcpus} vCPUs, {size.memory_mib} MiB",
        plan=plan,
        measures=report.measures(sides),
        targets=report.targets(sides, is_firecracker=not isinstance(machine, QemuMachine)),
    )
