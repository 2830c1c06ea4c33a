import json
import logging
import signal

import pytest
from harness.guest import output
from harness.waiting import eventually
from prometheus_client.parser import text_string_to_metric_families

from agentenv import logs


def scrape(server):
    families = text_string_to_metric_families(server.request("GET", "/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(each.name, *each.labels.values()): each.value for each in samples}


def test_metrics_and_log_lines_follow_what_is_done(own_server):
    server = own_server(
        AENV_LOG_FORMAT="json", AENV_LOG_LEVEL="info", AENV_SNAPSHOT_CACHE_MAX_SIZE_GB=100
    )
    key = server.request("POST", "/api-keys", json={"name": "ann"}).json()["key"]
    paused, sandbox = server.create(), server.create(api_key=key)
    paused.pause()
    output(sandbox, "true")
    headers = server.guest_headers(sandbox) | {"X-Request-ID": "mine-1"}
    assert server.request("GET", "/files?path=/no", headers).headers["X-Request-ID"] == "mine-1"
    made_up = server.request("GET", "/health", {"X-Request-ID": "a b"}).headers["X-Request-ID"]
    assert made_up.isalnum()
    count = "aenv_operation_seconds_count"
    found = eventually(
        lambda: (count, "sandbox_start", "ok") in (found := scrape(server)) and found
    )
    assert [found[count, each, "ok"] for each in ("create", "pause", "queue")] == [2, 1, 2]
    assert found[count, "sandbox_download", "refused"] == 1
    assert [found["aenv_sandboxes", each] for each in ("awake", "hibernating", "paused")] == [
        1,
        0,
        1,
    ]
    assert 0 < found["aenv_memory_bytes", "private"] < found["aenv_memory_bytes", "nominal"]
    assert found["aenv_cache_bytes", "limit"] == 100 << 30
    assert (found["aenv_queue_length",], ("aenv_pool_size", "warm") in found) == (0, True)
    assert server.listed(f"/sandboxes/{sandbox.sandbox_id}/commands", "status") == ["exited"]
    sandbox.kill()
    assert scrape(server)["aenv_endings_total", "workload", "killed"] == 1

    text = server.log.read_text()
    lines = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    its = [line for line in lines if line.get("sandboxID") == sandbox.sandbox_id]
    by_operation = {line.get("operation"): line for line in its}
    assert (by_operation["create"]["key"], by_operation["create"]["status"]) == ("ann", 201)
    assert by_operation["sandbox_download"]["requestID"] == "mine-1"
    (end,) = [line for line in its if line.get("reason") == "killed"]
    assert (
        end["requestID"]
        == eventually(
            lambda: [json.loads(n) for n in server.log.read_text().splitlines() if '"kill"' in n]
        )[0]["requestID"]
    )
    assert not [each for each in (key, server.key, headers["X-Access-Token"]) if each in text]
    server.restart(signal.SIGKILL)
    assert server.request("GET", "/endings", {"X-API-Key": key}).json()[0]["reason"] == "killed"


@pytest.mark.parametrize("form", ["text", "json"])
def test_text_from_a_guest_cannot_drive_a_terminal_or_forge_a_line(form, monkeypatch, capsys):
    monkeypatch.setenv("AENV_LOG_FORMAT", form)
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure_logging()
    logging.getLogger("agentenv").warning("it said %s", "\x1b[2J\x9b\r\nERROR forged\u202e")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isascii()
    assert line.isprintable()
    assert "forged" in line
