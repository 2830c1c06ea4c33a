"""E2B's control plane: sandboxes and snapshots."""

from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from fastapi import FastAPI, Header, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import AwareDatetime
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from agentenv.api import control_requests as bodies
from agentenv.api.credentials import Credentials
from agentenv.api.errors import error_body, error_response, invalid_input, plain_response
from agentenv.api.images import image_routes
from agentenv.api.templates import build_routes, catalog_routes
from agentenv.api.wording import (
    ENVD_VERSION,
    Cursor,
    Limit,
    microseconds_of,
    paged,
    rfc3339,
    words_of,
)
from agentenv.catalog.paging import PageRequest
from agentenv.errors import AenvError, InvalidRequest
from agentenv.node import Node
from agentenv.sandboxes.records import Filter, Sandbox, Spec, State
from agentenv.snapshots import names
from agentenv.templates.sizes import Shape

Wait = Literal["durable"] | None
Key = Annotated[str | None, Header(max_length=256)]


def _identity(sandbox: Sandbox) -> dict[str, Any]:
    alias = {"alias": sandbox.spec.alias} if sandbox.spec.alias else {}
    names = {"sandboxID": sandbox.id, "templateID": sandbox.spec.template_id, **alias}
    return {**names, "clientID": "aenv", "envdVersion": ENVD_VERSION}


def _listed(sandbox: Sandbox) -> dict[str, Any]:
    return {
        **_identity(sandbox),
        "state": sandbox.state,
        "startedAt": rfc3339(sandbox.started_at),
        "endAt": rfc3339(sandbox.ends_at),
        "cpuCount": sandbox.spec.vcpus,
        "memoryMB": sandbox.spec.memory_mib,
        "diskSizeMB": sandbox.spec.disk_mib,
        "metadata": sandbox.spec.metadata,
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def _snapshot(tagged: names.Tagged) -> dict[str, Any]:
    return {"snapshotID": tagged.reference, "names": [tagged.reference] if tagged.name else []}


def _parse_states(values: list[str] | None) -> list[State]:
    try:
        return [State(state) for state in words_of(values)] or list(State)
    except ValueError:
        raise InvalidRequest("state must be running, paused, or both with a comma") from None


def _parse_metadata(text: str) -> dict[str, str]:
    try:
        pairs = parse_qsl(text, keep_blank_values=True, strict_parsing=True, max_num_fields=100)
    except ValueError:
        raise InvalidRequest("metadata must be key=value&key=value, with at most 100") from None
    return {unquote(key): unquote(value) for key, value in pairs}


def _new_app() -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)

    @app.exception_handler(AenvError)
    async def on_error(_: Request, error: AenvError) -> Response:
        return error_response(error)

    @app.exception_handler(ClientDisconnect)
    async def on_disconnect(_: Request, error: ClientDisconnect) -> Response:
        return plain_response(400, "the request's body is cut short")

    @app.exception_handler(Exception)
    async def on_bug(_: Request, error: Exception) -> Response:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def on_invalid(_: Request, error: RequestValidationError) -> Response:
        return error_response(invalid_input(error.errors()))

    @app.exception_handler(HTTPException)
    async def on_no_route(request: Request, error: HTTPException) -> Response:
        if error.status_code not in (404, 405):
            return plain_response(error.status_code, error.detail)
        # Not 404, which the SDKs would take for a missing sandbox.
        route = f"{request.method} {request.url.path[:200]}"
        return plain_response(501, f"{route} is not supported by this server")

    return app


