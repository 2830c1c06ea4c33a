"""The routes for images, which are the server's templates: list, pull, tag, load and remove.

The server finds an image by its name. The records here only remember which names have had which
ID, and the server is asked before one is believed.
"""

import base64
import contextlib
import fnmatch
import functools
import json
import re
import secrets
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from agentenv.cli.docker.engine import Engine, Filters, handles, is_running, says
from agentenv.cli.docker.http import DockerError, Request, as_file, field, parse_json, refused
from agentenv.cli.docker.state import unix_time
from agentenv.cli.transfer.uploads import chunks_of
from agentenv.client import ApiError, Json, route
from agentenv.errors import ImageError
from agentenv.templates.oci import references

# An image that has no name is a tag of this one. No registry can have such a host.
UNTAGGED = "untagged.invalid/image"
# A build's own template has a name that begins so, until the build has ended.
BUILDING = "docker-build/"

_ID = re.compile("(?:sha256:)?([0-9a-f]{4,64})")
_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
_AT_ONCE = 8


def checked(name: str) -> str:
    """Return an image's name, or refuse one that Docker would."""
    try:
        references.parse(name)
    except ImageError as error:
        raise DockerError(400, f"invalid reference format: {error}") from None
    return name


def _shown(reference: str) -> str:
    """Return a template's name as Docker shows an image's."""
    return re.sub(r"^docker\.io/(library/)?", "", re.sub(":default$", ":latest", reference))


def _remember(engine: Engine, image: Json) -> Json:
    record = {"Id": image["reference"], "ImageID": image["imageID"]}
    if engine.store.get("image", record["Id"]) != record:
        engine.store.put("image", record)
    return image


def _look_up(engine: Engine, name: str) -> Json:
    image = engine.client.find(route("/images/{}", name), (400, 404))
    if not image:
        engine.store.delete("image", name)
    return image and _remember(engine, image)


def _everything(engine: Engine) -> list[Json]:
    """Describe each name of each of the key's images."""

    def of_template(template: Json) -> list[Json]:
        tags = engine.client.find(route("/templates/{}/tags", template["templateID"])) or ()
        names = (f"{template['names'][0]}{'@' if ':' in t['tag'] else ':'}{t['tag']}" for t in tags)
        return list(filter(None, (_look_up(engine, name) for name in names)))

    templates = engine.client.paginate("/v2/templates")
    named = [each for each in templates if each["names"] and not each["isDefault"]]
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        found = threads.map(
            of_template, (t for t in named if not t["names"][0].startswith(BUILDING))
        )
        return list({image["reference"]: image for images in found for image in images}.values())


def _known_as(engine: Engine, id_prefix: str) -> list[Json]:
    """Describe the names that are remembered for an ID, and still have it."""
    names = (
        each["Id"] for each in engine.store.all("image") if each["ImageID"].startswith(id_prefix)
    )
    images = filter(None, (_look_up(engine, name) for name in sorted(names)))
    return [image for image in images if image["imageID"].startswith(id_prefix)]


def find(engine: Engine, typed: str) -> Json:
    """Describe the image that has a name, or whose ID begins so."""
    digits = _ID.fullmatch(typed)
    image = None if digits and typed.startswith("sha256:") else _look_up(engine, checked(typed))
    if not image and digits:
        prefix = f"sha256:{digits[1]}"
        found = _known_as(engine, prefix) or _everything(engine)
        image = next((each for each in found if each["imageID"].startswith(prefix)), None)
    if not image:
        is_bare = not digits and not re.search("[:@][^/]*$", typed)
        raise DockerError(404, f"No such image: {typed}{':latest' if is_bare else ''}")
    return image


@functools.cache
def architecture(engine: Engine) -> str:
    """Return the architecture of the server's guests, as Docker names it."""
    return str(engine.client.get("/images/base")["architecture"])


def require_platform(engine: Engine, platform: str) -> None:
    """Refuse a platform that is not that of the server's guests."""
    own = architecture(engine)
    system, wanted = (*platform.lower().split("/"), "")[:2]
    system, wanted = (system, wanted) if wanted or system in ("", "linux") else ("linux", system)
    if system not in ("", "linux") or _ARCHITECTURES.get(wanted, wanted) not in ("", own):
        raise refused(f"the platform {platform}", f"this server's guests are linux/{own}")


