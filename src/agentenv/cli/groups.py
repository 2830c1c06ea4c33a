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


class Commands(click.Group):
    """Its commands have aliases, and may be in modules that are imported only when needed."""

    def __init__(
        self, *arguments: Any, modules: Mapping[str, Sequence[str]] | None = None, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._homes = {name: home for home, names in (modules or {}).items() for name in names}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self._homes, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = _ALIASES.get(cmd_name, cmd_name)
        if name not in self._homes:
            return self.commands.get(name)
        module = importlib.import_module(f"agentenv.cli.commands.{self._homes[name]}")
        found = (each for each in vars(module).values() if isinstance(each, click.Command))
        return next(each for each in found if each.name == name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not (self.get_command(ctx, args[0]) or ctx.resilient_parsing):
            import difflib

            near = difflib.get_close_matches(args[0], self.list_commands(ctx), 1)
            ctx.fail(f"No such command {args[0]!r}." + "".join(f" Did you mean {n}?" for n in near))
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        short, rows = {name: alias for alias, name in _ALIASES.items()}, []
        for name in self.list_commands(ctx):
            if (command := self.get_command(ctx, name)) and not command.hidden:
                title = f"{name} ({short[name]})" if name in short else name
                rows.append((title, command.get_short_help_str(200)))
        with formatter.section("Commands"):
            formatter.write_dl(rows)


class Passing(click.Command):
    """Its second argument begins a guest's command, whose flags are that command's own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = (each for each in self.params if isinstance(each, click.Option))
        with_value = {name for each in options if not each.is_flag for name in each.opts}
        words, has_subject = iter(enumerate(args)), False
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
