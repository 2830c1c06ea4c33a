"""Every route asks for its key or token, and no secret is logged."""

import contextlib
import re
import secrets
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from e2b import BuildException, SandboxException, Template
from harness.fetch import ROOT
from harness.guest import output

from agentenv.server.envd import traffic


def test_every_route_of_the_control_plane_refuses_a_missing_or_wrong_key(server, sandbox):
    sources = "".join(path.read_text() for path in ROOT.glob("src/agentenv/**/*.py"))
    assert "include_in_schema" not in sources
    paths = server.request("GET", "/openapi.json", {}).json()["paths"]
    routes = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    assert len(routes) > 60
    volume = server.request("POST", "/volumes", json={"name": "guarded"}).json()
    real = {"sandbox_id": sandbox.sandbox_id, "volume_id": volume["volumeID"]}
    token = server.guest_headers(sandbox)["X-Access-Token"]
    wrong = ["X-API-Key", "Authorization"]
    for headers in ({}, dict.fromkeys(wrong, f"e2b_{'0' * 48}"), dict.fromkeys(wrong, token)):
        for method, path in routes:
            filled = re.sub(r"\{(\w+)[^}]*\}", lambda name: real.get(name[1], "base"), path)
            answer = server.request(method, f"{filled}?path=/f&token=1-x", headers, json={})
            assert answer.status_code == 401, (method, path, answer.text)
    assert sandbox.is_running()


def test_every_route_into_a_sandbox_refuses_a_missing_or_foreign_token(fake, fake_sandbox):
    foreign = fake.guest_headers(fake.create())["X-Access-Token"]
    assert len(traffic.ROUTES) > 15
    for headers in ({}, {"X-Access-Token": foreign}, {"X-API-Key": fake.key}):
        for method, path in traffic.ROUTES:
            answer = fake.port(fake_sandbox, 49983, method, f"{path}?path=/f", headers, json={})
            assert answer.status_code == 401, (method, path, answer.text)


@pytest.mark.parametrize("path", ["/sandboxes", "/v2/sandboxes"])
def test_a_sandbox_is_secure_unless_its_request_says_otherwise(fake, path):
    for body, status in (({}, 401), ({"secure": False}, 404)):
        made = fake.request("POST", path, json={"timeout": 900, **body}).json()
        headers = {"E2b-Sandbox-Id": made["sandboxID"]}
        assert fake.request("GET", "/files?path=/none", headers).status_code == status
    assert fake.info(fake.connect(fake.client("start", "base", "-d").strip()))["envdAccessToken"]


def test_the_interpreters_port_asks_for_the_token_wherever_code_runs(fake, fake_sandbox):
    token = {"X-Access-Token": fake.guest_headers(fake_sandbox)["X-Access-Token"]}
    for path in ("/execute", "/", "/contexts/%2e%2e/execute", "/contexts/a/b"):
        for headers in ({}, {"X-Access-Token": "0" * 64}):
            assert fake.port(fake_sandbox, 49999, "POST", path, headers).status_code == 401
    # The fake guest has no such port.
    assert fake.port(fake_sandbox, 49999, "POST", "/execute", token).status_code == 502
    assert fake.port(fake_sandbox, 49999, "POST", "/contexts").status_code == 502


def test_the_operator_can_close_ports_by_default(own_fake):
    server = own_fake(AENV_SANDBOX_ALLOW_PUBLIC_TRAFFIC="false")
    closed, opened = server.create(), server.create(network={"allow_public_traffic": True})
    assert [server.port(each, 80).status_code for each in (closed, opened)] == [403, 502]


def test_a_key_for_metrics_reads_only_those_and_an_ordinary_key_does_not(own_fake):
    server = own_fake()
    reader = server.client("key", "create", "prometheus", "--metrics").strip()
    ordinary = server.client("key", "create", "ann").strip()
    for headers, statuses in (
        ({}, [401, 401]),
        ({"X-API-Key": server.key}, [200, 200]),
        ({"X-API-Key": ordinary}, [403, 200]),
        ({"X-API-Key": reader}, [200, 403]),
        ({"Authorization": f"Bearer {reader}"}, [200, 401]),
    ):
        answers = [server.request("GET", path, headers) for path in ("/metrics", "/v2/sandboxes")]
        assert [answer.status_code for answer in answers] == statuses


