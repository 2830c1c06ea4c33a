"""Answers the requests that go to a guest: commands, files and ports."""

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp

from agentenv.errors import Unsupported
from agentenv.runtime.guest.client import EnvdClient
from agentenv.runtime.guest.protocol import PORT
from agentenv.server.envd import files, filesystem, process, tunnel, unpacking, watching
from agentenv.server.envd.call import Call
from agentenv.server.envd.ports import Forwarding
from agentenv.server.envd.request import SandboxRequest
from agentenv.server.http.errors import gateway_response
from agentenv.server.routing import Target

ROUTES = process.ROUTES | filesystem.ROUTES | watching.ROUTES | files.ROUTES
ROUTES |= tunnel.ROUTES | unpacking.ROUTES


def refusal(error: Exception, target: Target | SandboxRequest) -> Response:
    is_rpc = target.port == PORT and target.path.startswith((b"/process.", b"/filesystem."))
    return gateway_response(error, target.sandbox_id, is_rpc=is_rpc)


async def answer(request: Request, visit: SandboxRequest, envd: EnvdClient) -> ASGIApp:
    if visit.port != PORT:
        query = request.scope["query_string"]
        return Forwarding(visit, envd, b"?".join((visit.path, query)) if query else visit.path)
    try:
        if (name := (request.method, visit.path.decode())) not in ROUTES:
            raise Unsupported(" ".join(name)[:200])
        return await ROUTES[name].handle(Call(request, visit, envd, ROUTES[name]))
    except ClientDisconnect:
        raise
    except Exception as error:
        return refusal(error, visit)
