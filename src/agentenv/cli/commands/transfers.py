"""`aenv upload`, `aenv download` and `aenv port-forward`."""

import re

import click

from agentenv.cli import lookup, options
from agentenv.cli.credentials import open_client
from agentenv.cli.terminal import print_result, unwind_on_signals
from agentenv.cli.transfer import downloads, uploads
from agentenv.client import route
from agentenv.errors import InvalidRequest


def _require_paths(*paths: str) -> None:
    if not all(paths):
        raise InvalidRequest("a path is empty; write . for the current or the home directory")


@click.command()
@options.sandbox("running")
@click.argument("local", type=click.Path(readable=False))
@click.argument("remote")
@click.option(
    "--user", "-u", help="Give the files to this user. A relative REMOTE is in this user's home."
)
def upload(sandbox: str, local: str, remote: str, user: str | None) -> None:
    """Copy a file or a directory into a sandbox, with modes, times and links.

    As with cp, the copy goes inside the destination if that is a directory or ends in /. Write
    DIR/. to copy only a directory's content.

    \b
    Example:
      aenv upload 3f2a ./task /app
    """
    _require_paths(local, remote)
    guest = lookup.guest(sandbox, user)
    place, is_directory = uploads.upload(guest, local, remote)
    kind = "directory " if is_directory else ""
    print_result(f"Uploaded {kind}{local} to {guest.sandbox_id}:{place}")


@click.command()
@options.sandbox(metavar="SANDBOX|SNAPSHOT")
@click.argument("remote")
@click.argument("local", type=click.Path(readable=False), default=".")
@click.option("--user", "-u", help="Look for a relative REMOTE in this user's home.")
@click.option("--force", "-f", is_flag=True, help="Replace files that are in the way.")
def download(sandbox: str, remote: str, local: str, user: str | None, force: bool) -> None:
    """Copy a file or a directory out of a sandbox or a snapshot, with modes, times and links.

    As with cp, the copy goes inside the destination if that is a directory or ends in /. Write
    DIR/. to copy only a directory's content.

    \b
    Example:
      aenv download 3f2a /app/report.xml .
    """
    _require_paths(local, remote)
    unwind_on_signals()
    client = open_client()
    source, is_sandbox = lookup.subject(client, sandbox)
    if is_sandbox:
        guest = lookup.guest(source, user)
        place, is_directory = downloads.download(guest, remote, local, force=force)
    else:
        path = route("/snapshot-files", path=remote, user=user, **{"from": source})
        place, is_directory = downloads.download_archive(client, path, remote, local, force=force)
    kind = "directory " if is_directory else ""
    print_result(f"Downloaded {kind}{source}:{remote} to {place}")


def _parse_ports(
    _context: object, _argument: object, given: tuple[str, ...]
) -> list[tuple[int, int]]:
    found = []
    for text in given:
        ports = re.fullmatch(r"(?:([0-9]{0,5}):)?([0-9]{1,5})", text)
        if not ports or not 0 < int(ports[2]) < 65536 or int(ports[1] or 0) > 65535:
            raise click.BadParameter(f"write REMOTE or LOCAL:REMOTE, as in 8080:80, not {text!r}.")
        remote = int(ports[2])
        found.append((remote if ports[1] is None else int(ports[1] or 0), remote))
    return found


@click.command("port-forward")
@options.sandbox("running")
@click.argument(
    "ports", nargs=-1, required=True, metavar="[LOCAL:]REMOTE...", callback=_parse_ports
)
@click.option(
    "--address", default="127.0.0.1", help="Listen on this local address. Default: 127.0.0.1."
)
def port_forward(sandbox: str, ports: list[tuple[int, int]], address: str) -> None:
    """Forward local TCP ports to a sandbox's ports, until you interrupt it.

    With :REMOTE, a free local port is chosen.

    \b
    Example:
      aenv port-forward 3f2a 8080:80
    """
    from agentenv.cli.transfer.ports import forward

    forward(lookup.guest(sandbox), address, ports)
