"""What has no like in a stock VMM, each beside the step that it is held against."""

import asyncio
import os
import subprocess
import sys

from agentenv.errors import HostError
from agentenv_bench import samples as names
from agentenv_bench.samples import Samples
from agentenv_bench.served import Served

_LISTED = 3


async def rewinds(served: Served, samples: Samples, rounds: int) -> None:
    for _ in range(rounds):
        guest = await served.create()
        await guest.run("echo before >file")
        await guest.pause()
        await guest.make_durable()
        await served.settle()
        with samples.timing(names.RESUME_BESIDE):
            await guest.resume()
        await guest.run("true")
        await guest.snapshot()
        await guest.make_durable()
        await guest.run("echo after >file")
        await served.settle()
        with samples.timing("rewind and first command"):
            with samples.timing(names.REWIND):
                await guest.rewind()
            await guest.run("grep before file")
        await guest.kill()


async def listings(served: Served, samples: Samples, rounds: int) -> None:
    guests = [await served.create() for _ in range(_LISTED)]
    await served.empty_pools()

    def run(measure: str, *arguments: str) -> None:
        command, variables = [sys.executable, *arguments], {**os.environ, **served.exports}
        with samples.timing(measure):
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise HostError(f"{measure} failed: {done.stderr}")

    for _ in range(rounds):
        await asyncio.to_thread(run, names.LISTING, "-m", "agentenv", "ls")
        await asyncio.to_thread(run, names.PYTHON, "-c", "import json, http.client")
    for guest in guests:
        await guest.kill()