def _names(images: list[Json]) -> Json:
    """Return what Docker says of the names of one image."""
    shown = [_shown(each["reference"]) for each in images]
    shown = [name for name in shown if not name.startswith(UNTAGGED)]
    origin = _shown(images[0]["image"] or "")
    # An image that was built or committed only began as that one.
    is_pulled = any(re.sub("[:@][^/]*$", "", name) == origin.partition("@")[0] for name in shown)
    tags = sorted(name for name in shown if "@" not in name)
    return {"RepoTags": tags, "RepoDigests": [origin] if is_pulled else []}


@handles("GET", "/images/json")
def list_images(engine: Engine, request: Request) -> Json:
    """List the key's images, newest first. Their sizes are not known here, and are 0."""

    def is_called(image: Json, patterns: list[str]) -> bool:
        names = [name for tag in image["RepoTags"] for name in (tag, tag.rpartition(":")[0])]
        return any(fnmatch.fnmatchcase(name, _shown(each)) for name in names for each in patterns)

    filters = Filters(
        request,
        reference=is_called,
        dangling=lambda image, values: says(values, not image["RepoTags"]),
    )
    by_id: dict[str, list[Json]] = {}
    for image in _everything(engine):
        by_id.setdefault(image["imageID"], []).append(image)
    listed = [
        {
            "Id": image_id,
            "ParentId": "",
            **_names(images),
            "Created": int(min(unix_time(each["createdAt"]) for each in images)),
            "Size": 0,
            "SharedSize": -1,
            "Containers": -1,
            "Labels": images[0]["config"].get("Labels") or {},
        }
        for image_id, images in by_id.items()
    ]
    listed.sort(key=lambda each: each["Created"], reverse=True)
    return [each for each in listed if filters.allow(each, each["Labels"])]


@handles("GET", "/images/{}/json")
def inspect(engine: Engine, _request: Request, name: str) -> Json:
    """Describe an image."""
    image = find(engine, name)
    return {
        "Id": image["imageID"],
        **_names(_known_as(engine, image["imageID"]) or [image]),
        **dict.fromkeys(("Parent", "Comment", "Author"), ""),
        "Created": image["createdAt"],
        "Config": {"Labels": None} | image["config"],
        "Architecture": image["architecture"],
        "Os": "linux",
        "Size": 0,
        "RootFS": {"Type": "layers", "Layers": []},
    }


def decoded_header(request: Request, name: str) -> Json:
    """Return a header that holds registries' logins."""
    try:
        return parse_json(base64.urlsafe_b64decode(request.headers.get(name, "") + "=="), name)
    except ValueError:
        raise DockerError(400, f"the header {name} is not base64") from None


def login_of(given: Json) -> Json:
    """Return a registry's login as the server takes it, or None if the client has none."""
    login = {key: field(given, key, str) for key in ("username", "password")}
    if not login["password"] and (given.get("identitytoken") or given.get("registrytoken")):
        raise refused("a registry's identity token", "log in with a name and a password or token")
    return login if login["password"] else None


@handles("POST", "/images/create")
def pull(engine: Engine, request: Request) -> None:
    """Have the server pull an image, and make its template."""
    if request.text("fromSrc"):
        raise refused("docker import", "use `docker load`, or build FROM scratch with ADD")
    name, tag = request.text("fromImage"), request.text("tag")
    if tag:
        name = f"{re.sub('[:@][^/]*$', '', name)}{'@' if ':' in tag else ':'}{tag}"
    before = _look_up(engine, checked(name))
    require_platform(engine, request.text("platform"))
    body = {"image": name, "registry": login_of(decoded_header(request, "x-registry-auth"))}
    try:
        image = _remember(engine, engine.client.call("POST", "/images/pull", body))
    except ApiError as error:
        if error.code != 404:
            raise
        problem = "repository does not exist or may require 'docker login'"
        raise DockerError(404, f"pull access denied for {name}, {problem}: {error}") from None
    is_same = before and before["imageID"] == image["imageID"]
    outcome = "Image is up to date" if is_same else "Downloaded newer image"
    engine.store.announce("image", "pull", name, {"name": name})
    with request.reporting() as report:
        report({"status": f"Digest: {(image['image'] or '').partition('@')[2]}"})
        report({"status": f"Status: {outcome} for {_shown(image['reference'])}"})


def new_name(request: Request) -> str:
    """Return the name that `repo` and `tag` give, or else one for an image without a name."""
    repository, tag = request.text("repo"), request.text("tag")
    return checked(f"{repository}:{tag}" if tag else repository) if repository else untagged()


def untagged() -> str:
    """Return a name for an image that Docker shows as <none>."""
    return f"{UNTAGGED}:{secrets.token_hex(8)}"


