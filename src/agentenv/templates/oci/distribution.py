"""HTTP to one repository of one registry: credentials, authentication, redirects and retries."""

import asyncio
import base64
import contextlib
import json
import os
import random
import re
import subprocess
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from agentenv.errors import ConfigError, ImageError, ImageNotFound, RegistryUnreachable
from agentenv.templates.oci.references import DOCKER_HUB, canonical_host

# As a user name, it says that the secret is an OAuth refresh token.
_TOKEN = "<token>"

_HELPER_SECONDS = 60
T = TypeVar("T")
Consumer = Callable[[aiohttp.ClientResponse], Awaitable[T]]

_ATTEMPTS = 5
_FIRST_DELAY_SECONDS = 0.25
_MAX_DELAY_SECONDS = 60
_MAX_REDIRECTS = 10
_MAX_RESPONSE_BYTES = 1 << 20


@dataclass(frozen=True)
class Login:
    """Credentials for a registry."""

    username: str
    secret: str = field(repr=False)

    @property
    def header(self) -> str:
        """The value of an Authorization header."""
        return "Basic " + base64.b64encode(f"{self.username}:{self.secret}".encode()).decode()


async def login_from_helper(name: str, registry: str, variables: Mapping[str, str]) -> Login | None:
    """Ask the program `docker-credential-NAME` for a registry's credentials."""
    program = f"docker-credential-{name}"
    address = "https://index.docker.io/v1/" if registry == DOCKER_HUB else registry
    try:
        if not re.fullmatch(r"[\w.-]+", name):
            raise ValueError("that is no program's name")
        done = await asyncio.to_thread(
            subprocess.run,
            [program, "get"],
            input=address.encode(),
            capture_output=True,
            timeout=_HELPER_SECONDS,
            env={**os.environ, **variables},
        )
        if done.returncode and b"credentials not found" in done.stdout:
            return None
        if done.returncode:
            raise ValueError(repr((done.stdout + done.stderr)[-300:].decode(errors="replace")))
        answer = json.loads(done.stdout)
        return Login(answer["Username"], answer["Secret"]) if answer["Secret"] else None
    except (OSError, subprocess.TimeoutExpired, ValueError, KeyError, TypeError) as error:
        raise ImageError(f"the server's credential helper {program} failed: {error}") from None


def _host_of(key: str) -> str:
    return canonical_host(urlsplit(key if "//" in key else f"//{key}").netloc)


async def _login_from_docker_config(path: Path | None, registry: str) -> Login | None:
    """Find a registry's credentials in Docker's config.json, or with a helper that it names."""
    usual = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    try:
        config = json.loads(await asyncio.to_thread((path or usual).read_bytes))
        helpers = {_host_of(key): name for key, name in (config.get("credHelpers") or {}).items()}
        helper = helpers.get(registry, config.get("credsStore"))
        login = await login_from_helper(helper, registry, {}) if helper else None
        if login:
            return login
        entries = {_host_of(key): entry for key, entry in (config.get("auths") or {}).items()}
        entry = entries.get(registry, {})
        if entry.get("identitytoken"):
            return Login(_TOKEN, entry["identitytoken"])
        if entry.get("auth"):
            return Login(*base64.b64decode(entry["auth"], validate=True).decode().split(":", 1))
        return Login(entry["username"], entry["password"]) if entry.get("username") else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        if isinstance(error, FileNotFoundError) and not path:
            return None
        cause = error.strerror if isinstance(error, OSError) else "it is malformed"
        raise ConfigError(f"cannot read Docker's {path or usual}: {cause}") from None


