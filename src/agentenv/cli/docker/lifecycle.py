"""A container's life: it starts, lasts as long as its main process, and can be started again.

While it runs, one thread of one `aenv docker` is its *monitor*, and holds a lock to say so. The
monitor keeps its log, publishes its ports, checks its health and records its end. A container whose
monitor has gone is adopted by the next `sweep`.
"""

import contextlib
import fcntl
import functools
import logging
import threading
import time
from collections.abc import Iterator
from typing import IO

from agentenv.cli.docker import health, options, processes
from agentenv.cli.docker.engine import Engine, Removed, in_background, is_running
from agentenv.cli.docker.http import DockerError
from agentenv.cli.docker.ports import publish
from agentenv.cli.docker.processes import KILLED, MAIN, Lost, NotStarted, Process
from agentenv.cli.docker.state import LogWriter, timestamp
from agentenv.cli.guest import CommandSpec
from agentenv.client import ApiError, Json, route
from agentenv.errors import AenvError

log = logging.getLogger(__name__)

WAS_LOST = "the container was lost"

_LOST = 255
_STOP_SECONDS = 10
_KILL_SECONDS = 60
_MAX_RENEWAL_SECONDS = 600
MAX_RESTART_DELAY_SECONDS = 60


def renewal_seconds(container: Json) -> float:
    """Return how often the timeout of a container that is in use is renewed."""
    return min(_MAX_RENEWAL_SECONDS, int(container["Lifetime"]) / 4)


def sandbox_timeout(container: Json) -> int:
    """Return the timeout of a container's sandbox, which allows for renewals that come late."""
    return int(container["Lifetime"]) + round(2 * renewal_seconds(container))


def not_running(container: Json) -> DockerError:
    """Return Docker's error for a container that must be running, with the cause if it is lost."""
    cause = f": {container['State']['Error']}" if container["State"]["Status"] == "dead" else ""
    return DockerError(409, f"container {container['Id']} is not running{cause}")


# Pausing its sandbox, for `docker pause` or because the container is stopped.


def pause_sandbox(engine: Engine, container: Json) -> None:
    """Pause a locked container's sandbox, which the server then keeps for the lifetime."""
    engine.change(container, HasPaused=time.time())
    with ignoring(409):
        engine.client.pause(container["Sandbox"], sandbox_timeout(container))


def resume_sandbox(engine: Engine, container: Json) -> None:
    """Make sure that a locked container's sandbox runs."""
    state = container["State"]
    if state["Status"] == "dead":
        raise not_running(container)
    if state["HasPaused"] or state["Status"] == "paused":
        engine.call(container, "POST", "/connect", {"timeout": sandbox_timeout(container)})
        # Its forks would inherit the retention.
        engine.client.expire(container["Sandbox"], None, is_sandbox=True)
        engine.change(container, HasPaused=0)


@contextlib.contextmanager
def ignoring(status: int) -> Iterator[None]:
    """Suppress the server's errors that have this status."""
    try:
        yield
    except ApiError as error:
        if error.code != status:
            raise


# Its runs.


def _monitor_lock(engine: Engine, container: Json, mode: int = fcntl.LOCK_EX) -> IO[bytes] | None:
    return engine.store.lock(f"containers/{container['Id']}/monitor", mode)


def start(engine: Engine, container: Json, *, is_restart: bool = False) -> bool:
    """Start a container's main process, and tell whether it was not running already."""
    with engine.locked(container) as container, contextlib.ExitStack() as stack:
        status = container["State"]["Status"]
        if status == "paused":
            raise DockerError(409, "cannot start a paused container, try unpause instead")
        if status == "running" or (status == "restarting") != is_restart:
            return False
        # The last run's monitor may still be closing its ports.
        if lock := _monitor_lock(engine, container):
            stack.enter_context(lock)
        config, host = container["Config"], container["HostConfig"]
        spec = CommandSpec(
            options.command_line(config),
            config["WorkingDir"] or "/",
            {"TERM": "xterm"} | options.variables(config["Env"]) if config["Tty"] else {},
            with_input=config["OpenStdin"],
            terminal=processes.terminal_of(host, config["Tty"]),
            tag=MAIN,
            exact_user=config["User"] or "root",
        )
        process = Process(engine, container, MAIN)
        try:
            resume_sandbox(engine, container)
            if status != "created":
                # The server may have been away when the last run ended.
                processes.set_up(engine.guest(container), {"killAll": True})
            ports = publish(engine, container, options.published_ports(config, host)[0], stack)
            pid = process.start(spec)
        except AenvError as error:
            code = error.exit_code if isinstance(error, NotStarted) else 128
            status = "exited" if is_restart else status
            container = engine.change(container, Status=status, ExitCode=code, Error=str(error))
            if host.get("AutoRemove"):
                _delete(engine, container)
            if isinstance(error, NotStarted):
                raise DockerError(400, f"OCI runtime create failed: {error}") from None
            raise
        state = {"Status": "running", "Pid": pid, "ExitCode": 0, "Error": "", "OOMKilled": False}
        state |= {"StartedAt": timestamp(), "Ports": ports, "WasStopped": False}
        if health.command_of(container):
            state["Health"] = {"Status": "starting", "FailingStreak": 0, "Log": []}
        state["RestartCount"] = container["State"]["RestartCount"] + 1 if is_restart else 0
        container = engine.change(container, "start", **state)
        in_background(_monitor, engine, container, process, stack.pop_all())
    return True


