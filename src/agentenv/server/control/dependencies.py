"""What routes get through `Depends`, from the state of the application that serves them.

Each dependency is async, since FastAPI would run a plain function in a thread.
"""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from agentenv.errors import Forbidden
from agentenv.runtime import endings
from agentenv.server.clustered import gateway
from agentenv.server.credentials import Credentials
from agentenv.server.node import Node
from agentenv.storage.catalog import owners


@dataclass(frozen=True)
class ClientAccess:
    """The source of the tokens and the domain with which clients reach sandboxes and volumes."""

    credentials: Credentials
    own_domain: str

    @property
    def domain(self) -> str:
        """The domain of the gateway that the request came through, or else the node's own."""
        front = gateway.get()
        return front.domain if front else self.own_domain


async def _node(request: Request) -> Node:
    node: Node = request.app.state.node
    return node


async def _access(request: Request) -> ClientAccess:
    access: ClientAccess = request.app.state.access
    return access


async def _require_operator() -> None:
    if owners.current.get() != owners.OPERATOR:
        raise Forbidden("only the operator's key, which `aenv serve` prints, may do this")


async def _require_own_sandbox(request: Request) -> None:
    """Answer for another key's sandbox exactly as for one that never existed."""
    sandbox_id = request.path_params.get("sandbox_id")
    if sandbox_id and owners.current.get() != owners.OPERATOR:
        sandboxes = (await _node(request)).sandboxes
        instance = sandboxes.find_instance(sandbox_id)
        if not instance:
            # This raises unless the catalog has a sandbox, alive or ended, that the key may see.
            await sandboxes.ending_of(sandbox_id)
        elif not owners.may_see(instance.sandbox.spec.owner):
            raise endings.unknown(sandbox_id)


ThisNode = Annotated[Node, Depends(_node)]
Access = Annotated[ClientAccess, Depends(_access)]
OPERATOR_ONLY = [Depends(_require_operator)]
OWN_SANDBOX_ONLY = [Depends(_require_own_sandbox)]
