"""Every route of the control plane answers a good request as /openapi.json declares."""

import contextlib
import re
from urllib.parse import urlsplit

import pytest
from harness.extension import Extension
from harness.fake_cluster import FakeCluster
from harness.images import entry, tar_of
from harness.waiting import eventually

# The fake host has no images and no disks that can be mounted, so these can only refuse.
ONLY_REFUSED = {
    "POST /sandboxes-cold",
    "PUT /images/{name}",
    "POST /images/export",
    "POST /images/pull",
    "GET /snapshot-diff",
    "GET /snapshot-patch",
    "GET /snapshot-files",
    "POST /sandboxes/{sandbox_id}/grade",
}
TYPES = {
    "null": [type(None)],
    "boolean": [bool],
    "integer": [int],
    "number": [int, float],
    "string": [str],
    "array": [list],
    "object": [dict],
}
KEYWORDS = {
    *("$ref", "anyOf", "type", "enum", "items", "properties", "required"),
    *("additionalProperties", "propertyNames", "title", "description"),
}


def mismatches(value, schema, components, place="body"):
    """List how a value departs from a schema. Unlike in JSON Schema, an undeclared field does."""
    assert schema.keys() <= KEYWORDS
    if "$ref" in schema:
        return mismatches(value, components[schema["$ref"].split("/")[-1]], components, place)
    if "anyOf" in schema:
        options = (mismatches(value, option, components, place) for option in schema["anyOf"])
        return min(options, key=len)
    if type(value) not in TYPES[schema["type"]] or value not in schema.get("enum", [value]):
        return [f"{place} is {value!r}"]
    found = []
    if isinstance(value, list):
        for item in value:
            found += mismatches(item, schema["items"], components, f"{place}[]")
    if isinstance(value, dict):
        found += [f"{place} lacks {key}" for key in schema.get("required", ()) if key not in value]
        for key, item in value.items():
            declared = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
            if "propertyNames" in schema:
                found += mismatches(key, schema["propertyNames"], components, f"a key of {place}")
            if not declared:
                found.append(f"{place}.{key} is not declared")
            elif declared is not True:
                found += mismatches(item, declared, components, f"{place}.{key}")
    return found


class Api:
    """A client that checks each answer against the document, and notes which routes succeeded."""

    def __init__(self, server):
        self.server = server
        document = server.request("GET", "/openapi.json").json()
        self.components = document["components"]["schemas"]
        self.routes = {
            f"{method.upper()} {path}": operation["responses"]
            for path, operations in document["paths"].items()
            for method, operation in operations.items()
        }
        # What stands for each parameter in a path.
        self.values = {}
        self.served = set()
        self.refused = set()

    def __call__(self, route, status=200, **arguments):
        method, path = route.format_map(self.values).split()
        response = self.server.request(method, path, **arguments)
        assert response.status_code == status, f"{route}: {response.text}"
        (self.served if response.is_success else self.refused).add(route)
        declared = self.routes[route][str(status) if response.is_success else "default"]
        if "content" not in declared:
            assert not response.content, route
            return None
        media_type = response.headers["Content-Type"].partition(";")[0]
        schema = declared["content"][media_type]["schema"]
        body = response.json() if media_type == "application/json" else response.text
        assert mismatches(body, schema, self.components) == [], route
        return body


def call_sandbox_routes(api):
    at = "/sandboxes/{sandbox_id}"
    network = {"allowPublicTraffic": False, "maskRequestHost": "a:${PORT}", "httpsPorts": [8443]}
    wanted = {
        "metadata": {"a": "b"},
        "network": network,
        "volumeMounts": [{"name": "data", "path": "/data"}],
        "customExtensionParams": {"a": [1]},
    }
    made = api("POST /v2/sandboxes", 201, json=wanted)
    assert {"alias", "envdAccessToken", "trafficAccessToken"} <= made.keys()
    api.values["sandbox_id"] = made["sandboxID"]
    api(f"POST {at}/timeout", 204, json={"timeout": 900})
    api(f"POST {at}/refreshes", 204, json={"duration": 60})
    api(f"PUT {at}/network", 204, json={"denyOut": ["0.0.0.0/0"], "allowOut": ["good.test"]})
    api(f"PUT {at}/paused-retention", 204, json={"pausedRetentionSeconds": 900})
    api(f"PUT {at}/hibernation", 204, json={"hibernateAfterSeconds": 900.5})
    assert api(f"GET {at}/custom-extension-params") == {"a": [1]}
    assert api(f"PATCH {at}/custom-extension-params", json={"b": None}) == {"b": None}
    running = api(f"GET {at}")
    assert network.items() <= running["network"].items()
    assert "pauseMode" not in running
    assert api("GET /sandboxes") == api("GET /v2/sandboxes") != []
    assert api(f"POST {at}/fork", 201)[0].keys() == {"sandbox"}

    api(f"POST {at}/pause", 204)
    paused = api(f"GET {at}", params={"wait": "published"})
    assert paused.keys() > running.keys()
    assert (paused["pauseMode"], paused["published"]) == ("full", True)
    assert api("GET /repository/sandboxes")
    api(f"POST {at}/resume", 201, json={"timeout": 900})
    api(f"POST {at}/connect")
    api(f"POST {at}/pause", 204, json={"memory": False})
    api(f"POST /v2{at}/connect", 201)


