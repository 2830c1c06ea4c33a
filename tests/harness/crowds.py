"""Many sandboxes on a fake server, for the benchmarks."""

from agentenv.runtime.records import SandboxOptions, SandboxSpec
from agentenv.storage.snapshots import names
from agentenv.tasks import map_bounded

LIFETIME = {"timeout": 24 * 3600}


async def add_sandboxes(node, count):
    """Start idle sandboxes, without the cost of HTTP."""
    base = await node.store.base_manifest()
    named = await node.store.database.run(names.resolve, names.BASE)
    size = base.size.vcpus, base.size.memory_mib, base.root_size >> 20
    spec = SandboxSpec("base", None, {}, {}, "kill", *size, SandboxOptions())

    def create(_):
        return node.sandboxes.create(named, base.id, spec, LIFETIME["timeout"])

    await map_bounded(create, range(count), 4)
