"""The arguments and flags that several commands share."""

import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from agentenv.cli.client import Server
from agentenv.errors import AenvError

F = TypeVar("F", bound=Callable[..., Any])
Completer = Callable[[click.Context, click.Parameter, str], list[str]]

COMPLETION_VARIABLE = "_AENV_COMPLETE"
LIFETIME_SECONDS = 300
POSITIVE = click.IntRange(1)
PORT = click.IntRange(1, 65535)

_COMPLETION_SECONDS = 1


def _completer(candidates: Callable[[Server], Iterable[str]]) -> Completer:
    def complete(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
        try:
            found = candidates(Server(seconds=_COMPLETION_SECONDS))
            return [each for each in found if each.startswith(typed) and each.isprintable()]
        except (AenvError, OSError):
            return []

    return complete


def _references(server: Server) -> Iterable[str]:
    yield from (name for each in server.listed("/v2/templates") for name in each["names"])
    yield from (each["snapshotID"] for each in server.listed("/snapshots"))


def sandbox(state: str | None = None, **more: Any) -> Callable[[F], F]:
    complete = _completer(
        lambda server: (each["sandboxID"] for each in server.listed("/v2/sandboxes", state=state))
    )
    return click.argument("sandbox", shell_complete=complete, **more)


def reference(name: str, **more: Any) -> Callable[[F], F]:
    return click.argument(name, shell_complete=_completer(_references), **more)


def _pairs(*flags: str, may_inherit: bool, help: str) -> Callable[[F], F]:
    def parse(_context: click.Context, _option: object, given: Iterable[str]) -> dict[str, str]:
        pairs: dict[str, str] = {}
        for name, equals, value in (each.partition("=") for each in given):
            if not name or not (equals or may_inherit):
                raise click.BadParameter(f"write NAME=VALUE, not {name + equals + value!r}.")
            if not may_inherit and pairs.get(name, value) != value:
                raise click.BadParameter(f"{name!r} has two values.")
            if equals or name in os.environ:
                pairs[name] = value if equals else os.environ[name]
        return pairs

    return click.option(*flags, multiple=True, metavar="NAME=VALUE", callback=parse, help=help)


def metadata(help: str) -> Callable[[F], F]:
    return _pairs("--metadata", "-m", may_inherit=False, help=f"{help} May be repeated.")


def variables(*flags: str, help: str) -> Callable[[F], F]:
    return _pairs(*flags, may_inherit=True, help=f"{help} A bare NAME takes its value from here.")


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def output(function: F) -> F:
    help = "Default: a table on a terminal, and JSON in a pipe."
    return click.option("--output", "-o", type=click.Choice(["table", "json"]), help=help)(function)


def lifetime(function: F) -> F:
    return click.option(
        "--timeout",
        type=click.IntRange(0),
        default=LIFETIME_SECONDS,
        metavar="SECS",
        help=f"How long it may run from now. Default: {LIFETIME_SECONDS}.",
    )(function)


def size(function: F) -> F:
    cpu, memory = ("--cpu", "--cpu-count"), ("--memory", "--memory-mb", "--mem")
    return together(
        click.option(*cpu, "cpu", type=POSITIVE, metavar="COUNT", help="How many vCPUs."),
        click.option(*memory, "memory", type=POSITIVE, metavar="MIB", help="How much memory."),
    )(function)


def creation(function: F) -> F:
    """What `creation_body` takes."""
    disk = "--disk-size-mb", "--disk-mb"
    return together(
        size,
        click.option(*disk, "disk", type=click.IntRange(1024), metavar="MIB", help="Its disk."),
        metadata("A label to find it by."),
        variables("--env", "-e", help="A variable for its commands."),
        click.option("--no-internet", is_flag=True, help="Cut it off from the network."),
    )(function)


def creation_body(
    *,
    cpu: int | None,
    memory: int | None,
    disk: int | None,
    metadata: dict[str, str],
    env: dict[str, str],
    no_internet: bool,
    is_cold: bool = False,
) -> dict[str, object]:
    internet = {"allowInternetAccess" if is_cold else "allow_internet_access": not no_internet}
    sizes = {"cpuCount": cpu, "memoryMB": memory, "diskSizeMB": disk}
    return {**sizes, "metadata": metadata, "envVars": env, **internet}


def exclusive(**given: object) -> None:
    flags = [f"--{name.replace('_', '-')}" for name, value in given.items() if value]
    if len(flags) > 1:
        raise click.UsageError(f"Give only one of {' and '.join(flags)}.")
