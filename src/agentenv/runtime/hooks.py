"""Tells the operator's extension when sandboxes start and stop, as AgentENV does."""

import json
import logging
from typing import Any

import aiohttp

from agentenv.config import ExtensionSettings
from agentenv.errors import HookFailed, Unsupported
from agentenv.runtime.network.slot import WORKLOAD
from agentenv.runtime.records import Sandbox

log = logging.getLogger(__name__)


class Hooks:
    """The client of the operator's extension. Without `custom_extension.url`, it does nothing."""

    def __init__(self, settings: ExtensionSettings) -> None:
        self._settings = settings

    async def _call(self, name: str, sandbox: Sandbox, **fields: object) -> dict[str, Any]:
        if not self._settings.url:
            return {}
        url = f"{self._settings.url.rstrip('/')}/sandbox-hook/{name}"
        timeout = aiohttp.ClientTimeout(self._settings.timeout_ms / 1000)
        try:
            async with aiohttp.request(
                "POST", url, json={"sandboxId": sandbox.id, **fields}, timeout=timeout
            ) as response:
                text = await response.text(errors="replace")
            if not response.ok:
                raise ValueError(f"{response.status} {text[:300]!r}")
            return dict(json.loads(text or "{}") or {})
        except (aiohttp.ClientError, TimeoutError, ValueError, TypeError) as error:
            cause = str(error) or "it did not answer in time"
            raise HookFailed(f"the extension's {name} hook failed: {cause}") from None

    @property
    def is_enabled(self) -> bool:
        """Whether the operator has an extension."""
        return bool(self._settings.url)

    async def start(self, sandbox: Sandbox, vmm_pid: int, *, is_fresh: bool) -> None:
        """Tell the extension that a guest is about to run. It can refuse."""
        answer = await self._call(
            "start-fresh" if is_fresh else "start-resume",
            sandbox,
            sandboxInstanceId=_instance_id(sandbox),
            networkNamespacePath=f"/proc/{vmm_pid}/ns/net",
            hostInteractionIp=WORKLOAD.guest_address,
            customExtensionParams=sandbox.spec.options.extension,
        )
        if answer.get("extraBootArgs"):
            raise Unsupported("extraBootArgs from an extension's hook")

    async def stop(self, sandbox: Sandbox) -> None:
        """Tell the extension that a guest has gone. A failure is only logged."""
        try:
            await self._call("stop", sandbox, sandboxInstanceId=_instance_id(sandbox))
        except HookFailed as error:
            log.warning("sandbox %s: %s", sandbox.id, error)

    async def patch(self, sandbox: Sandbox, patch: dict[str, Any]) -> dict[str, Any]:
        """Ask the extension for a sandbox's parameters with `patch` applied."""
        if not self._settings.url:
            raise Unsupported("a patch without custom_extension.url")
        answer = await self._call("patch-params", sandbox, patch=patch)
        params = answer.get("customExtensionParams")
        if not isinstance(params, dict):
            raise HookFailed("the extension's patch-params hook gave no customExtensionParams")
        return params


def _instance_id(sandbox: Sandbox) -> str:
    return f"{sandbox.id}-{sandbox.resumed_at}"
