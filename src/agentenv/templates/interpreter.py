"""The server that E2B's code interpreter SDKs talk to, with a Jupyter kernel for each context.

It runs in the guests of the `code-interpreter-v1` template, and never on the host.
"""

import asyncio
import base64
import contextlib
import json
import os
import re
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from tornado import web
from tornado.iostream import StreamClosedError

PORT = 49999

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
}
_ALIASES = {"js": "javascript", "ts": "typescript", "python3": "python", "sh": "bash"}
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# It names the class without importing pandas, which need not be there.
_SHOW_TABLES = """
def _show_tables(formatters=get_ipython().display_formatter):
    import json
    from IPython.core.formatters import BaseFormatter

    tables = BaseFormatter(parent=formatters, format_type="e2b/data", print_method="_repr_e2b_")
    tables._return_type = dict
    for module in ("pandas", "pandas.core.frame"):
        tables.for_type_by_name(module, "DataFrame", lambda frame: {
            str(name): json.loads(column.to_json(orient="values", date_format="iso"))
            for name, column in frame.items()
        })
    formatters.formatters["e2b/data"] = tables
_show_tables()
del _show_tables
"""
_SET_VARIABLES = """
(lambda environ: [
    environ.pop(name, None) if value is None else environ.update({{name: value}})
    for name, value in {!r}.items()
])(__import__("os").environ)
"""

Emit = Callable[[dict[str, Any]], Awaitable[None]]


def _kernel_for(language: str) -> str:
    specs = KernelSpecManager().get_all_specs()
    for name, each in specs.items():
        if language in (name, each["spec"]["language"].lower()):
            return str(name)
    if language == "bash":
        return "python3"
    raise web.HTTPError(400, "%s", f"this template has no Jupyter kernel for {language[:50]!r}")


def _event(kind: str, content: dict[str, Any]) -> dict[str, Any] | None:
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if kind == "error":
        traceback = _COLOURS.sub("", "\n".join(content["traceback"]))
        error = {"name": content["ename"], "value": content["evalue"], "traceback": traceback}
        return {"type": "error", **error}
    if kind not in ("execute_result", "display_data"):
        return None
    data = content["data"]
    known = {_FORMATS[form]: value for form, value in data.items() if form in _FORMATS}
    # As E2B shows a string: without the quotes of its representation.
    if re.fullmatch(r"'.*'|\".*\"", known.get("text", ""), re.DOTALL):
        known["text"] = known["text"][1:-1]
    extra = {form: value for form, value in data.items() if form not in _FORMATS}
    return {"type": "result", "is_main_result": kind == "execute_result", "extra": extra, **known}


