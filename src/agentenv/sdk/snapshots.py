"""Snapshots: taking, labelling, finding and comparing them, and going back to one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Protocol

from agentenv.client import Json
from agentenv.sdk.connection import AnySandbox, api_of


@dataclass(frozen=True)
class Snapshot:
    """A snapshot. Only `tree` fills in `parent_id`, `template_id` and `sandboxes`."""

    snapshot_id: str
    names: tuple[str, ...]
    parent_id: str | None
    # The sandbox that it was taken from, and the template that its line began with.
    sandbox_id: str | None
    template_id: str | None
    created_at: datetime
    # The live sandboxes whose latest snapshot this is.
    sandboxes: tuple[str, ...]
    metadata: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Change:
    """A file that differs between two snapshots."""

    path: str
    change: Literal["added", "removed", "modified"]
    type: Literal["file", "directory", "symlink", "other"]
    size: int


class _HasSnapshotId(Protocol):
    @property
    def snapshot_id(self) -> str: ...


# An ID or a name, E2B's `SnapshotInfo`, or a member of the tree.
AnySnapshot = str | _HasSnapshotId


def id_of(snapshot: AnySnapshot) -> str:
    """Return what the API calls a snapshot."""
    return snapshot if isinstance(snapshot, str) else snapshot.snapshot_id


def _subject_of(subject: AnySnapshot | AnySandbox) -> str:
    return subject.sandbox_id if isinstance(subject, AnySandbox) else id_of(subject)


def _snapshot_of(item: Json) -> Snapshot:
    return Snapshot(
        snapshot_id=item["snapshotID"],
        names=tuple(item["names"]),
        parent_id=item.get("parentID"),
        sandbox_id=item["sandboxID"],
        template_id=item.get("templateID"),
        created_at=datetime.fromisoformat(item["createdAt"]),
        sandboxes=tuple(item.get("sandboxes", ())),
        metadata=item["metadata"],
    )


def snapshot(
    sandbox: AnySandbox,
    *,
    name: str | None = None,
    metadata: Mapping[str, str] | None = None,
    expires_in: int | None = None,
) -> Snapshot:
    """Take a snapshot with `metadata` on top of its sandbox's. It `expires_in` some seconds."""
    fields = {"name": name, "metadata": dict(metadata or {}), "expiresInSeconds": expires_in}
    with api_of(sandbox) as api:
        return _snapshot_of(api.snapshot(sandbox.sandbox_id, **fields))


def pause(sandbox: AnySandbox, *, expires_in: int | None = None) -> None:
    """Pause a sandbox. With `expires_in`, it is deleted once it is paused for so many seconds."""
    with api_of(sandbox) as api:
        api.pause(sandbox.sandbox_id, expires_in)


def label(sandbox: AnySandbox, snapshot: AnySnapshot, metadata: Mapping[str, str]) -> None:
    """Add to a snapshot's metadata. The sandbox only says which server to ask."""
    with api_of(sandbox) as api:
        api.label(id_of(snapshot), dict(metadata))


def expire(sandbox: AnySandbox, seconds: int | None, snapshot: AnySnapshot | None = None) -> None:
    """Have a snapshot deleted in so many seconds, or else the sandbox once it is paused so long.

    None means never.
    """
    with api_of(sandbox) as api:
        subject = sandbox.sandbox_id if snapshot is None else id_of(snapshot)
        api.expire(subject, seconds, is_sandbox=snapshot is None)


def list_snapshots(metadata: Mapping[str, str] | None = None, **connection: Any) -> list[Snapshot]:
    """List the snapshots that have all of this metadata, newest first."""
    with api_of(None, **connection) as api:
        return list(map(_snapshot_of, api.labelled("/snapshots", metadata or {})))


def rewind(sandbox: AnySandbox, snapshot: AnySnapshot, *, timeout: int | None = None) -> None:
    """Put a sandbox's files, memory and processes back as a snapshot has them. Its ID stays."""
    with api_of(sandbox) as api:
        api.rewind(sandbox.sandbox_id, id_of(snapshot), timeout)


def tree(sandbox: AnySandbox) -> list[Snapshot]:
    """List the snapshots that a sandbox took or comes from, and their relatives, oldest first."""
    with api_of(sandbox) as api:
        return list(map(_snapshot_of, api.tree(sandbox.sandbox_id)))


def prune(sandbox: AnySandbox, top: AnySnapshot, *, keep: Iterable[AnySnapshot] = ()) -> list[str]:
    """Delete a snapshot and its descendants, except `keep` and their ancestors. Return the IDs."""
    kept = [keep] if isinstance(keep, str) else list(map(id_of, keep))
    with api_of(sandbox) as api:
        return api.prune(id_of(top), kept)


def diff(
    sandbox: AnySandbox,
    old: AnySnapshot,
    new: AnySnapshot | AnySandbox | None = None,
    path: str = "/",
) -> list[Change]:
    """List the files under `path` that differ between `old` and `new`, or else the sandbox."""
    with api_of(sandbox) as api:
        found = api.diff(id_of(old), _subject_of(new or sandbox), path)
    return [Change(item["path"], item["change"], item["type"], item["size"]) for item in found]


def patch(
    sandbox: AnySandbox,
    old: AnySnapshot,
    new: AnySnapshot | AnySandbox | None = None,
    path: str = "/",
) -> str:
    """Return what `diff` lists as a patch, for `git apply` in the repository around `path`."""
    with api_of(sandbox) as api:
        return str(api.patch(id_of(old), _subject_of(new or sandbox), path)["patch"])
