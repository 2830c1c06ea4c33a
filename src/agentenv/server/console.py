"""Serves the web console, which is one page with no secret in it. Its source is in console/."""

import functools
import secrets
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse

PATH = "/console"

_POLICY = (
    "default-src 'none'",
    # Not 'self', since a signed URL serves a guest's files from this origin.
    "script-src 'nonce-{nonce}'",
    "style-src 'nonce-{nonce}'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>AgentENV</title>
<link rel="icon" href="data:,">
<style nonce="{nonce}">{style}</style>
<body>
<noscript>The console needs JavaScript. The command `aenv` shows the same things.</noscript>
<script type="module" nonce="{nonce}">{script}</script>
"""


@functools.cache
def _built(name: str) -> str:
    return files("agentenv").joinpath("bin", name).read_text(encoding="utf-8")


def is_asked_for(request: Request) -> bool:
    """Tell whether a request is for the console. Each of its views has an address under `PATH`."""
    return request.method in ("GET", "HEAD") and f"{request.scope['path']}/".startswith(f"{PATH}/")


def page() -> HTMLResponse:
    """Return the console, under a policy that lets only its own script and styles run."""
    nonce = secrets.token_urlsafe()
    html = _PAGE.format(nonce=nonce, style=_built("console.css"), script=_built("console.js"))
    policy = "; ".join(_POLICY).format(nonce=nonce)
    return HTMLResponse(html, headers={"content-security-policy": policy, **_HEADERS})
