"""Reads the settings: defaults, then a TOML file, then environment variables."""

import difflib
import logging
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agentenv.config import DEFAULT_HOME, Settings, setting_names
from agentenv.config.validation import reason_for
from agentenv.errors import ConfigError

log = logging.getLogger(__name__)

# Keys that change nothing here, alone or as whole sections. All but `workers`, which earlier
# releases had, are the original AgentENV's.
_IGNORED = re.compile(
    r"(workers|virtualization_mode|tools|envd\.version|orchestrator|memory_snapshot"
    r"|network\.internal"
    r"|image\.(cache|resolver\.(default_image|convert_standard_oci|try_referrers_\w+))"
    r"|firecracker\.(boot_args|work_dir|serial_dir|version|url"
    r"|log_level|socket_\w+)|machine\.disk_rate_limit\.(bandwidth_burst_bytes|iops_burst)"
    r"|snapshot\.(local_cache_path|image_publish)"
    r"|cluster\.scheduler_\w+|node_identity|pool|ublk|p2p|observability)(\.|$)"
)
# The original AgentENV's names for some settings.
_OTHER_KEYS = {"backend.oss.cache_max_size_gb": "snapshot.cache_max_size_gb"}
_OTHER_VARIABLES = {"backend.posix_fs.snapshot_store": "AENV_SNAPSHOT_STORE"}


def variable_for(name: str) -> str:
    """Return the environment variable of a setting's dotted name."""
    return "API_ADDR" if name == "api_addr" else "AENV_" + name.upper().replace(".", "_")


def default_home(environ: Mapping[str, str] = os.environ) -> str:
    """Return the machine's home if this user owns it or can write there, else the user's own."""
    usual = Path(DEFAULT_HOME)
    nearest = next(path for path in (usual, *usual.parents) if os.path.exists(path))
    if os.stat(nearest).st_uid == os.geteuid() or os.access(nearest, os.W_OK):
        return DEFAULT_HOME
    data = environ.get("XDG_DATA_HOME", "")
    return os.path.join(
        data if os.path.isabs(data) else os.path.expanduser("~/.local/share"), "aenv"
    )


def config_path(named: Path | None, environ: Mapping[str, str] = os.environ) -> Path | None:
    """Return the settings file: the one named, else the variable's, else any in the home."""
    if path := named or environ.get("AENV_CONFIG_PATH"):
        return Path(path)
    usual = Path(environ.get("AENV_HOME_PATH") or default_home(environ), "config", "config.toml")
    return usual if os.path.exists(usual) else None


def load_settings(path: Path | None = None, environ: Mapping[str, str] = os.environ) -> Settings:
    """Read and check the settings. An error names the key or the variable at fault."""
    path = config_path(path, environ)
    values = _read_file(path) if path else {}
    origins = {name: f"{name} in {path}" for name in values}
    for name in setting_names():
        for variable in (_OTHER_VARIABLES.get(name, ""), variable_for(name)):
            if value := environ.get(variable):
                values[name], origins[name] = value, variable
    if environ.get("AENV_WORKERS"):
        log.warning("AENV_WORKERS does not apply to this server and is ignored")
    _expand_paths(values, default_home(environ))

    nested: dict[str, Any] = {}
    for name, value in values.items():
        *sections, key = name.split(".")
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
        table[key] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        # A number is the place of an item in a list.
        name = ".".join(part for part in problem["loc"] if isinstance(part, str))
        reason = reason_for(problem)
        if isinstance(problem["loc"][-1] if name else None, int):
            reason = f"each item {reason}"
        raise ConfigError(f"{origins.get(name, name)}: {reason}" if name else reason) from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    known = setting_names()
    values = {}
    for name, value in _flatten(document):
        name = _OTHER_KEYS.get(name, name)
        if name in known:
            values[name] = value
        elif _IGNORED.match(name):
            log.warning("%s: %s does not apply to this server and is ignored", path, name)
        else:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise ConfigError(f"{path}: unknown key {name!r}; the nearest is {nearest!r}")
    return values


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _expand_paths(values: dict[str, Any], home: str) -> None:
    """Make paths absolute, and fill in `~`, `$AENV_HOME` and `$AENV_RUNTIME`."""
    defaults = {
        "home_path": home,
        "runtime_path": "$AENV_HOME/run",
        "deps_path": "$AENV_HOME/deps",
    }
    roots: dict[str, str] = {}
    for name in setting_names():
        value = values.get(name, defaults.get(name))
        if name.endswith(("_path", "_store")) and isinstance(value, str):
            value = re.sub(r"^\$\{?(\w+)\}?", lambda found: roots.get(found[1], found[0]), value)
            try:
                values[name] = os.path.realpath(os.path.expanduser(value))
            except ValueError as error:
                raise ConfigError(f"{name}: {value!a} cannot be a path here: {error}") from None
            if name in ("home_path", "runtime_path"):
                roots[f"AENV_{name.removesuffix('_path').upper()}"] = values[name]
