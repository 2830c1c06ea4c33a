"""A container's processes, followed across pauses of their sandbox and restarts of the server."""

import base64
import contextlib
import json
from collections.abc import Callable, Iterable, Iterator

from agentenv.cli.docker.engine import Engine
from agentenv.cli.docker.http import STDERR, STDOUT, DockerError, field
from agentenv.cli.guest import Command, CommandSpec, Guest
from agentenv.client import ApiError, Json, Unreachable
from agentenv.errors import AenvError

# The tag of a container's main process. An exec's is its ID.
MAIN = "docker-main"
KILLED = 137

_RETRY_SECONDS = 0.5
_USUAL_TERMINAL = 80, 24
# The server's words for a start that fails, and Docker's, which clients match.
_START_ERRORS = (
    ("no directory in PATH", 127, 'exec: "{program}": executable file not found in $PATH'),
    (
        "No such file or directory",
        127,
        'exec: "{program}": stat {program}: no such file or directory',
    ),
    ("cannot execute", 126, 'exec: "{program}": permission denied'),
    ("cwd '", 127, 'chdir to cwd ("{cwd}") set in config.json failed: no such file or directory'),
    ("invalid username", 126, "unable to find user {user}: no matching entries in passwd file"),
)


class NotStarted(DockerError):
    """A process that its own arguments have kept from starting."""

    def __init__(self, exit_code: int, message: str) -> None:
        super().__init__(400, f"unable to start container process: {message}: unknown")
        self.exit_code = exit_code


class Lost(AenvError):
    """A process whose end nobody knows, through no fault of the workload's."""


def set_up(guest: Guest, request: Json) -> None:
    """Have a guest end its processes, or take a container's settings."""
    try:
        with guest.stream("POST", "/setup", json.dumps(request).encode()) as response:
            response.json()
    except ApiError as error:
        if error.code != 501:
            raise
        way = "remove the image with `docker rmi`, and pull or build it again"
        raise DockerError(400, f"the image's template is from an earlier release; {way}") from None


def signal(guest: Guest, tag: str, number: int) -> None:
    """Send a signal to a process, and not to its children, unless it has ended."""
    try:
        guest.call(
            "process.Process/SendSignal", process={"tag": tag}, signal=number, leaderOnly=True
        )
    except ApiError as error:
        if error.code != 404:
            raise


def resize(guest: Guest, tag: str, columns: int, rows: int) -> None:
    """Set the size of a process's terminal."""
    size = {"size": {"cols": columns, "rows": rows}}
    guest.call("process.Process/Update", process={"tag": tag}, pty=size)


def feed(
    guest: Guest, tag: str, pieces: Iterable[bytes], *, is_terminal: bool, closes: bool
) -> None:
    """Write a client's input to a process. If some of it is lost on the way, this raises."""
    try:
        for piece in pieces:
            data = {"pty" if is_terminal else "stdin": base64.b64encode(piece).decode()}
            guest.call("process.Process/SendInput", process={"tag": tag}, input=data)
        if closes and not is_terminal:
            guest.call("process.Process/CloseStdin", process={"tag": tag})
    except ApiError as error:
        # A process may end, or close its input, without reading it all.
        if error.code != 404 and "[fault: workload]" not in str(error):
            raise


def terminal_of(document: Json, is_terminal: bool) -> tuple[int, int] | None:
    """Return the columns and rows that a client asks for, or None for no terminal."""
    size = field(document, "ConsoleSize", list, int)
    if not is_terminal:
        return None
    return (size[1], size[0]) if len(size) == 2 and all(size) else _USUAL_TERMINAL


class Process:
    """One process of a container, by its tag."""

    def __init__(self, engine: Engine, container: Json, tag: str) -> None:
        self.exit_code: int | None = None
        self.ran_out_of_memory = False
        self._engine = engine
        self._container = container
        self._guest = engine.guest(container)
        self._tag = tag
        self._stream = contextlib.ExitStack()
        self._command: Command | None = None

    def start(self, spec: CommandSpec) -> int:
        """Start the process, and return its pid in the guest."""
        try:
            self._command = self._stream.enter_context(self._guest.start(spec))
        except ApiError as error:
            for ours, exit_code, dockers in _START_ERRORS:
                if ours in str(error):
                    facts = {"program": spec.arguments[0], "cwd": spec.cwd, "user": spec.exact_user}
                    raise NotStarted(exit_code, dockers.format(**facts)) from None
            raise
        return self._command.pid

    def output(self, on_pause: Callable[[], None] = lambda: None) -> Iterator[tuple[int, bytes]]:
        """Yield the output until the process ends, and then set `exit_code`, or raise Lost.

        `on_pause` is called whenever the sandbox may have been paused or resumed.
        """
        while self.exit_code is None:
            try:
                with self._stream:
                    command, self._command = self._command, None
                    if not command:
                        command = self._stream.enter_context(self._guest.attach(self._tag))
                        on_pause()
                    for stream, data in command.output():
                        yield STDERR if stream == "stderr" else STDOUT, data
            except (ApiError, Unreachable) as error:
                if isinstance(error, ApiError) and error.code in ("not_found", 404):
                    raise Lost("its process is gone, as after a rewind of its sandbox") from None
                self._wait_until_running(on_pause)
                continue
            detail = command.detail or ""
            if "its output" in detail:
                yield STDERR, f"[aenv docker: {detail}]\n".encode()
            self.exit_code, self.ran_out_of_memory = command.status, "out of memory" in detail

    def _wait_until_running(self, on_pause: Callable[[], None]) -> None:
        """Wait while the sandbox is paused or its server is away. Its end is the process's too."""
        while True:
            try:
                state = self._engine.call(self._container, "GET")["state"]
            except ApiError as error:
                state = "ended" if error.code == 404 else "unknown"
                if error.code == 401:
                    raise Lost(str(error)) from None
            except Unreachable:
                state = "unknown"
            if state == "ended":
                self._blame()
                return
            if state == "paused":
                on_pause()
            self._engine.store.bell(self._container["Id"]).wait(_RETRY_SECONDS)
            if state == "running":
                return

    def _blame(self) -> None:
        try:
            ending = self._engine.call(self._container, "GET", "/ending")
        except (ApiError, Unreachable) as error:
            raise Lost(f"its sandbox is gone: {error}") from None
        if ending["fault"] != "workload":
            raise Lost(
                f"its sandbox ended: {ending['message']} [fault: {ending['fault'] or 'unknown'}]"
            )
        self.exit_code, self.ran_out_of_memory = KILLED, "memory" in ending["reason"]
