"""Learns how much memory this host copies in the time that a move to a fresh VMM takes."""

_MIB = 1 << 20
# A smaller copy is mostly its fixed costs.
_LEAST_SAMPLE = 8 * _MIB
_LEAST, _MOST = 32 * _MIB, 256 * _MIB
_WEIGHT = 0.2


class CopyCostEstimator:
    def __init__(self) -> None:
        self._move_seconds, self._seconds_per_byte = 0.064, 0.001 / _MIB

    def note_copy(self, size: int, seconds: float) -> None:
        if size >= _LEAST_SAMPLE:
            self._seconds_per_byte += _WEIGHT * (seconds / size - self._seconds_per_byte)

    def note_move(self, seconds: float) -> None:
        self._move_seconds += _WEIGHT * (seconds - self._move_seconds)

    @property
    def copy_limit(self) -> int:
        return min(_MOST, max(_LEAST, round(self._move_seconds / self._seconds_per_byte)))
