"""From what a user has typed to the sandboxes or the snapshot that it means."""

import itertools
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, urlencode

from agentenv.cli.client import Json, Server
from agentenv.errors import InvalidRequest, NotFound

_WHOLE_ID = re.compile("[0-9a-f]{20}")
_PREFIX = re.compile("[0-9a-f]{1,19}")
_MOST_SHOWN = 5


def _only(kind: str, prefix: str, matches: Iterable[str]) -> str | None:
    found = list(dict.fromkeys(itertools.islice(matches, _MOST_SHOWN)))
    if len(found) > 1:
        raise InvalidRequest(f"{prefix!r} begins several {kind} ({', '.join(found)}); type more")
    return found[0] if found else None


def sandbox_id(server: Server, typed: str, *, or_ended: bool = False) -> str:
    """A live one is preferred to those that have ended."""
    if _WHOLE_ID.fullmatch(typed):
        return typed
    if _PREFIX.fullmatch(typed):
        for path in ["/v2/sandboxes", *["/endings"] * or_ended]:
            matches = (each["sandboxID"] for each in server.listed(path, idPrefix=typed))
            if found := _only("sandboxes' IDs", typed, matches):
                return found
    raise NotFound(f"no sandbox's ID begins with {typed!r}; `aenv ls` lists them")


def sandboxes(server: Server, metadata: Mapping[str, str], state: str | None = None) -> list[Json]:
    # E2B's API decodes each name and value once more.
    pairs = urlencode({quote(name): quote(value) for name, value in metadata.items()})
    return list(server.listed("/v2/sandboxes", metadata=pairs or None, state=state))


def reference(server: Server, typed: str) -> str:
    """Of a snapshot or a template. A name is preferred to a prefix, and is left to the server."""
    if not typed:
        raise InvalidRequest(
            "the name is empty; `aenv snapshot ls` and `aenv template ls` list them"
        )
    if not _PREFIX.fullmatch(typed):
        return typed
    known = [*server.listed("/snapshots"), *server.listed("/v2/templates")]
    if any(name.partition(":")[0] == typed for each in known for name in each["names"]):
        return typed
    ids = (each.get("snapshotID") or each["templateID"] for each in known)
    matches = (each for each in ids if re.match(f"(?={typed})[0-9a-f]{{20}}(:|$)", each))
    return _only("snapshots' or templates' IDs", typed, matches) or typed
