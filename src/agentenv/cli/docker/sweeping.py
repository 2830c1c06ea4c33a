"""What is done to containers unasked: adopting, renewing, pausing and removing them."""

import contextlib
import fcntl
import logging
import shutil
import time

from agentenv.cli.docker.engine import Engine, Removed, is_running
from agentenv.cli.docker.lifecycle import (
    MAX_RESTART_DELAY_SECONDS,
    adopt,
    ignoring,
    is_removed_at_its_end,
    pause_sandbox,
    remove,
    renewal_seconds,
    sandbox_timeout,
    start,
)
from agentenv.cli.docker.state import unix_time
from agentenv.client import Json
from agentenv.errors import AenvError

log = logging.getLogger(__name__)

# A stopped container's sandbox is paused once nobody has used it for this long.
_PARK_SECONDS = 30


def _renew(engine: Engine, container: Json) -> None:
    """Have the server keep a container's sandbox for another lifetime."""
    paused_at, seconds = container["State"]["HasPaused"], sandbox_timeout(container)
    with ignoring(404):
        if paused_at:
            kept = round(time.time() - paused_at) + seconds
            engine.client.expire(container["Sandbox"], kept, is_sandbox=True)
        else:
            engine.call(container, "POST", "/timeout", {"timeout": seconds})
    engine.change(container, RenewedAt=time.time())


def _park(engine: Engine, container: Json) -> None:
    """Pause a stopped container's sandbox, unless somebody is copying its files."""
    files = engine.store.lock(f"containers/{container['Id']}/files", fcntl.LOCK_EX | fcntl.LOCK_NB)
    if files:
        with files, engine.locked(container) as container, ignoring(404):
            if _may_park(container):
                pause_sandbox(engine, container)


def _may_park(container: Json) -> bool:
    # The others of a network are to find its ports closed, and not silent.
    is_stopped = container["State"]["Status"] in ("created", "exited")
    return is_stopped and not container["State"]["HasPaused"] and not container["Group"]


def _tend(engine: Engine, container: Json, is_used: bool, is_last: bool) -> None:
    state, now = container["State"], time.time()
    if is_used and (is_last or now > state["UsedAt"] + 1):
        container = engine.change(container, UsedAt=now) or container
        state = container["State"]
    if now > state["UsedAt"] + container["Lifetime"] and not is_used:
        log.warning(
            "removing %s, which nobody has used for %d s", container["Name"], container["Lifetime"]
        )
        remove(engine, container, is_forced=True)
        return
    if state["UsedAt"] > state["RenewedAt"] + renewal_seconds(container):
        _renew(engine, container)
    has_ended = state["Status"] in ("exited", "dead")
    if has_ended and is_removed_at_its_end(container):
        remove(engine, container, is_forced=True)
    elif _may_park(container) and (is_last or now > state["UsedAt"] + _PARK_SECONDS):
        _park(engine, container)
    elif is_last:
        return
    elif state["Status"] == "restarting":
        if now > unix_time(state["FinishedAt"]) + 2 * MAX_RESTART_DELAY_SECONDS:
            start(engine, container, is_restart=True)
    elif is_running(container):
        adopt(engine, container)


def _remove_leftovers(engine: Engine) -> None:
    """Delete the names of creates that were cut short, and the logs of removed containers."""
    for directory in (engine.store.directory / "containers").iterdir():
        container = engine.store.get("container", directory.name)
        if container and container["Sandbox"]:
            continue
        with contextlib.ExitStack() as locks:
            for name in ("lock", "monitor", "readers"):
                path = f"containers/{directory.name}/{name}"
                lock = engine.store.lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not lock:
                    break
                locks.enter_context(lock)
            else:
                container = engine.store.get("container", directory.name)
                if not (container and container["Sandbox"]):
                    engine.store.delete("container", directory.name)
                    shutil.rmtree(directory, ignore_errors=True)


def sweep(engine: Engine, *, is_last: bool = False) -> None:
    """Adopt, renew, pause and remove the containers that need it. `is_last` means on exit."""
    containers, used = engine.containers(), engine.take_used()
    # A database is in use for as long as the application beside it is.
    groups = {each["Group"] for each in containers if each["Id"] in used} - {None}
    for container in containers:
        try:
            is_used = container["Id"] in used or container["Group"] in groups
            _tend(engine, container, is_used, is_last)
        except Removed:
            continue
        except AenvError as error:
            log.warning("%s: %r", container["Name"], str(error))
    with engine.store.locked("setup"):
        _remove_leftovers(engine)
    engine.store.forget_the_past()
