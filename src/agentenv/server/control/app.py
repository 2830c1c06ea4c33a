"""The control plane's FastAPI application: its routers, its errors and its request bodies."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from agentenv.errors import AenvError, TooLarge
from agentenv.server.control import (
    builds,
    commands,
    groups,
    images,
    inspection,
    keys,
    lists,
    nodes,
    repository,
    run_checkpoints,
    sandboxes,
    snapshots,
    storage,
    summary,
    templates,
    transcripts,
    tree,
    volumes,
)
from agentenv.server.control.dependencies import OWN_SANDBOX_ONLY, ClientAccess
from agentenv.server.credentials import Credentials
from agentenv.server.http.bodies import read_whole, replaying
from agentenv.server.http.errors import ErrorBody, error_response, invalid_input, plain_response
from agentenv.server.node import Node

MAX_CONTROL_BODY_BYTES = 1 << 20
# It has the files of hidden tests in it.
_MAX_GRADE_BODY_BYTES = 64 << 20


async def _on_error(request: Request, error: Exception) -> Response:
    match error:
        case ClientDisconnect():
            return plain_response(400, "the request's body is cut short")
        case RequestValidationError():
            return error_response(invalid_input(error.errors(), has_part=True))
        case HTTPException(status_code=404 | 405) if request.url.path.startswith("/secrets"):
            return plain_response(501, "secrets are not supported by this server; use envVars")
        case HTTPException(status_code=404 | 405):
            # Not 404, which the SDKs would take for a missing sandbox.
            route = f"{request.method} {request.url.path[:200]}"
            return plain_response(501, f"{route} is not supported by this server")
        case HTTPException():
            return plain_response(error.status_code, error.detail)
    return error_response(error)


def new_app(*routers: APIRouter) -> FastAPI:
    """Make an application of these routers, which answers every error in E2B's shape."""
    app = FastAPI(
        title="AgentENV",
        version=version("agentenv"),
        description="Send the key in X-API-Key. An error is {code, message}.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": {"model": ErrorBody, "description": "An error"}},
    )
    for kind in (Exception, AenvError, ClientDisconnect, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _on_error)
    for router in routers:
        app.include_router(router)
    return app


def _app_with_all_routes() -> FastAPI:
    app = new_app(lists.router)
    # The first route that matches counts. `inspection` has /sandboxes/metrics, which `sandboxes`
    # would take for an ID, and `templates` takes all that `builds` leaves under /templates.
    for module in (inspection, sandboxes, commands, snapshots, tree, builds, templates, volumes):
        app.include_router(module.router, dependencies=OWN_SANDBOX_ONLY)
    for router in (
        volumes.content_router,
        transcripts.router,
        groups.router,
        images.router,
        nodes.router,
        keys.router,
        repository.router,
        run_checkpoints.router,
        storage.router,
        summary.router,
    ):
        app.include_router(router)
    return app


def openapi() -> dict[str, Any]:
    """Return the control plane's OpenAPI document, which needs no running node."""
    return _app_with_all_routes().openapi()


def control_app(node: Node, credentials: Credentials, api_keys: keys.Keys, domain: str) -> FastAPI:
    """Make the control plane of a node."""
    app = _app_with_all_routes()
    app.state.node = node
    app.state.access = ClientAccess(credentials, domain)
    app.state.keys = api_keys
    app.state.lists = lists.Lists(node.store.database)
    return app


def is_upload(request: Request) -> bool:
    """Tell whether a control request's body is a stream of any size, and not JSON."""
    path: str = request.scope["path"]
    takes_uploads = path.startswith(("/uploads/", "/images/")) or path.endswith("/file")
    return request.method == "PUT" and takes_uploads


async def control_body(request: Request) -> bytes:
    """Read a control request's JSON body, within the limit."""
    is_grade = request.scope["path"].endswith("/grade")
    limit = _MAX_GRADE_BODY_BYTES if is_grade else MAX_CONTROL_BODY_BYTES
    if int(request.headers.get("content-length", 0)) > limit:
        raise TooLarge(f"the request's body is over the limit of {limit} bytes")
    return await read_whole(request.stream(), limit)


async def with_json_body(app: ASGIApp, request: Request) -> ASGIApp:
    """Read a request's body, and return `app` with that body presented as JSON."""
    body = await control_body(request)

    async def forward(scope: Scope, receive: Receive, send: Send) -> None:
        # Every body here is JSON, whatever curl calls it.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        await app(scope, replaying(body, receive), send)

    return forward
