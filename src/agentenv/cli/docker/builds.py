"""The routes that make images: the classic `docker build`, and `docker commit`."""

import contextlib
import os
import secrets
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from agentenv.cli.commands.templates import Build
from agentenv.cli.docker import images, options
from agentenv.cli.docker.archives import reading_tar
from agentenv.cli.docker.engine import Engine, handles
from agentenv.cli.docker.http import DockerError, Request, field, parse_json, refused
from agentenv.cli.transfer import build_context
from agentenv.client import ApiError, Json, route
from agentenv.errors import AenvError, BuildError
from agentenv.templates.dockerfile import plans
from agentenv.templates.dockerfile.stages import HEALTH_CHECK_WARNING, Unknown, Variables
from agentenv.templates.oci import references

NO_BUILDKIT = (
    "BuildKit's own protocol",
    "set DOCKER_BUILDKIT=0 and use `docker build`, or run `aenv build --start-cmd ''` beforehand",
)
_REFUSED = {
    "remote": ("a build's context at a URL", "clone or download it first"),
    "extrahosts": ("--add-host in a build", "use the address"),
    "outputs": ("--output", "use `aenv export` afterwards"),
}
# If this process dies during a commit, the server deletes its snapshot after this long.
_COMMIT_SECONDS = 3600


def _unpack(request: Request, root: Path) -> None:
    def as_it_is(member: tarfile.TarInfo, place: str) -> tarfile.TarInfo:
        """Keep a member inside the directory, with its own mode. Owners do not reach an image."""
        inside = (tarfile.data_filter if member.islnk() else tarfile.tar_filter)(member, place)
        if member.isdev():
            raise DockerError(400, f"{member.name} is a device or a pipe; leave it out")
        own_access = 0o700 if member.isdir() else 0
        return inside.replace(mode=member.mode | own_access, uid=os.getuid(), gid=os.getgid())

    with reading_tar(request) as archive:
        try:
            archive.extractall(root, numeric_owner=True, filter=as_it_is)
        except OSError as error:
            raise DockerError(400, f"Error processing tar file: {error}") from None


def _login_for(request: Request, image: str) -> Json:
    """Return the client's login for the registry of the image that a build ends on."""
    logins = images.decoded_header(request, "x-registry-config")
    registry = references.parse(image).registry
    for address in logins:
        host = address.removeprefix("https://").removeprefix("http://").partition("/")[0]
        if references.canonical_host(host) == registry:
            return images.login_of(field(logins, address, dict))
    return None


def _build(engine: Engine, request: Request, root: Path, say: Callable[[str], None]) -> Json:
    name = request.text("dockerfile") or "Dockerfile"
    dockerfile = root / name.lstrip("/")
    if not dockerfile.resolve().is_relative_to(root) or not dockerfile.is_file():
        raise BuildError(f"Cannot locate specified Dockerfile: {name}")
    given = parse_json(request.text("buildargs"), "buildargs")
    arguments = {key: field(given, key, str) for key in given if given[key] is not None}
    target, pull = request.text("target") or None, request.flag("pull")
    plan = build_context.read(engine.client, dockerfile, arguments, target, None, pull=pull)
    for warning in plan.warnings:
        if not warning.endswith(HEALTH_CHECK_WARNING):
            say(f"[Warning] {warning}")
    last = plan.stages[-1]
    labels = field({"labels": parse_json(request.text("labels"), "labels")}, "labels", dict, str)
    last.description.setdefault("Labels", {}).update(labels)
    with contextlib.ExitStack() as stack:
        archives = stack.enter_context(build_context.packed(plan, dockerfile, root))
        own_name = images.BUILDING + secrets.token_hex(8)
        build = Build.request(engine.client, own_name, engine.cpus, engine.memory_mib)
        stack.callback(engine.client.call, "DELETE", route("/templates/{}", build.template_id))
        recipe = build_context.upload(
            engine.client, build.template_id, plan, archives, {}, pull=pull
        )
        recipe |= {
            "force": request.flag("nocache"),
            "fromImageRegistry": _login_for(request, last.image),
        }
        # A container starts its command itself.
        build.start(recipe, "", None)
        build.follow(show=say)
        names = request.query.get("t") or [images.untagged()]
        return [images.add_name(engine, own_name, each) for each in names][-1]


