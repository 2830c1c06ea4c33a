"""A container's start and its commands through `aenv docker`, beside the same through E2B's SDK."""

import contextlib

from agentenv_bench.report import Target, print_table, print_targets
from agentenv_bench.samples import Samples, scratch_directory
from agentenv_bench.task import COMMAND, SET_UP
from e2b import Template
from harness.docker import serving
from harness.guest import output
from harness.server import Server
from harness.waiting import eventually

ROUNDS = 9
# The SDK's commands run in a login shell too.
SHELL = "/bin/bash", "-l", "-c", COMMAND


def with_the_sdk(server):
    sandbox = server.create("task")
    return lambda: output(sandbox, COMMAND), sandbox.kill


def with_docker_py(engine):
    container = engine.client.containers.run("task", "sleep 900", detach=True)

    def command():
        assert container.exec_run(SHELL).exit_code == 0

    return command, lambda: container.remove(force=True)


def with_the_cli(engine):
    container = engine("run", "--detach", "task", "sleep", "900")
    return lambda: engine("exec", container, *SHELL), lambda: engine("rm", "--force", container)


with (
    scratch_directory() as top,
    contextlib.closing(Server(top / "home").start()) as server,
    serving(server, top) as engine,
):
    server.build(Template().from_template("base").run_cmd(SET_UP), "task")
    sides = {
        "E2B's SDK": lambda: with_the_sdk(server),
        "docker-py": lambda: with_docker_py(engine),
        "the docker command": lambda: with_the_cli(engine),
    }
    times = {name: Samples() for name in sides}
    # The first rounds only fill the pools.
    for number in range(-2, ROUNDS):
        for name, start in sides.items():
            samples = times[name] if number >= 0 else Samples()
            eventually(server.full_pools)
            with samples.timing("start"):
                command, end = start()
                command()
            for _ in range(3):
                with samples.timing("command"):
                    command()
            end()

medians = {name: samples.medians() for name, samples in times.items()}
rows = [(name, took["start"], took["command"]) for name, took in medians.items()]
print_table(["milliseconds", "start and command", "command"], rows)
print_targets(
    Target.of(
        f"{step}, {name} / E2B's SDK", took[step] / medians["E2B's SDK"][step], "at most", 1.3
    )
    for name, took in list(medians.items())[1:]
    for step in took
)
