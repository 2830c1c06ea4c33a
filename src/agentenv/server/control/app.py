"""E2B's control plane, put together."""

from importlib.metadata import version

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from agentenv.errors import AenvError
from agentenv.runtime import endings
from agentenv.server.control import sandboxes
from agentenv.server.control.draining import draining_routes
from agentenv.server.control.images import image_routes
from agentenv.server.control.inspection import inspection_routes
from agentenv.server.control.keys import Keys, key_routes
from agentenv.server.control.lists import OwnLists, list_routes
from agentenv.server.control.reports import report_routes
from agentenv.server.control.repository import repository_routes
from agentenv.server.control.snapshots import snapshot_routes
from agentenv.server.control.templates import build_routes, catalog_routes
from agentenv.server.control.tree import tree_routes
from agentenv.server.control.volumes import content_routes, volume_routes
from agentenv.server.credentials import Credentials
from agentenv.server.http.errors import error_response, invalid_input, plain_response
from agentenv.server.monitoring import metrics_routes
from agentenv.server.node import Node
from agentenv.storage.catalog import owners


def new_app() -> FastAPI:
    app = FastAPI(
        title="AgentENV",
        version=version("agentenv"),
        description="Send the key in X-API-Key. An error is {code, message}.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )

    @app.exception_handler(Exception)
    @app.exception_handler(AenvError)
    async def on_error(_: Request, error: Exception) -> Response:
        return error_response(error)

    @app.exception_handler(ClientDisconnect)
    async def on_disconnect(_: Request, error: ClientDisconnect) -> Response:
        return plain_response(400, "the request's body is cut short")

    @app.exception_handler(RequestValidationError)
    async def on_invalid(_: Request, error: RequestValidationError) -> Response:
        return error_response(invalid_input(error.errors()))

    @app.exception_handler(HTTPException)
    async def on_no_route(request: Request, error: HTTPException) -> Response:
        if error.status_code not in (404, 405):
            return plain_response(error.status_code, error.detail)
        if request.url.path.startswith("/secrets"):
            return plain_response(501, "secrets are not supported by this server; use envVars")
        # Not 404, which the SDKs would take for a missing sandbox.
        route = f"{request.method} {request.url.path[:200]}"
        return plain_response(501, f"{route} is not supported by this server")

    return app


def control_app(node: Node, credentials: Credentials, keys: Keys, domain: str) -> FastAPI:
    async def require_own_sandbox(request: Request) -> None:
        """Another owner's is no different from one that never was."""
        sandbox_id = request.path_params.get("sandbox_id")
        if sandbox_id and owners.current.get() != owners.OPERATOR:
            instance = node.sandboxes.find_instance(sandbox_id)
            if not instance:
                await node.sandboxes.ending_of(sandbox_id)
            elif not owners.may_see(instance.sandbox.spec.owner):
                raise endings.unknown(sandbox_id)

    app, views = new_app(), sandboxes.Views(credentials, domain)
    has_domain = node.settings.sandbox_proxy.domains
    # The first has a path that the third would take for a sandbox's ID.
    for router in (
        report_routes(node),
        sandboxes.starting_routes(node, views),
        sandboxes.finding_routes(node, views),
        sandboxes.changing_routes(node),
        list_routes(OwnLists(node.store.database)),
        draining_routes(node),
        inspection_routes(node),
        tree_routes(node),
        key_routes(keys),
        metrics_routes(node),
        snapshot_routes(node),
        repository_routes(node),
        build_routes(node, credentials),
        catalog_routes(node),
        image_routes(node),
        volume_routes(
            node.runtime.volumes, credentials, lambda: views.domain if has_domain else None
        ),
        content_routes(node.runtime.volumes, credentials),
    ):
        app.include_router(router, dependencies=[Depends(require_own_sandbox)])
    return app
