"""A command through a gateway, and placement among simulated nodes, against a real PostgreSQL."""

import asyncio
import contextlib

from agentenv_bench.report import Target, print_table, print_targets
from agentenv_bench.samples import Samples, medians_in_turns, scratch_directory
from e2b import Sandbox
from harness import fleet
from harness.cluster import Fronted, Postgres

from agentenv.storage.catalog.shared import SharedDatabase

FEW, MANY, CREATES = 100, 1000, 5000


def commands(postgres, directory):
    """Time a command through the gateway, and straight to its node."""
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
        took = medians_in_turns(
            100,
            direct=lambda: direct.commands.run("true"),
            through=lambda: through.commands.run("true"),
        )
    print_table(["command", "ms"], took.items())
    ratio = took["through"] / took["direct"]
    print_targets([Target.of("a command through the gateway / direct", ratio, "at most", 1.3)])


async def placements(postgres):
    """Time placement among few and many nodes, and count the templates that it makes them fetch."""
    few, many, empty = (SharedDatabase(postgres.url(postgres.new_database())) for _ in range(3))
    for database in (few, many, empty):
        await database.open()
    samples = Samples()
    await fleet.time_placement({FEW: few, MANY: many}, samples, 300)
    took = samples.medians()
    print_table(["placement", "ms"], took.items())
    ratio = took[f"placement among {MANY}"] / took[f"placement among {FEW}"]
    scaling = Target.of(f"placement among {MANY} nodes / among {FEW}", ratio, "at most", 2)
    placed, in_turn = await fleet.count_fetches(empty, FEW, CREATES)
    print(f"templates fetched: {placed}, and {in_turn} in turn")
    fetched = Target.of("bytes fetched / by round robin", placed / in_turn, "at most", 0.5)
    print_targets([scaling, fetched])


with scratch_directory() as directory, Postgres.running() as postgres:
    commands(postgres, directory)
    asyncio.run(placements(postgres))
