"""Bad input gets E2B's error shape, names its cause, and changes nothing."""

import pytest
from e2b import AuthenticationException, SandboxException
from harness.guest import output
from harness.waiting import eventually

CREATE = "POST /v2/sandboxes"
REFUSED = [
    (CREATE, '{"templateID": "no-such"}', 404, "no-such"),
    (CREATE, '{"templateID": "../x y"}', 400, "not a valid name"),
    (CREATE, '{"templateID": ', 400, "not valid JSON"),
    (CREATE, b"\xff\xfe\xfd", 400, "body"),
    (CREATE, "[" * 100_000, 400, "body"),
    (CREATE, "[]", 400, "body"),
    (CREATE, '{"timeout": -1}', 400, "timeout"),
    (CREATE, '{"timeout": "soon"}', 400, "timeout"),
    (CREATE, '{"timeout": 1e999}', 400, "timeout"),
    (CREATE, '{"memoryMB": 1}', 400, "memoryMB"),
    (CREATE, '{"memoryMB": 999999999999999999999}', 400, "memoryMB"),
    (CREATE, '{"cpuCount": 0}', 400, "cpuCount"),
    (CREATE, '{"cpuCount": 5000}', 400, "cpuCount"),
    (CREATE, '{"envVars": {"A=B": "c"}}', 400, "envVars"),
    (CREATE, '{"envVars": {"A": "\\u0000"}}', 400, "NUL"),
    (CREATE, '{"metadata": {"a": "\\ud800"}}', 400, "metadata"),
    (CREATE, '{"metadata": {"\\ud800": "a"}}', 400, "metadata"),
    (CREATE, '{"metadata": {"a": 1}}', 400, "metadata"),
    (CREATE, '{"metadata": {"a": "%s"}}' % ("x" * (1 << 20)), 413, "limit"),
    (CREATE, '{"network": {"denyOut": ["0.0.0.0/99"]}}', 400, "0.0.0.0/99"),
    (CREATE, '{"gpu": 1}', 400, "gpu"),
    ("POST /sandboxes/{id}/fork", '{"count": 0}', 400, "count"),
    ("POST /sandboxes/{id}/fork", '{"count": 1000}', 400, "count"),
    ("POST /sandboxes/{id}/timeout", "{}", 400, "timeout"),
    ("POST /sandboxes/{id}/snapshots", '{"name": "a b"}', 400, "not a valid name"),
    ("POST /sandboxes/{id}/snapshots", '{"name": "base"}', 400, "another name"),
    ("POST /sandboxes/nope/pause", "{}", 404, "nope"),
    ("DELETE /templates/base", "", 400, "cannot be deleted"),
    ("GET /v2/sandboxes?limit=0", "", 400, "limit"),
    ("GET /v2/sandboxes?state=asleep", "", 400, "state"),
    ("GET /v2/sandboxes?nextToken=junk", "", 400, "nextToken"),
    ("GET /nothing/here", "", 501, "/nothing/here"),
]
REFUSED_BY_GUEST = [
    ("POST /process.Process/Start", b"\0\0\0\0\x09{}", 400, "length"),
    ("POST /process.Process/Start", b"\0\0\0\0\x02{}", 400, "process"),
    ("POST /process.Process/SendSignal", '{"process": {}, "signal": 9}', 400, "pid"),
    ("POST /filesystem.Filesystem/Stat", "{", 400, "not valid JSON"),
    ("POST /filesystem.Filesystem/Stat", '{"path": "a\\u0000"}', 400, "NUL"),
    ("POST /filesystem.Filesystem/Stat", '{"path": "%s"}' % ("a" * 5000), 400, "long"),
    ("POST /filesystem.Filesystem/Remove", "{}", 400, "path"),
    ("POST /filesystem.Filesystem/Nothing", "{}", 501, "Nothing"),
    ("POST /files", "text", 400, "no path"),
    ("POST /files?path=new%00x", "text", 400, "NUL"),
    ("GET /files?path=~other/x", "", 400, "~"),
]


def state_of(server):
    tables = ("sandboxes", "tags", "templates", "variants")
    eventually(server.full_pools)
    return [server.query(f"select * from {table}") for table in tables], server.helpers()


def test_the_control_plane_refuses_bad_requests(server, sandbox, subtests):
    before = state_of(server)
    for route, body, status, cause in REFUSED:
        with subtests.test(f"{route} {body[:50]!r}"):
            method, path = route.format(id=sandbox.sandbox_id).split()
            response = server.request(method, path, content=body)
            assert response.status_code == response.json()["code"] == status, response.text
            assert cause in response.json()["message"]
    assert state_of(server) == before


def test_a_sandboxs_port_refuses_bad_requests(server, sandbox, subtests):
    headers = server.guest_headers(sandbox)
    for route, body, status, cause in REFUSED_BY_GUEST:
        with subtests.test(f"{route} {body[:50]!r}"):
            response = server.request(*route.split(), headers, content=body)
            assert response.status_code == status, response.text
            assert response.json().keys() == {"code", "message"}
            assert cause in response.json()["message"]
    assert output(sandbox, "ls") == ""


def test_a_wrong_key_opens_nothing(fake):
    with pytest.raises(AuthenticationException, match="X-API-Key header is wrong"):
        fake.create(api_key="e2b_0bad")
    for headers in ({}, {"X-API-Key": "é".encode()}):
        assert fake.request("POST", "/v2/sandboxes", headers).json()["code"] == 401
    assert fake.sandbox_ids() == []


def test_a_token_opens_only_its_own_sandbox(fake, fake_sandbox):
    (child,) = fake_sandbox.fork(timeout=300)
    own = {"E2b-Sandbox-Id": child.sandbox_id}
    parents = fake.guest_headers(fake_sandbox) | own
    for headers in (own, parents, own | {"X-API-Key": fake.key}):
        response = fake.request("POST", "/files?path=f", headers, content="x")
        assert response.json()["code"] == 401
        assert "X-Access-Token" in response.json()["message"]
    assert not child.files.exists("f")


def test_a_token_alone_finds_its_sandbox(fake, fake_sandbox):
    token = {"X-Access-Token": fake.guest_headers(fake_sandbox)["X-Access-Token"]}
    assert fake.request("POST", "/files?path=f", token, content="x").is_success
    assert fake_sandbox.files.read("f") == "x"
    assert fake.request("GET", "/files?path=f", {"X-Access-Token": "0" * 64}).status_code == 502
    fake_sandbox.kill()
    assert fake.request("GET", "/health", token).status_code == 502


def test_a_snapshot_cannot_start_at_another_size(fake, fake_sandbox):
    body = {"templateID": fake_sandbox.create_snapshot().snapshot_id, "memoryMB": 2048}
    response = fake.request("POST", "/v2/sandboxes", json=body)
    assert (response.status_code, "another size" in response.text) == (400, True)


def test_a_paused_sandbox_says_so(fake_sandbox):
    assert (fake_sandbox.pause(), fake_sandbox.pause(), fake_sandbox.is_running()) == (
        True,
        False,
        False,
    )
    with pytest.raises(SandboxException, match="paused"):
        fake_sandbox.commands.run("true")


def test_a_template_cannot_be_published_and_the_error_says_what_to_do(fake):
    refusal = fake.request("PATCH", "/v2/templates/base", json={"public": True})
    assert (refusal.status_code, "aenv export" in refusal.text) == (400, True)