def _follow_pause(engine: Engine, container: Json) -> None:
    """Show a pause or a resume that was not Docker's, such as that of the container's group."""
    lock = engine.store.lock(f"containers/{container['Id']}/lock", fcntl.LOCK_EX | fcntl.LOCK_NB)
    with lock or contextlib.nullcontext(), contextlib.suppress(AenvError):
        current = engine.store.get("container", container["Id"])
        if lock and current:
            status = engine.call(container, "GET")["state"]
            if status == "running" and current["State"]["HasPaused"]:
                resume_sandbox(engine, current)
            if status != current["State"]["Status"]:
                engine.change(
                    container, "pause" if status == "paused" else "unpause", Status=status
                )


def _monitor(engine: Engine, container: Json, process: Process, held: contextlib.ExitStack) -> None:
    has_ended = threading.Event()
    with held:
        held.callback(has_ended.set)
        if container["State"].get("Health"):
            in_background(health.keep_checking, engine, container, has_ended)
        follow_pause = functools.partial(_follow_pause, engine, container)
        try:
            writer = LogWriter(engine.store.directory_of(container["Id"]))
            with contextlib.closing(writer):
                for stream, data in process.output(follow_pause):
                    writer.add(stream, data)
                    engine.store.ring(container["Id"])
            end: Json = {"ExitCode": process.exit_code, "OOMKilled": process.ran_out_of_memory}
        except (Lost, OSError) as error:
            end = {"ExitCode": _LOST, "Error": f"{WAS_LOST}: {error}"}
        has_ended.set()
        container = _record_end(engine, container, end)
    if container and is_removed_at_its_end(container):
        with contextlib.suppress(Removed):
            remove(engine, container, is_forced=True)
    elif container and container["State"]["Status"] == "restarting":
        _restart_soon(engine, container)


def is_removed_at_its_end(container: Json) -> bool:
    """Tell whether a container has --rm, and is not being restarted."""
    return bool(container["HostConfig"].get("AutoRemove")) and not container["State"]["IsKept"]


def _has_ended(engine: Engine, container: Json) -> bool:
    """Tell whether a container's sandbox is known to be gone."""
    with contextlib.suppress(AenvError):
        return not engine.client.find(route("/sandboxes/{}", container["Sandbox"]))
    return False


def _record_end(engine: Engine, container: Json, end: Json) -> Json:
    """End the container's other processes, as its main one has, and record that."""
    status = "exited"
    try:
        processes.set_up(engine.guest(container), {"killAll": True})
    except AenvError as error:
        if end.get("Error") or _has_ended(engine, container):
            status, end = "dead", {"Error": str(error)} | end
    with engine.store.changing("container", container["Id"]) as current:
        if current:
            state, policy = current["State"], current["HostConfig"].get("RestartPolicy") or {}
            most = policy.get("MaximumRetryCount") or float("inf")
            has_failed = end["ExitCode"] and state["RestartCount"] < most
            is_always = policy.get("Name") in ("always", "unless-stopped")
            restarts = is_always or (policy.get("Name") == "on-failure" and has_failed)
            if restarts and status == "exited" and not state["WasStopped"]:
                status = "restarting"
            state |= end | {"Status": status, "Pid": 0, "Ports": {}, "FinishedAt": timestamp()}
            if state.get("Health"):
                state["Health"]["Status"] = "unhealthy"
            engine.announce(current, "die")
        return current


