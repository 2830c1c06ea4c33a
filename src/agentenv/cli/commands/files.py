"""`aenv upload` and `aenv download`."""

import click

from agentenv.cli import downloading, options, uploading
from agentenv.cli.guest import Guest
from agentenv.cli.signals import unwind_on_signals
from agentenv.cli.terminal import tell
from agentenv.errors import InvalidRequest


def _check(*paths: str) -> None:
    if not all(paths):
        raise InvalidRequest("a path is empty; write . for the current or the home directory")


@click.command()
@options.sandbox("running")
@click.argument("local", type=click.Path(readable=False))
@click.argument("remote")
@click.option("--user", "-u", help="Who will own it, and whose home a relative path is in.")
def upload(sandbox: str, local: str, remote: str, user: str | None) -> None:
    """Copy a file or a directory into a sandbox, with modes, times and links.

    As with cp, it goes into a directory that exists or ends in /, and DIR/. means the content.
    """
    _check(local, remote)
    guest = Guest.find(sandbox, user)
    place, is_directory = uploading.upload(guest, local, remote)
    tell(f"Uploaded {'directory ' * is_directory}{local} to {guest.sandbox_id}:{place}")


@click.command()
@options.sandbox("running")
@click.argument("remote")
@click.argument("local", type=click.Path(readable=False), default=".")
@click.option("--user", "-u", help="Whose home a relative path is in.")
@click.option("--force", "-f", is_flag=True, help="Replace files that are in the way.")
def download(sandbox: str, remote: str, local: str, user: str | None, force: bool) -> None:
    """Copy a file or a directory out of a sandbox, with modes, times and links.

    As with cp, it goes into a directory that exists or ends in /, and DIR/. means the content.
    """
    _check(local, remote)
    unwind_on_signals()
    guest = Guest.find(sandbox, user)
    place, is_directory = downloading.download(guest, remote, local, force=force)
    tell(f"Downloaded {'directory ' * is_directory}{guest.sandbox_id}:{remote} to {place}")
