"""A server of the benchmark's own, driven over HTTP."""

import asyncio
import base64
import contextlib
import json
import os
import re
import secrets
import shlex
import socket
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import aiohttp

from agentenv.config import Settings, setting_names
from agentenv.config.loading import variable_for
from agentenv.errors import HostError
from agentenv.runtime.capacity.rehearsal import IN_DEMAND_AFTER_CREATES
from agentenv.server.envd.call import envelope
from agentenv_bench import task
from agentenv_bench.scenarios import QUIET_SECONDS

_LIFETIME = {"timeout": 24 * 3600}
_ANSWER_SECONDS = 3600
_REST_PER_POLL = 5
_GUEST_SECTIONS = (
    *("machine", "vmm", "firecracker", "qemu", "blockd", "kernel", "debian", "envd", "network"),
    *("pool", "admission", "sandbox", "transcript", "snapshot", "template"),
)


def _toml_lines(name: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _toml_lines(f"{name}.{key}", inner)
    else:
        yield f"{name} = {json.dumps(value, ensure_ascii=False)}\n"


def own_variables(settings: Settings, root: Path) -> dict[str, str]:
    """Return the environment of a server that runs guests as `settings` say, and shares nothing.

    It keeps all that it has under `root`, and knows of no bucket, cluster, peer or extension.
    """
    given = settings.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    given.get("snapshot", {}).pop("repository_backend", None)
    lines = [line for name in _GUEST_SECTIONS for line in _toml_lines(name, given.get(name, {}))]
    config = root / "config.toml"
    config.write_text("".join(lines), encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return {
        # An empty variable is an unset one.
        **dict.fromkeys([*map(variable_for, setting_names()), "AENV_SNAPSHOT_STORE"], ""),
        "AENV_CONFIG_PATH": str(config),
        "AENV_HOME_PATH": str(root / "home"),
        "AENV_RUNTIME_PATH": str(root / "run"),
        "AENV_DEPS_PATH": str(settings.deps_path),
        "API_ADDR": address,
    }


class Server:
    """A running `aenv serve`, as a `Subject`."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        exports: Mapping[str, str],
        pid: int,
        runtime_path: Path,
    ) -> None:
        self.session = session
        self.pid = pid
        self.runtime_path = runtime_path
        self.template = "base"
        # The variables that point a client at it.
        self.exports = exports

    @classmethod
    @contextlib.asynccontextmanager
    async def start(cls, variables: Mapping[str, str], log: Path) -> AsyncIterator[Self]:
        """Run a server for the length of the block."""
        key = f"e2b_{secrets.token_hex(24)}"
        with await asyncio.to_thread(log.open, "wb") as errors:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "agentenv", "serve"),
                env={**os.environ, **variables, "AENV_API_KEY": key},
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
            )
        try:
            assert process.stdout
            exports = {"E2B_API_KEY": key}
            # The last line says that the key is the one in the settings.
            while b"E2B_API_KEY" not in (line := await process.stdout.readline()):
                if not line:
                    said = await asyncio.to_thread(log.read_text)
                    raise HostError(f"the server did not start: {said}")
                name, _, value = shlex.split(line.decode())[1].partition("=")
                exports[name] = value
            async with aiohttp.ClientSession(
                f"http://{variables['API_ADDR']}",
                headers={"X-API-Key": exports["E2B_API_KEY"]},
                timeout=aiohttp.ClientTimeout(_ANSWER_SECONDS),
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_ANSWER_SECONDS),
            ) as session:
                yield cls(session, exports, process.pid, Path(variables["AENV_RUNTIME_PATH"]))
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

    async def call(self, method: str, path: str, body: object = None) -> Any:
        """Make a request, and return its JSON."""
        async with self.session.request(method, path, json=body) as response:
            text = await response.text()
        if not response.ok:
            raise HostError(f"{method} {path} failed: {text}")
        return json.loads(text or "null")

    async def platform_failures(self) -> list[str]:
        """Return the metrics that count failed requests, or endings that were its fault."""
        async with self.session.get("/metrics") as response:
            lines = (await response.text()).splitlines()
        failed = r'aenv_\w+_(count|total)\{.*(outcome="failed"|fault="platform").*\} [^0]'
        return [line for line in lines if re.match(failed, line)]

    async def build_task(self) -> None:
        """Build the template that has the task, and start sandboxes from that from now on."""
        build = await self.call("POST", "/v3/templates", {"name": "task"})
        path = f"/templates/{build['templateID']}/builds/{build['buildID']}"
        steps = [{"type": "RUN", "args": [task.SET_UP, "user"]}]
        await self.call("POST", f"/v2{path}", {"fromTemplate": "base", "steps": steps})
        while (state := await self.call("GET", f"{path}/status"))["status"] != "ready":
            if state["status"] == "error":
                raise HostError(f"the task's template was not built: {state['reason']}")
            await asyncio.sleep(QUIET_SECONDS)
        self.template = "task"

    async def create(self, template: str | None = None) -> "ServerGuest":
        """Start a sandbox."""
        body = {"templateID": template or self.template, **_LIFETIME}
        return ServerGuest(self, await self.call("POST", "/v2/sandboxes", body))

    async def settle(self) -> None:
        """Wait until the pools are full."""
        while True:
            began = time.monotonic()
            (node,) = await self.call("GET", "/nodes")
            if not node["pools"]["missing"]:
                break
            # On a very slow host, asking often would take the CPU that fills the pools.
            await asyncio.sleep(max(QUIET_SECONDS, _REST_PER_POLL * (time.monotonic() - began)))
        await asyncio.sleep(QUIET_SECONDS)

    async def empty_pools(self) -> None:
        """Drop the pools and caches."""
        await self.call("DELETE", "/cache")
        await self.settle()

    async def prime(self) -> None:
        """Use the template until the server has learnt of it, as it soon does in training."""
        for _ in range(IN_DEMAND_AFTER_CREATES + 1):
            guest = await self.create()
            await guest.run(task.COMMAND)
            await guest.kill()
            await self.settle()


class ServerGuest:
    """A sandbox, as a `Guest`."""

    def __init__(self, server: Server, access: Mapping[str, str]) -> None:
        self._server = server
        self.path = f"/sandboxes/{access['sandboxID']}"
        self._headers = {
            "E2b-Sandbox-Id": access["sandboxID"],
            "X-Access-Token": access["envdAccessToken"],
            "Content-Type": "application/connect+json",
        }
        self.snapshots: list[str] = []
        self._latest = self.path

    async def run(self, command: str) -> str:
        """Run a command through envd's API."""
        start = {"process": {"cmd": "/bin/bash", "args": ["-l", "-c", command]}, "stdin": False}
        output = b""
        async with self._server.session.post(
            "/process.Process/Start", data=envelope(start), headers=self._headers
        ) as response:
            if not response.ok:
                raise HostError(f"a command did not start: {await response.text()}")
            body = await response.read()
        while body:
            end = 5 + int.from_bytes(body[1:5])
            message = json.loads(body[5:end])
            body = body[end:]
            event = message.get("event", {})
            output += b"".join(map(base64.b64decode, event.get("data", {}).values()))
            if error := message.get("error") or event.get("end", {}).get("error"):
                raise HostError(f"a command failed: {error}: {output!r}")
        return output.decode()

    async def _file(self, method: str, path: str, content: bytes | None = None) -> str:
        headers = self._headers | {"Content-Type": "application/octet-stream"}
        async with self._server.session.request(
            method, "/files", params={"path": path}, data=content, headers=headers
        ) as response:
            text = await response.text()
        if not response.ok:
            raise HostError(f"{method} of {path} failed: {text}")
        return text

    async def read(self, path: str) -> str:
        """Download a text file."""
        return await self._file("GET", path)

    async def write(self, path: str, text: str) -> None:
        """Upload a text file."""
        await self._file("POST", path, text.encode())

    async def pause(self) -> None:
        """Pause the sandbox."""
        await self._server.call("POST", f"{self.path}/pause?wait=usable")
        self._latest = self.path

    async def resume(self) -> None:
        """Resume the sandbox."""
        await self._server.call("POST", f"/v2{self.path}/connect", _LIFETIME)

    async def snapshot(self) -> None:
        """Take a snapshot."""
        taken = await self._server.call("POST", f"{self.path}/snapshots?wait=usable")
        self.snapshots.append(taken["snapshotID"])
        self._latest = f"/snapshots/{taken['snapshotID']}"

    async def rewind(self) -> None:
        """Rewind to the latest snapshot."""
        await self._server.call("POST", f"{self.path}/rewind", {"snapshotID": self.snapshots[-1]})

    async def create_from_snapshot(self) -> "ServerGuest":
        """Start another sandbox from the latest snapshot."""
        return await self._server.create(self.snapshots[-1])

    async def hibernate(self) -> None:
        """Have the sandbox hibernate once, as soon as it is idle."""
        path = f"{self.path}/hibernation"
        await self._server.call("PUT", path, {"hibernateAfterSeconds": QUIET_SECONDS})
        while not (await self._server.call("GET", self.path))["hibernatedAt"]:
            await asyncio.sleep(QUIET_SECONDS)
        await self._server.call("PUT", path, {"hibernateAfterSeconds": None})

    async def make_durable(self) -> None:
        """Wait for the latest pause or snapshot to be written back."""
        await self._server.call("GET", f"{self._latest}?wait=durable")

    async def snapshot_bytes(self) -> int:
        """Return how much more the latest snapshot stores than the one before."""
        sizes = [0]
        for snapshot in self.snapshots[-2:]:
            status = await self._server.call("GET", f"/snapshots/{snapshot}?wait=durable")
            sizes.append(status["storedBytes"])
        return sizes[-1] - sizes[-2]

    async def fork(self, count: int) -> list[Self]:
        """Fork the sandbox, and raise if any child fails."""
        body = {"count": count, **_LIFETIME}
        results = await self._server.call("POST", f"{self.path}/fork", body)
        if errors := [result["error"] for result in results if "error" in result]:
            raise HostError(f"a fork failed: {errors[0]}")
        return [type(self)(self._server, result["sandbox"]) for result in results]

    async def kill(self) -> None:
        """Kill the sandbox, and delete its snapshots."""
        await self._server.call("DELETE", self.path)
        for snapshot in self.snapshots:
            await self._server.call("DELETE", f"/templates/{snapshot}")
