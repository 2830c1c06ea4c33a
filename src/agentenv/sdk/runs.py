"""Whole runs, which are known by their metadata: checkpointing, restoring and removing one.

These functions need no sandbox. `connection` is as for `Sandbox.create`: `api_url`, `api_key` and
the like, which default to the `E2B_` variables.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from agentenv.client import Json, route
from agentenv.sdk.connection import api_of

_DELETION_SECONDS = 900


@dataclass(frozen=True)
class Checkpoint:
    """A run's checkpoint, with the metadata that chose its sandboxes."""

    name: str
    created_at: datetime
    metadata: dict[str, str]
    sandbox_ids: tuple[str, ...]


def _checkpoint_of(item: Json) -> Checkpoint:
    ids = tuple(member["sandboxID"] for member in item["sandboxes"])
    return Checkpoint(
        item["name"], datetime.fromisoformat(item["createdAt"]), item["metadata"], ids
    )


def checkpoint(name: str, metadata: Mapping[str, str], **connection: Any) -> Checkpoint:
    """Snapshot all sandboxes that have this metadata, durably. If that fails, nothing is left."""
    with api_of(None, **connection) as api:
        return _checkpoint_of(api.checkpoint(name, dict(metadata)))


def restore(name: str, *, timeout: int | None = None, **connection: Any) -> dict[str, str]:
    """Replace a run's sandboxes by a checkpoint's, all or none. Return each old ID's new one.

    Every sandbox that has the run's metadata ends, so an earlier trainer's handles are refused.
    """
    with api_of(None, **connection) as api:
        return {item["replaces"]: item["sandboxID"] for item in api.restore(name, timeout)}


def list_checkpoints(
    metadata: Mapping[str, str] | None = None, **connection: Any
) -> list[Checkpoint]:
    """List the checkpoints that were taken by all of this metadata, oldest first."""
    with api_of(None, **connection) as api:
        return list(map(_checkpoint_of, api.labelled("/run-checkpoints", metadata or {})))


def delete_checkpoint(name: str, **connection: Any) -> None:
    """Delete a checkpoint. Sandboxes that were restored from it stay."""
    with api_of(None, **connection) as api:
        api.call("DELETE", route("/run-checkpoints/{}", name), seconds=_DELETION_SECONDS)


def clean(
    metadata: Mapping[str, str], *, keep_checkpoints: bool = False, **connection: Any
) -> list[tuple[str, str]]:
    """Delete the sandboxes, snapshots and checkpoints that have this metadata, and list them."""
    with api_of(None, **connection) as api:
        return list(api.clean(metadata, keep_checkpoints=keep_checkpoints))
