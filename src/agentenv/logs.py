"""The server's log. Each line says which request and which sandbox it is about."""

import faulthandler
import json
import logging
import os
import re
from contextvars import ContextVar
from datetime import UTC, datetime

from agentenv.errors import ConfigError

request_id: ContextVar[str] = ContextVar("request_id", default="")
sandbox_id: ContextVar[str] = ContextVar("sandbox_id", default="")

# The last two are AgentENV's names for text.
_FORMATS = "text", "json", "compact", "pretty"
_LEVELS = "debug", "info", "warning", "error"
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def _fields(record: logging.LogRecord) -> dict[str, object]:
    """Return the current IDs, and whatever the caller gave as `extra={"fields": ...}`."""
    known = {"requestID": request_id.get(), "sandboxID": sandbox_id.get()}
    return {name: value for name, value in known.items() if value} | getattr(record, "fields", {})


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class _TextFormatter(logging.Formatter):
    """A line for each record. A traceback's lines are indented, so that none can be forged."""

    def format(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={value}" for name, value in _fields(record).items())
        lines = [
            " ".join((self.formatTime(record), record.levelname, record.getMessage(), *fields))
        ]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n  ".join(map(_escaped, lines))


class _JsonFormatter(logging.Formatter):
    """A JSON object for each record."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def _choice(variable: str, allowed: tuple[str, ...], default: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or default
    if value not in allowed:
        raise ConfigError(f"{variable} must be one of {', '.join(allowed)}, not {value!a}")
    return value


def configure_logging() -> None:
    """Send the log to stderr, as AENV_LOG_FORMAT and AENV_LOG_LEVEL say."""
    # A fault in native code would otherwise end the process without a word.
    faulthandler.enable(2)
    handler = logging.StreamHandler()
    is_json = _choice("AENV_LOG_FORMAT", _FORMATS, "text") == "json"
    handler.setFormatter(_JsonFormatter() if is_json else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("agentenv").setLevel(_choice("AENV_LOG_LEVEL", _LEVELS, "warning").upper())
    # This library logs the end of every VMM as a failure.
    logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)
