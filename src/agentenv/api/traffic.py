"""Answers the requests that go to a guest: commands, files and ports."""

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp

from agentenv.api import files, filesystem, process, tunnel, unpacking, watching
from agentenv.api.call import Call
from agentenv.api.errors import gateway_response
from agentenv.api.ports import Forwarding
from agentenv.api.routing import Target
from agentenv.api.visits import Visit
from agentenv.errors import Unsupported
from agentenv.guest.link import Link
from agentenv.guest.protocol import PORT

ROUTES = process.ROUTES | filesystem.ROUTES | watching.ROUTES | files.ROUTES
ROUTES |= tunnel.ROUTES | unpacking.ROUTES


def refusal(error: Exception, target: Target | Visit) -> Response:
    is_rpc = target.port == PORT and target.path.startswith((b"/process.", b"/filesystem."))
    return gateway_response(error, target.sandbox_id, is_rpc=is_rpc)


async def answer(request: Request, visit: Visit, link: Link) -> ASGIApp:
    if visit.port != PORT:
        query = request.scope["query_string"]
        return Forwarding(visit, link, b"?".join((visit.path, query)) if query else visit.path)
    try:
        if (name := (request.method, visit.path.decode())) not in ROUTES:
            raise Unsupported(" ".join(name)[:200])
        return await ROUTES[name].handle(Call(request, visit, link, ROUTES[name]))
    except ClientDisconnect:
        raise
    except Exception as error:
        return refusal(error, visit)
