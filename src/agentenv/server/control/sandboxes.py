"""E2B's routes for sandboxes, and AgentENV's."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Header, Response
from starlette.responses import JSONResponse

from agentenv.errors import AenvError, Conflict, Unsupported
from agentenv.runtime.records import Sandbox, SandboxSpec, State
from agentenv.server.clustered import gateway
from agentenv.server.control import sandbox_requests as bodies
from agentenv.server.control.serialization import ENVD_VERSION, rfc3339
from agentenv.server.control.snapshots import Wait, durability
from agentenv.server.credentials import Credentials
from agentenv.server.http.errors import error_body
from agentenv.server.node import Node
from agentenv.storage.catalog import owners
from agentenv.storage.snapshots.records import manifest_of
from agentenv.templates.resolver import ShapeRequest

Key = Annotated[str | None, Header(max_length=256)]


def _identity(sandbox: Sandbox) -> dict[str, Any]:
    alias = {"alias": sandbox.spec.alias} if sandbox.spec.alias else {}
    names = {"sandboxID": sandbox.id, "templateID": sandbox.spec.template_id, **alias}
    return {**names, "clientID": "aenv", "envdVersion": ENVD_VERSION}


def listed(sandbox: Sandbox) -> dict[str, Any]:
    options, since = sandbox.spec.options, sandbox.hibernated_at
    return {
        **_identity(sandbox),
        "state": sandbox.state,
        "startedAt": rfc3339(sandbox.started_at),
        "endAt": rfc3339(sandbox.ends_at),
        "cpuCount": sandbox.spec.vcpus,
        "memoryMB": sandbox.spec.memory_mib,
        "diskSizeMB": sandbox.spec.disk_mib,
        "metadata": sandbox.spec.metadata,
        **({"key": sandbox.spec.owner} if sandbox.spec.owner else {}),
        "pausedRetentionSeconds": options.retention_seconds,
        "expiresAt": sandbox.expires_at and rfc3339(sandbox.expires_at),
        "hibernateAfterSeconds": options.hibernate_seconds,
        "hibernatedAt": rfc3339(since) if since and not sandbox.is_restoring else None,
        "hibernatedSeconds": round(sandbox.awake().hibernated_for / 10**6, 3),
        "volumeMounts": [{"name": each.name, "path": each.path} for each in options.mounts],
    }


@dataclass(frozen=True)
class Views:
    credentials: Credentials
    own_domain: str

    @property
    def domain(self) -> str:
        """Always sent: without it the SDKs would make URLs under E2B's own domain."""
        return front.domain if (front := gateway.get()) else self.own_domain

    def access(self, sandbox: Sandbox) -> dict[str, Any]:
        options, view = sandbox.spec.options, {**_identity(sandbox), "domain": self.domain}
        if options.is_secure:
            view["envdAccessToken"] = self.credentials.access_token(sandbox.id)
        if not options.ingress.is_public:
            view["trafficAccessToken"] = self.credentials.traffic_token(sandbox.id)
        return view

    def detail(self, sandbox: Sandbox) -> dict[str, Any]:
        options = sandbox.spec.options
        policy, ingress = options.policy, options.ingress
        network = {
            "allowOut": policy.allow,
            "denyOut": policy.deny,
            "httpsPorts": ingress.tls_ports,
            **({"maskRequestHost": ingress.host_mask} if ingress.host_mask else {}),
            "allowPublicTraffic": ingress.is_public,
            "exposeLocalhostPorts": ingress.reaches_loopback,
        }
        lifecycle = {"autoResume": bool(options.wake_seconds), "onTimeout": sandbox.spec.on_timeout}
        more = {"network": network, "allowInternetAccess": policy.internet, "lifecycle": lifecycle}
        return listed(sandbox) | self.access(sandbox) | more


