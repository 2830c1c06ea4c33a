"""Commands and terminals in a sandbox."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from agentenv.cli import console, lookup, options, piping
from agentenv.cli.bars import bar
from agentenv.cli.client import Refusal, Server, route
from agentenv.cli.groups import Passing
from agentenv.cli.guest import Guest, Launch
from agentenv.cli.signals import unwind_on_signals
from agentenv.cli.terminal import say
from agentenv.errors import AenvError, InvalidRequest

# As timeout(1) and `docker run` have them.
_TIMED_OUT, _NOT_THE_COMMAND = 124, 125

_user = click.option("--user", "-u", help="Who runs it. Default: the template's user.")
_launch = options.together(
    click.argument("command", nargs=-1, required=True),
    _user,
    click.option("--cwd", "--workdir", "-w", "cwd", help="The directory to run it in."),
    click.option("--timeout", type=options.POSITIVE, metavar="SECS", help="Kill it after this."),
    click.option("--tty", "-t", is_flag=True, help="Give it a terminal."),
    click.option(
        "--stdin/--no-stdin",
        "-i/-n",
        default=None,
        help="Pass stdin on. Default: unless it is a terminal.",
    ),
)


class _Failure(AenvError):
    def __init__(self, cause: AenvError) -> None:
        super().__init__(str(cause))
        is_late = isinstance(cause, Refusal) and cause.code == "deadline_exceeded"
        self.exit_status = _TIMED_OUT if is_late else _NOT_THE_COMMAND


@contextlib.contextmanager
def _apart_from_the_command() -> Iterator[None]:
    """So that a script does not take the platform's failure for the command's."""
    unwind_on_signals()
    try:
        yield
    except AenvError as error:
        raise _Failure(error) from None


def _require_terminal(flag: str) -> None:
    if not console.has_terminal():
        raise InvalidRequest(f"{flag} needs stdin to be a terminal; leave it out")


def _execute(guest: Guest, launch: Launch, *, tty: bool, keep: bool = True) -> int:
    return console.run(guest, launch, outlives=keep) if tty else piping.run(guest, launch)


def _wants_input(stdin: bool | None, *, tty: bool) -> bool:
    if tty:
        _require_terminal("--tty")
    return not console.has_terminal() if stdin is None else stdin


@click.command("exec", cls=Passing)
@options.sandbox("running")
@_launch
@options.variables("--env", "-e", help="A variable for it.")
def execute(
    sandbox: str,
    command: tuple[str, ...],
    user: str | None,
    cwd: str | None,
    timeout: int | None,
    tty: bool,
    stdin: bool | None,
    env: dict[str, str],
) -> int:
    """Run a command in a sandbox, and exit with its status.

    The status is 124 if it timed out, and 125 if it could not be run or followed to its end.
    """
    with _apart_from_the_command():
        launch = Launch(command, cwd, env, timeout, _wants_input(stdin, tty=tty))
        return _execute(Guest.find(sandbox, user), launch, tty=tty)


@click.command(cls=Passing)
@options.reference("image")
@_launch
@options.creation
@click.option("--keep", is_flag=True, help="Leave the sandbox, which is paused when it expires.")
def run(
    image: str,
    command: tuple[str, ...],
    user: str | None,
    cwd: str | None,
    timeout: int | None,
    tty: bool,
    stdin: bool | None,
    keep: bool,
    **more: Any,
) -> int:
    """Run a command in a new sandbox, and then delete that.

    IMAGE may also be a template or a snapshot. The status is as for `aenv exec`.
    """
    with _apart_from_the_command():
        launch, server = Launch(command, cwd, {}, timeout, _wants_input(stdin, tty=tty)), Server()
        body = options.creation_body(**more) | {"templateID": lookup.reference(server, image)}
        body |= {"timeout": options.LIFETIME_SECONDS, "autoPause": keep}
        with bar(f"Starting {image}"):
            guest = Guest.of(server, server.call("POST", "/v2/sandboxes", body))
        try:
            with piping.kept_alive(guest):
                return _execute(replace(guest, user=user), launch, tty=tty, keep=keep)
        finally:
            if keep:
                say(f"Kept sandbox {guest.sandbox_id}")
            else:
                # It has ended already, or will when its time is up.
                with contextlib.suppress(AenvError):
                    server.call("DELETE", route("/sandboxes/{}", guest.sandbox_id))


@click.command()
@options.sandbox()
@_user
@click.option("--attach", "-a", is_flag=True, help="Come back to the newest terminal.")
@click.option("--pid", type=options.POSITIVE, help="Come back to this one.")
def connect(sandbox: str, user: str | None, attach: bool, pid: int | None) -> int:
    """Open a shell in a sandbox, resuming it if need be.

    Ctrl-] detaches, and leaves the shell running.
    """
    if attach or pid:
        options.exclusive(attach=True, user=user)
        _require_terminal("--attach")
    server = Server()
    path = route("/sandboxes/{}/connect", lookup.sandbox_id(server, sandbox))
    guest = Guest.of(server, server.call("POST", path, {"timeout": options.LIFETIME_SECONDS}), user)
    return console.attach(guest, pid) if attach or pid else console.shell(guest)
