"""The routes that create, describe, change and end a sandbox."""

from dataclasses import replace
from typing import Annotated, Any, Literal, NotRequired

from fastapi import APIRouter, Header, Response
from typing_extensions import TypedDict

from agentenv.errors import AenvError, Conflict, Unsupported
from agentenv.runtime import forks
from agentenv.runtime.network import mesh
from agentenv.runtime.records import Membership, Sandbox, SandboxSpec, State
from agentenv.server.control import sandbox_requests as bodies
from agentenv.server.control.dependencies import Access, ThisNode
from agentenv.server.control.serialization import ENVD_VERSION, optional_rfc3339, rfc3339
from agentenv.server.control.snapshots import StorageStatus, Wait, storage_status
from agentenv.server.http.errors import ErrorBody, error_body
from agentenv.storage.catalog import owners
from agentenv.storage.snapshots.records import manifest_of
from agentenv.templates.resolver import ShapeRequest

router = APIRouter()

IdempotencyKey = Annotated[str | None, Header(max_length=256)]


class SandboxIdentity(TypedDict):
    """What every description of a sandbox has."""

    sandboxID: str
    templateID: str
    alias: NotRequired[str]
    clientID: str
    envdVersion: str


class _Tokens(TypedDict, total=False):
    envdAccessToken: str
    trafficAccessToken: str


class SandboxHandle(SandboxIdentity, _Tokens):
    """What a client needs to use a sandbox. Each token is there only if it is asked for."""

    # Without a domain, the SDKs would make URLs under E2B's own.
    domain: str


class MountedVolume(TypedDict):
    """A volume, and where the sandbox has it."""

    name: str
    path: str


class PlaceInGroup(TypedDict):
    """A sandbox's group, and the names and the address by which the others there reach it."""

    name: str
    member: str
    address: str
    aliases: tuple[str, ...]
    networks: tuple[str, ...]


class _Affiliation(TypedDict, total=False):
    key: str
    group: PlaceInGroup


class ListedSandbox(SandboxIdentity, _Affiliation):
    """A sandbox in a list. `key` names its owner, unless that is the operator."""

    state: State
    startedAt: str
    endAt: str
    cpuCount: int
    memoryMB: int
    diskSizeMB: int
    metadata: dict[str, str]
    pausedRetentionSeconds: int | None
    expiresAt: str | None
    hibernateAfterSeconds: float | None
    hibernatedAt: str | None
    hibernatedSeconds: float
    volumeMounts: list[MountedVolume]


class SandboxNetwork(TypedDict):
    """What a sandbox may reach, and how its ports are reached."""

    allowOut: tuple[str, ...]
    denyOut: tuple[str, ...]
    httpsPorts: tuple[int, ...]
    maskRequestHost: NotRequired[str]
    allowPublicTraffic: bool
    exposeLocalhostPorts: bool


class Lifecycle(TypedDict):
    """What happens at a sandbox's timeout, and whether traffic then resumes it."""

    autoResume: bool
    onTimeout: str


class SandboxInfo(ListedSandbox, SandboxHandle):
    """All that is known of a running sandbox."""

    network: SandboxNetwork
    allowInternetAccess: bool
    lifecycle: Lifecycle
    # The image that its disk began as, with its digest.
    image: str | None


class PausedSandboxInfo(SandboxInfo, StorageStatus):
    """All that is known of a paused sandbox."""

    pauseMode: Literal["full", "filesystem"]


class ForkResult(TypedDict, total=False):
    """One child of a fork, or the reason why it did not start."""

    sandbox: SandboxHandle
    error: ErrorBody


def _identity(sandbox: Sandbox) -> SandboxIdentity:
    identity: SandboxIdentity = {
        "sandboxID": sandbox.id,
        "templateID": sandbox.spec.template_id,
        "clientID": "aenv",
        "envdVersion": ENVD_VERSION,
    }
    if sandbox.spec.alias:
        identity["alias"] = sandbox.spec.alias
    return identity


def _handle(sandbox: Sandbox, access: Access) -> SandboxHandle:
    tokens: _Tokens = {}
    if sandbox.spec.options.is_secure:
        tokens["envdAccessToken"] = access.credentials.access_token(sandbox.id)
    if not sandbox.spec.options.ingress.is_public:
        tokens["trafficAccessToken"] = access.credentials.traffic_token(sandbox.id)
    return {**_identity(sandbox), **tokens, "domain": access.domain}