def starting_routes(node: Node, views: Views) -> APIRouter:
    router, sandboxes = APIRouter(), node.sandboxes

    async def start(
        reference: str, shape: ShapeRequest, body: bodies.CreateRequest, key: str | None
    ) -> Response:
        volumes, is_cold = node.runtime.volumes, isinstance(body, bodies.ColdRequest)
        options = body.options(
            [
                each.mount((await volumes.get(name=each.name)).id)
                for each in body.volume_mounts or ()
            ]
        )
        template = node.templates.resolve(reference, shape, memory=body.memory, is_image=is_cold)
        async with template as (tagged, manifest):
            spec = SandboxSpec(
                template_id=tagged.template_id,
                alias=tagged.name,
                metadata=body.metadata or {},
                environment=body.env_vars or {},
                on_timeout="pause" if body.auto_pause else "kill",
                vcpus=manifest.size.vcpus,
                memory_mib=manifest.size.memory_mib,
                disk_mib=manifest.root_size >> 20,
                options=options,
                owner=owners.current.get(),
            )
            sandbox = await sandboxes.create(
                manifest.id,
                spec,
                body.timeout,
                key,
                is_cold=is_cold,
                is_template=tagged.recipe is not None,
            )
        return JSONResponse(views.access(sandbox), 201, {"x-agentenv-sandbox-id": sandbox.id})

    @router.post("/v2/sandboxes")
    async def create(
        body: bodies.CreateRequest | None = None, idempotency_key: Key = None
    ) -> Response:
        body = body or bodies.CreateRequest()
        return await start(body.template_id, body.shape, body, idempotency_key)

    @router.post("/sandboxes", name="create")
    async def create_v1(body: bodies.FirstCreateRequest, idempotency_key: Key = None) -> Response:
        return await create(body, idempotency_key)

    @router.post("/sandboxes-cold")
    async def create_cold(body: bodies.ColdRequest, idempotency_key: Key = None) -> Response:
        shape = body.cold_shape(node.settings.firecracker.allowed_extra_boot_args_prefixes)
        return await start(body.image, shape, body, idempotency_key)

    @router.post("/sandboxes/{sandbox_id}/connect")
    @router.post("/v2/sandboxes/{sandbox_id}/connect")
    async def connect(sandbox_id: str, body: bodies.ConnectRequest | None = None) -> Response:
        body = body or bodies.ConnectRequest()
        size = {"vcpus": body.cpu_count, "memory_mib": body.memory_mb}
        sandbox, resumed = await sandboxes.connect(sandbox_id, body.timeout, body.memory, size)
        return JSONResponse(views.access(sandbox), 201 if resumed else 200)

    @router.post("/sandboxes/{sandbox_id}/resume")
    async def resume(sandbox_id: str, body: bodies.ResumeRequest | None = None) -> Response:
        body, sandbox = body or bodies.ResumeRequest(), await sandboxes.get(sandbox_id)
        if sandbox.state is State.RUNNING:
            raise Conflict(f"sandbox {sandbox_id} is already running")
        if body.auto_pause not in (None, sandbox.spec.on_timeout == "pause"):
            raise Unsupported("changing autoPause on a resume")
        return await connect(sandbox_id, body)

    @router.post("/sandboxes/{sandbox_id}/fork")
    async def fork(sandbox_id: str, body: bodies.ForkRequest | None = None) -> Response:
        body = body or bodies.ForkRequest()
        children = await sandboxes.fork(sandbox_id, body.count, body.timeout, body.metadata or {})
        results = [
            {"error": error_body(child)}
            if isinstance(child, AenvError)
            else {"sandbox": views.access(child)}
            for child in children
        ]
        return JSONResponse(results, 201)

    @router.post("/sandboxes/{sandbox_id}/rewind")
    async def rewind(sandbox_id: str, body: bodies.RewindRequest) -> Response:
        async with node.templates.resolve(body.snapshot_id, ShapeRequest()) as (tagged, manifest):
            sandbox = await sandboxes.rewind(sandbox_id, manifest, tagged.reference, body.timeout)
        return JSONResponse(views.access(sandbox))

    return router


def finding_routes(node: Node, views: Views) -> APIRouter:
    router, sandboxes, store = APIRouter(), node.sandboxes, node.store

    @router.get("/sandboxes/{sandbox_id}")
    async def describe(sandbox_id: str, wait: Wait = None) -> Response:
        sandbox = await sandboxes.get(sandbox_id)
        detail = views.detail(sandbox)
        if sandbox.state is State.PAUSED:
            with store.refs.take(sandbox.binding.head) as head:
                has_memory = (await store.database.run(manifest_of, head.id)).platform
                detail["pauseMode"] = "full" if has_memory else "filesystem"
                await sandboxes.wait_for_pause(sandbox_id, head.id, wait or "usable")
                detail |= await durability(
                    store, head.id, await sandboxes.ownership.is_published(sandbox_id)
                )
        return JSONResponse(detail)

    @router.get("/sandboxes/{sandbox_id}/custom-extension-params")
    async def extension_params(sandbox_id: str) -> Response:
        return JSONResponse((await sandboxes.get(sandbox_id)).spec.options.extension)

    return router


def changing_routes(node: Node) -> APIRouter:
    router, sandboxes = APIRouter(prefix="/sandboxes/{sandbox_id}"), node.sandboxes

    @router.delete("", status_code=204)
    async def kill(sandbox_id: str) -> None:
        await sandboxes.kill(sandbox_id)

    @router.post("/timeout", status_code=204)
    async def set_timeout(sandbox_id: str, body: bodies.TimeoutRequest) -> None:
        await sandboxes.set_timeout(sandbox_id, body.timeout)

    @router.post("/refreshes", status_code=204)
    async def refresh(sandbox_id: str, body: bodies.RefreshRequest | None = None) -> None:
        seconds = (body or bodies.RefreshRequest()).duration
        await sandboxes.set_timeout(sandbox_id, seconds, may_shorten=False)

    @router.post("/pause", status_code=204)
    async def pause(sandbox_id: str, body: bodies.PauseRequest | None = None) -> None:
        body = body or bodies.PauseRequest()
        await sandboxes.pause(sandbox_id, memory=body.memory, checked=body.require_healthy_guest)

    @router.put("/network", status_code=204)
    async def set_network(sandbox_id: str, body: bodies.NetworkUpdate) -> None:
        policy = body.policy(body.allow_internet_access)
        await sandboxes.reconfigure(sandbox_id, "its network policy changed", policy=policy)

    @router.put("/paused-retention", status_code=204)
    async def set_retention(sandbox_id: str, body: bodies.RetentionRequest) -> None:
        seconds = body.paused_retention_seconds
        await sandboxes.reconfigure(sandbox_id, "its retention changed", retention_seconds=seconds)

    @router.put("/hibernation", status_code=204)
    async def set_hibernation(sandbox_id: str, body: bodies.HibernationRequest) -> None:
        seconds = body.hibernate_after_seconds
        await sandboxes.reconfigure(sandbox_id, "its idle time changed", hibernate_seconds=seconds)

    @router.patch("/custom-extension-params")
    async def patch_extension_params(sandbox_id: str, body: dict[str, Any]) -> Response:
        return JSONResponse(await sandboxes.patch_extension(sandbox_id, body))

    return router
