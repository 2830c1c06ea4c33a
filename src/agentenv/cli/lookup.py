"""Resolves the names and prefixes of IDs that a user types."""

import contextlib
import itertools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from agentenv.cli.credentials import open_client
from agentenv.client import Client, route
from agentenv.errors import Conflict, InvalidRequest, NotFound

if TYPE_CHECKING:
    from agentenv.cli.guest import Guest

_WHOLE_ID = re.compile("[0-9a-f]{20}")
_PREFIX = re.compile("[0-9a-f]{1,19}")
_MAX_SHOWN = 5


def _only(kind: str, prefix: str, matches: Iterable[str]) -> str | None:
    found = list(dict.fromkeys(itertools.islice(matches, _MAX_SHOWN)))
    if len(found) > 1:
        raise InvalidRequest(f"{prefix!r} begins several {kind} ({', '.join(found)}); type more")
    return found[0] if found else None


def sandbox_id(client: Client, typed: str, *, or_ended: bool = False) -> str:
    """Complete a prefix of a sandbox's ID. A live sandbox is preferred to one that has ended."""
    if _WHOLE_ID.fullmatch(typed):
        return typed
    if _PREFIX.fullmatch(typed):
        for path in ["/v2/sandboxes", "/endings"] if or_ended else ["/v2/sandboxes"]:
            matches = (sandbox["sandboxID"] for sandbox in client.paginate(path, idPrefix=typed))
            if found := _only("sandboxes' IDs", typed, matches):
                return found
    raise NotFound(f"no sandbox's ID begins with {typed!r}; `aenv ls` lists them")


def guest(typed: str, user: str | None = None) -> "Guest":
    """Find a sandbox that can take commands now."""
    # Its dataclasses would slow the start of the commands that need no guest.
    from agentenv.cli.guest import Guest

    client = open_client()
    found = sandbox_id(client, typed)
    sandbox = client.get(route("/sandboxes/{}", found))
    if sandbox["state"] == "paused" and not sandbox["lifecycle"]["autoResume"]:
        raise Conflict(f"sandbox {found} is paused; run `aenv resume {found}`")
    return Guest.of(client, sandbox, user)


def reference(client: Client, typed: str) -> str:
    """Resolve a snapshot or a template. A name wins over a prefix, and is left to the server."""
    if not typed:
        raise InvalidRequest(
            "the name is empty; `aenv snapshot ls` and `aenv template ls` list them"
        )
    if not _PREFIX.fullmatch(typed):
        return typed
    known = [*client.paginate("/snapshots"), *client.paginate("/v2/templates")]
    if any(name.partition(":")[0] == typed for item in known for name in item["names"]):
        return typed
    ids = (item.get("snapshotID") or item["templateID"] for item in known)
    matches = (
        known_id for known_id in ids if re.match(f"(?={typed})[0-9a-f]{{20}}(:|$)", known_id)
    )
    return _only("snapshots' or templates' IDs", typed, matches) or typed


def subject(client: Client, typed: str, *, or_ended: bool = False) -> tuple[str, bool]:
    """Resolve a sandbox, a snapshot or a template, and tell whether it is a sandbox."""
    if _WHOLE_ID.fullmatch(typed):
        path = route("/sandboxes/{}", typed)
        return typed, bool(client.find(path) or client.find(f"{path}/ending"))
    found = reference(client, typed)
    is_prefix = found == typed and _PREFIX.fullmatch(typed)
    if is_prefix and not client.find(route("/snapshots/{}", typed), (400, 404)):
        with contextlib.suppress(NotFound):
            return sandbox_id(client, typed, or_ended=or_ended), True
    return found, False
