"""What grading adds to a task's tests, and what a transcript adds to a command."""

from pathlib import Path
from types import SimpleNamespace
from typing import cast

from agentenv.config import TranscriptSettings
from agentenv.errors import HostError
from agentenv.runtime.guest.commands import CommandSpec, ExitStatus, Output
from agentenv.runtime.guest.protocol import Cause, Frame
from agentenv.runtime.telemetry.command_log import CommandLog
from agentenv.runtime.telemetry.observer import Observer
from agentenv.runtime.telemetry.transcript import Recorder, Step
from agentenv.storage.catalog.database import Database
from agentenv_bench import samples as names
from agentenv_bench import task
from agentenv_bench.samples import Samples, scaled
from agentenv_bench.scenarios import warm_command
from agentenv_bench.server import Server

MORE_FILES = 100_000
_FILES_IN_A_DIRECTORY = 100
_COMMANDS = 100


async def grades(server: Server, samples: Samples, rounds: int, scale: float) -> None:
    """Time the grade of a one-line fix, from a start as it is and from one with many more files."""
    rollout = await server.create()
    directories = scaled(MORE_FILES // _FILES_IN_A_DIRECTORY, scale)
    grow = f"mkdir -p many/{{1..{directories}}}; echo many/{{1..{directories}}}"
    grow += f"/{{1..{_FILES_IN_A_DIRECTORY}}} | xargs touch"
    for name, setup in ((names.GRADE, "true"), (names.LARGE_GRADE, grow)):
        await rollout.run(setup)
        await rollout.snapshot()
        body = {"start": rollout.snapshots[-1], "include": [task.DIRECTORY], "command": task.GRADE}
        await rollout.run(f"{task.FIX}; {task.GRADE}")
        for number in range(1 + rounds):
            await warm_command(rollout, samples)
            with samples.timing(names.TESTS):
                await rollout.run(task.GRADE)
            await server.settle()
            # The first also makes the start's index.
            with samples.timing(name if number else f"first {name}"):
                graded = await server.call("POST", f"{rollout.path}/grade", body | {"timeout": 900})
            if graded["exitCode"] or "2.0" not in graded["patch"]:
                raise HostError(f"a right fix was graded as {graded}")
        await rollout.rewind()
    for _ in range(rounds):
        with samples.timing(names.EMPTY_COMMAND):
            await rollout.run("true")
    await rollout.kill()


async def recording(catalog: Path, samples: Samples) -> None:
    """Time all the server's work for one command's transcript, with no other to share a write."""
    settings, variables = TranscriptSettings(), {"TOKEN": "a secret of some length"}
    spec = CommandSpec(["/bin/bash", "-l", "-c", task.COMMAND], variables, "user")
    async with Database.open(catalog) as database:
        recorder = Recorder(database, settings)
        observer = SimpleNamespace(
            output_bytes=settings.output_kib << 10,
            note=lambda kind, **facts: recorder.add("sandbox", "", Step(kind, facts)),
        )
        for pid in range(_COMMANDS):
            with samples.timing(names.RECORDING):
                log = CommandLog(cast(Observer, observer), pid, spec, variables)
                for stream in (Frame.STDOUT, Frame.STDERR):
                    log.add(Output(stream, b"a line of output\n" * 1000))
                log.finish(ExitStatus(0, Cause(0), 0), 0)
                await recorder.flush()