def describe_sandbox(sandbox: Sandbox) -> ListedSandbox:
    """Describe a sandbox for a list."""
    spec, options = sandbox.spec, sandbox.spec.options
    affiliation: _Affiliation = {"key": spec.owner} if spec.owner else {}
    if place := sandbox.membership:
        affiliation["group"] = {
            "name": place.group,
            "member": place.name,
            "address": mesh.address_of(place.number),
            "aliases": place.aliases,
            "networks": place.networks,
        }
    return {
        **_identity(sandbox),
        **affiliation,
        "state": sandbox.state,
        "startedAt": rfc3339(sandbox.started_at),
        "endAt": rfc3339(sandbox.ends_at),
        "cpuCount": spec.vcpus,
        "memoryMB": spec.memory_mib,
        "diskSizeMB": spec.disk_mib,
        "metadata": spec.metadata,
        "pausedRetentionSeconds": options.retention_seconds,
        "expiresAt": optional_rfc3339(sandbox.expires_at),
        "hibernateAfterSeconds": options.hibernate_seconds,
        "hibernatedAt": None if sandbox.is_restoring else optional_rfc3339(sandbox.hibernated_at),
        "hibernatedSeconds": round(sandbox.awake().hibernated_for / 10**6, 3),
        "volumeMounts": [{"name": mount.name, "path": mount.path} for mount in options.mounts],
    }


def _info(sandbox: Sandbox, access: Access, image: str | None) -> SandboxInfo:
    options = sandbox.spec.options
    network: SandboxNetwork = {
        "allowOut": options.policy.allow,
        "denyOut": options.policy.deny,
        "httpsPorts": options.ingress.tls_ports,
        "allowPublicTraffic": options.ingress.is_public,
        "exposeLocalhostPorts": options.ingress.reaches_loopback,
    }
    if options.ingress.host_mask:
        network["maskRequestHost"] = options.ingress.host_mask
    return {
        **describe_sandbox(sandbox),
        **_handle(sandbox, access),
        "network": network,
        "image": image,
        "allowInternetAccess": options.policy.internet,
        "lifecycle": {
            "autoResume": bool(options.wake_seconds),
            "onTimeout": sandbox.spec.on_timeout,
        },
    }


@router.post("/v2/sandboxes", status_code=201)
async def create(
    node: ThisNode,
    access: Access,
    response: Response,
    body: bodies.CreateRequest | None = None,
    idempotency_key: IdempotencyKey = None,
) -> SandboxHandle:
    """Create a sandbox from a template or a snapshot."""
    body = body or bodies.CreateRequest()
    shape = body.shape(node.settings)
    mounts = []
    for wanted in body.volume_mounts or ():
        mounts.append(wanted.mount((await node.runtime.volumes.get(name=wanted.name)).id))
    options, environment = body.options(mounts, node.settings), body.env_vars or {}
    is_cold = isinstance(body, bodies.ColdCreateRequest)
    template = node.templates.resolve(body.source, shape, memory=body.memory, is_image=is_cold)
    async with template as (named, manifest):
        if named.recipe is None and manifest.inheritance:
            options = body.inheriting(options, manifest.inheritance)
            environment = manifest.inheritance.environment | environment
        spec = SandboxSpec(
            template_id=named.template_id,
            alias=named.name,
            metadata=body.metadata or {},
            environment=environment,
            on_timeout="pause" if body.auto_pause else "kill",
            vcpus=manifest.size.vcpus,
            memory_mib=manifest.size.memory_mib,
            disk_mib=manifest.root_size >> 20,
            options=options,
            owner=owners.current.get(),
        )

        async def start(membership: Membership | None) -> Sandbox:
            placed = replace(spec, options=options.in_group(membership))
            return await node.sandboxes.create(
                named, manifest.id, placed, body.timeout, idempotency_key, is_cold=is_cold
            )

        if body.group:
            wanted_place = body.group.membership()
            sandbox = await node.groups.add(body.group.name, wanted_place, idempotency_key, start)
        else:
            sandbox = await start(None)
    response.headers["x-agentenv-sandbox-id"] = sandbox.id
    return _handle(sandbox, access)