class Context:
    """A Jupyter kernel with its variables, which runs one cell at a time."""

    def __init__(self, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self.lock = asyncio.Lock()
        self._kernel_name = _kernel_for(language)
        # The sandbox's variables, as its kernel last got them.
        self._given: dict[str, str] = {}
        self._kernel: Any = None
        self._client: Any = None

    def describe(self) -> dict[str, str]:
        """Return the context as the SDKs expect it."""
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def start(self, variables: dict[str, str]) -> None:
        """Start a kernel with the sandbox's variables, in place of any that is running."""
        await self.stop()
        # Unix sockets, so that the guest's firewall and ports are the workload's alone.
        place = f"/dev/shm/kernel-{uuid.uuid4()}"
        self._kernel = AsyncKernelManager(kernel_name=self._kernel_name, transport="ipc", ip=place)
        await self._kernel.start_kernel(cwd=self.cwd, env={**os.environ, **variables})
        self._client, self._given = self._kernel.client(), variables
        self._client.start_channels(hb=False)
        # Past its default limit, ZeroMQ would drop output without a word.
        self._client.iopub_channel.socket.rcvhwm = 0
        await self._client.wait_for_ready(timeout=300)
        await self._prepare(_SHOW_TABLES)

    async def stop(self) -> None:
        """Kill the kernel, if there is one."""
        if self._kernel:
            kernel, self._kernel = self._kernel, None
            self._client.stop_channels()
            await kernel.shutdown_kernel(now=True)

    async def interrupt(self) -> None:
        """Interrupt the cell that is running."""
        if self._kernel:
            await self._kernel.interrupt_kernel()

    async def _prepare(self, code: str) -> None:
        if self._kernel_name == "python3":
            await self._run(code, None)

    async def _run(self, code: str, emit: Emit | None) -> None:
        client, kernel = self._client, self._kernel
        request = client.execute(code, silent=not emit, allow_stdin=False, stop_on_error=False)
        while self._kernel is kernel:
            if not await client.iopub_channel.socket.poll(1000):
                if await kernel.is_alive():
                    continue
                break
            message = await client.get_iopub_msg()
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                while await client.shell_channel.msg_ready():
                    await client.get_shell_msg()
                return
            event = _event(message["msg_type"], message["content"])
            if emit and event:
                await emit(event)
        raise ChildProcessError("the kernel has ended, and its variables with it")

    async def execute(
        self, code: str, sandbox: dict[str, str], own: dict[str, str], emit: Emit
    ) -> None:
        """Run a cell with the sandbox's variables and its `own`, and emit each event."""
        if own and self._kernel_name != "python3":
            raise web.HTTPError(400, "%s", f"env_vars are not supported for {self.language}")
        if not self._kernel:
            await self.start(sandbox)
        changed = {name: value for name, value in sandbox.items() if self._given.get(name) != value}
        self._given = sandbox
        try:
            if changed or own:
                await self._prepare(_SET_VARIABLES.format(changed | own))
            is_script = (self.language, self._kernel_name) == ("bash", "python3")
            await self._run(f"%%bash\n{code}" if is_script else code, emit)
            if own:
                usual = {**os.environ, **sandbox}
                await self._prepare(_SET_VARIABLES.format({name: usual.get(name) for name in own}))
        except ChildProcessError as error:
            await self.stop()
            await emit(
                {"type": "error", "name": "DeadKernel", "value": str(error), "traceback": ""}
            )


class Handler(web.RequestHandler):  # type: ignore[misc]
    """The handler of all routes."""

    def initialize(self, contexts: dict[str, Context], defaults: dict[str, Context]) -> None:
        """Take all contexts by ID, and the default context of each language."""
        self._contexts, self._defaults = contexts, defaults
        self._running: Context | None = None
        self._has_left = False
        self._interruption: asyncio.Task[None] | None = None

    def write_error(self, status_code: int, **details: Any) -> None:
        """Answer with the error's plain text."""
        self.finish(str(details["exc_info"][1]))

    def on_connection_close(self) -> None:
        """Interrupt the cell, so that a client that gives up leaves no context busy."""
        self._has_left = True
        if self._running:
            self._interruption = asyncio.create_task(self._running.interrupt())

    def _context(self, context_id: str) -> Context:
        if context_id not in self._contexts:
            raise web.HTTPError(404, "%s", f"context {context_id[:50]!r} not found")
        return self._contexts[context_id]

    async def _emit(self, event: dict[str, Any]) -> None:
        with contextlib.suppress(StreamClosedError):
            self.write(json.dumps(event) + "\n")
            await self.flush()

    def get(self, _: str) -> None:
        """List the contexts."""
        self.finish(json.dumps([context.describe() for context in self._contexts.values()]))

    async def delete(self, path: str) -> None:
        """Remove a context."""
        context = self._contexts.pop(self._context(path.removeprefix("contexts/")).id)
        if self._defaults.get(context.language) is context:
            del self._defaults[context.language]
        await context.stop()

    async def post(self, path: str) -> None:
        """Create a context, restart one, or run a cell."""
        header = self.request.headers.get("X-Agentenv-Environment", "e30=")
        sandbox = json.loads(base64.b64decode(header))
        body = json.loads(self.request.body or "{}")
        language = (body.get("language") or "python").lower()
        language = _ALIASES.get(language, language)
        cwd = body.get("cwd") or os.getcwd()
        if path == "contexts":
            if not await asyncio.to_thread(os.path.isdir, cwd):
                raise web.HTTPError(400, "%s", f"cwd {cwd[:200]!r} does not exist")
            context = Context(language, cwd)
            await context.start(sandbox)
            self._contexts[context.id] = context
            self.write(context.describe())
            return
        if path != "execute":
            context = self._context(path.removeprefix("contexts/").removesuffix("/restart"))
            await context.stop()
            async with context.lock:
                await context.start(sandbox)
            return
        if not body.get("context_id") and language not in self._defaults:
            context = self._defaults[language] = Context(language, cwd)
            self._contexts[context.id] = context
        context = self._context(body.get("context_id") or self._defaults[language].id)
        async with context.lock:
            if not self._has_left:
                self._running = context
                await context.execute(body["code"], sandbox, body.get("env_vars") or {}, self._emit)
                self._running = None


async def main() -> None:
    """Start the default Python context, and serve for ever."""
    first = Context("python", os.getcwd())
    await first.start({})
    state = {"contexts": {first.id: first}, "defaults": {"python": first}}
    routes = [(r"/(execute|contexts(?:/[^/]+(?:/restart)?)?)", Handler, state)]
    web.Application(routes).listen(PORT, max_header_size=4 << 20)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
