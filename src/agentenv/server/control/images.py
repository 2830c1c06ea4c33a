"""The routes for images: describing, pulling, tagging, uploading and exporting them."""

import contextlib
import hashlib
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.concurrency import iterate_in_threadpool
from starlette.responses import StreamingResponse
from typing_extensions import TypedDict

from agentenv.errors import Forbidden, ImageError, prefix_errors
from agentenv.host.probes import ARCHITECTURES
from agentenv.server.control import template_requests as bodies
from agentenv.server.control.dependencies import ThisNode
from agentenv.server.control.serialization import raw_body, rfc3339
from agentenv.server.node import Node
from agentenv.storage.catalog import owners
from agentenv.storage.snapshots.names import NamedSnapshot
from agentenv.templates.oci import spec

router = APIRouter()

_TAR = "application/x-tar"


class ImageInfo(TypedDict):
    """A template, described as an image. All names of one image have the same `imageID`."""

    imageID: str
    # What a create takes as `templateID`.
    reference: str
    createdAt: str
    architecture: str
    # The registry's image that its disk began as, with its digest.
    image: str | None
    # As in an OCI image's configuration.
    config: dict[str, Any]
    hasStartCommand: bool


class UploadedImage(TypedDict):
    """The template that an uploaded image has become."""

    templateID: str
    names: list[str]


class PushedImage(TypedDict):
    """An image that has been pushed to a registry."""

    image: str
    digest: str


async def _describe(node: Node, named: NamedSnapshot) -> ImageInfo:
    manifest = await node.store.manifest(named.snapshot_id)
    return {
        "imageID": f"sha256:{hashlib.sha256(named.snapshot_id.encode()).hexdigest()}",
        "reference": named.reference,
        "createdAt": rfc3339(named.created_at),
        "architecture": ARCHITECTURES[node.settings.machine.architecture].debian_name,
        "image": manifest.image,
        "config": spec.runtime_of(manifest.with_user({"0": ""}).defaults),
        "hasStartCommand": bool(manifest.boot.start_command),
    }


@router.get("/images/{name:path}")
async def describe_image(node: ThisNode, name: str) -> ImageInfo:
    """Describe the pulled, uploaded or built template that has an image's name."""
    return await _describe(node, await node.templates.local_image(name))


@router.post("/images/pull")
async def pull_image(node: ThisNode, body: bodies.PullRequest) -> ImageInfo:
    """Ask an image's registry now, and make the image's template if it is new or has moved."""
    named = await node.images.pull(body.image, body.registry.login() if body.registry else None)
    await node.runtime.repository_sync.publish_tags(named.reference)
    return await _describe(node, named)


@router.post("/images/tag", status_code=201)
async def tag_image(node: ThisNode, body: bodies.TagRequest) -> ImageInfo:
    """Give a template an image's name too, or make an image of a snapshot's disk."""
    with contextlib.ExitStack() as refs:
        source, _ = await node.templates.hold(body.source, refs)
        named = await node.images.tag(source, body.name, body.config)
    node.store.schedule_collection()
    await node.runtime.repository_sync.publish_tags(named.reference)
    return await _describe(node, named)


@router.get("/image-triggers")
async def image_triggers(node: ThisNode, name: bodies.Name, pull: bool = False) -> list[str]:
    """List the ONBUILD instructions of what FROM would find. A client turns them into steps."""
    return list(await node.builds.triggers_of(name, must_pull=pull))


@router.put("/images/{name:path}", status_code=201)
async def upload(
    node: ThisNode, request: Request, name: str, ref: str | None = None
) -> UploadedImage:
    """Make a template of an image's archive. `ref` chooses among several images in it."""
    named = await node.images.upload(name, request.stream(), ref)
    await node.runtime.repository_sync.publish_tags(named.reference)
    return {"templateID": named.template_id, "names": [named.reference]}


async def _archive(node: Node, reference: str) -> AsyncIterator[bytes]:
    """Yield an empty piece once the export is sure to begin, and then the image's archive."""
    with contextlib.ExitStack() as refs:
        named, _ = await node.templates.hold(reference, refs)
        async with node.images.exported(named) as image:
            yield b""
            async for piece in iterate_in_threadpool(image.archive()):
                yield piece


@router.post(
    "/images/export", status_code=201, response_model=PushedImage, responses={200: raw_body(_TAR)}
)
async def export(node: ThisNode, body: bodies.ExportRequest) -> PushedImage | Response:
    """Push a snapshot's disk to a registry as an image, or without a target return an archive."""
    if not body.target:
        pieces = _archive(node, body.snapshot_id)
        # Errors come before the first piece, while there can still be a status.
        await anext(pieces)
        return StreamingResponse(pieces, media_type=_TAR)
    target = node.images.registries.candidates(body.target)[0]
    if target.is_digest:
        raise ImageError("the target is named with a tag, and not a digest")
    if not body.registry and owners.current.get() != owners.OPERATOR:
        raise Forbidden("only the operator pushes with the server's logins; give `registry`")
    login = body.registry.login() if body.registry else None
    repository = node.images.registries.open(target, login)
    with contextlib.ExitStack() as refs:
        named, _ = await node.templates.hold(body.snapshot_id, refs)
        async with node.images.exported(named) as image:
            with prefix_errors(f"image {target}"):
                await repository.push(image.blobs, image.manifest)
    return {"image": str(target), "digest": spec.digest_of(image.manifest)}
