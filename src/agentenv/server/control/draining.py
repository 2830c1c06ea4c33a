"""Moves a node's sandboxes to the rest of its cluster."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field
from starlette.responses import JSONResponse

from agentenv.cluster.nodes import NodeState
from agentenv.errors import InvalidRequest
from agentenv.server.control.keys import FOR_THE_OPERATOR
from agentenv.server.control.reports import require_this_node
from agentenv.server.http.bodies import StrictBody
from agentenv.server.node import Node


class DrainRequest(StrictBody):
    # How long each sandbox's open requests may take to end.
    grace_seconds: Annotated[float, Field(ge=0, le=3600)] = 10


def draining_routes(node: Node) -> APIRouter:
    router = APIRouter(dependencies=FOR_THE_OPERATOR)

    @router.post("/nodes/{node_id}/drain")
    async def drain(node_id: str, body: DrainRequest | None = None) -> Response:
        require_this_node(node, node_id)
        if not node.cluster:
            raise InvalidRequest("this node is in no cluster; stopping it pauses its sandboxes")
        await node.cluster.set_state(NodeState.DRAINING)
        moved, stuck = await node.cluster.migrator.drain((body or DrainRequest()).grace_seconds)
        return JSONResponse(
            {
                "moved": [{"sandboxID": key, "nodeID": to[:12]} for key, to in moved.items()],
                "stuck": [{"sandboxID": key, "message": why} for key, why in stuck.items()],
            }
        )

    return router
