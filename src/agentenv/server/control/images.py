"""Images in and out."""

import contextlib
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from starlette.concurrency import iterate_in_threadpool
from starlette.responses import JSONResponse, StreamingResponse

from agentenv.errors import Forbidden, ImageError, prefix_errors
from agentenv.server.control.template_requests import ExportRequest
from agentenv.server.node import Node
from agentenv.storage.catalog import owners
from agentenv.templates.oci import spec


def image_routes(node: Node) -> APIRouter:
    router, images = APIRouter(), node.images

    @router.put("/images/{name:path}")
    async def upload(name: str, request: Request, ref: str | None = None) -> Response:
        tagged = await images.upload(name, request.stream(), ref)
        return JSONResponse({"templateID": tagged.template_id, "names": [tagged.reference]}, 201)

    async def archive(reference: str) -> AsyncIterator[bytes]:
        with contextlib.ExitStack() as holds:
            tagged, _ = await node.templates.hold(reference, holds)
            async with images.exported(tagged) as export:
                yield b""
                async for piece in iterate_in_threadpool(export.archive()):
                    yield piece

    @router.post("/images/export")
    async def export(body: ExportRequest) -> Response:
        if not body.target:
            pieces = archive(body.snapshot_id)
            # Errors come before the first piece, while there can still be a status.
            await anext(pieces)
            return StreamingResponse(pieces, media_type="application/x-tar")
        target = images.registries.candidates(body.target)[0]
        if target.is_digest:
            raise ImageError("the target is named with a tag, and not a digest")
        if not body.registry and owners.current.get() != owners.OPERATOR:
            raise Forbidden("only the operator pushes with the server's logins; give `registry`")
        login = await body.registry.login(body.target) if body.registry else None
        repository = images.registries.open(target, login)
        with contextlib.ExitStack() as holds:
            tagged, _ = await node.templates.hold(body.snapshot_id, holds)
            async with images.exported(tagged) as image:
                with prefix_errors(f"image {target}"):
                    await repository.push(image.blobs, image.manifest)
        return JSONResponse({"image": str(target), "digest": spec.digest_of(image.manifest)}, 201)

    return router
