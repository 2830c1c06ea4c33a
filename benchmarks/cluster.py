"""A command through a gateway, and placement among simulated nodes, against a real PostgreSQL."""

import asyncio
import contextlib
import statistics

from agentenv_bench.samples import Samples
from e2b import Sandbox
from harness import fleet
from harness.cluster import Fronted, Postgres
from measuring import medians, scratch, target

from agentenv.storage.catalog.shared import SharedDatabase

FEW, MANY, CREATES = 100, 1000, 5000


def commands(postgres, directory):
    settings = {
        "AENV_DATABASE_URL": postgres.url(postgres.new_database()),
        "AENV_API_KEY": f"e2b_{'0' * 40}",
        "AENV_SNAPSHOT_STORE": directory / "store",
    }
    with contextlib.closing(Fronted(directory / "home", **settings).start()) as server:
        through = server.create()
        urls = dict.fromkeys(("api_url", "sandbox_url"), server.direct_url)
        direct = Sandbox.connect(through.sandbox_id, api_key=server.key, **urls)
        for _ in range(5):
            through.commands.run("true")
        took = medians(
            100,
            direct=lambda: direct.commands.run("true"),
            through=lambda: through.commands.run("true"),
        )
    print(", ".join(f"{name} {seconds * 1000:.1f} ms" for name, seconds in took.items()))
    ratio = took["through"] / took["direct"]
    target("a command through the gateway / direct", ratio, "at most 1.3", ratio <= 1.3)


async def placements(postgres):
    few, many, empty = (SharedDatabase(postgres.url(postgres.new_database())) for _ in range(3))
    for each in (few, many, empty):
        await each.open()
    await fleet.time_placement({FEW: few, MANY: many}, samples := Samples(), 300)
    took = {name: statistics.median(values) for name, values in samples.items()}
    print(", ".join(f"{name}: {ms:.1f} ms" for name, ms in took.items()))
    ratio = took[f"placement among {MANY}"] / took[f"placement among {FEW}"]
    target(f"placement among {MANY} nodes / among {FEW}", ratio, "at most 2", ratio <= 2)
    placed, in_turn = await fleet.count_fetches(empty, FEW, CREATES)
    print(f"templates fetched: {placed}, and {in_turn} in turn")
    target("bytes fetched / by round robin", placed / in_turn, "at most 0.5", placed <= in_turn / 2)


with scratch() as directory, Postgres.running() as postgres:
    commands(postgres, directory)
    asyncio.run(placements(postgres))
