"""What a transcript keeps of one command: its words, its end, and a little of its output."""

import os
import re
from collections.abc import Mapping
from typing import Any

from agentenv.runtime.endings import Fault
from agentenv.runtime.guest.commands import CommandSpec, ExitStatus, Output
from agentenv.runtime.guest.protocol import Cause, Frame
from agentenv.runtime.telemetry.observer import Observer

_MAX_WORDS = 16
_MAX_WORD_BYTES = 8000
# A shorter value is no secret, and is part of too many ordinary words.
_MIN_HIDDEN_BYTES = 4


class BoundedOutput:
    """The beginning and the end of a stream, with the names of `variables` for their values."""

    def __init__(self, limit: int, variables: Mapping[str, str] | None = None) -> None:
        self._names = {
            value.encode(): name
            for name, value in (variables or {}).items()
            if len(value.encode()) >= _MIN_HIDDEN_BYTES
        }
        # So much more is kept at each cut, in order to recognise a value that lies across it.
        self._margin = max(map(len, self._names), default=0)
        self._head_limit, self._tail_limit = limit // 2, limit - limit // 2
        self._head, self._tail = bytearray(), bytearray()
        self._size = 0

    @property
    def left_out(self) -> int:
        """How many bytes between the beginning and the end are not kept."""
        return max(0, self._size - self._head_limit - self._tail_limit)

    def add(self, data: bytes) -> None:
        """Take the stream's next bytes."""
        self._size += len(data)
        room = self._head_limit + self._margin - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: max(0, len(self._tail) - self._tail_limit - self._margin)]

    def _masked(self, kept: bytes, start: int, stop: int) -> bytes:
        present = sorted((value for value in self._names if value in kept), key=len, reverse=True)
        pieces = []
        for found in re.finditer(b"|".join(map(re.escape, present)), kept) if present else ():
            if found.end() > start and found.start() < stop:
                pieces += [kept[start : found.start()], f"${{{self._names[found[0]]}}}".encode()]
                start = found.end()
        return b"".join([*pieces, kept[start:stop]])

    def text(self) -> str:
        """Return what is kept, with a line in place of what is not."""
        kept = bytes(self._head + self._tail)
        if not self.left_out:
            return self._masked(kept, 0, len(kept)).decode(errors="replace")
        head = self._masked(kept, 0, self._head_limit)
        tail = self._masked(kept, len(kept) - self._tail_limit, len(kept))
        gap = f"\n[{self.left_out} bytes are left out]\n".encode()
        return (head + gap + tail).decode(errors="replace")


class CommandLog:
    """Follows one client's command for its sandbox's transcript.

    `variables` are those that clients have given it. Without a `spec`, another request has started
    the command, and its output is not kept, since its variables are not known.
    """

    def __init__(
        self, observer: Observer, pid: int, spec: CommandSpec | None, variables: Mapping[str, str]
    ) -> None:
        self._observer = observer
        self._pid = pid
        self._is_over = False
        self._streams: dict[str, BoundedOutput] = {}
        if not spec:
            return
        if limit := observer.output_bytes:
            self._streams = {name: BoundedOutput(limit, variables) for name in ("stdout", "stderr")}
        words = []
        for word in spec.arguments[:_MAX_WORDS]:
            kept = BoundedOutput(_MAX_WORD_BYTES, variables)
            kept.add(word.encode())
            words.append(kept.text())
        observer.note("command", pid=pid, command=words, user=spec.user[:100])

    def add(self, output: Output) -> None:
        """Take a piece of the command's output. A terminal's counts as stdout."""
        if self._streams:
            self._streams["stderr" if output.stream is Frame.STDERR else "stdout"].add(output.data)

    def finish(
        self,
        status: ExitStatus | None,
        stalled_seconds: float,
        fault_of_timeout: Fault | None = Fault.WORKLOAD,
    ) -> None:
        """Note how the command has ended. No status means a timeout."""
        outcome: dict[str, Any] = {"status": "signalled", "exitCode": None, "fault": None}
        if not status or Cause.TIMEOUT in status.causes:
            outcome |= {"status": "timed_out", "fault": fault_of_timeout}
        elif os.WIFEXITED(status.wait_status):
            outcome |= {"status": "exited", "exitCode": status.shell_code}
        self.close(stalledSeconds=round(stalled_seconds, 3), **outcome)
        if outcome["exitCode"] != 0:
            # A connection that did not work may be why, and belongs beside it.
            self._observer.record_connections_soon()

    def close(self, **outcome: object) -> None:
        """Note the output so far, unless the command's end has been noted."""
        if not self._is_over:
            self._is_over = True
            output = {name: kept.text() for name, kept in self._streams.items()}
            if outcome or any(output.values()):
                self._observer.note("finish", pid=self._pid, **outcome, **output)
