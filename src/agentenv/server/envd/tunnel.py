"""A TCP stream to a guest's port, which E2B's protocol lacks."""

import contextlib
import re

from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv.errors import AenvError, InvalidRequest
from agentenv.runtime.guest.ports import connect
from agentenv.runtime.guest.protocol import PORT
from agentenv.runtime.network.relay import relay
from agentenv.server.envd.call import Call, Route
from agentenv.server.http import connection
from agentenv.server.http.errors import gateway_response

_SWITCHING = b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: tcp\r\n\r\n"


async def tunnel(call: Call) -> ASGIApp:
    """Whoever may run commands can reach any port anyway, so the rules for ingress do not apply."""
    asked = call.request.query_params.get("port", "")
    if not re.fullmatch("[0-9]{1,5}", asked) or not 0 < int(asked) < 65536 or int(asked) == PORT:
        raise InvalidRequest(f"port must be from 1 to 65535, and not envd's {PORT}")
    headers = call.request.headers
    if headers.get("upgrade") != "tcp" or "upgrade" not in headers.get("connection", "").lower():
        raise InvalidRequest("/tunnel needs the headers 'Connection: upgrade' and 'Upgrade: tcp'")

    async def carry(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with connect(call.envd, int(asked)) as guest:
                client = connection.take_over(scope)
                with contextlib.closing(client[1]), contextlib.suppress(OSError, RuntimeError):
                    client[1].write(_SWITCHING)
                    await relay(client, guest)
        except AenvError as error:
            await gateway_response(error, call.visit.sandbox_id, is_rpc=False)(scope, receive, send)

    return carry


ROUTES = {("GET", "/tunnel"): Route(tunnel)}
