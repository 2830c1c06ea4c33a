"""Commands and terminals in a sandbox."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from agentenv.cli import lookup, options
from agentenv.cli.credentials import open_client
from agentenv.cli.guest import CommandSpec, Guest
from agentenv.cli.terminal import bar, console, escaped, say, unwind_on_signals
from agentenv.client import ApiError, Json, Unreachable, route
from agentenv.errors import AenvError, InvalidRequest

# The exit statuses that timeout(1) and `docker run` use.
_TIMED_OUT, _NOT_THE_COMMAND = 124, 125

_user = click.option("--user", "-u", help="Run as this user. Default: the template's user.")
_command_options = options.together(
    click.argument("command", nargs=-1, required=True),
    _user,
    click.option("--cwd", "--workdir", "-w", "cwd", help="Run the command in this directory."),
    click.option(
        "--timeout",
        type=options.POSITIVE,
        metavar="SECS",
        help="Kill the command after this many seconds.",
    ),
    click.option("--tty", "-t", is_flag=True, help="Give the command a terminal."),
    click.option(
        "--stdin/--no-stdin",
        "-i/-n",
        default=None,
        help="Send your stdin to the command. By default it is sent unless it is a terminal.",
    ),
)


class _OwnFailure(AenvError):
    def __init__(self, cause: AenvError) -> None:
        super().__init__(escaped(cause))
        is_timeout = isinstance(cause, ApiError) and cause.code == "deadline_exceeded"
        self.exit_status = _TIMED_OUT if is_timeout else _NOT_THE_COMMAND


@contextlib.contextmanager
def own_exit_statuses() -> Iterator[None]:
    """Give our own failures statuses that a script will not take for the command's."""
    unwind_on_signals()
    try:
        yield
    except AenvError as error:
        raise _OwnFailure(error) from None


def _require_terminal(flag: str) -> None:
    if not console.has_terminal():
        raise InvalidRequest(f"{flag} needs stdin to be a terminal; leave it out")


def _wants_input(stdin: bool | None, *, tty: bool) -> bool:
    if tty:
        _require_terminal("--tty")
    return not console.has_terminal() if stdin is None else stdin


def _run_fairly(sandbox: str, command: tuple[str, ...], seconds: int, **fields: object) -> int:
    client = open_client()
    result = client.run(lookup.sandbox_id(client, sandbox), command, seconds, **fields)
    for stream, text in ((sys.stdout, result["stdout"]), (sys.stderr, result["stderr"])):
        stream.buffer.write(text.encode())
        stream.flush()
    return report_result(result, seconds)


def report_result(result: Json, seconds: int) -> int:
    """Say what a fairly timed command's output does not, and return its exit status."""
    if result["timedOut"]:
        say(f"aenv: the timeout of {seconds} s has passed")
    if result["error"]:
        say(f"aenv: {escaped(result['error'])}")
    elif result["truncated"]:
        say("aenv: the middle of the output is left out")
    return int(result["exitCode"])


@click.command("exec", cls=options.PassthroughCommand)
@options.sandbox("running")
@_command_options
@options.variables("--env", "-e", help="Set a variable for the command.")
@click.option(
    "--fair-timeout",
    type=options.POSITIVE,
    metavar="SECS",
    help="Work like --timeout, but do not count time that the sandbox waits for a busy host."
    " The command gets no stdin, and its output is printed when it ends.",
)
def execute(
    sandbox: str,
    command: tuple[str, ...],
    user: str | None,
    cwd: str | None,
    timeout: int | None,
    tty: bool,
    stdin: bool | None,
    env: dict[str, str],
    fair_timeout: int | None,
) -> int:
    """Run a command in a sandbox, and exit with its status.

    The status is 124 if it timed out, and 125 if it could not be run or followed to its end.

    \b
    Example:
      aenv exec 3f2a --cwd /app -- python -m pytest -q
    """
    if fair_timeout:
        for name, value in {"timeout": timeout, "tty": tty, "stdin": stdin}.items():
            options.exclusive(fair_timeout=fair_timeout, **{name: value})
    with own_exit_statuses():
        if fair_timeout:
            return _run_fairly(sandbox, command, fair_timeout, user=user, cwd=cwd, envVars=env)
        spec = CommandSpec(command, cwd, env, timeout, _wants_input(stdin, tty=tty))
        guest = lookup.guest(sandbox, user)
        return console.run_on_terminal(guest, spec) if tty else console.run_piped(guest, spec)


@click.command(cls=options.PassthroughCommand)
@options.reference("image")
@_command_options
@options.creation
@click.option(
    "--keep",
    is_flag=True,
    help="Keep the sandbox afterwards. It is paused when its timeout has passed.",
)
def run(
    image: str,
    command: tuple[str, ...],
    user: str | None,
    cwd: str | None,
    timeout: int | None,
    tty: bool,
    stdin: bool | None,
    keep: bool,
    **creation: Any,
) -> int:
    """Run a command in a new sandbox, and then delete the sandbox.

    IMAGE may also be a template or a snapshot. The exit status is as for `aenv exec`.

    \b
    Example:
      aenv run python:3.12 -- python -c 'print(1)'
    """
    with own_exit_statuses():
        spec = CommandSpec(command, cwd, {}, timeout, _wants_input(stdin, tty=tty))
        client = open_client()
        body = options.creation_body(**creation) | {"templateID": lookup.reference(client, image)}
        body |= {"timeout": options.LIFETIME_SECONDS, "autoPause": keep}
        with bar(f"Starting {image}"):
            guest = Guest.of(client, client.call("POST", "/v2/sandboxes", body))
        try:
            with console.kept_alive(guest):
                guest = replace(guest, user=user)
                if tty:
                    return console.run_on_terminal(guest, spec, outlives=keep)
                return console.run_piped(guest, spec)
        finally:
            if keep:
                say(f"Kept sandbox {guest.sandbox_id}")
            else:
                # If this fails, the sandbox has ended already, or will when its time is up.
                with contextlib.suppress(ApiError, Unreachable):
                    client.kill(guest.sandbox_id)


@click.command()
@options.sandbox()
@_user
@click.option("--attach", "-a", is_flag=True, help="Return to the sandbox's newest terminal.")
@click.option(
    "--pid", type=options.POSITIVE, help="Return to the terminal whose process has this ID."
)
def connect(sandbox: str, user: str | None, attach: bool, pid: int | None) -> int:
    """Open a shell in a sandbox, resuming it if need be.

    Ctrl-] detaches, and leaves the shell running.

    \b
    Examples:
      aenv connect 3f2a
      aenv connect 3f2a --attach
    """
    if attach or pid:
        options.exclusive(attach=True, user=user)
        _require_terminal("--attach")
    client = open_client()
    path = route("/sandboxes/{}/connect", lookup.sandbox_id(client, sandbox))
    guest = Guest.of(client, client.call("POST", path, {"timeout": options.LIFETIME_SECONDS}), user)
    return console.attach(guest, pid) if attach or pid else console.shell(guest)
