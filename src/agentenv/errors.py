"""Every error that the product raises on purpose. `server.http.errors` gives their statuses."""

import contextlib
import errno
from collections.abc import Iterator

# What a client is told of an error that was not raised on purpose.
INTERNAL_ERROR = "internal error; see the server's log"


class AenvError(Exception):
    """An expected failure, whose text names the cause and, where there is one, the fix."""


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


class ImageError(InvalidRequest):
    """An image is damaged, forbidden, or of a kind that cannot run here."""


class BuildError(InvalidRequest):
    """A step of a build failed, or a template's start command did."""


class NotAService(BuildError):
    """An image's own command has ended, and so leaves nothing running for a template."""


class Unauthorized(AenvError):
    """A key or a token is missing or wrong."""


class NotFound(AenvError):
    """There is no such sandbox, template or snapshot."""


class ImageNotFound(NotFound):
    """A registry has no such image, or does not admit to having it."""


class RegistryUnreachable(AenvError):
    """A registry does not answer, or keeps failing."""


class NotRunning(NotFound):
    """A sandbox is paused or has ended. The SDKs recognise the words "was not found"."""

    def __init__(self, sandbox_id: str, why: str) -> None:
        super().__init__(f"sandbox {sandbox_id} was not found: {why}")


class Conflict(AenvError):
    """The request does not fit the state that its subject is in."""


class Forbidden(AenvError):
    """A sandbox's port asks for its traffic token, or a route for the operator's key."""


class TooManyRequests(AenvError):
    """Too many requests are open. Nothing has changed."""


class OverQuota(TooManyRequests):
    """An API key has reached one of its quotas. Nothing has changed."""


class Rewound(AenvError):
    """A request was under way in a guest that its sandbox has left behind."""


class Unhealthy(AenvError):
    """An operation needs the guest to answer, and it does not. Nothing has changed."""


class ShuttingDown(AenvError):
    """The server is stopping. Nothing has changed."""


class FormatError(AenvError):
    """A stored file is damaged, or comes from a later release."""


class ChecksumMismatch(FormatError):
    """A hash is wrong. Reading again may cure it."""


class RepositoryUnreachable(AenvError):
    """The repository does not answer, or keeps failing."""


class RepositoryAccessDenied(RepositoryUnreachable):
    """The credentials or the bucket are wrong."""


class StorageError(AenvError):
    """Layers could not be read or written."""

    @staticmethod
    def from_errno(code: int | None, message: str) -> "StorageError":
        """Return StorageFull for an errno that means a full disk, and else a StorageError."""
        if code in (errno.ENOSPC, errno.EDQUOT):
            return StorageFull(f"the server's disk is full: {message}")
        return StorageError(message)


class StorageFull(StorageError):
    """The host's disk has no room."""


class SnapshotLost(StorageError):
    """Part of a snapshot was gone before it became durable."""


class VmmError(AenvError):
    """A VMM failed or did not answer."""


class GuestStopped(VmmError):
    """A guest that is no sandbox shut down or panicked before it had done its work."""


class IncompatibleSnapshot(InvalidRequest):
    """A snapshot's memory cannot run on this host's VMM or CPU."""


class GuestUnreachable(AenvError):
    """envd did not answer, or answered nonsense."""


class GuestBroken(GuestUnreachable):
    """envd hung up, answered nonsense, or stayed silent though the host let it run."""


class PortClosed(GuestUnreachable):
    """Nothing listens on a guest's port. The SDKs recognise the words "port is not open"."""

    def __init__(self, port: int) -> None:
        super().__init__(f"the sandbox is running, but its port is not open: {port}")


class UnknownAccessToken(GuestUnreachable):
    """No sandbox has a request's token."""


class ClusterUnreachable(AenvError):
    """The cluster's database does not answer, or no longer counts this node."""


class NoNode(AenvError):
    """The cluster has no node that could do it. Nothing has changed."""


class NodeUnreachable(AenvError):
    """A node cannot be reached, and nothing was sent to it."""

    def __init__(self, node_id: str, message: str) -> None:
        super().__init__(f"{message} [fault: platform]")
        self.node_id = node_id


class NodeConnectionLost(GuestUnreachable):
    """A node may or may not have done what it was asked."""

    def __init__(self, message: str) -> None:
        super().__init__(f"{message} [fault: platform]")


class NodeError(AenvError):
    """Another node answered with an error, whose status and text are passed on."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class OnAnotherNode(AenvError):
    """Another node has the sandbox. Nothing has changed."""


class HookFailed(AenvError):
    """The operator's extension refused, or did not answer."""


class FileError(AenvError):
    """An operation on a guest's or a volume's file failed. `code` is an errno."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class GuestError(FileError):
    """envd answered with an error, whose code may also be one of its own."""


@contextlib.contextmanager
def prefix_errors(subject: str) -> Iterator[None]:
    """Begin the text of any AenvError from the body with what it happened to."""
    try:
        yield
    except AenvError as error:
        # Several callers may be given the same one.
        if not str(error).startswith(f"{subject}: "):
            error.args = (f"{subject}: {error}",)
        raise
