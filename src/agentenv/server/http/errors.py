"""The one place where errors become E2B's statuses, codes and texts."""

import errno
import logging
from collections.abc import Sequence

from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from agentenv import errors
from agentenv.config.validation import Problem, describe
from agentenv.runtime.guest.protocol import NO_SUCH_USER

log = logging.getLogger(__name__)


class DeadlineExceeded(errors.AenvError):
    """A stream reached the time limit that its client set."""


class ErrorBody(TypedDict):
    """An error. Its code is the HTTP status."""

    code: int
    message: str


# The HTTP status and the Connect protocol's code of each error. The first row that fits counts.
_BY_TYPE: tuple[tuple[type[Exception], int, str], ...] = (
    (errors.Unsupported, 400, "unimplemented"),
    (errors.TooLarge, 413, "invalid_argument"),
    (errors.InvalidRequest, 400, "invalid_argument"),
    (errors.Unauthorized, 401, "unauthenticated"),
    (errors.NotRunning, 404, "unavailable"),
    (errors.NotFound, 404, "not_found"),
    (errors.Conflict, 409, "already_exists"),
    (errors.Rewound, 409, "aborted"),
    (errors.GuestUnreachable, 502, "unavailable"),
    (errors.RegistryUnreachable, 502, "unavailable"),
    (errors.RepositoryUnreachable, 502, "unavailable"),
    (errors.HookFailed, 502, "unavailable"),
    (errors.Forbidden, 403, "permission_denied"),
    (errors.TooManyRequests, 429, "resource_exhausted"),
    (errors.Unhealthy, 503, "unavailable"),
    (errors.OnAnotherNode, 421, "unavailable"),
    (errors.ClusterUnreachable, 503, "unavailable"),
    (errors.NoNode, 503, "unavailable"),
    (errors.NodeUnreachable, 503, "unavailable"),
    (errors.ShuttingDown, 503, "unavailable"),
    (DeadlineExceeded, 504, "deadline_exceeded"),
    (errors.StorageFull, 507, "internal"),
)
_BAD_ARGUMENT = (
    *(errno.EINVAL, errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY),
    *(errno.ENAMETOOLONG, errno.ELOOP, errno.EXDEV),
)
_BY_GUEST_CODE = {
    **dict.fromkeys(_BAD_ARGUMENT, (400, "invalid_argument")),
    **dict.fromkeys((errno.ENOENT, errno.ESRCH, errno.ESTALE), (404, "not_found")),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), (403, "permission_denied")),
    # Not resource_exhausted, which the SDKs report as a rate limit.
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), (507, "internal")),
    errno.EEXIST: (409, "already_exists"),
    errno.ENOSYS: (501, "unimplemented"),
    NO_SUCH_USER: (401, "unauthenticated"),
}
_CONNECT_STATUS = {"unimplemented": 501, "internal": 500, "unavailable": 503}


def _classify(error: Exception) -> tuple[int, str, str]:
    """Return an error's HTTP status, Connect code and text. An internal one is logged."""
    if isinstance(error, errors.FileError):
        return *_BY_GUEST_CODE.get(error.code, (500, "internal")), str(error)
    if isinstance(error, errors.NodeError):
        return error.status, "unavailable", str(error)
    for kind, status, code in _BY_TYPE:
        if isinstance(error, kind):
            return status, code, str(error)
    if isinstance(error, errors.AenvError):
        log.error("a request failed: %s", error)
        return 500, "internal", str(error)
    log.error("a request failed", exc_info=error)
    return 500, "internal", errors.INTERNAL_ERROR


def error_body(error: Exception) -> ErrorBody:
    """Describe an error in JSON, for a response that reports several outcomes."""
    status, _, message = _classify(error)
    return {"code": status, "message": message}


def plain_response(status: int, message: str, **more: str) -> JSONResponse:
    """Return a response in E2B's shape for errors."""
    # The SDKs would repeat even a POST, whose first attempt may have had its effect.
    headers = {"Should-Retry": "false"} if status in (502, 504) else None
    return JSONResponse({"code": status, "message": message, **more}, status, headers)


def error_response(error: Exception) -> JSONResponse:
    """Return the control plane's response to an error."""
    status, _, message = _classify(error)
    return plain_response(status, message)


def _with_fault(error: Exception, status: int, message: str) -> str:
    """Add whose fault a data-plane error is, unless its status or its own text says so.

    The text is all that the SDKs pass on. The tag comes last, so no path in the text can forge it.
    """
    says_so = errors.NotRunning | errors.NodeUnreachable | DeadlineExceeded
    if status in (400, 401, 404) or isinstance(error, says_so):
        return message
    if isinstance(error, errors.GuestError | errors.GuestBroken):
        return f"{message} [fault: workload]"
    if (status >= 500 or status == 429) and not isinstance(error, errors.GuestUnreachable):
        return f"{message} [fault: platform]"
    return message


def connect_error(error: Exception) -> dict[str, str]:
    """Describe an error as the last frame of a Connect stream does."""
    status, code, message = _classify(error)
    return {"code": code, "message": _with_fault(error, status, message)}


def sandbox_error_response(
    error: Exception, sandbox_id: str, *, is_rpc: bool = False
) -> JSONResponse:
    """Return the data plane's response to an error.

    A 404 from here would read as a missing file, so a missing sandbox is a 502.
    """
    status, code, message = _classify(error)
    message = _with_fault(error, status, message)
    if isinstance(error, errors.NotRunning | errors.GuestUnreachable):
        return plain_response(502, message, sandboxId=sandbox_id)
    if is_rpc:
        return JSONResponse({"code": code, "message": message}, _CONNECT_STATUS.get(code, status))
    return plain_response(status, message)


def invalid_input(problems: Sequence[Problem], *, has_part: bool = False) -> errors.InvalidRequest:
    """Turn pydantic's list of problems into one error that names the fields.

    With `has_part`, each place begins with a part of the request, such as "query", as in FastAPI.
    """

    def in_words(problem: Problem) -> str:
        place = problem["loc"][1:] if has_part else problem["loc"]
        if problem["type"] == "json_invalid":
            # Its place is only an offset.
            place = ()
        return describe({**problem, "loc": place}, "the body")

    return errors.InvalidRequest("; ".join(map(in_words, problems[:5])))
