"""What a node's application does only in a cluster."""

from contextvars import ContextVar
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentenv import logs
from agentenv.cluster import auth
from agentenv.cluster.agent import ClusterAgent
from agentenv.errors import AenvError, Unauthorized, prefix_errors
from agentenv.server.http.errors import error_response

MISDIRECTED = 421


class Gateway(NamedTuple):
    """The URL and the sandbox domain by which clients know a gateway."""

    url: str
    domain: str


# The gateway that the current request has come through, if any.
gateway: ContextVar[Gateway | None] = ContextVar("gateway", default=None)


def note_gateway(request: Request, agent: ClusterAgent | None) -> None:
    """Check the pass of a request that claims to be a gateway's, and set `gateway`."""
    gateway.set(None)
    if given := request.headers.get(auth.PASS):
        if not agent:
            raise Unauthorized("this node is in no cluster: it has no AENV_DATABASE_URL")
        agent.peers.trust.check_pass(given, agent.id, request.method)
        if domain := request.headers.get(auth.DOMAIN):
            gateway.set(Gateway(request.headers.get(auth.ORIGIN, ""), domain))


def hello_response(request: Request, agent: ClusterAgent) -> Response:
    """Prove to a gateway or another node that this is the node that it has dialled."""
    proof = agent.peers.trust.proof(agent.id, request.headers.get(auth.NONCE, ""))
    return Response(status_code=204, headers={auth.PROOF: proof})


def sign_redirects(app: ASGIApp, agent: ClusterAgent) -> ASGIApp:
    """Add this node's proof to a 421 response.

    A gateway sends a request again after a 421, but must not do so after a guest's.
    """

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        async def sending(message: Message) -> None:
            if message.get("status") == MISDIRECTED:
                proof = agent.peers.trust.proof(agent.id, logs.request_id.get())
                header = auth.PROOF.encode(), proof.encode()
                message = {**message, "headers": [*message["headers"], header]}
            await send(message)

        await app(scope, receive, sending)

    return answer


def replicate_before_reply(app: ASGIApp, agent: ClusterAgent) -> ASGIApp:
    """Hold back a success until the cluster knows of it, so that any gateway can act on it."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        is_replaced = False

        async def sending(message: Message) -> None:
            nonlocal is_replaced
            if message["type"] == "http.response.start" and message["status"] < 400:
                try:
                    with prefix_errors("it is done on its node, but the cluster does not know yet"):
                        await agent.outbox.flush()
                except AenvError as error:
                    is_replaced = True
                    refusal = error_response(error)
                    refusal.headers["Should-Retry"] = "false"
                    await refusal(scope, receive, send)
            if not is_replaced:
                await send(message)

        await app(scope, receive, sending)

    return answer
