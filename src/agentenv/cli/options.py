"""The command line's grammar: groups with aliases, and the flags that several commands share."""

import importlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import click

from agentenv.cli import credentials
from agentenv.client import Client
from agentenv.errors import AenvError

F = TypeVar("F", bound=Callable[..., Any])
Completer = Callable[[click.Context, click.Parameter, str], list[str]]

COMPLETION_VARIABLE = "_AENV_COMPLETE"
LIFETIME_SECONDS = 300
POSITIVE = click.IntRange(1)
PORT = click.IntRange(1, 65535)

_COMPLETION_SECONDS = 1
_ALIASES = {
    "ls": "list",
    "rm": "delete",
    "cn": "connect",
    "snap": "snapshot",
    "templates": "template",
    "keys": "key",
    "nodes": "node",
    "checkpoints": "checkpoint",
}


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
                raise click.BadParameter(f"{name!r} has two values; give it only once.")
            if equals or name in os.environ:
                pairs[name] = value if equals else os.environ[name]
        return pairs

    return click.option(*flags, multiple=True, metavar="NAME=VALUE", callback=parse, help=help)


def metadata(help: str) -> Callable[[F], F]:
    """Add --metadata, as a dict."""
    return _pairs("--metadata", "-m", may_inherit=False, help=f"{help} You can repeat this option.")


def variables(*flags: str, help: str) -> Callable[[F], F]:
    """Add a repeatable flag for environment variables, as a dict."""
    return _pairs(
        *flags, may_inherit=True, help=f"{help} A bare NAME takes its value from your environment."
    )


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine decorators into one."""

    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


output = click.option(
    "--output",
    "-o",
    type=click.Choice(["table", "json"]),
    help="Choose the format. Default: a table on a terminal, and JSON in a pipe.",
)
lifetime = click.option(
    "--timeout",
    type=click.IntRange(0),
    default=LIFETIME_SECONDS,
    metavar="SECS",
    help=f"Let each sandbox run for this many seconds from now. Default: {LIFETIME_SECONDS}.",
)
selection = metadata("Select only those that have this label.")


class Duration(click.ParamType):  # type: ignore[type-arg]
    """A length of time, in seconds unless it ends in m, h or d."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        """Return the number of seconds."""
        found = re.fullmatch(r"([0-9]{1,10})([smhd]?)", str(value).strip().lower())
        if not found or not int(found[1]):
            self.fail(f"write a time such as 90s, 30m, 12h or 7d, not {value!r}.", param, ctx)
        return int(found[1]) * {"m": 60, "h": 3600, "d": 86400}.get(found[2], 1)


expiry = click.option(
    "--expires-in",
    type=Duration(),
    metavar="TIME",
    help="Delete it after this time, such as 30m, 12h or 7d.",
)
_CPU = "--cpu", "--cpu-count"
_MEMORY = "--memory", "--memory-mb", "--mem"
_DISK = "--disk-size-mb", "--disk-mb"
size = together(
    click.option(
        *_CPU, "cpu", type=POSITIVE, metavar="COUNT", help="Give the sandbox this many vCPUs."
    ),
    click.option(
        *_MEMORY, "memory", type=POSITIVE, metavar="MIB", help="Give the sandbox this much memory."
    ),
)
creation = together(
    size,
    click.option(
        *_DISK,
        "disk",
        type=click.IntRange(1024),
        metavar="MIB",
        help="Give the sandbox a disk of this size.",
    ),
    metadata("Put a label on the sandbox, to find it by later."),
    variables("--env", "-e", help="Set a variable for the sandbox's commands."),
    click.option("--no-internet", is_flag=True, help="Cut the sandbox off from the internet."),
)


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
    # Without the flag, a snapshot's own policy holds.
    field = "allowInternetAccess" if is_cold else "allow_internet_access"
    internet = {field: False} if no_internet else {}
    sizes = {"cpuCount": cpu, "memoryMB": memory, "diskSizeMB": disk}
    return {**sizes, "metadata": metadata, "envVars": env, **internet}


def exclusive(**given: object) -> None:
    """Raise a usage error if more than one of these flags is given."""
    flags = [f"--{name.replace('_', '-')}" for name, value in given.items() if value]
    if len(flags) > 1:
        raise click.UsageError(f"Give only one of {' and '.join(flags)}.")


class LazyGroup(click.Group):
    """A group whose commands have aliases, and may be in modules that load only when needed."""

    def __init__(
        self, *arguments: Any, modules: Mapping[str, Sequence[str]] | None = None, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._modules = {name: home for home, names in (modules or {}).items() for name in names}

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Name the commands, without loading them."""
        return [*self._modules, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Find a command by its name or alias, and load its module."""
        name = _ALIASES.get(cmd_name, cmd_name)
        if name not in self._modules:
            return self.commands.get(name)
        module = importlib.import_module(f"agentenv.cli.commands.{self._modules[name]}")
        found = (value for value in vars(module).values() if isinstance(value, click.Command))
        return next(command for command in found if command.name == name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Find the command, or suggest the one with the nearest name."""
        if not (self.get_command(ctx, args[0]) or ctx.resilient_parsing):
            import difflib

            near = difflib.get_close_matches(args[0], self.list_commands(ctx), 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            ctx.fail(f"No such command {args[0]!r}.{hint}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands with their aliases, for --help."""
        short = {name: alias for alias, name in _ALIASES.items()}
        rows = []
        for name in self.list_commands(ctx):
            command = self.get_command(ctx, name)
            if command and not command.hidden:
                title = f"{name} ({short[name]})" if name in short else name
                rows.append((title, command.get_short_help_str(200)))
        with formatter.section("Commands"):
            formatter.write_dl(rows)


class PassthroughCommand(click.Command):
    """A command whose second argument begins a guest's command, with flags of its own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Insert `--` before the guest's command, and parse the rest."""
        options = (param for param in self.params if isinstance(param, click.Option))
        with_value = {name for option in options if not option.is_flag for name in option.opts}
        words = iter(enumerate(args))
        has_subject = False
        for at, word in words:
            if word == "--":
                break
            if word in with_value:
                next(words, None)
            elif not word.startswith("-"):
                if has_subject:
                    return super().parse_args(ctx, [*args[:at], "--", *args[at:]])
                has_subject = True
        return super().parse_args(ctx, args)