def call_inspection_routes(api):
    at = "/sandboxes/{sandbox_id}"
    api.values["sandbox_id"] = api("POST /sandboxes", 201, json={"timeout": 900})["sandboxID"]
    sandbox = api.server.connect(api.values["sandbox_id"])
    sandbox.commands.run("true")
    sandbox.commands.run("sleep 900", background=True).disconnect()
    assert [each["status"] for each in api(f"GET {at}/commands")] == ["exited", "running"]
    assert api(f"POST {at}/run", json={"command": "exit 3"})["exitCode"] == 3
    assert api(f"GET {at}/guest") == {"hung": False}
    api(f"GET {at}/processes")
    assert api(f"GET {at}/metrics")
    assert api("GET /sandboxes/metrics", params={"sandbox_ids": sandbox.sandbox_id})["sandboxes"]
    assert api(f"GET {at}/logs")["logEntries"] == api(f"GET /v2{at}/logs")["logs"] != []
    api(f"GET {at}/network/refusals")
    api(f"DELETE {at}", 204)
    assert api(f"GET {at}/ending") in api("GET /endings")
    assert api(f"GET {at}/transcript")[-1]["kind"] == "ended"
    assert api("GET /sandbox-origins", params={"sandbox_ids": sandbox.sandbox_id})
    assert api("GET /summary")["endings"]


def call_run_routes(api):
    run = {"run": "one"}
    api("POST /v2/sandboxes", 201, json={"metadata": run})
    api.values["name"] = "step-1"
    taken = api("POST /run-checkpoints", 201, json={"name": "step-1", "metadata": run})
    assert api("GET /run-checkpoints") == [taken]
    (restored,) = api("POST /run-checkpoints/{name}/restore", 201)
    assert restored["replaces"] == taken["sandboxes"][0]["sandboxID"]
    api.values["sandbox_id"] = api("POST /v2/sandboxes", 201, json={})["sandboxID"]
    assert api("GET /sandboxes/{sandbox_id}/steps")[0]["kind"] == "created"
    api("DELETE /run-checkpoints/{name}/replaced/{sandbox_id}", 204)
    api("DELETE /run-checkpoints/{name}", 204)


def call_group_routes(api):
    api.values["name"] = "stack"
    api("POST /v2/sandboxes", 201, json={"group": {"name": "stack", "member": "db"}})
    api.values["sandbox_id"] = api("POST /v2/sandboxes", 201)["sandboxID"]
    api("PUT /sandboxes/{sandbox_id}/group", 204, json={"name": "stack", "member": "app"})
    assert api("GET /groups") == [api("GET /groups/{name}")]
    api("POST /groups/{name}/close", 204)
    api("POST /groups/{name}/pause", 204)
    api("POST /groups/{name}/resume")
    saved = {"snapshotID": api("POST /groups/{name}/snapshots", 201)["snapshotID"]}
    assert api("POST /groups/{name}/rewind", json=saved)["whole"]
    (copy,) = api("POST /groups/{name}/fork", 201)
    api("POST /groups", 201, json={"name": "again", **saved})
    api("DELETE /sandboxes/{sandbox_id}/group", 204)
    for api.values["name"] in ("stack", "again", copy["group"]["name"]):
        api("DELETE /groups/{name}", 204)


