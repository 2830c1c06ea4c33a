"""One run of the benchmark, in a directory of its own that goes afterwards."""

import contextlib
import functools
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from agentenv.config import Settings
from agentenv.host import probes
from agentenv.runtime.vmm.drivers import find_vmms
from agentenv.runtime.vmm.qemu_machine import QemuMachine
from agentenv.storage.snapshots.manifest import MachineSize
from agentenv.templates.base import SelfTestResults
from agentenv.templates.dependencies import Dependencies
from agentenv.templates.tools import Progress
from agentenv_bench import Part, grading, report, scenarios, server_scenarios
from agentenv_bench.container import Containers
from agentenv_bench.samples import RESUME_AND_COMMAND, Samples, scaled, scratch_directory
from agentenv_bench.scenarios import Subject
from agentenv_bench.server import Server, own_variables
from agentenv_bench.stock import Floor, Stock
from agentenv_bench.stock_vmms import baselines

Scenario = Callable[[Subject, Samples], Awaitable[None]]


@dataclass(frozen=True)
class Plan:
    """What to measure, and how often."""

    rounds: int
    heavy_rounds: int
    scale: float
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Results:
    """Everything that a run reports."""

    host: str
    platform: str
    guest: str
    plan: Plan
    measures: list[report.Measure]
    targets: list[report.Target]

    def print(self) -> None:
        """Print the results as tables."""
        print(f"host:  {self.host}\nVMM:   {self.platform}\nguest: {self.guest}")
        if self.plan.scale != 1:
            print(f"The workloads were scaled by {self.plan.scale}; the targets are set for 1.")
        report.print_measures(self.measures)
        report.print_targets(self.targets)


@dataclass(frozen=True)
class _Run:
    plan: Plan
    sides: report.Sides
    server: Server
    stock: Stock
    floor: Floor
    containers: Containers | None
    root: Path

    async def _in_turns(
        self, scenario: Scenario, rounds: int, on_floor: Scenario | None = None
    ) -> None:
        """Alternate between the sides, so that a change in the host's load touches all alike."""
        for _ in range(rounds):
            await scenario(self.server, self.sides.aenv)
            await scenario(self.stock, self.sides.stock)
            if on_floor:
                await on_floor(self.floor, self.sides.floor)

    async def _compared(self, scenario: Callable[..., Awaitable[None]], rounds: int = 0) -> None:
        sized = functools.partial(scenario, scale=self.plan.scale)
        await self._in_turns(sized, rounds or self.plan.heavy_rounds)

    async def _lifecycle(self) -> None:
        async def on_floor(subject: Subject, samples: Samples) -> None:
            await (await scenarios.start_and_resume(subject, samples)).kill()
            del samples["pause"], samples["pause, until durable"], samples[RESUME_AND_COMMAND]

        await self.server.prime()
        await self._in_turns(scenarios.lifecycle, self.plan.rounds, on_floor)
        for _ in range(self.plan.heavy_rounds):
            await server_scenarios.cold_create(self.server, self.sides.aenv)
        await server_scenarios.server_cpu(self.server, self.sides.aenv, self.plan.scale)

    async def _training(self) -> None:
        sides, scale = self.sides, self.plan.scale
        await self.server.prime()
        for _ in range(self.plan.heavy_rounds):
            await scenarios.training(self.server.create, sides.aenv, scale)
            await scenarios.training(self.stock.create, sides.stock, scale)
            if self.containers:
                await scenarios.training(self.containers.create, sides.runc, scale)

    async def _in_containers(self) -> None:
        for _ in range(self.plan.rounds if self.containers else 0):
            assert self.containers
            container = await scenarios.create_and_command(self.containers.create, self.sides.runc)
            await scenarios.warm_command(container, self.sides.runc)
            await container.kill()

    async def part(self, part: Part) -> None:
        server, ours, scale = self.server, self.sides.aenv, self.plan.scale
        await server.empty_pools()
        match part:
            case Part.LIFECYCLE:
                await self._lifecycle()
                await self._in_containers()
            case Part.TRAINING:
                await self._training()
            case Part.REWIND:
                await server.prime()
                await self._in_turns(scenarios.rewinds, self.plan.rounds)
            case Part.GRADING:
                await grading.grades(server, ours, self.plan.rounds, scale)
                await grading.recording(self.root / "recording.db", ours)
            case Part.CLIENT:
                await server_scenarios.listings(server, ours, self.plan.rounds)
            case Part.FORKS:
                fork = functools.partial(scenarios.wide_forks, scale=scale)
                for _ in range(self.plan.heavy_rounds):
                    await server.empty_pools()
                    await self._in_turns(fork, 1, functools.partial(fork, inherits=False))
            case Part.HEAVY:
                await self._compared(scenarios.heavy_changes)
            case Part.LOOP:
                await self._compared(scenarios.snapshot_loop, 1)
            case Part.CHAINS:
                for chain in [False, True] * self.plan.heavy_rounds:
                    await scenarios.repeated_forks(server, ours, scale, chain=chain)
            case Part.DISK:
                await self._compared(scenarios.disk)
            case Part.BURST:
                await server_scenarios.burst(server, ours, scale)
                await server.empty_pools()
                await server_scenarios.burst_on_the_floor(self.floor, self.sides.floor, scale)
            case Part.IDLE:
                await server_scenarios.idle_crowd(server, ours, scale)
            case Part.OVERCOMMIT:
                await server_scenarios.overcommit(server, ours, scale)
            case Part.CATALOG:
                # `measure` copies this sandbox, once the server has stopped.
                await (await server.create()).pause()


