"""`aenv port-forward`."""

import re

import click

from agentenv.cli import options
from agentenv.cli.guest import Guest


def _mappings(_context: object, _argument: object, given: tuple[str, ...]) -> list[tuple[int, int]]:
    found = []
    for text in given:
        ports = re.fullmatch(r"(?:([0-9]{0,5}):)?([0-9]{1,5})", text)
        if not ports or not 0 < int(ports[2]) < 65536 or int(ports[1] or 0) > 65535:
            raise click.BadParameter(f"write REMOTE or LOCAL:REMOTE, as in 8080:80, not {text!r}.")
        found.append((int(ports[2] if ports[1] is None else ports[1] or 0), int(ports[2])))
    return found


@click.command("port-forward")
@options.sandbox("running")
@click.argument("ports", nargs=-1, required=True, metavar="[LOCAL:]REMOTE...", callback=_mappings)
@click.option("--address", default="127.0.0.1", help="Where to listen. Default: 127.0.0.1.")
def port_forward(sandbox: str, ports: list[tuple[int, int]], address: str) -> None:
    """Carry TCP from ports here to a sandbox's, until interrupted.

    With :REMOTE, a free port is chosen.
    """
    from agentenv.cli import forwarding

    forwarding.forward(Guest.find(sandbox), address, ports)