@handles("POST", "/build")
def build(engine: Engine, request: Request) -> None:
    """Build an image with the server's own builder, from the archive of a context."""
    if request.text("version") == "2":
        raise refused(*NO_BUILDKIT)
    for name in _REFUSED.keys() & request.query.keys():
        raise refused(*_REFUSED[name])
    if request.text("networkmode") not in ("", "default", "bridge", "host"):
        raise refused("--network in a build", "its steps reach what any sandbox does")
    images.require_platform(engine, request.text("platform"))
    names = list(map(images.checked, request.query.get("t", ())))
    with tempfile.TemporaryDirectory(prefix="aenv-") as directory:
        root = Path(directory).resolve()
        _unpack(request, root)
        with request.reporting() as report:
            lines: list[str] = []

            def say(line: str) -> None:
                lines.append(line)
                if not request.flag("q"):
                    report({"stream": f"{lines.pop()}\n"})

            try:
                image_id = _build(engine, request, root, say)["imageID"]
            except (AenvError, OSError) as error:
                # A quiet build's log is shown only if it fails.
                report({"stream": "".join(f"{line}\n" for line in lines)})
                raise BuildError(str(error).replace(f"{root}/", "")) from None
            report({"aux": {"ID": image_id}})
            say(f"Successfully built {image_id.removeprefix('sha256:')[:12]}")
            for name in names:
                say(f"Successfully tagged {name}")
            if request.flag("q"):
                report({"stream": f"{image_id}\n"})


def _changed(config: Json, changes: list[str]) -> Json:
    """Return an image's configuration after the Dockerfile instructions of `--change`."""
    variables = options.variables(config["Env"])
    quoted = Variables("\\").quoted
    inherited = [
        f"ENV {key}={quoted(text)}" for key, text in variables.items() if text.isprintable()
    ]
    stage = plans.plan("\n".join(["FROM image", *inherited, *changes]), {}).stages[-1]
    changed = dict(config)
    for step in stage.steps:
        first, *rest = step.arguments or [""]
        if step.kind in ("CMD", "ENTRYPOINT"):
            changed[step.kind.title()] = ["/bin/sh", "-c", *rest] if first == "shell" else rest
        elif step.kind in ("USER", "WORKDIR"):
            changed["User" if step.kind == "USER" else "WorkingDir"] = stage.variables.value(first)
        elif step.kind != "ENV":
            raise DockerError(400, f"{step.kind} is not a valid change command")
    for name, value in stage.variables.environment.items():
        if isinstance(value, Unknown):
            raise DockerError(400, f"the change of {name} uses a variable that the container lacks")
        variables[name] = value
    changed["Env"] = [f"{name}={value}" for name, value in variables.items()]
    for key, value in stage.description.items():
        adds_up = key in ("Labels", "ExposedPorts", "Volumes")
        changed[key] = (changed.get(key) or {}) | value if adds_up else value
    return changed


@handles("POST", "/commit", 201)
def commit(engine: Engine, request: Request) -> Json:
    """Make an image of a container's files, as they are at one instant, and its configuration."""
    container, name = engine.container(request.text("container")), images.new_name(request)
    config = options.merged_config(request.json(), container["Config"])
    if "changes" in request.query:
        config = _changed(config, request.query["changes"])
    with engine.using(container):
        taken = engine.client.snapshot(container["Sandbox"], expiresInSeconds=_COMMIT_SECONDS)
        try:
            image = images.add_name(engine, taken["snapshotID"], name, config)
        finally:
            with contextlib.suppress(ApiError):
                engine.client.call("DELETE", route("/templates/{}", taken["snapshotID"]))
    engine.announce(container, "commit")
    return {"Id": image["imageID"]}