def _containers(
    plan: Plan, root: Path, dependencies: Dependencies, progress: Progress
) -> contextlib.AbstractAsyncContextManager[Containers | None]:
    if not {Part.LIFECYCLE, Part.TRAINING} & set(plan.parts):
        return contextlib.nullcontext()
    runc = probes.find_program("runc")
    if runc and not probes.is_rootless():
        return Containers.start(runc, root, dependencies)
    progress("Containers are left out, since they need runc and root")
    return contextlib.nullcontext()


async def measure(settings: Settings, plan: Plan, progress: Progress) -> Results:
    """Run the benchmark. The caller has fetched the dependencies."""
    size = MachineSize(vcpus=settings.machine.vcpu_count, memory_mib=scenarios.GUEST_MIB)
    sides = report.Sides(Samples(), Samples(), Samples(), Samples())
    # It is in the home, since that file system is part of what is measured.
    with scratch_directory(settings.home_path) as root:
        variables = own_variables(settings, root) | {
            "AENV_MACHINE_MEM_SIZE_MIB": str(size.memory_mib),
            # On a slow host the floor itself takes longer over a burst than the SDKs would wait.
            "AENV_ADMISSION_QUEUE_SECS": "3600",
        }
        serving = functools.partial(Server.start, variables, root / "log")
        progress("Starting a server")
        async with serving() as server:
            await server.build_task()
            progress("Booting the baselines")
            dependencies = Dependencies(settings.model_copy(update={"runtime_path": root}))
            served = settings.model_copy(update={"home_path": root / "home"})
            machine = SelfTestResults(served).best_of(find_vmms(settings).candidates)
            assert machine
            usual, bare = baselines(machine, size)
            async with (
                Stock.start(usual, root / "stock", dependencies) as stock,
                Floor.start(bare, root / "floor", dependencies) as floor,
                _containers(plan, root / "containers", dependencies, progress) as containers,
            ):
                for part in Part:
                    if part in plan.parts:
                        progress(f"Measuring: {part}")
                        await _Run(plan, sides, server, stock, floor, containers, root).part(part)

        if Part.CATALOG in plan.parts:
            catalog = root / "home" / "catalog.db"
            for label, count in server_scenarios.PAUSED.items():
                ids = await server_scenarios.copy_paused(catalog, scaled(count, plan.scale))
                async with serving() as server:
                    server.template = "task"
                    await server_scenarios.wait_until_published(catalog, len(ids))
                    await server_scenarios.among_paused(server, sides.aenv, ids, plan.rounds, label)
    return Results(
        host=f"{probes.cpu_name()}, {os.cpu_count()} CPUs, Linux {os.uname().release}",
        platform=str(machine.platform),
        guest=f"{size.vcpus} vCPUs, {size.memory_mib} MiB",
        plan=plan,
        measures=report.measures(sides),
        targets=report.targets(sides, is_firecracker=not isinstance(machine, QemuMachine)),
    )
