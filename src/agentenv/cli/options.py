"""The arguments and flags that several commands share."""

import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from agentenv.cli import credentials
from agentenv.errors import AenvError
from agentenv.sdk.client import Client

F = TypeVar("F", bound=Callable[..., Any])
Completer = Callable[[click.Context, click.Parameter, str], list[str]]

COMPLETION_VARIABLE = "_AENV_COMPLETE"
LIFETIME_SECONDS = 300
POSITIVE = click.IntRange(1)
PORT = click.IntRange(1, 65535)

_COMPLETION_SECONDS = 1


def _completer(candidates: Callable[[Client], Iterable[str]]) -> Completer:
    def complete(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
        try:
            found = candidates(Client(credentials.load(), _COMPLETION_SECONDS))
            return [word for word in found if word.startswith(typed) and word.isprintable()]
        except (AenvError, OSError):
            return []

    return complete


def _references(client: Client) -> Iterable[str]:
    yield from (name for template in client.paginate("/v2/templates") for name in template["names"])
    yield from (snapshot["snapshotID"] for snapshot in client.paginate("/snapshots"))


def sandbox(state: str | None = None, **more: Any) -> Callable[[F], F]:
    """Add the argument SANDBOX, which completes to the IDs of those in `state`."""
    complete = _completer(
        lambda client: (item["sandboxID"] for item in client.paginate("/v2/sandboxes", state=state))
    )
    return click.argument("sandbox", shell_complete=complete, **more)


def reference(name: str, **more: Any) -> Callable[[F], F]:
    """Add an argument that completes to templates and snapshots."""
    return click.argument(name, shell_complete=_completer(_references), **more)


def _pairs(*flags: str, may_inherit: bool, help: str) -> Callable[[F], F]:
    def parse(_context: click.Context, _option: object, given: Iterable[str]) -> dict[str, str]:
        pairs: dict[str, str] = {}
        for name, equals, value in (pair.partition("=") for pair in given):
            if not name or not (equals or may_inherit):
                raise click.BadParameter(f"write NAME=VALUE, not {name + equals + value!r}.")
            if not may_inherit and pairs.get(name, value) != value:
                raise click.BadParameter(f"{name!r} has two values.")
            if equals or name in os.environ:
                pairs[name] = value if equals else os.environ[name]
        return pairs

    return click.option(*flags, multiple=True, metavar="NAME=VALUE", callback=parse, help=help)


def metadata(help: str) -> Callable[[F], F]:
    """Add --metadata, as a dict."""
    return _pairs("--metadata", "-m", may_inherit=False, help=f"{help} May be repeated.")


def variables(*flags: str, help: str) -> Callable[[F], F]:
    """Add a repeatable flag for environment variables, as a dict."""
    return _pairs(*flags, may_inherit=True, help=f"{help} A bare NAME takes its value from here.")


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine decorators into one."""

    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def output(function: F) -> F:
    """Add --output."""
    help = "Default: a table on a terminal, and JSON in a pipe."
    return click.option("--output", "-o", type=click.Choice(["table", "json"]), help=help)(function)


def lifetime(function: F) -> F:
    """Add --timeout, as a sandbox's lifetime."""
    return click.option(
        "--timeout",
        type=click.IntRange(0),
        default=LIFETIME_SECONDS,
        metavar="SECS",
        help=f"How long it may run from now. Default: {LIFETIME_SECONDS}.",
    )(function)


def size(function: F) -> F:
    """Add --cpu and --memory."""
    cpu = "--cpu", "--cpu-count"
    memory = "--memory", "--memory-mb", "--mem"
    return together(
        click.option(*cpu, "cpu", type=POSITIVE, metavar="COUNT", help="How many vCPUs."),
        click.option(*memory, "memory", type=POSITIVE, metavar="MIB", help="How much memory."),
    )(function)


def creation(function: F) -> F:
    """Add the flags that `creation_body` takes."""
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
    """Turn the flags of `creation` into the fields of a request."""
    internet = {"allowInternetAccess" if is_cold else "allow_internet_access": not no_internet}
    sizes = {"cpuCount": cpu, "memoryMB": memory, "diskSizeMB": disk}
    return {**sizes, "metadata": metadata, "envVars": env, **internet}


def exclusive(**given: object) -> None:
    """Raise a usage error if more than one of these flags is given."""
    flags = [f"--{name.replace('_', '-')}" for name, value in given.items() if value]
    if len(flags) > 1:
        raise click.UsageError(f"Give only one of {' and '.join(flags)}.")
