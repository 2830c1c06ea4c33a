"""A container's health check."""

import threading
import time

from agentenv.cli.docker.engine import Engine
from agentenv.cli.docker.state import timestamp, unix_time
from agentenv.client import ApiError, Json
from agentenv.errors import AenvError

_HEALTH_DEFAULTS = {"Interval": 30, "Timeout": 30, "StartPeriod": 0, "StartInterval": 5}
_HEALTH_OUTPUT_BYTES = 4096


def command_of(container: Json) -> list[str]:
    """Return the command that checks a container's health, or nothing if it has none."""
    kind, *words = container["Config"].get("Healthcheck", {}).get("Test") or ["NONE"]
    return {"CMD": words, "CMD-SHELL": ["/bin/sh", "-c", *words]}.get(kind, []) if words else []


def keep_checking(engine: Engine, container: Json, has_ended: threading.Event) -> None:
    """Check a running container by Docker's rules until it has ended, and record each result."""
    config = container["Config"]
    check = config["Healthcheck"]
    seconds = {name: (check.get(name) or 0) / 10**9 or n for name, n in _HEALTH_DEFAULTS.items()}
    lenient_until = unix_time(container["State"]["StartedAt"]) + seconds["StartPeriod"]
    health = container["State"]["Health"]
    where = {"user": config["User"] or "root", "cwd": config["WorkingDir"] or "/"}
    while True:
        is_lenient = health["Status"] == "starting" and time.time() < lenient_until
        if has_ended.wait(seconds["StartInterval" if is_lenient else "Interval"]):
            return
        began = timestamp()
        try:
            # Its timeout does not count the time that a crowded node withholds.
            result = engine.client.run(
                container["Sandbox"], command_of(container), seconds["Timeout"], **where
            )
        except AenvError as error:
            if not (isinstance(error, ApiError) and error.code in (400, 401)):
                # The sandbox is paused or its server is away, which says nothing of its health.
                continue
            result = {"exitCode": -1, "timedOut": False, "stdout": "", "stderr": str(error)}
        code, output = result["exitCode"], result["stdout"] + result["stderr"]
        if result["timedOut"]:
            code, output = -1, f"Health check exceeded timeout ({seconds['Timeout']:g}s)"
        entry = {"Start": began, "End": timestamp(), "ExitCode": code}
        failures = 0 if not code else health["FailingStreak"] + (not is_lenient)
        status = "unhealthy" if failures >= (check.get("Retries") or 3) else health["Status"]
        status = status if code else "healthy"
        event = f"health_status: {status}" if status != health["Status"] else None
        entries = [*health["Log"][-4:], entry | {"Output": output[:_HEALTH_OUTPUT_BYTES]}]
        health = {"Status": status, "FailingStreak": failures, "Log": entries}
        if not has_ended.is_set():
            engine.change(container, event, Health=health)
