"""Makes a guest what a container's flags ask for, without needing any program in its image.

Root in the guest can do all of this by itself, so whoever may run commands may ask for it.
"""

from typing import Annotated

from pydantic import Field
from starlette.responses import Response
from starlette.types import ASGIApp

from agentenv.config.validation import explained
from agentenv.runtime.guest.protocol import Request
from agentenv.server.envd.call import Call, Route
from agentenv.server.http.bodies import StrictBody, Text

_MAX_REQUEST_BYTES = 1 << 20

Path = Annotated[
    Text,
    Field(pattern="^/", max_length=4000),
    explained("must be absolute, as in /home/user/a.txt"),
]
Number = Annotated[int, Field(ge=-1, lt=2**63)]


class Mount(StrictBody):
    """The arguments of mount(2). The target is made if it is missing."""

    source: Text = ""
    target: Path
    type: Text = ""
    options: Text = ""
    flags: Number = 0


class Limit(StrictBody):
    """The arguments of setrlimit(2). -1 is no limit."""

    resource: Number
    soft: Number
    hard: Number


class SetupRequest(StrictBody):
    """What to do, in the order of the fields. The last three apply to all later commands."""

    kill_all: bool = False
    directories: list[Path] = Field(default_factory=list)
    # Their texts. They may be the kernel's settings.
    files: dict[Path, Text] = Field(default_factory=dict)
    mounts: list[Mount] = Field(default_factory=list)
    limits: list[Limit] = Field(default_factory=list)
    # A bit for each.
    dropped_capabilities: Number = 0
    no_new_privileges: bool = False


async def set_up(call: Call) -> ASGIApp:
    """End a guest's processes, write its settings, mount file systems and limit its commands."""
    wanted = await call.message(SetupRequest, _MAX_REQUEST_BYTES)
    await call.envd.call(
        Request.SET_UP,
        (wanted.kill_all, list(wanted.directories), list(wanted.files.items())),
        [(each.source, each.target, each.type, each.options, each.flags) for each in wanted.mounts],
        [(each.resource, each.soft, each.hard) for each in wanted.limits],
        (wanted.dropped_capabilities, wanted.no_new_privileges),
    )
    return Response(status_code=204)


ROUTES = {("POST", "/setup"): Route(set_up)}