def add_name(engine: Engine, source: str, name: str, config: Json = None) -> Json:
    """Make an image of a template or a snapshot, and describe it."""
    body = {"source": source, "name": name, "config": config}
    image = _remember(engine, engine.client.call("POST", "/images/tag", body))
    engine.store.announce("image", "tag", image["imageID"], {"name": name})
    return image


def _delete(engine: Engine, image: Json) -> None:
    engine.client.call("DELETE", route("/templates/{}", image["reference"]))
    engine.store.delete("image", image["reference"])


@handles("POST", "/images/{}/tag", 201)
def tag(engine: Engine, request: Request, name: str) -> None:
    """Give an image a further name."""
    if not request.text("repo"):
        raise DockerError(400, "repository name must have at least one component")
    source = find(engine, name)
    add_name(engine, source["reference"], new_name(request))
    if source["reference"].startswith(UNTAGGED):
        _delete(engine, source)


@handles("DELETE", "/images/{}")
def remove(engine: Engine, request: Request, name: str) -> Json:
    """Remove one name of an image, or by its ID, all of them."""
    image, is_forced = find(engine, name), request.flag("force")
    every_name = _known_as(engine, image["imageID"]) or [image]
    is_by_id = image["imageID"].removeprefix("sha256:").startswith(name.removeprefix("sha256:"))
    going = every_name if is_by_id else [image]
    if len(going) > 1 and not is_forced:
        why = "image is referenced in multiple repositories"
        raise DockerError(409, f"conflict: unable to delete {name} (must be forced) - {why}")
    is_whole = len(going) == len(every_name)
    for container in engine.containers() if is_whole and not is_forced else ():
        if container["Image"] == image["imageID"]:
            user = container["Id"][:12]
            why = f"image is being used by {'running' if is_running(container) else 'stopped'}"
            problem = f"delete {name} (must be forced) - {why} container {user}"
            if not is_by_id:
                why = f"container {user} is using its referenced image {image['imageID'][7:19]}"
                problem = f'remove repository reference "{name}" (must force) - {why}'
            raise DockerError(409, f"conflict: unable to {problem}")
    for each in going:
        _delete(engine, each)
    engine.store.announce(
        "image", "delete" if is_whole else "untag", image["imageID"], {"name": name}
    )
    untagged_names = [{"Untagged": each} for each in _names(going)["RepoTags"]]
    return untagged_names + ([{"Deleted": image["imageID"]}] if is_whole else [])


@handles("POST", "/images/prune")
def prune(engine: Engine, request: Request) -> Json:
    """Delete the images that have no name and no container."""
    filters = Filters(request, dangling=lambda _image, _values: True)
    if not says(filters.given.get("dangling", ["true"]), True):
        why = "pruning named images, since the key's other machines may be using them"
        raise refused(why, "remove them by name with `docker rmi`")
    in_use, deleted = {container["Image"] for container in engine.containers()}, []
    for image in _everything(engine):
        is_unused = image["reference"].startswith(UNTAGGED) and image["imageID"] not in in_use
        if is_unused and filters.allow(image, image["config"].get("Labels") or {}):
            _delete(engine, image)
            deleted.append({"Deleted": image["imageID"]})
    return {"ImagesDeleted": deleted, "SpaceReclaimed": 0}


def _names_in(archive: tarfile.TarFile) -> Iterator[list[str]]:
    """Yield the names of each image in a `docker save` archive, or once none for another kind."""
    listing = None
    with contextlib.suppress(KeyError):
        listing = archive.extractfile("manifest.json")
    for entry in json.load(listing) if listing else [{}]:
        yield [checked(name) for name in field(entry, "RepoTags", list, str)]


@handles("POST", "/images/load")
def load(engine: Engine, request: Request) -> None:
    """Make images of a `docker save` archive or an OCI layout."""
    # The names come last in an archive, and the server needs one before the first byte.
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(as_file(request.chunks()), file)
        file.seek(0)
        try:
            with tarfile.open(fileobj=file) as archive:
                images = list(_names_in(archive))
        except (tarfile.TarError, EOFError, ValueError, TypeError, AttributeError) as error:
            raise DockerError(400, f"Error processing tar file: {error}") from None
        with request.reporting() as report:
            for names in images:
                first, *others = names or [untagged()]
                file.seek(0)
                path = route("/images/{}", first, ref=first if len(images) > 1 else None)
                with engine.client.stream("PUT", path, chunks_of(file)) as response:
                    image = _look_up(engine, response.json()["names"][0])
                for other in others:
                    add_name(engine, image["reference"], other)
                for name in names:
                    report({"stream": f"Loaded image: {name}\n"})
                if not names:
                    report({"stream": f"Loaded image ID: {image['imageID']}\n"})
