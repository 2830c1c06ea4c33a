"""Keeps snapshots from being deleted while an operation needs them."""

from collections import Counter
from collections.abc import Callable
from typing import Self


class SnapshotRefs:
    """The counts of the refs that operations hold to snapshots."""

    def __init__(self, on_release: Callable[[], None]) -> None:
        self._counts: Counter[str] = Counter()
        self._on_release = on_release

    def __contains__(self, snapshot_id: object) -> bool:
        """Return whether a snapshot has a ref. The catalog's thread may call this."""
        return snapshot_id in self._counts

    def take(self, snapshot_id: str) -> "SnapshotRef":
        """Take a ref. The snapshot may already be gone, but if it is found afterwards, it stays."""
        self._counts[snapshot_id] += 1
        return SnapshotRef(snapshot_id, self)

    def release(self, snapshot_id: str) -> None:
        """Count one ref less."""
        self._counts[snapshot_id] -= 1
        if not self._counts[snapshot_id]:
            del self._counts[snapshot_id]
            self._on_release()


class SnapshotRef:
    """A reference that keeps a snapshot from being deleted until it is released."""

    def __init__(self, snapshot_id: str, refs: SnapshotRefs) -> None:
        self.id = snapshot_id
        self._refs = refs
        self._is_held = True

    def clone(self) -> "SnapshotRef":
        """Take another ref to the same snapshot, which is released on its own."""
        return self._refs.take(self.id)

    def release(self) -> None:
        """Release the ref. Doing so again is harmless."""
        if self._is_held:
            self._refs.release(self.id)
            self._is_held = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
