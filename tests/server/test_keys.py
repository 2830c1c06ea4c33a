import copy
import re

import pytest
from e2b import NotFoundException, RateLimitException, Template
from harness.guest import output, script

from agentenv import sdk


def as_key(server, name, **quotas):
    """The same server, as another key sees it."""
    made = server.request("POST", "/api-keys", json={"name": name, "quotas": quotas})
    assert made.status_code == 201, made.text
    view = copy.copy(server)
    view.key = made.json()["key"]
    view.options = server.options | {"api_key": view.key}
    return view


@pytest.fixture
def keys(server):
    yield lambda name, **quotas: as_key(server, name, **quotas)
    for name in server.listed("/api-keys", "name"):
        server.request("DELETE", f"/api-keys/{name}").raise_for_status()


def routes(server):
    paths = server.request("GET", "/openapi.json").json()["paths"]
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


def test_a_key_sees_only_its_own_and_names_do_not_collide(server, keys):
    ann, bob = keys("ann"), keys("bob")
    hers, his = (each.create(headers={"Idempotency-Key": "same"}) for each in (ann, bob))
    for each, text in ((hers, "ann"), (his, "bob")):
        output(each, f"echo {text} >f")
        each.create_snapshot(name="work")
    for each in (ann, bob):
        each.request("POST", "/volumes", json={"name": "data"}).raise_for_status()
    assert output(ann.create("work"), "cat f") == "ann"
    sdk.rewind(his, "work")
    assert output(his, "cat f") == "bob"
    assert (len(ann.sandbox_ids()), bob.sandbox_ids()) == (2, [his.sandbox_id])
    assert sorted(server.listed("/v2/sandboxes", "key")) == ["ann", "ann", "bob"]
    assert (bob.listed("/snapshots", "names"), server.snapshot_ids()) == ([["work:default"]], [])
    assert bob.listed("/snapshot-tree", "sandboxID") == [his.sandbox_id]
    assert bob.request("GET", f"/sandboxes/metrics?sandbox_ids={hers.sandbox_id}").json() == {
        "sandboxes": {}
    }

    def check_is_hidden():
        for method, path in routes(server):
            if "{sandbox_id}" not in path:
                continue
            answer = bob.request(method, path.format(sandbox_id=hers.sandbox_id, name="a"), json={})
            # These two are for gateways and other nodes.
            if path.endswith("/steps"):
                assert answer.json() == []
            elif "/replaced/" in path:
                assert answer.status_code == 403
            else:
                assert (answer.status_code, path) == (404, path)
                assert "knows no such sandbox" in answer.text
        assert bob.request("GET", f"/snapshot-tree?of={hers.sandbox_id}").status_code == 404

    for step in (lambda: None, hers.pause, hers.kill):
        step()
        check_is_hidden()
    # Other tests have had keys of these names, and endings outlast a key.
    endings = f"/endings?idPrefix={hers.sandbox_id}"
    assert (bob.listed(endings, "reason"), ann.listed(endings, "reason")) == ([], ["killed"])

    secret = ann.request("GET", "/templates/aliases/work").json()["templateID"]
    (volume,) = ann.listed("/volumes", "volumeID")
    for method, path in (
        *((each, f"/templates/{secret}") for each in ("GET", "DELETE")),
        *((each, f"/volumes/{volume}") for each in ("GET", "DELETE")),
        ("GET", f"/snapshots/{secret}"),
        ("GET", f"/snapshot-diff?from={secret}&to=work"),
    ):
        assert (bob.request(method, path).status_code, path) == (404, path)
    for attempt in (lambda: bob.create(secret), lambda: sdk.rewind(his, secret)):
        with pytest.raises(Exception, match="not found"):
            attempt()
    with pytest.raises(NotFoundException):
        sdk.prune(his, secret)
    taken = bob.request("POST", f"/sandboxes/{his.sandbox_id}/snapshots", json={"name": secret})
    assert taken.status_code == 400
    for method, path in routes(server):
        if re.match("/(nodes|cache|repository|api-keys)", path):
            assert (bob.request(method, path, json={}).status_code, path) == (403, path)

    # A key of the same name takes over what a deleted one had.
    server.request("DELETE", "/api-keys/ann").raise_for_status()
    assert ann.request("GET", "/snapshots").status_code == 401
    again = keys("ann")
    assert again.listed("/snapshots", "names") == [["work:default"]]
    assert again.key not in str(server.query("select * from api_keys"))
    for each in (again, bob):
        each.request("DELETE", f"/volumes/{each.listed('/volumes', 'volumeID')[0]}")


def test_a_key_builds_with_its_own_files_and_no_guest_is_shown_it(server, keys, tmp_path):
    ann, bob = keys("ann", templates=1), keys("bob")
    (tmp_path / "f").write_text("hers")
    template = Template(file_context_path=tmp_path).from_template("base").copy("f", "/f")
    ann.build(template, "task")
    assert (sorted(ann.template_names()), bob.template_names()) == (["base", "task"], ["base"])
    assert ann.request("POST", "/v3/templates", json={"name": "more"}).status_code == 429
    (step,) = re.findall(r'"filesHash": ?"(\w+)"', Template.to_json(template))
    assert bob.request("POST", "/v3/templates", json={"name": "task"}).status_code == 202
    asked = [each.request("GET", f"/templates/task/files/{step}").json() for each in (ann, bob)]
    assert [each["present"] for each in asked] == [True, False]
    forged = asked[1]["url"].replace("owner=bob", "owner=ann").removeprefix(server.url)
    assert server.request("PUT", forged, {}, content=b"").status_code == 401

    sandbox = ann.create("task")
    echo = """
        import socket
        server = socket.create_server(("", 8000)); print(open("/f").read())
        client = server.accept()[0]
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + client.recv(9999))
    """
    assert "hers" in next(iter(sandbox.commands.run(script(echo), background=True)))[0]
    seen = ann.port(sandbox, 8000, headers={"X-API-Key": ann.key, "X-Other": "passes"}).text
    assert ("passes" in seen, ann.key in seen) == (True, False)


def test_quotas_hold_under_a_race_and_refuse_by_name(own_fake):
    fake = own_fake()
    ann = as_key(fake, "ann", runningSandboxes=3, sandboxes=4, snapshots=1)
    parent = ann.create(retries=0)
    forks = parent.fork(count=4, timeout=900)
    refused = [each for each in forks if isinstance(each, Exception)]
    assert len(refused) == 2
    assert all("quota of 3 runningSandboxes" in str(each) for each in refused)
    snapshot = parent.create_snapshot(name="only")
    sdk.rewind(parent, snapshot)
    with pytest.raises(RateLimitException, match="quota of 1 snapshots"):
        parent.create_snapshot(name="only")
    assert output(parent, "echo alive") == "alive"
    parent.pause()
    last = ann.create()
    with pytest.raises(RateLimitException, match="runningSandboxes"):
        parent.connect()
    last.pause()
    # Harbor waits and tries again when it reads these words of E2B's.
    with pytest.raises(RateLimitException, match=r"concurrent E2B.*quota of 4 sandboxes"):
        ann.create(retries=0)
    (listed,) = fake.request("GET", "/api-keys").json()
    assert list(listed["usage"].values())[:6] == [2, 4, 4, 2048, 1, 0]
    fake.request("PUT", "/api-keys/ann/quotas", json={"memoryMB": 2500}).raise_for_status()
    with pytest.raises(RateLimitException, match="2048 of its quota of 2500 memoryMB"):
        parent.connect()
    assert fake.request("PUT", "/api-keys/ann/quotas", json={"cpus": 1}).status_code == 400
