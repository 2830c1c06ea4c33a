"""Every error that the product raises on purpose. `api.errors` maps them to E2B's statuses."""

import errno


class AenvError(Exception):
    """Its text names the cause and, where there is one, the fix."""


class ConfigError(AenvError):
    """A setting cannot be used."""


class HostError(AenvError):
    """The host lacks something, or a program on it failed."""


class InvalidRequest(AenvError):
    """The caller asked for something impossible. Nothing has changed."""


class Unsupported(InvalidRequest):
    """The caller asked for a feature of E2B's that this server does not have."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"{feature} is not supported by this server")


class TooLarge(InvalidRequest):
    """A request or a reply is past a limit."""


class Unauthorized(AenvError):
    """A key or a token is missing or wrong."""


class NotFound(AenvError):
    """There is no such sandbox, template or snapshot."""


class NotRunning(NotFound):
    """A sandbox is paused or has ended. The SDKs recognise the words "was not found"."""

    def __init__(self, sandbox_id: str, why: str) -> None:
        super().__init__(f"sandbox {sandbox_id} was not found: {why}")


class Conflict(AenvError):
    """The request does not fit the state that its subject is in."""


class ShuttingDown(AenvError):
    """The server is stopping. Nothing has changed."""


class FormatError(AenvError):
    """A stored file is damaged, or comes from a later release."""


class StorageError(AenvError):
    """Layers could not be read or written."""

    @staticmethod
    def from_errno(code: int | None, message: str) -> "StorageError":
        if code in (errno.ENOSPC, errno.EDQUOT):
            return StorageFull(f"the server's disk is full: {message}")
        return StorageError(message)


class StorageFull(StorageError):
    """The host's disk has no room."""


class SnapshotLost(StorageError):
    """Part of a snapshot was gone before it became durable."""


class VmmError(AenvError):
    """A VMM failed or did not answer."""


class IncompatibleSnapshot(InvalidRequest):
    """A snapshot's memory cannot run on this host's VMM or CPU."""


class GuestUnreachable(AenvError):
    """envd did not answer, or answered nonsense."""


class GuestRefusal(AenvError):
    """envd answered with an error. `code` is an errno, or one of envd's own."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code
