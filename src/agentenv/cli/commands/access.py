"""Credentials, API keys and shell completion."""

import getpass
import sys
from collections.abc import Callable

import click

from agentenv.cli import credentials, options, tables
from agentenv.cli.client import Json, Server, route
from agentenv.cli.groups import Commands
from agentenv.cli.terminal import say, tell, warn
from agentenv.errors import AenvError, NotFound

_DEFAULT_URL = "http://localhost:8000"
_CHECK_SECONDS = 5
# The API's name, the flag, and the heading.
_QUOTAS = (
    ("runningSandboxes", "--running-sandboxes", "RUNNING"),
    ("sandboxes", "--sandboxes", "SANDBOXES"),
    ("vcpus", "--vcpus", "VCPUS"),
    ("memoryMB", "--memory-mb", "MEM (MiB)"),
    ("snapshots", "--snapshots", "SNAPSHOTS"),
    ("templates", "--templates", "TEMPLATES"),
)
_NO_LIMIT = "none"


def _ask(prompt: str, *, is_secret: bool = False) -> str:
    if is_secret and sys.stdin.isatty():
        try:
            return getpass.getpass(prompt)
        except EOFError:
            return ""
    print(prompt, end="" if sys.stdin.isatty() else "\n", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip()


@click.command()
@click.option("--url", help="The server's. Then only the key is asked for.")
def auth(url: str | None) -> None:
    """Save a server's URL and an API key. They may also be piped in, one a line."""
    url = url or _ask(f"Server URL [{_DEFAULT_URL}]: ") or _DEFAULT_URL
    access = credentials.checked(url, _ask("API key: ", is_secret=True), "what you typed")
    credentials.save(access)
    tell("Credentials saved.")
    if (used := credentials.load())[:2] != access[:2]:
        warn(f"{used.source} are set, and are used instead; unset them")
    try:
        Server(access, _CHECK_SECONDS).get(route("/v2/sandboxes", limit=1))
    except AenvError as error:
        warn(f"they do not work yet: {error}")


def _limit(_context: object, _option: object, given: str | None) -> int | str | None:
    if given is None or given == _NO_LIMIT:
        return given
    if not given.isdecimal():
        raise click.BadParameter(f"give a number or '{_NO_LIMIT}', not {given!r}.")
    return int(given)


_quotas = options.together(
    *(
        click.option(flag, name, callback=_limit, metavar="N|none", help="The most at once.")
        for name, flag, _ in _QUOTAS
    )
)


def _changed(quotas: Json, given: dict[str, int | str | None]) -> dict[str, object]:
    merged = quotas | {name: value for name, value in given.items() if value is not None}
    return {name: value for name, value in merged.items() if value != _NO_LIMIT}


def _use_of(name: str) -> Callable[[Json], str]:
    def cell(each: Json) -> str:
        limit = each["quotas"].get(name)
        return f"{each['usage'].get(name) or 0}{'' if limit is None else f'/{limit}'}"

    return cell


@click.group(cls=Commands)
def key() -> None:
    """Give others API keys of their own, with quotas. It needs the server's own key."""


@key.command()
@click.argument("name")
@_quotas
def create(name: str, **quotas: int | str | None) -> None:
    """Make a key, and print it."""
    made = Server().call("POST", "/api-keys", {"name": name, "quotas": _changed({}, quotas)})
    tell(made["key"])
    say("Keep it: it cannot be shown again.")


@key.command("list")
@options.output
def list_keys(output: str | None) -> None:
    """List the keys, with what each uses of its quotas."""
    uses = {heading: _use_of(name) for name, _, heading in _QUOTAS}
    columns: tables.Columns = {"NAME": "name", **uses, "CREATED": tables.when("createdAt")}
    tables.show(Server().get("/api-keys"), columns, output)


@key.command()
@click.argument("name")
@_quotas
def update(name: str, **quotas: int | str | None) -> None:
    """Change some of a key's quotas. The others stay."""
    if all(value is None for value in quotas.values()):
        raise click.UsageError("Give a quota to change.")
    server = Server()
    if not (found := [each for each in server.get("/api-keys") if each["name"] == name]):
        raise NotFound(f"no key is named {name!r}; `aenv key ls` lists them")
    server.call("PUT", route("/api-keys/{}/quotas", name), _changed(found[0]["quotas"], quotas))
    tell(f"Updated key {name}")


@key.command()
@click.argument("name")
def delete(name: str) -> None:
    """Revoke a key."""
    Server().call("DELETE", route("/api-keys/{}", name))
    tell(f"Deleted key {name}")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> int:
    """Print a script that completes commands, flags, IDs and names.

    For example: eval "$(aenv completion bash)"
    """
    from click.shell_completion import shell_complete

    root = click.get_current_context().find_root().command
    return shell_complete(root, {}, "aenv", options.COMPLETION_VARIABLE, f"{shell}_source")
