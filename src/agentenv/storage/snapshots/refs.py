"""Keeps snapshots from being deleted while an operation needs them."""

from collections import Counter
from collections.abc import Callable
from typing import Self


class SnapshotRefs:
    def __init__(self, on_release: Callable[[], None]) -> None:
        self._counts: Counter[str] = Counter()
        self._on_release = on_release

    def __contains__(self, snapshot_id: object) -> bool:
        """Safe from the catalog's thread."""
        return snapshot_id in self._counts

    def take(self, snapshot_id: str) -> "SnapshotRef":
        """The snapshot may already be gone. If it is found after this call, it stays."""
        self._counts[snapshot_id] += 1
        return SnapshotRef(snapshot_id, self)

    def release(self, snapshot_id: str) -> None:
        self._counts[snapshot_id] -= 1
        if not self._counts[snapshot_id]:
            del self._counts[snapshot_id]
            self._on_release()


class SnapshotRef:
    def __init__(self, snapshot_id: str, holds: SnapshotRefs) -> None:
        self.id = snapshot_id
        self._holds = holds
        self._is_held = True

    def clone(self) -> "SnapshotRef":
        """Another, which outlasts this one."""
        return self._holds.take(self.id)

    def release(self) -> None:
        if self._is_held:
            self._holds.release(self.id)
            self._is_held = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
