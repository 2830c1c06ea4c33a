"""The entry points. Whatever goes wrong leaves through here, as one line and a status."""

import atexit
import contextlib
import io
import os
import signal
import sys

import click

from agentenv.cli.options import COMPLETION_VARIABLE, LazyGroup
from agentenv.cli.terminal import Signalled, escaped, say
from agentenv.client import ApiError, Unreachable
from agentenv.errors import AenvError

# The commands of each module in `commands`. Only the module that is asked for is imported.
_MODULES = {
    "sandboxes": ("start", "list", "pause", "resume", "timeout", "delete", "fork", "rewind"),
    "shells": ("exec", "run", "connect"),
    "transfers": ("upload", "download", "port-forward"),
    "reports": ("inspect", "logs", "top", "df"),
    "snapshots": ("snapshot", "tree", "diff", "expire"),
    "rollouts": ("grade", "transcript", "checkpoint", "clean"),
    "groups": ("group",),
    "docker": ("docker",),
    "templates": ("template", "build", "build-interpreter"),
    "images": ("pull", "import", "export"),
    "admin": ("auth", "key", "completion", "node"),
    "host": ("demo", "serve", "gateway", "setup", "doctor", "gc", "verify", "bench", "server"),
}
# The package `agentenv-client` has all but the server.
_HAS_SERVER = os.path.isdir(os.path.join(os.path.dirname(os.path.dirname(__file__)), "server"))
_PACKAGE = "agentenv" if _HAS_SERVER else "agentenv-client"
_MISSING = () if _HAS_SERVER else _MODULES.pop("host")


@click.group(cls=LazyGroup, modules=_MODULES, context_settings={"max_content_width": 100})
@click.version_option(None, "--version", "-V", package_name=_PACKAGE, message="aenv %(version)s")
def aenv() -> None:
    """MicroVM sandboxes for agentic reinforcement learning, behind E2B's API.

    Any unique prefix of an ID will do. Lists are tables on a terminal, and JSON in a pipe.
    """


def _invoke(command: click.Command, name: str) -> int:
    if instruction := os.environ.get(COMPLETION_VARIABLE):
        from click.shell_completion import shell_complete

        return shell_complete(command, {}, name, COMPLETION_VARIABLE, instruction)
    if sys.argv[1:] and sys.argv[1] in _MISSING:
        raise AenvError(
            f"`{name} {sys.argv[1]}` is part of the server, and this is only the client;"
            " install `agentenv` in place of `agentenv-client`"
        )
    try:
        with command.make_context(name, sys.argv[1:], help_option_names=["-h", "--help"]) as call:
            status = command.invoke(call)
    except click.exceptions.Exit as request:
        status = request.exit_code
    if sys.stdout:
        sys.stdout.flush()
    return int(status or 0)


def _outcome(command: click.Command, name: str) -> tuple[int, str]:
    try:
        return _invoke(command, name), ""
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code, ""
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else name
        return error.exit_code, f"{' '.join(error.format_message().split())} See `{path} --help`."
    except (ApiError, Unreachable) as error:
        # The server's text may have line breaks, which only our own messages keep.
        return 1, escaped(error)
    except AenvError as error:
        return getattr(error, "exit_status", 1), str(error)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE, ""
    except OSError as error:
        subject = f"{escaped(error.filename)}: " if error.filename else ""
        return 1, f"{subject}{error.strerror or error}"
    except UnicodeEncodeError as error:
        return 1, f"{error.object[:100]!a} is not valid {error.encoding}"
    except (KeyboardInterrupt, click.Abort):
        return 128 + signal.SIGINT, ""
    except Signalled as stop:
        return 128 + stop.args[0], ""


def _run(command: click.Command, name: str) -> None:
    status = 1

    # Registered first, it runs last, in place of the interpreter's teardown. A thread of the S3 or
    # the peers' library may still be handing over a result, and would abort the process there.
    @atexit.register
    def exit_at_once() -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(status)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status, message = _outcome(command, name)
    if message:
        with contextlib.suppress(OSError):
            say("\n".join(map(escaped, f"{name}: {message}".split("\n"))))
    sys.exit(status)


def main() -> None:
    """Run `aenv`."""
    _run(aenv, "aenv")


def snapshot_image() -> None:
    """Run `aenv-snapshot-image`."""
    from agentenv.cli.commands import images

    _run(images.snapshot_image, "aenv-snapshot-image")
