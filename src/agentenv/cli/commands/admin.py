"""Commands for credentials, API keys, shell completion and a cluster's nodes."""

import getpass
import sys
from collections.abc import Callable

import click

from agentenv.cli import credentials, options
from agentenv.cli.credentials import open_client
from agentenv.cli.terminal import escaped, print_result, say, tables, warn
from agentenv.client import Client, Json, route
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
    ("storageMB", "--storage-mb", "STORAGE (MiB)"),
)
_QUOTA_WORDS = {
    "runningSandboxes": "running sandboxes",
    "sandboxes": "sandboxes, both running and paused",
    "vcpus": "vCPUs",
    "memoryMB": "memory, in MiB",
    "snapshots": "snapshots",
    "templates": "templates",
    "storageMB": "storage on each node, in MiB",
}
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
@click.option("--url", help="Use this URL for the server, and ask only for the key.")
def auth(url: str | None) -> None:
    """Save a server's URL and an API key for the other commands.

    It asks for both. You can also pipe them in, one on each line.

    \b
    Example:
      aenv auth --url http://localhost:8000
    """
    url = url or _ask(f"Server URL [{_DEFAULT_URL}]: ") or _DEFAULT_URL
    access = credentials.checked(url, _ask("API key: ", is_secret=True), "what you typed")
    credentials.save(access)
    print_result("Credentials saved.")
    used = credentials.load()
    if (used.url, used.key) != (access.url, access.key):
        warn(f"{used.source} are set, and are used instead; unset them")
    try:
        Client(access, _CHECK_SECONDS).get(route("/v2/sandboxes", limit=1))
    except AenvError as error:
        warn(f"they do not work yet: {error}")


def _parse_limit(_context: object, _option: object, given: str | None) -> int | str | None:
    if given is None or given == _NO_LIMIT:
        return given
    if not given.isdecimal():
        raise click.BadParameter(f"give a number or '{_NO_LIMIT}', not {given!r}.")
    return int(given)


_quotas = options.together(
    *(
        click.option(
            flag,
            name,
            callback=_parse_limit,
            metavar="N|none",
            help=f"Limit the key's {_QUOTA_WORDS[name]}. With none, there is no limit.",
        )
        for name, flag, _ in _QUOTAS
    )
)


def _merge_quotas(quotas: Json, given: dict[str, int | str | None]) -> dict[str, object]:
    merged = quotas | {name: value for name, value in given.items() if value is not None}
    return {name: value for name, value in merged.items() if value != _NO_LIMIT}


def _usage_column(name: str) -> Callable[[Json], str]:
    def cell(item: Json) -> str:
        limit = item["quotas"].get(name)
        return f"{item['usage'].get(name) or 0}{'' if limit is None else f'/{limit}'}"

    return cell


@click.group(cls=options.LazyGroup)
def key() -> None:
    """Give others their own API keys, with quotas. This needs the operator's key."""


@key.command()
@click.argument("name")
@click.option(
    "--metrics", is_flag=True, help="Make a key that can only read /metrics, as Prometheus needs."
)
@_quotas
def create(name: str, metrics: bool, **quotas: int | str | None) -> None:
    """Make an API key, and print it.

    \b
    Example:
      aenv key create team-a --running-sandboxes 100
    """
    scope = "metrics" if metrics else "sandboxes"
    body = {"name": name, "scope": scope, "quotas": _merge_quotas({}, quotas)}
    made = open_client().call("POST", "/api-keys", body)
    print_result(made["key"])
    say("Keep it: it cannot be shown again.")


@key.command("list")
@options.output
def list_keys(output: str | None) -> None:
    """List the keys, with what each uses of its quotas."""
    uses = {heading: _usage_column(name) for name, _, heading in _QUOTAS}
    columns: tables.Columns = {"NAME": "name", "SCOPE": "scope", **uses}
    columns = {**columns, "CREATED": tables.when("createdAt")}
    tables.show(open_client().get("/api-keys"), columns, output)


@key.command()
@click.argument("name")
@_quotas
def update(name: str, **quotas: int | str | None) -> None:
    """Change some of a key's quotas. The others stay."""
    if all(value is None for value in quotas.values()):
        raise click.UsageError("Give a quota to change, as in --sandboxes 100.")
    client = open_client()
    found = [item for item in client.get("/api-keys") if item["name"] == name]
    if not found:
        raise NotFound(f"no key is named {name!r}; `aenv key ls` lists them")
    client.call(
        "PUT", route("/api-keys/{}/quotas", name), _merge_quotas(found[0]["quotas"], quotas)
    )
    print_result(f"Updated key {name}")


@key.command()
@click.argument("name")
def delete(name: str) -> None:
    """Revoke a key."""
    open_client().call("DELETE", route("/api-keys/{}", name))
    print_result(f"Deleted key {name}")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> int:
    """Print a script that completes commands, flags, IDs and names.

    For example: eval "$(aenv completion bash)"
    """
    from click.shell_completion import shell_complete

    root = click.get_current_context().find_root().command
    return shell_complete(root, {}, "aenv", options.COMPLETION_VARIABLE, f"{shell}_source")


_NODE_COLUMNS: tables.Columns = {
    "ID": "id",
    "HOST": "host",
    "STATUS": "status",
    "RUNNING": "sandboxCount",
    "PAUSED": "sandboxPausedCount",
    "URL": "url",
}


@click.group(cls=options.LazyGroup)
def node() -> None:
    """List a cluster's nodes, or drain one. This needs the operator's key."""


@node.command("list")
@options.output
def list_nodes(output: str | None) -> None:
    """List the nodes."""
    tables.show(open_client().get("/nodes"), _NODE_COLUMNS, output)


@node.command()
@click.argument("name", metavar="[NODE]", default="")
@click.option(
    "--grace",
    type=click.FloatRange(0, 3600),
    default=10,
    metavar="SECS",
    help="Give each sandbox's open requests this many seconds to end. Default: 10.",
)
def drain(name: str, grace: float) -> int:
    """Move a node's sandboxes to the others, and send it no more until it is started again.

    NODE is its host's name, or a prefix of its ID. It can be left out if there is only one, as when
    the client is pointed at the node itself.
    """
    client = open_client()
    nodes = client.get("/nodes")
    found = [item for item in nodes if item.get("host") == name or item["id"].startswith(name[:12])]
    if len(found) != 1:
        raise AenvError(f"{len(found)} nodes match {name!r}; give an ID from `aenv node ls`")
    result = client.call("POST", route("/nodes/{}/drain", found[0]["id"]), {"graceSeconds": grace})
    for moved in result["moved"]:
        print(escaped(moved["sandboxID"]), escaped(moved["nodeID"]))
    for stuck in result["stuck"]:
        say(escaped(f"sandbox {stuck['sandboxID']} still runs there: {stuck['message']}"))
    return int(bool(result["stuck"]))
