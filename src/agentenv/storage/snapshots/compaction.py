"""Merges the upper layers of deep stacks, so that a long history costs no more than a short one."""

from collections.abc import Sequence

from agentenv.storage.cache.layer_cache import LayerCache
from agentenv.storage.catalog.database import Database
from agentenv.storage.layers.store import LayerStore, new_layer_id
from agentenv.storage.snapshots import records
from agentenv.storage.snapshots.manifest import Role
from agentenv.storage.snapshots.records import LayerState
from agentenv.storage.snapshots.views import Views


def run_length(sizes: Sequence[int], max_depth: int) -> int:
    """Return how many layers to merge, from the top.

    A large layer is rewritten only with others that come to half its size, so each byte is copied a
    logarithmic number of times.
    """
    if len(sizes) <= max_depth:
        return 0
    start = max_depth // 2
    while start > 0 and sizes[start - 1] <= 2 * sum(sizes[start:]):
        start -= 1
    return len(sizes) - start


async def compact(
    database: Database,
    layers: LayerStore,
    cache: LayerCache,
    views: Views,
    snapshot_id: str,
    max_depth: int,
) -> None:
    """Merge a snapshot's deep stacks. The caller keeps a ref, and runs one compaction at a time."""
    manifest = await database.run(records.manifest_of, snapshot_id)
    known = await database.run(records.layers_of, snapshot_id)
    if any(state is not LayerState.DURABLE for state, _ in known.values()):
        return
    for role in Role:
        stack = manifest.stacks[role]
        own = stack.own_layers
        if count := run_length([known[layer][1] for layer in own], max_depth):
            run = own[-count:]
            async with cache.indexed(run):
                table = await views.flatten(run)
                merged = await layers.pack(new_layer_id(), stack.size, table, background=True)
            try:
                await layers.sync(merged.id)
                await database.run(records.replace_run, role, run, merged)
            except Exception:
                await layers.remove([merged.id])
                raise
            await views.repoint(run[-1])