def test_a_volumes_token_dies_with_its_key(own_fake):
    server = own_fake(AENV_API_KEY=f"e2b_{'1' * 40}")

    def status(volume):
        bearer = {"Authorization": f"Bearer {volume['token']}"}
        path = f"/volumecontent/{volume['volumeID']}/path?path=/"
        return server.request("GET", path, bearer).status_code

    def new_key():
        return {"X-API-Key": server.client("key", "create", "ann").strip()}

    hers = server.request("POST", "/volumes", new_key(), json={"name": "v"}).json()
    path = f"/volumes/{hers['volumeID']}"
    operators = server.request("GET", path).json()
    assert (status(hers), status(operators)) == (200, 200)
    server.client("key", "delete", "ann")
    assert (status(hers), status(operators)) == (401, 200)
    key = new_key()
    renewed = server.request("GET", path, key).json()
    server.variables["AENV_API_KEY"] = f"e2b_{'2' * 40}"
    server.restart()
    assert (status(hers), status(operators), status(renewed)) == (401, 401, 200)
    server.request("DELETE", path, key).raise_for_status()


def test_a_key_from_the_settings_is_never_printed(own_server):
    server = own_server(AENV_API_KEY=f"e2b_{secrets.token_hex(20)}")
    assert "export E2B_API_URL" in server.printed
    assert f"The console is at {server.url}/console" in server.log.read_text()
    assert server.key not in server.printed + server.log.read_text()


def test_no_secret_reaches_a_log(s3_node, faults, front, busybox, tmp_path):
    word = f"secret{secrets.token_hex(8)}"
    server = s3_node(
        AENV_LOG_LEVEL="debug",
        AENV_NETWORK_PROXY_URL=f"http://name:{word}@127.0.0.1:9",
        AENV_SANDBOX_ACCESS_TOKEN_HASH_SEED=word,
    )
    key = server.request("POST", "/api-keys", json={"name": "ann"}).json()["key"]
    volume = server.request("POST", "/volumes", json={"name": "v"}).json()
    bearer = {"Authorization": f"Bearer {volume['token']}"}
    server.request("GET", f"/volumecontent/{volume['volumeID']}/file?path=/none", bearer)
    sandbox = server.create(api_key=key, envs={"A": word}, network={"allow_public_traffic": False})
    assert output(sandbox, "echo $A $B >f; curl -s good.test; cat f", envs={"B": word}).count(word)
    signed = sandbox.download_url("f")
    assert httpx.get(signed).is_success
    tokens = server.guest_headers(sandbox)["X-Access-Token"], sandbox.traffic_access_token
    server.port(sandbox, 9, headers={"E2B-Traffic-Access-Token": tokens[1]})
    server.request("GET", "/v2/sandboxes", {"X-API-Key": word})
    server.request("POST", "/v2/sandboxes", json={"envVars": {"A": [word]}})
    faults.shares = {"500": 1}
    with contextlib.suppress(SandboxException):
        sandbox.create_snapshot()
    faults.heal()

    front.login, lines = ("trainer", "other"), []
    with pytest.raises(BuildException, match="refused the credentials") as refused:
        server.build(Template().from_image(f"{front.host}/busybox:1", "trainer", word), "private")
    (tmp_path / "f").write_text("copied")
    template = Template(file_context_path=tmp_path).from_template("base").set_envs({"A": word})
    with pytest.raises(BuildException):
        Template.build(
            template.copy("f", "/f").run_cmd("false"),
            "failing",
            on_build_logs=lambda entry: lines.append(entry.message),
            api_url=server.url,
            api_key=server.key,
        )

    own = server.request("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs").text
    helpers = "".join(path.read_text() for path in server.home.glob("run/**/log"))
    logged = f"{server.log.read_text()} {own} {helpers} {lines} {refused.value}"
    assert sandbox.sandbox_id in server.log.read_text()
    assert not re.search(r"token=\d", logged)
    bucket = faults.variables["AENV_BACKEND_OSS_ACCESS_KEY_SECRET"]
    signature = parse_qs(urlsplit(signed).query)["signature"][0][3:15]
    for secret in (word, server.key, key, volume["token"], *tokens, bucket, signature):
        assert secret not in logged
