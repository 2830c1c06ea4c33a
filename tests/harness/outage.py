"""The two halves of the test of a power cut, as they run in the lab. Each prints lines of JSON."""

import itertools
import json
import os
import sys

from e2b import SandboxException

from harness.guest import Keeper, fork, output
from harness.server import Server

# A stride that came again would undo its change.
STRIDES = itertools.count(4099)
PATIENT = {"request_timeout": 1800}
READ = "echo 0 >/tmp/ask; cat /tmp/answer; dd if=f iflag=direct bs=1M status=none | md5sum"


def start():
    frugal = {"POOL_HIGH_WATERMARK": 0, "POOL_LOW_WATERMARK": 0}
    frugal |= {"MACHINE_VCPU_COUNT": 1, "MACHINE_MEM_SIZE_MIB": 256, "ENVD_INIT_TIMEOUT_SECS": 600}
    server = Server(
        "/lab/home", **{f"AENV_{name}": value for name, value in frugal.items()}
    ).start()
    server.options |= PATIENT
    return server


def change(sandbox):
    Keeper.checksum(sandbox, after_changing_every=next(STRIDES))
    return output(sandbox, f"head -c 1M /dev/urandom >>f; {READ}")


def before():
    def report(kind, name, content, durable):
        print(json.dumps({"kind": kind, "name": name, "content": content, "durable": durable}))

    server = start()
    sandbox = server.create(timeout=7200)
    Keeper.start(sandbox, 8)
    for name in ("first", "second"):
        content = change(sandbox)
        sandbox.create_snapshot(name=name)
        report("snapshot", name, content, True)
    (paused,) = fork(sandbox)
    held, content = change(paused), change(sandbox)
    paused.pause()
    report("paused", paused.sandbox_id, held, True)
    hurried = f"/sandboxes/{sandbox.sandbox_id}/snapshots?wait=usable"
    server.request("POST", hurried, json={"name": "last"}).raise_for_status()
    report("snapshot", "last", content, False)
    report("running", sandbox.sandbox_id, None, False)
    # With its command, the lab ends at once.
    os._exit(0)


def after(reports):
    server = start()
    for each in reports:
        try:
            begin = server.create if each["kind"] == "snapshot" else server.connect
            print(json.dumps(output(sandbox := begin(each["name"]), READ)))
            sandbox.kill()
        except SandboxException as error:
            # The SDK puts its own words on a 404 from `connect`.
            ending = server.request("GET", f"/sandboxes/{each['name']}/ending").json()
            print(json.dumps(f"{error}: {ending['message']}, fault: {ending.get('fault')}"))
    assert (verified := server.aenv("verify")).returncode == 0, verified.stdout


if __name__ == "__main__":
    after(json.loads(sys.argv[1])) if sys.argv[1:] else before()