def call_snapshot_routes(api):
    at = "/sandboxes/{sandbox_id}"
    api.values["sandbox_id"] = api("POST /v2/sandboxes", 201)["sandboxID"]
    first = api(f"POST {at}/snapshots", 201, json={"name": "first"})["snapshotID"]
    second = api(f"POST {at}/snapshots", 201)["snapshotID"]
    api.values["reference"] = first
    api("PUT /snapshots/{reference}/expiry", 204, json={"expiresInSeconds": 900})
    assert api("GET /snapshots/{reference}", params={"wait": "published"})["expiresAt"]
    api("PATCH /snapshots/{reference}/metadata", 204, json={"score": "1"})
    assert len(api("GET /snapshots")) == 2
    assert api("GET /repository/templates")
    assert {each["parentID"] for each in api("GET /snapshot-tree")} == {None, first}
    api(f"POST {at}/rewind", json={"snapshotID": first})
    assert api("POST /snapshot-tree/prune", json={"snapshotID": second}) == {"deleted": [second]}


def call_template_routes(api):
    def build(step):
        api.values["build_id"] = api("POST /v3/templates", 202, json={"name": "task"})["buildID"]
        steps = {"fromTemplate": "base", "steps": [step]}
        api("POST /v2/templates/{template}/builds/{build_id}", 202, json=steps)
        route = "GET /templates/{template}/builds/{build_id}/status"
        eventually(lambda: api(route)["status"] in ("ready", "error"))
        return api(route)

    api.values |= dict.fromkeys(("template", "reference", "name"), "task") | {"key": "abc123"}
    ready = build({"type": "RUN", "args": ["echo a >f"]})
    assert (ready["status"], "reason" in ready) == ("ready", False), ready
    assert build({"type": "RUN", "args": ["false"]})["reason"].keys() == {"message", "step"}
    query = urlsplit(api("GET /templates/{template}/files/{key}", 201)["url"]).query
    api("PUT /uploads/{key}", params=query, headers={}, content=tar_of(entry("f")))
    api("POST /templates/tags", 201, json={"target": "task", "tags": ["v1"]})
    assert len(api("GET /templates/{reference}/tags")) == 2
    api("DELETE /templates/tags", 204, json={"name": "task", "tags": ["v1"]})
    described = api("GET /templates/{reference}")
    assert described == api("GET /v2/templates/{reference}")
    assert described["defaultBuild"]["buildID"] == ready["buildID"]
    assert len(api("GET /templates/{reference}/builds")) == len(described["builds"]) == 2
    assert api("GET /templates/aliases/{name}")["templateID"] == described["templateID"]
    assert api("GET /templates") == api("GET /v2/templates") != []
    logs = "GET /templates/{template}/builds/{build_id}/logs"
    (last,) = api(logs, params={"direction": "backward", "level": "error"})["logs"]
    assert "The build failed" in last["message"]
    assert len(api("GET /builds")) == 2
    assert api("GET /default-templates")[0]["names"] == ["base"]
    for version in ("", "/v2"):
        update = f"PATCH {version}/templates/{{reference}}"
        assert api(update, json={"public": False}) == {"names": ["task"]}
    behind_tls = {"X-API-Key": api.server.key, "X-Forwarded-Proto": "https"}
    assert api("GET /templates/{template}/files/{key}", 201, headers=behind_tls)["url"][4] == "s"
    assert api("GET /image-triggers", params={"name": "task"}) == []
    tagged = api("POST /images/tag", 201, json={"source": "task", "name": "other:1"})
    assert api("GET /images/{name}")["imageID"] == tagged["imageID"]
    assert api("GET /storage")[0]["items"]
    api("DELETE /templates/{reference}", 204)


def call_volume_routes(api):
    volume = api("POST /volumes", 201, json={"name": "files"})
    api.values["volume_id"] = volume["volumeID"]
    assert api("GET /volumes/{volume_id}") == volume
    assert api("GET /volumes")

    def content(method, kind, path, status=200, **arguments):
        bearer = {"Authorization": f"Bearer {volume['token']}"}
        route = f"{method} /volumecontent/{{volume_id}}/{kind}"
        return api(route, status, headers=bearer, params={"path": path}, **arguments)

    content("POST", "dir", "/d", 201)
    content("PUT", "file", "/d/f", 201, content="text")
    assert content("GET", "file", "/d/f") == "text"
    assert content("PATCH", "path", "/d/f", json={"mode": 0o600})["mode"] == 0o600
    assert content("GET", "dir", "/d") == [content("GET", "path", "/d/f")]
    content("DELETE", "path", "/d", 204)
    api("DELETE /volumes/{volume_id}", 204)


