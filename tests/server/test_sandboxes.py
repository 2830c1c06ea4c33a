"""The rest of the control plane: older routes, reports, disk-only pauses, retention and hooks."""

import http.server
import json
import threading

import pytest
from e2b import SandboxException
from harness.guest import output
from harness.waiting import eventually

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


def test_the_first_routes_still_work(server):
    made = server.request("POST", "/sandboxes", json={"templateID": "base", "timeout": 100}).json()
    path, routing = f"/sandboxes/{made['sandboxID']}", {"E2b-Sandbox-Id": made["sandboxID"]}
    assert server.request("GET", "/files?path=/etc/hostname", routing).status_code == 401
    routing["X-Access-Token"] = made["envdAccessToken"]
    assert server.request("GET", "/files?path=/etc/hostname", routing).text == "sandbox\n"
    assert server.listed("/sandboxes", "sandboxID") == [made["sandboxID"]]
    ends = []
    for duration in (10, 3600):
        server.request("POST", f"{path}/refreshes", json={"duration": duration}).raise_for_status()
        ends.append(server.request("GET", path).json()["endAt"])
    assert server.request("GET", path).json()["startedAt"] < ends[0] < ends[1]
    actions = ("resume", "pause", "resume", "pause", "connect", "connect")
    statuses = [server.request("POST", f"{path}/{each}").status_code for each in actions]
    assert statuses == [409, 204, 201, 204, 201, 200]


def test_metrics_follow_the_guest(server, sandbox):
    (first,) = sandbox.get_metrics()
    output(sandbox, "head -c 60M /dev/zero | tee /dev/shm/f >f; sync")
    last = eventually(lambda: sandbox.get_metrics()[1:])[-1]
    assert last.mem_used - first.mem_used > 50 << 20
    assert last.disk_used - first.disk_used >= 60 << 20
    assert (last.cpu_count, 0 < last.cpu_used_pct <= 100) == (2, True)
    latest = server.request("GET", f"/sandboxes/metrics?sandbox_ids={sandbox.sandbox_id},x").json()
    assert list(latest["sandboxes"]) == [sandbox.sandbox_id]
    # A gateway lists what each node last reported.
    eventually(lambda: server.request("GET", "/nodes").json()[0]["sandboxCount"])
    (node,) = server.request("GET", "/nodes").json()
    assert (node["sandboxCount"], node["metrics"]["allocatedCPU"]) == (1, 2)
    assert server.request("GET", f"/nodes/{node['id']}").json()["sandboxPausedCount"] == 0


def test_logs_have_the_lifecycle_and_the_console_and_outlast_the_sandbox(server, sandbox):
    output(sandbox, r"printf '\033[2Jfirst\n' >/dev/console; sleep 0.2", user="root")
    sandbox.pause()
    with pytest.raises(SandboxException, match="panicked"):
        sandbox.connect().commands.run("echo c >/proc/sysrq-trigger", user="root")
    path = f"/sandboxes/{sandbox.sandbox_id}/logs"
    eventually(lambda: not server.sandbox_ids())
    lines = [each["message"] for each in server.request("GET", path).json()["logEntries"]]
    assert (lines[0], set(lines[1:3]), lines[3]) == ("created", {"first", "paused"}, "resumed")
    assert any("Kernel panic" in line for line in lines)
    assert "sysrq triggered crash" in server.log.read_text()
    (last,) = server.request("GET", f"/v2{path}?direction=backward&limit=1").json()["logs"]
    assert last["message"] == "ended: its guest's kernel panicked"
    assert server.request("GET", "/sandboxes/unknown/logs").status_code == 404


def test_a_pause_or_snapshot_of_the_disk_alone_keeps_unsynced_files_and_boots_again(server):
    sandbox = server.create(lifecycle={"on_timeout": {"action": "pause", "keep_memory": False}})
    boot = output(sandbox, f"echo 1 >f; touch /dev/shm/f; {BOOT_ID}")
    taken = f"/sandboxes/{sandbox.sandbox_id}/snapshots"
    snapshot = server.request("POST", taken, json={"memory": False}).json()["snapshotID"]
    assert output(sandbox, f"echo 2 >>f; {BOOT_ID}") == boot
    assert server.durable(snapshot)["storedBytes"] < 1 << 20
    sandbox.set_timeout(0)
    path = f"/sandboxes/{sandbox.sandbox_id}"
    eventually(lambda: server.request("GET", path).json().get("pauseMode") == "filesystem")
    server.request("POST", f"/v2{path}/connect", json={"cpuCount": 1}).raise_for_status()
    for each, expected in ((sandbox, "1 2 1"), (server.create(snapshot), "1 2")):
        assert output(each, "echo $(cat f; nproc; ls /dev/shm)") == expected
        assert output(each, BOOT_ID) != boot
    assert server.request("POST", f"/v2{path}/connect", json={"cpuCount": 4}).status_code == 400


def test_a_paused_sandbox_is_deleted_after_its_retention(server, sandbox):
    path, kept = f"/sandboxes/{sandbox.sandbox_id}", server.create()
    server.request("PUT", f"{path}/paused-retention", json={"pausedRetentionSeconds": 2})
    assert server.request("GET", path).json()["expiresAt"] is None
    kept.pause(), sandbox.pause()
    eventually(lambda: server.sandbox_ids() == [kept.sandbox_id])
    assert "longer than its retention" in server.request("GET", path).json()["message"]


def test_the_openapi_document_has_the_routes_and_secrets_are_refused(fake):
    document = fake.request("GET", "/openapi.json", {}).json()
    assert {"/v2/sandboxes", "/v3/templates", "/volumes"} <= document["paths"].keys()
    assert "secrets are not supported" in fake.request("GET", "/secrets").json()["message"]
    for feature in ("mcp", "iam"):
        refusal = fake.request("POST", "/v2/sandboxes", json={feature: {"a": {}}}).json()
        assert refusal["message"] == f"{feature} is not supported by this server"


def test_an_extension_hears_of_starts_and_stops_and_can_refuse(own_server):
    heard = []

    class Extension(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            heard.append((self.path.removeprefix("/sandbox-hook/"), body))
            self.send_response(403 if body.get("customExtensionParams") == {"no": 1} else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"customExtensionParams": body.get("patch")}).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Extension) as extension:
        threading.Thread(target=extension.serve_forever, daemon=True).start()
        server = own_server(AENV_CUSTOM_EXTENSION_URL=f"http://127.0.0.1:{extension.server_port}")
        made = server.request("POST", "/v2/sandboxes", json={"customExtensionParams": {"a": 1}})
        sandbox = server.connect(made.json()["sandboxID"])
        path = f"/sandboxes/{sandbox.sandbox_id}/custom-extension-params"
        server.request("PATCH", path, json={"b": 2})
        assert server.request("GET", path).json() == {"b": 2}
        sandbox.pause(), sandbox.connect(), sandbox.kill()
        refusal = server.request("POST", "/v2/sandboxes", json={"customExtensionParams": {"no": 1}})
        extension.shutdown()
    names = [name for name, _ in heard[:5]]
    assert names == ["start-resume", "patch-params", "stop", "start-resume", "stop"]
    assert [heard[at][1]["customExtensionParams"] for at in (0, 3)] == [{"a": 1}, {"b": 2}]
    instances = [heard[at][1]["sandboxInstanceId"] for at in (0, 2, 3, 4)]
    assert instances[0] == instances[1] != instances[2] == instances[3]
    assert "start-resume hook failed: 403" in refusal.json()["message"]
    assert server.sandbox_ids() == []
