"""Keeps snapshots from being deleted while an operation needs them."""

from collections import Counter
from collections.abc import Callable
from typing import Self


class Holds:
    def __init__(self, on_release: Callable[[], None]) -> None:
        self._counts: Counter[str] = Counter()
        self._on_release = on_release

    def __contains__(self, snapshot_id: object) -> bool:
        """Safe from the catalog's thread."""
        return snapshot_id in self._counts

    def take(self, snapshot_id: str) -> "Hold":
        """The snapshot may already be gone. If it is found after this call, it stays."""
        self._counts[snapshot_id] += 1
        return Hold(snapshot_id, lambda: self._release(snapshot_id))

    def _release(self, snapshot_id: str) -> None:
        self._counts[snapshot_id] -= 1
        if not self._counts[snapshot_id]:
            del self._counts[snapshot_id]
            self._on_release()


class Hold:
    def __init__(self, snapshot_id: str, release: Callable[[], None]) -> None:
        self.id = snapshot_id
        self._release: Callable[[], None] | None = release

    def release(self) -> None:
        if self._release:
            self._release()
            self._release = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
