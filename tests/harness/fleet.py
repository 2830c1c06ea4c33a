"""Placement among nodes that are only rows, in a real database."""

import random
import secrets
from collections import OrderedDict

from agentenv_bench.samples import Samples
from sqlalchemy import Connection, insert, text, update

from agentenv.cluster import assignments, nodes, scheduler
from agentenv.cluster.assignments import SandboxStatus
from agentenv.cluster.nodes import NodeState
from agentenv.cluster.scheduler import Requirements
from agentenv.runtime import records
from agentenv.runtime.records import Sandbox, SandboxOptions, SandboxSpec, VmBinding
from agentenv.storage.catalog.schema import holdings, now, placements
from agentenv.storage.catalog.schema import nodes as node_rows
from agentenv.storage.catalog.shared import SharedDatabase
from agentenv.storage.snapshots.names import new_id

PLATFORM = {
    "vmm": "qemu",
    "version": "7.2",
    "hardware": 2,
    "architecture": "x86_64",
    "accelerator": "kvm",
    "cpu": "simulated",
    "clock_khz": 0,
}
TEMPLATES, SANDBOXES_PER_NODE = 2000, 200
# How many templates a node's cache holds.
_CACHED = 50
_DAY = 24 * 3600


def add_nodes(db: Connection, count: int, room: int) -> list[str]:
    ids = [secrets.token_hex(32) for _ in range(count)]
    for node_id in ids:
        values = {"url": "http://simulated", "state": NodeState.READY, "room": room, "load": 0.0}
        nodes.enter(db, node_id, _DAY, values | {"platforms": [PLATFORM], "report": {}})
    return ids


def made_up_sandbox(number: int) -> Sandbox:
    spec = SandboxSpec(
        f"template {number % TEMPLATES}", None, {}, {}, "kill", 2, 512, 16384, SandboxOptions()
    )
    return Sandbox(new_id(), spec, records.State.RUNNING, now(), now(), VmBinding(""))


def _popular(draws: random.Random, count: int) -> list[str]:
    """By Zipf's law."""
    weights = [1 / rank for rank in range(1, TEMPLATES + 1)]
    return [f"template {each}" for each in draws.choices(range(TEMPLATES), weights, k=count)]


def _populate(db: Connection, count: int) -> None:
    ids, model = (
        add_nodes(db, count, 10**6),
        assignments.values_of("", SandboxStatus(made_up_sandbox(0))),
    )
    draws = random.Random(0)
    for node_id in ids:
        used = _popular(draws, SANDBOXES_PER_NODE)
        rows = [{**model, "id": new_id(), "node_id": node_id, "template_id": each} for each in used]
        db.execute(insert(placements), rows)
        held = [{"subject": each, "node_id": node_id, "used_at": now()} for each in set(used)]
        db.execute(insert(holdings), held)
    db.execute(text("ANALYZE"))


async def time_placement(
    databases: dict[int, SharedDatabase], samples: Samples, rounds: int
) -> None:
    """Each is empty, and gets that many nodes. A placement is the gateway's choice and the node's
    claim."""
    for count, database in databases.items():
        await database.run(_populate, count)
    for number, subject in enumerate(_popular(random.Random(1), rounds)):
        for count, database in databases.items():
            standing = SandboxStatus(made_up_sandbox(number))
            with samples.timing(f"placement among {count}"):
                member = await database.run(
                    scheduler.choose, Requirements(subject, platform=PLATFORM)
                )
                await database.run(assignments.claim, member.id, standing, {})


async def count_fetches(database: SharedDatabase, count: int, creates: int) -> tuple[int, int]:
    """How many templates nodes fetch under placement, and in turn. All are of one size, each node
    drops the one that it has used least lately, and the cluster stays half full."""
    room = 2 * max(1, creates // 20 // count)
    ids = await database.run(add_nodes, count, room)
    alive, running = list[str](), dict.fromkeys(ids, 0)
    caches = [{each: OrderedDict[str, None]() for each in ids} for _ in range(2)]
    fetches = [0, 0]

    async def report(node_id: str, change: int) -> None:
        running[node_id] += change
        values = {"room": room - running[node_id], "load": running[node_id] / room}
        await database.run(
            Connection.execute, update(node_rows).filter_by(id=node_id).values(values)
        )

    for number, subject in enumerate(_popular(random.Random(2), creates)):
        chosen = (await database.run(scheduler.choose, Requirements(subject))).id
        for side, node_id in enumerate((chosen, ids[number % count])):
            cache = caches[side][node_id]
            fetches[side] += subject not in cache
            cache[subject] = None
            cache.move_to_end(subject)
            if len(cache) > _CACHED:
                cache.popitem(last=False)
        alive.append(chosen)
        await report(chosen, 1)
        if len(alive) > count * room // 2:
            await report(alive.pop(0), -1)
    return fetches[0], fetches[1]
