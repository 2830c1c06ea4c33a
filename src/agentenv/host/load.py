"""The readings of the host's load by which sandboxes are admitted."""

from pathlib import Path

from agentenv.host import pressure
from agentenv.host.pressure import MemoryBudget


class HostLoad:
    """The source of those readings. Each reads small files of the kernel's."""

    def __init__(self, memory_cgroup: Path | None) -> None:
        self._memory_cgroup = memory_cgroup

    def memory_budgets(self) -> list[MemoryBudget]:
        """Return the host's memory, and the memory under each cgroup limit above the VMMs."""
        return pressure.memory_budgets(self._memory_cgroup)

    def memory_stall_percent(self) -> float:
        """Return the share of the last ten seconds in which all work waited for memory."""
        return pressure.memory_stall_percent()

    def runnable_per_cpu(self) -> float:
        """Return how many threads run or wait for a CPU, for each CPU."""
        return pressure.runnable_per_cpu()
