"""What the command line needs beyond click's own grammar."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import click

_ALIASES = {
    "ls": "list",
    "rm": "delete",
    "cn": "connect",
    "snap": "snapshot",
    "templates": "template",
    "keys": "key",
    "nodes": "node",
}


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
            ctx.fail(f"No such command {args[0]!r}." + "".join(f" Did you mean {n}?" for n in near))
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