def call_operator_routes(api):
    api.values["name"] = "ann"
    key = api("POST /api-keys", 201, json={"name": "ann", "quotas": {"sandboxes": 5}})["key"]
    api("PUT /api-keys/{name}/quotas", 204, json={"sandboxes": 2})
    hers = {"X-API-Key": key}
    api.values["sandbox_id"] = api("POST /v2/sandboxes", 201, headers=hers)["sandboxID"]
    assert api("GET /sandboxes/{sandbox_id}")["key"] == "ann"
    results = api("POST /sandboxes/{sandbox_id}/fork", 201, headers=hers, json={"count": 2})
    assert sorted(kind for result in results for kind in result) == ["error", "sandbox"]
    assert api("GET /api-keys")[0]["usage"]["sandboxes"] == 2
    api("DELETE /api-keys/{name}", 204)
    api.values["node_id"] = api("GET /nodes")[0]["id"]
    api("GET /nodes/{node_id}")
    assert "aenv_sandboxes" in api("GET /metrics")
    api("DELETE /cache", 204)


def call_routes_that_can_only_refuse(api):
    api.values["name"] = "a%20b"
    api("POST /sandboxes-cold", 400, json={"image": "task", "extraBootArgs": "init=/bin/sh"})
    api("PUT /images/{name}", 400, content=b"no archive")
    api("POST /images/pull", 400, json={"image": "Not An Image"})
    api("POST /images/export", 404, json={"snapshotID": "no-such"})
    api("GET /snapshot-diff", 404, params={"from": "base", "to": "no-such"})
    api("GET /snapshot-patch", 404, params={"from": "base", "to": "no-such"})
    api("GET /snapshot-files", 404, params={"from": "no-such", "path": "/"})
    grade = {"start": "base", "command": "true", "include": ["!src"]}
    api("POST /sandboxes/{sandbox_id}/grade", 400, json=grade)


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(FakeCluster(tmp_path)) as opened:
        yield opened


@pytest.fixture
def extension():
    with Extension.running() as running:
        yield running


def test_every_route_answers_as_it_is_declared(extension, cluster):
    # Only a cluster's node can be drained.
    api = Api(cluster.add_node(AENV_CUSTOM_EXTENSION_URL=extension.url))
    call_volume_routes(api)
    api("POST /volumes", 201, json={"name": "data"})
    call_sandbox_routes(api)
    call_inspection_routes(api)
    call_snapshot_routes(api)
    call_run_routes(api)
    call_group_routes(api)
    call_template_routes(api)
    call_operator_routes(api)
    call_routes_that_can_only_refuse(api)
    assert api("POST /nodes/{node_id}/drain", json={"graceSeconds": 0})["stuck"]
    assert api.routes.keys() - api.served == ONLY_REFUSED == api.refused


def test_a_gateways_own_routes_answer_as_a_nodes_are_declared(cluster):
    node = cluster.add_node()
    api = Api(cluster.add_gateway())
    api.values["sandbox_id"] = sandbox_id = api("POST /v2/sandboxes", 201)["sandboxID"]
    snapshot_id = api("POST /sandboxes/{sandbox_id}/snapshots", 201)["snapshotID"]
    api("POST /api-keys", 201, json={"name": "ann"})
    for path in ("/sandboxes", "/snapshots", "/templates", "/snapshot-tree", "/api-keys"):
        assert api(f"GET {path}") == node.request("GET", path).json() != []
    assert api("GET /sandboxes/metrics", params={"sandbox_ids": sandbox_id})["sandboxes"]
    assert api("GET /nodes")[0]["url"] == node.relay.url
    assert api("GET /storage")[0]["items"]
    assert api("POST /sandboxes/{sandbox_id}/run", json={"command": "echo hi"})["stdout"] == "hi\n"
    assert api("POST /snapshot-tree/prune", json={"snapshotID": snapshot_id})["deleted"]
    api("DELETE /sandboxes/{sandbox_id}", 204)
    assert api("GET /endings")
    assert api("GET /summary")["endings"]
    assert api("GET /sandbox-origins", params={"sandbox_ids": sandbox_id})
    assert api("GET /sandboxes/{sandbox_id}/transcript")[-1]["kind"] == "ended"
    api("GET /metrics")
    api("DELETE /cache", 204)


def test_every_success_that_has_a_body_has_a_schema(fake):
    for route, responses in Api(fake).routes.items():
        successes = [each for status, each in responses.items() if re.fullmatch("2..", status)]
        assert successes, route
        for response in successes:
            for content in response.get("content", {}).values():
                assert content["schema"].keys() & {"$ref", "anyOf", "type"}, route
                assert content["schema"].get("items") != {}, route