@router.post("/sandboxes", name="create", status_code=201)
async def create_v1(
    node: ThisNode,
    access: Access,
    response: Response,
    body: bodies.CreateRequestV1,
    idempotency_key: IdempotencyKey = None,
) -> SandboxHandle:
    """Create a sandbox with the defaults that SDKs up to 2.45 expect."""
    return await create(node, access, response, body, idempotency_key)


@router.post("/sandboxes-cold", status_code=201)
async def create_cold(
    node: ThisNode,
    access: Access,
    response: Response,
    body: bodies.ColdCreateRequest,
    idempotency_key: IdempotencyKey = None,
) -> SandboxHandle:
    """Create a sandbox from an image, perhaps with more drives."""
    return await create(node, access, response, body, idempotency_key)


_RESUMED: dict[int | str, dict[str, Any]] = {201: {"model": SandboxHandle}}


@router.post("/sandboxes/{sandbox_id}/connect", responses=_RESUMED)
@router.post("/v2/sandboxes/{sandbox_id}/connect", responses=_RESUMED)
async def connect(
    node: ThisNode,
    access: Access,
    response: Response,
    sandbox_id: str,
    body: bodies.ConnectRequest | None = None,
) -> SandboxHandle:
    """Resume a paused sandbox, with 201, or lengthen a running one's timeout, with 200."""
    body = body or bodies.ConnectRequest()
    size = {"vcpus": body.cpu_count, "memory_mib": body.memory_mb}
    sandbox, resumed = await node.sandboxes.connect(sandbox_id, body.timeout, body.memory, size)
    response.status_code = 201 if resumed else 200
    return _handle(sandbox, access)


@router.post("/sandboxes/{sandbox_id}/resume", status_code=201)
async def resume(
    node: ThisNode,
    access: Access,
    response: Response,
    sandbox_id: str,
    body: bodies.ResumeRequest | None = None,
) -> SandboxHandle:
    """Resume a paused sandbox. Unlike `connect`, this refuses a running one."""
    body = body or bodies.ResumeRequest()
    sandbox = await node.sandboxes.get(sandbox_id)
    if sandbox.state is State.RUNNING:
        raise Conflict(f"sandbox {sandbox_id} is already running")
    if body.auto_pause not in (None, sandbox.spec.on_timeout == "pause"):
        raise Unsupported("changing autoPause on a resume")
    return await connect(node, access, response, sandbox_id, body)


@router.post("/sandboxes/{sandbox_id}/pause", status_code=204)
async def pause(
    node: ThisNode, sandbox_id: str, body: bodies.PauseRequest | None = None, wait: Wait = None
) -> None:
    """Store a sandbox, and free what it holds on the host. `wait` says when to answer."""
    body = body or bodies.PauseRequest()
    await node.sandboxes.pause(
        sandbox_id, memory=body.memory, checked=body.require_healthy_guest, goal=wait
    )


@router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
async def fork(
    node: ThisNode, access: Access, sandbox_id: str, body: bodies.ForkRequest | None = None
) -> list[ForkResult]:
    """Start copies of a running or a paused sandbox. Each child starts or fails by itself."""
    body = body or bodies.ForkRequest()
    children = await forks.fork(
        node.runtime, node.sandboxes, sandbox_id, body.children(), body.timeout
    )
    return [
        {"error": error_body(child)}
        if isinstance(child, AenvError)
        else {"sandbox": _handle(child, access)}
        for child in children
    ]


@router.post("/sandboxes/{sandbox_id}/rewind")
async def rewind(
    node: ThisNode, access: Access, sandbox_id: str, body: bodies.RewindRequest
) -> SandboxHandle:
    """Put a sandbox in a snapshot's state, keeping its ID and its tokens."""
    async with node.templates.resolve(body.snapshot_id, ShapeRequest()) as (named, manifest):
        sandbox = await node.sandboxes.rewind(sandbox_id, manifest, named, body.timeout)
    return _handle(sandbox, access)