def _restart_soon(engine: Engine, container: Json) -> None:
    time.sleep(
        min(MAX_RESTART_DELAY_SECONDS, 0.1 * 2 ** min(10, container["State"]["RestartCount"]))
    )
    start(engine, container, is_restart=True)


def adopt(engine: Engine, container: Json) -> None:
    """Become a running container's monitor, unless it has one."""
    with contextlib.ExitStack() as stack:
        lock = _monitor_lock(engine, container, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not lock:
            return
        stack.enter_context(lock)
        container = engine.store.get("container", container["Id"])
        if container and container["State"]["Status"] in ("running", "paused"):
            try:
                publish(engine, container, container["State"]["Ports"], stack)
            except DockerError as error:
                log.warning("%s: %s", container["Name"], error)
            process = Process(engine, container, MAIN)
            in_background(_monitor, engine, container, process, stack.pop_all())


def kill(engine: Engine, container: Json, number: int) -> None:
    """Send the main process a signal, unless it has ended. After SIGKILL, wait for its end."""
    is_fatal = number == options.signal_number("KILL")
    stop_signal = options.signal_number(container["Config"]["StopSignal"] or "TERM")
    with engine.locked(container) as container:
        if is_fatal or number == stop_signal:
            container = engine.change(container, WasStopped=True)
        if container["State"]["Status"] == "restarting" and container["State"]["WasStopped"]:
            engine.change(container, Status="exited")
        if container["State"]["Status"] not in ("running", "paused"):
            return
        if container["State"]["Status"] == "paused":
            unpause(engine, container)
        engine.announce(container, "kill", signal=str(number))
        processes.signal(engine.guest(container), MAIN, number)
        if is_fatal:
            # One of its children could else keep its output open.
            processes.set_up(engine.guest(container), {"killAll": True})
    if is_fatal and not engine.wait_for_exit(container, _KILL_SECONDS):
        raise DockerError(500, "tried to kill container, but did not receive an exit event")


@contextlib.contextmanager
def with_files(engine: Engine, container: Json) -> Iterator[None]:
    """Keep a container's sandbox running, so that its files can be reached if it is stopped."""
    files = engine.store.locked(f"containers/{container['Id']}/files", fcntl.LOCK_SH)
    with engine.using(container), files:
        with engine.locked(container) as container:
            if container["State"]["Status"] == "paused":
                raise DockerError(409, f"Container {container['Id']} is paused, unpause it first")
            resume_sandbox(engine, container)
        yield


def unpause(engine: Engine, container: Json) -> None:
    """Let a locked container go on."""
    resume_sandbox(engine, container)
    engine.change(container, "unpause", Status="running")


def stop(engine: Engine, container: Json, signal: str, seconds: float | None) -> None:
    """Ask the main process to end, and kill it after so many seconds."""
    config = container["Config"]
    seconds = config.get("StopTimeout", _STOP_SECONDS) if seconds is None else seconds
    number = options.signal_number(signal or config["StopSignal"] or "TERM")
    engine.change(container, WasStopped=True)
    # With --rm, its end removes it.
    with contextlib.suppress(Removed):
        kill(engine, container, number)
        if not engine.wait_for_exit(container, seconds if seconds >= 0 else float("inf")):
            kill(engine, container, options.signal_number("KILL"))
    engine.announce(container, "stop")


def _delete(engine: Engine, container: Json) -> None:
    if container["Sandbox"]:
        with ignoring(404):
            engine.client.kill(container["Sandbox"])
    with engine.store.transaction():
        container = engine.store.get("container", container["Id"])
        if is_running(container):
            container["State"]["ExitCode"] = KILLED
            engine.announce(container, "die")
        engine.store.delete("container", container["Id"])
        engine.announce(container, "destroy")


def remove(engine: Engine, container: Json, *, is_forced: bool) -> None:
    """Delete a container and its sandbox. Its log stays until nobody reads it."""
    with engine.locked(container) as container:
        if is_running(container) and not is_forced:
            status, name = container["State"]["Status"], container["Name"]
            way = "stop the container before removing or force remove"
            raise DockerError(
                409, f'cannot remove container "/{name}": container is {status}: {way}'
            )
        _delete(engine, container)
    # The next container may want its ports at once, and its monitor is about to close them.
    if container["State"]["Ports"] and (lock := _monitor_lock(engine, container)):
        lock.close()