class _RetryLater(Exception):
    """An answer that asks to be tried again, perhaps after some seconds."""

    def __init__(self, text: str, seconds: str) -> None:
        super().__init__(text)
        self.seconds = int(seconds) if seconds.isdecimal() and len(seconds) < 10 else 0


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Read `limit` bytes of a body, or fewer at its end."""
    try:
        return await response.content.readexactly(limit)
    except asyncio.IncompleteReadError as error:
        return error.partial


def _proxy_for(url: URL) -> str | None:
    is_local = url.host in ("localhost", "::1") or (url.host or "").startswith("127.")
    if is_local or urllib.request.proxy_bypass(url.host or ""):
        return None
    return urllib.request.getproxies().get(url.scheme)


@dataclass(eq=False, repr=False)
class Endpoint:
    """One repository on one host, and the token for it."""

    session: aiohttp.ClientSession
    host: str
    # A second is used if the first speaks no TLS.
    origins: list[URL]
    repository: str
    docker_config: Path | None
    # If none is given, Docker's configuration is searched when the host asks for one.
    given_login: Login | None = None
    _login: Login | None = None
    _authorization: str | None = None

    @property
    def _name(self) -> str:
        return self.origins[0].authority

    async def request(
        self,
        method: str,
        path: str | URL,
        consume: Consumer[T],
        headers: Mapping[str, str] = {},
        body: Path | bytes | None = None,
    ) -> T:
        """Send a request, with retries, and return what `consume` makes of the response.

        `consume` gets only a successful response, and gets another if the connection breaks.
        """
        attempt = 0
        while True:
            delay = _FIRST_DELAY_SECONDS * 2**attempt * random.uniform(1, 1.5)
            try:
                return await self._attempt(method, path, consume, headers, body)
            except aiohttp.ClientSSLError as error:
                if len(self.origins) == 1:
                    raise RegistryUnreachable(
                        f"TLS to {self._name} failed ({error.os_error}); for plain HTTP, add it to"
                        " image.resolver.insecure_registries"
                    ) from None
                del self.origins[0]
                continue
            except _RetryLater as error:
                cause = str(error)
                delay = max(delay, error.seconds)
            except aiohttp.ClientPayloadError:
                cause = "its answer is cut short"
            except (aiohttp.ClientError, TimeoutError) as error:
                cause = str(error)[:300] or "it did not answer in time"
            attempt += 1
            if attempt == _ATTEMPTS or delay > _MAX_DELAY_SECONDS:
                raise RegistryUnreachable(f"the registry {self._name} failed: {cause}")
            await asyncio.sleep(delay)

    async def _attempt(
        self,
        method: str,
        path: str | URL,
        consume: Consumer[T],
        headers: Mapping[str, str],
        body: Path | bytes | None,
    ) -> T:
        origin = self.origins[0]
        has_logged_in = False
        url = path if isinstance(path, URL) else origin / "v2" / self.repository / path
        for _ in range(_MAX_REDIRECTS):
            # Credentials never follow a redirect to another host.
            is_home = url.origin() == origin.origin()
            own = {"Authorization": self._authorization} if is_home and self._authorization else {}
            with contextlib.ExitStack() as stack:
                data = stack.enter_context(body.open("rb")) if isinstance(body, Path) else body
                async with self._send(method, url, headers={**headers, **own}, data=data) as reply:
                    if reply.status in (301, 302, 303, 307, 308):
                        url = location_of(reply)
                    elif reply.status == 401 and is_home and not has_logged_in:
                        await self._log_in(reply.headers.get("WWW-Authenticate", ""))
                        has_logged_in = True
                    else:
                        await self._check(reply)
                        return await consume(reply)
        raise RegistryUnreachable(f"the registry {self._name} redirects without end")

    def _send(
        self, method: str, url: URL, **options: Any
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        proxy = _proxy_for(url)
        return self.session.request(method, url, proxy=proxy, allow_redirects=False, **options)

    async def _check(self, response: aiohttp.ClientResponse) -> None:
        if response.status < 300:
            return
        message = await read_up_to(response, _MAX_RESPONSE_BYTES)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = str(json.loads(message)["errors"][0]["message"]).encode()
        answer = f"{response.status} {message[:200].decode(errors='replace').strip()!r}"
        if response.status in (408, 429) or response.status >= 500:
            raise _RetryLater(answer, response.headers.get("Retry-After", ""))
        if response.status == 404:
            raise ImageNotFound(f"it was not found in {self._name} ({answer})")
        if response.status in (401, 403) and self._login:
            user = self._login.username[:100]
            raise ImageError(f"{self._name} refused the credentials of {user!r} ({answer})")
        if response.status in (401, 403):
            raise ImageNotFound(
                f"it was not found in {self._name}, or needs credentials ({answer})"
            )
        raise ImageError(f"{self._name} answered {answer}")

    async def _log_in(self, challenge: str) -> None:
        login = self.given_login or await _login_from_docker_config(self.docker_config, self.host)
        self._login = login
        if not challenge.lower().startswith("bearer"):
            self._authorization = login.header if login else None
            return
        pairs = re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]*))', challenge)
        asked = {key.lower(): quoted or bare for key, quoted, bare in pairs}
        realm = _web_url(asked.get("realm", ""), self.origins[0])
        query = {"scope": asked.get("scope", f"repository:{self.repository}:pull")}
        query |= {"service": asked["service"]} if "service" in asked else {}
        if login and login.username == _TOKEN:
            grant = {"grant_type": "refresh_token", "refresh_token": login.secret}
            asking = self._send("POST", realm, data=query | grant | {"client_id": "agentenv"})
        else:
            headers = {"Authorization": login.header} if login else {}
            asking = self._send("GET", realm.update_query(query), headers=headers)
        async with asking as response:
            await self._check(response)
            text = await read_up_to(response, _MAX_RESPONSE_BYTES)
        with contextlib.suppress(ValueError, AttributeError, TypeError):
            answer = json.loads(text)
            token = answer.get("token") or answer.get("access_token")
            if re.fullmatch("[!-~]+", token):
                self._authorization = f"Bearer {token}"
                return
        raise RegistryUnreachable(f"the token service of {self._name} gave no token")


def _web_url(text: str, base: URL) -> URL:
    """Resolve a URL that a registry has given. From TLS, it may lead only to TLS."""
    with contextlib.suppress(ValueError):
        url = base.join(URL(text, encoded=True))
        if text and url.scheme in ("https", base.scheme) and url.host and not url.user:
            return url
    raise RegistryUnreachable(f"{base.authority} points to {text[:200]!r}, which is not allowed")


def location_of(response: aiohttp.ClientResponse) -> URL:
    """Return the URL in a response's Location header, if it is safe to follow."""
    return _web_url(response.headers.get("Location", ""), response.url)