@router.get("/sandboxes/{sandbox_id}")
async def describe(
    node: ThisNode, access: Access, sandbox_id: str, wait: Wait = None
) -> PausedSandboxInfo | SandboxInfo:
    """Describe a sandbox. With `wait`, answer once a paused one is durable or published."""
    sandbox = await node.sandboxes.get(sandbox_id)
    with node.store.refs.take(sandbox.binding.head) as head:
        manifest = await node.store.database.run(manifest_of, head.id)
        info = _info(sandbox, access, manifest.image)
        if sandbox.state is not State.PAUSED:
            return info
        await node.sandboxes.wait_for_pause(sandbox_id, head.id, wait or "usable")
        is_published = await node.sandboxes.ownership.is_published(sandbox_id)
        storage = await storage_status(node.store, head.id, is_published)
    mode: Literal["full", "filesystem"] = "full" if manifest.platform else "filesystem"
    paused: PausedSandboxInfo = {**info, **storage, "pauseMode": mode}
    return paused


@router.delete("/sandboxes/{sandbox_id}", status_code=204)
async def kill(node: ThisNode, sandbox_id: str) -> None:
    """End a sandbox, whether it is running or paused."""
    await node.sandboxes.kill(sandbox_id)


@router.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
async def set_timeout(node: ThisNode, sandbox_id: str, body: bodies.TimeoutRequest) -> None:
    """Set the time that a sandbox has left, which may shorten it."""
    await node.sandboxes.set_timeout(sandbox_id, body.timeout)


@router.post("/sandboxes/{sandbox_id}/refreshes", status_code=204)
async def refresh(
    node: ThisNode, sandbox_id: str, body: bodies.RefreshRequest | None = None
) -> None:
    """Give a sandbox at least this much more time."""
    seconds = (body or bodies.RefreshRequest()).duration
    await node.sandboxes.set_timeout(sandbox_id, seconds, may_shorten=False)


@router.put("/sandboxes/{sandbox_id}/network", status_code=204)
async def set_network(node: ThisNode, sandbox_id: str, body: bodies.NetworkUpdate) -> None:
    """Replace the policy for what a sandbox may reach."""
    policy = body.policy(body.allow_internet_access)
    place = (await node.sandboxes.get(sandbox_id)).membership
    if place and place.is_closed:
        raise Conflict(f"the group '{place.group}' is closed; take the sandbox out of it first")
    await node.sandboxes.reconfigure(sandbox_id, "its network policy changed", policy=policy)


@router.put("/sandboxes/{sandbox_id}/group", status_code=204)
async def join_group(node: ThisNode, sandbox_id: str, body: bodies.GroupPlace) -> None:
    """Add a sandbox to a group, or change its names and its networks there."""
    await node.groups.join(body.name, sandbox_id, body.membership())


@router.delete("/sandboxes/{sandbox_id}/group", status_code=204)
async def leave_group(node: ThisNode, sandbox_id: str) -> None:
    """Take a sandbox out of its group. It keeps its network policy."""
    await node.sandboxes.reconfigure(sandbox_id, "it left its group", membership=None)


@router.put("/sandboxes/{sandbox_id}/paused-retention", status_code=204)
async def set_retention(node: ThisNode, sandbox_id: str, body: bodies.RetentionRequest) -> None:
    """Set for how long a sandbox is kept once it is paused."""
    seconds = body.paused_retention_seconds
    await node.sandboxes.reconfigure(sandbox_id, "its retention changed", retention_seconds=seconds)


@router.put("/sandboxes/{sandbox_id}/hibernation", status_code=204)
async def set_hibernation(node: ThisNode, sandbox_id: str, body: bodies.HibernationRequest) -> None:
    """Set for how long a sandbox may be idle before it hibernates."""
    seconds = body.hibernate_after_seconds
    await node.sandboxes.reconfigure(sandbox_id, "its idle time changed", hibernate_seconds=seconds)


@router.get("/sandboxes/{sandbox_id}/custom-extension-params")
async def extension_params(node: ThisNode, sandbox_id: str) -> dict[str, Any]:
    """Return the parameters that the operator's extension has for a sandbox."""
    return (await node.sandboxes.get(sandbox_id)).spec.options.extension


@router.patch("/sandboxes/{sandbox_id}/custom-extension-params")
async def patch_extension_params(
    node: ThisNode, sandbox_id: str, body: dict[str, Any]
) -> dict[str, Any]:
    """Pass a change to the operator's extension, and keep the parameters that it answers with."""
    return await node.sandboxes.patch_extension(sandbox_id, body)