def control_app(node: Node, credentials: Credentials, public_url: str) -> FastAPI:
    app = _new_app()
    sandboxes, store = node.sandboxes, node.store
    # Always sent: without it the SDKs would make URLs under E2B's own domain.
    domain = urlsplit(public_url).netloc

    def access(sandbox: Sandbox) -> dict[str, Any]:
        token = credentials.access_token(sandbox.id)
        return {**_identity(sandbox), "envdAccessToken": token, "domain": domain}

    async def durability(snapshot_id: str, wait: Wait) -> dict[str, Any]:
        if wait:
            await store.wait_until_durable(snapshot_id)
        status = await store.status(snapshot_id)
        sizes = {"storedBytes": status.stored_bytes, "depth": status.depth}
        return {"durability": status.durability, **sizes}

    @app.post("/v2/sandboxes")
    async def create(
        body: bodies.CreateRequest | None = None, idempotency_key: Key = None
    ) -> Response:
        body = body or bodies.CreateRequest()
        return await create_from(body.template_id, body.shape, body, idempotency_key)

    @app.post("/sandboxes-cold")
    async def create_cold(body: bodies.ColdRequest, idempotency_key: Key = None) -> Response:
        shape = body.cold_shape(node.settings.firecracker.allowed_extra_boot_args_prefixes)
        return await create_from(body.image, shape, body, idempotency_key)

    async def create_from(
        reference: str, shape: Shape, body: bodies.CreateRequest, idempotency_key: str | None
    ) -> Response:
        body.refuse_unsupported()
        is_image = isinstance(body, bodies.ColdRequest)
        template = node.templates.resolved(reference, shape, memory=body.memory, is_image=is_image)
        async with template as (tagged, manifest):
            spec = Spec(
                template_id=tagged.template_id,
                alias=tagged.name,
                metadata=body.metadata or {},
                environment=body.env_vars or {},
                on_timeout="pause" if body.auto_pause else "kill",
                vcpus=manifest.size.vcpus,
                memory_mib=manifest.size.memory_mib,
                disk_mib=manifest.root_size >> 20,
            )
            sandbox = await sandboxes.create(manifest.id, spec, body.timeout, idempotency_key)
        return JSONResponse(access(sandbox), 201, {"x-agentenv-sandbox-id": sandbox.id})

    @app.post("/v2/sandboxes/{sandbox_id}/connect")
    async def connect(sandbox_id: str, body: bodies.ConnectRequest | None = None) -> Response:
        body = body or bodies.ConnectRequest()
        sandbox, resumed = await sandboxes.connect(sandbox_id, body.timeout, memory=body.memory)
        return JSONResponse(access(sandbox), 201 if resumed else 200)

    @app.get("/sandboxes/{sandbox_id}")
    async def describe(sandbox_id: str, wait: Wait = None) -> Response:
        sandbox = await sandboxes.get(sandbox_id)
        lifecycle = {"autoResume": False, "onTimeout": sandbox.spec.on_timeout}
        detail = {**_listed(sandbox), **access(sandbox), "lifecycle": lifecycle}
        detail["allowInternetAccess"] = False
        if sandbox.state is State.PAUSED:
            with store.holds.take(sandbox.placement.head) as head:
                detail |= {"pauseMode": "full", **await durability(head.id, wait)}
        return JSONResponse(detail)

    @app.get("/v2/sandboxes")
    async def search(
        state: Annotated[list[str] | None, Query()] = None,
        metadata: str = "",
        template: str | None = None,
        started_after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
        order: Literal["asc", "desc"] = "desc",
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        since = microseconds_of(started_after) if started_after else None
        wanted = Filter(_parse_states(state), _parse_metadata(metadata), template, since)
        page = await sandboxes.search(wanted, PageRequest(limit, cursor, order == "asc"))
        return paged(page, [_listed(sandbox) for sandbox in page.items])

    @app.delete("/sandboxes/{sandbox_id}")
    async def kill(sandbox_id: str) -> Response:
        await sandboxes.kill(sandbox_id)
        return Response(status_code=204)

    @app.post("/sandboxes/{sandbox_id}/timeout")
    async def set_timeout(sandbox_id: str, body: bodies.TimeoutRequest) -> Response:
        await sandboxes.set_timeout(sandbox_id, body.timeout)
        return Response(status_code=204)

    @app.post("/sandboxes/{sandbox_id}/pause")
    async def pause(sandbox_id: str, body: bodies.PauseRequest | None = None) -> Response:
        (body or bodies.PauseRequest()).refuse_unsupported()
        await sandboxes.pause(sandbox_id)
        return Response(status_code=204)

    @app.post("/sandboxes/{sandbox_id}/fork")
    async def fork(sandbox_id: str, body: bodies.ForkRequest | None = None) -> Response:
        body = body or bodies.ForkRequest()
        children = await sandboxes.fork(sandbox_id, body.count, body.timeout)
        results = [
            {"error": error_body(child)}
            if isinstance(child, AenvError)
            else {"sandbox": access(child)}
            for child in children
        ]
        return JSONResponse(results, 201)

    @app.post("/sandboxes/{sandbox_id}/snapshots")
    async def snapshot(sandbox_id: str, body: bodies.SnapshotRequest | None = None) -> Response:
        body = body or bodies.SnapshotRequest()
        body.refuse_unsupported()
        return JSONResponse(_snapshot(await sandboxes.snapshot(sandbox_id, body.name)), 201)

    @app.get("/snapshots")
    async def list_snapshots(
        sandbox_id: Annotated[str | None, Query(alias="sandboxID")] = None,
        name: str | None = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        request = PageRequest(limit, cursor)
        page = await store.database.run(names.list_taken, sandbox_id, name, request)
        return paged(page, [_snapshot(tagged) for tagged in page.items])

    @app.get("/snapshots/{reference:path}")
    async def describe_snapshot(reference: str, wait: Wait = None) -> Response:
        tagged = await store.database.run(names.resolve, reference)
        status = await durability(tagged.snapshot_id, wait)
        return JSONResponse(
            {**_snapshot(tagged), "createdAt": rfc3339(tagged.created_at), **status}
        )

    for router in (build_routes(node, credentials), catalog_routes(node), image_routes(node)):
        app.include_router(router)
    return app
